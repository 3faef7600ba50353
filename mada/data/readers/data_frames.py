"""Conversion of DataFrames to feature matrices, and matching of their columns by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mada.data.errors import DataError, format_truncated_list


def read_data_frame(frame: Any, origin: str) -> tuple[NDArray[np.float32], tuple[str, ...]]:
    """Return the values (n, n_features) and the column names of a pandas or Polars DataFrame.

    Raises
    ------
    DataError
        If a column is not numeric or boolean, or has missing values. The message names the column.
    """
    names = tuple(map(str, frame.columns))
    if len(set(names)) < len(names):
        duplicates = dict.fromkeys(repr(name) for name in names if names.count(name) > 1)
        raise DataError(
            f"{origin} has several columns named {format_truncated_list(duplicates)}. Rename them."
        )
    values = np.empty(frame.shape, np.float32)
    for index, name in enumerate(frame.columns):
        column = np.asarray(frame[name])
        try:
            values[:, index] = column if column.dtype.kind in "biufO" else np.nan
        except TypeError, ValueError:
            values[:, index] = np.nan
        if not np.isfinite(values[:, index]).all():
            raise DataError(
                f"{origin}: the column {name!r} ({frame[name].dtype}) has values that are missing, NaN, "
                "infinite or not numbers. Replace or encode them, or drop the column."
            )
    return values, names


def find_column_order(names: Sequence[str], expected_names: Sequence[str], origin: str) -> list[int] | None:
    """Return the index in ``names`` of each of ``expected_names``, or None if columns match by position.

    They do if the names are equal, or if they differ and one side has only the default names 0, 1, 2, ...

    Raises
    ------
    DataError
        If a column is missing or unexpected.
    """
    name_to_index, expected_set = {name: index for index, name in enumerate(names)}, set(expected_names)
    if name_to_index.keys() == expected_set:
        return (
            None if list(names) == list(expected_names) else [name_to_index[name] for name in expected_names]
        )
    if any(list(side) == list(map(str, range(len(side)))) for side in (names, expected_names)):
        return None
    missing = format_truncated_list(repr(name) for name in expected_names if name not in name_to_index)
    unexpected = format_truncated_list(repr(name) for name in names if name not in expected_set)
    raise DataError(
        f"{origin} does not have the columns of the training data. "
        f"Missing: {missing or 'none'}. Unexpected: {unexpected or 'none'}. Rename, add or drop them."
    )
