"""Assembly of a ``Task`` from listings whose classes are matched."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import numpy as np

from mada.data.datasets.class_matching import MatchedListings
from mada.data.datasets.label_shift import sample_long_tail
from mada.data.errors import DataError
from mada.data.images.alpha_channel import describe_alpha_data
from mada.data.images.file_store import open_image_files
from mada.data.images.image_format import ImageFormat
from mada.data.readers.listing import Listing, concatenate_listings
from mada.data.storage.sample_store import SampleStore, concatenate_stores
from mada.data.task import UNKNOWN, Split, Task


def assemble_task(
    listings: MatchedListings,
    *,
    image_format: ImageFormat | None,
    cache_directory: Path,
    shift: float,
    rng: np.random.Generator,
    split_domain: bool = False,
) -> Task:
    """Open the samples of ``listings``, and select the target samples to train on.

    Parameters
    ----------
    listings : MatchedListings
        The result of ``match_classes``.
    image_format : ImageFormat or None
        Preprocessing parameters. None if all listings hold arrays that need no preprocessing.
    cache_directory : Path
        Root directory of the cache.
    shift : float
        Exponent of the label shift that is applied to the target training samples.
    rng : numpy.random.Generator
        Source of randomness for the label shift.
    split_domain : bool
        For a domain that is both source and target: keep every second image in the source, and remove those
        images from the target.
    """
    if shift and not all(listings.target.labels):
        raise DataError(
            f"data.shift={shift:g} resamples classes, but {listings.target.origin} lacks labels. "
            "Set data.shift=0."
        )
    domains = [listing for listing in (listings.source, listings.target, listings.test) if listing]
    splits, white_levels = _open_splits(domains, listings.classes, image_format, cache_directory)
    source, target = splits[:2]
    test = None
    if listings.test:  # A label that is not a class counts as an error, so it gets an index of its own.
        test_classes = list(dict.fromkeys([*listings.classes, UNKNOWN]))
        test = Split.from_class_names(splits[2].images, splits[2].names, listings.test.labels, test_classes)
    has_only_files = listings.source.samples is None and listings.target.samples is None
    white_level = white_levels[1] if has_only_files else white_levels[0]

    target_indices = np.arange(len(target.names))
    if split_domain:
        source = source.select(np.arange(0, len(source.names), 2))
        target_indices = np.flatnonzero(~np.isin(target.names, source.names))
        target = target.select(target_indices)
    training_target = target
    if shift:
        target_class_names = np.array(listings.target.labels)[target_indices]
        training_target = target.select(sample_long_tail(target_class_names, shift, rng))

    labeled = None
    if listings.labeled:
        labeled_format = image_format and image_format._replace(white_level=white_level)
        labeled = _open_labeled_split(listings.labeled, listings.classes, labeled_format, cache_directory)
    notes = [*listings.notes, *_describe_white_levels(white_levels), *listings.new_class_notes]
    for listing in domains:
        notes += describe_alpha_data(listing.origin, listing.paths) if listing.samples is None else []
    return Task(
        classes=listings.classes,
        source=source,
        unlabelled=training_target.images,
        held_out_labels=training_target.labels,
        target=target,
        test=test,
        notes=tuple(dict.fromkeys(notes)),
        integer_classes=listings.source.has_integer_labels,
        white_level=white_level,
        unlabelled_names=training_target.names,
        labelled=labeled,
    )


def _open_splits(
    listings: Sequence[Listing],
    classes: Sequence[str],
    image_format: ImageFormat | None,
    cache_directory: Path,
) -> tuple[list[Split], list[tuple[int, int]]]:
    """Return one split per listing, and the white level of each listing of files, or [(0, 0)] if none."""
    path_groups = [listing.paths for listing in listings if listing.samples is None]
    file_stores = []
    if image_format:  # Only the source's files are required: see ``exclude_unreadable_images``.
        required_group_count = int(listings[0].samples is None)
        file_stores = open_image_files(path_groups, image_format, cache_directory, required_group_count)
    remaining_stores = iter(file_stores)
    splits = [
        Split.from_class_names(
            listing.samples or next(remaining_stores), listing.paths, listing.labels, classes
        )
        for listing in listings
    ]
    return splits, [store.image_format.white_level for store in file_stores] or [(0, 0)]


def _describe_white_levels(white_levels: list[tuple[int, int]]) -> list[str]:
    if not any(white_levels[-1]):  # Each set inherits the previous set's level, so the last one suffices.
        return []
    texts = (" and ".join(f"{level:,}" for level in levels if level) or "255" for levels in white_levels)
    return [f"Some images have more than 8 bits. The white levels of the sets are {'; '.join(texts)}."]


def _open_labeled_split(
    listings: Sequence[Listing],
    classes: Sequence[str],
    image_format: ImageFormat | None,
    cache_directory: Path,
) -> Split:
    """Create the split of ``data.labelled``. Each sample's name includes the input that labels it."""
    array_stores = [listing.samples for listing in listings if listing.samples]
    merged = concatenate_listings(listings)
    samples: SampleStore
    if len(array_stores) == len(listings):
        samples = reduce(concatenate_stores, array_stores)
    elif array_stores:
        raise DataError("data.labelled mixes arrays and image files. Pass only arrays or only image files.")
    elif image_format is None:
        raise DataError(f"The model takes arrays, but {listings[0].origin} contains image files.")
    else:
        (samples,) = open_image_files([merged.paths], image_format, cache_directory)
    names = [f"{path} in {listing.origin}" for listing in listings for path in listing.paths]
    return Split.from_class_names(samples, names, merged.labels, list(dict.fromkeys([*classes, UNKNOWN])))
