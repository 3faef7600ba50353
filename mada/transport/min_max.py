"""The transport plan that minimizes the largest per-coordinate cost (MADAOT, equations 36 to 40)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mada.transport.exact import solve_network_simplex
from mada.transport.highs import create_linear_program, solve_linear_program


@dataclass(frozen=True)
class MinMaxTransport:
    """The result of ``min_max_ot``.

    Attributes
    ----------
    plan : sparse array of shape (n_left, n_right)
        Of total mass 1.
    value : float
        max over k of Σ_ij plan_ij·|left_ik − right_jk|.
    gap : float
        The duality gap. The optimum lies between ``value − gap`` and ``value``.
    converged : bool
        Whether the gap is within the tolerance.
    """

    plan: sparse.coo_array
    value: float
    gap: float
    converged: bool


def solve_balanced_ot(cost: NDArray, row_marginals: NDArray) -> sparse.coo_array:
    """Solve exact transport with the given row sums and uniform column sums.

    Parameters
    ----------
    cost : ndarray of shape (n_rows, n_columns)
        Non-negative.
    row_marginals : ndarray of shape (n_rows,)
        They sum to 1.

    Returns
    -------
    sparse array of shape (n_rows, n_columns)
    """
    column_marginals = np.full(cost.shape[1], 1 / cost.shape[1])
    plan, _ = solve_network_simplex(cost / (cost.max() or 1), row_marginals, column_marginals)
    return sparse.coo_array(plan)


def min_max_ot(
    left: NDArray,
    right: NDArray,
    left_weights: NDArray | None = None,
    *,
    start: sparse.coo_array | None = None,
    tol: float = 1e-4,
    max_iter: int = 100,
) -> MinMaxTransport:
    """Minimize ‖Σ_ij P_ij·|left_i − right_j|‖∞ over balanced plans P, by cutting planes.

    Each iteration finds the optimal mixture of the plans so far. Its dual weights a few coordinates, and
    exact transport on that weighted L1 cost gives both a lower bound and the next plan.

    Parameters
    ----------
    left : ndarray of shape (n_left, n_features)
    right : ndarray of shape (n_right, n_features)
    left_weights : ndarray of shape (n_left,), optional
        The plan's row sums, which add up to 1. Uniform by default. The column sums are always uniform.
    start : sparse array of shape (n_left, n_right), optional
        A feasible initial plan.
    tol : float
        Stop when the duality gap is at most ``tol`` times the value.
    max_iter : int
        The maximum number of new plans.

    Returns
    -------
    MinMaxTransport
    """
    from scipy.spatial.distance import cdist  # Slow to import.

    row_marginals = np.full(len(left), 1 / len(left)) if left_weights is None else left_weights

    def solve_subproblem(coordinate_weights: NDArray) -> sparse.coo_array:
        active = np.flatnonzero(coordinate_weights > 1e-9)
        weights = coordinate_weights[active]
        cost = cdist(left[:, active] * weights, right[:, active] * weights, "cityblock")
        return solve_balanced_ot(cost, row_marginals)

    def compute_coordinate_costs(plan: sparse.coo_array) -> NDArray:
        return plan.data.astype(left.dtype) @ np.abs(left[plan.row] - right[plan.col])

    plans = [solve_subproblem(np.eye(1, left.shape[1])[0]) if start is None else start]
    costs = compute_coordinate_costs(plans[0])
    master, lower_bound = _MasterProblem(costs), 0.0
    mixture, coordinate_weights, value = master.add_costs(costs)
    while value - lower_bound > tol * value and len(plans) <= max_iter:
        plans.append(solve_subproblem(coordinate_weights))
        costs = compute_coordinate_costs(plans[-1])
        lower_bound = max(lower_bound, float(coordinate_weights @ costs))
        mixture, coordinate_weights, value = master.add_costs(costs)
    mixed_plan: Any = sum(weight * plan for weight, plan in zip(mixture, plans, strict=True) if weight > 0)
    gap = max(0.0, value - lower_bound)
    return MinMaxTransport(mixed_plan.tocoo(), value, gap, gap <= tol * value)


class _MasterProblem:
    """Minimizes t such that a convex combination of the added cost vectors is ≤ t in every coordinate."""

    def __init__(self, reference_costs: NDArray) -> None:
        self.size, self.scale = len(reference_costs), float(reference_costs.max()) or 1.0
        self.highs = create_linear_program(np.ones(1), np.zeros(self.size))
        self.highs.addCol(1, 0, np.inf, self.size, 1 + np.arange(self.size), -np.ones(self.size))

    def add_costs(self, costs: NDArray) -> tuple[NDArray, NDArray, float]:
        """Add a cost vector and solve. Return the combination, the dual weight of each coordinate, and t."""
        column = np.concatenate([np.ones(1), costs / self.scale])
        self.highs.addCol(0, 0, np.inf, self.size + 1, np.arange(self.size + 1), column)
        values, duals = solve_linear_program(self.highs)
        return values[1:], -duals[1:], float(values[0]) * self.scale
