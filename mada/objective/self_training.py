"""Self-training on confident predictions, with class-rebalanced sampling."""

from collections.abc import Callable
from typing import Any

from pydantic import NonNegativeFloat
from torch import Tensor

from mada.critics import Source, Target
from mada.critics.base import validate_arguments
from mada.objective.base import Adaptation, CleanView, Fraction, Objective
from mada.objective.uncertainty import guided_uncertainty
from mada.pseudo_labels.embeddings import DomainEmbeddings
from mada.pseudo_labels.solver import PseudoLabelSolver


class SelfTraining(Objective):
    """Trains the network on the augmented view with its confident predictions on the unaugmented view.

    With probabilities h on the unaugmented view and g on the augmented view::

        uncertainty = weight · E_T [ 1(max h ≥ threshold) · −log g_{argmax h} ]

    Parameters
    ----------
    weight : float
        Weight of the term.
    threshold : float
        Minimum confidence of a pseudo-label.
    rebalance : float
        Target samples are drawn ∝ (proportion of their predicted class)^−rebalance.
    centre : bool
        Whether to subtract the offset that ``PseudoLabelSolver`` estimates at the end of the warm-up.
    **shared
        Arguments of ``Objective``.

    References
    ----------
    The loss is that of Sohn et al. (2020). FixMatch: Simplifying Semi-Supervised Learning with Consistency
    and Confidence. The rebalancing and the offset are those of ``MadaLoss``.
    """

    uses_clean_view = True

    @validate_arguments
    def __init__(
        self,
        *,
        weight: NonNegativeFloat,
        threshold: Fraction,
        rebalance: Fraction,
        centre: bool,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.weight, self.threshold, self.rebalance, self.centre = weight, threshold, rebalance, centre

    def prepare(self, get_embeddings: Callable[[], DomainEmbeddings], /) -> Tensor | None:
        """Return the offset, of shape (d,), at the first step after the warm-up if ``centre`` is set."""
        if not self.centre or self.step != self.schedule.start:
            return None
        return self._solve_pseudo_labels(PseudoLabelSolver(), get_embeddings()).offset

    def sampling_exponent(self) -> float:
        """Return ``rebalance``."""
        return self.rebalance

    def adapt(self, source: Source, target: Target, clean: CleanView) -> Adaptation:
        """Compute the cross-entropy on the confident pseudo-labels."""
        return Adaptation(
            self.weight * guided_uncertainty(target.logits, clean.logits.softmax(1), self.threshold)
        )
