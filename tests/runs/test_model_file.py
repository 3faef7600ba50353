import json
from dataclasses import asdict, fields

import numpy as np
import pytest
import torch
from helpers import make_blobs
from safetensors.torch import save_file

import mada
from mada.models.hyperparameters import PREDICTION_HYPERPARAMETERS, PredictionHyperparameters
from mada.runs.errors import RunError
from mada.runs.model_file import load_model, save_model
from mada.runs.tensor_file import load_tensors

# What a model file without hyperparameters was trained with.
ORIGINAL_HYPERPARAMETERS = PredictionHyperparameters(
    min_normalized_width=32,
    vote_margin_slope=3.5,
    min_confidence_fraction=1e-3,
    max_runner_up_fraction=0.9,
    novelty_distance=3.0,
    novelty_norm_slope=30.0,
    max_norm_ratio=2.0,
    novelty_confidence_slope=3.0,
    unknown_novelty_start=0.6,
    unknown_novelty_end=0.85,
    prior_smoothing=0.01,
)
LABELS = np.arange(120) % 4
SOURCE = make_blobs(LABELS % 3)
# Typical samples, outliers, and the source's mean, whose embedding has almost no norm.
INPUTS = np.vstack([*(make_blobs(LABELS, 2, noise=noise) for noise in (0.5, 0.7, 1.0, 3.0)), SOURCE.mean(0)])


@pytest.fixture
def model_path(tmp_path):
    source, target = (SOURCE, LABELS % 3), make_blobs(LABELS, 1)
    settings = {"data.unknown": True, "model.normalise": True}
    mada.fit(source, target, steps=12, out="run", settings=settings, verbose=False)
    path = tmp_path / "run" / "model.safetensors"
    # With priors of zero, their smoothing decides some predictions.
    save_model(path, load_model(path)._replace(target_class_priors=[1.0, 0.0, 0.0, 0.0]))
    return path


def change_default_hyperparameters(monkeypatch):
    """Double every default, both on the shared instance and in the constructor."""
    for name, value in asdict(PREDICTION_HYPERPARAMETERS).items():
        monkeypatch.setitem(vars(PREDICTION_HYPERPARAMETERS), name, 2 * value)
        monkeypatch.setitem(PredictionHyperparameters.__init__.__kwdefaults__, name, 2 * value)
    assert PredictionHyperparameters() == PREDICTION_HYPERPARAMETERS


def predict_outputs(path):
    """Return the probabilities, with the novelty as the last column."""
    batches = mada.Predictor(path, "cpu", shares="target").batches(INPUTS)
    return torch.cat([torch.column_stack([probabilities, novelty]) for _, probabilities, novelty in batches])


def write_hyperparameters(path, hyperparameters):
    """Replace the file's hyperparameters, or remove them if ``hyperparameters`` is None."""
    tensors, metadata = load_tensors(path)
    del metadata["hyperparameters"]
    if hyperparameters is not None:
        metadata["hyperparameters"] = json.dumps(hyperparameters)
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, path, metadata)


def test_saved_model_predictions_do_not_depend_on_the_default_hyperparameters(model_path, monkeypatch):
    expected = predict_outputs(model_path)
    change_default_hyperparameters(monkeypatch)
    assert torch.equal(predict_outputs(model_path), expected)


def test_saved_model_predictions_depend_on_the_stored_hyperparameters(model_path):
    original = predict_outputs(model_path)
    for name, value in [
        ("min_normalized_width", 64),
        ("vote_margin_slope", 1.0),
        ("min_confidence_fraction", 0.5),
        ("max_runner_up_fraction", 0.01),
        ("novelty_distance", 0.0),
        ("novelty_norm_slope", 0.1),
        ("max_norm_ratio", 0.1),
        ("novelty_confidence_slope", 0.1),
        ("unknown_novelty_start", 0.0),
        ("unknown_novelty_end", 2.0),
        ("prior_smoothing", 100.0),
    ]:
        write_hyperparameters(model_path, {name: value})
        assert getattr(load_model(model_path).classifier.hyperparameters, name) == value
        assert not torch.equal(predict_outputs(model_path), original), name


def test_load_model_gives_the_original_hyperparameters_to_a_file_without_them(model_path, monkeypatch):
    write_hyperparameters(model_path, None)
    change_default_hyperparameters(monkeypatch)
    classifier = load_model(model_path).classifier
    assert classifier.hyperparameters == classifier.calibration.hyperparameters == ORIGINAL_HYPERPARAMETERS


def test_save_model_stores_the_hyperparameters_of_the_classifier(model_path):
    model = load_model(model_path)
    values = {field.name: index + 1 for index, field in enumerate(fields(PredictionHyperparameters))}
    model.classifier.hyperparameters = PredictionHyperparameters(**values)
    save_model(model_path, model)
    assert asdict(load_model(model_path).classifier.hyperparameters) == values


@pytest.mark.parametrize("hyperparameters", [{"vote_margin_slope": "steep"}, [1, 2]])
def test_load_model_rejects_malformed_hyperparameters(model_path, hyperparameters):
    write_hyperparameters(model_path, hyperparameters)
    with pytest.raises(RunError, match="does not hold a model"):
        load_model(model_path)


def test_run_files_have_the_keys_of_format_2(model_path):
    tensors, metadata = load_tensors(model_path)
    assert set(tensors) == {
        *(f"calibration.{key}" for key in ("weights", "bias", "level", "centres", "usual", "shortest")),
        *(f"summary.{key}" for key in ("means", "axes", "scales", "rest")),
        *(
            f"network.{key}"
            for key in ("offset", "projection.weight", "projection.bias", "head.1.weight", "head.1.bias")
        ),
    }
    assert set(metadata) == {
        "format_version",
        "architecture",
        "precision",
        "target_shares",
        "hyperparameters",
    }
    assert metadata["format_version"] == "2"
    assert set(json.loads(metadata["architecture"])) == {
        *("backbone", "library", "frozen", "trained_blocks", "patch_mean", "normalise", "projection"),
        *("dropout", "batch_norm", "classes", "integer_classes", "unknown", "input_shape", "image_size"),
        *("channels", "crop", "crop_mode", "white", "hub_model", "interpolation", "mean", "std"),
        *("concat_frozen", "fine_tuned_image_size"),
    }
    candidates, _ = load_tensors(model_path.with_name("candidates.safetensors"))
    assert set(candidates) == {"rows", "likeness", "doubt", "likely", "labelled"}
    checkpoint = torch.load(model_path.with_name("checkpoint.pt"))
    assert set(checkpoint) == {
        *("format_version", "step", "fingerprint", "rng", "device"),
        *("network", "objective", "optimizer", "source", "target", "monitor"),
    }
    assert set(checkpoint["monitor"]) == {"history", "latest", "neighbours", "images", "seconds"}
    assert set(checkpoint["source"]) == {"classes", "coming", "generator"}


def test_save_model_raises_for_an_attribute_without_a_stored_key(model_path):
    model = load_model(model_path)
    model.classifier.network.register_buffer("renamed", torch.zeros(1))
    with pytest.raises(KeyError, match=r"network\.renamed"):
        save_model(model_path, model)
