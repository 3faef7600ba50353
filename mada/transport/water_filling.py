"""The optimal allocation of β to classes, given the demand for each source point."""

import torch
from torch import Tensor

from mada.transport.problem import Capacities

_INITIAL_NEWTON_STEPS = 3


class WaterFilling:
    """Chooses t_k = log(1 + b_k / p_k) so that the class means of (r_j − t_k)₊ share one level λ.

    With a class's log-demands r in descending order, cumulative weights W and cumulative sums S, the t
    that gives level λ is max (S − λ) / W. So log Σ p_k exp(t_k) is convex and decreasing in λ, and
    Newton's method finds the λ at which Σ b = β. Each call is warm-started from the previous level, so
    one step suffices after the first call. No call synchronizes with the device.

    Parameters
    ----------
    capacities : Capacities
        Its budget is free.
    """

    def __init__(self, capacities: Capacities) -> None:
        labels, weights = capacities.labels, capacities.weights
        self.shares = capacities.shares
        class_mask = labels == torch.arange(capacities.num_classes, device=labels.device)[:, None]
        self.within_class_weights = class_mask * weights / self.shares.clamp_min(1e-30)[:, None]
        self.beta = torch.as_tensor(capacities.beta).to(weights)
        self.price = torch.as_tensor(capacities.price).to(weights).reshape(-1, 1)
        self.level, self.newton_steps = weights.new_zeros(()), _INITIAL_NEWTON_STEPS
        self.log_shares, self.log_total_capacity = self.shares.log(), self.beta.log1p()

    def __call__(self, log_demand: Tensor, reg: Tensor) -> Tensor:
        """Compute the class budget.

        Parameters
        ----------
        log_demand : Tensor of shape (n_source,)
            r, the log-ratio of each point's mass at zero potential to its weight.
        reg : scalar Tensor
            The entropy weight, in units of the cost.

        Returns
        -------
        Tensor of shape (num_classes,)
        """
        sorted_demand, order = log_demand.sort(descending=True)
        weights = self.within_class_weights[:, order]
        inverse_weights = weights.cumsum(1).clamp_min(1e-12).reciprocal()
        excess = (weights * sorted_demand).cumsum(1) - self.price / reg
        for _ in range(self.newton_steps):
            thresholds, prefix_indices = ((excess - self.level / reg) * inverse_weights).max(1)
            log_capacity = self.log_shares + thresholds.clamp_min(0)
            class_slopes = inverse_weights.gather(1, prefix_indices[:, None])[:, 0] * (thresholds > 0)
            slope = log_capacity.softmax(0) @ class_slopes
            log_violation = log_capacity.logsumexp(0) - self.log_total_capacity
            self.level = (self.level + reg * log_violation / slope.clamp_min(1e-12)).clamp_min(0)
        self.newton_steps = 1
        thresholds = ((excess - self.level / reg) * inverse_weights).amax(1)
        budget = self.shares * thresholds.clamp(0, 60).expm1()
        return budget * (self.beta / budget.sum().clamp_min(1e-30)).clamp_max(1)
