import pickle

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import approx_fprime
from scipy.spatial.distance import pdist
from scipy.special import logsumexp
from sklearn.base import clone
from sklearn.datasets import make_blobs, make_moons
from sklearn.exceptions import NotFittedError
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import StandardScaler

from mada.estimators import MADAOT, RelaxedOTClassifier
from mada.estimators.margin_program import MarginProgram

parametrize_estimators = pytest.mark.parametrize(
    "estimator", [MADAOT(), RelaxedOTClassifier()], ids=lambda estimator: type(estimator).__name__
)


def make_shifted_blobs(class_names=("cat", "dog", "eel"), target_counts=(12, 12, 12)):
    """Return X, y and sample_domain, with 12 source rows per class."""
    rng, classes = np.random.default_rng(0), range(len(class_names))
    labels = np.r_[np.repeat(classes, 12), np.repeat(classes, target_counts[: len(class_names)])]
    domains = np.where(np.arange(len(labels)) < 12 * len(class_names), 1, -2)
    X = 3 * np.eye(3)[labels] + rng.normal(0, 0.3, (len(labels), 3)) + 0.4 * (domains < 0)[:, None]
    return X, np.array(class_names)[labels], domains


def make_rotated_moons(degrees, size=120):
    """Return X, y and sample_domain, with ``size`` rows per domain."""
    source, source_labels = make_moons(size, noise=0.1, random_state=0)
    target, target_labels = make_moons(size, noise=0.1, random_state=1)
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    X = np.r_[source - source.mean(0), (target - target.mean(0)) @ [[cos, sin], [-sin, cos]]]
    return X, np.r_[source_labels, target_labels], np.repeat([0, -1], size)


@parametrize_estimators
@pytest.mark.parametrize("class_names", [("cat", "dog", "eel"), (-1, 1), (7.0, 3.0), (True, False)])
def test_estimator_supports_any_labels_sparse_input_clone_and_pickle(estimator, class_names):
    X, y, domains = make_shifted_blobs(class_names)
    X_test, y_test = X[domains < 0] + 0.05, y[domains < 0]
    fitted = clone(estimator).fit(X, y, sample_domain=domains)
    assert pickle.loads(pickle.dumps(fitted)).predict(X_test).tolist() == y_test.tolist()
    assert clone(fitted).fit(sparse.csr_matrix(X), y, domains).score(sparse.csr_array(X_test), y_test) == 1
    with pytest.raises(NotFittedError):
        clone(fitted).predict(X_test)


@parametrize_estimators
def test_estimator_ignores_target_labels(estimator):
    X, y, domains = make_shifted_blobs()
    labeled, masked = (
        clone(estimator).fit(X, labels, domains) for labels in (y, np.where(domains < 0, None, y))
    )
    method_name = "decision_function" if isinstance(estimator, MADAOT) else "predict_proba"
    assert np.array_equal(getattr(labeled, method_name)(X), getattr(masked, method_name)(X))


@parametrize_estimators
def test_estimator_works_in_a_skada_pipeline(estimator):
    from skada import make_da_pipeline

    X, y, domains = make_shifted_blobs((0, 1, 2))
    is_target = domains < 0
    pipeline = make_da_pipeline(StandardScaler(), clone(estimator))
    pipeline.fit(X, np.where(is_target, -1, y), sample_domain=domains)
    assert np.array_equal(pipeline.predict(X[is_target], sample_domain=domains[is_target]), y[is_target])
    assert pipeline.score(X[is_target], y[is_target], sample_domain=domains[is_target]) == 1


@parametrize_estimators
@pytest.mark.parametrize(
    ("corrupt_inputs", "message"),
    [
        (lambda X, y, domains: (X * np.nan, y, domains), "NaN"),
        (lambda X, y, domains: (X, y * np.nan, domains), "NaN"),
        (lambda X, y, domains: (X, X[:, 0], domains), "continuous"),
        (lambda X, y, domains: (X, 0 * y, domains), "At least two"),
        (lambda X, y, domains: (X, y, abs(domains)), "no target rows"),
        (lambda X, y, domains: (X, y, None), "needs sample_domain"),
        (lambda X, y, domains: (X, y[domains > 0], domains), "Stack source and target"),
        (lambda X, y, domains: (X.repeat(300, 0), y.repeat(300), domains.repeat(300)), "at most"),
    ],
)
def test_estimator_rejects_invalid_input(estimator, corrupt_inputs, message):
    with pytest.raises(ValueError, match=message):
        clone(estimator).fit(*corrupt_inputs(*make_shifted_blobs((0, 1, 2))))


