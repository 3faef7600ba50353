"""The results of the relaxed IMD paper, on random finite samples."""

from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog, minimize
from scipy.spatial.distance import cdist

from mada.evaluation.bound import localised, source_guided_uncertainty
from mada.evaluation.imd import (
    bounded_imd,
    finite_imd,
    hdh_imd,
    hdh_support,
    kernel_imd,
    least_beta,
    lipschitz_imd,
    support_distance,
)

seeds = st.integers(0, 10_000)
betas = st.sampled_from([0.0, 0.2, 1.5])
relaxations = st.sampled_from(["global", "per_class"])
STUMPS = [
    lambda points, axis=axis, threshold=threshold: points[:, axis] > threshold
    for axis in (0, 1)
    for threshold in (-9, -0.5, 0.5, 1.5, 2.5)
]


def compute_stump_imd(*arguments, **options):
    return hdh_imd(*arguments, hypotheses=STUMPS, **options)


IMD_FUNCTIONS = [lipschitz_imd, bounded_imd, compute_stump_imd, kernel_imd]


def make_samples(seed):
    """Return a target, a source and its labels. The points lie on a small grid, so the domains share some."""
    rng = np.random.default_rng(seed)
    target, source = (rng.integers(0, 3, (size, 2)).astype(float) for size in rng.integers(4, 9, 2))
    return target, source, np.append([0, 1, 2], rng.integers(0, 3, len(source) - 3))


def make_class_mean_matrix(labels):
    """Return the (num_classes, n_source) matrix that maps a function's source values to its class means."""
    class_mask = labels == np.unique(labels)[:, None]
    return class_mask / class_mask.sum(1, keepdims=True)


def solve_function_lp(seed, beta, relaxation, imd_function, max_source_mean=None):
    """Return sup of E_T f − E_S f − β·(E_S f, or the largest class mean), as an LP in the values of f."""
    target, source, labels = make_samples(seed)
    points = np.vstack([target, source])
    size, distances = len(points), cdist(points, points)
    distances = distances if imd_function is lipschitz_imd else 1.0 * (distances > 0)
    lipschitz_rows = [np.eye(size + 1)[i] - np.eye(size + 1)[j] for i, j in product(range(size), repeat=2)]
    means = make_class_mean_matrix(labels if relaxation == "per_class" else 0 * labels)
    mean_rows = np.c_[np.zeros((len(means), len(target))), means, -np.ones(len(means))]
    cost = np.r_[-np.ones(len(target)) / len(target), np.ones(len(source)) / len(source), beta]
    bounds = [(0, None if imd_function is lipschitz_imd else 1)] * size + [(0, max_source_mean)]
    limits = np.r_[distances.ravel(), np.zeros(len(mean_rows))]
    return -linprog(cost, np.vstack([lipschitz_rows, mean_rows]), limits, bounds=bounds).fun


@given(seeds, betas, relaxations, st.sampled_from([lipschitz_imd, bounded_imd]))
def test_imd_equals_its_dual_proposition_22(seed, beta, relaxation, imd_function):
    value = imd_function(*make_samples(seed), beta, relaxation).value
    assert value == pytest.approx(solve_function_lp(seed, beta, relaxation, imd_function), abs=1e-7)


@given(seeds, st.floats(0.01, 1), relaxations, st.sampled_from([lipschitz_imd, bounded_imd]))
def test_price_localizes_a_convex_family_proposition_11(seed, epsilon, relaxation, imd_function):
    value = imd_function(*make_samples(seed), np.inf, relaxation, price=epsilon).value
    assert value == pytest.approx(solve_function_lp(seed, 0, relaxation, imd_function, epsilon), abs=1e-7)


@given(seeds, st.floats(0.01, 1), relaxations)
def test_price_bounds_any_localized_family_proposition_11(seed, epsilon, relaxation):
    rng, labels = np.random.default_rng(seed), make_samples(seed)[2]
    on_target, on_source = rng.random((5, 12)), rng.random((len(labels), 12)) ** 3
    is_localized = localised(on_source, labels, epsilon if relaxation == "global" else [epsilon] * 3)
    localized_imd = finite_imd(on_target * is_localized, on_source * is_localized, labels, 0).value
    priced_imd = finite_imd(on_target, on_source, labels, np.inf, relaxation, price=epsilon).value
    assert localized_imd <= priced_imd + 1e-9


