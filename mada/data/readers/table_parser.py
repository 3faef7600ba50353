"""Parser for CSV, TSV, JSON and JSON Lines files, and for lists of paths."""

import csv
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from mada.data.errors import DataError
from mada.data.readers.listing import IMAGE_SUFFIXES, is_image_path

_DELIMITERS = ",;\t|"
_MAX_HEADER_SEARCH_LINES = 40
_MAX_HEADER_LENGTH = 100_000
_FORMULA_PATTERN = re.compile(r"[=@\t\r]|[+-](?!\d+(\.\d+)?$)")
_IMAGE_SUFFIX_PATTERN = "|".join(map(re.escape, IMAGE_SUFFIXES))
_LIST_LINE_PATTERN = re.compile(
    rf"""["']?(?P<path>.*?(?:{_IMAGE_SUFFIX_PATTERN}))["']?(?:\s*(?P<delimiter>[\s,;])\s*(?P<tail>.*))?""",
    re.IGNORECASE,
)

type _HeaderAndRows = tuple[list[str], dict[int, list[str]]]  # The rows are keyed by line number.


class Column(NamedTuple):
    """The header and the cells of one table column."""

    name: str
    cells: list[str]


class ParsedTable(NamedTuple):
    """The cells of a table, as strings.

    Attributes
    ----------
    columns : list of Column
        The columns in file order. Their names need not be unique.
    line_numbers : list of int
        The line of each row, or its position in a JSON array, counted from 1.
    """

    columns: list[Column]
    line_numbers: list[int]


def normalize_column_name(name: str) -> str:
    """Convert ``name`` to lowercase, and remove whitespace and punctuation."""
    return re.sub(r"[\W_]", "", name).lower()


def read_text(path: Path) -> str:
    """Read a UTF-8 file with an optional BOM. Raise ``DataError`` for any other encoding."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 can be valid UTF-8 that contains NUL bytes.
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8').")
    return text


def escape_formula(cell: str) -> str:
    """Prefix ``cell`` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if _FORMULA_PATTERN.match(cell) else cell


def _unescape_formula(cell: str) -> str:
    return cell[1:] if escape_formula(cell[1:]) == cell else cell


def parse_table(path: Path, path_column_names: set[str]) -> ParsedTable:
    """Parse a table file, detecting its format, delimiter and header.

    Parameters
    ----------
    path : Path
        The table file.
    path_column_names : set of str
        Normalized column names that identify the header line. In a .csv or .tsv file, a line that directly
        precedes a row with an image path is also a candidate.
    """
    lines, suffix = read_text(path).split("\n"), path.suffix.lower()
    is_csv = suffix in (".csv", ".tsv")
    if suffix in (".jsonl", ".ndjson"):
        header, rows = _parse_json_lines(path, lines)
    elif suffix == ".json":
        header, rows = _parse_json_array(path, "\n".join(lines))
    elif header_location := _find_header(lines, path_column_names, detect_by_next_row=is_csv):
        header, rows = _parse_csv_lines(path, lines, *header_location)
    elif is_csv:
        raise DataError(
            f"{path} has no 'path' column: it starts with {lines[0][:80]!r}. Add the header 'path,label'."
        )
    else:
        header, rows = _parse_list_lines(path, lines, path_column_names)
    if not rows:
        raise DataError(f"{path} lists no images. Each line must contain a path and, optionally, a label.")
    columns = [
        Column(
            name, [_unescape_formula(row[index].strip()) if index < len(row) else "" for row in rows.values()]
        )
        for index, name in enumerate(header)
    ]
    return ParsedTable(columns, list(rows))


