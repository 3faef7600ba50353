"""Entropic transport under per-class capacities, in pure PyTorch."""

import math

import torch
from torch import Tensor

from mada.transport.problem import Capacities, TransportSolution
from mada.transport.sinkhorn import (
    ITERATIONS_PER_BLOCK,
    MAX_LOG_SCALE,
    ColumnUpdate,
    SinkhornSolver,
    compute_kl_divergence,
)
from mada.transport.water_filling import WaterFilling

_CORRECTION_INTERVAL = 3  # Includes the last iteration of a block, which measures the residual.
_ANNEALING_FACTOR = 3.0  # Ratio of ε between consecutive stages.
_ANNEALING_TOLERANCE = 1e-3


def solve_entropic_ot(
    cost: Tensor,
    capacities: Capacities,
    reg: float,
    *,
    target_weights: Tensor | None = None,
    reg_m: float | None = None,
    max_iter: int = 10_000,
    tol: float = 1e-4,
    stop_early: bool = True,
) -> TransportSolution:
    """Minimize ⟨P, C⟩ + ε·KL(P | a ⊗ w) + price·b over plans P within the capacities.

    Parameters
    ----------
    cost : Tensor of shape (n_target, n_source)
        C, any finite float32 or float64 matrix.
    capacities : Capacities
        The source weights w and the constraints on the column sums of P.
    reg : float
        ε as a fraction of the standard deviation of C.
    target_weights : Tensor of shape (n_target,), optional
        a, the row sums of P. Uniform by default.
    reg_m : float, optional
        If set, the row sums may deviate from a at a cost of ``reg_m``·KL(P1 | a). The total mass stays 1,
        so the plan cannot vanish when costs are large.
    max_iter : int
        The maximum number of iterations.
    tol : float
        Stop when an iteration would move less mass than this.
    stop_early : bool
        ``False`` runs all ``max_iter`` iterations and never synchronizes with the device.

    Returns
    -------
    TransportSolution
        Its ``value`` has the envelope gradient: no iteration is differentiated.
    """
    if target_weights is None:
        target_weights = cost.new_full(cost.shape[:1], 1 / len(cost))
    epsilon = reg * (cost.var(correction=0) + 1e-30).sqrt()
    with torch.no_grad():
        block_count = max(1, math.ceil(max_iter / ITERATIONS_PER_BLOCK))
        # Anneal from an ε with a smooth kernel, and leave at least half of the blocks for the final ε.
        stage_count = min(max(0, math.ceil(math.log(0.3 / reg, _ANNEALING_FACTOR))), block_count // 2)
        blocks_per_stage = block_count // (2 * stage_count) if stop_early and stage_count else 1
        stage_tolerance = max(tol, _ANNEALING_TOLERANCE) if stop_early else None
        column_update = _CapacityUpdate(capacities)
        solver = SinkhornSolver(cost, target_weights, column_update, reg_m)
        remaining_iterations = block_count * ITERATIONS_PER_BLOCK
        for stage in range(stage_count, 0, -1):
            remaining_iterations -= solver.run_iterations(
                epsilon * _ANNEALING_FACTOR**stage, blocks_per_stage * ITERATIONS_PER_BLOCK, stage_tolerance
            )
        solver.run_iterations(epsilon.detach(), remaining_iterations, tol / 2 if stop_early else None)
        solution = solver.build_solution()
        penalty = (column_update.budget * capacities.price).sum()
        if reg_m is not None:
            penalty = penalty + reg_m * compute_kl_divergence(solution.row_marginals, target_weights)
    value_linear = solution.plan.flatten() @ cost.flatten()
    entropy = ((solution.regularized_cost - value_linear) / epsilon).detach()
    return TransportSolution(
        plan=solution.plan,
        value=value_linear + epsilon * entropy + penalty,
        value_linear=value_linear,
        class_budget=column_update.budget,
        potential=solver.potential.clamp_min(0),
        reg=epsilon.detach(),
        violation=(solution.column_marginals - column_update.limits).clamp_min(0).sum(),
        residual=solver.residual,
        tol=tol,
    )


class _CapacityUpdate(ColumnUpdate):
    """Scales a column down to its limit, or sets its potential to 0. A free budget updates the limits."""

    def __init__(self, capacities: Capacities) -> None:
        super().__init__(capacities.weights)
        self.capacities = capacities
        self.water_filling = WaterFilling(capacities) if capacities.budget is None else None
        self.budget = torch.zeros_like(capacities.shares) if capacities.budget is None else capacities.budget
        self.limits = capacities.compute_limits(self.budget)

    def reset_state(self, absorbed_potential: Tensor, epsilon: Tensor) -> None:
        self.epsilon, self.log_demand_offset = epsilon, absorbed_potential - self.log_weights
        self.zero_potential_scale = absorbed_potential.clamp_max(MAX_LOG_SCALE).exp()

    def compute_scale(self, column_mass: Tensor, iteration: int) -> Tensor:
        if self.water_filling is not None:  # Every iteration: a stale budget can make the solver cycle.
            self.budget = self.water_filling(column_mass.log() + self.log_demand_offset, self.epsilon)
            self.limits = self.capacities.compute_limits(self.budget)
        if self.water_filling is not None or iteration % _CORRECTION_INTERVAL == 0:
            column_mass = column_mass * self._compute_mass_correction(column_mass * self.zero_potential_scale)
        return torch.minimum(self.limits / column_mass, self.zero_potential_scale)

    def _compute_mass_correction(self, demand: Tensor) -> Tensor:
        """Compute the factor by which unsaturated columns must grow to absorb the saturated ones' excess.

        Without it, mass reaches a distant class only as fast as the saturated columns' potentials increase.
        """
        # The margin below 1 keeps rounding error from causing a correction when there is no deficit.
        deficit = (1 - 8 * torch.finfo(demand.dtype).eps) - torch.minimum(demand, self.limits).sum()
        return 1 + deficit.clamp_min(0) / ((demand * (demand < self.limits)).sum() + 1e-3)
