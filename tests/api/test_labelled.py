"""Training with target labels, and with target classes that the source lacks."""

import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    get_label_names,
    load_directory_task,
    make_blobs,
    read_csv,
    read_metrics,
    train_on_directories,
    write_class_directories,
    write_labels,
)
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import mada
from mada.cli.main import main
from mada.data.errors import DataError
from mada.pseudo_labels.hyperparameters import PSEUDO_LABEL_HYPERPARAMETERS
from mada.pseudo_labels.label_correction import compute_posterior_mean
from mada.scores.accuracy import compute_h_score

SOURCE_LABELS = np.arange(200) % 5


def fit_to_target(target, **options):
    return mada.fit(
        (make_blobs(SOURCE_LABELS), SOURCE_LABELS), target, **{"steps": 120, "verbose": False} | options
    )


def test_posterior_mean_matches_gaussian_process():
    points, probabilities = torch.randn(30, 6), torch.randn(30, 3).softmax(1)
    target_labels = torch.cat([torch.arange(9) % 3, torch.full((21,), -1)])
    prior = 0.5 * probabilities + 0.5 / 3
    process = GaussianProcessRegressor(
        kernels.DotProduct(0, "fixed"), alpha=PSEUDO_LABEL_HYPERPARAMETERS.label_noise_variance
    )
    process.fit(points[:9].double(), torch.eye(3)[target_labels[:9]] - prior[:9])
    assert np.allclose(
        compute_posterior_mean(probabilities, points, target_labels, 0.5),
        prior.numpy() + process.predict(points.double()),
        atol=1e-3,
    )


@pytest.mark.parametrize("settings", [{}, {"method.guide": "model"}], ids=["fitted", "model"])
def test_target_labels_add_class_and_correct_swapped_pseudo_labels(settings):
    cluster_indices = np.arange(180) % 6
    true_labels, target = (
        np.array([0, 1, 2, 3, 4, 7] if settings else [1, 0, 2, 3, 4, 7])[cluster_indices],
        make_blobs(cluster_indices, 1, offset=0.3),
    )
    run = fit_to_target(
        (target, true_labels),
        labelled=(target[:12], true_labels[:12]),
        settings=settings | {"trainer.lr": 0.01},
    )
    assert run.classes == (0, 1, 2, 3, 4, 7) and run.metrics["scored_images"] == 168
    assert run.metrics["target_accuracy"] > 0.9 and run.metrics["labelled"]["images"] == 12


def test_labeled_image_keeps_label_and_is_not_scored(tmp_path, image_directories, capsys):
    red, blue = image_directories[1] / "red" / "0.png", image_directories[1] / "blue" / "0.png"
    first = write_labels(
        "first.csv", [(red, " Green"), (blue, "none of these"), (image_directories[1] / "red" / "1.png", "")]
    )
    write_class_directories(tmp_path / "more", ["bleu"], count=1, seed=77)
    train_on_directories(
        *image_directories, f"data.labelled=[{first},more]", f"data.test={image_directories[1]}", "out=run"
    )
    rows = {row["path"]: row for row in read_csv(tmp_path / "run" / "predictions.csv")}
    assert [(rows[str(path)]["label"], rows[str(path)]["confidence"]) for path in (red, blue)] == [
        ("green", "1.0000"),
        ("(unknown)", "1.0000"),
    ]
    metrics, (out, err) = read_metrics(tmp_path / "run"), capsys.readouterr()
    assert (
        len(rows) == 9
        and metrics["scored_images"] == 7
        and metrics["classes"] == ["bleu", "blue", "green", "red"]
    )
    assert (
        "If you meant 'blue'" in err and "data.unknown=true" in err and "2 labels moved the estimate" in out
    )
    assert main(["report", "run"]) == 0


def test_conflicting_labels_of_duplicate_images_are_rejected(tmp_path, image_directories):
    copy = shutil.copy(image := image_directories[1] / "red" / "0.png", tmp_path / "copy.png")
    write_labels("a.csv", [(image, "red")]), write_labels("b.csv", [(copy, "blue")])
    with pytest.raises(DataError, match=r"0.png in .*a.csv is 'red', but .*copy.png in .*b.csv is 'blue'"):
        load_directory_task(*image_directories, "data.labelled=[a.csv,b.csv]")


