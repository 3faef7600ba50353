"""The SHOT baseline."""

import math
from collections.abc import Callable
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional

from mada.critics import Source, Target
from mada.critics.base import validate_arguments
from mada.objective.base import Adaptation, CleanView, Objective
from mada.objective.hyperparameters import OBJECTIVE_HYPERPARAMETERS
from mada.objective.uncertainty import renyi_entropy
from mada.pseudo_labels.embeddings import DomainEmbeddings
from mada.pseudo_labels.probability_compression import decompress_probabilities, get_chunk_size
from mada.transport import sum_by_class


class Shot(Objective):
    """Source hypothesis transfer. After the warm-up, the head is frozen and the source loss is 0.

    With target probabilities g, Shannon entropy H and nearest-centroid labels ŷ, the other layers minimize::

        uncertainty = E_T H(g) − H(E_T g) − weight · E_T log g_ŷ

    Each domain is centered on its own mean, as by the BatchNorm in the paper's bottleneck.

    Parameters
    ----------
    weight : float
        Weight of the cross-entropy.
    **shared
        Arguments of ``Objective``.

    Attributes
    ----------
    labels : Tensor of shape (target_size,)
        ŷ.

    References
    ----------
    Liang et al. (2020). Do We Really Need to Access the Source Data? Source Hypothesis Transfer for
    Unsupervised Domain Adaptation.
    """

    keeps_source = False
    labels: Tensor

    @validate_arguments
    def __init__(self, *, weight: NonNegativeFloat, **shared: Any) -> None:
        super().__init__(**shared)
        self.weight = weight
        self.register_buffer("labels", torch.zeros(self.target_size or 0, dtype=torch.long))

    def prepare(self, get_embeddings: Callable[[], DomainEmbeddings], /) -> Tensor | None:
        """Update the labels if that is due, and return the difference of the domain means, of shape (d,)."""
        elapsed_steps = self.step - self.schedule.start
        interval = math.ceil(self.steps / OBJECTIVE_HYPERPARAMETERS.shot_refresh_count)
        # Also update at elapsed_steps == 1, the first step whose predictions include the offset.
        if elapsed_steps < 0 or (elapsed_steps != 1 and elapsed_steps % interval):
            return None
        embeddings, chunk_size = get_embeddings(), get_chunk_size(self.num_classes)
        target_mean = embeddings.target.mean(0)
        unit_target = functional.normalize(embeddings.target - target_mean)
        chunks = zip(embeddings.scores.split(chunk_size), unit_target.split(chunk_size), strict=True)
        soft_centroids = sum(
            decompress_probabilities(scores, self.num_classes).T @ chunk for scores, chunk in chunks
        )
        self._assign_labels(unit_target, torch.as_tensor(soft_centroids))
        self._assign_labels(unit_target, sum_by_class(unit_target.T, self.labels, self.num_classes).T)
        return target_mean - embeddings.source.mean(0)

    def adapt(self, source: Source, target: Target, clean: CleanView) -> Adaptation:
        """Compute the information maximization loss and the cross-entropy on the labels."""
        diversity = torch.special.entr(target.logits.softmax(1).mean(0) + 1e-8).sum()
        cross_entropy = functional.cross_entropy(target.logits, self.labels[clean.rows])
        return Adaptation(renyi_entropy(target.logits, 1) - diversity + self.weight * cross_entropy)

    def _assign_labels(self, unit_target: Tensor, centroids: Tensor) -> None:
        unit_centroids = functional.normalize(centroids).T
        chunks = unit_target.split(get_chunk_size(self.num_classes))
        self.labels = torch.cat([(chunk @ unit_centroids).argmax(1) for chunk in chunks])
