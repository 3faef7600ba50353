"""``model.concat_frozen``: a fine-tuned copy of the backbone beside the frozen one."""

import numpy as np
import pytest
import timm
import torch
from helpers import (
    FINE_TUNING_OVERRIDES,
    interrupt_at_step,
    load_weights,
    read_csv,
    read_metrics,
    save_image,
    save_tiny_clip,
    train_on_directories,
    write_labels,
)
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.transforms import v2

import mada
from mada.cli.main import main
from mada.objective.base import Adaptation, Objective
from mada.training import loop

SETTINGS = {"trainer.batch_size": 8, "trainer.device": "cpu", "model.image_size": 16}


def select_weights(run_directory, prefix):
    weights = load_file(run_directory / "model.safetensors")
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def test_fine_tuning_trains_the_copy_and_keeps_the_pretrained_backbone(tmp_path, image_directories):
    pretrained = timm.create_model("test_resnet", num_classes=0).state_dict()
    save_file(pretrained, "pretrained.safetensors")
    train_on_directories(
        *image_directories, *FINE_TUNING_OVERRIDES, "model.weights=pretrained.safetensors", "out=run"
    )
    frozen, fine_tuned = (
        select_weights(tmp_path / "run", f"frozen.{name}.body.") for name in ("pretrained", "fine_tuned")
    )
    assert frozen.keys() == fine_tuned.keys() == pretrained.keys()
    assert all(torch.equal(frozen[key], value) for key, value in pretrained.items())
    assert not torch.equal(fine_tuned["conv1.0.weight"], pretrained["conv1.0.weight"])
    assert read_metrics(tmp_path / "run")["steps"] == 12


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_fine_tuned_run_predicts_reports_and_adapts_again(tmp_path, image_directories, backbone):
    train_on_directories(*image_directories, *FINE_TUNING_OVERRIDES, f"model.backbone={backbone}", "out=run")
    predictor = mada.Predictor("run", "cpu")
    assert (predictor.model.architecture.image_size, predictor.model.frozen.fine_tuned.resized_size) == (
        48,
        32,
    )
    saved = [float(row["confidence"]) for row in read_csv(tmp_path / "run" / "predictions.csv")]
    assert predictor.probabilities(image_directories[1]).max(1) == pytest.approx(saved, abs=2e-3)
    assert main(["report", "run"]) == main(["suggest", "run", "--count", "2", "--out", "ask.csv"]) == 0
    assert (
        main(
            [
                "train",
                "data=folder",
                "data.source=run",
                f"data.target={image_directories[1]}",
                "trainer.steps=4",
                "out=next",
            ]
        )
        == 0
    )
    assert load_weights(tmp_path / "next").keys() == load_weights(tmp_path / "run").keys()


def test_fine_tuned_run_resumes_to_the_same_weights(tmp_path, monkeypatch, image_directories):
    overrides = [*FINE_TUNING_OVERRIDES, "trainer.checkpoint_every=4", "method.threshold=0", "resume=true"]
    train_on_directories(*image_directories, *overrides, "out=whole")
    interrupt_at_step(monkeypatch, 9)
    train_on_directories(*image_directories, *overrides, "out=resumed", expected_status=130)
    train_on_directories(*image_directories, *overrides, "out=resumed")
    assert load_weights(tmp_path / "resumed") == load_weights(tmp_path / "whole")


def test_labeled_images_reach_the_encoder_with_their_own_embeddings_and_labels(
    monkeypatch, tmp_path, image_directories
):
    colors = {"red": (230, 0, 0), "green": (0, 230, 0), "blue": (0, 0, 230)}
    rows = [(save_image(tmp_path / "extra" / f"{name}.png", color), name) for name, color in colors.items()]
    states, draw_batches = [], loop.draw_batches
    monkeypatch.setattr(loop, "draw_batches", lambda state: states.append(state) or draw_batches(state))
    labeled = write_labels("ask.csv", rows)
    train_on_directories(*image_directories, *FINE_TUNING_OVERRIDES, f"data.labelled={labeled}", "out=run")

    state, model = states[0], mada.Predictor("run", "cpu").model
    brightest_channels = state.labelled.samples.read_all().float().mean((2, 3)).argmax(1)
    assert (2 - brightest_channels).tolist() == state.labelled.classes.tolist()  # blue, green, red
    expected = model.frozen.norm(model.frozen.pretrained(state.target.samples.read_all() / 255))
    assert len(expected) == 12
    torch.testing.assert_close(state.frozen_embeddings.target, expected, atol=1e-3, rtol=1e-3)


