"""Resolution of table entries that are paths on another machine, or image IDs instead of paths."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from mada.data.errors import DataError, format_truncated_list
from mada.data.readers.file_names import FileFinder, normalize_file_name, normalize_upload_name, unescape_path
from mada.data.readers.listing import is_image_path

_DIRECTORY_ALIASES = {"Real_World": "Real World", "RealWorld": "Real World"}  # Used by Office-Home's lists.
_LABEL_STUDIO_UPLOAD_PATTERN = re.compile(r".*/data/upload/\d+/(.*)")
_UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}-")
_CLOUD_URL_PATTERN = re.compile(r"(?:s3|gs|azure-blob)://[^/]+/(.*)")
_LABEL_STUDIO_LOCAL_FILE_PATTERN = re.compile(r".*/data/local-files/\?d=(.*)")
_SAMPLED_ENTRY_COUNT = 20


class _PathRewrite(NamedTuple):
    """Replacement of the first ``strip_count`` components of a path with ``base_directory``."""

    strip_count: int
    base_directory: Path
    use_aliases: bool

    def rewrite_path(self, entry: str) -> str:
        if self.strip_count or self.use_aliases:
            components = PurePosixPath(entry).parts[self.strip_count :]
            aliases = _DIRECTORY_ALIASES if self.use_aliases else {}
            entry = "/".join(aliases.get(component, component) for component in components)
        return os.path.normpath(os.path.join(self.base_directory, entry))  # noqa: PTH118


def resolve_table_paths(table_path: Path, entries: list[str], root: Path | None) -> tuple[list[str], bool]:
    """Resolve the path column of a table, applying one rule to all entries.

    Parameters
    ----------
    table_path : Path
        The table. Relative entries start from its directory.
    entries : list of str
        Paths, Label Studio or cloud storage URLs, or image IDs.
    root : Path or None
        A further directory to search, with its subdirectories.

    Returns
    -------
    paths : list of str
        One absolute path per entry. Files that do not exist are reported when the images are read.
    has_relocated_paths : bool
        Whether the files were found in a directory other than the one that the entries specify.
    """
    roots = [root, *sorted(path for path in root.glob("*") if path.is_dir())] if root else []
    for spellings, normalize_name in _generate_spellings(entries):
        if result := _find_entries(table_path, spellings, roots, FileFinder(normalize_name)):
            return result
    raise DataError(
        f"The images of {table_path} were not found: searched for {entries[0]} in "
        f"{format_truncated_list([table_path.parent, *roots[:1]])}. Set data.root to the directory that "
        "contains them or their class directories, or move the table to the base directory of its paths."
    )


def strip_zero_padding(name: str) -> str:
    """Remove the leading zeros and the zero fraction of a number, as a spreadsheet does."""
    return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", name)


def _generate_spellings(entries: list[str]) -> Iterator[tuple[list[str], Callable[[str], str]]]:
    """Yield the paths that ``entries`` may have on this machine, with the function that compares file names.

    An upload is in Label Studio's directory, or else under its original name. A cloud object is under its
    key, or else under its file name if that is unique.
    """
    paths = list(map(_normalize_entry, entries))
    yield paths, normalize_file_name
    if any(_LABEL_STUDIO_UPLOAD_PATTERN.fullmatch(entry) for entry in entries):
        yield [_UPLOAD_PREFIX_PATTERN.sub("", path) for path in paths], normalize_upload_name
    elif _CLOUD_URL_PATTERN.fullmatch(entries[0]):
        names = [PurePosixPath(path).name for path in paths]
        if len(set(names)) == len(set(paths)):
            yield names, normalize_file_name


def _normalize_entry(entry: str) -> str:
    """Convert a URL or a Windows path to a POSIX path, unless the entry is the absolute path of a file."""
    entry = unescape_path(entry)
    path = entry.replace("\\", "/")
    if match := _CLOUD_URL_PATTERN.fullmatch(path):
        return match[1]
    if match := _LABEL_STUDIO_UPLOAD_PATTERN.fullmatch(path) or _LABEL_STUDIO_LOCAL_FILE_PATTERN.fullmatch(
        path
    ):
        path = unquote(match[1])
    return entry if path != entry and entry.startswith("/") and Path(entry).is_file() else path


def _find_entries(
    table_path: Path, entries: list[str], roots: list[Path], finder: FileFinder
) -> tuple[list[str], bool] | None:
    """Return the result of ``resolve_table_paths`` for one spelling of the entries, or None."""
    sampled_entries = entries[:: max(1, len(entries) // _SAMPLED_ENTRY_COUNT)]
    for rewrite in _generate_rewrites(sampled_entries, table_path.parent, roots):
        if any(Path(finder.find_path(rewrite.rewrite_path(entry))).is_file() for entry in sampled_entries):
            paths = [finder.find_path(rewrite.rewrite_path(entry)) for entry in entries]
            return paths, bool(rewrite.strip_count)
    for directory, max_depth in _list_search_directories(table_path, entries[0], roots[:1]):
        if named_paths := _find_images_by_name(table_path, entries, directory, max_depth, finder):
            return named_paths, bool(max_depth) and directory == table_path.parent
    return None


def _generate_rewrites(
    entries: list[str], table_directory: Path, roots: list[Path]
) -> Iterator[_PathRewrite]:
    """Yield candidate rewrites by increasing ``strip_count``. An image's parent directory is never stripped.

    Domains share class names and file names. So ``table_directory`` is a candidate only if the last stripped
    component is its name.
    """
    components = PurePosixPath(entries[0]).parts
    min_component_count = min(len(PurePosixPath(entry).parts) for entry in entries)
    for strip_count in range(max(1, min_component_count - 1)):
        base_directories = []
        if not strip_count or components[strip_count - 1].lower() == table_directory.name.lower():
            base_directories.append(table_directory)
        base_directories += [
            root for root in roots if not strip_count or _is_domain_preserved(components, strip_count, root)
        ]
        for base_directory in base_directories:
            yield _PathRewrite(strip_count, base_directory, use_aliases=False)
            yield _PathRewrite(strip_count, base_directory, use_aliases=True)


def _is_domain_preserved(components: tuple[str, ...], strip_count: int, root: Path) -> bool:
    """Return False if the rewrite would replace the path's domain directory with a sibling domain."""
    original, remaining = (
        [component for component in path if component != "images"]
        for path in (components, components[strip_count:])
    )
    domain = original[-3] if len(original) > 2 else ""
    root_domain = root.parent if root.name == "images" else root
    return len(remaining) > 2 or domain == root_domain.name or not (root_domain.parent / domain).is_dir()


