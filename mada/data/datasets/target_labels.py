"""Assignment of the labels in ``data.labelled`` to target samples."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mada.data.errors import DataError, format_truncated_list
from mada.data.storage.cache import compute_sample_digests
from mada.data.storage.sample_store import concatenate_stores
from mada.data.task import UNKNOWN, UNSCORED, Split, Task


def attach_target_labels(task: Task) -> Task:
    """Match ``task.labelled`` to the target samples by content, and set ``task.target_labels``.

    Labeled samples and their duplicates are excluded from scoring. Those that the target lacks are appended
    to its training samples. Samples labeled ``UNKNOWN`` are not trained on unless that is a class.

    Raises
    ------
    DataError
        If two identical samples have different labels, or no target sample is left to train on.
    """
    if (labeled := task.labelled) is None:
        return task
    digest_to_index = _index_by_digest(labeled, (*task.classes, UNKNOWN))
    labels = labeled.labels.tolist()

    def look_up_labels(digests: Sequence[str]) -> Tensor:
        return torch.tensor(
            [labels[digest_to_index[digest]] if digest in digest_to_index else UNSCORED for digest in digests]
        )

    def mask_training_labels(split: Split) -> Split:
        training_labels = look_up_labels(compute_sample_digests(split.images))
        scored_labels = split.labels.masked_fill(training_labels >= 0, UNSCORED)
        return replace(split, labels=scored_labels, training_labels=training_labels)

    target_digests = compute_sample_digests(task.unlabelled)
    new_digests = sorted(digest_to_index.keys() - set(target_digests))
    new_samples = labeled.select(np.array([digest_to_index[digest] for digest in new_digests], int))
    training_target = Split(
        concatenate_stores(task.unlabelled, new_samples.images) if new_digests else task.unlabelled,
        [*task.unlabelled_names, *new_samples.names],
        torch.cat([task.held_out_labels, new_samples.labels]),
    )
    target_labels, notes = torch.cat([look_up_labels(target_digests), new_samples.labels]), []
    if (is_unknown := target_labels == len(task.classes)).any():
        training_target = training_target.select(np.flatnonzero(~is_unknown.numpy()))
        target_labels = target_labels[~is_unknown]
        notes.append(
            f"{is_unknown.sum()} images are labelled {UNKNOWN}, and are not trained on. "
            "Set data.unknown=true to detect further images of unknown classes."
        )
    if not len(target_labels):
        raise DataError(f"Every target image is labelled {UNKNOWN}, so there is nothing to adapt to.")
    source_relabels = look_up_labels(compute_sample_digests(task.source.images))
    is_conflicting = (source_relabels >= 0) & (source_relabels != task.source.labels)
    if conflicting_indices := is_conflicting.nonzero()[:, 0].tolist():
        names = format_truncated_list((task.source.names[index] for index in conflicting_indices), 3)
        notes.append(f"These source images have a different label in data.labelled: {names}.")
    return replace(
        task,
        unlabelled=training_target.images,
        unlabelled_names=training_target.names,
        held_out_labels=training_target.labels,
        target_labels=target_labels if target_labels.max() >= 0 else None,
        target=mask_training_labels(task.target),
        test=task.test and mask_training_labels(task.test),
        notes=(*task.notes, *notes),
    )


def _index_by_digest(labeled: Split, class_names: Sequence[str]) -> dict[str, int]:
    """Map each content digest to the index of its first sample. Raise if duplicates have different labels."""
    digest_to_index, labels, conflicts = dict[str, int](), labeled.labels.tolist(), []
    for index, digest in enumerate(compute_sample_digests(labeled.images)):
        first_index = digest_to_index.setdefault(digest, index)
        if labels[first_index] != labels[index]:
            conflicts.append(
                f"{labeled.names[first_index]} is {class_names[labels[first_index]]!r}, "
                f"but {labeled.names[index]} is {class_names[labels[index]]!r}"
            )
    if conflicts:
        header = "data.labelled assigns different labels to identical images. Keep one label of each pair:"
        raise DataError("\n".join([header, *conflicts]))
    return digest_to_index
