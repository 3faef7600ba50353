import helpers
import numpy as np
import pytest
from skada import make_da_pipeline
from skada.metrics import (
    CircularValidation,
    ImportanceWeightedScorer,
    PredictionEntropyScorer,
    SupervisedScorer,
)
from sklearn.datasets import make_blobs
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import mada
from mada.estimators import MADAOT, MadaClassifier, RelaxedOTClassifier


def make_stacked_domains():
    """Return X, y, y with −1 for the target, and sample_domain, for 60 source and 60 target rows."""
    X, y = make_blobs(120, 40, cluster_std=8, random_state=0)
    domains = np.repeat([1, -2], 60)
    return X + 5 * (domains < 0)[:, None], y, np.where(domains < 0, -1, y), domains


@pytest.mark.filterwarnings("ignore:Nothing is adapted")
def test_mada_classifier_passes_scikit_learn_checks():
    results = check_estimator(MadaClassifier(steps=30), on_skip=None)
    assert len(results) > 40


def test_mada_classifier_matches_mada_fit():
    X, y, masked_y, domains = make_stacked_domains()
    expected = mada.fit((X[:60], y[:60]), X[60:], steps=50).probabilities(X[60:])
    for labels, sample_domain in [(y, domains), (masked_y, domains), (masked_y, None)]:
        classifier = MadaClassifier(steps=50).fit(X, labels, sample_domain)
        assert classifier.predict_proba(X[60:]) == pytest.approx(expected, abs=1e-5)


def test_mada_classifier_works_in_a_skada_pipeline():
    X, y, masked_y, domains = make_stacked_domains()
    pipeline = make_da_pipeline(StandardScaler(), MadaClassifier(steps=50))
    pipeline.fit(X, masked_y, sample_domain=domains)
    assert pipeline.score(X[60:], y[60:], sample_domain=domains[60:]) > 0.9


def test_mada_classifier_warns_without_target_rows():
    X, y, *_ = make_stacked_domains()
    with pytest.warns(UserWarning, match="Nothing is adapted"):
        MadaClassifier(steps=2).fit(X, y)


@pytest.mark.parametrize("estimator", [MadaClassifier(steps=50), RelaxedOTClassifier(), MADAOT()], ids=repr)
def test_estimator_works_in_skada_scorers_without_a_pipeline(estimator):
    X, y, masked_y, domains = make_stacked_domains()
    estimator.fit(X, masked_y, domains)
    accuracy = SupervisedScorer()(estimator, X, masked_y, sample_domain=domains, target_labels=y)
    assert accuracy == np.mean(estimator.predict(X[60:]) == y[60:])
    scorers = [ImportanceWeightedScorer(), CircularValidation()]
    scorers += [PredictionEntropyScorer()] if hasattr(estimator, "predict_proba") else []
    assert all(np.isfinite(scorer(estimator, X, masked_y, sample_domain=domains)) for scorer in scorers)


@pytest.mark.parametrize(
    ("classes", "unknown_label"), [([0, 1, 2], -1), ([-1, 0, 1], -2), (list("abc"), "(unknown)")]
)
def test_mada_classifier_predicts_the_unknown_class(classes, unknown_label):
    indices = np.r_[np.arange(180) % 3, [9] * 30]
    X, expected = helpers.make_blobs(indices), np.array([*classes, unknown_label])[indices.clip(max=3)]
    classifier = MadaClassifier(steps=100, settings={"data.unknown": True})
    classifier.fit(X, expected, np.repeat([1, -1], [90, 120]))
    assert classifier.classes_.tolist() == [*classes, unknown_label]
    assert classifier.predict_proba(X).shape == (210, 4) and classifier.score(X[90:], expected[90:]) > 0.9
