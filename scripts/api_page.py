"""Write docs/api.md from the docstrings of the public names."""

import inspect
import re
from annotationlib import Format
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE_PATH = Path(__file__).parents[1] / "docs" / "api.md"
# For each module: the names to document, or None for its __all__ or, without one, all its public definitions.
MODULES: dict[str, list[str] | None] = {
    "mada": None,
    "mada.estimators": None,
    "mada.report": ["write_report"],
    "mada.report.suggest": ["suggest"],
    "mada.pseudo_labels.embeddings": ["DomainEmbeddings", "TargetSupervision"],
    "mada.objective.base": ["Objective", "Adaptation", "CleanView"],
    "mada.objective.uncertainty": None,
    "mada.critics": None,
    "mada.transport": None,
    "mada.evaluation.imd": None,
    "mada.evaluation.bound": None,
    "mada.evaluation.margin": None,
}
_HEADER = "# API\n\n`make api-docs` generates this page from the docstrings."
_FIELD_SECTIONS = {"Parameters", "Other Parameters", "Attributes", "Returns", "Yields", "Raises", "Warns"}


def list_public_names(module: Any) -> list[str]:
    definitions = (
        name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
    )
    return getattr(module, "__all__", None) or [name for name in definitions if not name.startswith("_")]


def format_fields(text: str) -> str:
    """Convert the entries of a NumPy section to a Markdown list."""
    items = []
    for entry in re.split(r"\n(?=\S)", text.strip()):
        heading, _, description = entry.partition("\n")
        name, separator, type_name = heading.partition(" : ")
        label = f"`{name}` ({type_name})" if separator else f"`{name}`"
        items.append(f"- {label}: {' '.join(description.split())}".removesuffix(": "))
    return "\n".join(items)


def format_docstring(docstring: str) -> str:
    """Convert a NumPy docstring to Markdown."""
    summary, *sections = re.split(r"^(\S.*)\n-{3,}\n", docstring, flags=re.MULTILINE)
    parts = [summary.strip()]
    for title, text in zip(sections[::2], sections[1::2], strict=True):
        if title in _FIELD_SECTIONS:
            text = format_fields(text)
        elif title == "Examples":
            text = f"```pycon\n{text.strip()}\n```"
        parts += [f"**{title}**", text.strip("\n")]
    return re.sub(r"(?<!`)``(?!`)", "`", "\n\n".join(parts)).replace("::\n", ":\n")


def format_signature(name: str, value: Any) -> str:
    """Return the call signature with defaults, and without annotations or ``self``."""
    try:
        parameters = inspect.signature(value, annotation_format=Format.STRING).parameters.values()
    except ValueError:  # Exception classes have no signature.
        return name
    unannotated = [item.replace(annotation=item.empty) for item in parameters if item.name != "self"]
    return f"{name}{inspect.Signature(unannotated)}"


def format_entry(name: str, value: Any, level: int = 3) -> list[str]:
    """Return the blocks of a function, or of a class and the public methods that it documents."""
    blocks = [f"{'#' * level} `{name}`"]
    if not isinstance(value, property):
        blocks.append(f"```text\n{format_signature(name, value)}\n```")
    blocks.append(format_docstring(inspect.getdoc(value) or ""))
    if inspect.isclass(value):
        for member_name, member in vars(value).items():
            is_method = inspect.isfunction(member) or isinstance(member, classmethod | property)
            is_own = not member_name.startswith("_") and not member_name.endswith("_request")
            if is_method and is_own and member.__doc__:
                blocks += format_entry(f"{name}.{member_name}", getattr(value, member_name), level + 1)
    return blocks


def render_page() -> str:
    links = (f"- [`{name}`](#{name.replace('.', '')})" for name in MODULES)
    blocks = [_HEADER, "\n".join(links)]
    for module_name, names in MODULES.items():
        module = import_module(module_name)
        blocks += [f"## `{module_name}`", format_docstring(inspect.getdoc(module) or "")]
        for name in names or list_public_names(module):
            if callable(value := getattr(module, name)):
                blocks += format_entry(name, value)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
