"""``predictions.csv``: one row for each predicted image."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mada.data.readers.table_parser import escape_formula
from mada.data.storage.atomic import atomic_write

_COLUMNS = ("path", "label", "confidence", "novelty")


class Prediction(NamedTuple):
    """The predicted class of one input. If the input is not a file, ``path`` is its index."""

    path: str | int
    label: str | int
    confidence: float


def write_predictions(path: Path, rows: Iterable[Sequence[Any]], classes: Sequence[Any] = ()) -> None:
    """Stream predictions to a CSV file, atomically.

    Text that a spreadsheet would evaluate as a formula gets a leading apostrophe. NaN is an empty cell.

    Parameters
    ----------
    path : Path
    rows : iterable of sequences
        Each holds the fields of a ``Prediction``, the novelty, and the probability of each of ``classes``.
    classes : sequence
        Names of the probability columns.
    """
    class_columns = [f"{name} (class)" if name in _COLUMNS else escape_formula(str(name)) for name in classes]
    with (
        atomic_write(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow([*_COLUMNS, *class_columns])
        for name, label, *values in rows:
            numbers = (f"{value:.4f}".replace("nan", "") for value in values)
            writer.writerow([escape_formula(str(name)), escape_formula(str(label)), *numbers])
