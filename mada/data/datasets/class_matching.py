"""Matching of classes across domains, by name and never by index."""

from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from mada.data.datasets.class_order import sort_class_names
from mada.data.datasets.integer_labels import apply_class_names, reconcile_ids, translate_dataset_ids
from mada.data.datasets.missing_labels import (
    exclude_placeholder_samples,
    resolve_missing_labels,
    select_labeled_samples,
    select_training_rows,
)
from mada.data.errors import DataError, format_truncated_list
from mada.data.readers.listing import (
    Listing,
    concatenate_listings,
    get_matching_key,
    normalize_class_name,
    parse_split_name,
)
from mada.data.readers.path_resolution import strip_zero_padding
from mada.data.task import UNKNOWN

MAX_CLASSES = 5000
_UNKNOWN_ALIASES = {UNKNOWN, "none of these"}


class MatchedListings(NamedTuple):
    """The listings of a task, with one spelling for each class.

    Attributes
    ----------
    classes : tuple of str
        Class names in natural order, with ``UNKNOWN`` last if it is a class.
    source, target : Listing
        The concatenated sources, and the target.
    test : Listing or None
        The test set.
    labeled : list of Listing
        One listing per entry of ``data.labelled``.
    notes : list of str
        The warnings of the readers and of the matching.
    new_class_notes : list of str
        One warning for each class of ``labeled`` that the source lacks.
    """

    classes: tuple[str, ...]
    source: Listing
    target: Listing
    test: Listing | None
    labeled: list[Listing]
    notes: list[str]
    new_class_notes: list[str]


def match_classes(
    sources: Sequence[Listing],
    target: Listing,
    test: Listing | None,
    labeled: Sequence[Listing],
    *,
    index_to_name: Mapping[str, str],
    target_classes: Sequence[str] | None,
    add_unknown_class: bool,
) -> MatchedListings:
    """Determine the classes of a task, and rename the labels of all listings to match them.

    Parameters
    ----------
    sources, target, test, labeled
        The listings of ``data.source``, ``data.target``, ``data.test`` and ``data.labelled``.
    index_to_name : mapping
        Names of integer labels. If it is empty, they are inferred from directory names.
    target_classes : sequence of str or None
        Classes to keep in the target and test sets, for partial adaptation. None keeps all.
    add_unknown_class : bool
        Whether ``UNKNOWN`` is a class even if the source does not have it.
    """
    known_classes = {*index_to_name, *index_to_name.values()}
    sources = [
        exclude_placeholder_samples(_select_training_split(source), known_classes) for source in sources
    ]
    known_classes |= {label for source in sources for label in source.labels}
    targets = [
        resolve_missing_labels(_merge_splits(listing, sources), known_classes)
        for listing in (target, test)
        if listing
    ]
    labeled = [select_labeled_samples(resolve_missing_labels(listing, known_classes)) for listing in labeled]
    source_count, labeled_start = len(sources), len(sources) + len(targets)
    listings = [*sources, *targets, *labeled]
    listings[source_count:] = [
        translate_dataset_ids(listing, sources[0]) for listing in listings[source_count:]
    ]
    if index_to_name:
        listings = [apply_class_names(listing, index_to_name) for listing in listings]
    listings[:labeled_start], id_notes = reconcile_ids(listings[:labeled_start], source_count)
    source_classes = _collect_source_classes(listings[:source_count])
    listings[source_count:] = [
        normalize_labels(listing, source_classes) for listing in listings[source_count:]
    ]
    listings, spelling_notes = unify_class_names(listings)
    notes = [*id_notes, *spelling_notes, *(note for listing in listings for note in listing.notes)]

    sources, labeled = listings[:source_count], listings[labeled_start:]
    source_classes = _collect_source_classes(sources)  # Several sources may have had different spellings.
    new_classes = find_new_classes(labeled, source_classes)
    classes = sort_class_names({*source_classes, *new_classes} - {UNKNOWN})
    if add_unknown_class or UNKNOWN in source_classes:
        classes.append(UNKNOWN)

    targets = []
    for listing in listings[source_count:labeled_start]:
        labels, label_notes = validate_target_labels(listing, classes, is_test=bool(targets))
        notes += label_notes
        targets.append(_filter_classes(listing._replace(labels=labels), target_classes))
    return MatchedListings(
        classes=tuple(classes),
        source=concatenate_listings(sources),
        target=targets[0],
        test=targets[1] if test else None,
        labeled=labeled,
        notes=notes,
        new_class_notes=list(new_classes.values()),
    )


