"""The MCC baseline."""

from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat

from mada.critics import Source, Target
from mada.critics.base import validate_arguments
from mada.objective.base import Adaptation, CleanView, Objective


class Mcc(Objective):
    """Minimum class confusion: the off-diagonal mass of the row-normalized class correlation matrix.

    With g_i = softmax(logits_i / temperature) and its Shannon entropy H(g_i)::

        C = Σ_i (1 + exp(−H(g_i))) · g_i g_iᵀ
        uncertainty = weight · mean_k ( 1 − C_kk / Σ_j C_kj )

    Parameters
    ----------
    weight : float
        Weight of the term.
    temperature : float
        Divisor of the logits.
    **shared
        Arguments of ``Objective``.

    References
    ----------
    Jin et al. (2020). Minimum Class Confusion for Versatile Domain Adaptation.
    """

    @validate_arguments
    def __init__(self, *, weight: NonNegativeFloat, temperature: PositiveFloat, **shared: Any) -> None:
        super().__init__(**shared)
        self.weight, self.temperature = weight, temperature

    def adapt(self, source: Source, target: Target, clean: CleanView) -> Adaptation:
        """Compute the class confusion of the target batch."""
        probabilities = (target.logits / self.temperature).softmax(1)
        sample_weights = 1 + (-torch.special.entr(probabilities.detach()).sum(1, keepdim=True)).exp()
        correlation = (probabilities * sample_weights).T @ probabilities
        confusion = (1 - correlation.diagonal() / correlation.sum(1).clamp_min(1e-12)).mean()
        return Adaptation(self.weight * confusion)
