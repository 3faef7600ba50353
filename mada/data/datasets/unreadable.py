"""Exclusion of the target and test files that cannot be decoded."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mada.data.errors import UnreadableImagesError, format_truncated_list
from mada.data.task import Split, Task

_MAX_LISTED_FILES = 20


def exclude_unreadable_images(task: Task, error: UnreadableImagesError) -> Task:
    """Remove the files of ``error`` from the target and the test set, and add a note that names them.

    Raises
    ------
    UnreadableImagesError
        ``error`` itself, if a file belongs to the source or to ``data.labelled``, or if a set becomes empty.
    """
    for split in (task.source, task.labelled):
        if split and not error.errors.keys().isdisjoint(getattr(split.images, "paths", ())):
            raise error

    def find_readable(names: Sequence[str]) -> NDArray[np.int64]:
        if not len(indices := np.flatnonzero([name not in error.errors for name in names])):
            raise error
        return indices

    target = training_target = task.target.select(find_readable(task.target.names))
    if task.unlabelled is not task.target.images:
        training_target = Split(task.unlabelled, task.unlabelled_names, task.held_out_labels)
        training_target = training_target.select(find_readable(training_target.names))
    note = (
        f"{len(error.errors):,} target or test images cannot be read, and get no prediction: "
        f"{format_truncated_list(error.errors.values(), _MAX_LISTED_FILES)}."
    )
    return replace(
        task,
        target=target,
        unlabelled=training_target.images,
        unlabelled_names=training_target.names,
        held_out_labels=training_target.labels,
        test=task.test and task.test.select(find_readable(task.test.names)),
        notes=(*task.notes, note),
    )
