"""The linear program with a free class budget, solved by column generation on HiGHS."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mada.transport.highs import TOLERANCE, create_linear_program, solve_linear_program

_INITIAL_PAIRS_PER_ROW = 5
_NEW_PAIRS_PER_ROW = 3


def solve_free_budget(
    cost: NDArray,
    row_marginals: NDArray,
    weights: NDArray,
    within_class_weights: NDArray,
    labels: NDArray,
    beta: float,
    price: NDArray,
    initial_potential: NDArray,
) -> tuple[NDArray, NDArray, NDArray]:
    """Minimize ⟨P, C⟩ + price·b over the plan P and the budget b.

    Column j receives at most ``weights[j] + within_class_weights[j] * b[labels[j]]``. The restricted
    program starts with the pairs of lowest cost under ``initial_potential``, plus the support of one feasible
    plan. Pairs with a negative reduced cost are added until there are none, which proves optimality.

    Parameters
    ----------
    cost : ndarray of shape (n_target, n_source)
    row_marginals : ndarray of shape (n_target,)
    weights, within_class_weights : ndarray of shape (n_source,)
        The source weights, normalized over all points and within each class.
    labels : ndarray of shape (n_source,)
        Class indices.
    beta : float
        Upper bound on Σ b.
    price : ndarray of shape (num_classes,)
    initial_potential : ndarray of shape (n_source,)
        An estimate of the dual variables of the capacities.

    Returns
    -------
    plan : ndarray of shape (n_target, n_source)
    potential : ndarray of shape (n_source,)
    budget : ndarray of shape (num_classes,)
    """
    n_target, n_source = cost.shape
    mass_scale = float(max(n_target, n_source))  # Entries near 1 suit the solver's absolute tolerances.
    highs = create_linear_program(row_marginals * mass_scale, np.append(weights, beta) * mass_scale)
    for label, unit_price in enumerate(price):
        class_indices = np.flatnonzero(labels == label)
        constraint_indices = n_target + np.append(class_indices, n_source)
        coefficients = np.append(-within_class_weights[class_indices], 1)
        highs.addCol(unit_price, 0, np.inf, len(coefficients), constraint_indices, coefficients)

    reduced_cost = cost + initial_potential
    reduced_cost -= reduced_cost.min(1, keepdims=True)
    new_pairs = np.union1d(
        _select_lowest_pairs(reduced_cost, _INITIAL_PAIRS_PER_ROW),
        _select_northwest_corner_pairs(row_marginals, weights),
    )
    active_pairs = np.empty(0, np.int64)
    while len(new_pairs):
        _add_pairs(highs, cost.take(new_pairs), new_pairs // n_source, n_target + new_pairs % n_source)
        active_pairs = np.append(active_pairs, new_pairs)
        values, duals = solve_linear_program(highs)
        potential = -duals[n_target:-1]
        np.add(cost, potential, out=reduced_cost)
        reduced_cost -= duals[:n_target, None]
        reduced_cost.put(active_pairs, 0)
        if not reduced_cost.min() < -TOLERANCE:
            break
        candidates = _select_lowest_pairs(reduced_cost, _NEW_PAIRS_PER_ROW)
        new_pairs = candidates[reduced_cost.take(candidates) < -TOLERANCE]

    plan = np.zeros_like(cost)
    plan.put(active_pairs, values[len(price) :].clip(0) / mass_scale)
    return plan, potential.clip(0), values[: len(price)].clip(0) / mass_scale


def _select_lowest_pairs(reduced_cost: NDArray, count: int) -> NDArray:
    """Return the flat indices of the ``count`` lowest entries per row and ``count // 2`` per column."""
    n_target, n_source = reduced_cost.shape
    matrix = torch.from_numpy(reduced_cost)
    column_indices = matrix.topk(min(count, n_source), dim=1, largest=False).indices.numpy()
    row_indices = matrix.topk(min(count // 2, n_target), dim=0, largest=False).indices.numpy()
    return np.union1d(
        np.arange(n_target)[:, None] * n_source + column_indices, row_indices * n_source + np.arange(n_source)
    )


def _select_northwest_corner_pairs(row_marginals: NDArray, column_marginals: NDArray) -> NDArray:
    """Return the flat indices of the support of the balanced plan from the northwest corner rule."""
    order = np.argsort(np.append(row_marginals.cumsum()[:-1], column_marginals.cumsum()[:-1]), kind="stable")
    return np.append(0, np.where(order < len(row_marginals) - 1, len(column_marginals), 1).cumsum())


def _add_pairs(highs: Any, costs: NDArray, target_constraints: NDArray, source_constraints: NDArray) -> None:
    """Add one non-negative variable per pair, with coefficient 1 in each of its two constraints."""
    count = len(costs)
    bounds, starts = (np.zeros(count), np.full(count, np.inf)), 2 * np.arange(count)
    constraint_indices = np.c_[target_constraints, source_constraints].ravel()
    highs.addCols(count, costs, *bounds, 2 * count, starts, constraint_indices, np.ones(2 * count))