def _list_search_directories(table_path: Path, entry: str, roots: list[Path]) -> list[tuple[Path, int]]:
    """List (directory, maximum depth) pairs in search order. An entry with a directory has depth 0."""
    table_directory, table_name = table_path.parent, table_path.stem.lower()
    if "/" in entry:
        return [(directory, 0) for directory in [table_directory, *roots]]
    first_token = re.split(r"[\W_]", table_name)[0]
    subdirectories = [path for path in sorted(table_directory.iterdir()) if path.is_dir()]
    name_matches = [path for path in subdirectories if path.name.lower() == table_name]
    name_matches += [path for path in subdirectories if first_token in re.split(r"[\W_]", path.name.lower())]
    return [
        *((directory, 2) for directory in name_matches),
        (table_directory, 0),
        *((root, 1) for root in roots),
        (table_directory, 2),
    ]


def _find_images_by_name(
    table_path: Path, entries: list[str], base_directory: Path, max_depth: int, finder: FileFinder
) -> list[str] | None:
    """Match entries to files, ignoring extensions and zero padding. Return None unless over half match."""
    entry_paths = [finder.find_path(os.path.normpath(base_directory / entry)) for entry in entries]
    directories = {Path(path).parent for path in entry_paths}
    patterns = ["*/" * depth + "[!.]*" for depth in range(max_depth + 1)]
    files = (
        str(path) for directory in directories for pattern in patterns for path in directory.glob(pattern)
    )
    paths_by_name = defaultdict(list)
    for path in filter(is_image_path, files):
        parent, file_name = os.path.split(path)
        file_name = finder.normalize_name(file_name)
        stem = file_name.rpartition(".")[0]
        for name in {file_name, stem, strip_zero_padding(stem)}:
            paths_by_name["" if max_depth else parent, name].append(path)
    resolved_paths, match_count = [], 0
    for entry, entry_path in zip(entries, entry_paths, strict=True):
        parent, name = os.path.split(entry_path)
        parent, name = "" if max_depth else parent, finder.normalize_name(name)
        matches = paths_by_name.get((parent, name)) or paths_by_name.get(
            (parent, strip_zero_padding(name)), []
        )
        if len(matches) > 1:
            raise DataError(
                f"{entry} in {table_path} matches several files: {format_truncated_list(matches, 3)}. "
                "Write its path, or set data.root."
            )
        resolved_paths.append(matches[0] if matches else str(base_directory / entry))
        match_count += len(matches)
    return resolved_paths if 2 * match_count > len(entries) else None
