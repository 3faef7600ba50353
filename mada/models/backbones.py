"""Backbone construction: two small networks that are trained from scratch, and timm's models."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mada.models.clip import OPEN_CLIP_TOWER, create_image_tower, load_image_encoder, read_clip_preprocessing
from mada.models.spec import (
    CUSTOM_BACKBONE,
    FEATURES_BACKBONE,
    Architecture,
    HubModel,
    ModelError,
    ModelSettings,
    format_cause,
)
from mada.models.weights import load_backbone_weights


class _InputFormat(NamedTuple):
    image_size: int
    channels: int


_BUILT_IN_INPUT_FORMATS = {"lenet": _InputFormat(28, 1), "small_cnn": _InputFormat(32, 3)}
_DEFAULT_INPUT_FORMAT = _InputFormat(224, 3)
FROM_SCRATCH = tuple(_BUILT_IN_INPUT_FORMATS)
"""Names of the built-in backbones, which have no pretrained weights."""


def resolve_preprocessing(settings: ModelSettings) -> dict[str, Any]:
    """Return the backbone's input format and hub description, as fields of ``Architecture``."""
    fields = _get_default_preprocessing(settings)
    default_size = fields["image_size"]
    input_size = requested_size = settings.image_size or default_size
    if settings.has_encoder_stage and settings.backbone != CUSTOM_BACKBONE:
        input_size = max(requested_size, settings.frozen_image_size or default_size)
    if settings.library == "open_clip" and not (
        input_size == default_size and (settings.frozen or settings.concat_frozen)
    ):
        raise ModelError(
            f"model.backbone={settings.backbone} runs frozen at model.image_size={default_size}. "
            "To fine-tune it at that size or a smaller one, use model=siglip_finetune."
        )
    fine_tuned_size = requested_size if requested_size < input_size else None
    return fields | {"image_size": input_size, "fine_tuned_image_size": fine_tuned_size}


def _get_default_preprocessing(settings: ModelSettings) -> dict[str, Any]:
    name = settings.backbone
    if settings.library == "open_clip":
        return read_clip_preprocessing(name, settings.weights)
    if name in (*FROM_SCRATCH, FEATURES_BACKBONE, CUSTOM_BACKBONE):
        image_size, channels = _BUILT_IN_INPUT_FORMATS.get(name, _DEFAULT_INPUT_FORMAT)
        fields = {
            "crop": 1.0,
            "interpolation": "bilinear",
            "mean": (0.5,) * channels,
            "std": (0.5,) * channels,
        }
    else:
        config, hub_model = _load_timm_config(name)
        channels, image_size = config.input_size[:2]
        fields = {
            "crop": min(config.crop_pct, 1.0),
            "interpolation": config.interpolation,
            "mean": config.mean,
            "std": config.std,
            "hub_model": hub_model,
        }
        if config.crop_mode in ("squash", "border"):
            fields["crop_mode"] = config.crop_mode
    return {"image_size": image_size, "channels": channels, "crop_mode": "center_or_whole"} | fields


def create_backbone(
    architecture: Architecture, pretrained: bool, weights: Path | None
) -> tuple[nn.Module, int]:
    """Build a backbone without a classification head.

    Parameters
    ----------
    architecture : Architecture
        If it has a ``hub_model``, the hub is contacted only to download weights.
    pretrained : bool
        Whether to download pretrained weights.
    weights : Path or None
        Local weights file, used instead of a download.

    Returns
    -------
    backbone : nn.Module
        Maps normalized images (n, channels, size, size) to embeddings (n, width).
    width : int
    """
    name, hub_model = architecture.backbone, architecture.hub_model
    if architecture.library == "open_clip" and hub_model and (pretrained or weights):
        return load_image_encoder(name, weights, hub_model)
    if hub_model and hub_model[0] == OPEN_CLIP_TOWER:
        return create_image_tower(hub_model[1])
    if name in FROM_SCRATCH:
        if pretrained or weights:
            raise ModelError(
                f"model.backbone={name} has no pretrained weights. "
                "Set model.pretrained=false model.weights=null."
            )
        return (create_lenet(architecture.image_size), 500) if name == "lenet" else (_create_small_cnn(), 128)
    return _create_timm_backbone(architecture, pretrained, weights)


