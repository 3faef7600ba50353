"""Parser for ``data.names``: names of integer labels, and class prompts for a text encoder."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mada.data.errors import DataError
from mada.data.readers.listing import normalize_class_name
from mada.data.readers.table_parser import read_text

DEFAULT_PROMPT_TEMPLATE = "a picture of a {}."
_ENTRY_PATTERN = re.compile(
    r"(?:(?P<index>-?[0-9]+):\s+)?(?P<name>.*?)(?::\s+(?P<description>.*))?", re.DOTALL
)


class ClassNames(NamedTuple):
    """The parsed value of ``data.names``.

    Attributes
    ----------
    index_to_name : dict
        Maps each integer label, as a string, to its class name.
    descriptions : dict
        Maps a class name to its description, for the classes that have one.
    prompt_template : str
        A sentence in which ``{}`` is the placeholder for a class name or description.
    """

    index_to_name: dict[str, str]
    descriptions: dict[str, str]
    prompt_template: str

    def format_prompt(self, name: str) -> str:
        """Fill the template with the description of the class ``name``, or else with the name."""
        return self.prompt_template.replace("{}", self.descriptions.get(name) or name.replace("_", " "))


def parse_class_names(value: Sequence[str] | Mapping[str, str] | None) -> ClassNames:
    """Parse ``data.names``.

    Parameters
    ----------
    value : sequence of str, mapping or None
        Each entry is ``NAME`` or ``NAME: DESCRIPTION``, optionally prefixed with ``INTEGER:``, or a prompt
        template that contains ``{}``. A mapping's items are read as ``KEY: VALUE``.
    """
    entries = [f"{key}: {text}" for key, text in value.items()] if isinstance(value, Mapping) else value or []
    templates = [re.sub(r"^phrase:\s*", "", entry) for entry in entries if "{}" in entry]
    if len(templates) > 1:
        raise DataError(f"data.names has {len(templates)} prompt templates with {{}}. Keep only one.")
    index_to_name, descriptions = dict[str, str](), dict[str, str]()
    for index, entry in enumerate(entry for entry in entries if "{}" not in entry):
        match = _ENTRY_PATTERN.fullmatch(entry.strip())
        assert match is not None
        if not (name := normalize_class_name(match["name"])):
            raise DataError(f"Entry {index + 1} of data.names has no name.")
        index_to_name[str(int(match["index"] or index))] = name
        if match["description"]:
            descriptions[name] = match["description"]
    return ClassNames(index_to_name, descriptions, templates[0] if templates else DEFAULT_PROMPT_TEMPLATE)


def read_class_names(path: Path) -> list[str]:
    """Read the entries of ``data.names`` from a text file with one entry per line."""
    if not (entries := [" ".join(line.split()) for line in read_text(path).splitlines() if line.strip()]):
        raise DataError(f"{path} is empty. Write a class name on each line.")
    return entries
