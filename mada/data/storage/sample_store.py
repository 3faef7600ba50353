"""Images or features that are read in batches, from a tensor or from cache shards."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

_MAX_CPU_RESIDENT_BYTES = 384 * 2**20
_LOAD_CHUNK_SIZE = 1024


class SampleStore(ABC):
    """A sequence of samples of equal shape, indexed by a tensor of sample indices."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of samples."""

    @abstractmethod
    def __getitem__(self, indices: Tensor) -> Tensor:
        """Read the samples at ``indices`` (m,) as a tensor of shape (m, ...)."""

    @abstractmethod
    def select(self, indices: Tensor) -> Self:
        """Return a store of the samples at ``indices`` (m,)."""

    @abstractmethod
    def compute_fingerprint(self) -> str:
        """Return a string that changes when the samples do.

        Checkpoints store a hash of it, so changing the computation prevents saved runs from resuming.
        """

    def read_batches(self, indices: Tensor) -> Iterator[Tensor]:
        """Read one training batch for each row of ``indices`` (batch_count, batch_size)."""
        return map(self.__getitem__, indices)

    def read_all(self) -> Tensor:
        """Read all samples as a tensor of shape (n, ...)."""
        return self[torch.arange(len(self))]

    def to(self, device: torch.device) -> SampleStore:
        """Return a store whose batches are on ``device``."""
        return InMemoryStore(self.read_all().to(device))


@dataclass(frozen=True)
class InMemoryStore(SampleStore):
    """Samples in one tensor.

    Attributes
    ----------
    values : Tensor of shape (n, ...)
    """

    values: Tensor

    def __len__(self) -> int:
        """Return the number of samples."""
        return len(self.values)

    def __getitem__(self, indices: Tensor) -> Tensor:
        """Copy the samples at ``indices`` (m,) to a tensor of shape (m, ...)."""
        return self.values.index_select(0, indices.to(self.values.device))

    def select(self, indices: Tensor) -> Self:
        """Return a store with a copy of the samples at ``indices`` (m,)."""
        return replace(self, values=self[indices])

    def to(self, device: torch.device) -> InMemoryStore:
        """Return a store with ``values`` on ``device``."""
        return InMemoryStore(self.values.to(device))

    def compute_fingerprint(self) -> str:
        """Return the SHA-256 digest of ``values``."""
        return hashlib.sha256(self.values.cpu().contiguous().numpy().data).hexdigest()


@dataclass(frozen=True)
class OnDiskStore(SampleStore):
    """Samples in ``.npy`` shards.

    A shard is memory-mapped only while it is read, so resident memory does not grow with the data.

    Attributes
    ----------
    shards : sequence of Path
        The shard files.
    shard_offsets : Tensor of shape (n, 2)
        For each sample, the index of its shard and its row in that shard.
    device : torch.device
        Device to which batches are copied.
    """

    shards: Sequence[Path]
    shard_offsets: Tensor
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def __len__(self) -> int:
        """Return the number of samples."""
        return len(self.shard_offsets)

    def __getitem__(self, indices: Tensor) -> Tensor:
        """Read the samples at ``indices`` (m,) as a tensor of shape (m, ...) on ``device``."""
        return self._read_samples(indices.cpu()).to(self.device, non_blocking=True)

    def read_batches(self, indices: Tensor) -> Iterator[Tensor]:
        """Prefetch one batch for each row of ``indices`` (batch_count, batch_size) in a thread."""
        executor = ThreadPoolExecutor(1)
        batches = executor.map(self._read_samples, indices.cpu())
        executor.shutdown(wait=False)
        return (batch.to(self.device, non_blocking=True) for batch in batches)

    def _read_samples(self, indices: Tensor) -> Tensor:
        shard_indices, row_indices = self.shard_offsets.numpy()[indices.numpy()].T
        samples = None
        for shard_index in np.unique(shard_indices):
            shard = np.load(self.shards[shard_index], mmap_mode="r")
            if samples is None:
                samples = np.empty((len(indices), *shard.shape[1:]), shard.dtype)
            is_in_shard = shard_indices == shard_index
            samples[is_in_shard] = shard[row_indices[is_in_shard]]
        batch = torch.as_tensor(samples)
        return batch.pin_memory() if self.device.type == "cuda" else batch

    def select(self, indices: Tensor) -> Self:
        """Return a view of the samples at ``indices`` (m,), without reading them."""
        return replace(self, shard_offsets=self.shard_offsets[indices])

    def to(self, device: torch.device) -> SampleStore:
        """Load the samples onto ``device`` if they fit, and otherwise return a store that streams to it.

        The limit is a quarter of the free memory on a CUDA device, and 384 MiB on any other.
        """
        max_bytes = (
            torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else _MAX_CPU_RESIDENT_BYTES
        )
        streaming_store = replace(self, device=device)
        first_sample = streaming_store[torch.arange(1)]
        if len(self) * first_sample.nbytes > max_bytes:
            return streaming_store
        values = first_sample.new_empty(len(self), *first_sample.shape[1:])
        # Read in shard order, so that each shard is opened about once.
        for indices in self.shard_offsets[:, 0].argsort().split(_LOAD_CHUNK_SIZE):
            values[indices] = streaming_store[indices]
        return InMemoryStore(values)

    def compute_fingerprint(self) -> str:
        """Return the shard names, which are digests, followed by the digest of ``shard_offsets``."""
        shard_names = "".join(shard.stem for shard in self.shards)
        return shard_names + InMemoryStore(self.shard_offsets).compute_fingerprint()


