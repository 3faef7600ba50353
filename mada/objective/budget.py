"""The class budget: the mass beyond its proportion that each source class may receive from a target batch."""

import torch
from torch import Tensor, nn

from mada.critics import ClassBudget
from mada.objective.hyperparameters import OBJECTIVE_HYPERPARAMETERS as HYPERPARAMETERS
from mada.transport import Relaxation, count_by_class


class BatchBudget(nn.Module):
    """Splits β among the classes whose pseudo-label proportion in a batch exceeds their source proportion.

    A critic that chose the split would assign the whole budget to the nearest class.

    Parameters
    ----------
    num_classes : int
        K.
    relaxation : {"none", "global", "per_class"}
        Form of the budget.
    beta : float or None
        Total budget. None sets it per batch, to ``budget_multiplier`` times the label shift (Proposition 18)
        in excess of ``budget_noise_allowance``.

    Attributes
    ----------
    source_counts : Tensor of shape (K,)
        Class counts of all source batches so far.
    """

    source_counts: Tensor

    def __init__(self, num_classes: int, relaxation: Relaxation, beta: float | None) -> None:
        super().__init__()
        self.relaxation, self.beta = relaxation, 0.0 if relaxation == "none" else beta
        self.register_buffer("source_counts", torch.zeros(num_classes))

    def forward(self, source_labels: Tensor, target_probabilities: Tensor) -> ClassBudget:
        """Compute the budget from labels of shape (n_source,) and pseudo-labels of shape (n_target, K)."""
        source_counts, target_counts = (
            count_by_class(labels, len(self.source_counts), self.source_counts.dtype)
            for labels in (source_labels, target_probabilities.argmax(1))
        )
        source_counts = source_counts + self.source_counts
        if self.training:
            self.source_counts.copy_(source_counts)
        source_counts, target_counts = (
            source_counts.to(target_probabilities),
            target_counts.to(target_probabilities),
        )
        proportions = source_counts / source_counts.sum()
        excess = (target_counts / target_counts.sum() - proportions).clamp_min(0)
        if self.beta is None:
            label_shift = (excess.sum() - HYPERPARAMETERS.budget_noise_allowance).clamp_min(0)
            beta = HYPERPARAMETERS.budget_multiplier * label_shift
        else:
            beta = proportions.new_full((), self.beta)
        split = proportions if self.relaxation == "global" else excess + 1e-6 * proportions
        return ClassBudget(self.relaxation, beta, proportions, beta * split / split.sum())
