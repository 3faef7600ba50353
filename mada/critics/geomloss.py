"""The unbalanced Sinkhorn divergence of geomloss, against the class-reweighted source."""

import torch
from pydantic import PositiveFloat

from mada.critics.base import ClassBudget, Critic, Estimate, Source, Target, validate_arguments
from mada.critics.cost import center_and_normalize
from mada.critics.transport import TransportCritic


class GeomlossCritic(Critic):
    """Sinkhorn divergence between the batches, weighted by the marginals of the relaxed transport plan.

    The plan supplies the source weights because geomloss has no capacity constraints.

    Parameters
    ----------
    blur : float
        Square root of the entropy weight. Features have unit norm.
    reach : float or None
        Square root of the weight of the KL penalty on both marginals. None keeps them as constraints.
    **shape
        ``num_classes`` and ``feature_dim``, which are optional.
    """

    @validate_arguments
    def __init__(self, *, blur: PositiveFloat = 0.2, reach: PositiveFloat | None = 0.7, **shape: int) -> None:
        from geomloss import SamplesLoss  # Slow to import, and only this critic needs it.

        super().__init__(**shape)
        self.transport_critic = TransportCritic(reg_m=None)
        self.divergence = SamplesLoss("sinkhorn", blur=blur, reach=reach, diameter=2.0, backend="tensorized")

    def forward(self, source: Source, target: Target, budget: ClassBudget) -> Estimate:
        """Return the divergence, with the weights held constant."""
        with torch.no_grad():
            estimate = self.transport_critic(source, target, budget)
        assert estimate.plan is not None
        unit_source, unit_target = center_and_normalize(source.features, target.features)
        # geomloss leaves autograd enabled. The context manager restores the caller's mode.
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            divergence = self.divergence(estimate.plan.sum(1), unit_target, estimate.plan.sum(0), unit_source)
        return estimate._replace(discrepancy=divergence)
