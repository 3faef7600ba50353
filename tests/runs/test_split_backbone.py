"""Runs with ``model.trained_blocks=1`` that commit 94a203d wrote. It stored such a backbone in two parts.

format2_split_backbone.tar.xz holds the finished run's model with the output of ``predict``, and the run as it
stood after an interruption at step 25.
"""

import tarfile
from pathlib import Path

import pytest
import timm
import torch
from helpers import fill_weights, read_csv, record_steps, run_train, write_reference_inputs
from safetensors.torch import save_file

import mada

OVERRIDES = [
    "data=folder",
    "data.source=source",
    "data.target=target",
    "model=timm",
    "model.backbone=test_efficientnet",
]
OVERRIDES += ["model.weights=test_efficientnet.safetensors", "model.image_size=32", "model.projection=8"]
OVERRIDES += ["trainer.steps=30", "trainer.checkpoint_every=20", "trainer.precision=fp32"]


@pytest.fixture(autouse=True)
def extract_runs(tmp_path):
    write_reference_inputs(tmp_path)
    with tarfile.open(Path(__file__).with_name("format2_split_backbone.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in tmp_path.glob("*/config.yaml"):
        path.write_text(path.read_text().replace("/tmp/fixture", str(tmp_path)))


def test_split_model_predicts_as_in_the_release():
    predictor, rows = mada.Predictor("split", "cpu"), read_csv(Path("split_predicted.csv"))
    expected = [float(row["confidence"]) for row in rows]
    assert predictor.probabilities("target").max(1) == pytest.approx(expected, abs=2e-3)
    assert [prediction.label for prediction in predictor.predict("target")] == [row["label"] for row in rows]


def test_split_checkpoint_resumes_with_the_settings_that_it_started_with(monkeypatch):
    save_file(fill_weights(timm.create_model("test_efficientnet")), "test_efficientnet.safetensors")
    steps = record_steps(monkeypatch)
    run_train(*OVERRIDES, "model.trained_blocks=1", "out=split_unfinished", "resume=true")
    assert steps[:10] == list(range(20, 30))
    resumed, uninterrupted = (
        mada.Predictor(name, "cpu").model.network for name in ("split_unfinished", "split")
    )
    # The remaining steps augment the images, where the release augmented the cached activations.
    torch.testing.assert_close(
        dict(resumed.named_parameters()), dict(uninterrupted.named_parameters()), atol=2e-3, rtol=0
    )
