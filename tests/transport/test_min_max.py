import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import solve_min_max_lp

from mada.transport import min_max_ot


@given(st.integers(0, 10_000), st.booleans(), st.sampled_from([1, 100]))
def test_min_max_ot_gap_brackets_the_lp_optimum(seed, has_ties, max_iter):
    rng = np.random.default_rng(seed)
    n_left, n_right, n_features = rng.integers(1, 10, 3)
    decimals = 0 if has_ties else 9
    left, right = (rng.normal(size=(size, n_features)).round(decimals) for size in (n_left, n_right))
    left_weights = rng.dirichlet(np.ones(n_left))
    solution = min_max_ot(left, right, left_weights, tol=1e-8, max_iter=max_iter)
    plan = solution.plan.toarray()
    assert plan.sum(1) == pytest.approx(left_weights)
    assert plan.sum(0) == pytest.approx(1 / n_right)
    assert plan.min() >= 0
    assert solution.value == pytest.approx(np.einsum("ij,ijk->k", plan, np.abs(left[:, None] - right)).max())
    optimum = solve_min_max_lp(left, right, left_weights)
    assert solution.value - solution.gap - 1e-7 <= optimum <= solution.value + 1e-7
    assert solution.converged or max_iter == 1
