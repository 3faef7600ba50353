"""Synthetic inputs and command runners that several test modules use."""

import csv
import json
import resource
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from mada.api.config import resolve_config
from mada.cli.compose import ConfigComposer
from mada.cli.main import main
from mada.cli.overrides import escape_override
from mada.critics import ClassBudget, Source, Target
from mada.data.datasets.inventory import mask_source_duplicates
from mada.data.datasets.load import load_task
from mada.data.datasets.target_labels import attach_target_labels
from mada.data.images.file_store import FeatureExtractor
from mada.data.images.image_format import ImageFormat
from mada.data.settings import DataSettings
from mada.training import loop
from mada.training.features import extract_task_features

COLORS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
SHORT_RUN_OVERRIDES = [
    "trainer.steps=12",
    "trainer.batch_size=8",
    "trainer.eval_every=12",
    "trainer.device=cpu",
]
FINE_TUNING_OVERRIDES = [
    "model=timm",
    "model.backbone=test_resnet",
    "model.pretrained=false",
    "model.concat_frozen=true",
    "model.image_size=32",
    "model.frozen_image_size=48",
    "method.guide=clusters",
    "method.centre=true",
    "data.augment=strong",
    "trainer.precision=fp32",
]


def save_image(path, color=(200, 40, 40), size=(20, 20), seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(seed).normal(0, 15, (size[1], size[0], 3))
    Image.fromarray((noise + color).clip(0, 255).astype(np.uint8)).save(path)
    return path


def write_class_directories(root, classes=COLORS, count=3, suffix=".png", seed=0):
    """Write one directory of images for each class. A class that is named after a color has that color."""
    for class_index, name in enumerate(classes):
        for image_index in range(count):
            color = COLORS.get(name, (60 * class_index % 256,) * 3)
            save_image(
                root / name / f"{image_index}{suffix}", color, seed=seed + 10 * class_index + image_index
            )
    return root


def run_train(*overrides, expected_status=0):
    assert main(["train", *SHORT_RUN_OVERRIDES, *map(str, overrides)]) == expected_status


def make_directory_overrides(source, target):
    return [
        "data=folder",
        f"data.source={source}",
        f"data.target={target}",
        "model=small_cnn",
        "model.image_size=16",
    ]


def train_on_directories(source, target, *overrides, expected_status=0):
    run_train(*make_directory_overrides(source, target), *overrides, expected_status=expected_status)


def load_weights(run_directory):
    tensors = load_file(run_directory / "model.safetensors")
    return {name: value.tolist() for name, value in tensors.items() if not name.startswith("summary.")}


def interrupt_at_step(monkeypatch, step):
    original = loop.draw_batches

    def draw_batches(state):
        if state.step == step:
            monkeypatch.setattr(loop, "draw_batches", original)
            raise KeyboardInterrupt
        return original(state)

    monkeypatch.setattr(loop, "draw_batches", draw_batches)


def record_steps(monkeypatch):
    """Return a list that receives the index of each training step."""
    original, steps = loop.draw_batches, []
    monkeypatch.setattr(loop, "draw_batches", lambda state: steps.append(state.step) or original(state))
    return steps


def run_cli_and_exit(overrides, max_file_size=None):
    """Run the command as a child process's target, with an optional file size limit in bytes."""
    if max_file_size:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
    with Path("stderr.txt").open("w") as sys.stderr:
        status = main(overrides)
    sys.stderr = sys.__stderr__
    sys.exit(status)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_losses(run_directory):
    curves = json.loads((run_directory / "history.json").read_bytes())["curves"]
    return [value for name, curve in sorted(curves.items()) if name.startswith("loss/") for _, value in curve]


def read_metrics(run_directory):
    return json.loads((run_directory / "metrics.json").read_text())


def make_clusters(labels, classes=3, width=8, noise=0.1):
    """Return features around one axis for each class, and the logits of a correct classifier."""
    features = 3 * torch.eye(classes, width)[labels] + noise * torch.randn(len(labels), width)
    return features, 2 * features[:, :classes]


def make_shifted_batches(target_counts=(48, 6, 6)):
    """Return a balanced source batch, and a target batch that differs from it by label shift only."""
    labels = torch.arange(3).repeat(20)
    target = torch.arange(3).repeat_interleave(torch.tensor(target_counts))
    return Source(*make_clusters(labels), labels), Target(*make_clusters(target))


def make_class_budget(relaxation, beta, budget):
    return ClassBudget(relaxation, torch.tensor(beta), torch.full((3,), 1 / 3), torch.tensor(budget))


def compose_config(*overrides):
    return resolve_config(
        ConfigComposer().compose_dict([escape_override(str(override), sweep=False) for override in overrides])
    ).to_dict()


def load_configured_task(*overrides):
    """Load the task that ``overrides`` describe, with 16-pixel images."""
    config = compose_config(*overrides)
    image_task = load_task(
        DataSettings(**config["data"]), ImageFormat(16, 3, 1.0, "bilinear"), config["seed"]
    )
    task = extract_task_features(image_task, FeatureExtractor())
    return attach_target_labels(
        mask_source_duplicates(task, image_task) if config["data"]["name"] == "folder" else task
    )


def load_directory_task(source, target, *overrides):
    return load_configured_task("data=folder", f"data.source={source}", f"data.target={target}", *overrides)


def get_label_names(task, split):
    return [task.classes[label] if label >= 0 else None for label in split.labels.tolist()]


def make_blobs(labels, seed=0, width=48, noise=0.5, offset=0.0):
    """Return features around a random center for each class. ``seed`` changes only the noise."""
    centers = np.random.default_rng(0).normal(size=(21, width))
    points = centers[labels] + noise * np.random.default_rng(seed + 1).normal(size=(len(labels), width))
    return (points + offset * centers[20]).astype(np.float32)


def write_labels(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    return path


def save_features(path, labels, **options):
    np.savez(path, X=make_blobs(labels, **options), y=labels)


def fill_weights(module):
    """Return a state dict whose values come from NumPy, so that they are equal on every platform."""
    generator, state = np.random.default_rng(0), module.state_dict()
    for name, tensor in sorted(state.items()):
        if tensor.ndim > 1:
            values = generator.uniform(-1, 1, tensor.shape) * (3 / tensor[0].numel()) ** 0.5
            state[name] = torch.from_numpy(values).float()
        elif tensor.ndim == 1 and (name.endswith("bias") or len(tensor.unique()) > 1):
            state[name] = torch.zeros_like(tensor)
    return state


def save_tiny_clip(directory, vision_config=None):
    """Write an untrained open_clip model, and return the overrides that select it."""
    import open_clip

    default_vision_config = {"image_size": 16, "layers": 1, "width": 32, "head_width": 16, "patch_size": 8}
    config = {
        "embed_dim": 64,
        "vision_cfg": vision_config or default_vision_config,
        "text_cfg": {"context_length": 16, "width": 8, "heads": 1, "layers": 1},
    }
    directory.mkdir()
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(fill_weights(open_clip.CLIP(**config)), directory / "open_clip_model.safetensors")
    return ["model=siglip", f"model.backbone='local-dir:{directory}'"]


def write_reference_inputs(directory):
    """Write the synthetic images, features and labels that the seeded references and saved runs use."""
    write_class_directories(directory / "source", count=5)
    write_class_directories(directory / "target", count=5, seed=1000)
    write_labels(directory / "image_labels.csv", [(directory / "target" / "red" / "0.png", "red")])
    labels = np.arange(240) % 4
    target_labels = np.arange(4).repeat([90, 50, 30, 10])
    save_features(directory / "source.npz", labels, width=16, noise=1.0)
    save_features(directory / "target.npz", target_labels, seed=1, width=16, noise=1.3, offset=0.8)
    write_labels(directory / "labels.csv", [(index, target_labels[index]) for index in range(0, 180, 25)])
    open_labels = np.r_[labels[:120], [9] * 60]
    save_features(directory / "open_source.npz", labels, noise=0.6)
    save_features(directory / "open_target.npz", open_labels, seed=1, noise=0.6, offset=0.3)