def _find_header(
    lines: list[str], path_column_names: set[str], detect_by_next_row: bool
) -> tuple[int, str] | None:
    """Return the line index and the delimiter of the header, which may follow title lines.

    Of several candidates, the first one with the most nonempty cells is the header.
    """
    nonempty_lines = [
        (line_index, line[:_MAX_HEADER_LENGTH])
        for line_index, line in enumerate(lines[:_MAX_HEADER_SEARCH_LINES])
        if line.strip(f" {_DELIMITERS}")
    ]
    header_location, max_cell_count = None, -1
    for position, (line_index, line) in enumerate(nonempty_lines):
        delimiter = max(_DELIMITERS, key=lambda candidate: len(next(csv.reader([line], delimiter=candidate))))
        cells, *next_rows = (
            [cell.strip() for cell in _split_line(text, delimiter)]
            for _, text in nonempty_lines[position : position + 2]
        )
        if any(map(is_image_path, cells)):
            break
        has_path_column = not path_column_names.isdisjoint(map(normalize_column_name, cells))
        precedes_image_row = detect_by_next_row and any(
            len(row) <= len(cells) and any(map(is_image_path, row)) for row in next_rows
        )
        if (has_path_column or precedes_image_row) and (cell_count := sum(map(bool, cells))) > max_cell_count:
            header_location, max_cell_count = (line_index, delimiter), cell_count
    return header_location


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _parse_csv_lines(path: Path, lines: list[str], header_index: int, delimiter: str) -> _HeaderAndRows:
    reader = csv.reader(
        (line + "\n" for line in lines[header_index:]), delimiter=delimiter, skipinitialspace=True
    )
    rows = {}
    try:
        header = [cell.strip() for cell in next(reader)]
        for cells in reader:
            if any(map(str.strip, cells[len(header) :])):
                raise csv.Error(f"the row has {len(cells)} cells, but the header has {len(header)}")
            if any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:
                rows[header_index + reader.line_num] = cells
    except csv.Error as error:
        raise DataError(
            f"{path}, line {header_index + reader.line_num}: {error}. Quote cells that contain {delimiter!r}."
        ) from error
    return header, rows


def _parse_json_lines(path: Path, lines: list[str]) -> _HeaderAndRows:
    records = {}
    for line_number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records[line_number] = dict(json.loads(line).items())
        except (ValueError, AttributeError) as error:
            raise DataError(
                f"{path}, line {line_number}: expected one JSON object, found {line[:80]!r}."
            ) from error
    return _tabulate_records(records)


def _parse_json_array(path: Path, text: str) -> _HeaderAndRows:
    try:
        records = [_flatten_label_studio_task(dict(record.items())) for record in json.loads(text)]
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise DataError(
            f"{path} is not a JSON array of one object for each image, as Label Studio exports it "
            f"({type(error).__name__}: {error}). If it has one object on each line, rename it to .jsonl."
        ) from error
    return _tabulate_records(dict(enumerate(records, 1)))


def _flatten_label_studio_task(record: dict[str, Any]) -> dict[str, Any]:
    """Convert a task of Label Studio's full JSON format to a flat record. Return any other unchanged."""
    if not {"data", "annotations"} <= record.keys():
        return record
    choices = {
        choice
        for annotation in record["annotations"]
        if not annotation.get("was_cancelled")
        for result in annotation["result"]
        for choice in result["value"].get("choices", ())
    }
    return record["data"] | {"label": sorted(choices) or None}


def _tabulate_records(records: dict[int, dict[str, Any]]) -> _HeaderAndRows:
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    return header, {
        line_number: [_format_json_value(record.get(key)) for key in header]
        for line_number, record in records.items()
    }


def _format_json_value(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)


def _parse_list_lines(path: Path, lines: list[str], path_column_names: set[str]) -> _HeaderAndRows:
    """Parse lines of an image path and a label, which may contain spaces.

    Further columns are delimited by the comma or semicolon that follows the path, or else by tabs.
    """
    rows = {}
    for line_number, line in enumerate(map(str.strip, lines), 1):
        match = _LIST_LINE_PATTERN.fullmatch(line)
        is_comment = line.startswith("#") and not (match and line[1] != " ")
        if not line or is_comment:
            continue
        if match:
            delimiter = match["delimiter"] if match["delimiter"] in (",", ";") else "\t"
            cells = _split_line(match["tail"] or "", delimiter)
            rows[line_number] = [match["path"], *(re.sub(r"^'(.*)'$", r"\1", cell) for cell in cells)]
        elif normalize_column_name(line.split()[0]) not in path_column_names:
            raise DataError(
                f"{path}, line {line_number}: expected an image path and a label, found {line[:80]!r}."
            )
    column_count = max(map(len, rows.values()), default=0)
    header = ["path", "label", *(f"column {index + 1}" for index in range(2, column_count))]
    return header[:column_count], rows
