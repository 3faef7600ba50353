"""``relaxed_ot``: validates and converts a user's problem, and dispatches it to a solver."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, fields

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mada.transport.arguments import PerClass, as_tensor, parse_relaxation, parse_weights
from mada.transport.entropic import solve_entropic_ot
from mada.transport.exact import solve_exact_ot
from mada.transport.forbidden import solve_with_capped_cost
from mada.transport.problem import Relaxation, TransportSolution


@dataclass(frozen=True)
class RelaxedTransport(TransportSolution):
    """The result of ``relaxed_ot``. Its fields are NumPy values unless the cost was a tensor.

    Attributes
    ----------
    classes : tuple
        The label of each entry of ``class_budget``. ``TransportSolution`` describes the other fields.
    """

    classes: tuple[Hashable, ...]


def relaxed_ot(
    cost: ArrayLike | Tensor,
    source_labels: Iterable[Hashable],
    beta: float | PerClass = 0.5,
    relaxation: Relaxation = "per_class",
    reg: float | None = None,
    *,
    price: float | PerClass = 0.0,
    source_weights: ArrayLike | Tensor | None = None,
    target_weights: ArrayLike | Tensor | None = None,
    reg_m: float | None = None,
    max_iter: int = 10_000,
    tol: float = 1e-4,
) -> RelaxedTransport:
    """Transport the target to a source whose classes may receive more mass than their proportion.

    This is Proposition 22 of Dhouib and Maghsudi (2022)::

        min ⟨P, C⟩ + price·b   subject to   P1 = a,   Σ_i P_ij ≤ w_j·(1 + b_k / p_k) for j in class k

    Parameters
    ----------
    cost : Tensor or array-like of shape (n_target, n_source)
        C. An entry of ``inf`` forbids a pair.
    source_labels : iterable of length n_source
        Any hashable labels. Classes are in sorted order if they are comparable, and otherwise in order of
        appearance.
    beta : float, sequence or mapping
        A number is the total budget β. A sequence in class order, or a mapping from labels, is b.
    relaxation : {"per_class", "global", "none"}
        ``per_class`` optimizes b subject to Σ b ≤ β; ``global`` fixes b = β·p; ``none`` fixes b = 0.
    reg : float, optional
        The entropy weight, as a fraction of the standard deviation of C without its forbidden pairs.
        ``None`` selects the exact solver.
    price : float, sequence or mapping
        The cost of a unit of budget, for all classes or for each (the localized form). With a price,
        ``global`` also optimizes the total budget up to β, and β may be infinite.
    source_weights : array-like of shape (n_source,), optional
        w, normalized to sum to 1. Uniform by default.
    target_weights : array-like of shape (n_target,), optional
        a, normalized to sum to 1. Uniform by default.
    reg_m, max_iter, tol
        Options of the entropic solver; see ``solve_entropic_ot``.

    Returns
    -------
    RelaxedTransport
        If ``cost`` is a tensor, ``value`` is differentiable with respect to it.

    Raises
    ------
    ValueError
        If an argument is invalid, or the forbidden pairs make the problem infeasible.
    SolverError
        If the exact solver fails.

    Examples
    --------
    >>> result = relaxed_ot([[0.0, 1.0], [0.0, 1.0]], ["cat", "dog"], beta=0.5)
    >>> result.plan.sum(0).tolist()
    [1.0, 0.0]
    """
    matrix = _parse_cost(cost)
    for name, value in [("reg", reg), ("reg_m", reg_m)]:
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, or None; got {value}.")
    if reg is None and reg_m is not None:
        raise ValueError(f"reg_m={reg_m} needs the entropic solver. Set reg as well.")
    row_marginals = parse_weights("target_weights", target_weights, matrix[:, 0])
    weights = parse_weights("source_weights", source_weights, matrix[0])
    capacities, classes, budget_scale = parse_relaxation(source_labels, weights, beta, relaxation, price)

    def solve_problem(capped_cost: Tensor, reg_scale: float) -> TransportSolution:
        if reg is None:
            return solve_exact_ot(capped_cost, capacities, target_weights=row_marginals)
        return solve_entropic_ot(
            capped_cost,
            capacities,
            reg_scale * reg,
            target_weights=row_marginals,
            reg_m=reg_m,
            max_iter=max_iter,
            tol=tol,
        )

    max_price = torch.as_tensor(capacities.price).max().item()
    solution = solve_with_capped_cost(matrix, solve_problem, is_exact=reg is None, max_price=max_price)
    outputs = {field.name: getattr(solution, field.name) for field in fields(solution)}
    outputs["class_budget"] = solution.class_budget * budget_scale
    if not isinstance(cost, Tensor):
        outputs = {
            name: output.numpy()[()] if isinstance(output, Tensor) else output
            for name, output in outputs.items()
        }
    return RelaxedTransport(**outputs, classes=classes)


def _parse_cost(cost: ArrayLike | Tensor) -> Tensor:
    matrix = as_tensor(cost)
    matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    if matrix.dim() != 2 or not matrix.numel():
        raise ValueError(
            f"cost must be a non-empty (n_target, n_source) matrix, not of shape {tuple(matrix.shape)}."
        )
    if not matrix.detach().min() > -math.inf:
        raise ValueError("cost has entries that are NaN or −inf. Use inf to forbid a pair.")
    return matrix
