import dataclasses

import pytest
import torch
from filelock import FileLock
from helpers import (
    interrupt_at_step,
    load_weights,
    read_csv,
    read_metrics,
    run_train,
    train_on_directories,
    write_class_directories,
)
from sklearn.datasets import load_digits
from sklearn.metrics import balanced_accuracy_score
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode

from mada.api import builders
from mada.objective.base import Objective
from mada.training import loop
from mada.training.settings import TrainerSettings

SYNCHRONIZING_OPERATIONS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "bincount")


def test_trainer_settings_document_every_field():
    assert [name for name, field in TrainerSettings.model_fields.items() if not field.description] == []


def test_run_writes_metrics_predictions_and_tensorboard_events(tmp_path, capsys):
    run = tmp_path / "run"
    run_train(f"out={run}")
    metrics, rows = read_metrics(run), read_csv(run / "predictions.csv")
    assert metrics["format_version"] == 2 and metrics["steps"] == 12 and metrics["images_per_second"] > 0
    assert list(rows[0]) == ["path", "label", "confidence", "novelty"]
    assert len(rows) == metrics["scored_images"] == 898
    assert f"balanced {metrics['target_balanced_accuracy']:.1%}" in capsys.readouterr().out

    true_labels = load_digits().target[[int(row["path"].split("/")[1]) for row in rows]]
    expected = balanced_accuracy_score(true_labels, [int(row["label"]) for row in rows])
    assert metrics["target_balanced_accuracy"] == pytest.approx(expected)

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert set(events.Tags()["tensors"]) >= {
        *(
            "loss/source",
            "loss/uncertainty",
            "loss/critic",
            "target/balanced_accuracy",
            "relaxation/violation",
        ),
        *("class_budget", "class_shares", "class_transport", "confusion", "_hparams_/session_start_info"),
    }
    assert (run / "tensorboard" / "projector_config.pbtxt").read_text().count("embeddings {") == 2


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["method.warmup=0.2"],  # The checkpoint precedes the construction of the k-NN graph.
        ["method.guide=clusters", "method.centre=true", "trainer.frozen_start=true"],
        ["critic=adversarial", "critic.family=lipschitz", "trainer.optimizer=sgd"],
    ],
)
def test_resumed_run_equals_an_uninterrupted_run(tmp_path, monkeypatch, image_directories, overrides):
    overrides = [*overrides, "trainer.checkpoint_every=5", "trainer.log_every=1"]
    overrides += ["method.threshold=0", "resume=true"]
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    train_on_directories(*image_directories, *overrides, "out=uninterrupted")
    interrupt_at_step(monkeypatch, 8)
    train_on_directories(*image_directories, *overrides, "out=resumed", expected_status=130)
    assert not (resumed / "metrics.json").exists()
    train_on_directories(*image_directories, *overrides, "out=resumed")
    assert load_weights(uninterrupted) == load_weights(resumed)
    assert (uninterrupted / "history.json").read_text() == (resumed / "history.json").read_text()
    events = EventAccumulator(str(resumed / "tensorboard")).Reload()
    assert [event.step for event in events.Tensors("loss/source")] == list(range(1, 13))


def test_source_only_weights_do_not_depend_on_the_target(tmp_path, image_directories):
    other_target = write_class_directories(tmp_path / "other", ["dark", "light"], count=5)
    for name, target in [("first", image_directories[1]), ("second", other_target)]:
        train_on_directories(
            image_directories[0], target, "method=source_only", "trainer.frozen_start=true", f"out={name}"
        )
    first, second = (load_weights(tmp_path / name) for name in ("first", "second"))
    assert all(first[key] == second[key] for key in first if not key.startswith("calibration."))


def test_weights_do_not_depend_on_held_out_labels_or_monitoring(tmp_path, monkeypatch, image_directories):
    train_on_directories(*image_directories, "method.threshold=0", "out=true_labels")

    def load_permuted_task(*args, load_task=builders.load_task, **kwargs):
        task = load_task(*args, **kwargs)
        target = dataclasses.replace(task.target, labels=task.target.labels.roll(4))
        return dataclasses.replace(task, target=target, held_out_labels=0 * task.held_out_labels)

    monkeypatch.setattr(builders, "load_task", load_permuted_task)
    train_on_directories(*image_directories, "method.threshold=0", "trainer.eval_every=6", "out=permuted")
    assert load_weights(tmp_path / "true_labels") == load_weights(tmp_path / "permuted")
    metrics = read_metrics(tmp_path / "permuted")
    assert metrics["target_accuracy"] != read_metrics(tmp_path / "true_labels")["target_accuracy"]
    assert metrics["target_share_error"] == pytest.approx(1 - metrics["target_class_shares"][0])


