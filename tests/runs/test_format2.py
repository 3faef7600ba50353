"""Format 2, on runs and a cache that commit 94a203d wrote from the inputs of ``write_reference_inputs``.

For each entry of ``RUNS``, format2.tar.xz holds the run as it stood after an interruption at step 25, and the
predictions of the uninterrupted run. For ``FINISHED_RUNS`` it also holds the finished run, and the outputs of
``predict``, ``suggest`` and ``export``. ``old_cache`` is the cache that ``train_cached_runs`` filled.
"""

import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from helpers import (
    fill_weights,
    read_csv,
    read_metrics,
    record_steps,
    run_train,
    save_tiny_clip,
    write_reference_inputs,
)
from PIL import Image
from safetensors.torch import save_file

import mada
from mada.cli.main import main
from mada.report.suggest import suggest

RECORDED_DIRECTORY = "/tmp/fixture"
FEATURES = "data.source=source.npz data.target=target.npz"
IMAGES = "data.source=source data.target=target"
RUNS = {
    "labeled": f"{FEATURES} data.labelled=labels.csv",
    "open_set": "data.source=open_source.npz data.target=open_target.npz data.unknown=true",
    "scratch": f"{IMAGES} model=lenet model.image_size=16 trainer.optimizer=sgd trainer.lr=0.02",
    "names": f"{{clip}} {IMAGES}",
    "source_free": "data.source=labeled data.target=target.npz",
    "shot": "data.source=labeled data.target=target.npz method=shot",
    "adversarial": f"{FEATURES} critic=adversarial critic.width=8",
    "iwdan": f"{FEATURES} method=iwdan method.width=8",
    "asa": f"{FEATURES} method=asa method.width=8",
    "self_training": f"{FEATURES} method=self_training",
}
FINISHED_RUNS = {
    "labeled": "target.npz",
    "open_set": "open_target.npz",
    "scratch": "target",
    "names": "target",
}
OVERRIDES = ["data=folder", "trainer.steps=30", "trainer.checkpoint_every=20", "trainer.precision=fp32"]


def train_run(name, *overrides, **options):
    if "{clip}" in RUNS[name]:
        overrides = (*save_tiny_clip(Path("clip").absolute()), *overrides)
    if "data.source=labeled" not in RUNS[name]:
        overrides = ("model.projection=8", *overrides)
    run_train(*OVERRIDES, *RUNS[name].removeprefix("{clip}").split(), *overrides, **options)


def train_cached_runs():
    """Train on decoded images, and on the embeddings of a convolutional network and of a transformer."""
    overrides = ["data=folder", *IMAGES.split(), "data.cache=old_cache", "trainer.precision=fp32"]
    run_train(*overrides, "model=lenet", "model.image_size=16", "out=pixels")
    run_train(*overrides, "model=lenet", "model.image_size=16", "model.frozen=true", "out=lenet")
    for backbone, image_size in [("test_resnet", 32), ("test_vit", 160)]:
        save_file(fill_weights(timm.create_model(backbone)), weights_path := f"{backbone}.safetensors")
        model_overrides = [f"model.backbone={backbone}", f"model.weights={weights_path}"]
        run_train(*overrides, *model_overrides, f"model.image_size={image_size}", f"out={backbone}")


def assert_same_predictions(path, expected_path):
    rows, expected_rows = read_csv(Path(path)), read_csv(Path(expected_path))
    assert [row["label"] for row in rows] == [row["label"] for row in expected_rows]
    for column in expected_rows[0].keys() - {"path", "label"}:
        expected = [float(row[column]) for row in expected_rows]
        assert [float(row[column]) for row in rows] == pytest.approx(expected, abs=2e-3)


@pytest.fixture(autouse=True)
def extract_runs(tmp_path):
    write_reference_inputs(tmp_path)
    with tarfile.open(Path(__file__).with_name("format2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in [*tmp_path.glob("*/config.yaml"), *tmp_path.glob("*/*.csv")]:
        path.write_text(path.read_text().replace(RECORDED_DIRECTORY, str(tmp_path)))


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_predict_matches_release(name):
    assert main(["predict", name, FINISHED_RUNS[name], "--probabilities", "--out", "predicted.csv"]) == 0
    assert_same_predictions("predicted.csv", f"expected/{name}_predicted.csv")


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_suggest_matches_release(name):
    suggest(name, "suggested.csv", count=5)
    assert read_csv(Path("suggested.csv")) == read_csv(Path(f"expected/{name}_suggested.csv"))


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_report_shows_saved_estimate(name, capsys):
    assert main(["report", name]) == 0
    estimate = f"{100 * read_metrics(Path(name))['estimated_accuracy']:.0f}%"
    assert estimate in capsys.readouterr().out
    assert estimate in Path(name, "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["open_set", "scratch"])
def test_export_matches_release(name):
    rows = read_csv(Path(f"expected/{name}_predicted.csv"))
    if name == "scratch":
        pixels = np.stack([Image.open(row["path"]).crop((0, 0, 16, 16)) for row in rows])
        inputs = torch.from_numpy(pixels).permute(0, 3, 1, 2).numpy() / np.float32(255)
        inputs = inputs[:, : mada.Predictor(name).model.architecture.channels]
    else:
        inputs = np.load(FINISHED_RUNS[name])["X"]
    assert main(["export", name, "--out", "model.onnx"]) == 0
    (probabilities,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": inputs})
    assert probabilities == pytest.approx(np.load(f"expected/{name}_exported.npy"), abs=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_resume_matches_uninterrupted_release_run(name, monkeypatch):
    run_directory, steps = Path(f"{name}_unfinished"), record_steps(monkeypatch)
    train_run(name, f"out={run_directory}", "resume=true")
    assert steps[:10] == list(range(20, 30))
    assert_same_predictions(run_directory / "predictions.csv", f"expected/{name}.csv")


def test_cache_of_release_is_reused():
    def list_shards():
        return {path for kind in ("images", "features") for path in Path("old_cache", kind).rglob("*.npy")}

    shard_paths = list_shards()
    train_cached_runs()
    assert len(shard_paths) >= 3 and list_shards() == shard_paths
    assert not list(Path("cache").rglob("*.npy"))