def _select_training_split(source: Listing) -> Listing:
    if not source.splits:
        return select_training_rows(source)
    split_names = format_truncated_list(source.splits)
    training_splits = [name for name in source.splits if parse_split_name(name) == "train"]
    if len(training_splits) != 1:
        raise DataError(
            f"The source {source.origin} appears to contain splits, not classes: {split_names}. "
            "Set data.source to the split to train on. If these are the classes, add data.class_level=1; "
            "to train on all of them, data.class_level=2."
        )
    note = f"{source.origin} contains the splits {split_names}. Only {training_splits[0]} is the source."
    return select_training_rows(source.splits[training_splits[0]]).add_notes(*source.notes, note)


def _merge_splits(target: Listing, sources: Sequence[Listing]) -> Listing:
    """Concatenate the splits of ``target``, unless several of their names are source classes."""
    source_keys = {get_matching_key(label) for source in sources for label in set(source.labels)}
    if not target.splits or len(source_keys & set(map(get_matching_key, target.splits))) > 1:
        return target
    merged = concatenate_listings(list(target.splits.values()))
    return merged._replace(origin=target.origin).add_notes(*target.notes)


def _collect_source_classes(sources: Sequence[Listing]) -> list[str]:
    """Return the sorted source classes. Raise for unlabeled samples, or too few or too many classes."""
    for source in sources:
        if unlabeled_paths := [
            path for path, label in zip(source.paths, source.labels, strict=True) if not label
        ]:
            if source.has_inferred_labels:
                advice = "Put each image in a directory named after its class."
            else:
                advice = "Add a label for each."
            raise DataError(
                f"{len(unlabeled_paths)} of the {len(source.paths)} source images in {source.origin} have no "
                f"class: {format_truncated_list(unlabeled_paths, 3)}. {' '.join([advice, *source.notes])}"
            )
    classes = sort_class_names({label for source in sources for label in source.labels})
    origins = format_truncated_list(source.origin for source in sources)
    if len(classes) < 2:
        raise DataError(f"The source {origins} has one class, {classes[0]!r}. At least two are required.")
    if len(classes) > MAX_CLASSES:
        raise DataError(f"The source {origins} has {len(classes):,} classes; the limit is {MAX_CLASSES:,}.")
    return classes


def normalize_labels(listing: Listing, classes: Sequence[str]) -> Listing:
    """Map "none of these" to ``UNKNOWN``, and restore the spelling of numbers that a spreadsheet changed."""
    padded_names = {strip_zero_padding(name.removeprefix("+")): name for name in classes}
    if len(padded_names) < len(classes):  # Two classes differ only in their padding.
        padded_names = {}
    return listing.rename_labels(
        {
            label: UNKNOWN if label.lower() in _UNKNOWN_ALIASES else padded_names.get(label, label)
            for label in set(listing.labels) - set(classes)
        }
    )