def test_take_step_does_not_update_the_parameters_that_the_objective_freezes(monkeypatch, image_directories):
    head_changes = []

    def record_head_change(state, settings, take_step=loop.take_step):
        weight, is_adapting = state.network.head[1].weight, state.objective.is_adapting
        previous_weight = weight.detach().clone()
        result = take_step(state, settings)
        if state.monitor.is_primary_model:
            head_changes.append((is_adapting, not torch.equal(weight, previous_weight)))
        return result

    monkeypatch.setattr(loop, "take_step", record_head_change)
    train_on_directories(*image_directories, "method=shot", "method.warmup=0.5")
    assert head_changes == [(False, True)] * 6 + [(True, False)] * 6


def test_non_finite_loss_names_its_term_and_keeps_the_checkpoint(
    tmp_path, monkeypatch, image_directories, capsys
):
    def inject_nan(self, *args, compute_terms=Objective.compute_terms, **kwargs):
        terms = compute_terms(self, *args, **kwargs)
        return terms._replace(critic=terms.critic * torch.nan) if self.step == 7 else terms

    monkeypatch.setattr(Objective, "compute_terms", inject_nan)
    train_on_directories(*image_directories, "trainer.checkpoint_every=5", "out=run", expected_status=2)
    assert "The critic loss became non-finite at step 7" in capsys.readouterr().err
    checkpoint = torch.load(tmp_path / "run" / "checkpoint.pt", weights_only=True)
    assert checkpoint["step"] == 5 and all(value.isfinite().all() for value in checkpoint["network"].values())


@pytest.mark.parametrize(
    "override", ["critic=transport", "critic=adversarial", "critic=geomloss", "method.guide=clusters"]
)
def test_divergence_is_reported_with_every_critic_and_pseudo_labeler(image_directories, capsys, override):
    train_on_directories(
        *image_directories, override, "trainer.lr=1e30", "trainer.optimizer=sgd", expected_status=2
    )
    assert "non-finite" in capsys.readouterr().err


def test_existing_run_is_replaced_only_with_overwrite(tmp_path, image_directories, capsys):
    run, overrides = tmp_path / "run", ["out=run", "method=source_only"]
    train_on_directories(*image_directories, *overrides)
    original_weights = load_weights(run)
    (run / "notes.txt").write_text("user data")
    train_on_directories(*image_directories, *overrides, expected_status=2)
    assert "overwrite=true" in capsys.readouterr().err
    train_on_directories(*image_directories, *overrides, "resume=true", "seed=5", expected_status=2)
    assert "seed=0 (now 5)" in capsys.readouterr().err
    train_on_directories(*image_directories, *overrides, "resume=true")
    assert "already finished" in capsys.readouterr().out
    with FileLock(run / ".lock"):
        train_on_directories(*image_directories, "out=run", "overwrite=true", expected_status=2)
    assert "Another run" in capsys.readouterr().err
    train_on_directories(
        tmp_path / "missing", image_directories[1], "out=run", "overwrite=true", expected_status=2
    )
    assert load_weights(run) == original_weights
    train_on_directories(*image_directories, "out=run", "method=dann", "overwrite=true")
    assert load_weights(run) != original_weights and (run / "notes.txt").read_text() == "user data"


def test_output_directory_with_other_files_is_rejected(tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("user: true")
    run_train("out=.", "overwrite=true", expected_status=2)
    assert "not a mada run" in capsys.readouterr().err
    assert (tmp_path / "config.yaml").read_text() == "user: true"


@pytest.mark.parametrize(
    "overrides", [["critic=margin"], ["critic=transport", "method.guide=clusters"], ["method=dann"]]
)
def test_compute_terms_does_not_synchronize_with_the_device(monkeypatch, image_directories, overrides):
    synchronizations = []

    class SynchronizationRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.__name__.startswith(SYNCHRONIZING_OPERATIONS):
                synchronizations.append(operation)
            return operation(*args, **kwargs or {})

    def record_synchronizations(state, batches, compute_terms=loop.compute_terms):
        with SynchronizationRecorder():
            return compute_terms(state, batches)

    monkeypatch.setattr(loop, "compute_terms", record_synchronizations)
    train_on_directories(*image_directories, *overrides)
    assert not synchronizations
