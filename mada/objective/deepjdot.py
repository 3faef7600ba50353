"""The DeepJDOT baseline."""

from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from mada.critics import Source, Target
from mada.critics.base import validate_arguments
from mada.objective.base import Adaptation, CleanView, Objective
from mada.transport.exact import solve_network_simplex


class DeepJdot(Objective):
    """Exact balanced optimal transport between the batches, on features and labels. It is solved on the CPU.

    With target probabilities g, and plans P that have uniform marginals::

        C_ts = feature_weight · ‖z_t − z_s‖² − label_weight · log g_t(y_s)
        critic = min_P ⟨P, C⟩

    Parameters
    ----------
    feature_weight, label_weight : float
        Weights of the two parts of the cost.
    **shared
        Arguments of ``Objective``.

    References
    ----------
    Damodaran et al. (2018). DeepJDOT: Deep Joint Distribution Optimal Transport for Unsupervised Domain
    Adaptation.
    """

    @validate_arguments
    def __init__(
        self, *, feature_weight: NonNegativeFloat, label_weight: NonNegativeFloat, **shared: Any
    ) -> None:
        super().__init__(**shared)
        self.feature_weight, self.label_weight = feature_weight, label_weight

    def adapt(self, source: Source, target: Target, clean: CleanView) -> Adaptation:
        """Compute the transport cost between the batches."""
        squared_norms = target.features.square().sum(1, keepdim=True) + source.features.square().sum(1)
        squared_distances = squared_norms - 2 * target.features @ source.features.T
        cost = (
            self.feature_weight * squared_distances
            - self.label_weight * target.logits.log_softmax(1)[:, source.labels]
        )
        return Adaptation(critic=self.compute_transport_cost(cost))

    def compute_transport_cost(self, cost: Tensor) -> Tensor:
        """Return ⟨plan, cost⟩ for ``cost`` of shape (n_target, n_source), with the plan held constant."""
        # A non-finite cost must not raise in the solver: the training loop's check names the loss term.
        matrix = cost.detach().nan_to_num(0, 0, 0).clamp_min(0).cpu().double().numpy()
        plan = solve_network_simplex(matrix, *(np.full(size, 1 / size) for size in matrix.shape))[0]
        return (torch.from_numpy(plan).to(cost) * cost).sum()
