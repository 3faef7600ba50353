"""The assessment of whole runs, on features whose class structure transfers to a varying degree."""

import numpy as np
import pytest
import torch
from helpers import read_metrics, write_labels
from pydantic import TypeAdapter

import mada
from mada.assessment.metrics import select_summary_metrics
from mada.assessment.metrics_schema import RunMetrics
from mada.pseudo_labels.solver import PseudoLabelSolver


def make_domains(signal, shift=0.0, num_classes=4):
    """``signal`` scales the source's class means in the target, and ``shift`` the target's offset."""
    rng = np.random.default_rng(0)
    means, labels = rng.normal(size=(num_classes + 1, 128)), np.arange(240) % num_classes
    target = signal * means[labels] + shift * (means[0] + 2 * means[-1]) + rng.normal(size=(240, 128))
    return (means[labels] + rng.normal(size=(240, 128)), labels), (target, labels)


@pytest.fixture(scope="module")
def shifted_domains():
    return make_domains(0.7, shift=0.8)


@pytest.fixture(scope="module")
def adapted_predictor(shifted_domains, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:  # The function-scoped isolation does not apply yet.
        monkeypatch.setenv("MADA_CACHE", str(tmp_path_factory.mktemp("cache")))
        return mada.fit(*shifted_domains, method="mada", steps=150)


def test_source_only_metrics_equal_those_of_a_source_only_run(shifted_domains, adapted_predictor):
    expected = mada.fit(*shifted_domains, method="source_only", steps=150).metrics["target_accuracy"]
    assert adapted_predictor.metrics["source_only"]["target_accuracy"] == expected < 0.8


def test_verdict_is_helped_if_adaptation_improves_accuracy(adapted_predictor):
    metrics = adapted_predictor.metrics
    assert (metrics["verdict"], metrics["target_accuracy"]) == ("helped", 1)
    assert metrics["estimated_accuracy"] > 0.85


def test_calibration_mean_confidence_equals_estimated_accuracy(shifted_domains, adapted_predictor):
    _, (target, _) = shifted_domains
    mean_confidence = adapted_predictor.probabilities(target).max(1).mean()
    assert mean_confidence == pytest.approx(adapted_predictor.metrics["estimated_accuracy"], abs=0.03)


def test_calibration_gives_outliers_low_confidence_and_high_novelty(shifted_domains, adapted_predictor):
    _, (target, _) = shifted_domains
    outliers = np.stack([np.zeros(128), 3 * np.random.default_rng(1).normal(size=128)])
    ((_, probabilities, novelty),) = adapted_predictor.batches(outliers)
    _, _, target_novelty = next(adapted_predictor.batches(target))
    assert probabilities.max() < 0.35
    assert probabilities.sum(1) == pytest.approx(1)
    assert novelty.min() > 0.9
    assert target_novelty.median() < 0.2


def test_calibration_marks_low_norm_embeddings_as_novel():
    source, (target, _) = make_domains(0.7)
    encoder = torch.nn.Sequential(torch.nn.Linear(128, 64, bias=False), torch.nn.ReLU())
    predictor = mada.fit(source, target, model=encoder, steps=60)
    ((_, probabilities, novelty),) = predictor.batches(0.1 * target[:5])
    assert probabilities.max() < 0.26
    assert novelty.min() > 0.9


@pytest.mark.parametrize("method", ["mada", "self_training", "dann", "source_only"])
@pytest.mark.parametrize("num_classes", [2, 4])
def test_verdict_is_unreliable_at_chance_accuracy(method, num_classes):
    metrics = mada.fit(*make_domains(0, num_classes=num_classes), method=method, steps=100).metrics
    assert metrics["verdict"] == "unreliable"
    assert metrics["target_accuracy"] < 1 / num_classes + 0.1


def test_test_labels_set_the_estimate_without_changing_the_model():
    source, (target, labels) = make_domains(0.7)
    noisy_labels = np.where(np.arange(240) % 5 < 2, (labels + 1) % 4, labels)
    with_test, without_test = (
        mada.fit(source, target, test=test, steps=60) for test in [(target, noisy_labels), None]
    )
    low, high = with_test.metrics["estimated_accuracy_interval"]
    assert 0.52 < low < 0.6 < high < 0.68
    assert np.array_equal(with_test.probabilities(target), without_test.probabilities(target))


@pytest.mark.parametrize("method", ["mada", "source_only"])
def test_metrics_file_matches_the_schema(tmp_path, method):
    source, (target, labels) = make_domains(0.7)
    labelled = write_labels("labels.csv", [(index, labels[index]) for index in range(4)])
    mada.fit(source, (target, labels), labelled=labelled, method=method, steps=20, out="run")
    metrics = read_metrics(tmp_path / "run")
    assert TypeAdapter(RunMetrics).validate_python(metrics, strict=True, extra="forbid") == metrics


def test_select_summary_metrics_keeps_the_scalar_scores(adapted_predictor):
    scores = select_summary_metrics(adapted_predictor.metrics)
    assert {"neighbour_agreement", "estimated_accuracy", "target_accuracy"} <= scores.keys()
    assert "steps" not in scores
    assert all(isinstance(value, float) for value in scores.values())


def test_assess_run_reuses_the_pseudo_labels_of_training_on_frozen_embeddings(monkeypatch):
    solve_single_chunk, is_reused = PseudoLabelSolver.solve_single_chunk, []

    def record_reuse(solver, embeddings, previous=None):
        solution = solve_single_chunk(solver, embeddings, previous=previous)
        is_reused.append(solution is previous)
        return solution

    monkeypatch.setattr(PseudoLabelSolver, "solve_single_chunk", record_reuse)
    mada.fit(*make_domains(0.7), steps=20)
    assert is_reused[-1]
    assert is_reused.count(False) <= 1
