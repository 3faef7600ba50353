"""The ASA baseline."""

from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from mada.critics import Source, Target
from mada.critics.adversarial import call_with_detached_parameters
from mada.critics.base import validate_arguments
from mada.objective.base import Adaptation, CleanView
from mada.objective.dann import Dann
from mada.objective.uncertainty import renyi_entropy

_PADDING_SCORE = 1e9  # Fills the initial history. It is never the nearest score.


class Asa(Dann):
    """Adversarial support alignment of the discriminator's logits s, with the absolute distance.

    The discriminator minimizes DANN's loss. With minima over the other domain's batch and history::

        critic = weight · ( E_S min_t |s − s_t| + E_T min_s |s − s_s| )
        uncertainty = entropy_weight · E_T (Shannon entropy of the prediction)

    Parameters
    ----------
    history : int
        Number of earlier logits that are stored for each domain.
    entropy_weight : float
        Weight of the entropy term.
    **dann
        Arguments of ``Dann``.

    Attributes
    ----------
    past : Tensor of shape (2, history)
        The latest source and target logits.

    References
    ----------
    Tong et al. (2022). Adversarial Support Alignment.
    """

    past: Tensor

    @validate_arguments
    def __init__(self, *, history: PositiveInt, entropy_weight: NonNegativeFloat, **dann: Any) -> None:
        super().__init__(**dann)
        self.entropy_weight = entropy_weight
        self.register_buffer("past", torch.full((2, history), _PADDING_SCORE))

    def adapt(self, source: Source, target: Target, clean: CleanView) -> Adaptation:
        """Compute the entropy, the support distance and the discriminator's loss, and update the history."""
        inputs = torch.cat([source.features, target.features])
        scores = call_with_detached_parameters(self.discriminator, inputs)[:, 0]
        return Adaptation(
            self.entropy_weight * renyi_entropy(target.logits, 1),
            self.weight
            * self._compute_support_distance(*scores.to(inputs).tensor_split([len(source.labels)])),
            self.compute_domain_loss(inputs.detach(), source.labels),
        )

    def _compute_support_distance(self, source_scores: Tensor, target_scores: Tensor) -> Tensor:
        source_support = torch.cat([source_scores, self.past[0]])
        target_support = torch.cat([target_scores, self.past[1]])
        history = self.past.shape[1]
        self.past = torch.stack([source_support[:history], target_support[:history]]).detach()
        source_distance = _compute_nearest_distance(source_scores, target_support)
        return source_distance + _compute_nearest_distance(target_scores, source_support)


def _compute_nearest_distance(scores: Tensor, support: Tensor) -> Tensor:
    nearest_indices = (scores.detach()[:, None] - support.detach()).abs_().min(1).indices
    return (scores - support[nearest_indices]).abs().mean()
