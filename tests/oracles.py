"""Slow reference solutions that share no code with mada."""

import numpy as np
from scipy import sparse
from scipy.optimize import linprog


def solve_dense_lp(cost, labels, beta, relaxation="per_class", rows=None, weights=None, price=0.0):
    """Return the value of Proposition 22's LP, with a variable for each pair. A vector ``beta`` fixes b."""
    target_count, source_count = cost.shape
    rows = np.ones(target_count) if rows is None else rows
    weights = np.ones(source_count) if weights is None else weights
    rows, weights = rows / rows.sum(), weights / weights.sum()
    class_masks = labels[:, None] == np.unique(labels)
    proportions = weights @ class_masks
    capacity_per_budget = class_masks * weights[:, None] / np.maximum(proportions, 1e-300)
    price = np.broadcast_to(price, proportions.shape)
    if relaxation == "global":
        capacity_per_budget, price = weights[:, None], [price @ proportions]
    budget_count = capacity_per_budget.shape[1]
    bounds = np.tile([0, np.inf], (cost.size + budget_count, 1))
    if np.ndim(beta):
        bounds[cost.size :] = np.c_[beta, beta]
    solution = linprog(
        np.r_[cost.ravel(), price],
        A_eq=sparse.hstack(
            [
                sparse.kron(sparse.eye(target_count), np.ones((1, source_count))),
                np.zeros((target_count, budget_count)),
            ]
        ),
        b_eq=rows,
        A_ub=sparse.bmat(
            [
                [sparse.kron(np.ones((1, target_count)), sparse.eye(source_count)), -capacity_per_budget],
                [None, np.ones((1, budget_count))],
            ]
        ),
        b_ub=np.r_[weights, np.sum(beta)],
        bounds=bounds,
    )
    assert solution.success
    return solution.fun


def solve_min_max_lp(left, right, rows):
    """Return the minimum over balanced plans of the largest coordinate of Σ P_ij·|left_i − right_j|."""
    costs = np.abs(left[:, None] - right).reshape(-1, left.shape[1]).T
    m, n = len(left), len(right)
    marginals = np.vstack([np.kron(np.eye(m), np.ones(n)), np.kron(np.ones(m), np.eye(n))])
    solution = linprog(
        np.r_[np.zeros(m * n), 1],
        A_ub=np.c_[costs, -np.ones(len(costs))],
        b_ub=np.zeros(len(costs)),
        A_eq=np.c_[marginals, np.zeros(m + n)],
        b_eq=np.r_[rows, np.full(n, 1 / n)],
    )
    assert solution.success
    return solution.fun
