"""The content digest and the peak pixel values of image files."""

import hashlib
import os
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mada.data.errors import DataError
from mada.data.images.decode import read_image_properties
from mada.data.images.thread_pool import create_thread_pool
from mada.data.storage.cache import DIGEST_LENGTH, compute_digest, get_or_compute_rows

_FILE_METADATA_DTYPE = np.dtype([("digest", f"S{DIGEST_LENGTH}"), ("peaks", float, 2)])
_METADATA_CACHE_KEY = "metadata 1"  # Change it with the latest ``ImageProperties.decoder_revision``.
_FILES_PER_SHARD = 8192
_FILES_PER_JOB = 64


def read_file_metadata(paths: Sequence[str]) -> NDArray:
    """Read the metadata of image files in parallel.

    Returns
    -------
    structured ndarray of shape (len(paths),)
        ``digest`` is the hash of the file's content and decoder revision, or empty if the file does not open
        as an image. ``peaks`` is ``ImageProperties.peak_values``.
    """

    def read_chunk(chunk: Sequence[str]) -> NDArray:
        return np.array(list(map(_read_record, chunk)), _FILE_METADATA_DTYPE)

    with create_thread_pool() as pool:
        return np.concatenate(list(pool.map(read_chunk, batched(paths, _FILES_PER_JOB, strict=False))))


def get_or_read_file_metadata(paths: Sequence[str], cache_directory: Path) -> NDArray:
    """Return ``read_file_metadata(paths)``, cached by each file's path, size and timestamps."""

    def compute_rows(indices: list[int]) -> NDArray:
        return (
            read_file_metadata([paths[index] for index in indices]).view(np.uint8).reshape(len(indices), -1)
        )

    store = get_or_compute_rows(
        cache_directory / "files" / compute_digest(_METADATA_CACHE_KEY),
        list(map(compute_stat_key, paths)),
        compute_rows,
        _FILES_PER_SHARD,
    )
    return store.read_all().numpy().view(_FILE_METADATA_DTYPE)[:, 0]


def compute_stat_key(path: str) -> str:
    """Hash the path, size and timestamps of a file."""
    return compute_digest([path, _get_stat_signature(path)])


def _read_record(path: str) -> tuple[str, tuple[float, float]]:
    try:
        with Path(path).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
        peak_values, decoder_revision = read_image_properties(path)
    except OSError, DataError:
        return "", (0, 0)
    return compute_digest([digest, decoder_revision]) if decoder_revision else digest, peak_values


def _get_stat_signature(path: str) -> tuple[int, ...]:
    try:
        stat = os.stat(path)  # noqa: PTH116
    except OSError:
        return ()  # Decoding reports the error.
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
