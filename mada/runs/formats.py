"""Reads and writes a run's text files, and checks their format version."""

import json
from pathlib import Path
from typing import Any

from mada.data.storage.atomic import atomic_write
from mada.runs.errors import RunError
from mada.runs.migrations import FORMAT_VERSION, SUPPORTED_VERSIONS


def check_version(version: object, path: Path) -> None:
    """Raise ``RunError`` unless ``version``, which was read from ``path``, is a supported format."""
    if str(version) not in SUPPORTED_VERSIONS:
        raise RunError(
            f"{path} has format version {version}, and this mada reads up to {FORMAT_VERSION}. Upgrade mada."
        )


def flatten_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings under keys of the form ``section.name``. Deeper dictionaries stay values."""
    flat_config: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat_config |= {f"{key}.{name}": setting for name, setting in value.items()}
        else:
            flat_config[key] = value
    return flat_config


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically, escaping the surrogates of undecodable file names."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write a JSON object atomically, with the format version."""
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1, ensure_ascii=False)
    write_text(path, text + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, and check its format version."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise RunError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    check_version(content.get("format_version"), path)
    return content
