"""Whole runs on corrupt rows, blank frames, noisy labels, shuffled test labels and wide features."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors import safe_open
from sklearn.datasets import load_breast_cancer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mada

FIT_OPTIONS = {"steps": 60, "verbose": False}
LABELS = np.arange(200) % 4


def make_domains(width=64):
    rng = np.random.default_rng(0)
    means = rng.normal(size=(5, width))
    source, target = (
        centers + rng.normal(size=(200, width))
        for centers in (means[LABELS], 0.7 * means[LABELS] + means[4] / 2)
    )
    return (source, LABELS), target


def test_fit_confines_a_corrupt_cell_to_its_row():
    features, labels = load_breast_cancer(return_X_y=True)
    corrupt = features[1::2].copy()
    corrupt[3, 4] = -99
    expected, actual = (
        mada.fit((features[::2], labels[::2]), (target, labels[1::2]), **FIT_OPTIONS)
        for target in (features[1::2], corrupt)
    )
    for key in ("target_accuracy", "estimated_accuracy", "neighbour_agreement", "domain_gap"):
        assert actual.metrics[key] == pytest.approx(expected.metrics[key], abs=0.03), key
    assert next(actual.batches(corrupt))[2][3] > 0.99


@pytest.mark.parametrize("has_unknown_class", [False, True])
def test_fit_marks_blank_frames_as_novel_and_keeps_its_estimates(has_unknown_class):
    source, target = make_domains()
    noise = np.random.default_rng(1).normal(size=(41, 64))
    frames = 2 * noise[0] + 0.2 * noise[1:]
    expected, actual = (
        mada.fit(source, rows, settings={"data.unknown": has_unknown_class}, **FIT_OPTIONS)
        for rows in (target, np.r_[target, frames])
    )
    for key in ("estimated_accuracy", "confidence", "target_class_shares"):
        assert actual.metrics[key] == pytest.approx(expected.metrics[key], abs=0.02), key
    assert next(actual.batches(frames))[2].min() > 0.9
    assert "(40 in all)" in actual.metrics["notes"][-1]
    assert not has_unknown_class or {row.label for row in actual.predict(frames)} == {actual.classes[-1]}


def test_verdict_is_unreliable_for_random_labels():
    rng = np.random.default_rng(0)
    source, target = rng.normal(size=(2, 200, 2))
    metrics = mada.fit((source, rng.integers(2, size=200)), target, **FIT_OPTIONS).metrics
    assert metrics["verdict"] == "unreliable"
    assert max(metrics["estimated_accuracy"], metrics["confidence"]) < 0.62


def test_estimate_is_bounded_by_the_label_noise():
    rng = np.random.default_rng(0)
    source, target = rng.normal(size=(2, 600, 2))
    noisy_labels = (source[:, 0] > 0) ^ (rng.random(600) < 0.2)
    metrics = mada.fit((source, noisy_labels.astype(int)), target, **FIT_OPTIONS).metrics
    assert metrics["estimated_accuracy"] == pytest.approx(0.8, abs=0.05)


def read_label_free_outputs(run_directory):
    with safe_open(run_directory / "model.safetensors", "pt") as file:
        model = file.metadata(), {key: file.get_tensor(key).tolist() for key in file.keys()}  # noqa: SIM118
    events = EventAccumulator(str(run_directory / "tensorboard")).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if not tag.startswith(("target/", "final/target_"))]
    assert "final/estimated_accuracy" in tags
    return model, {tag: [event.value for event in events.Scalars(tag)] for tag in tags}


def test_test_labels_reach_neither_the_model_file_nor_the_label_free_curves():
    source, target = make_domains()
    for name, labels in [("true", LABELS), ("shuffled", np.random.default_rng(0).permutation(LABELS))]:
        mada.fit(source, target, test=(target[:50], labels[:50]), out=name, **FIT_OPTIONS)
    assert read_label_free_outputs(Path("true")) == read_label_free_outputs(Path("shuffled"))


def test_fit_factorizes_no_matrix_of_the_feature_count_squared(monkeypatch):
    spies = {name: Mock(wraps=getattr(torch.linalg, name)) for name in ("eigh", "solve", "inv", "svd", "qr")}
    for name, spy in spies.items():
        monkeypatch.setattr(torch.linalg, name, spy)
    source, target = make_domains(width=600)
    mada.fit(source, target, (target[:4], LABELS[:4]), out="run", **FIT_OPTIONS)
    assert max(min(call.args[0].shape) for spy in spies.values() for call in spy.call_args_list) < 600
