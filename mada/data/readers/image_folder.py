"""Reader for image directories and glob patterns. It also dispatches tables and single images."""

import glob
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from mada.data.errors import DataError, format_truncated_list
from mada.data.readers.file_names import FileFinder
from mada.data.readers.listing import (
    DEFAULT_READER_OPTIONS,
    Listing,
    ReaderOptions,
    is_image_path,
    normalize_class_name,
    parse_split_name,
)
from mada.data.readers.tables import TABLE_SUFFIXES, read_table

_MAX_TABLE_COUNT = 20  # More files than this are per-image annotations, not candidates for a label table.
_IGNORED_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


def read_listing(
    location: str | Path, options: ReaderOptions = DEFAULT_READER_OPTIONS, target_paths: Collection[str] = ()
) -> Listing:
    """List the images and labels at ``location``.

    Parameters
    ----------
    location : str or Path
        A directory, a glob pattern, a table or an image file.
    options : ReaderOptions
        Column names, the class directory level and the search root.
    target_paths : collection of str
        Real paths of the target and test images. A subdirectory that contains only these is skipped.
    """
    path = Path(os.path.abspath(Path(location).expanduser()))  # noqa: PTH100  (does not resolve symlinks)
    path = Path(FileFinder().find_path(str(path)))
    if path.is_dir():
        return _create_listing(path, path, list(_walk_directory(str(path))), options, target_paths)
    if is_image_path(path.name) and path.exists():
        return Listing(path, [str(path)], [""])
    if path.exists():
        return read_table(path, options)
    base_directory = next(parent for parent in path.parents if parent.is_dir())
    pattern = str(path.relative_to(base_directory))
    relative_matches = glob.glob(pattern, root_dir=base_directory, recursive=True)  # noqa: PTH207
    matches = [str(base_directory / match) for match in sorted(relative_matches)]
    if len(matches) == 1 and not is_image_path(matches[0]):
        return read_listing(matches[0], options, target_paths)
    if not matches:
        names = sorted(entry.name for entry in base_directory.iterdir() if not entry.name.startswith("."))
        raise DataError(
            f"{path} does not exist. "
            f"{base_directory} contains: {format_truncated_list(names, 8) or 'nothing'}."
        )
    files = [
        file for match in matches for file in (_walk_directory(match) if Path(match).is_dir() else [match])
    ]
    return _create_listing(path, base_directory, list(dict.fromkeys(files)), options, target_paths)


