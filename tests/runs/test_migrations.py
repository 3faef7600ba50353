"""Format 1, tested on runs that its release wrote.

format1.tar.xz holds 60-step runs of LeNet at 16 pixels on scikit-learn's digits: `trained`, `frozen` (with
`method.guide=plan`), and each of those and a self-training run after an interruption at step 45.
"""

import tarfile
from pathlib import Path
from typing import NamedTuple

import onnxruntime
import pytest
import torch
import yaml
from helpers import compose_config, interrupt_at_step, read_csv, read_metrics

import mada
from mada import Predictor
from mada.api.config import resolve_config
from mada.cli.main import main
from mada.data.datasets.load import load_task
from mada.data.settings import DataSettings
from mada.runs.migrations import migrate_config
from mada.runs.model_file import get_image_format
from mada.training import run as run_module

OVERRIDES = ["model.image_size=16", "model.projection=8", "trainer.steps=60", "trainer.batch_size=16"]
OVERRIDES += ["trainer.precision=fp32", "trainer.lr=0.01", "trainer.device=auto", "resume=true"]
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these checkpoints were saved on a CPU")


class InitialState(NamedTuple):
    steps: tuple[int, int]
    projection_weight: torch.Tensor
    head_moment: torch.Tensor


@pytest.fixture(autouse=True)
def format1_runs(tmp_path):
    with tarfile.open(Path(__file__).with_name("format1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")


def load_digits_target(predictor):
    image_format = get_image_format(dict(predictor.model.architecture))
    return load_task(DataSettings(**compose_config()["data"]), image_format, 0).target


@pytest.mark.parametrize("name", ["trained", "frozen"])
def test_format1_run_predicts_exports_and_reports_as_before(tmp_path, name):
    predictor, rows = Predictor(name), read_csv(tmp_path / name / "predictions.csv")
    images = load_digits_target(predictor).images.values / 255
    assert main(["export", name, "--out", "model.onnx"]) == main(["report", name]) == 0
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": images.numpy()})
    for probabilities in predictor.model(images).softmax(1).detach().numpy(), exported:
        assert [predictor.classes[index] for index in probabilities.argmax(1)] == [
            row["label"] for row in rows
        ]
        assert probabilities.max(1) == pytest.approx([float(row["confidence"]) for row in rows], abs=1e-4)
    assert "method.settle" in (tmp_path / name / "report.html").read_text(encoding="utf-8")


def test_format1_config_trains_the_same_architecture(tmp_path):
    assert main(["train", "--config", "frozen", "out=repeated"]) == 0
    repeated, original = (
        Predictor(name).model.architecture.model_dump(exclude={"crop_mode", "white_level"})
        for name in ("repeated", "frozen")
    )
    assert repeated == original
    assert read_metrics(tmp_path / "repeated")["steps"] == 60


def test_migrate_config_replaces_the_guide_and_keeps_the_features_and_user_values(tmp_path):
    config = yaml.safe_load((tmp_path / "frozen" / "config.yaml").read_bytes())
    config["model"] |= {"backbone": "vit_small_patch14_dinov2.lvd142m", "pretrained": True}
    config["method"] |= {"critic_weight": 0.25}
    migrated = resolve_config(migrate_config(config)).to_dict()
    assert {"guide": "clusters", "centre": True, "critic_weight": 0.25}.items() <= migrated["method"].items()
    assert {"patch_mean": False, "normalise": True}.items() <= migrated["model"].items()


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("trained", []),
        ("frozen", ["model.frozen=true"]),
        ("self_training", ["model.frozen=true", "method=self_training"]),
    ],
)
def test_format1_checkpoint_resumes(tmp_path, monkeypatch, name, overrides):
    run_directory, initial_states = tmp_path / f"{name}_unfinished", []
    checkpoint = torch.load(run_directory / "checkpoint.pt")

    def record_state_and_train(state, *args, train=run_module.train):
        moment = state.optimizer.state[state.network.head[1].weight].get("exp_avg", torch.zeros(1))
        steps = state.step, state.objective.step
        initial_states.append(InitialState(steps, state.network.projection.weight.clone(), moment.clone()))
        train(state, *args)

    monkeypatch.setattr(run_module, "train", record_state_and_train)
    command = ["train", *OVERRIDES, *overrides, "trainer.checkpoint_every=5", f"out={run_directory}"]
    assert main([*command, "seed=1"]) == 2
    interrupt_at_step(monkeypatch, 52)
    assert (main(command), main(command)) == (130, 0)
    # The last one is the source-only baseline's.
    assert [state.steps for state in initial_states] == [(40, 40), (50, 50), (0, 0)]
    weight = next(value for key, value in checkpoint["network"].items() if key.startswith("projection"))
    assert torch.equal(initial_states[0].projection_weight, weight)
    assert torch.equal(initial_states[0].head_moment, checkpoint["optimizer"]["state"][2]["exp_avg"])
    assert main(["report", str(run_directory)]) == 0


@pytest.mark.parametrize("name", ["trained", "frozen"])
def test_format1_run_is_adapted_from_its_head(name):
    original = Predictor(name)
    target = load_digits_target(original)
    images, true_labels = target.images.values, target.labels.numpy()
    adapted = mada.fit(name, images, steps=60, out="adapted", verbose=False)
    original_accuracy, adapted_accuracy = (
        (predictor.probabilities(images).argmax(1) == true_labels).mean() for predictor in (original, adapted)
    )
    assert adapted.classes == original.classes
    assert adapted_accuracy > original_accuracy - 0.05 and original_accuracy > 0.15
