import numpy as np
import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import solve_dense_lp

from mada.transport import Capacities, SolverError, relaxed_ot, solve_entropic_ot, unbalanced_ot

seeds = st.integers(0, 10_000)
betas = st.sampled_from([0.0, 0.05, 0.3, 1.0, 4.0])
relaxations = st.sampled_from(["per_class", "global"])


def make_problem(seed, has_ties=False, max_size=14):
    """Return a random cost matrix and source labels."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, max_size, 2) + 1
    cost = rng.integers(-1, 3, shape).astype(float) if has_ties else rng.normal(size=shape)
    return cost, rng.choice([0, 3, 4, 9], shape[1])


@given(seeds, betas, relaxations, st.booleans(), st.sampled_from([0.0, 0.4]), st.booleans())
def test_exact_solver_matches_the_dense_lp(seed, beta, relaxation, has_ties, price, is_weighted):
    cost, labels = make_problem(seed, has_ties, max_size=40)
    rng = np.random.default_rng(seed)
    target_weights, source_weights = (
        np.r_[1, rng.integers(0, 4, size - 1)] if is_weighted else None for size in cost.shape
    )
    solution = relaxed_ot(
        cost,
        labels,
        beta,
        relaxation,
        price=price,
        target_weights=target_weights,
        source_weights=source_weights,
    )
    expected = solve_dense_lp(cost, labels, beta, relaxation, target_weights, source_weights, price)
    assert solution.value == pytest.approx(expected, abs=1e-7)
    assert solution.converged
    assert solution.plan.min() >= 0
    assert solution.plan.sum() == pytest.approx(1)
    assert solution.class_budget.sum() <= beta + 1e-9


@given(seeds, st.sampled_from([0.02, 0.3]), st.sampled_from([0.1, 2.0]))
def test_unbalanced_ot_matches_pot(seed, reg, reg_m):
    cost = abs(make_problem(seed)[0])
    marginals = (np.full(size, 1 / size) for size in cost.shape)
    expected = ot.sinkhorn_unbalanced(*marginals, cost, reg, reg_m, numItermax=20_000, stopThr=1e-10)
    cost = torch.tensor(cost, requires_grad=True)
    solution = unbalanced_ot(cost, reg, reg_m, tol=1e-9)
    assert np.allclose(solution.plan, expected, atol=1e-6)
    assert torch.equal(torch.autograd.grad(solution.value_linear, cost)[0], solution.plan)


@given(seeds, st.sampled_from([None, 0.003]))
def test_per_class_budget_matches_the_dense_lp(seed, reg):
    cost, labels = make_problem(seed)
    budget = np.random.default_rng(seed).random(len(set(labels)))
    expected = solve_dense_lp(cost, labels, budget)
    assert relaxed_ot(cost, labels, budget, reg=reg).value == pytest.approx(
        expected, abs=0.02 if reg else 1e-7
    )


@given(seeds, st.sampled_from([None, 0.003]))
def test_per_class_price_matches_the_dense_lp(seed, reg):
    cost, labels = make_problem(seed)
    prices = np.random.default_rng(seed).random(len(set(labels)))
    expected = solve_dense_lp(cost, labels, 1e3, price=prices)
    solution = relaxed_ot(cost, labels, np.inf, reg=reg, price=prices)
    assert solution.value == pytest.approx(expected, abs=0.02 if reg else 1e-7)


@given(seeds, betas, relaxations)
def test_entropic_solver_approximates_the_dense_lp_in_float32(seed, beta, relaxation):
    cost, labels = make_problem(seed)
    solution = relaxed_ot(torch.tensor(cost).float(), labels, beta, relaxation, reg=0.003, tol=1e-3)
    expected = solve_dense_lp(cost, labels, beta, relaxation)
    assert solution.converged
    assert solution.plan.dtype == torch.float32
    assert solution.value_linear.item() == pytest.approx(expected, abs=0.01)
    assert solution.plan.sum(1) == pytest.approx(1 / len(cost), abs=1e-5)


@given(seeds)
def test_entropic_solver_without_budget_matches_pot_sinkhorn(seed):
    cost, labels = make_problem(seed)
    solution = relaxed_ot(cost, labels, 0.0, reg=0.3, tol=1e-10)
    marginals = ot.unif(len(cost)), ot.unif(len(labels))
    expected = ot.sinkhorn(*marginals, cost, 0.3 * cost.std(), numItermax=100_000)
    assert solution.plan == pytest.approx(expected, abs=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(seeds)
def test_entropic_solver_with_reg_m_matches_pot_unbalanced_sinkhorn(seed):
    cost, labels = make_problem(seed)
    solution = relaxed_ot(cost, labels, 0.0, reg=0.3, reg_m=0.7, tol=1e-10)
    marginals = ot.unif(len(cost)), ot.unif(len(labels))
    expected = ot.sinkhorn_unbalanced(*marginals, cost, 0.3 * cost.std(), (0.7, np.inf), stopThr=1e-12)
    assert solution.plan == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("relaxation", ["none", "global", "per_class"])
@pytest.mark.parametrize(
    "options", [{}, {"reg": 0.3}, {"reg": 0.3, "reg_m": 0.5}, {"reg": 0.3, "price": 0.1}]
)
def test_envelope_gradient_matches_finite_differences(relaxation, options):
    cost = torch.rand(4, 5, dtype=torch.float64, requires_grad=True)

    def compute_value(matrix):
        return relaxed_ot(matrix, [0, 0, 1, 1, 2], 0.2, relaxation, tol=1e-12, **options).value

    assert torch.autograd.gradcheck(compute_value, cost, atol=1e-5)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_entropic_plan_is_invariant_to_affine_changes_of_cost(scale):
    cost, labels = torch.rand(30, 20), torch.arange(20) % 3
    plans = [relaxed_ot(matrix, labels, reg=0.05).plan for matrix in (cost, (cost + 3) * scale)]
    assert torch.allclose(*plans, atol=1e-4)


@pytest.mark.parametrize(
    "cost", [torch.rand(30, 20) ** 8 * 1e4, torch.ones(30, 20), torch.rand(30, 20).half()]
)
def test_entropic_solver_is_stable_in_float32_at_tiny_reg(cost):
    solution = relaxed_ot(cost, torch.arange(20) % 3, reg=1e-5, max_iter=500)
    assert solution.value.isfinite()
    assert solution.plan.sum().item() == pytest.approx(1, abs=1e-4)


def test_entropic_solver_reports_non_convergence():
    cost, labels = torch.rand(40, 1) * torch.rand(40) * 5, torch.arange(40) % 2
    solution = relaxed_ot(cost, labels, 0.1, "global", reg=1e-3, max_iter=10)
    expected_violation = (solution.plan.sum(0) - 1.1 / 40).clamp_min(0).sum().item()
    assert not solution.converged
    assert solution.violation == pytest.approx(expected_violation, abs=1e-5)


@pytest.mark.parametrize("relaxation", ["global", "per_class"])
def test_entropic_solver_without_early_stopping_never_synchronizes(relaxation):
    with torch.device("meta"):  # Meta tensors have no values, so reading one raises.
        labels, weights = torch.arange(6) % 2, torch.ones(6) / 6
        capacities = Capacities.from_relaxation(labels, weights, 2, relaxation, torch.tensor(0.5))
        cost = torch.rand(5, 6)
    assert solve_entropic_ot(cost, capacities, 0.05, reg_m=1.0, max_iter=20, stop_early=False).plan.is_meta


def test_relaxed_ot_accepts_any_hashable_labels():
    cost = [[0.0, 1.0, 1.0], [0.0, 1.0, 1.0], [1.0, 0.0, 1.0]]
    solution = relaxed_ot(cost, [("a", 1), None, "z"], {("a", 1): 1 / 3})
    assert solution.classes == (("a", 1), None, "z")
    assert solution.value == pytest.approx(0)


def test_relaxed_ot_returns_arrays_for_array_input():
    assert isinstance(relaxed_ot([[0.0, 1.0]], [0, 1]).plan, np.ndarray)


def test_relaxed_ot_compares_tensor_labels_by_value():
    assert relaxed_ot(torch.rand(30, 20), list(torch.arange(20) % 3)).classes == (0, 1, 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"cost": [[np.nan, 1.0]]}, "NaN"),
        ({"cost": [[1.0], [2.0]]}, "n_target, n_source"),
        ({"cost": np.empty((0, 2))}, "non-empty"),
        ({"beta": -1}, "non-negative"),
        ({"beta": [1, 2, 3]}, "2 classes"),
        ({"beta": {7: 1.0}}, "no source point"),
        ({"beta": [1, np.inf]}, "beta .* must be finite"),
        ({"beta": [1, 2], "relaxation": "global"}, "needs relaxation='per_class'"),
        ({"price": np.inf}, "price must be finite"),
        ({"relaxation": "local"}, "per_class"),
        ({"reg": 0}, "positive"),
        ({"reg_m": 1}, "entropic"),
        ({"source_weights": [0, 0]}, "not all 0"),
    ],
)
def test_relaxed_ot_rejects_invalid_arguments(overrides, message):
    with pytest.raises(ValueError, match=message):
        relaxed_ot(**{"cost": [[0.0, 1.0]], "source_labels": [0, 1]} | overrides)


def test_exact_solver_raises_when_pot_only_warns(monkeypatch):
    emd = ot.emd
    monkeypatch.setattr(ot, "emd", lambda *args, **options: emd(*args, **options | {"numItermax": 1}))
    with pytest.raises(SolverError, match="network simplex"):
        relaxed_ot(torch.rand(9, 9), range(9), 0.1, "global")


def simulate_stalled_highs(monkeypatch, recovers):
    """Make HiGHS report the status Unknown: until ``clearSolver`` if it ``recovers``, otherwise always."""
    import highspy

    class StalledHighs(highspy.Highs):
        is_stalled = True

        def getModelStatus(self):
            return highspy.HighsModelStatus.kUnknown if self.is_stalled else super().getModelStatus()

        def clearSolver(self):
            self.is_stalled = not recovers
            return super().clearSolver()

    monkeypatch.setattr(highspy, "Highs", StalledHighs)


def test_exact_solver_restarts_after_a_stalled_warm_start(monkeypatch):
    simulate_stalled_highs(monkeypatch, recovers=True)
    cost, labels = np.random.default_rng(0).random((9, 8)), np.arange(8) % 3
    assert relaxed_ot(cost, labels, 0.3).value == pytest.approx(solve_dense_lp(cost, labels, 0.3))


def test_exact_solver_raises_when_the_restart_stalls(monkeypatch):
    simulate_stalled_highs(monkeypatch, recovers=False)
    with pytest.raises(SolverError, match="Unknown"):
        relaxed_ot(np.random.default_rng(0).random((9, 8)), np.arange(8) % 3, 0.3)
