"""Conversion of the labels of arrays and Datasets to class names."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from mada.data.errors import DataError
from mada.data.readers.arrays import LABEL_KEYS, ArrayDataset, convert_to_numpy, is_hugging_face_dataset
from mada.data.readers.listing import normalize_class_name

_MISSING_IDS = {"", "-1"}

type _IdToName = dict[str, str]


class ArrayLabels(NamedTuple):
    """The labels of an ``ArrayDataset``. The attributes are those of ``Listing``."""

    labels: list[str]
    has_integer_labels: bool = False
    name_to_id: dict[str, str] | None = None
    notes: tuple[str, ...] = ()


def read_array_labels(dataset: ArrayDataset, item_labels: Sequence[Any] = ()) -> ArrayLabels:
    """Convert the labels of ``dataset`` to class names. None, NaN and ``pandas.NA`` become empty names.

    Parameters
    ----------
    dataset : ArrayDataset
        Its ``labels`` take precedence over ``item_labels``.
    item_labels : sequence
        The labels that ``iterate_array_batches`` yielded. Integers are named through ``class_to_idx``.
    """
    values = list(map(convert_to_numpy, item_labels)) if dataset.labels is None else dataset.labels.tolist()
    labels, has_integer_labels = _format_labels(values, dataset.origin)
    if dataset.label_name and (missing_count := labels.count("")):
        note = f"{dataset.origin}: the column {dataset.label_name!r} has {missing_count:,} missing labels."
        return ArrayLabels(labels, has_integer_labels, notes=(note,))
    if dataset.labels is not None or not has_integer_labels:
        return ArrayLabels(labels, has_integer_labels)
    return _name_class_ids(dataset, labels)


def _format_labels(values: list[Any], origin: str) -> tuple[list[str], bool]:
    """Return each label as a string, and whether all that are not missing are integers."""
    for value in values:
        if getattr(value, "size", 1) != 1:
            raise DataError(f"{origin} has labels of shape {value.shape}. Pass one class for each input.")
    values = [value.item() if isinstance(value, np.ndarray | np.generic) else value for value in values]
    # pandas.NA equals itself as NA, not as True.
    values = [value if (value == value) is True else None for value in values]
    present = [value for value in values if value is not None]
    if present and all(isinstance(value, Real) and not isinstance(value, bool) for value in present):
        if not all(value % 1 == 0 for value in present):
            raise DataError(
                f"The labels of {origin} are not all whole numbers. Pass integers or class names."
            )
        return ["" if value is None else str(int(value)) for value in values], True
    texts = (value.decode() if isinstance(value, bytes) else value for value in values)
    return ["" if text is None else normalize_class_name(str(text)) for text in texts], False


def _name_class_ids(dataset: ArrayDataset, class_ids: list[str]) -> ArrayLabels:
    """Name the integer labels of a Dataset, each through the ``class_to_idx`` of the part that it is from."""
    notes: list[str] = []
    mappings = _list_mappings(dataset.inputs, dict(enumerate(class_ids)), dataset.origin, notes)
    distinct_mappings = list({id(mapping): mapping for mapping in mappings.values() if mapping}.values())
    if not distinct_mappings:
        return ArrayLabels(class_ids, has_integer_labels=True, notes=tuple(notes))
    # A part without class_to_idx is named like the others.
    common_mapping = {} if all(mappings.values()) else _merge_mappings(distinct_mappings, dataset.origin)
    labels = []
    for index, class_id in enumerate(class_ids):
        mapping = mappings[index] or common_mapping
        if class_id not in mapping and class_id not in _MISSING_IDS:
            raise DataError(
                f"{dataset.origin} has the label {class_id}, which its class_to_idx lacks. Add it."
            )
        labels.append(mapping.get(class_id, ""))
    is_consistent = all(mapping == distinct_mappings[0] for mapping in distinct_mappings)
    name_to_id = (
        {name: class_id for class_id, name in distinct_mappings[0].items()} if is_consistent else None
    )
    return ArrayLabels(labels, name_to_id=name_to_id, notes=tuple(notes))


def _list_mappings(
    dataset: Any, class_ids: dict[int, str], origin: str, notes: list[str]
) -> dict[int, _IdToName]:
    """Return the ID-to-name mapping, which may be empty, for each item index in ``class_ids``."""
    if getattr(dataset, "target_transform", None):
        return {index: {} for index in class_ids}
    if isinstance(dataset, Subset):
        indices = {index: int(dataset.indices[index]) for index in class_ids}
        inner_ids = {indices[index]: class_id for index, class_id in class_ids.items()}
        mappings = _list_mappings(dataset.dataset, inner_ids, origin, notes)
        return {index: mappings[inner_index] for index, inner_index in indices.items()}
    if isinstance(dataset, ConcatDataset):
        mappings = {}
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            start = end - len(part)  # type: ignore[arg-type]
            inner_ids = {index - start: class_ids[index] for index in range(start, end) if index in class_ids}
            part_mappings = _list_mappings(part, inner_ids, origin, notes)
            mappings |= {start + index: mapping for index, mapping in part_mappings.items()}
        return mappings
    if (mapping := _get_own_mapping(dataset)) is not None:
        return dict.fromkeys(class_ids, mapping)
    return _list_wrapper_mappings(dataset, class_ids, origin, notes)


def _list_wrapper_mappings(
    wrapper: Any, class_ids: dict[int, str], origin: str, notes: list[str]
) -> dict[int, _IdToName]:
    """Use the mappings of the Datasets in the attributes of ``wrapper``, unless it changes their labels."""
    parts = _list_inner_datasets(wrapper)
    if (
        len(parts) == 1
        and (expected_ids := _get_declared_ids(parts[0]))
        and _get_length(wrapper) == len(expected_ids)
    ):
        pairs = {(expected_ids[index], class_id) for index, class_id in class_ids.items()}
        if all(expected_id == class_id for expected_id, class_id in pairs):
            return _list_mappings(parts[0], class_ids, origin, notes)
        if len(pairs) == len(dict(pairs)):  # Each label is a function of the inner label.
            return {index: {} for index in class_ids}
    if mapping := _merge_mappings([mapping for part in parts for mapping in _collect_mappings(part)], origin):
        if not mapping.keys() >= set(class_ids.values()) - _MISSING_IDS:
            return {index: {} for index in class_ids}
        notes.append(
            f"{origin}: its labels are named through the class_to_idx of the Dataset that it wraps. "
            f"If {type(wrapper).__name__} renumbers them, give it a class_to_idx of its own."
        )
    return dict.fromkeys(class_ids, mapping)


def _get_own_mapping(dataset: Any) -> _IdToName | None:
    """Read ``class_to_idx``, the ``classes`` beside ``samples``, or a Hugging Face ``ClassLabel``."""
    if isinstance(class_to_idx := getattr(dataset, "class_to_idx", None), Mapping):
        pairs = [(int(class_id), name) for name, class_id in class_to_idx.items()]
    elif hasattr(dataset, "samples") and hasattr(dataset, "classes"):
        pairs = list(enumerate(dataset.classes))
    elif isinstance(features := getattr(dataset, "features", None), Mapping):
        label_feature = next((features[key] for key in LABEL_KEYS if key in features), None)
        pairs = list(enumerate(getattr(label_feature, "names", ())))
    else:
        return None
    mapping = {str(class_id): normalize_class_name(str(name)) for class_id, name in pairs}
    # The labels stay integers if several names share one, or if the names restate them, as "7 - seven" does.
    restates_ids = all(name.startswith(f"{class_id} - ") for class_id, name in mapping.items())
    return {} if restates_ids or len(mapping) < len(pairs) else mapping


def _list_inner_datasets(wrapper: Any) -> list[Any]:
    values = getattr(wrapper, "__dict__", {}).values()
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [
        item
        for item in items
        if item is not wrapper and (isinstance(item, Dataset) or is_hugging_face_dataset(item))
    ]


def _collect_mappings(dataset: Any) -> list[_IdToName]:
    if getattr(dataset, "target_transform", None):
        return []
    if (mapping := _get_own_mapping(dataset)) is not None:
        return [mapping]
    return [mapping for part in _list_inner_datasets(dataset) for mapping in _collect_mappings(part)]


def _merge_mappings(mappings: list[_IdToName], origin: str) -> _IdToName:
    merged: _IdToName = {}
    for class_id, name in (item for mapping in mappings for item in mapping.items()):
        if merged.setdefault(class_id, name) != name:
            raise DataError(
                f"{origin} joins Datasets in which the label {class_id} is {merged[class_id]!r} and "
                f"{name!r}. Give each part a class_to_idx, and join them with ConcatDataset."
            )
    return merged


def _get_declared_ids(dataset: Any) -> list[str] | None:
    """Return the label of each item from the ``targets`` attributes, without reading an item."""
    if isinstance(dataset, Subset):
        inner_ids = _get_declared_ids(dataset.dataset)
        return inner_ids and [inner_ids[index] for index in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        part_ids = list(map(_get_declared_ids, dataset.datasets))
        return [class_id for ids in part_ids for class_id in ids or ()] if all(part_ids) else None
    targets = getattr(dataset, "targets", None)
    return None if targets is None else list(map(str, convert_to_numpy(targets).tolist()))


def _get_length(dataset: Any) -> int | None:
    return len(dataset) if hasattr(dataset, "__len__") else None
