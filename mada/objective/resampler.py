"""Class-rebalancing of a uniformly drawn batch, which replaces weighted sampling in a custom loop."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mada.objective.hyperparameters import OBJECTIVE_HYPERPARAMETERS


class Resampler(nn.Module):
    """Systematic resampling of a batch, which repeats samples of rare classes and drops those of common ones.

    Attributes
    ----------
    shares : Tensor of shape (K,)
        Running class proportions of the target.
    """

    shares: Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.register_buffer("shares", torch.full((num_classes,), 1 / num_classes))

    def forward(self, probabilities: Tensor, exponent: float) -> Tensor:
        """Draw batch indices ∝ (class proportion)^−exponent.

        A sample's class proportion is an expectation under its probabilities. With the argmax, a sample that
        dropout moved out of a large class would count as rare, and be repeated with the wrong label.

        Parameters
        ----------
        probabilities : Tensor of shape (n_target, K)
            Pseudo-labels of the batch.
        exponent : float
            0 keeps every sample once.

        Returns
        -------
        Tensor of shape (n_target,)
        """
        probabilities = probabilities.to(self.shares)
        probabilities = probabilities.where(probabilities.isfinite(), self.shares)
        classes, batch_size = probabilities.argmax(1), len(probabilities)
        if self.training:
            batch_proportions = functional.one_hot(classes, len(self.shares)).to(self.shares).mean(0)
            self.shares.lerp_(batch_proportions, OBJECTIVE_HYPERPARAMETERS.proportion_momentum)
        order = classes.argsort(stable=True)
        cumulative_weights = (
            (probabilities * self.shares).sum(1).clamp_min(1e-6)[order] ** -exponent
        ).cumsum(0)
        positions = (torch.arange(batch_size, device=classes.device) + 0.5) * (
            cumulative_weights[-1] / batch_size
        )
        return order[torch.searchsorted(cumulative_weights, positions)]
