"""Conversion of an ``ArrayDataset`` to a ``Listing``."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from mada.data.errors import DataError
from mada.data.images.image_format import ImageFormat
from mada.data.readers.array_labels import read_array_labels
from mada.data.readers.arrays import ArrayDataset, describe_array_channels, iterate_array_batches
from mada.data.readers.listing import Listing
from mada.data.readers.random_transforms import draw_samples, hash_generator_states, seed_python_and_numpy
from mada.data.storage.cache import cache_batch
from mada.data.storage.sample_store import InMemoryStore, OnDiskStore, RedrawingStore, SampleStore

_ROWS_PER_SHARD = 128  # Shard names depend on it, and so do the data fingerprints of saved runs.
_REREAD_ITEM_COUNT = 8


def cache_arrays(
    dataset: ArrayDataset,
    image_format: ImageFormat | None,
    input_shape: tuple[int, ...] | None,
    cache_directory: Path,
    read_item_labels: bool,
) -> Listing:
    """Read ``dataset`` in one pass. Feature vectors stay in memory, and all other inputs go to the cache.

    Parameters
    ----------
    dataset, image_format, input_shape
        See ``iterate_array_batches``.
    cache_directory : Path
        Root directory of the cache.
    read_item_labels : bool
        Whether to use the labels of (input, label) items. Those of a target Dataset are often placeholders.

    Returns
    -------
    Listing
        Its ``samples`` hold the inputs, and its ``paths`` their row indices. They are a ``RedrawingStore`` if
        the Dataset has random transforms. Paths of image files give a listing of those files instead.
    """
    if paths := dataset.list_paths():
        if image_format is None:
            raise DataError(f"The source is arrays of shape {input_shape}. {dataset.origin} must be too.")
        return _create_listing(dataset, paths, None, [])
    with seed_python_and_numpy(torch.initial_seed()):
        generator_states = hash_generator_states()
        samples, item_labels = _read_samples(dataset, image_format, input_shape, cache_directory)
        has_used_generators = hash_generator_states() != generator_states
    notes = describe_array_channels(dataset) if image_format else []
    if isinstance(dataset.inputs, IterableDataset):
        if has_used_generators:
            notes.append(f"{dataset.origin} is an IterableDataset, so its random transforms are drawn once.")
    elif not isinstance(dataset.inputs, np.ndarray | list | tuple):
        redrawing_store = RedrawingStore(samples, partial(draw_samples, dataset, image_format, input_shape))
        if has_used_generators or _has_varying_items(redrawing_store):
            samples = redrawing_store
    row_names = list(map(str, range(len(samples))))
    return _create_listing(dataset, row_names, samples, item_labels if read_item_labels else []).add_notes(
        *notes
    )


def _create_listing(
    dataset: ArrayDataset, paths: list[str], samples: SampleStore | None, item_labels: list[Any]
) -> Listing:
    labels, has_integer_labels, name_to_id, notes = read_array_labels(dataset, item_labels)
    return Listing(
        dataset.origin,
        paths,
        labels or [""] * len(paths),
        notes=notes,
        samples=samples,
        has_integer_labels=has_integer_labels,
        name_to_id=name_to_id,
    )


def _read_samples(
    dataset: ArrayDataset,
    image_format: ImageFormat | None,
    input_shape: tuple[int, ...] | None,
    cache_directory: Path,
) -> tuple[SampleStore, list[Any]]:
    """Return a store of the inputs, and the labels of the items that have one."""
    feature_batches, shard_offsets, item_labels = [], [], []
    shards: list[Path] = []
    is_ndarray = isinstance(dataset.inputs, np.ndarray)  # It is validated in batches, but needs no copy.
    for batch, labels in iterate_array_batches(dataset, image_format, _ROWS_PER_SHARD, input_shape):
        item_labels += labels
        if batch.ndim != 2:
            shard_offsets += [(len(shards), row) for row in range(len(batch))]
            shards.append(cache_batch(batch, cache_directory))
        elif not is_ndarray:
            feature_batches.append(torch.from_numpy(batch))
    if shards:
        return OnDiskStore(shards, torch.tensor(shard_offsets)), item_labels
    if is_ndarray:
        return InMemoryStore(
            torch.from_numpy(np.require(dataset.inputs, np.float32, ["C", "W"]))
        ), item_labels
    return InMemoryStore(torch.cat(feature_batches)), item_labels


def _has_varying_items(store: RedrawingStore) -> bool:
    """Return whether a second read differs, which detects transforms that have a generator of their own."""
    indices = torch.arange(min(len(store), _REREAD_ITEM_COUNT))
    with torch.random.fork_rng(devices=[]):
        return not torch.equal(store.draw_samples(indices), store[indices])