def test_fine_tuned_text_model_keeps_its_names_and_takes_new_ones(tmp_path, image_directories):
    _, backbone = save_tiny_clip(tmp_path / "clip")
    train_on_directories(*image_directories, "model=siglip_finetune", backbone, "out=run")
    weights = load_file(tmp_path / "run" / "model.safetensors")["names.weights"]
    assert weights.shape == (3, 128) and weights[:, :64].any() and not weights[:, 64:].any()
    overrides = ["data=folder", "data.source=run", f"data.target={image_directories[1]}", "trainer.steps=4"]
    assert main(["train", *overrides, "data.names=[red,green,blue]", "out=renamed"]) == 0
    torch.testing.assert_close(
        load_file(tmp_path / "renamed" / "model.safetensors")["names.weights"][:, 64:], weights[:, 64:]
    )


def write_stripes(directory, count, seed):
    """The class is the direction of the stripes, whose two gray levels are random."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        pixels = np.full((16, 16, 3), rng.integers(0, 40))
        pixels[np.arange(16) % 4 < 2] = rng.integers(215, 256)
        name = ("horizontal", "vertical")[index % 2]
        (directory / name).mkdir(parents=True, exist_ok=True)
        pixels = pixels.transpose(1, 0, 2) if index % 2 else pixels
        Image.fromarray(pixels.astype(np.uint8)).save(directory / name / f"{index}.png")
    return directory


def test_assessment_sees_a_gain_that_frozen_features_cannot(tmp_path):
    """The pretrained encoder's filters are 1 × 1 kernels, so it cannot tell the direction of stripes."""
    convolution = nn.Conv2d(3, 48, 3, padding=1, padding_mode="replicate")
    convolution.weight.data *= torch.tensor([[0, 0, 0], [0, 1, 0], [0, 0, 0]])
    encoder = nn.Sequential(convolution, nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    source, target = write_stripes(tmp_path / "source", 60, 0), write_stripes(tmp_path / "target", 60, 1)
    settings = SETTINGS | {"model.pretrained": True, "trainer.backbone_lr_scale": 10}
    metrics = mada.fit(source, target, model=encoder, steps=150, augment="affine", settings=settings).metrics
    assert metrics["source_only"]["target_accuracy"] < 0.7 and metrics["target_accuracy"] > 0.95
    assert metrics["verdict"] == "helped"
    assert metrics["estimated_accuracy"] > metrics["source_only"]["estimated_accuracy"] + 0.15


def test_fit_draws_a_custom_transform_for_each_sample_at_every_step(image_directories):
    outputs = []

    def crop_image(image):
        outputs.append(v2.RandomResizedCrop(16)(image))
        return outputs[-1]

    def fit_model():
        options = {"model": "small_cnn", "method": "source_only", "steps": 6, "settings": SETTINGS}
        return mada.fit(*image_directories, augment=crop_image, **options).model.network.head[1].weight

    first_weights = fit_model()
    assert len(outputs) == 6 * 8 and len({output.numpy().tobytes() for output in outputs}) > 40
    assert torch.equal(fit_model(), first_weights)


def test_fit_instantiates_a_transform_config(image_directories):
    erase = {"_target_": "torchvision.transforms.v2.RandomErasing", "p": 1.0}
    shrink = {"_target_": "torchvision.transforms.v2.Resize", "size": 8}
    options = {"model": "small_cnn", "steps": 2}
    compose = {"_target_": "torchvision.transforms.v2.Compose", "transforms": [erase]}
    assert (
        mada.fit(*image_directories, settings=SETTINGS | {"data.augment": compose}, **options).metrics[
            "steps"
        ]
        == 2
    )
    with pytest.raises(ValueError, match=r"data.augment returned .* shape \(3, 8, 8\)"):
        mada.fit(
            *image_directories,
            settings=SETTINGS | {"data.augment": compose | {"transforms": [shrink]}},
            **options,
        )


def test_objective_receives_further_views_of_the_same_samples(image_directories):
    calls = []

    class Consistency(Objective):
        view_count, uses_clean_view = 3, True

        def adapt(self, source, target, clean):
            calls.append((target.logits.detach().chunk(3), clean.logits.chunk(3), clean.rows.chunk(3)))
            return Adaptation(uncertainty=torch.stack(target.logits.chunk(3)).var(0).mean())

    mada.fit(
        *image_directories,
        model="small_cnn",
        method=Consistency,
        steps=3,
        settings=SETTINGS | {"model.dropout": 0},
    )
    views, clean_views, indices = calls[-1]
    assert views[0].shape == (8, 3) and not torch.equal(views[0], views[2])
    assert torch.equal(clean_views[0], clean_views[2]) and torch.equal(indices[0], indices[2])