def unify_class_names(listings: Sequence[Listing]) -> tuple[list[Listing], list[str]]:
    """Give names that differ only in case, spaces, hyphens or underscores their first spelling.

    Variants that occur in the same listing, such as "A" and "a", remain separate classes.

    Returns
    -------
    listings : list of Listing
        The renamed listings.
    notes : list of str
        Warnings about the names that were merged, and about those that were not.
    """
    listing_names = [sort_class_names(set(listing.labels) - {""}) for listing in listings]
    ambiguous_keys = {
        key
        for names in listing_names
        for key, count in Counter(map(get_matching_key, names)).items()
        if count > 1
    }
    first_spellings, new_names, separate_names = dict[str, str](), dict[str, str](), []
    for name in dict.fromkeys(name for names in listing_names for name in names):
        if (key := get_matching_key(name)) in ambiguous_keys:
            separate_names.append(repr(name))
        elif first_spellings.setdefault(key, name) != name:
            new_names[name] = first_spellings[key]
    notes = []
    if new_names:
        matches = (f"{name!r} is {new_name!r}" for name, new_name in new_names.items())
        notes.append(f"These classes are matched across the sets: {format_truncated_list(matches, 20)}.")
    if separate_names:
        notes.append(
            f"These are separate classes: {format_truncated_list(separate_names, 20)}. "
            "Use one spelling to merge them."
        )
    return [listing.rename_labels(new_names) for listing in listings], notes


def find_new_classes(listings: Sequence[Listing], classes: Sequence[str]) -> dict[str, str]:
    """Map each label of ``listings`` that is neither in ``classes`` nor ``UNKNOWN`` to a warning about it."""
    notes = {}
    for listing in listings:
        for name in sorted(set(listing.labels) - {*classes, UNKNOWN}):
            similar = get_close_matches(name, classes, n=1, cutoff=0.65)
            advice = f" If you meant {similar[0]!r}, correct it and train again." if similar else ""
            notes[name] = f"{name!r} in {listing.origin} is a new class.{advice}"
    return notes


def validate_target_labels(
    listing: Listing, classes: Sequence[str], is_test: bool = False
) -> tuple[list[str], list[str]]:
    """Check the labels of a target or test listing against ``classes``.

    A label that is not a class counts as an error if ``is_test``, and is otherwise not scored.

    Returns
    -------
    labels : list of str
        The labels of ``listing``. All are empty if they were inferred and none is a class.
    notes : list of str
        Warnings about the samples that cannot be scored.

    Raises
    ------
    DataError
        If the labels are explicit and none is a class.
    """
    label_counts = Counter(label for label in listing.labels if label)
    unknown_names = sort_class_names(label_counts.keys() - set(classes))
    if label_counts and len(unknown_names) == len(label_counts) and unknown_names != [UNKNOWN]:
        message = (
            f"None of the {'names' if listing.has_inferred_labels else 'labels'} in {listing.origin} "
            f"({format_truncated_list(unknown_names)}) is a source class ({format_truncated_list(classes)})"
        )
        if not listing.has_inferred_labels:
            raise DataError(f"{message}. Use the source's class names, set data.names, or remove the labels.")
        return [""] * len(listing.labels), [f"{message}, so its images are treated as unlabelled."]
    notes = []
    if unknown_names:
        treatment = "scored as errors" if is_test else "predicted but not scored"
        treatment = f"scored as {UNKNOWN}" if UNKNOWN in classes else treatment
        notes.append(
            f"{listing.origin} has classes that the source lacks: "
            f"{format_truncated_list(unknown_names, 20)}. "
            f"Their {sum(label_counts[name] for name in unknown_names)} images are {treatment}."
        )
    if label_counts and (unlabeled_count := len(listing.labels) - label_counts.total()):
        notes.append(
            f"{unlabeled_count} images in {listing.origin} have no label. They are predicted but not scored."
        )
    return listing.labels, notes


def _filter_classes(listing: Listing, classes: Sequence[str] | None) -> Listing:
    if classes is None:
        return listing
    requested_classes, present_classes = set(map(normalize_class_name, classes)), set(listing.labels) - {""}
    if missing_classes := requested_classes - present_classes:
        raise DataError(
            f"data.classes: {listing.origin} has no {format_truncated_list(sorted(missing_classes))}. "
            f"It has {format_truncated_list(sorted(present_classes)) or 'no labels'}."
        )
    return listing.select([index for index, label in enumerate(listing.labels) if label in requested_classes])