@given(seeds, st.sampled_from(IMD_FUNCTIONS[:3]))
def test_imd_satisfies_the_triangle_inequality_and_dominance_proposition_9(seed, imd_function):
    first, second, third = (make_samples(seed + offset)[0] for offset in range(3))

    def compute_imd(target, source, beta=0.0):
        return imd_function(target, source, np.zeros(len(source)), beta, "global").value

    assert (
        -1e-9 <= compute_imd(first, third) <= compute_imd(first, second) + compute_imd(second, third) + 1e-9
    )
    assert compute_imd(first, np.vstack([first, second]), len(second) / len(first)) == pytest.approx(
        0, abs=1e-9
    )
    if imd_function is not compute_stump_imd:  # The other families can separate a new point from the source.
        assert compute_imd(np.vstack([first, [[7, 7]]]), first, 100) > 0


@given(seeds)
def test_localized_families_are_nested_proposition_15(seed):
    rng, labels = np.random.default_rng(seed), make_samples(seed)[2]
    values, limits = rng.random((len(labels), 200)) ** 2, rng.uniform(0.2, 0.7, 3)
    shares = np.bincount(labels) / len(labels)
    per_class_mask, global_mask = (
        localised(values, labels, limits),
        localised(values, labels, shares @ limits),
    )
    assert per_class_mask.any()
    assert not global_mask.all()
    assert np.array_equal(per_class_mask, (make_class_mean_matrix(labels) @ values <= limits[:, None]).all(0))
    assert (per_class_mask <= global_mask).all()
    assert (global_mask <= localised(values, labels, shares @ limits / shares)).all()


@given(st.lists(st.integers(1, 6), min_size=6, max_size=6), relaxations, st.sampled_from(IMD_FUNCTIONS))
def test_least_beta_cancels_a_label_shift_proposition_18(counts, relaxation, imd_function):
    centers = np.array([[0.0, 0], [1, 1], [2, 2]])
    source_labels, target_labels = np.repeat(range(3), counts[:3]), np.repeat(range(3), counts[3:])
    samples = centers[target_labels], centers[source_labels], source_labels
    beta = least_beta(counts[:3], counts[3:], relaxation)
    assert imd_function(*samples, beta, relaxation).value < 1e-4
    assert least_beta(counts[:3], counts[3:]) <= min(1, beta + 1e-12)
    if beta > 1e-9:
        assert imd_function(*samples, 0.8 * beta, relaxation).value > 1e-4


def test_least_beta_is_infinite_for_a_class_missing_from_the_source():
    assert least_beta([1, 0], [1, 1]) == np.inf


def test_least_beta_ignores_a_class_missing_from_both_domains():
    assert least_beta([1, 1, 0], [1, 0, 0], "global") == 1


@given(seeds)
def test_hdh_support_bounds_the_limit_of_hdh_imd_proposition_21(seed):
    target, source, labels = make_samples(seed)
    source = source.clip(max=1)
    equivalent_pairs = [(g, h) for g, h in combinations(STUMPS, 2) if (g(source) == h(source)).all()]
    support = hdh_support(target, source, STUMPS)
    assert np.array_equal(support, np.all([g(target) == h(target) for g, h in equivalent_pairs], axis=0))
    max_disagreement = max((g(target) != h(target)).mean() for g, h in equivalent_pairs)
    assert compute_stump_imd(target, source, labels, np.inf).value == pytest.approx(max_disagreement)
    assert max_disagreement <= 1 - support.mean() + 1e-12


@given(seeds, betas)
def test_hdh_imd_complements_the_domain_classification_error_corollary_20(seed, beta):
    target, source, labels = make_samples(seed)
    errors = [
        (g(target) == h(target)).mean() + (1 + beta) * (g(source) != h(source)).mean()
        for g, h in product(STUMPS, repeat=2)
    ]
    assert 1 - compute_stump_imd(target, source, labels, beta, "global").value == pytest.approx(min(errors))


