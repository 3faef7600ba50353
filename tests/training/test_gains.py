"""Adaptation must outperform source-only training, through the command line, in each training mode."""

import numpy as np
import pytest
import timm
import torch
from helpers import read_csv, read_metrics, run_train
from PIL import Image
from safetensors.torch import load_file, save_file

from mada import Predictor
from mada.runs.formats import read_json

CLASS_COLORS = np.array([(180, 60, 60), (60, 180, 60), (60, 60, 180), (170, 170, 50)])


def compare_methods(tmp_path, *overrides):
    """Return the balanced accuracies of `source_only` and of `mada`."""
    methods = ("source_only", "mada")
    for method in methods:
        run_train(*overrides, "trainer.eval_every=1000", f"method={method}", f"out={method}")
    return [read_metrics(tmp_path / method)["target_balanced_accuracy"] for method in methods]


def write_square_images(root, colors, class_sizes, seed):
    """Write images of a square in the class's color, at a random position on a noisy gray background."""
    rng = np.random.default_rng(seed)
    for label, (color, class_size) in enumerate(zip(colors, class_sizes, strict=True)):
        (root / str(label)).mkdir(parents=True)
        for index in range(class_size):
            image, (top, left) = np.full((32, 32, 3), 120.0), rng.integers(2, 10, 2)
            image[top : top + 20, left : left + 20] = color + rng.normal(0, 8, 3)
            image = (image + rng.normal(0, 10, image.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(image).save(root / str(label) / f"{index}.png")
    return root


def test_adaptation_from_scratch_improves_accuracy(tmp_path):
    overrides = ["trainer.steps=600", "trainer.batch_size=32", "trainer.threads=1"]
    source_only_accuracy, adapted_accuracy = compare_methods(tmp_path, *overrides)
    assert adapted_accuracy > source_only_accuracy + 0.05


def test_adaptation_on_a_frozen_backbone_improves_accuracy_and_saves_its_offset(tmp_path):
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "vit.safetensors")
    source = write_square_images(tmp_path / "source", CLASS_COLORS, [20] * 4, 0)
    target = write_square_images(tmp_path / "target", 0.6 * CLASS_COLORS + (40, 20, 0), [30, 20, 15, 15], 1)
    overrides = ["data=folder", f"data.source={source}", f"data.target={target}"]
    overrides += ["model.backbone=test_vit", "model.weights=vit.safetensors", "model.image_size=32"]
    overrides += ["trainer.steps=150", "trainer.batch_size=32"]
    source_only_accuracy, adapted_accuracy = compare_methods(tmp_path, *overrides)
    assert adapted_accuracy > source_only_accuracy + 0.08

    predictor = Predictor("mada")
    assert predictor.model.network.offset.any() and not Predictor("source_only").model.network.offset.any()
    for row in read_csv(tmp_path / "mada" / "predictions.csv")[::10]:
        (prediction,) = predictor.predict(row["path"])
        assert prediction.label == row["label"]
        assert prediction.confidence == pytest.approx(float(row["confidence"]), abs=1e-3)


def test_color_augmentation_keeps_accuracy_where_color_defines_the_class(tmp_path):
    source = write_square_images(tmp_path / "source", CLASS_COLORS, [20] * 4, 0)
    target = write_square_images(tmp_path / "target", 0.9 * CLASS_COLORS + (20, 5, 0), [40, 20, 12, 8], 1)
    overrides = ["data=folder", f"data.source={source}", f"data.target={target}", "model=small_cnn"]
    overrides += ["model.image_size=16", "trainer.steps=120", "trainer.batch_size=32"]
    assert min(compare_methods(tmp_path, *overrides)) > 0.95
    assert "affine_colour" in (tmp_path / "mada" / "config.yaml").read_text()


def test_fine_tuning_starts_from_the_frozen_solution_and_updates_only_the_last_blocks(tmp_path):
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "net.safetensors")
    source = write_square_images(tmp_path / "source", CLASS_COLORS, [8] * 4, 0)
    overrides = ["data=folder", f"data.source={source}", f"data.target={source}"]
    overrides += ["model=timm", "model.image_size=32", "model.backbone=test_resnet"]
    overrides += ["model.weights=net.safetensors", "model.trained_blocks=2"]
    overrides += ["model.frozen_image_size=32", "model.batch_norm=frozen", "data.augment=crop"]
    overrides += [
        "trainer.precision=fp32",
        "trainer.steps=40",
        "trainer.eval_every=40",
        "trainer.log_every=2",
    ]
    run_train(*overrides, "out=warm_start")
    run_train(*overrides, "trainer.frozen_start=false", "out=cold_start")
    warm_start_loss, cold_start_loss = (
        read_json(tmp_path / name / "history.json")["curves"]["loss/source"][0][1]
        for name in ("warm_start", "cold_start")
    )
    assert warm_start_loss < cold_start_loss

    model, initial_weights = Predictor("warm_start", "cpu").model, load_file(tmp_path / "net.safetensors")
    for name, value in model.frozen.fine_tuned.body.named_parameters():
        assert torch.equal(value, initial_weights[name]) != name.startswith(("layer3", "layer4"))
