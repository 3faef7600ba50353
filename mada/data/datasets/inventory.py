"""Checks and statistics of a task that are reported before training."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mada.data.errors import format_truncated_list
from mada.data.images.near_copies import find_near_copies
from mada.data.storage.cache import compute_sample_digests
from mada.data.task import UNKNOWN, UNSCORED, Split, Task

_MIN_RECOMMENDED_CLASS_SIZE = 5
_MAX_LISTED_CLASSES = 100


def mask_source_duplicates(task: Task, image_task: Task | None = None) -> Task:
    """Exclude the target and test samples that are copies or near-copies of a source sample from scoring.

    The result also has a note on each overlap between the sets, on copies that have different labels, and on
    classes with few source samples.

    Parameters
    ----------
    task : Task
        The network's inputs, which identify the exact copies.
    image_task : Task, optional
        The same task before feature extraction, whose images identify the near-copies. Defaults to ``task``.
    """
    image_task, class_names = image_task or task, (*task.classes, UNKNOWN)
    source_digests = compute_sample_digests(task.source.images)
    digest_to_index = {digest: index for index, digest in enumerate(source_digests)}
    notes, conflicts = [], _list_internal_conflicts(task.source, source_digests, class_names)

    def mask_copies(role: str, split: Split, image_split: Split, digests: Sequence[str]) -> Split:
        source_indices = torch.tensor([digest_to_index.get(digest, -1) for digest in digests])
        if ((split.labels != UNSCORED) & (source_indices < 0)).any():
            near_indices = find_near_copies(image_split.images, image_task.source.images)
            source_indices = source_indices.where(source_indices >= 0, near_indices)
        conflicts.extend(_list_conflicts(split, task.source, source_indices, class_names))
        if copy_indices := (source_indices >= 0).nonzero()[:, 0].tolist():
            names = format_truncated_list((split.names[index] for index in copy_indices), 2)
            notes.append(
                f"{len(copy_indices):,} {role} images are also in the source, as copies or near-copies, "
                f"and are not scored: {names}."
            )
        split = replace(split, labels=split.labels.masked_fill(source_indices >= 0, UNSCORED))
        conflicts.extend(_list_internal_conflicts(split, digests, class_names))
        return split

    target_digests = compute_sample_digests(task.target.images)
    target = mask_copies("target", task.target, image_task.target, target_digests)
    if (test := task.test) and image_task.test:
        test_digests = compute_sample_digests(test.images)
        test = mask_copies("test", test, image_task.test, test_digests)
        target_only_digests = set(target_digests) - digest_to_index.keys()
        if overlap_count := sum(digest in target_only_digests for digest in test_digests):
            notes.append(
                f"{overlap_count:,} test images are also in the target, "
                "and are trained on without their labels."
            )
        if (test.labels == UNSCORED).all():
            notes.append("No test image can be scored, so any reported accuracy is that on the target.")
    if conflicts:
        notes.append(
            f"These copies have different labels: {format_truncated_list(dict.fromkeys(conflicts))}."
        )
    return replace(
        task, target=target, test=test, notes=(*task.notes, *notes, *_describe_small_classes(task))
    )


def _list_internal_conflicts(split: Split, digests: Sequence[str], class_names: Sequence[str]) -> list[str]:
    """Describe the samples of ``split`` whose label differs from that of an earlier, identical sample."""
    digest_to_index = dict[str, int]()
    first_indices = [digest_to_index.setdefault(digest, index) for index, digest in enumerate(digests)]
    return _list_conflicts(split, split, torch.tensor(first_indices), class_names)


def _list_conflicts(
    copies: Split, originals: Split, original_indices: Tensor, class_names: Sequence[str]
) -> list[str]:
    """Describe the samples whose label differs from that at ``original_indices`` (n,), where −1 is none."""
    labels, original_labels = copies.labels, originals.labels[original_indices]
    is_conflict = (
        (original_indices >= 0) & (labels >= 0) & (original_labels >= 0) & (labels != original_labels)
    )
    conflicts = torch.stack([torch.arange(len(labels)), labels, original_indices, original_labels], 1)
    return [
        f"{originals.names[original_index]} is {class_names[original_label]!r} "
        f"but {copies.names[index]} is {class_names[label]!r}"
        for index, label, original_index, original_label in conflicts[is_conflict].tolist()
    ]


def _describe_small_classes(task: Task) -> list[str]:
    if task.has_synthetic_source:
        return []
    class_sizes = task.source.labels.bincount(minlength=len(task.classes)).tolist()
    small_classes = [
        f"{name} ({size})"
        for name, size in zip(task.classes, class_sizes, strict=True)
        if 0 < size < _MIN_RECOMMENDED_CLASS_SIZE
    ]
    if not small_classes:
        return []
    return [
        f"These classes have fewer than {_MIN_RECOMMENDED_CLASS_SIZE} source images: "
        f"{format_truncated_list(small_classes, 20)}."
    ]


def format_class_table(task: Task) -> str:
    """Format the number of samples of each class in each split as a text table."""
    source = None if task.has_synthetic_source else task.source
    all_splits = {"source": source, "target": task.target, "labelled": task.labelled, "test": task.test}
    splits = {role: split for role, split in all_splits.items() if split}
    bin_count = len(task.classes) + 2  # The first bin counts UNSCORED, and the last the labels of no class.
    counts = torch.stack([(split.labels + 1).bincount(minlength=bin_count) for split in splits.values()], 1)
    unscored_counts, class_counts, unknown_counts = counts[0], counts[1:-1], counts[-1]
    rows = list(zip(task.classes, class_counts, strict=True))[:_MAX_LISTED_CLASSES]
    if len(omitted_counts := class_counts[_MAX_LISTED_CLASSES:]):
        rows.append((f"({len(omitted_counts):,} more)", omitted_counts.sum(0)))
    if unknown_counts.any():
        rows.append((UNKNOWN, unknown_counts))
    if unscored_counts.any():
        rows.append(("(not scored)", unscored_counts))
    table = [["class", *splits], *([name, *(f"{count:,}" for count in row.tolist())] for name, row in rows)]
    name_width = min(40, max(len(row[0]) for row in table))
    return "\n".join(row[0].ljust(name_width) + "".join(cell.rjust(9) for cell in row[1:]) for row in table)
