"""Soft assignment of samples to classes, by relaxed entropic transport."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from mada.pseudo_labels.hyperparameters import PSEUDO_LABEL_HYPERPARAMETERS as HYPERPARAMETERS
from mada.transport import Capacities, Relaxation, solve_entropic_ot

_MAX_COST = 30  # In nats. Keeps the cost of a zero probability finite.
_MAX_ITERATIONS = 100
_TOLERANCE = 1e-3
_CONVERGENCE_CHECK_INTERVAL = 10


def assign_classes(logits: Tensor, relaxation: Relaxation, beta: float, price: float) -> Tensor:
    """Solve the relaxed transport from samples to classes, at the entropy weight of a softmax.

    A class that exceeds the uniform proportion pays ``price`` for the excess (Proposition 11), so it loses
    only the samples on which its margin is small.

    Parameters
    ----------
    logits : Tensor of shape (n, K)
        Class scores.
    relaxation : {"none", "global", "per_class"}
        Form of the class budget.
    beta : float
        Total class budget.
    price : float
        Cost in nats of one unit of budget.

    Returns
    -------
    Tensor of shape (n, K)
        The transport plan, with rows normalized to sum to 1.
    """
    num_classes = logits.shape[1]
    if num_classes > HYPERPARAMETERS.max_assignment_classes:
        return logits.softmax(1)
    cost = -logits.log_softmax(1).clamp_min(-_MAX_COST)
    if relaxation == "per_class" and beta >= 1 and price < _MAX_COST:
        return _assign_with_unlimited_budget(cost, price)
    classes = torch.arange(num_classes, device=logits.device)
    uniform = logits.new_full((num_classes,), 1 / num_classes)
    capacities = Capacities.from_relaxation(classes, uniform, num_classes, relaxation, beta)
    reg = 1 / max(cost.std(correction=0).item(), 1e-6)  # The solver multiplies it by that deviation.
    solution = solve_entropic_ot(
        cost, replace(capacities, price=price), reg, max_iter=_MAX_ITERATIONS, tol=_TOLERANCE
    )
    return functional.normalize(solution.plan, p=1)


def _assign_with_unlimited_budget(cost: Tensor, price: float) -> Tensor:
    """Run Sinkhorn's iteration with class potentials clamped to [0, ``price``].

    The total excess is below 1, so a budget of at least 1 never binds, and needs no water-filling.
    """
    kernel, scale = (-cost).exp(), torch.ones_like(cost[0])
    uniform_count = len(cost) / cost.shape[1]
    for iteration in range(1, _MAX_ITERATIONS + 1):
        demand, previous_scale = (kernel @ scale).reciprocal() @ kernel, scale
        scale = (uniform_count / demand).clamp(math.exp(-price), 1)
        is_check_due = iteration % _CONVERGENCE_CHECK_INTERVAL == 0
        if is_check_due and demand @ (scale - previous_scale).abs() < _TOLERANCE / 2 * len(cost):
            break
    return functional.normalize(kernel * scale, p=1)
