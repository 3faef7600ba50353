"""Data-parallel training under torchrun.

Every rank draws the same batch and runs the network on its own slice. The outputs are then gathered, so each
rank computes the same objective as a single process, and holds the same state.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mada.models.classifier import Network, NetworkOutput
from mada.runs.errors import RunError

ForwardFunction = Callable[..., list[NetworkOutput]]
_PROCESS_GROUP_TIMEOUT = timedelta(hours=6)  # One rank may be decoding a large dataset while the others wait.


@dataclass(frozen=True)
class DistributedContext:
    """The rank of this process in its run. With ``world_size=1``, no process group is needed."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, the only one that reads and writes the run directory."""
        return self.rank == 0

    def all_gather(self, local: Tensor) -> Tensor:
        """Interleave the rows of all ranks.

        Parameters
        ----------
        local : Tensor of shape (n, ...)

        Returns
        -------
        Tensor of shape (world_size * n, ...)
            The gradient reaches only ``local``, multiplied by ``world_size`` to cancel DDP's averaging.
        """
        if self.world_size == 1:
            return local
        shards = [
            torch.empty_like(local, memory_format=torch.contiguous_format) for _ in range(self.world_size)
        ]
        dist.all_gather(shards, local.detach().contiguous())
        shards[self.rank] = local
        gathered = torch.stack(shards, 1).flatten(0, 1)
        if gathered.requires_grad:
            gathered.register_hook(lambda gradient: gradient * self.world_size)
        return gathered

    def all_gather_object[Value](self, value: Value) -> list[Value]:
        """Return the ``value`` of every rank, in rank order."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast_object[Value](self, value: Value) -> Value:
        """Return the ``value`` of rank 0."""
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def wrap_network(self, network: Network) -> ForwardFunction:
        """Return ``network.forward_batches``, with its gradients averaged over the ranks."""
        if self.world_size == 1:
            return network.forward_batches
        return nn.parallel.DistributedDataParallel(_MultiBatchNetwork(network))

    def seed_step(self, seed: int, step: int) -> None:
        """Seed each rank's dropout from the step, so that a checkpoint resumes with any world size."""
        if self.world_size > 1:
            torch.manual_seed(hash((seed, step, self.rank)))


class _MultiBatchNetwork(nn.Module):
    """Exposes ``forward_batches`` as ``forward``, the only method that DDP synchronizes."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, *batches: Tensor) -> list[NetworkOutput]:
        return self.network.forward_batches(*batches)


def get_world_size() -> int:
    """Return the number of processes that torchrun started, or 1 without torchrun."""
    return int(os.environ.get("WORLD_SIZE", 1)) if dist.is_torchelastic_launched() else 1


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    """Create the process group if torchrun started several processes, and destroy it on exit.

    Raises
    ------
    RunError
        If this machine has more ranks than GPUs, or for a communication error inside the context.
    """
    if get_world_size() == 1:
        yield DistributedContext()
        return
    if device.type == "cuda":
        rank_count, gpu_count = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
        if rank_count > gpu_count:  # NCCL needs one GPU for each rank.
            raise RunError(
                f"torchrun started {rank_count} ranks on this machine, but its GPU count is {gpu_count}. "
                f"Use --nproc-per-node {gpu_count}, or set trainer.device=cpu."
            )
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=_PROCESS_GROUP_TIMEOUT)
    rank = dist.get_rank()
    try:
        yield DistributedContext(rank, dist.get_world_size())
    except dist.DistBackendError as error:  # Raised by NCCL.
        raise RunError(f"Rank {rank}: {error}") from error
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):
            raise RunError(
                f"Rank {rank} lost its connection to another rank. See that rank's error."
            ) from error
        raise
    finally:
        dist.destroy_process_group()
