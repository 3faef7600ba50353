"""The transport solvers that speed.py times, each from a cost matrix to the gradient of the value.

Each runs the fewest iterations that bring its plan within 0.1% (in L1) of a float64 solution.
"""

import math
import time
from collections.abc import Callable
from functools import partial

import geomloss.ot
import ot
import torch
from torch import Tensor

from mada.critics import ClassBudget, Source, Target, TransportCritic, center_and_normalize
from mada.transport import Capacities, solve_entropic_ot, unbalanced_ot

REG, REG_M = 0.02, 1.0
MAX_RELATIVE_ERROR = 1e-3
NUM_CLASSES = 10
ITERATION_COUNTS = [round(10 * 1.26**power) for power in range(22)]
Solver = Callable[[Tensor, int], Tensor]  # Maps a cost and an iteration count to a differentiable value.


def _make_problem(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return 256-dimensional cosine distances and source labels. Target proportions are ∝ 1 / rank."""
    generator = torch.Generator().manual_seed(size)
    means = 0.7 * torch.randn(NUM_CLASSES, 256, generator=generator)
    source_labels = torch.arange(size) % NUM_CLASSES
    target_labels = torch.multinomial(1 / torch.arange(1, NUM_CLASSES + 1), size, True, generator=generator)
    source = means[source_labels] + torch.randn(size, 256, generator=generator)
    target = means[target_labels] + torch.randn(size, 256, generator=generator)
    source, target = center_and_normalize(source, target)
    return (1 - target @ source.T).to(device), source_labels.to(device)


def _compute_gradient(solver: Solver, cost: Tensor, iterations: int) -> Tensor:
    """Return the gradient of the transport value with respect to the cost, which is the plan."""
    cost = cost.detach().requires_grad_()
    return torch.autograd.grad(solver(cost, iterations), cost)[0]


def _tune_iterations(
    solvers: dict[str, Solver], cost: Tensor, reference_plan: Tensor
) -> dict[str, Callable[[], Tensor]]:
    """Bind each solver to its iteration count. Drop one that needs over ten times an earlier one's time."""
    tuned_solvers, time_limit = {}, math.inf
    for name, solver in solvers.items():
        _compute_gradient(solver, cost, 1)
        for iterations in ITERATION_COUNTS:
            start_time = time.perf_counter()
            plan = _compute_gradient(solver, cost, iterations)
            error = ((plan - reference_plan).abs().sum() / reference_plan.sum()).item()
            seconds = time.perf_counter() - start_time
            if error <= MAX_RELATIVE_ERROR:
                tuned_solvers[name] = partial(_compute_gradient, solver, cost, iterations)
                time_limit = min(time_limit, 10 * seconds)
            if error <= MAX_RELATIVE_ERROR or seconds > time_limit:
                break
        print(f"{name}: error {error:.1e} after {iterations} iterations")
    return tuned_solvers


def _solve_with_mada(cost: Tensor, iterations: int) -> Tensor:
    return unbalanced_ot(cost, REG, REG_M, max_iter=iterations, tol=None).value_linear


def _solve_with_pot(method: str, cost: Tensor, iterations: int, use_numpy: bool = False) -> Tensor:
    arrays = [cost.new_full(cost.shape[:1], 1 / len(cost))] * 2 + [cost.detach()]
    arrays = [array.numpy() for array in arrays] if use_numpy else arrays
    plan = ot.sinkhorn_unbalanced(*arrays, REG, REG_M, method=method, numItermax=iterations, stopThr=0)
    return torch.as_tensor(plan).flatten() @ cost.flatten()


def _solve_with_geomloss(cost: Tensor, iterations: int) -> Tensor:
    plan = geomloss.ot.solve(cost.detach(), reg=REG, unbalanced=REG_M, max_iter=iterations).plan
    return plan.flatten() @ cost.flatten()


def _compute_reference_plan(cost: Tensor) -> Tensor:
    return unbalanced_ot(cost.double(), REG, REG_M, tol=1e-6).plan


def build_unbalanced_solvers(size: int, device: torch.device) -> dict[str, Callable[[], Tensor]]:
    """Build calls to mada's, GeomLoss's and POT's solvers on one unbalanced problem."""
    cost, _ = _make_problem(size, device)
    solvers: dict[str, Solver] = {"mada": _solve_with_mada, "geomloss": _solve_with_geomloss}
    for name, method in [("pot", "sinkhorn"), ("pot_invariant", "sinkhorn_translation_invariant")]:
        solvers[name] = partial(_solve_with_pot, method)
        if device.type == "cpu":
            solvers[f"{name}_numpy"] = partial(_solve_with_pot, method, use_numpy=True)
    return _tune_iterations(solvers, cost, _compute_reference_plan(cost))


def build_class_constrained_solvers(
    size: int, budget: str, device: torch.device
) -> dict[str, Callable[[], Tensor]]:
    """Build calls to the unbalanced solver, and to one with capacities at β = 0.5 as its source constraint.

    ``budget`` is ``free``, or ``fixed`` to pass the optimal budget to the solver.
    """
    cost, labels = _make_problem(size, device)
    reg, weights = REG / cost.std(correction=0).item(), cost.new_full((size,), 1 / size)
    reference_capacities = Capacities(labels, weights.double(), NUM_CLASSES, beta=0.5)
    reference = solve_entropic_ot(cost.double(), reference_capacities, reg, reg_m=REG_M, tol=1e-6)
    fixed_budget = reference.class_budget.float() if budget == "fixed" else None

    def solve_with_capacities(cost: Tensor, iterations: int) -> Tensor:
        capacities = Capacities(labels, weights, NUM_CLASSES, fixed_budget, beta=0.5)
        solution = solve_entropic_ot(
            cost, capacities, reg, reg_m=REG_M, max_iter=iterations, stop_early=False
        )
        return solution.value_linear

    unconstrained = _tune_iterations({"mada": _solve_with_mada}, cost, _compute_reference_plan(cost))
    return unconstrained | _tune_iterations({"capacities": solve_with_capacities}, cost, reference.plan)


def build_critic_losses(size: int, device: torch.device) -> dict[str, Callable[[], object]]:
    """Return the forward and backward pass of each loss, from features, with its default iterations.

    The two do not solve the same problem: geomloss has no class capacities.
    """
    generator = torch.Generator().manual_seed(size)
    source, target = torch.randn(2, size, 256, generator=generator).to(device).requires_grad_()
    labels, logits = torch.arange(size, device=device) % NUM_CLASSES, source.new_zeros(size, NUM_CLASSES)
    proportions = source.new_full((NUM_CLASSES,), 1 / NUM_CLASSES)
    budget = ClassBudget("per_class", source.new_full((), 0.5), proportions, 0.5 * proportions)
    critic = TransportCritic()
    sinkhorn = geomloss.SamplesLoss(blur=0.2, reach=0.7, diameter=2, backend="tensorized")

    def compute_critic_loss() -> Tensor:
        return critic(Source(source, logits, labels), Target(target, logits), budget).discrepancy

    return {
        "mada": lambda: torch.autograd.grad(compute_critic_loss(), target),
        "geomloss": lambda: torch.autograd.grad(sinkhorn(*center_and_normalize(source, target)), target),
    }
