"""Every feature on a real GPU. They need no data and no download."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from helpers import (
    FINE_TUNING_OVERRIDES,
    interrupt_at_step,
    load_weights,
    make_blobs,
    make_shifted_batches,
    read_csv,
    read_losses,
    read_metrics,
    train_on_directories,
    write_labels,
)

import mada
from mada.api.presets import list_presets
from mada.cli.main import main
from mada.training import loop, step_graph
from mada.transport import relaxed_ot

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
DEVICE_OVERRIDE = f"trainer.device={DEVICE}"
UNTRAINED_OVERRIDE = "model.pretrained=false"
MODEL_OVERRIDES = {
    "scratch": [],
    "guided": ["method.guide=clusters", "method.centre=true", "critic=transport"],
    "frozen": ["model=dinov2_small", UNTRAINED_OVERRIDE, "model.image_size=28"],
    "last_blocks": ["model=resnet18", UNTRAINED_OVERRIDE, "model.image_size=32", "model.trained_blocks=2"],
    "fine_tuned": [*FINE_TUNING_OVERRIDES, "model.backbone=test_vit", "trainer.cuda_graph=true"],
    "whole": ["model=resnet18", UNTRAINED_OVERRIDE, "model.image_size=32", "model.trained_blocks=null"],
}
LABELS = np.arange(600) % 6
SHIFTED_LABELS = np.repeat([0, 1, 2, 3], [200, 100, 50, 50])


def fit_blobs(target, device=DEVICE, settings=None, source=None, **options):
    settings = {"trainer.device": device} | (settings or {})
    return mada.fit(
        source or (make_blobs(LABELS), LABELS), target, settings=settings, verbose=False, **options
    )


@pytest.mark.parametrize("critic", list_presets("critic"))
def test_critic_trains_on_default_device(tmp_path, critic):
    assert main(["train", f"critic={critic}", "trainer.steps=300", "out=run"]) == 0
    metrics = read_metrics(tmp_path / "run")
    assert metrics["device"] == DEVICE and metrics["source_accuracy"] > 0.9


@pytest.mark.parametrize("method", list_presets("method"))
def test_method_reaches_accuracy(method):
    predictor = fit_blobs((make_blobs(SHIFTED_LABELS, 1), SHIFTED_LABELS), method=method, steps=120)
    assert predictor.metrics["source_accuracy"] > 0.9 and predictor.metrics["target_accuracy"] > 0.6


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("model_type", MODEL_OVERRIDES)
def test_resume_matches_uninterrupted_run(tmp_path, monkeypatch, image_directories, model_type, precision):
    overrides = [
        *MODEL_OVERRIDES[model_type],
        DEVICE_OVERRIDE,
        f"trainer.precision={precision}",
        "trainer.checkpoint_every=5",
    ]
    overrides += ["method.threshold=0", "trainer.frozen_start=false", "resume=true"]
    train_on_directories(*image_directories, *overrides, "out=whole")
    interrupt_at_step(monkeypatch, 8)
    train_on_directories(*image_directories, *overrides, "out=broken", expected_status=130)
    train_on_directories(*image_directories, *overrides, "out=broken")
    assert load_weights(tmp_path / "whole") == load_weights(tmp_path / "broken")


@pytest.mark.parametrize("model_type", MODEL_OVERRIDES)
def test_saved_model_works_on_both_devices(tmp_path, image_directories, model_type):
    labelled = write_labels("ask.csv", [(image_directories[1] / "red" / "0.png", "red")])
    train_on_directories(
        *image_directories, *MODEL_OVERRIDES[model_type], DEVICE_OVERRIDE, "trainer.precision=fp32", "out=run"
    )
    on_gpu, on_cpu = (
        mada.Predictor("run", device).probabilities(image_directories[1]) for device in (DEVICE, "cpu")
    )
    assert on_gpu == pytest.approx(on_cpu, abs=2e-3)
    saved_confidence = [float(row["confidence"]) for row in read_csv(tmp_path / "run" / "predictions.csv")]
    assert saved_confidence == pytest.approx(on_gpu.max(1), abs=2e-3)
    assert main(["report", "run"]) == main(["suggest", "run", "--count", "2", "--out", "next.csv"]) == 0
    source_free_overrides = [
        "data.source=run",
        f"data.target={image_directories[1]}",
        f"data.labelled={labelled}",
        "trainer.steps=12",
    ]
    assert main(["train", *source_free_overrides, DEVICE_OVERRIDE, "out=again"]) == 0


def test_offset_matches_cpu():
    target = (
        torch.from_numpy(make_blobs(SHIFTED_LABELS, 1, offset=1.5)).to(DEVICE),
        torch.from_numpy(SHIFTED_LABELS).to(DEVICE),
    )
    on_gpu, on_cpu = (fit_blobs(target, device, {"trainer.precision": "fp32"}) for device in (DEVICE, "cpu"))
    assert on_gpu.metrics["target_accuracy"] > 0.95
    offsets = on_gpu.model.network.offset.cpu(), on_cpu.model.network.offset
    assert (offsets[0] - offsets[1]).norm() < 0.02 * offsets[1].norm()


def test_fit_adds_labeled_class_and_rejects_unknown_samples():
    true_labels = np.repeat([0, 1, 2, 9, 12], 80)
    target = make_blobs(true_labels, 1)
    predictor = fit_blobs(
        target, labelled=(target[240:243], true_labels[240:243]), settings={"data.unknown": True}
    )
    predicted_labels = np.array([str(prediction.label) for prediction in predictor.predict(target)])
    assert (
        predicted_labels == np.where(true_labels == 12, "(unknown)", true_labels.astype(str))
    ).mean() > 0.9


def test_streaming_preserves_weights(tmp_path, monkeypatch, image_directories):
    train_on_directories(*image_directories, DEVICE_OVERRIDE, "out=held")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    train_on_directories(*image_directories, DEVICE_OVERRIDE, "out=streamed")
    assert load_weights(tmp_path / "held") == load_weights(tmp_path / "streamed")


def test_compiled_run_reaches_accuracy(tmp_path):
    assert main(["train", "trainer.steps=300", "trainer.compile=true", "out=run"]) == 0
    assert read_metrics(tmp_path / "run")["source_accuracy"] > 0.9


def test_parallel_jobs_share_gpu(tmp_path, image_directories):
    overrides = [
        "-m",
        "seed=1,2",
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=2",
        DEVICE_OVERRIDE,
        "out=sweep",
    ]
    train_on_directories(*image_directories, *overrides)
    assert [read_metrics(file.parent)["device"] for file in tmp_path.glob("sweep/*/metrics.json")] == [
        DEVICE
    ] * 2


@contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("model_type", MODEL_OVERRIDES)
def test_step_does_not_synchronize(monkeypatch, image_directories, model_type):
    checked_steps = []

    def take_step(state, settings, take_step=loop.take_step):
        if state.step < 10 or settings.steps != 40:  # The pseudo-labels are fitted at step 4 or 8.
            return take_step(state, settings)
        checked_steps.append(state.step)
        with forbid_synchronization():
            return take_step(state, settings)

    monkeypatch.setattr(loop, "take_step", take_step)
    train_on_directories(
        *image_directories, *MODEL_OVERRIDES[model_type], DEVICE_OVERRIDE, "trainer.steps=40"
    )
    assert len(checked_steps) == (1 if model_type == "fine_tuned" else 2) * 30


@pytest.mark.parametrize("model_type", ["guided", "frozen", "fine_tuned"])
def test_cuda_graph_matches_eager_losses(tmp_path, monkeypatch, image_directories, model_type):
    captures, capture_graph = [], step_graph.capture_graph
    monkeypatch.setattr(step_graph, "capture_graph", lambda *args: captures.append(1) or capture_graph(*args))
    overrides = [
        *MODEL_OVERRIDES[model_type],
        DEVICE_OVERRIDE,
        "trainer.precision=fp32",
        "trainer.log_every=1",
    ]
    overrides += ["method.guide=clusters", "method.warmup=0.4", "method.threshold=0", "trainer.lr=1e-4"]
    for is_enabled in (False, True):
        train_on_directories(
            *image_directories, *overrides, f"trainer.cuda_graph={is_enabled}", f"out={is_enabled}"
        )
        assert (len(captures) >= 3) == is_enabled
    assert read_losses(tmp_path / "True") == pytest.approx(
        read_losses(tmp_path / "False"), rel=0.01, abs=1e-4
    )


@pytest.mark.parametrize("settings", [{}, {"target_size": 60}, {"target_size": 60, "pretrained": True}])
def test_mada_loss_matches_cpu(settings):
    source, target = make_shifted_batches()

    def compute_losses(device):
        torch.manual_seed(0)
        criterion = mada.MadaLoss(3, 8, steps=20, rebalance=0, **settings).to(device)
        rows = torch.arange(60) if settings else None
        batches = [tensor.to(device) for tensor in (*source, *target)]
        return [criterion(*batches, rows=rows).item() for _ in range(20)]

    assert compute_losses(DEVICE) == pytest.approx(compute_losses("cpu"), rel=0.01, abs=1e-4)


@pytest.mark.parametrize("reg", [None, 0.05])
def test_relaxed_ot_matches_cpu(reg):
    cost, labels = torch.rand(50, 40), torch.arange(40) % 4
    solution = relaxed_ot(cost.to(DEVICE), labels.to(DEVICE), reg=reg)
    assert solution.plan.device.type == DEVICE
    assert solution.value.item() == pytest.approx(relaxed_ot(cost, labels, reg=reg).value.item(), abs=1e-4)
