"""Escaping of paths and class names for Hydra's override grammar.

In an unquoted value it rejects spaces, brackets and accents, sweeps over commas, and parses ``2024_01`` as a
number.
"""

import os
import re

from hydra.core.override_parser.types import Quote, QuotedString

from mada.api.errors import ConfigError

_LIST_KEYS = {"data.source", "data.labelled", "data.classes", "data.names"}
_STRING_KEYS = _LIST_KEYS | {
    "out",
    "model.weights",
    "data.root",
    "data.cache",
    "data.target",
    "data.test",
    "data.path_column",
    "data.label_column",
}
_QUOTE_CHARACTERS = "'\" "
# One item of a comma-separated list: quoted, bracketed or bare.
_LIST_ITEM = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|(\[[^\]]*\]))\s*(?:,|$)|([^,]+),?""")
# One `key: value` entry of a dict. A bare value ends at the last comma before the next key.
_DICT_ENTRY = re.compile(
    r"""([^:]+):\s*(?:'([^']*)'\s*(?:,|$)|"([^"]*)"\s*(?:,|$)|(.*?)\s*(?:,(?=[^,:]*:)|$))"""
)


def escape_interpolations(text: str) -> str:
    """Escape each ``${`` in ``text``, which OmegaConf would evaluate."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def quote_value(text: str) -> str:
    """Quote ``text`` as an override value that Hydra and OmegaConf leave unchanged."""
    return QuotedString(escape_interpolations(text), Quote.single).with_quotes()


def escape_override(override: str, sweep: bool) -> str:
    """Quote the value of an override whose setting holds paths or names.

    Parameters
    ----------
    override : str
        One ``KEY=VALUE`` argument of the command line.
    sweep : bool
        Whether commas separate the values of a sweep, as they do with ``-m``.
    """
    prefixed_key, separator, value = override.partition("=")
    if not separator and not prefixed_key.startswith("~"):
        raise ConfigError(f"Expected KEY=VALUE, found {override!r}. Quote a path that has spaces.")
    key = prefixed_key.lstrip("+")
    if key not in _STRING_KEYS or value == "null":
        return override
    if not value:
        raise ConfigError(f"{key}= has no value.")
    if key == "data.names" and re.fullmatch(r"\{[^}].*\}", value, re.DOTALL):
        return f"{prefixed_key}={_convert_dict_to_list(value)}"
    if key in ("data.classes", "data.names") and not value.startswith("["):
        value = f"[{value}]"
    choices = _split_items(value) if sweep and key != "out" else [value]
    return f"{prefixed_key}={','.join(_escape_value(choice, key in _LIST_KEYS) for choice in choices)}"


def _convert_dict_to_list(text: str) -> str:
    """Rewrite ``{a: b}`` as ``['a: b']``, because Hydra's grammar has no quoted dict keys."""
    entries = (
        f"{match[1].strip(_QUOTE_CHARACTERS)}: {match[match.lastindex or 0]}"
        for match in _DICT_ENTRY.finditer(text[1:-1])
    )
    return f"[{','.join(map(quote_value, entries))}]"


def _escape_value(text: str, allow_list: bool) -> str:
    if _is_existing_path(text):
        return quote_value(text)
    if allow_list and text[0] + text[-1] == "[]":
        return f"[{','.join(map(quote_value, _split_items(text[1:-1])))}]"
    is_quoted = len(text) > 1 and text[0] + text[-1] in ("''", '""')
    return quote_value(text[1:-1] if is_quoted else text)


def _split_items(text: str) -> list[str]:
    """Split at commas, except those in quotes, in brackets or in the name of an existing path."""
    items = []
    while text.strip(", "):
        end_indices = [match.start() for match in re.finditer(",|$", text)]
        if path_end := next((end for end in reversed(end_indices) if _is_existing_path(text[:end])), 0):
            items.append(text[:path_end])
            text = text[path_end + 1 :].lstrip()
        else:
            match = _LIST_ITEM.search(text)
            assert match is not None and match.lastindex
            items.append(match[match.lastindex].strip())
            text = text[match.end() :].lstrip()
    return items


def _is_existing_path(text: str) -> bool:
    return os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111  (these never raise)
