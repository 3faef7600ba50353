"""The benchmarks' result files. A row that a file holds is not measured again: delete it to repeat it."""

import csv
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from filelock import FileLock

RESULTS_DIRECTORY = Path(__file__).parents[1] / "results"
FIGURES_DIRECTORY = Path(__file__).parents[1] / "docs" / "figures"
Row = Mapping[str, Any]


def read_results(name: str) -> list[dict[str, str]]:
    """Return the rows of ``results/NAME.csv``, or no rows if it does not exist."""
    path = RESULTS_DIRECTORY / f"{name}.csv"
    return list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.exists() else []


def append_result(name: str, key: Row, measure: Callable[..., Row], *arguments: Any) -> None:
    """Append ``key``, the result of ``measure(*arguments)`` and its duration, unless a row has ``key``."""
    if any(_matches_key(row, key) for row in read_results(name)):
        return
    start_time = time.perf_counter()
    values = measure(*arguments)
    values = {"seconds": time.perf_counter() - start_time, **values}
    new_row = {
        **{column: str(value) for column, value in key.items()},
        **{column: f"{value:.4g}" for column, value in values.items()},
    }
    with FileLock(RESULTS_DIRECTORY / ".lock"):  # Several processes may append to one file.
        rows = [*(row for row in read_results(name) if not _matches_key(row, key)), new_row]
        temporary_path = RESULTS_DIRECTORY / f".{name}.csv.tmp"
        with temporary_path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(new_row | rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
        temporary_path.replace(RESULTS_DIRECTORY / f"{name}.csv")
    print(json.dumps(new_row), flush=True)


def _matches_key(row: Row, key: Row) -> bool:
    return all(row[column] == str(value) for column, value in key.items())


def format_table(
    rows: Iterable[Row],
    row_key: str,
    column_key: str,
    value_key: str,
    aggregate: Callable = fmean,
    digits: int = 1,
) -> str:
    """Format a Markdown pivot table that aggregates ``value_key`` by ``row_key`` and ``column_key``."""
    cells = defaultdict(list)
    for row in rows:
        cells[row[row_key], row[column_key]].append(float(row[value_key]))
    row_names, column_names = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))

    def format_cell(row_name: str, column_name: str) -> str:
        values = cells.get((row_name, column_name))
        return f"{aggregate(values):.{digits}f}" if values else ""

    lines = [[f"{value_key}: {row_key} \\ {column_key}", *column_names], ["---"] * (1 + len(column_names))]
    lines += [[name, *(format_cell(name, column_name) for column_name in column_names)] for name in row_names]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
