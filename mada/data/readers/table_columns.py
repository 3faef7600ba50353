"""Selection of the path column and the label column of a table."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mada.data.errors import DataError, format_truncated_list
from mada.data.readers.listing import is_image_path, parse_split_name
from mada.data.readers.table_parser import Column, ParsedTable, normalize_column_name

PATH_COLUMN_NAMES = ("path", "filepath", "imagepath", "file", "filename", "image")
ID_COLUMN_NAMES = ("imageid", "imagename", "imgid", "imgname", "img", "idcode", "id", "name")
_FALLBACK_LABEL_COLUMN_NAMES = ("labels", "class", "classname", "category", "choice", "target")
_ROBOFLOW_TABLE_NAME = "_classes.csv"
_MAX_SPLIT_COUNT = 10


class LabelColumn(NamedTuple):
    """The unparsed labels of a table.

    Attributes
    ----------
    cells : list of str
        One cell per row. All are empty if the table has no label column.
    is_inferred : bool
        Whether the column was selected by its values instead of its name.
    notes : tuple of str
        Warnings about the selection.
    """

    cells: list[str]
    is_inferred: bool = False
    notes: tuple[str, ...] = ()


class MultiLabelError(DataError):
    """A table row has more than one label."""

    def __init__(self, table_path: Path, line_number: int, labels: Sequence[str]) -> None:
        super().__init__(
            f"{table_path}, line {line_number}: the row is multi-label ({format_truncated_list(labels)}). "
            "Assign one class to each image."
        )


def select_path_column(table_path: Path, table: ParsedTable, configured_name: str | None) -> Column:
    """Select the column that identifies the images.

    The order of precedence is ``configured_name``, a standard path column name, the only column of image
    paths, and a standard ID column name.
    """
    if configured_name and (columns := _find_columns(table_path, table.columns, [configured_name])):
        return columns[0]
    image_columns = [column for column in table.columns if is_image_path(column.cells[0])]
    candidates = (
        _find_columns(table_path, image_columns or table.columns, PATH_COLUMN_NAMES)[:1]
        or image_columns
        or _find_columns(table_path, table.columns, ID_COLUMN_NAMES)[:1]
    )
    if len(candidates) != 1:
        raise DataError(
            f"Cannot infer the path column of {table_path} from {_format_column_names(table)}. "
            "Set data.path_column, or name it 'path'."
        )
    return candidates[0]


def select_label_column(table_path: Path, table: ParsedTable, configured_name: str | None) -> LabelColumn:
    """Select the labels of ``table``, which must not contain the path column.

    If ``configured_name`` is None, the order of precedence is ``label``, another standard label column name,
    one-hot columns, and the only column with repeated values that are not split names. A class may have such
    a standard name, so one-hot columns come first if each row has exactly one class, or Roboflow wrote them.
    """
    binary_columns = [column for column in table.columns if _is_mostly_binary(column)]
    is_headerless = all(name.startswith("column ") or name == "label" for name, _ in table.columns)
    may_be_one_hot = not configured_name and not is_headerless and len(binary_columns) > 1
    if may_be_one_hot and (table_path.name == _ROBOFLOW_TABLE_NAME or _is_one_hot(binary_columns, table)):
        return LabelColumn(_decode_one_hot(table_path, binary_columns, table.line_numbers))
    named_columns = _find_columns(table_path, table.columns, [configured_name or "label"])
    if not named_columns and not configured_name:
        named_columns = _find_columns(table_path, table.columns, _FALLBACK_LABEL_COLUMN_NAMES)
    if not _are_columns_equivalent(named_columns):
        raise DataError(
            f"Cannot infer the label column of {table_path} from {_format_column_names(table)}. "
            "Set data.label_column."
        )
    has_unnamed_columns = is_headerless and len(table.columns) > 1
    if named_columns and not (has_unnamed_columns and len(binary_columns) == len(table.columns)):
        note = f"Only the second column of {table_path} is read as the label."
        return LabelColumn(named_columns[0].cells, notes=(note,) if has_unnamed_columns else ())
    if may_be_one_hot:
        return LabelColumn(_decode_one_hot(table_path, binary_columns, table.line_numbers))
    if not configured_name and not is_headerless:
        categorical_columns = [column for column in table.columns if column.name and _is_categorical(column)]
        if len(categorical_columns) == 1:
            (column,) = categorical_columns
            note = f"The column {column.name!r} of {table_path} is assumed to contain the labels."
            return LabelColumn(column.cells, is_inferred=True, notes=(note,))
    note = (
        f"No labels are read from {table_path}. "
        f"If one of {_format_column_names(table)} contains them, set data.label_column."
    )
    return LabelColumn([""] * len(table.line_numbers), notes=(note,) if table.columns else ())


def find_held_out_rows(table_path: Path, columns: list[Column]) -> tuple[list[int], list[str]]:
    """Return the rows that a split column among ``columns`` assigns to a split other than training.

    A split column has a training split, and is named ``split`` or holds only split names. The second result
    has a note if a column of that name is not used.
    """
    notes = []
    for name, cells in sorted(columns, key=lambda column: normalize_column_name(column.name) != "split"):
        values, is_named_split = set(cells) - {""}, normalize_column_name(name) == "split"
        splits = (
            {value: parse_split_name(value) for value in values} if len(values) <= _MAX_SPLIT_COUNT else {}
        )
        if "train" in splits.values() and (is_named_split or all(splits.values())):
            return [row for row, cell in enumerate(cells) if splits.get(cell) != "train"], []
        if is_named_split and len(values) > 1:
            notes.append(f"The column {name!r} of {table_path} names no split 'train', so all rows are read.")
    return [], notes


def _find_columns(table_path: Path, columns: list[Column], names: Sequence[str]) -> list[Column]:
    """Return the columns that match ``names``, in the order of ``names``."""
    matches = [
        column
        for name in names
        for column in columns
        if normalize_column_name(column.name) == normalize_column_name(name)
    ]
    if len(matches) > 1 and matches[0].name == matches[1].name:
        raise DataError(f"{table_path} has two columns named {matches[0].name!r}. Rename one.")
    return matches


def _are_columns_equivalent(columns: list[Column]) -> bool:
    """Return whether all ``columns`` partition the rows identically, as class names and their IDs do."""
    distinct_rows = set(zip(*(column.cells for column in columns), strict=True))
    return all(len(set(column.cells)) == len(distinct_rows) for column in columns)


def _is_binary(cell: str) -> bool:
    return bool(re.fullmatch(r"[01]([.,]0+)?|true|false|", cell.lower()))


def _is_true(cell: str) -> bool:
    return cell.lower().startswith(("1", "t"))


def _is_one_hot(columns: list[Column], table: ParsedTable) -> bool:
    """Return whether each row is true in exactly one of ``columns``, and no other is a label column."""
    other_names = {normalize_column_name(column.name) for column in table.columns if column not in columns}
    return other_names.isdisjoint(["label", *_FALLBACK_LABEL_COLUMN_NAMES]) and all(
        all(map(_is_binary, row)) and sum(map(_is_true, row)) == 1
        for row in zip(*(column.cells for column in columns), strict=True)
    )


def _is_mostly_binary(column: Column) -> bool:
    nonempty_cells = list(filter(None, column.cells))
    return 2 * sum(map(_is_binary, nonempty_cells)) > len(nonempty_cells)


def _is_categorical(column: Column) -> bool:
    """Return whether ``column`` has repeated values that are not all split names."""
    values = set(column.cells)
    return len(values) < len(column.cells) and not all(map(parse_split_name, values))


def _decode_one_hot(table_path: Path, columns: list[Column], line_numbers: list[int]) -> list[str]:
    labels = []
    for row, line_number in enumerate(line_numbers):
        for name, cells in columns:
            if not _is_binary(cells[row]):
                raise DataError(
                    f"{table_path}, line {line_number}: {name} is {cells[row]!r}. "
                    "Write 0 or 1, or set data.label_column."
                )
        row_labels = [name for name, cells in columns if _is_true(cells[row])]
        if len(row_labels) > 1:
            raise MultiLabelError(table_path, line_number, row_labels)
        labels.append("".join(row_labels))
    return labels


def _format_column_names(table: ParsedTable) -> str:
    return format_truncated_list((repr(column.name) for column in table.columns), 20)
