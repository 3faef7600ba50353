"""Infinite or huge costs that forbid a pair. Unclamped, their rounding error exceeds the other costs."""

from collections.abc import Callable

import torch
from torch import Tensor

from mada.transport.problem import TransportSolution

_MAX_DYNAMIC_RANGE = 1e4  # The solvers resolve costs up to this multiple of those that a plan uses.
_OUTLIER_RATIO = 1e3  # A cost above this multiple of the regular costs' range counts as forbidding.
_CAP_GROWTH = 30
_CAP_COUNT = 4


def solve_with_capped_cost(
    cost: Tensor, solve: Callable[[Tensor, float], TransportSolution], is_exact: bool, max_price: float
) -> TransportSolution:
    """Clamp the largest costs to a cap, and raise the cap until the plan uses no clamped entry.

    That plan is also optimal for the unclamped ``cost``.

    Parameters
    ----------
    cost : Tensor of shape (n_target, n_source)
    solve : callable
        Takes a cost matrix, and the standard deviation of the regular costs divided by that of the matrix.
    is_exact : bool
        Whether ``solve`` is the exact solver. For the entropic one, finite costs are clamped only if a gap
        separates them from the regular costs.
    max_price : float
        The highest price of a unit of budget.

    Returns
    -------
    TransportSolution
    """
    values = cost.detach()
    min_cost, max_cost = (extreme.item() for extreme in values.aminmax())
    row_minima = values.amin(1)
    required_range = row_minima.max().item() - min_cost
    if required_range == torch.inf or min_cost == torch.inf:
        raise ValueError(
            f"cost[{row_minima.argmax().item()}] has no finite entry, so the problem is infeasible. "
            "Each row of cost needs at least one finite value."
        )
    if max_cost - min_cost <= _MAX_DYNAMIC_RANGE * required_range or max_cost == min_cost:
        return solve(cost, 1.0)

    excess = values[(values > min_cost) & values.isfinite()] - min_cost
    # Estimate the scale from the smallest costs only, because most pairs may be forbidden.
    rank = min(len(values), (len(excess) + 1) // 2)
    scale = max(required_range, excess.kthvalue(rank).values.item() if len(excess) else 1)
    is_regular = values <= min_cost + _MAX_DYNAMIC_RANGE * scale
    regular_range = max(values[is_regular].max().item() - min_cost, scale)
    if is_regular.all() or not (
        is_exact
        or max_cost == torch.inf
        or values[~is_regular].min() > min_cost + _OUTLIER_RATIO * regular_range
    ):
        return solve(cost, 1.0)

    cap_offsets = [_CAP_GROWTH**power * (regular_range + max_price) for power in range(1, 1 + _CAP_COUNT)]
    cap_offsets.append(_OUTLIER_RATIO * max(excess.max().item() if len(excess) else 0, cap_offsets[-1]))
    for cap_offset in cap_offsets:
        cap = min_cost + cap_offset
        capped_cost = cost.clamp_max(cap)
        std_ratio = (values[is_regular].std(correction=0) / capped_cost.detach().std(correction=0)).item()
        solution = solve(capped_cost, std_ratio or 1e-3)
        if solution.plan[values > cap].sum() < 1e-9:
            return solution
    raise ValueError(
        "The finite entries of cost cannot carry all of the target mass, so the problem is infeasible. "
        "Raise beta, or forbid fewer pairs."
    )
