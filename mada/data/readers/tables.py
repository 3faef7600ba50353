"""Reader for tables of image paths and labels."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mada.data.errors import DataError
from mada.data.readers.listing import (
    DEFAULT_READER_OPTIONS,
    Listing,
    ReaderOptions,
    normalize_class_name,
    parse_split_name,
)
from mada.data.readers.path_resolution import resolve_table_paths
from mada.data.readers.table_columns import (
    ID_COLUMN_NAMES,
    PATH_COLUMN_NAMES,
    MultiLabelError,
    find_held_out_rows,
    select_label_column,
    select_path_column,
)
from mada.data.readers.table_parser import normalize_column_name, parse_table

TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl", ".ndjson", ".txt"}
"""Extensions of the tables that are discovered in an image directory. Most JSON files there are no tables."""
_LIST_SUFFIXES = {".txt", ".list", ".lst", ""}
_INTEGER_PATTERN = re.compile(r"[+-]?\d+([.,]0+)?")
_MADA_OUTPUT_HEADERS = (["path", "label", "confidence"], ["path", "label", "guess"])
_MISSING_VALUES = {"nan", "null", "#n/a"}


def read_table(
    table_path: Path, options: ReaderOptions = DEFAULT_READER_OPTIONS, is_discovered: bool = False
) -> Listing:
    """Read the image paths and labels of a table.

    Parameters
    ----------
    table_path : Path
        A CSV, TSV, JSON or JSON Lines file, or a list of paths.
    options : ReaderOptions
        Column names and the search root.
    is_discovered : bool
        Whether the table was found in an image directory instead of being named by the user. A discovered
        table is rejected if it is an output of mada, such as ``predictions.csv``.
    """
    if table_path.suffix.lower() not in {*TABLE_SUFFIXES, *_LIST_SUFFIXES, ".json"}:
        raise DataError(
            f"Cannot read {table_path}. "
            "Pass a directory (extract an archive first), a .txt list, a .csv file or a .json or .jsonl file."
        )
    header_names = {
        *PATH_COLUMN_NAMES,
        *ID_COLUMN_NAMES,
        normalize_column_name(options.path_column or "path"),
    }
    table = parse_table(table_path, header_names)
    is_mada_output = [column.name for column in table.columns[:3]] in _MADA_OUTPUT_HEADERS
    if is_discovered and is_mada_output:
        raise DataError(
            f"{table_path} is an output of mada, so its labels are read only if its path is passed."
        )
    path_column = select_path_column(table_path, table, options.path_column)
    other_columns = [
        column
        for column in table.columns
        if column is not path_column and any(column.cells) and normalize_column_name(column.name) != "guess"
    ]
    label_column = select_label_column(
        table_path, table._replace(columns=other_columns), options.label_column
    )
    rows = list(zip(table.line_numbers, path_column.cells, label_column.cells, strict=True))
    for line_number, path_cell, label_cell in rows:
        if not path_cell or "\n" in label_cell or ("\n" in path_cell and not Path(path_cell).is_file()):
            raise DataError(f"{table_path}, line {line_number}: the row has no path, or an unclosed quote.")
    if options.paths_are_indices:
        paths, has_relocated_paths = path_column.cells, False
    else:
        paths, has_relocated_paths = resolve_table_paths(table_path, path_column.cells, options.root)
    labels = [_parse_label(table_path, line_number, label_cell) for line_number, _, label_cell in rows]
    has_class_ids = any(labels) and all(_INTEGER_PATTERN.fullmatch(label) for label in labels if label)
    if has_class_ids:
        labels = _normalize_class_ids(labels)
    _reject_conflicting_labels(table_path, table.line_numbers, paths, labels)
    if not is_mada_output:
        _reject_ambiguous_labels(table_path, table.line_numbers, labels)
    held_out_rows, split_notes = find_held_out_rows(
        table_path, [column for column in other_columns if column.cells is not label_column.cells]
    )
    return Listing(
        table_path,
        paths,
        labels,
        id_to_name=_map_ids_to_directory_names(paths, labels)
        if has_class_ids and not is_mada_output
        else None,
        has_inferred_labels=label_column.is_inferred,
        notes=(*label_column.notes, *split_notes),
        has_relocated_paths=has_relocated_paths,
        original_cells={
            path: normalize_class_name(cell)
            for path, cell, label in zip(paths, label_column.cells, labels, strict=True)
            if cell != label
        },
        held_out_paths=frozenset(paths[row] for row in held_out_rows),
    )


def _parse_label(table_path: Path, line_number: int, cell: str) -> str:
    """Parse a class name, a list such as ``["cat"]``, or Label Studio's ``{"choices": ["cat"]}``."""
    if cell.startswith(("[", "{")):
        items = None
        with suppress(ValueError, TypeError, KeyError):
            parsed = json.loads(cell if '"' in cell else cell.replace("'", '"'))
            items = list(map(str, parsed if isinstance(parsed, list) else parsed["choices"]))
        if items is not None and len(items) > 1:
            raise MultiLabelError(table_path, line_number, items)
        cell = cell if items is None else "".join(items)
    return "" if cell.lower() in _MISSING_VALUES else normalize_class_name(cell)


