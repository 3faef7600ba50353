"""Conversion of integer labels to class names."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

from mada.data.datasets.class_order import sort_class_names
from mada.data.errors import DataError, format_truncated_list
from mada.data.readers.listing import Listing, normalize_class_name


def apply_class_names(listing: Listing, index_to_name: Mapping[str, str]) -> Listing:
    """Replace the integer labels of ``listing`` with their names in ``data.names``."""
    label_to_id = {
        label: str(int(label)) for label in set(listing.labels) if re.fullmatch(r"-?[0-9]+", label)
    }
    if unnamed_ids := sort_class_names(set(label_to_id.values()) - index_to_name.keys()):
        raise DataError(
            f"data.names has no name for the label {format_truncated_list(unnamed_ids)} of {listing.origin}. "
            "A list is indexed from 0; for other integers, write 'data.names={1:cat,2:dog}'."
        )
    new_names = {
        label: normalize_class_name(index_to_name[class_id]) for label, class_id in label_to_id.items()
    }
    return listing.rename_labels(new_names)._replace(id_to_name=None, has_integer_labels=False)


def translate_dataset_ids(listing: Listing, source: Listing) -> Listing:
    """Match integers to names through ``class_to_idx``, if only one of ``listing`` and ``source`` has it."""
    if listing.name_to_id and source.has_integer_labels and set(source.labels).isdisjoint(listing.name_to_id):
        return listing.rename_labels(listing.name_to_id)
    if source.name_to_id and listing.has_integer_labels:
        return listing.rename_labels({class_id: name for name, class_id in source.name_to_id.items()})
    return listing


def reconcile_ids(listings: Sequence[Listing], source_count: int = 0) -> tuple[list[Listing], list[str]]:
    """Name each table's integer labels after its image directories, or else after those of other tables.

    The first ``source_count`` listings are sources. If their class names are not IDs, a table keeps labels
    that are all class names, unless its directories are named after classes.

    Returns
    -------
    listings : list of Listing
        The renamed listings. They are unchanged if two tables have no directory name in common, because the
        directories are then not classes.
    notes : list of str
        Warnings about the renaming, and about tables that number their classes differently.

    Raises
    ------
    DataError
        If a table depends on the numbering of other tables, and that numbering is inconsistent.
    """
    sources = [source for source in listings[:source_count] if source.id_to_name is None]
    source_labels = {"", *(label for source in sources for label in source.labels)}
    listings = [
        listing._replace(id_to_name=None)
        if listing.id_to_name
        and source_labels >= set(listing.labels)
        and not source_labels >= set(listing.id_to_name.values())
        else listing
        for listing in listings
    ]
    mappings = [(listing.origin, listing.id_to_name) for listing in listings if listing.id_to_name]
    name_sets = [set(mapping.values()) for _, mapping in mappings]
    if any(first.isdisjoint(second) for first, second in combinations(name_sets, 2)):
        return list(listings), []
    renaming_notes = [
        f"The integer labels of {origin} are named after their directories: "
        f"{format_truncated_list((f'{class_id} is {name}' for class_id, name in mapping.items()), 3)}. "
        "Set data.names to override these names."
        for origin, mapping in mappings
        if any(class_id != name for class_id, name in mapping.items())
    ]
    conflicts = [
        f"The integer labels of {first_origin} and {second_origin} contradict each other: {conflict}."
        for (first_origin, first), (second_origin, second) in combinations(mappings, 2)
        if (conflict := _describe_conflict(first, second))
    ]
    listings = [listing.rename_labels(listing.id_to_name or {}) for listing in listings]
    merged_mapping = {class_id: name for _, mapping in mappings for class_id, name in mapping.items()}
    class_names = {label for listing in listings if listing.id_to_name != {} for label in listing.labels}
    reconciled_listings = []
    for listing in listings:
        has_unnamed_ids = listing.id_to_name == {} and not class_names >= set(listing.labels) - {""}
        if has_unnamed_ids and merged_mapping:
            if conflicts:
                raise DataError(
                    f"{conflicts[0]} So those of {listing.origin} are ambiguous. "
                    "Replace them with class names."
                )
            _validate_directory_ids(listing, merged_mapping)
            listing = listing.rename_labels(merged_mapping)
        reconciled_listings.append(listing)
    conflict_notes = [f"{conflict} Classes are matched by directory name." for conflict in conflicts]
    return reconciled_listings, conflict_notes + renaming_notes


def _describe_conflict(first: dict[str, str], second: dict[str, str]) -> str | None:
    """Describe the first disagreement between two ID-to-name mappings, or return None."""
    second_ids = {name: class_id for class_id, name in second.items()}
    for class_id, name in first.items():
        if second_ids.get(name, class_id) != class_id:
            return f"{name} is {class_id} in one and {second_ids[name]} in the other"
        if second.get(class_id, name) != name:
            return f"{class_id} is {name} in one and {second[class_id]} in the other"
    return None


def _validate_directory_ids(listing: Listing, id_to_name: dict[str, str]) -> None:
    """Raise if the most frequent label in a class directory differs from the class's ID in ``id_to_name``."""
    pair_counts = Counter(
        (Path(path).parent.name, label) for path, label in zip(listing.paths, listing.labels, strict=True)
    )
    majority_ids = {name: label for (name, label), _ in reversed(pair_counts.most_common()) if label}
    for class_id, name in id_to_name.items():
        if majority_ids.get(name, class_id) != class_id:
            raise DataError(
                f"The integer labels of {listing.origin} contradict another list's: {name} is "
                f"{majority_ids[name]} in it and {class_id} in the other. Renumber one, or write class names."
            )
