import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from mada.transport import relaxed_ot

LABELS = np.arange(20) % 3


def solve_masked_lp(cost, is_allowed, beta):
    """Return the optimum of the per-class program, with the forbidden pairs bounded at 0."""
    n_target, n_source = cost.shape
    budget_coefficients = -np.eye(3)[LABELS] / np.bincount(LABELS)
    solution = linprog(
        np.r_[cost.ravel(), 0, 0, 0],
        A_ub=np.block(
            [[np.tile(np.eye(n_source), n_target), budget_coefficients], [np.zeros(cost.size), np.ones(3)]]
        ),
        b_ub=np.r_[np.full(n_source, 1 / n_source), beta],
        A_eq=np.c_[np.repeat(np.eye(n_target), n_source, 1), np.zeros((n_target, 3))],
        b_eq=np.full(n_target, 1 / n_target),
        bounds=[(0, None if is_free else 0) for is_free in [*is_allowed.ravel(), True, True, True]],
    )
    return solution.fun


@given(
    st.integers(0, 1000),
    st.sampled_from([1e6, 1e9, 1e30, np.inf]),
    st.sampled_from([0.1, 0.6]),
    st.sampled_from([0, 0.5]),
)
def test_relaxed_ot_avoids_pairs_of_huge_cost(seed, huge_cost, forbidden_fraction, beta):
    rng = np.random.default_rng(seed)
    cost, is_allowed = rng.random((30, 20)), rng.random((30, 20)) > forbidden_fraction
    expected = solve_masked_lp(cost, is_allowed, beta)
    masked_cost = np.where(is_allowed, cost, huge_cost)
    exact, entropic = (relaxed_ot(masked_cost, LABELS, beta, reg=reg) for reg in (None, 0.02))
    assert exact.converged
    assert exact.value == pytest.approx(expected, abs=1e-7)
    assert entropic.value_linear == pytest.approx(expected, abs=0.005)
    assert entropic.plan[~is_allowed].sum() < 1e-9


def test_relaxed_ot_includes_an_unavoidable_huge_cost():
    assert relaxed_ot([[0.1, 1e9], [0.2, 1e9]], [0, 1], 0).value == pytest.approx(5e8)


def test_relaxed_ot_rejects_an_unavoidable_infinite_cost():
    with pytest.raises(ValueError, match="Raise beta"):
        relaxed_ot([[0.1, np.inf], [0.2, np.inf]], [0, 1], 0)


def test_relaxed_ot_reports_the_index_of_an_infinite_row():
    with pytest.raises(ValueError, match=r"cost\[1\] has no finite entry"):
        relaxed_ot([[0.1, 0.2], [np.inf, np.inf]], [0, 1])
