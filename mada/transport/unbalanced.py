"""Entropic transport with a KL penalty on both marginals."""

from typing import NamedTuple

import torch
from torch import Tensor

from mada.transport.sinkhorn import ColumnUpdate, SinkhornSolver, compute_kl_divergence


class UnbalancedTransport(NamedTuple):
    """The result of ``unbalanced_ot``.

    Attributes
    ----------
    plan : Tensor of shape (n_target, n_source)
    value_linear : scalar Tensor
        ⟨plan, cost⟩ with the plan held constant, so it has the gradient of the minimum.
    residual : scalar Tensor
        The fraction of the mass that the last iteration moved.
    """

    plan: Tensor
    value_linear: Tensor
    residual: Tensor


def unbalanced_ot(
    cost: Tensor, reg: float, reg_m: float, *, max_iter: int = 10_000, tol: float | None = 1e-4
) -> UnbalancedTransport:
    """Minimize ⟨P, C⟩ + reg·KL(P | a ⊗ w) + reg_m·(KL(P1 | a) + KL(Pᵀ1 | w)), for uniform a and w.

    The optimal plan is a multiple of the optimal plan of mass 1, which takes fewer iterations to find
    and cannot underflow.

    Parameters
    ----------
    cost : Tensor of shape (n_target, n_source)
        C.
    reg, reg_m : float
        The weights of the entropy and of the marginal penalties, in units of the cost, as in POT.
    max_iter : int
        The maximum number of iterations.
    tol : float or None
        Stop when an iteration moves a smaller fraction of the mass. ``None`` runs all ``max_iter``
        iterations and never synchronizes with the device.

    Returns
    -------
    UnbalancedTransport
    """
    with torch.no_grad():
        target_weights, source_weights = (cost.new_full((size,), 1 / size) for size in cost.shape)
        solver = SinkhornSolver(cost, target_weights, _KLPenaltyUpdate(source_weights, reg_m), reg_m)
        solver.run_iterations(cost.new_full((), reg), max(1, max_iter), tol)
        solution = solver.build_solution()
        row_penalty = compute_kl_divergence(solution.row_marginals, target_weights)
        column_penalty = compute_kl_divergence(solution.column_marginals, source_weights)
        value = solution.regularized_cost + reg_m * (row_penalty + column_penalty)
        plan = solution.plan.mul_((-value / (reg + 2 * reg_m)).exp())
    return UnbalancedTransport(plan, plan.flatten() @ cost.flatten(), solver.residual)


class _KLPenaltyUpdate(ColumnUpdate):
    """The column update for the penalty ``reg_m``·KL(Pᵀ1 | w)."""

    is_smooth = True

    def __init__(self, weights: Tensor, reg_m: float) -> None:
        super().__init__(weights)
        self.reg_m = reg_m

    def reset_state(self, absorbed_potential: Tensor, epsilon: Tensor) -> None:
        self.exponent = -self.reg_m / (self.reg_m + epsilon)
        logits = (1 + self.exponent) * absorbed_potential - self.exponent * self.log_weights
        self.multiplier = logits.softmax(0)

    def compute_scale(self, column_mass: Tensor, iteration: int) -> Tensor:
        scale = (column_mass**self.exponent).mul_(self.multiplier)
        return scale.div_(scale @ column_mass)
