"""The critic interface: its inputs, its result and the base class."""

from typing import NamedTuple

from pydantic import ConfigDict, PositiveInt, validate_call
from torch import Tensor, nn

from mada.transport import Capacities, Relaxation, count_by_class

validate_arguments = validate_call(config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False))
"""Decorator that validates a constructor's arguments against their annotations."""


class Source(NamedTuple):
    """The network's output on a source batch.

    Attributes
    ----------
    features : Tensor of shape (n_source, d)
    logits : Tensor of shape (n_source, K)
    labels : Tensor of shape (n_source,)
    """

    features: Tensor
    logits: Tensor
    labels: Tensor


class Target(NamedTuple):
    """The network's output on a target batch.

    Attributes
    ----------
    features : Tensor of shape (n_target, d)
    logits : Tensor of shape (n_target, K)
    """

    features: Tensor
    logits: Tensor


class ClassBudget(NamedTuple):
    """The constraint on reweighting the source classes.

    Attributes
    ----------
    relaxation : {"none", "global", "per_class"}
        Form of the budget.
    beta : Tensor of shape ()
        Total budget β. It is 0 without relaxation.
    shares : Tensor of shape (K,)
        Source class proportions p.
    split : Tensor of shape (K,)
        Per-class budget b, which sums to β and is derived from the pseudo-labels.
    """

    relaxation: Relaxation
    beta: Tensor
    shares: Tensor
    split: Tensor

    def compute_capacities(self, labels: Tensor, split: Tensor | None = None) -> Capacities:
        """Distribute p + b over a source batch. The mass of absent classes is reallocated proportionally.

        Parameters
        ----------
        labels : Tensor of shape (n_source,)
            Class indices of the batch.
        split : Tensor of shape (K,), optional
            Replaces ``self.split``.
        """
        budget, num_classes = self.split if split is None else split, len(self.shares)
        counts = count_by_class(labels, num_classes, budget.dtype)
        proportions, present_budget = self.shares * (counts > 0), budget * (counts > 0)
        scale = (budget.sum() / present_budget.sum().clamp_min(1e-12)).clamp_max(1 / proportions.sum())
        sample_weights = (proportions / proportions.sum() / counts.clamp_min(1))[labels]
        return Capacities(labels, sample_weights, num_classes, present_budget * scale)


class Estimate(NamedTuple):
    """A critic's result for one pair of batches.

    Attributes
    ----------
    discrepancy : Tensor of shape ()
        The network's loss. It has no gradient with respect to the critic's parameters.
    class_budget : Tensor of shape (K,)
        The per-class budget b that was used.
    adversary : Tensor of shape (), optional
        The loss of the critic's parameters. It has no gradient with respect to the network.
    violation : Tensor of shape (), optional
        Mass by which ``plan`` exceeds its capacities.
    plan : Tensor of shape (n_target, n_source), optional
        The transport plan, if the critic solves one. It is used only for monitoring.
    """

    discrepancy: Tensor
    class_budget: Tensor
    adversary: Tensor | None = None
    violation: Tensor | None = None
    plan: Tensor | None = None


class Critic(nn.Module):
    """Base class of the estimators of IMD(T, Σ_k (p_k + b_k)·S_k) on a pair of batches.

    A subclass takes its settings by keyword, passes all other keywords to this constructor, and defines
    ``forward``. It stores trained values in parameters and other state in buffers. It updates a buffer only
    in training mode, and only to finite values.

    Parameters
    ----------
    num_classes, feature_dim : int, optional
        K and d. A run always passes them.

    Attributes
    ----------
    is_capturable : bool
        Whether ``forward`` can be replayed as a CUDA graph: it keeps static shapes, reads no value on the
        host, and changes its state only in place.
    """

    is_capturable = False

    @validate_arguments
    def __init__(
        self, *, num_classes: PositiveInt | None = None, feature_dim: PositiveInt | None = None
    ) -> None:
        super().__init__()
        self.num_classes, self.feature_dim = num_classes, feature_dim

    def forward(self, source: Source, target: Target, budget: ClassBudget) -> Estimate:
        """Estimate the discrepancy. It is called once per step, with autocast disabled."""
        raise NotImplementedError
