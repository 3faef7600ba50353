"""A sample store of image files, which are identified by content and decoded on demand."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from mada.data.errors import DataError, UnreadableImagesError
from mada.data.images.bit_depth import select_white_level
from mada.data.images.decode import decode_image
from mada.data.images.file_metadata import compute_stat_key, get_or_read_file_metadata
from mada.data.images.image_format import ImageFormat
from mada.data.images.thread_pool import MAX_WORKER_COUNT, create_thread_pool
from mada.data.storage.cache import compute_digest, find_cached_rows, get_or_compute_rows
from mada.data.storage.sample_store import OnDiskStore, SampleStore

_MAX_DECODED_BYTES_PER_SHARD = 2**26
_MAX_BATCHES_PER_SHARD = 32


class FeatureExtractor(NamedTuple):
    """A function of decoded images, with its cache key. The default is the identity.

    Attributes
    ----------
    name : str
        Cache key, which must change whenever the results of ``extract`` do. Empty for the identity.
    extract : callable
        Maps uint8 images of shape (n, channels, size, size) to a tensor of shape (n, ...).
    batch_size : int
        Number of images per call of ``extract``.
    """

    name: str = ""
    extract: Callable[[Tensor], Tensor] = lambda pixels: pixels
    batch_size: int = 32

    def get_shard_directory(self, cache_directory: Path, image_format: ImageFormat) -> Path:
        """Return the directory in which the results for ``image_format`` are cached."""
        subdirectory = "features" if self.name else "images"
        return cache_directory / subdirectory / compute_digest([self.name, tuple(image_format)])


@dataclass(frozen=True)
class ImageFileStore(SampleStore):
    """Image files that are decoded when they are indexed.

    Attributes
    ----------
    paths : sequence of str of length n
        Absolute paths.
    digests : sequence of str of length n
        Content digests, which are the files' cache keys.
    image_format : ImageFormat
        Preprocessing parameters.
    cache_directory : Path
        Root directory of the cache.
    """

    paths: Sequence[str]
    digests: Sequence[str]
    image_format: ImageFormat
    cache_directory: Path

    def __len__(self) -> int:
        """Return the number of files."""
        return len(self.paths)

    def __getitem__(self, indices: Tensor) -> Tensor:
        """Decode the files at ``indices`` (m,) to a uint8 tensor of shape (m, channels, size, size)."""
        return self._extract_features(indices.tolist(), FeatureExtractor())

    def select(self, indices: Tensor) -> Self:
        """Return a store of the files at ``indices`` (m,), without decoding them."""
        index_list = indices.tolist()
        return replace(
            self,
            paths=[self.paths[index] for index in index_list],
            digests=[self.digests[index] for index in index_list],
        )

    def compute_fingerprint(self) -> str:
        """Hash the image format and the content digests."""
        return compute_digest([tuple(self.image_format), list(self.digests)])

    def get_or_compute_features(self, extractor: FeatureExtractor) -> OnDiskStore:
        """Return the result of ``extractor`` for each image, decoding only the files that are not cached."""
        batch_bytes = self.image_format.channels * self.image_format.size**2 * extractor.batch_size
        batches_per_shard = max(1, min(_MAX_BATCHES_PER_SHARD, _MAX_DECODED_BYTES_PER_SHARD // batch_bytes))
        description = "Embedding images" if extractor.name else "Reading images"
        return get_or_compute_rows(
            extractor.get_shard_directory(self.cache_directory, self.image_format),
            self.digests,
            lambda indices: self._extract_features(indices, extractor).numpy(),
            extractor.batch_size * batches_per_shard,
            partial(tqdm, desc=description, unit="shard", leave=False, disable=None),
        )

    def _extract_features(self, indices: list[int], extractor: FeatureExtractor) -> Tensor:
        batches = list(
            extract_batches([self.paths[index] for index in indices], self.image_format, extractor)
        )
        if errors := {path: error for batch in batches for path, error in batch.errors.items()}:
            raise UnreadableImagesError(errors)
        return torch.cat([batch.values for batch in batches])


class ExtractedBatch(NamedTuple):
    """The result of decoding a batch of files and applying a ``FeatureExtractor``.

    Attributes
    ----------
    paths : list of str of length m
        The files that were decoded.
    values : Tensor of shape (m, ...)
        Their features.
    errors : dict
        The error message of each path that could not be decoded.
    """

    paths: list[str]
    values: Tensor
    errors: dict[str, str]


def extract_batches(
    paths: Sequence[str], image_format: ImageFormat, extractor: FeatureExtractor
) -> Iterator[ExtractedBatch]:
    """Decode ``paths`` and apply ``extractor`` in a thread pool, and yield the batches in order.

    Each worker processes whole batches, so that no core idles during I/O or waits for another core.
    """

    def process_batch(batch_paths: Sequence[str]) -> ExtractedBatch:
        decoded_paths, images, errors = [], [], {}
        for path in batch_paths:
            try:
                images.append(decode_image(path, image_format))
                decoded_paths.append(path)
            except DataError as error:
                errors[path] = str(error)
        values = extractor.extract(torch.from_numpy(np.stack(images))) if images else torch.empty(0)
        return ExtractedBatch(decoded_paths, values, errors)

    pending: deque[Future[ExtractedBatch]] = deque()
    with create_thread_pool() as pool:
        for batch_paths in batched(paths, extractor.batch_size, strict=False):
            pending.append(pool.submit(process_batch, batch_paths))
            if len(pending) > 2 * min(MAX_WORKER_COUNT, torch.get_num_threads()):
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def open_image_files(
    path_groups: Sequence[Sequence[str]],
    image_format: ImageFormat,
    cache_directory: Path,
    required_group_count: int | None = None,
) -> list[ImageFileStore]:
    """Create one store for each group of paths.

    Each group gets its own white level, with that of the previous group as the default.

    Raises
    ------
    UnreadableImagesError
        If a file in the first ``required_group_count`` groups (by default, in any) does not open as an image.
        The message lists the unreadable files of all groups.
    """
    stores, has_errors = [], []
    for paths in path_groups:
        metadata = get_or_read_file_metadata(paths, cache_directory)
        white_level = select_white_level(metadata["peaks"], image_format.white_level)
        image_format = image_format._replace(white_level=white_level)
        digests = [
            digest.decode() or compute_stat_key(path)
            for digest, path in zip(metadata["digest"], paths, strict=True)
        ]
        stores.append(ImageFileStore(paths, digests, image_format, cache_directory))
        has_errors.append(b"" in metadata["digest"])
    if any(has_errors[:required_group_count]):
        check_images_readable(stores)
    return stores


def check_images_readable(
    stores: Sequence[ImageFileStore], extractor: FeatureExtractor | None = None
) -> None:
    """Decode the images, and raise one ``UnreadableImagesError`` that lists all failures.

    Files for which the result of ``extractor`` is cached are known to be readable, and are skipped.
    """
    discard_pixels, errors = FeatureExtractor(extract=lambda pixels: pixels[:0]), dict[str, str]()
    for store in stores:
        if extractor:
            shard_directory = extractor.get_shard_directory(store.cache_directory, store.image_format)
            shard_indices = find_cached_rows(shard_directory, store.digests).shard_offsets[:, 0]
            store = store.select((shard_indices < 0).nonzero()[:, 0])
        for batch in extract_batches(store.paths, store.image_format, discard_pixels):
            errors |= batch.errors
    if errors:
        raise UnreadableImagesError(errors)
