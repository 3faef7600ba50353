"""Batched reading of inputs for prediction. It reads the cache, but adds nothing to it."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mada.data.errors import DataError, UnreadableImagesError
from mada.data.images.alpha_channel import describe_alpha_data
from mada.data.images.bit_depth import select_white_level
from mada.data.images.file_metadata import read_file_metadata
from mada.data.images.file_store import FeatureExtractor, extract_batches
from mada.data.images.image_format import ImageFormat
from mada.data.readers.arrays import describe_array_channels, iterate_array_batches, read_arrays
from mada.data.readers.image_folder import read_listing
from mada.data.readers.listing import concatenate_listings
from mada.data.storage.cache import find_cached_rows
from mada.data.storage.sample_store import OnDiskStore

logger = logging.getLogger(__name__)

_ARRAY_BATCH_SIZE = 64
_FILE_BATCH_SIZE = 256


def stream_batches(
    inputs: Any,
    image_format: ImageFormat | None,
    input_shape: tuple[int, ...],
    extractor: FeatureExtractor,
    cache_directory: Path,
    feature_names: tuple[str, ...] | None = None,
) -> Iterator[tuple[list[Any], Tensor]]:
    """Read ``inputs`` in order, and apply ``extractor`` to each batch.

    Parameters
    ----------
    inputs : object
        One or more locations for ``read_listing``, or any input of ``read_arrays``.
    image_format : ImageFormat or None
        Preprocessing parameters. None for a model that was trained on unprocessed arrays.
    input_shape : tuple of int
        Required shape of each input if ``image_format`` is None.
    extractor : FeatureExtractor
        The function to apply. Its cached results are reused for image files.
    cache_directory : Path
        Root directory of the cache.
    feature_names : tuple of str, optional
        The columns of the training data, to which those of a DataFrame are matched.

    Yields
    ------
    names : list of length m
        File paths, or row indices for arrays.
    features : Tensor of shape (m, ...)

    Raises
    ------
    UnreadableImagesError
        After the last batch, if any file could not be decoded.
    """
    dataset = read_arrays(inputs, "The input")
    if dataset and (labeled_paths := dataset.list_paths()):
        dataset, inputs = None, labeled_paths
    if dataset:
        dataset = dataset.align_columns(feature_names)
        for note in describe_array_channels(dataset) if image_format else ():
            logger.warning("%s", note)
        row_indices = count()
        for batch, _ in iterate_array_batches(dataset, image_format, _ARRAY_BATCH_SIZE, input_shape):
            yield list(islice(row_indices, len(batch))), extractor.extract(torch.from_numpy(batch))
        return
    if image_format is None:
        raise DataError(
            f"This model was trained on arrays of shape {input_shape}, and has no preprocessing for image "
            "files. Pass an array, an .npz file or a Dataset, prepared as in training."
        )
    paths: list[str] = []
    for listing in map(read_listing, [inputs] if isinstance(inputs, str | Path) else inputs):
        paths += listing.paths
        for note in concatenate_listings([listing, *(listing.splits or {}).values()]).notes:
            logger.warning("%s", note)
    if not paths:
        raise DataError("The input contains no images.")
    for note in describe_alpha_data("the input", paths):
        logger.warning("%s", note)
    metadata = read_file_metadata(paths)
    if not any(image_format.white_level):  # The training data had no image of more than 8 bits.
        image_format = image_format._replace(white_level=select_white_level(metadata["peaks"]))
    shard_directory = extractor.get_shard_directory(cache_directory, image_format)
    cached_store = find_cached_rows(shard_directory, metadata["digest"].astype(str).tolist())
    yield from _stream_files(paths, image_format, extractor, cached_store)


def _stream_files(
    paths: list[str], image_format: ImageFormat, extractor: FeatureExtractor, cached_store: OnDiskStore
) -> Iterator[tuple[list[str], Tensor]]:
    """Yield the features of ``paths`` in order, computing only those that ``cached_store`` lacks."""
    errors: dict[str, str] = {}
    for indices in torch.arange(len(paths)).split(_FILE_BATCH_SIZE):
        features: dict[str, Tensor] = {}
        if len(cached_indices := indices[cached_store.shard_offsets[indices, 0] >= 0]):
            cached_paths = [paths[index] for index in cached_indices.tolist()]
            with suppress(FileNotFoundError):  # Another run has just evicted the shard.
                features.update(zip(cached_paths, cached_store[cached_indices], strict=True))
        batch_paths = [paths[index] for index in indices.tolist()]
        missing_paths = [path for path in batch_paths if path not in features]
        for batch in extract_batches(missing_paths, image_format, extractor):
            features.update(zip(batch.paths, batch.values, strict=True))
            errors |= batch.errors
        if readable_paths := [path for path in batch_paths if path in features]:
            yield readable_paths, torch.stack([features[path] for path in readable_paths])
    if errors:
        raise UnreadableImagesError(errors)
