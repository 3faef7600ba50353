"""Class-rebalanced sampling of augmented training batches."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mada.data.images.augment import augment_batch
from mada.data.images.custom_augment import Transform, apply_transform
from mada.data.images.hyperparameters import STRONG_AUGMENTATION_HYPERPARAMETERS
from mada.data.images.strong_augment import compute_channel_statistics
from mada.data.settings import Augmentation
from mada.data.storage.sample_store import SampleStore, to_network_input

_PREFETCH_BATCH_COUNT = 16
_SEED_COUNT = 2**24  # The number of distinct float32 values that a uniform draw takes.


class Batch(NamedTuple):
    """One rank's part of a batch, as it is stored."""

    indices: Tensor
    """Sample indices, of shape (local_batch_size,)."""
    samples: Tensor
    """Of shape (local_batch_size, ...)."""


class Sampler:
    """Draw augmented batches, with sample weights ∝ (class size)^−rebalance_exponent.

    Sampling is systematic, so in every batch each class is within one sample of its expected count.
    The indices of 16 batches are drawn at a time, and samples on disk are prefetched.

    Parameters
    ----------
    samples : SampleStore of length n
        The samples to draw from.
    classes : Tensor of shape (n,) or None
        The class indices. None for the unlabeled target: ``update_predicted_classes`` then supplies the
        class of each drawn sample, and samples without a prediction have the mean weight.
    num_classes : int
        Number of classes.
    batch_size : int
        Global batch size, summed over all ranks.
    augmentation : str or callable
        Name of the augmentation preset, or a transform of one sample.
    other_domain : SampleStore, optional
        The images whose channel statistics the ``strong`` preset transfers.
    seed : tuple of (int, int)
        Entropy for the random number generator.
    device : torch.device
        Device of the batches and of the generator.
    rank_slice : slice
        The part of each global batch that this process receives in distributed training.
    """

    def __init__(
        self,
        samples: SampleStore,
        classes: Tensor | None,
        *,
        num_classes: int,
        batch_size: int,
        augmentation: Augmentation | Transform,
        seed: tuple[int, int],
        device: torch.device,
        rank_slice: slice = slice(None),
        other_domain: SampleStore | None = None,
    ) -> None:
        self.samples, self.num_classes, self.batch_size = samples.to(device), num_classes, batch_size
        self.augmentation, self.rank_slice = augmentation, rank_slice
        self.classes = (torch.full((len(samples),), num_classes) if classes is None else classes).to(device)
        self.generator = torch.Generator(device).manual_seed(
            int(np.random.SeedSequence(seed).generate_state(1)[0])
        )
        self.prefetched_indices = self.classes.new_empty(0, batch_size)
        self._prefetched_batches: Iterator[Tensor] = iter([])
        self._reference_statistics = None
        if augmentation == "strong" and other_domain is not None:
            count = STRONG_AUGMENTATION_HYPERPARAMETERS.reference_count
            references = other_domain[
                torch.arange(0, len(other_domain), math.ceil(len(other_domain) / count))
            ]
            if _is_image_batch(references):
                self._reference_statistics = compute_channel_statistics(
                    _scale_to_unit_range(references.to(device))[0]
                )

    def draw_batch(self, rebalance_exponent: float) -> Batch:
        """Draw this rank's part of the next batch.

        Parameters
        ----------
        rebalance_exponent : float
            0 samples uniformly, and 1 balances the classes. A change takes effect at the next prefetch.
        """
        if not len(self.prefetched_indices):
            self._prefetch_batches(self._sample_indices(rebalance_exponent))
        indices = self.prefetched_indices[0, self.rank_slice]
        self.prefetched_indices = self.prefetched_indices[1:]
        return Batch(indices, next(self._prefetched_batches))

    def augment_samples(self, samples: Tensor) -> Tensor:
        """Return a new random view of a batch's ``samples``, as network inputs of the same shape."""
        if callable(self.augmentation):
            seeds = (self._draw_uniform(1)[0] * _SEED_COUNT).long().tolist()
            return apply_transform(to_network_input(samples), self.augmentation, seeds)
        augment = partial(
            augment_batch,
            augmentation=self.augmentation,
            draw_uniform=self._draw_uniform,
            reference_statistics=self._reference_statistics,
        )
        if not (samples.is_floating_point() and _is_image_batch(samples)):
            return augment(to_network_input(samples))
        images, minimum, value_range = _scale_to_unit_range(samples)
        return minimum + value_range * augment(images)

    def update_predicted_classes(self, indices: Tensor, predicted_classes: Tensor) -> None:
        """Record the predicted classes of the samples at ``indices``; both have shape (batch_size,)."""
        # "amax" makes the result deterministic when an index occurs twice.
        self.classes.scatter_reduce_(0, indices, predicted_classes, "amax", include_self=False)

    def _prefetch_batches(self, indices: Tensor) -> None:
        self.prefetched_indices = indices
        self._prefetched_batches = self.samples.read_batches(indices[:, self.rank_slice])

    def _draw_uniform(self, count: int) -> Tensor:
        """Draw (count, local_batch_size) values in [0, 1) that do not depend on the number of ranks."""
        draws = torch.rand(count, self.batch_size, generator=self.generator, device=self.classes.device)
        return draws[:, self.rank_slice]

    def _sample_indices(self, rebalance_exponent: float) -> Tensor:
        """Draw sample indices of shape (_PREFETCH_BATCH_COUNT, batch_size)."""
        device = self.classes.device
        dtype = torch.float32 if device.type == "mps" else torch.float64  # MPS does not support float64.
        # The last entry counts the samples that have no predicted class yet.
        class_sizes = self.classes.new_zeros(self.num_classes + 1).index_add_(
            0, self.classes, torch.ones_like(self.classes)
        )
        class_mass = torch.where(class_sizes > 0, class_sizes.to(dtype) ** (1 - rebalance_exponent), 0)
        class_mass[-1] = class_sizes[-1] * (class_mass[:-1].sum() + 1e-9) / (class_sizes[:-1].sum() + 1e-9)
        cumulative_mass = class_mass.cumsum(0)
        total_mass = cumulative_mass[-1]
        phase, within_class_fractions = torch.rand(
            _PREFETCH_BATCH_COUNT, 1 + self.batch_size, generator=self.generator, device=device, dtype=dtype
        ).tensor_split([1], 1)
        points = (torch.arange(self.batch_size, device=device) + phase) * (total_mass / self.batch_size)
        drawn_classes = torch.searchsorted(cumulative_mass, points.minimum(total_mass))
        class_offsets = class_sizes.cumsum(0) - class_sizes
        within_class_indices = (within_class_fractions * class_sizes[drawn_classes]).long()
        return self.classes.argsort(stable=True)[class_offsets[drawn_classes] + within_class_indices]

    def state_dict(self) -> dict[str, Any]:
        """Return the sampling state. Its keys are part of the checkpoint format."""
        return {
            "classes": self.classes,
            "coming": self.prefetched_indices,
            "generator": self.generator.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a state that ``state_dict`` returned."""
        self.classes.copy_(state["classes"])
        self._prefetch_batches(state["coming"].to(self.classes.device))
        self.generator.set_state(state["generator"])


def _is_image_batch(samples: Tensor) -> bool:
    return samples.dim() == 4 and samples.shape[1] <= 3


def _scale_to_unit_range(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Map images that the user may have normalized to [0, 1]. Also return the former minimum and range."""
    images = to_network_input(images)
    minimum, value_range = images.min(), (images.max() - images.min()).clamp_min(1e-12)
    return (images - minimum) / value_range, minimum, value_range