def _walk_directory(directory: str, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield the files below ``directory`` in sorted order, except hidden and operating system files."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # A symbolic link cycle.
        return
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if not (entry.name.startswith(".") or entry.name.lower() in _IGNORED_NAMES):
            yield from (
                _walk_directory(entry.path, ancestors | {real_path}) if entry.is_dir() else [entry.path]
            )


def _create_listing(
    origin: Path,
    base_directory: Path,
    files: list[str],
    options: ReaderOptions,
    target_paths: Collection[str] = (),
) -> Listing:
    """List the images among ``files``, labeled by their directories or by a table among ``files``."""
    image_paths = [file for file in files if is_image_path(file)]
    other_files = [file for file in files if not is_image_path(file)]
    if not image_paths:
        names = format_truncated_list(os.path.relpath(file, base_directory) for file in other_files)
        raise DataError(
            f"{origin} has no images: found {f'only {names}' if other_files else 'no files'}. "
            "Pass a directory of JPEG, PNG or similar files."
        )
    base_directory, components = _split_common_directory(base_directory, image_paths)
    if target_directories := _find_target_directories(image_paths, components, target_paths):
        source_files = _exclude_subdirectories(files, base_directory, target_directories)
        if any(map(is_image_path, source_files)):
            return _create_listing(origin, base_directory, source_files, options).add_notes(
                f"{format_truncated_list(target_directories)} in {base_directory} contains target images, "
                "and is excluded from the source."
            )

    level = (options.class_level or 1) - 1
    labels = [normalize_class_name(names[level]) if len(names) > level else "" for names in components]
    listing = Listing(origin, image_paths, labels, has_inferred_labels=True)
    if not options.class_level and _has_split_directories(components):
        splits = {}
        for name in sorted({names[0] for names in components if names}):
            split_directory = base_directory / name
            split_files = [file for file in files if file.startswith(f"{split_directory}{os.sep}")]
            splits[name] = _create_listing(split_directory, split_directory, split_files, options)
        listing = listing._replace(splits=splits)
        other_files = _exclude_subdirectories(other_files, base_directory, splits)

    listing, label_table = _apply_label_table(listing, _find_table_candidates(listing, other_files), options)
    display_directory = origin if origin.is_dir() else base_directory
    if skipped := [os.path.relpath(file, display_directory) for file in other_files if file != label_table]:
        listing = listing.add_notes(
            f"Skipped files without an image extension in {origin}: {format_truncated_list(skipped)}."
        )
    return listing.add_notes(*_describe_duplicate_stems(origin, image_paths))


def _exclude_subdirectories(files: list[str], base_directory: Path, names: Iterable[str]) -> list[str]:
    prefixes = tuple(f"{base_directory / name}{os.sep}" for name in names)
    return [file for file in files if not file.startswith(prefixes)]


def _split_common_directory(base_directory: Path, paths: list[str]) -> tuple[Path, list[list[str]]]:
    """Return the deepest common directory of ``paths``, and each path's directory components below it.

    If all images are in one directory below ``base_directory``, that directory is kept as a component.
    """
    common = Path(os.path.commonpath([*{os.path.dirname(path) for path in paths}]))  # noqa: PTH120
    components = [path[len(str(common)) :].strip(os.sep).split(os.sep)[:-1] for path in paths]  # noqa: PTH206
    if any(components) or common == base_directory:
        return common, components
    return common.parent, [[common.name]] * len(paths)


def _find_target_directories(
    paths: list[str], components: list[list[str]], target_paths: Collection[str]
) -> list[str]:
    """Return the names of the top-level directories whose images are all in ``target_paths``."""
    paths_by_directory = defaultdict(list)
    for path, names in zip(paths, components, strict=True):
        if names:
            paths_by_directory[names[0]].append(path)
    return sorted(
        name
        for name, directory_paths in paths_by_directory.items()
        if all(os.path.realpath(path) in target_paths for path in directory_paths)
    )


def _has_split_directories(components: list[list[str]]) -> bool:
    """Return whether the top-level directories share their class directories, or have split names."""
    subdirectories = defaultdict(set)
    for names in filter(None, components):
        subdirectories[names[0]].update([name for name in names[1:] if name != "images"][:1])
    if len(subdirectories) < 2:
        return False
    name_counts = Counter(name for names in subdirectories.values() for name in names)
    common_name_count = sum(count > 1 and 2 * count > len(subdirectories) for count in name_counts.values())
    has_common_classes = common_name_count > 1 and 2 * common_name_count >= len(name_counts)
    split_names = set(map(parse_split_name, subdirectories))
    return has_common_classes or ("train" in split_names and None not in split_names and len(split_names) > 1)


def _find_table_candidates(listing: Listing, files: list[str]) -> list[str]:
    """Return the tables that may label ``listing``. Only ``metadata.*`` overrides class directories."""
    has_class_directories = len(set(listing.labels) - {""}) > 1 and not listing.splits
    tables = [
        file
        for file in files
        if Path(file).suffix.lower() in TABLE_SUFFIXES
        and (not has_class_directories or Path(file).stem == "metadata")
    ]
    return tables if len(tables) <= _MAX_TABLE_COUNT else []


def _apply_label_table(
    listing: Listing, candidates: list[str], options: ReaderOptions
) -> tuple[Listing, str | None]:
    """Relabel ``listing`` if exactly one candidate assigns several classes and lists some of its images.

    The second result is the path of that table, or None.
    """
    label_tables, image_paths = {}, set(listing.paths)
    for table_path in candidates:
        try:
            table = read_table(Path(table_path), options._replace(root=None), is_discovered=True)
        except DataError as error:
            if Path(table_path).suffix.lower() != ".txt":
                listing = listing.add_notes(str(error))
            continue
        if len(set(table.labels) - {""}) > 1 and not image_paths.isdisjoint(table.paths):
            label_tables[table_path] = table
    if not label_tables:
        return listing, None
    if len(label_tables) > 1:
        names = format_truncated_list(label_tables)
        return listing.add_notes(
            f"Several tables in {listing.origin} contain labels: {names}. Pass one."
        ), None
    ((table_path, table),) = label_tables.items()
    path_to_label = dict(zip(table.paths, table.labels, strict=True))

    def apply_labels(original: Listing) -> Listing:
        labels = [path_to_label.get(path, "") for path in original.paths]
        return original._replace(
            labels=labels,
            id_to_name=table.id_to_name,
            original_cells=table.original_cells,
            held_out_paths=table.held_out_paths,
        )

    listing = apply_labels(listing)._replace(
        has_inferred_labels=table.has_inferred_labels,
        splits=listing.splits and {name: apply_labels(split) for name, split in listing.splits.items()},
    )
    return listing.add_notes(
        f"The labels of {listing.origin} are from {table_path}.", *table.notes
    ), table_path


def _describe_duplicate_stems(origin: Path, paths: list[str]) -> list[str]:
    """Return a note if some paths differ only in their extension, as images and their masks do."""
    stem_counts = Counter(path.rpartition(".")[0] for path in paths)
    duplicates = [Path(path) for path in paths if stem_counts[path.rpartition(".")[0]] > 1]
    if not duplicates:
        return []
    return [
        f"{len(duplicates)} images in {origin} differ from another only in their extension: "
        f"{format_truncated_list((path.name for path in duplicates), 2)}. All are read. If some are masks or "
        f"copies, pass a glob pattern such as '{duplicates[0].parent / '*'}{duplicates[0].suffix}'."
    ]
