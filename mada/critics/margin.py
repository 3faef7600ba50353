"""The task-dependent cost of MADAOT (Dhouib, Redko and Lartizien, 2020), for deep networks."""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from mada.critics.base import ClassBudget, Estimate, Source, Target, validate_arguments
from mada.critics.cost import center_and_normalize
from mada.critics.transport import DEFAULT_ITERATIONS, DEFAULT_REG, DEFAULT_REG_M, TransportCritic


class MarginCritic(TransportCritic):
    """Relaxed transport on the cost ½ Σ_k |h_k·h′_k(x_s) − h_k·h′_k(x_t)|, which a second head h′ maximizes.

    h is the classifier's probability vector, so each class is a one-vs-rest task. h′ is the tanh of a linear
    map of the centered and normalized features.

    Parameters
    ----------
    num_classes, feature_dim : int
        K and d.
    radius : float
        Norm of each row of the linear map.
    reg, reg_m, iterations
        See ``TransportCritic``.
    """

    @validate_arguments
    def __init__(
        self,
        *,
        num_classes: PositiveInt,
        feature_dim: PositiveInt,
        radius: PositiveFloat = 2.0,
        reg: PositiveFloat = DEFAULT_REG,
        reg_m: PositiveFloat | None = DEFAULT_REG_M,
        iterations: PositiveInt = DEFAULT_ITERATIONS,
    ) -> None:
        super().__init__(
            reg=reg, reg_m=reg_m, iterations=iterations, num_classes=num_classes, feature_dim=feature_dim
        )
        self.radius = radius
        self.head = nn.Parameter(torch.randn(num_classes, feature_dim) / feature_dim**0.5)

    def forward(self, source: Source, target: Target, budget: ClassBudget) -> Estimate:
        """Return the transport cost for the network, and its negative for the second head."""
        features = torch.cat(center_and_normalize(source.features, target.features))
        probabilities, source_count = torch.cat([source.logits, target.logits]).softmax(1), len(source.labels)
        network_cost = self._compute_cost(features, probabilities, self.head.detach(), source_count)
        solution = self.solve_transport(network_cost, source, budget)
        head_cost = self._compute_cost(features.detach(), probabilities.detach(), self.head, source_count)
        adversary = -(solution.plan * head_cost).sum()
        return Estimate(solution.value_linear, budget.split, adversary, solution.violation, solution.plan)

    def _compute_cost(
        self, features: Tensor, probabilities: Tensor, head: Tensor, source_count: int
    ) -> Tensor:
        products = probabilities * (self.radius * features @ functional.normalize(head.to(features)).T).tanh()
        return torch.cdist(products[source_count:], products[:source_count], p=1) / 2
