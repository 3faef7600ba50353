"""The sDANN baseline."""

from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from mada.critics.base import validate_arguments
from mada.objective.dann import Dann


class SDann(Dann):
    """DANN with a global relaxation, under which the target may cover only part of the source.

    With S_β the fraction 1 / (1 + β) of the source batch on which D is highest::

        adversary = −½ · ( E_{S_β} log(1 − D(z)) + E_T log D(z) )

    Parameters
    ----------
    beta : float
        β. 0 gives DANN.
    **dann
        Arguments of ``Dann``.

    References
    ----------
    Wu et al. (2019). Domain Adaptation with Asymmetrically-Relaxed Distribution Alignment.
    """

    @validate_arguments
    def __init__(self, *, beta: NonNegativeFloat, **dann: Any) -> None:
        super().__init__(**dann)
        self.beta = beta

    def compute_source_weights(self, source_scores: Tensor, labels: Tensor) -> Tensor:
        """Return weights of shape (n_source,) that are uniform on S_β and 0 elsewhere."""
        selected_count = max(1, round(len(source_scores) / (1 + self.beta)))
        indices = source_scores.topk(selected_count).indices
        return torch.zeros_like(source_scores).index_fill_(0, indices, len(source_scores) / selected_count)
