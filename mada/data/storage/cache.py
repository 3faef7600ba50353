"""Content-addressed cache of array rows, shared by concurrent runs.

A shard directory holds ``DIGEST.npy`` shards, each with a ``DIGEST.keys`` file of one key per row.
Digests are part of the on-disk format: changing what is hashed invalidates existing caches.
"""

import hashlib
import math
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from platformdirs import user_cache_path

from mada.data.storage.atomic import atomic_write
from mada.data.storage.eviction import evict_shards, prune_leases
from mada.data.storage.sample_store import OnDiskStore, SampleStore, get_first_draw, iterate_batches

DIGEST_LENGTH = 32
"""Number of hexadecimal digits of a SHA-256 digest that are kept in keys and file names."""

_CACHE_VERSION = 3


def get_cache_directory(configured_directory: str | Path | None) -> Path:
    """Return ``configured_directory`` if it is set, else ``$MADA_CACHE``, else the user's cache directory."""
    return Path(configured_directory or os.environ.get("MADA_CACHE") or user_cache_path("mada"))


@contextmanager
def lease_cache(cache_directory: Path, max_bytes: float) -> Iterator[None]:
    """Protect the shards that the block uses from eviction, and evict down to ``max_bytes`` on exit."""
    lease_directory = cache_directory / "leases"
    try:
        with ExitStack() as lease:
            # A run on arrays needs no cache. Any other run reports the error on its first write.
            with suppress(OSError):
                lease_directory.mkdir(parents=True, exist_ok=True)
                with FileLock(lease_directory / ".lock"):
                    start_marker = lease_directory / f"{uuid.uuid4().hex}.start"
                    start_marker.touch()
                    lease.enter_context(FileLock(start_marker.with_suffix(".lock")))
            yield
    finally:
        with suppress(OSError), FileLock(lease_directory / ".lock"):
            evict_shards(cache_directory, max_bytes, min(prune_leases(lease_directory), default=math.inf))


def compute_digest(key: object) -> str:
    """Hash the ``ascii`` representation of ``key`` together with the cache version."""
    return _hash_bytes(ascii([_CACHE_VERSION, key]).encode())


def find_cached_rows(shard_directory: Path, keys: Sequence[str]) -> OnDiskStore:
    """Look up ``keys`` in ``shard_directory``, and mark the matching shards as recently used.

    Returns
    -------
    OnDiskStore of length len(keys)
        The ``shard_offsets`` of a key that is not cached are (−1, −1).
    """
    missing_keys, shard_offsets = set(keys), dict[str, tuple[int, int]]()
    shards: list[Path] = []
    for keys_path in sorted(shard_directory.glob("*.keys")):
        with suppress(OSError, ValueError):  # The file was just evicted, or is corrupt.
            shard_keys, shard = keys_path.read_text("ascii").split(), keys_path.with_suffix(".npy")
            if not missing_keys.isdisjoint(shard_keys) and _touch_and_check_array(shard, len(shard_keys)):
                shard_offsets |= {
                    key: (len(shards), row) for row, key in enumerate(shard_keys) if key in missing_keys
                }
                missing_keys.difference_update(shard_keys)
                shards.append(shard)
    return OnDiskStore(shards, torch.tensor([shard_offsets.get(key, (-1, -1)) for key in keys]).view(-1, 2))


def get_or_compute_rows(
    shard_directory: Path,
    keys: Sequence[str],
    compute_rows: Callable[[list[int]], NDArray],
    rows_per_shard: int,
    track_progress: Callable[[list[list[str]]], Iterable[list[str]]] = iter,
) -> OnDiskStore:
    """Return the rows of ``keys``, after computing and caching the missing ones.

    Concurrent runs divide the work: a first pass skips the shards that another run has locked, and a second
    pass waits for them.

    Parameters
    ----------
    shard_directory : Path
        Directory of the shards.
    keys : sequence of str
        One ASCII key, without whitespace, per row.
    compute_rows : callable
        Maps m indices into ``keys`` to an array of shape (m, ...).
    rows_per_shard : int
        Maximum number of rows in a new shard.
    track_progress : callable
        Wraps the list of pending shards in the first pass, as ``tqdm`` does.

    Returns
    -------
    OnDiskStore of length len(keys)
    """
    while (store := find_cached_rows(shard_directory, keys)).shard_offsets.min() < 0:
        missing_indices = (store.shard_offsets[:, 0] < 0).nonzero()[:, 0].tolist()
        key_to_index = {keys[index]: index for index in missing_indices}
        # The digest of a shard's keys depends on their being a list.
        pending_shards = list(map(list, batched(sorted(key_to_index), rows_per_shard, strict=False)))
        for blocking, queue in [(False, track_progress(pending_shards)), (True, pending_shards)]:
            for shard_keys in queue:
                shard = shard_directory / f"{compute_digest(shard_keys)}.npy"
                compute_shard = partial(compute_rows, [key_to_index[key] for key in shard_keys])
                with suppress(Timeout):
                    _ensure_array(shard, len(shard_keys), compute_shard, blocking)
                    with atomic_write(shard.with_suffix(".keys"), durable=False) as temporary_path:
                        temporary_path.write_text("\n".join(shard_keys), "ascii")
    return store


def cache_batch(batch: NDArray, cache_directory: Path) -> Path:
    """Write ``batch`` (n, ...) to a shard that is named after its content, and return the shard's path."""
    digest = _hash_bytes(f"{batch.dtype} {batch.shape}".encode() + batch.tobytes())
    shard = cache_directory / "images" / f"{digest}.npy"
    _ensure_array(shard, len(batch), lambda: batch)
    return shard


def compute_sample_digests(samples: SampleStore) -> list[str]:
    """Hash the values of each sample, so that duplicates match even if their files differ.

    The digests of an ``OnDiskStore`` are cached beside its shards.
    """
    if not isinstance(samples := get_first_draw(samples), OnDiskStore):
        batches = iterate_batches(samples, 256)
        return [digest.decode() for batch in batches for digest in _hash_rows(batch.numpy())]
    shard_digests = []
    for shard in samples.shards:
        values, digests_path = np.load(shard, mmap_mode="r"), shard.with_suffix(".digests.npy")
        _ensure_array(digests_path, len(values), partial(_hash_rows, values))
        shard_digests.append(np.load(digests_path))
    return [shard_digests[shard_index][row].decode() for shard_index, row in samples.shard_offsets.tolist()]


def _hash_bytes(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


def _hash_rows(values: NDArray) -> NDArray:
    return np.array([_hash_bytes(np.ascontiguousarray(row).data) for row in values], f"S{DIGEST_LENGTH}")


def _ensure_array(
    path: Path, row_count: int, compute_array: Callable[[], NDArray], blocking: bool = True
) -> None:
    """Write ``compute_array()`` to ``path`` under a lock, unless it already has ``row_count`` rows."""
    if _touch_and_check_array(path, row_count):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f"{path.name[:DIGEST_LENGTH]}.lock"), blocking=blocking):
        if not _touch_and_check_array(path, row_count):
            values = compute_array()
            with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
                np.save(file, values)


def _touch_and_check_array(path: Path, row_count: int) -> bool:
    """Mark ``path`` as recently used, and return whether it holds a valid array of ``row_count`` rows."""
    with suppress(OSError):  # A read-only cache may belong to another user.
        os.utime(path)
    try:
        return len(np.load(path, mmap_mode="r")) == row_count
    except OSError, ValueError, EOFError:
        return False
