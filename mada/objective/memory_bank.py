"""The features of earlier batches, which replace a pass over the data in a custom loop."""

from typing import Any

import torch
from torch import Tensor, nn

from mada.critics import Source
from mada.objective.base import CleanView
from mada.objective.hyperparameters import OBJECTIVE_HYPERPARAMETERS
from mada.pseudo_labels.embeddings import DomainEmbeddings
from mada.pseudo_labels.probability_compression import compress_probabilities


class FeatureMemoryBank(nn.Module):
    """The latest finite features of each target sample, and of the most recent source samples.

    The buffers are allocated by the first ``store_batch``.

    Parameters
    ----------
    size, num_classes : int
        Number of target samples, and K.

    Attributes
    ----------
    source : Tensor of shape (source_memory_size, d)
        Ring buffer of source features.
    source_labels : Tensor of shape (source_memory_size,)
        Their class indices, or -1 for an empty or non-finite entry.
    target : Tensor of shape (size, d + get_compressed_width(K))
        Target features, concatenated with compressed probabilities.
    seen : Tensor of shape (size,)
        True for the target samples that have been stored.
    """

    source: Tensor
    source_labels: Tensor
    target: Tensor
    seen: Tensor

    def __init__(self, size: int, num_classes: int) -> None:
        super().__init__()
        self.size, self.num_classes = size, num_classes
        self.register_buffer("source", torch.empty(0))
        self.register_buffer("source_labels", torch.empty(0, dtype=torch.long))
        self.register_buffer("target", torch.empty(0))
        self.register_buffer("seen", torch.empty(0, dtype=torch.bool))

    @property
    def is_complete(self) -> bool:
        """Whether every target sample and at least one source sample are stored."""
        return bool(len(self.seen) and self.seen.all() and self.source_labels.max() >= 0)

    def store_batch(self, source: Source, clean: CleanView, step: int) -> None:
        """Store the batches of step number ``step``. ``clean.rows`` is required."""
        target_indices, capacity = clean.rows, OBJECTIVE_HYPERPARAMETERS.source_memory_size
        assert target_indices is not None
        outputs = torch.cat([clean.features, compress_probabilities(clean.logits.softmax(1))], 1)
        outputs = outputs.detach().to(self.target)
        if not len(self.seen):
            self.source = self.source.new_zeros(capacity, source.features.shape[1])
            self.source_labels = self.source_labels.new_full((capacity,), -1)
            self.target = outputs.new_zeros(self.size, outputs.shape[1])
            self.seen = self.seen.new_zeros(self.size)
        is_finite = outputs.isfinite().all(1)
        self.target[target_indices] = outputs.where(is_finite[:, None], self.target[target_indices])
        self.seen[target_indices] |= is_finite
        batch_size = len(source.labels)
        source_indices = (
            step * batch_size + torch.arange(batch_size, device=target_indices.device)
        ) % capacity
        self.source[source_indices] = source.features.detach().to(self.source)
        self.source_labels[source_indices] = source.labels.where(source.features.isfinite().all(1), -1)

    def get_embeddings(self) -> DomainEmbeddings:
        """Return the stored features. The target tensors are views of the buffer."""
        is_valid = self.source_labels >= 0
        features, scores = self.target.tensor_split([self.source.shape[1]], 1)
        return DomainEmbeddings(
            self.source[is_valid], self.source_labels[is_valid], features, scores, self.num_classes
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Resize the lazily allocated buffers to the saved shapes before loading them."""
        for name, buffer in list(self.named_buffers()):
            setattr(self, name, buffer.new_zeros(state_dict.get(prefix + name, buffer).shape))
        super()._load_from_state_dict(state_dict, prefix, *args)