def _create_timm_backbone(
    architecture: Architecture, pretrained: bool, weights: Path | None
) -> tuple[nn.Module, int]:
    import timm  # Slow to import.

    name, hub_model = architecture.backbone, architecture.hub_model
    should_download = pretrained and not weights
    timm_name = hub_model[0] if hub_model else name
    options: dict[str, Any] = {}
    if hub_model and not should_download:
        name = timm_name
        # A model file is untrusted input, and these arguments would make timm read files.
        options = {
            key: value
            for key, value in hub_model[1].items()
            if not key.startswith(("pretrained", "checkpoint"))
        }
    options["num_classes"] = 0
    if _load_timm_config(timm_name)[0].fixed_input_size:
        options["img_size"] = architecture.image_size
    try:
        backbone: Any = timm.create_model(name, pretrained=should_download, **options)
    except Exception as error:  # The hub client, safetensors and torch each raise their own types.
        raise ModelError(
            f"Cannot load the weights for {name} ({format_cause(error)}). "
            "Without a network, give a local file as model.weights=FILE."
        ) from error
    if weights:
        load_backbone_weights(backbone, weights, name)
    return backbone, getattr(backbone, "head_hidden_size", None) or backbone.num_features


@cache
def _load_timm_config(name: str) -> tuple[Any, HubModel | None]:
    """Return timm's ``PretrainedCfg`` and, for an ``hf-hub:`` name, the hub's description of the model."""
    import timm

    if name.startswith(("hf-hub:", "hf_hub:")):
        try:
            config, architecture, arguments = timm.models.load_model_config_from_hf(name.partition(":")[2])
        except Exception as error:  # The hub client raises its own types.
            raise ModelError(
                f"Cannot read {name} as a timm model ({format_cause(error)}). "
                "Check model.backbone and the network connection."
            ) from error
        supported_fields = {
            key: value for key, value in config.items() if key in timm.models.PretrainedCfg.__annotations__
        }
        return timm.models.PretrainedCfg(**supported_fields), (architecture, arguments)
    if not timm.is_model(name):
        raise ModelError(
            f"model.backbone={name} is not lenet, small_cnn, a name in timm.list_models() or "
            "hf-hub:OWNER/NAME."
        )
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg(), None
    except RuntimeError as error:
        tags = ", ".join(timm.list_pretrained(name.partition(".")[0] + ".*"))
        raise ModelError(f"model.backbone={name} has an unknown weight tag. Choose from: {tags}.") from error


class _PooledConv(nn.Conv2d):
    """A convolution followed by 2 × 2 max pooling.

    The channels are zero-padded to a multiple of 8 in between, because torch does not vectorize the pooling
    of the remainder.
    """

    def forward(self, images: Tensor) -> Tensor:
        assert self.bias is not None
        padding = -self.out_channels % 8
        weight = functional.pad(self.weight, (0,) * 7 + (padding,))
        bias = functional.pad(self.bias, (0, padding))
        feature_maps = functional.conv2d(images, weight.to(memory_format=torch.channels_last), bias)
        # Slice with the channels as the last axis, so that the gradient keeps that layout.
        return functional.max_pool2d(feature_maps, 2).movedim(1, -1)[..., : self.out_channels].movedim(-1, 1)

    def _get_name(self) -> str:
        return "_PooledConv"  # Part of the repr, which the feature cache key hashes.


def create_lenet(image_size: int) -> nn.Module:
    """Build a LeNet that maps grayscale images (n, 1, image_size, image_size) to embeddings (n, 500)."""
    feature_map_size = ((image_size - 4) // 2 - 4) // 2
    return nn.Sequential(
        _PooledConv(1, 20, 5),
        nn.ReLU(),
        nn.Conv2d(20, 50, 5),
        nn.MaxPool2d(2),
        nn.Dropout2d(0.5),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(50 * feature_map_size**2, 500),
        nn.ReLU(),
    )


def _create_small_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for in_channels, out_channels in [(3, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False), nn.MaxPool2d(2)]
        layers += [nn.BatchNorm2d(out_channels), nn.ReLU()]
    layers += [nn.Conv2d(128, 128, 3, padding=1, bias=False), nn.BatchNorm2d(128), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