def test_label_table_is_read_after_spreadsheet_round_trip(tmp_path):
    source, target = (
        write_class_directories(tmp_path / name, ["007", "=x", "é"], seed=seed)
        for name, seed in [("s", 0), ("t", 99)]
    )
    rows = [
        f"{target / name / '0.png'};{label};é" for name, label in [("007", "7"), ("=x", "'=x"), ("é", "É ")]
    ]
    (tmp_path / "ask.csv").write_text("\r\n".join(["path;label;guess", *rows, ";;", ""]), "utf-8-sig")
    task = load_directory_task(source, target, "data.labelled=ask.csv")
    assert get_label_names(task, task.labelled) == ["007", "=x", "é"] and len(task.classes) == 3


def test_guess_column_is_not_read_as_labels(tmp_path, image_directories):
    (tmp_path / "ask.csv").write_text(
        "path,label,guess\n" + "".join(f"target/red/{n}.png,,red\n" for n in range(3))
    )
    with pytest.raises(DataError, match="holds no labels"):
        load_directory_task(*image_directories, "data.labelled=ask.csv")
    assert load_directory_task(*image_directories, "data.test=ask.csv").test.labels.max() < 0


@pytest.mark.parametrize(
    "settings", [{}, {"method.guide": "model", "method.lift": 1}], ids=["fitted", "model"]
)
def test_unknown_class_is_detected_in_training_prediction_and_onnx(tmp_path, settings):
    true_labels = np.arange(320) % 8
    run = fit_to_target(
        (make_blobs(true_labels, 1, offset=0.3), true_labels),
        out="run",
        settings=settings | {"data.unknown": True},
    )
    assert run.classes == (0, 1, 2, 3, 4, "(unknown)") and run.metrics["target_h_score"] > 0.9
    if settings:
        return
    new_samples = np.r_[make_blobs(np.arange(8), 2, offset=0.3), make_blobs([15], 2, noise=3)]
    assert [label for _, label, _ in mada.Predictor("run").predict(new_samples)] == [
        0,
        1,
        2,
        3,
        4,
        *["(unknown)"] * 4,
    ]
    assert main(["export", "run", "--out", "run.onnx"]) == main(["report", "run"]) == 0
    assert np.allclose(
        onnxruntime.InferenceSession("run.onnx").run(None, {"images": new_samples})[0],
        run.probabilities(new_samples),
        atol=1e-4,
    )
    groups = (tmp_path / "run" / "report.html").read_text().split("<pre>")[1:]
    group_labels = [set(true_labels[list(map(int, group.partition("<")[0].split()))]) for group in groups]
    assert all(len(labels) == 1 for labels in group_labels) and set.union(*group_labels) == {5, 6, 7}


def test_unknown_detection_accepts_closed_set_and_is_suggested_for_open_set(capsys):
    closed_set_metrics = fit_to_target(
        (make_blobs(SOURCE_LABELS % 3, 1, offset=0.3), SOURCE_LABELS % 3), settings={"data.unknown": True}
    ).metrics
    assert closed_set_metrics["target_accuracy"] > 0.97 and "target_h_score" not in closed_set_metrics
    assert fit_to_target(make_blobs(np.arange(320) % 8, 1), steps=20, verbose=True).metrics[
        "unknown_share"
    ] == pytest.approx(3 / 8, abs=0.05)
    assert "add data.unknown=true" in capsys.readouterr().out


def test_unknown_labels_reveal_class_too_small_to_detect():
    true_labels = np.r_[np.arange(285) % 5, [9] * 15]
    offsets = np.where(
        true_labels[:, None] == 9, 0.6 * (make_blobs([0], noise=0) - make_blobs([9], noise=0)), 0
    )
    target, settings = make_blobs(true_labels, 1, noise=0.7) + offsets, {"data.unknown": True}
    with_labels = fit_to_target(
        (target, true_labels), labelled=(target[-2:], ["none of these"] * 2), settings=settings
    )
    assert (
        with_labels.metrics["target_h_score"]
        > 0.9
        > fit_to_target((target, true_labels), settings=settings).metrics["target_h_score"]
    )


def test_h_score_is_harmonic_mean_of_known_and_unknown_accuracy():
    labels, predicted = torch.tensor([0, 0, 1, 2, 2, 2, 2, -1]), torch.tensor([0, 2, 1, 2, 0, 1, 1, 2])
    assert compute_h_score(labels, predicted, 2) == pytest.approx(2 * 0.75 * 0.25 / (0.75 + 0.25))
