"""The batch samplers of a training run."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mada.data.batches import Sampler
from mada.data.images.custom_augment import Transform
from mada.data.settings import Augmentation
from mada.data.storage.sample_store import SampleStore
from mada.training.distributed import DistributedContext


class Samplers(NamedTuple):
    """One sampler for each batch of a training step."""

    source: Sampler
    target: Sampler
    labelled: Sampler | None
    """The sampler of the labeled target samples, if there are any."""


def build_samplers(
    source: SampleStore,
    target: SampleStore,
    source_labels: Tensor,
    target_labels: Tensor | None,
    *,
    num_classes: int,
    batch_size: int,
    augmentation: Augmentation | Transform,
    seed: int,
    device: torch.device,
    distributed: DistributedContext,
) -> Samplers:
    """Build the samplers, each with its own random stream.

    Parameters
    ----------
    source, target : SampleStore
        The network's inputs for each domain.
    source_labels : Tensor of shape (n_source,)
    target_labels : Tensor of shape (n_target,) or None
        Class indices, or -1 for unlabeled samples. With ``None`` there is no sampler of labeled samples.
    num_classes : int
    batch_size : int
        For each domain, summed over the ranks. A batch of labeled target samples is a quarter of it.
    augmentation : str or callable
    seed : int
    device : torch.device
    distributed : DistributedContext
        Each rank loads its own slice of every batch.
    """
    world_size = distributed.world_size
    create_sampler = partial(
        Sampler,
        num_classes=num_classes,
        batch_size=batch_size,
        augmentation=augmentation,
        device=device,
        rank_slice=slice(distributed.rank, None, world_size),
    )
    labeled_sampler = None
    if target_labels is not None:
        indices = (target_labels >= 0).nonzero()[:, 0]
        labeled_batch_size = world_size * math.ceil(max(2, batch_size // 4) / world_size)
        labeled_sampler = create_sampler(
            target.select(indices),
            target_labels[indices],
            seed=(seed, 2),
            batch_size=labeled_batch_size,
            other_domain=source,
        )
    return Samplers(
        create_sampler(source, source_labels, seed=(seed, 0), other_domain=target),
        create_sampler(target, None, seed=(seed, 1), other_domain=source),
        labeled_sampler,
    )
