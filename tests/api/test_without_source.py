"""Training without source images: from a saved run, or from class names."""

import json
import shutil
import sys

import numpy as np
import open_clip
import pytest
import torch
from helpers import (
    compose_config,
    interrupt_at_step,
    load_weights,
    make_blobs,
    read_csv,
    read_metrics,
    run_train,
    train_on_directories,
    write_labels,
)
from safetensors.torch import save_file
from sklearn.metrics import cohen_kappa_score

import mada
from mada.cli.main import main
from mada.data.readers.class_names import parse_class_names
from mada.models import clip
from mada.models.class_gaussians import fit_class_gaussians
from mada.pseudo_labels.embeddings import DomainEmbeddings, TargetSupervision
from mada.pseudo_labels.solver import PseudoLabelSolver
from mada.pseudo_labels.zero_shot import ZeroShotClassifier

LABELS = np.arange(300) % 6
FIT_OPTIONS = {"steps": 100, "verbose": False}


def test_class_gaussians_match_moments_and_hide_single_sample():
    labels = torch.cat([torch.arange(2000) % 2, torch.tensor([2])])
    points = torch.randn(2001, 4) @ torch.randn(4, 4) + 5 * torch.eye(4)[labels]
    gaussians = fit_class_gaussians(
        points, labels, (torch.eye(4), torch.zeros(4)), torch.tensor([True, True, True, False])
    )
    samples, classes = gaussians.sample_embeddings(4000)
    assert classes.unique().tolist() == [0, 1, 2] and (gaussians.means[2] - points[-1]).norm() > 0.5
    assert torch.allclose(samples[classes == 1].mean(0), points[labels == 1].mean(0), atol=1e-4)
    expected_covariance = points[labels == 1].T.cov()
    assert (samples[classes == 1].T.cov() - expected_covariance).norm() < 0.1 * expected_covariance.norm()


def test_adapting_saved_run_keeps_every_class():
    mada.fit(
        (make_blobs(LABELS), LABELS), make_blobs(LABELS[:9]), method="source_only", out="first", **FIT_OPTIONS
    )
    partial_labels = np.r_[LABELS[:90] % 2, [9] * 30]
    target = make_blobs(partial_labels, 1, offset=0.5)
    mada.fit("first", target, (target[-3:], partial_labels[-3:]), out="second", **FIT_OPTIONS)
    all_labels = np.r_[LABELS, [9] * 50]
    last = mada.fit(
        "second/model.safetensors", (make_blobs(all_labels, 2, offset=-2), all_labels), **FIT_OPTIONS
    )
    assert last.classes == (0, 1, 2, 3, 4, 5, 9) and last.metrics["target_worst_class_accuracy"] > 0.9


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.frozen=true"],
        [],
        ["model=resnet18", "model.pretrained=false", "model.image_size=32", "model.trained_blocks=1"],
    ],
    ids=["frozen", "scratch", "tuned"],
)
def test_saved_run_adapts_after_source_images_are_deleted(
    tmp_path, image_directories, monkeypatch, overrides
):
    train_on_directories(*image_directories, *overrides, "out=first")
    shutil.rmtree(image_directories[0]), shutil.rmtree(tmp_path / "cache")
    labelled = write_labels("ask.csv", [(image_directories[1] / "red" / "0.png", "red")])
    adapt_overrides = [
        "data.source=first",
        f"data.target={image_directories[1]}",
        f"data.labelled={labelled}",
        "trainer.checkpoint_every=4",
    ]
    run_train(*adapt_overrides, "out=second")
    assert len(list(mada.Predictor("second").predict(image_directories[1]))) == 9
    assert read_metrics(tmp_path / "second")["scored_images"] == 8
    if not overrides:
        run_train(*adapt_overrides, "model=lenet", expected_status=2)
        interrupt_at_step(monkeypatch, 6)
        run_train(*adapt_overrides, "out=third", expected_status=130)
        run_train(*adapt_overrides, "out=third", "resume=true")
        assert (
            load_weights(tmp_path / "third")
            == load_weights(tmp_path / "second")
            != load_weights(tmp_path / "first")
        )


def test_shot_keeps_head_frozen():
    first = mada.fit(
        (make_blobs(LABELS), LABELS), make_blobs(LABELS[:9]), method="source_only", out="first", **FIT_OPTIONS
    )
    shot = mada.fit(
        "first",
        (make_blobs(LABELS, 1, offset=2), LABELS),
        method="shot",
        settings={"method.warmup": 0},
        **FIT_OPTIONS,
    )
    old, new = first.model.network, shot.model.network
    assert torch.equal(old.head[1].weight, new.head[1].weight) and not torch.equal(
        old.projection.weight, new.projection.weight
    )
    assert shot.metrics["target_accuracy"] > 0.95