@given(seeds, st.sampled_from(IMD_FUNCTIONS))
def test_optimal_budget_is_the_optimal_reweighting_equation_12(seed, imd_function):
    target, source, labels = make_samples(seed)
    shares, optimum = np.bincount(labels) / len(labels), imd_function(target, source, labels, 0.6)
    budget = optimum.class_budget.clip(0)
    assert budget.sum() <= 0.6 + 1e-6
    full_budget = budget + (0.6 - budget.sum()).clip(0) / 3
    assert imd_function(target, source, labels, full_budget).value == pytest.approx(optimum.value, abs=1e-4)
    for allocation in np.random.default_rng(seed).dirichlet(np.ones(3), 3):
        reweighted = (shares + 0.6 * allocation) / 1.6  # Any p̃ in the simplex with (1 + β)·p̃ ≥ p.
        assert imd_function(target, source, labels, 1.6 * reweighted - shares).value >= optimum.value - 1e-4


@given(seeds)
def test_support_distance_is_the_limit_of_lipschitz_imd(seed):
    target, source, labels = make_samples(seed)
    expected = cdist(target, source).min(1).mean()
    assert support_distance(target, source) == pytest.approx(expected)
    assert lipschitz_imd(target, source, labels, np.inf).value == pytest.approx(expected)


@given(seeds, betas)
def test_kernel_imd_matches_a_general_optimizer(seed, beta):
    target, source, labels = make_samples(seed)
    points, count = np.vstack([source, target]), len(source)
    kernel = np.exp(-0.3 * cdist(points, points, "sqeuclidean"))

    def compute_squared_mmd(x):  # x holds the source weights and then the budget.
        signed_weights = np.append(x[:count], np.full(len(target), -1 / len(target)))
        return signed_weights @ kernel @ signed_weights

    constraints = [
        {"type": "eq", "fun": lambda x: x[:count].sum() - 1},
        {"type": "ineq", "fun": lambda x: 1 / count + x[count:] @ make_class_mean_matrix(labels) - x[:count]},
        {"type": "ineq", "fun": lambda x: beta + 1e-9 - x[count:].sum()},
    ]
    initial, bounds = np.append(np.full(count, 1 / count), np.zeros(3)), [(0, 2)] * (count + 3)
    expected = minimize(compute_squared_mmd, initial, bounds=bounds, constraints=constraints, tol=1e-12).fun
    assert kernel_imd(target, source, labels, beta, gamma=0.3).value ** 2 == pytest.approx(expected, abs=1e-6)


def test_bounded_imd_with_cells_measures_the_overlap_of_continuous_samples():
    rng = np.random.default_rng(0)
    source_labels, target_labels = np.repeat([0, 1], [50, 50]), np.repeat([0, 1], [90, 10])
    source, target = (rng.normal(10 * labels[:, None], 1) for labels in (source_labels, target_labels))
    assert bounded_imd(target, source, source_labels, 0).value == pytest.approx(1)
    assert bounded_imd(target, source, source_labels, 0.1, cells=2).value == pytest.approx(0.3)


def make_hypothesis_class(seed):
    """Return 8 hypotheses' predictions on 4 target and 9 source points, and those points' true labels."""
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 3, shape) for shape in ((8, 4), (8, 9), 4, 9)]


@given(seeds)
def test_source_guided_uncertainty_is_bounded_by_the_source_risk_proposition_5(seed):
    on_target, on_source, target_labels, source_labels = make_hypothesis_class(seed)

    def compute_uncertainty(predictions):
        return source_guided_uncertainty(predictions, on_target, on_source, source_labels)

    risks = (on_source != source_labels).mean(1)
    uncertainties = np.array([compute_uncertainty(predictions) for predictions in on_target])
    assert (uncertainties <= risks + 1e-12).all()
    assert min(map(compute_uncertainty, product(range(3), repeat=4))) == pytest.approx(risks.min())
    for index in (risks.argmin(), (risks + (on_target != target_labels).mean(1)).argmin()):
        assert uncertainties[index] == pytest.approx(risks[index])


@given(seeds)
def test_source_guided_uncertainty_bounds_the_target_risk_proposition_6(seed):
    on_target, on_source, target_labels, source_labels = make_hypothesis_class(seed)
    relatedness = ((on_target != target_labels).mean(1) - (on_source != source_labels).mean(1)).max()

    def compute_half_l1_loss(scores, labels):
        return 1 - scores[np.arange(len(scores)), labels]

    for scores in np.random.default_rng(seed).dirichlet(np.full(3, 0.3), (10, 4)):
        uncertainty = source_guided_uncertainty(
            scores, on_target, on_source, source_labels, compute_half_l1_loss
        )
        assert compute_half_l1_loss(scores, target_labels).mean() <= uncertainty + relatedness + 1e-12
