"""The samples that have no label, or that belong to a split other than the training split."""

import re
from collections import Counter
from collections.abc import Collection

from mada.data.errors import DataError, format_truncated_list
from mada.data.readers.listing import Listing, get_matching_key

_PLACEHOLDER_PATTERN = re.compile(r"nolabel|unlabell?ed")  # The matching keys of CVAT's and Roboflow's names.


def resolve_missing_labels(listing: Listing, known_classes: Collection[str]) -> Listing:
    """Decide which labels mean "no label". A name in ``known_classes`` is always that class.

    A table's cell that the reader rewrote, such as ``null`` or ``+1``, is restored if it is a known class.
    A placeholder such as ``no_label`` is removed unless it is one. A note counts the removed labels.
    """
    known_keys = set(map(get_matching_key, known_classes))
    cells = listing.labels
    if original_cells := listing.original_cells:
        cells = [original_cells.get(path, label) for path, label in zip(listing.paths, cells, strict=True)]
    keys = {cell: get_matching_key(cell) for cell in set(cells)}
    placeholders = {cell for cell, key in keys.items() if _PLACEHOLDER_PATTERN.fullmatch(key)}
    labels = [
        cell if keys[cell] in known_keys else "" if cell in placeholders else label
        for cell, label in zip(cells, listing.labels, strict=True)
    ]
    listing = listing._replace(labels=labels)
    if removed_cells := Counter(
        cell for cell, label in zip(cells, labels, strict=True) if cell and not label
    ):
        names = format_truncated_list(map(repr, removed_cells))
        listing = listing.add_notes(
            f"{removed_cells.total():,} images in {listing.origin} are treated as unlabelled, because their "
            f"label is {names}. If that is a class, list it in data.names."
        )
    return listing


def exclude_placeholder_samples(source: Listing, known_classes: Collection[str]) -> Listing:
    """Apply ``resolve_missing_labels`` to a source, and remove the files that have a placeholder label.

    A placeholder is a class if the source is not files, or would otherwise have fewer than two classes.
    """
    labels = set(source.labels) - {""}
    other_labels = {label for label in labels if not _PLACEHOLDER_PATTERN.fullmatch(get_matching_key(label))}
    if source.samples is not None or len(other_labels) < 2:
        known_classes = {*known_classes, *(labels - other_labels)}
    resolved = resolve_missing_labels(source, known_classes)
    indices = [index for index, label in enumerate(resolved.labels) if label or not source.labels[index]]
    return resolved if len(indices) == len(source.labels) else resolved.select(indices)


def select_training_rows(listing: Listing) -> Listing:
    """Remove the rows that a table's split column assigns to a split other than the training split."""
    indices = [index for index, path in enumerate(listing.paths) if path not in listing.held_out_paths]
    if len(indices) == len(listing.paths):
        return listing
    if not indices:
        raise DataError(f"Every image of {listing.origin} is in a row whose split is not the training split.")
    return listing.select(indices).add_notes(
        f"{listing.origin} has a split column. Only its {len(indices):,} training rows of "
        f"{len(listing.paths):,} are trained on. To train on all of them, remove that column."
    )


def select_labeled_samples(listing: Listing) -> Listing:
    """Keep the training samples of an entry of ``data.labelled`` that have a label."""
    listing = select_training_rows(listing)
    if not (labeled_indices := [index for index, label in enumerate(listing.labels) if label]):
        message = (
            f"{listing.origin} holds no labels. Fill in its label column, or pass the file that the "
            "labelling page saves. In a directory, put each image in a subdirectory named after its class."
        )
        raise DataError(" ".join([message, *listing.notes]))
    return listing.select(labeled_indices)
