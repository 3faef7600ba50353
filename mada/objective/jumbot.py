"""The JUMBOT baseline."""

from typing import Any

from pydantic import PositiveFloat
from torch import Tensor

from mada.critics.base import validate_arguments
from mada.objective.deepjdot import DeepJdot
from mada.objective.hyperparameters import OBJECTIVE_HYPERPARAMETERS
from mada.transport import unbalanced_ot


class Jumbot(DeepJdot):
    """DeepJDOT with unbalanced entropic transport.

    With DeepJDOT's cost C and uniform weights a and b::

        P = argmin ⟨P, C⟩ + reg · KL(P ‖ a ⊗ b) + reg_m · ( KL(P 1 ‖ a) + KL(Pᵀ 1 ‖ b) )
        critic = ⟨P, C⟩

    Parameters
    ----------
    reg, reg_m : float
        Weights of the entropy and of the marginal penalties, in units of the cost.
    **deepjdot
        Arguments of ``DeepJdot``.

    References
    ----------
    Fatras et al. (2021). Unbalanced Minibatch Optimal Transport; Applications to Domain Adaptation.
    """

    @validate_arguments
    def __init__(self, *, reg: PositiveFloat, reg_m: PositiveFloat, **deepjdot: Any) -> None:
        super().__init__(**deepjdot)
        self.reg, self.reg_m = reg, reg_m

    def compute_transport_cost(self, cost: Tensor) -> Tensor:
        """Return ⟨plan, cost⟩ for ``cost`` of shape (n_target, n_source), with the plan held constant."""
        iterations = OBJECTIVE_HYPERPARAMETERS.jumbot_iterations
        return unbalanced_ot(cost, self.reg, self.reg_m, max_iter=iterations, tol=None).value_linear