def test_zero_shot_trust_equals_source_kappa():
    source, labels = torch.from_numpy(make_blobs(LABELS, noise=3)), torch.from_numpy(LABELS)
    names = ZeroShotClassifier.from_head(
        torch.from_numpy(make_blobs([0, 1, 2, 3, 5, 4], noise=0)), torch.zeros(6)
    )
    predicted, trust = (
        names.predict_probabilities(source).argmax(1),
        names.estimate_trust(source, labels).trust,
    )
    assert np.allclose(
        trust, [0.95 * max(0, cohen_kappa_score(labels == k, predicted == k)) for k in range(6)], atol=1e-5
    )


def test_zero_shot_classifier_affects_pseudo_labels_only_if_correct():
    labels = torch.from_numpy(LABELS % 2)
    sign = 2.0 * labels[:, None] - 1
    source = torch.cat([0.5 * sign, 3 * sign, 0 * sign], 1) + 0.2 * torch.randn(300, 3)
    target = torch.cat([0.5 * sign, 0.5 * torch.randn(300, 1), 0 * sign], 1) + 0.2 * torch.randn(300, 3)

    def compute_pseudo_labels(direction):
        names = direction and ZeroShotClassifier.from_head(
            torch.tensor([[-9.0, 0, 0], [9, 0, 0]]) * direction, torch.zeros(2)
        ).estimate_trust(source, labels)
        return PseudoLabelSolver(use_clusters=False, neighbor_weight=0)(
            DomainEmbeddings(source, labels, target, None, 2, supervision=TargetSupervision(zero_shot=names))
        ).classes

    assert torch.equal(compute_pseudo_labels(-1), compute_pseudo_labels(None))
    assert (
        (compute_pseudo_labels(1) == labels).float().mean()
        > 0.9
        > (compute_pseudo_labels(None) == labels).float().mean()
    )


@pytest.mark.parametrize(
    "value",
    [
        "{cat: a small, furry pet,phrase:a drawing of {}}",
        "{cat:'a small, furry pet', phrase:'a drawing of {}'}",
        "['cat: a small, furry pet',dog,a drawing of {}]",
        "names.txt",
    ],
)
def test_class_names_accept_descriptions_and_prompt_template(tmp_path, value):
    (tmp_path / "names.txt").write_text("cat: a small, furry pet\r\n\r\na drawing of {}\r\n", "utf-8-sig")
    names = parse_class_names(compose_config("data=folder", f"data.names={value}")["data"]["names"])
    assert [names.format_prompt(name) for name in ("cat", "big_dog")] == [
        "a drawing of a small, furry pet",
        "a drawing of big dog",
    ]


@pytest.fixture(params=["tower", "timm"])
def tiny_clip(request, tmp_path):
    vision = {"image_size": 16, "layers": 1, "width": 32, "head_width": 16, "patch_size": 8}
    if request.param == "timm":
        vision = {"image_size": 160, "timm_model_name": "test_vit", "timm_pool": "avg", "timm_proj": "none"}
    config = {
        "embed_dim": 64,
        "vision_cfg": vision,
        "text_cfg": {"context_length": 16, "width": 8, "heads": 1, "layers": 1},
    }
    (directory := tmp_path / "clip").mkdir()
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CLIP(**config).state_dict(), directory / "open_clip_model.safetensors")
    return request.param, ["model=siglip", f"model.backbone='local-dir:{directory}'"]


def test_class_names_train_model_that_needs_no_text_encoder(
    tmp_path, image_directories, tiny_clip, monkeypatch, capsys
):
    (vision_tower, overrides), target = tiny_clip, f"data.target={image_directories[1]}"
    run_train(*overrides, f"data.source={image_directories[0]}", target, "out=both")
    run_train(*overrides, "data.names=[red,green,blue,pink]", target, "out=alone")
    run_train(
        *overrides,
        "data.names={rde:a colour}",
        f"data.source={image_directories[0]}",
        target,
        expected_status=2,
    )
    assert (
        len(read_metrics(tmp_path / "both")["name_trust"]) == 3 and "describes rde" in capsys.readouterr().err
    )
    shutil.rmtree(tmp_path / "clip"), shutil.rmtree(tmp_path / "cache"), clip._load_model.cache_clear()
    if vision_tower == "timm":
        monkeypatch.setitem(sys.modules, "open_clip", None)
    assert main(["predict", "alone", "target", "--out", "again.csv"]) == 0
    assert read_csv(tmp_path / "again.csv") == read_csv(tmp_path / "alone" / "predictions.csv")
    run_train("data.source=both", target, "out=next")
    assert not any("token_embedding" in name for name in load_weights(tmp_path / "next"))


def test_class_names_error_names_missing_library_or_model(image_directories, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "open_clip", None)
    run_train("model=siglip", "data.names=[a,b]", f"data.target={image_directories[1]}", expected_status=2)
    assert "pip install open_clip_torch" in capsys.readouterr().err
    run_train("data.names=[a,b]", f"data.target={image_directories[1]}", expected_status=2)
    assert "Add model=siglip" in capsys.readouterr().err