def _normalize_class_ids(labels: list[str]) -> list[str]:
    """Remove plus signs and zero fractions, and treat −1 as unlabeled unless the labels are exactly ±1."""
    labels = [re.split("[.,]", label)[0].removeprefix("+") for label in labels]
    return labels if set(labels) == {"-1", "1"} else ["" if label == "-1" else label for label in labels]


def _reject_conflicting_labels(
    table_path: Path, line_numbers: list[int], paths: list[str], labels: list[str]
) -> None:
    first_rows: dict[str, int] = {}
    for row, path in enumerate(paths):
        first_row = first_rows.setdefault(path, row)
        if labels[first_row] != labels[row]:
            raise DataError(
                f"{table_path} labels {Path(path).name} {labels[first_row]!r} on line "
                f"{line_numbers[first_row]} and {labels[row]!r} on line {line_numbers[row]}. "
                "Keep one of them."
            )


def _reject_ambiguous_labels(table_path: Path, line_numbers: list[int], labels: list[str]) -> None:
    """Reject labels that may be several delimited classes, or several columns of a list."""
    label_to_line = dict(zip(labels, line_numbers, strict=True))
    for label, line_number in label_to_line.items():
        tokens = re.split(r"[\s,;|]+", label)
        if len(tokens) > 1 and all(token and token in label_to_line for token in tokens):
            raise MultiLabelError(table_path, line_number, tokens)
    if table_path.suffix.lower() in _LIST_SUFFIXES:
        _reject_space_delimited_columns(table_path, label_to_line)


def _reject_space_delimited_columns(table_path: Path, class_names: Iterable[str]) -> None:
    """Raise if the space in each class name appears to separate the label from a further column.

    It does if each prefix occurs with several last tokens and vice versa, if every name starts with an
    integer and a space, or if every last token is a split name.
    """
    pairs = [name.rpartition(" ")[::2] for name in class_names if name]
    if not pairs or not all(prefix for prefix, _ in pairs):
        return
    prefixes, last_tokens = zip(*pairs, strict=True)
    is_cross_product = all(min(Counter(tokens).values()) > 1 for tokens in (prefixes, last_tokens))
    starts_with_integer = all(_INTEGER_PATTERN.fullmatch(prefix.partition(" ")[0]) for prefix in prefixes)
    if is_cross_product or starts_with_integer or all(map(parse_split_name, last_tokens)):
        raise DataError(
            f"{' '.join(pairs[0])!r} in {table_path} may be one label or two columns. "
            "Save the list as CSV, with the header 'path,label'."
        )


def _map_ids_to_directory_names(paths: list[str], labels: list[str]) -> dict[str, str]:
    """Map each integer label to its images' directory name. Return {} unless the mapping is one-to-one."""
    pairs = {(label, Path(path).parent.name) for path, label in zip(paths, labels, strict=True) if label}
    id_to_name = {label: normalize_class_name(directory_name) for label, directory_name in sorted(pairs)}
    return id_to_name if len(pairs) == len(id_to_name) == len(set(id_to_name.values())) > 1 else {}
