"""Lookup of files whose names are stored in another spelling than a table or a setting gives."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path

_ESCAPED_BYTE_PATTERN = re.compile(r"\\u(dc[89a-f][0-9a-f])")


def normalize_file_name(name: str) -> str:
    """Decompose the accents of ``name``. macOS stores them decomposed, and other systems composed."""
    return unicodedata.normalize("NFD", name)


def normalize_upload_name(name: str) -> str:
    """Rewrite ``name`` as Label Studio does on upload: ``IMG 0 (2).jpg`` becomes ``IMG_0_2.jpg``."""
    return re.sub(r"[^-\w.]", "", normalize_file_name(name).strip().replace(" ", "_"))


def unescape_path(path: str) -> str:
    """Restore the bytes that are not valid UTF-8, which mada writes to its tables as escape sequences."""
    return _ESCAPED_BYTE_PATTERN.sub(lambda match: chr(int(match[1], 16)), path)


class FileFinder:
    """Find the stored spelling of paths, listing each directory at most once.

    Parameters
    ----------
    normalize_name : callable
        Maps the equivalent spellings of a file name to one string.
    """

    def __init__(self, normalize_name: Callable[[str], str] = normalize_file_name) -> None:
        self.normalize_name = normalize_name
        self._index_directory = cache(self._list_equivalent_names)

    def find_path(self, path: str) -> str:
        """Replace each missing component of the absolute ``path`` by its only equivalent, if any."""
        has_one_spelling = path.isascii() and self.normalize_name is normalize_file_name
        directory, name = os.path.split(path)
        if has_one_spelling or not name or os.path.lexists(path):
            return path
        directory = self.find_path(directory)
        names = self._index_directory(directory).get(self.normalize_name(name), [])
        return str(Path(directory, names[0] if len(names) == 1 else name))

    def _list_equivalent_names(self, directory: str) -> dict[str, list[str]]:
        names = defaultdict(list)
        for path in Path(directory).glob("*"):
            names[self.normalize_name(path.name)].append(path.name)
        return names