@pytest.mark.parametrize("options", [{"kernel": "poly"}, {"zeta": 0}, {"delta": [1, -1]}, {"max_iter": 0}])
def test_madaot_names_an_invalid_parameter(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        MADAOT(**options).fit(*make_shifted_blobs())


@pytest.mark.parametrize("reg", [None, 0.05])
def test_relaxed_ot_classifier_recovers_a_label_shift_only_per_class(reg):
    X, y, domains = make_shifted_blobs(target_counts=(28, 4, 4))
    target = X[domains < 0]
    per_class_model, global_model = (
        RelaxedOTClassifier(0.5, relaxation, reg).fit(X, y, domains) for relaxation in ("per_class", "global")
    )
    assert per_class_model.class_shares_ == pytest.approx(np.array([28, 4, 4]) / 36, abs=1e-3)
    assert np.array_equal(per_class_model.transduction_, y[domains < 0])
    assert global_model.class_shares_[0] == pytest.approx(0.5, abs=1e-3)
    assert np.array_equal(per_class_model.predict(target), per_class_model.transduction_)
    if reg:
        assert global_model.predict_proba(target) == pytest.approx(global_model.label_distributions_)


def test_madaot_alignment_improves_accuracy_on_rotated_moons():
    X, y, domains = make_rotated_moons(45)
    aligned, unaligned = (MADAOT(delta=delta).fit(X, y, domains) for delta in (1, 0))
    assert aligned.score(X[120:], y[120:]) > 0.95
    assert unaligned.score(X[120:], y[120:]) < 0.85


@pytest.fixture(scope="module")
def converged_madaot():
    """An RBF model with a tight min-max tolerance, its training data, and the kernel matrix of that data."""
    X, y, domains = make_rotated_moons(30, 30)
    similarities = rbf_kernel(X, gamma=0.5 / pdist(X[:30], "sqeuclidean").mean())
    return MADAOT(transport_iter=100, transport_tol=1e-4).fit(X, y, domains), (X, y, domains), similarities


def test_madaot_precomputed_kernel_matches_rbf(converged_madaot):
    model, (X, y, domains), similarities = converged_madaot
    precomputed = clone(model).set_params(kernel="precomputed").fit(similarities, y, domains)
    assert precomputed.decision_function(similarities) == pytest.approx(model.decision_function(X), abs=0.02)


def test_madaot_objective_matches_equation_35(converged_madaot):
    model, (_, y, _), similarities = converged_madaot
    coef, plan = model.coef_[0], model.plans_[0].toarray()
    products = similarities * (similarities @ coef)[:, None]
    alignment = np.einsum("ij,ijk->k", plan, np.abs(products[:30, None] - products[30:])).max()
    hinge_loss = (1 - (2 * y[:30] - 1) * (similarities[:30] @ coef)).clip(0).mean()
    assert model.objective_[0] == pytest.approx(hinge_loss + alignment + 1e-5 * coef @ coef, rel=1e-4)
    assert 0 <= model.duality_gap_[0] <= 1.01e-4 * alignment


def test_madaot_linear_kernel_is_scale_invariant():
    X, y, domains = make_shifted_blobs()
    unscaled, scaled = (
        MADAOT("linear").fit(X * scale, y, domains).decision_function(X * scale) for scale in (1, 1024)
    )
    assert unscaled == pytest.approx(scaled, abs=1e-6)


def test_smooth_objective_matches_the_paper():
    rng = np.random.default_rng(0)
    source, target, coef = rng.random((6, 4)), rng.random((5, 4)), rng.normal(0, 0.5, 4)
    signs, weights = np.resize([1, -1], 6), np.full(6, 1 / 6)
    plan = rng.dirichlet(np.ones(30)).reshape(6, 5)

    def apply_smooth_relu(values):
        return np.where(abs(values) <= 0.05, (values + 0.05) ** 2 / 0.2, np.maximum(values, 0))

    def compute_expected_objective(w):
        differences = np.array([[(np.outer(x, x) - np.outer(z, z)) @ w for z in target] for x in source])
        means = np.einsum("ij,ijk->k", plan, apply_smooth_relu(differences) + apply_smooth_relu(-differences))
        hinge_loss = apply_smooth_relu(1 - signs * (source @ w)).mean()
        return hinge_loss + 2 * 0.1 * logsumexp(means / 0.1) + 0.01 * w @ w

    program = MarginProgram(source, target, 2, 0.01)
    value, gradient = program.compute_smooth_objective(coef, signs, weights, sparse.coo_array(plan))
    assert value == pytest.approx(compute_expected_objective(coef), abs=1e-5)
    assert gradient == pytest.approx(approx_fprime(coef, compute_expected_objective), abs=1e-4)


def test_madaot_reverse_validation_rejects_an_excessive_zeta():
    model = MADAOT(zeta=[10, 1e-5], cv=2).fit(*make_rotated_moons(20, 60))
    assert model.zeta_ == 1e-5
    assert model.validation_scores_[1, 1e-5] > model.validation_scores_[1, 10] + 0.05


@pytest.mark.parametrize("centers", [[(0, 0), (5, 0)], [(0, 0), (5, 0), (0, 5)]])
@pytest.mark.parametrize("array_type", [np.asarray, sparse.csr_array])
def test_madaot_linear_kernel_fits_uncentered_data(centers, array_type):
    X, y = make_blobs(90, centers=np.add(centers, 20), cluster_std=0.4, random_state=0)
    domains = np.resize([1, -1], 90)
    X = array_type(X + 0.3 * (domains < 0)[:, None])
    assert MADAOT("linear").fit(X, y, domains).score(X, y) == 1