@dataclass(frozen=True)
class RedrawingStore(SampleStore):
    """The samples of a Dataset with random transforms. Each training batch is a new draw of them.

    Attributes
    ----------
    first_draw : SampleStore
        The fixed samples, which indexing returns.
    draw_samples : callable
        Maps indices of shape (m,) to a new draw of those samples, of shape (m, ...).
    """

    first_draw: SampleStore
    draw_samples: Callable[[Tensor], Tensor]

    def __len__(self) -> int:
        """Return the number of samples."""
        return len(self.first_draw)

    def __getitem__(self, indices: Tensor) -> Tensor:
        """Read the first draw of the samples at ``indices`` (m,)."""
        return self.first_draw[indices]

    def read_batches(self, indices: Tensor) -> Iterator[Tensor]:
        """Draw one batch for each row of ``indices`` (batch_count, batch_size), when it is consumed.

        Nothing is prefetched: transforms share the global generators with the training step, so a draw in
        another thread would not be reproducible.
        """
        return map(self.draw_samples, indices)

    def select(self, indices: Tensor) -> Self:
        """Return a store of the samples at ``indices`` (m,)."""
        return replace(
            self,
            first_draw=self.first_draw.select(indices),
            draw_samples=lambda positions: self.draw_samples(indices.to(positions.device)[positions]),
        )

    def to(self, device: torch.device) -> RedrawingStore:
        """Return a store whose first draw and batches are on ``device``."""
        return self.map_draws(self.first_draw.to(device), lambda batch: batch.to(device))

    def map_draws(self, first_draw: SampleStore, function: Callable[[Tensor], Tensor]) -> RedrawingStore:
        """Return a store that applies ``function`` to each new draw, with ``first_draw`` already mapped."""
        return RedrawingStore(first_draw, lambda indices: function(self.draw_samples(indices)))

    def compute_fingerprint(self) -> str:
        """Return the fingerprint of the first draw."""
        return self.first_draw.compute_fingerprint()


def get_first_draw(samples: SampleStore) -> SampleStore:
    """Return the fixed samples of a ``RedrawingStore``, and any other store unchanged."""
    return samples.first_draw if isinstance(samples, RedrawingStore) else samples


def _concatenate_redrawing_stores(first: SampleStore, second: SampleStore) -> RedrawingStore:
    first_draw = concatenate_stores(get_first_draw(first), get_first_draw(second))

    def draw_samples(indices: Tensor) -> Tensor:
        batch = first_draw[indices]
        for store, start in [(first, 0), (second, len(first))]:
            is_in_store = (indices >= start) & (indices < start + len(store))
            if isinstance(store, RedrawingStore) and is_in_store.any():
                samples = store.draw_samples(indices[is_in_store] - start).to(batch.device)
                samples = to_network_input(samples) if batch.is_floating_point() else samples
                batch[is_in_store.to(batch.device)] = samples
        return batch

    return RedrawingStore(first_draw, draw_samples)


def concatenate_stores(first: SampleStore, second: SampleStore) -> SampleStore:
    """Concatenate two stores. Unless both are on disk, the result holds network inputs in memory."""
    if isinstance(first, RedrawingStore) or isinstance(second, RedrawingStore):
        return _concatenate_redrawing_stores(first, second)
    if isinstance(first, OnDiskStore) and isinstance(second, OnDiskStore):
        second_offsets = second.shard_offsets + torch.tensor([len(first.shards), 0])
        return OnDiskStore([*first.shards, *second.shards], torch.cat([first.shard_offsets, second_offsets]))
    return InMemoryStore(torch.cat([to_network_input(store.read_all()) for store in (first, second)]))


def iterate_batches(samples: SampleStore, batch_size: int) -> Iterator[Tensor]:
    """Yield all samples in order, in batches of at most ``batch_size``."""
    for start in range(0, len(samples), batch_size):
        yield samples[torch.arange(start, min(start + batch_size, len(samples)))]


def to_network_input(batch: Tensor) -> Tensor:
    """Convert a uint8 batch to floats in [0, 1]. Return a batch of any other dtype unchanged."""
    return batch / 255 if batch.dtype == torch.uint8 else batch
