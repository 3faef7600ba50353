"""Exact transport under per-class capacities, on POT's network simplex and HiGHS."""

import warnings
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mada.transport.entropic import solve_entropic_ot
from mada.transport.free_budget import solve_free_budget
from mada.transport.problem import Capacities, SolverError, TransportSolution


def solve_exact_ot(
    cost: Tensor, capacities: Capacities, *, target_weights: Tensor | None = None
) -> TransportSolution:
    """Minimize ⟨P, C⟩ + price·b over plans P within the capacities, on the CPU and in float64.

    Parameters
    ----------
    cost : Tensor of shape (n_target, n_source)
        C, any finite matrix.
    capacities : Capacities
        The constraints on the column sums of P.
    target_weights : Tensor of shape (n_target,), optional
        The row sums of P. Uniform by default.

    Returns
    -------
    TransportSolution
        Its ``value`` has the envelope gradient, which is the plan.
    """
    matrix = _to_numpy(cost)
    cost_range = np.ptp(matrix) or 1.0
    # Both solvers have absolute tolerances, and POT needs non-negative costs.
    matrix = (matrix - matrix.min()) / cost_range
    row_marginals = np.ones(len(matrix)) if target_weights is None else _to_numpy(target_weights)
    labels, weights = capacities.labels.cpu().numpy(), _to_numpy(capacities.weights)
    row_marginals, weights = row_marginals / row_marginals.sum(), weights / weights.sum()
    shares = np.bincount(labels, weights, capacities.num_classes)
    within_class_weights = weights / shares.clip(1e-300)[labels]
    price = np.broadcast_to(_to_numpy(torch.as_tensor(capacities.price, dtype=torch.float64)), shares.shape)

    if capacities.budget is not None or capacities.beta == 0:
        budget = np.zeros_like(shares) if capacities.budget is None else _to_numpy(capacities.budget)
        limits = weights + within_class_weights * budget[labels]
        plan, potential = solve_network_simplex(matrix, row_marginals, limits)
    else:
        scaled_capacities = replace(
            capacities,
            labels=torch.tensor(labels),
            weights=torch.tensor(weights).float(),
            price=torch.tensor(price / cost_range),
        )
        plan, potential, budget = solve_free_budget(
            matrix,
            row_marginals,
            weights,
            within_class_weights,
            labels,
            float(capacities.beta),
            price / cost_range,
            _estimate_potential(matrix, row_marginals, scaled_capacities),
        )

    def to_tensor(values: object) -> Tensor:
        return torch.as_tensor(values, dtype=cost.dtype, device=cost.device)

    plan_tensor = to_tensor(plan)
    value_linear = plan_tensor.flatten() @ cost.flatten()
    return TransportSolution(
        plan=plan_tensor,
        value=value_linear + float(price @ budget),
        value_linear=value_linear,
        class_budget=to_tensor(budget),
        potential=to_tensor(potential * cost_range),
        reg=to_tensor(0.0),
        violation=to_tensor((plan.sum(0) - weights - within_class_weights * budget[labels]).clip(0).sum()),
        residual=to_tensor(np.abs(plan.sum(1) - row_marginals).sum()),
        tol=1e-7,
    )


def solve_network_simplex(cost: NDArray, row_marginals: NDArray, limits: NDArray) -> tuple[NDArray, NDArray]:
    """Solve transport with fixed row sums and upper bounds on the column sums.

    An added row of zero cost absorbs the unused capacity.

    Parameters
    ----------
    cost : ndarray of shape (n_rows, n_columns)
        Non-negative.
    row_marginals : ndarray of shape (n_rows,)
    limits : ndarray of shape (n_columns,)

    Returns
    -------
    plan : ndarray of shape (n_rows, n_columns)
    potential : ndarray of shape (n_columns,)
        The non-negative dual variable of each limit.
    """
    import ot  # Slow to import.

    # The rounding error of a huge limit would exceed the row marginals.
    limits = limits.clip(max=2 * row_marginals.sum())
    supply = np.append(row_marginals, max(0.0, limits.sum() - row_marginals.sum()))
    padded_cost = np.vstack([cost, np.zeros_like(limits)])
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # POT only warns on failure.
        plan, log = ot.emd(supply, limits, padded_cost, numItermax=2**31 - 1, log=True)
    if log["result_code"] != 1:
        raise SolverError(f"POT's network simplex failed: {log['warning']}")
    return plan[:-1], (log["v"][limits > 0].max() - log["v"]).clip(0)


def _estimate_potential(cost: NDArray, row_marginals: NDArray, capacities: Capacities) -> NDArray:
    """Approximate the column potential with the entropic solver, to initialize column generation."""
    # On a small problem, a more accurate estimate takes more time than it saves.
    reg, max_iter = (0.02, 20) if cost.size < 500_000 else (0.01, 80)
    solution = solve_entropic_ot(
        torch.from_numpy(cost).float(),
        capacities,
        reg,
        target_weights=torch.tensor(row_marginals).float(),
        max_iter=max_iter,
        tol=1e-2,
    )
    return _to_numpy(solution.potential)


def _to_numpy(values: Tensor) -> NDArray:
    return values.detach().cpu().double().numpy()
