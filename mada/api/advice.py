"""A frozen run's advice on fine-tuning."""

import math
import timeit
from collections.abc import Mapping
from typing import Any

import torch

from mada.api.presets import load_preset
from mada.api.schema import RunConfig
from mada.data.task import Task
from mada.models.classifier import Classifier
from mada.models.device import DeviceConfig
from mada.training.hyperparameters import TRAINING_HYPERPARAMETERS

_PRESET = "dinov2_finetune"
_PATCH_SIZE = 14
_PASSES_PER_STEP = 6  # Two batches, each forward and backward, in units of one batch's forward pass.
_PASSES_PER_IMAGE = 3  # Three pseudo-label fits and the head stage, which cost less in int8.
_PRODUCT_SHAPE = 1024, 384, 1536  # The MLP of DINOv2-S on a training batch.


def format_fine_tuning_advice(
    config: RunConfig,
    task: Task,
    classifier: Classifier,
    metrics: Mapping[str, Any],
    device_config: DeviceConfig,
) -> str | None:
    """Suggest ``model=dinov2_finetune`` if that backbone was frozen, and the estimate leaves room to gain."""
    preset, architecture = load_preset("model", _PRESET), classifier.architecture
    if (
        architecture.backbone != preset["model"]["backbone"]
        or not config.model.frozen
        or task.has_synthetic_source
        or metrics["estimated_accuracy"] >= TRAINING_HYPERPARAMETERS.max_accuracy_to_advise_fine_tuning
    ):
        return None
    trainer, token_count = preset["trainer"], (preset["model"]["image_size"] // _PATCH_SIZE) ** 2 + 1
    pass_count = _PASSES_PER_STEP * trainer["steps"] * trainer["batch_size"]
    pass_count += _PASSES_PER_IMAGE * (len(task.source.names) + len(task.unlabelled))
    weight_count = sum(parameter.numel() for parameter in classifier.frozen.parameters())
    minutes = math.ceil(pass_count * token_count * weight_count / _measure_product_rate(device_config) / 60)
    return (
        f"Fine-tuning may pay, most of all where small details tell the classes apart: model={_PRESET} takes "
        f"about {minutes} min here."
    )


def _measure_product_rate(device_config: DeviceConfig) -> float:
    """Return the multiply-adds per second of a matrix product, on the run's device and in its precision."""
    rows, inner, columns = _PRODUCT_SHAPE
    left, right = (
        torch.ones(shape, device=device_config.device) for shape in [(rows, inner), (inner, columns)]
    )
    with device_config.autocast():
        seconds = min(timeit.repeat(lambda: (left @ right)[0, 0].item(), repeat=3, number=1))
    return math.prod(_PRODUCT_SHAPE) / seconds
