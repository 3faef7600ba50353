"""open_clip models, which embed images and text in one space. Only training needs the text encoder."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cache, lru_cache
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from mada.models.spec import HubModel, ModelError, format_cause

OPEN_CLIP_TOWER = "open_clip"
"""The name in a ``HubModel`` of an image encoder that timm cannot build without open_clip."""
_CROP_MODES = {"squash": "squash", "longest": "border"}
_MINIMAL_TEXT_CONFIG = {"context_length": 1, "vocab_size": 2, "width": 4, "heads": 1, "layers": 1}
_TEXT_BATCH_SIZE = 64
_INSTALL_HINT = "Install the clip extra: pip install open_clip_torch transformers"


class _ModelSource(NamedTuple):
    """The key of the in-process caches. It changes if the weights file is saved again."""

    name: str
    weights: Path | None
    modification_time: int | None = None

    @classmethod
    def from_settings(cls, name: str, weights: Path | None) -> Self:
        if weights and not weights.is_file():
            raise ModelError(f"model.weights: there is no file {weights}.")
        return cls(name, weights, weights.stat().st_mtime_ns if weights else None)


def read_clip_preprocessing(name: str, weights: Path | None) -> dict[str, Any]:
    """Return a model's input format and hub description, as fields of ``Architecture``."""
    model, config = _load_model(_ModelSource.from_settings(name, weights))
    preprocessing = _import_open_clip().get_model_preprocess_cfg(model)
    vision_config = config["vision_cfg"]
    hub_model: HubModel
    if vision_config.get("timm_proj") == "none" and vision_config.get("timm_pool") in ("map", "avg", "token"):
        options = {
            "global_pool": vision_config["timm_pool"],
            **(vision_config.get("timm_model_kwargs") or {}),
        }
        hub_model = vision_config["timm_model_name"], options
    else:
        hub_model = (
            OPEN_CLIP_TOWER,
            {key: config.get(key) for key in ("embed_dim", "vision_cfg", "quick_gelu")},
        )
    image_size = preprocessing["size"]
    return {
        "image_size": image_size if isinstance(image_size, int) else image_size[0],
        "channels": 3,
        "crop": 1.0,
        "crop_mode": _CROP_MODES.get(preprocessing.get("resize_mode"), "center_or_whole"),
        "hub_model": hub_model,
    } | {key: preprocessing[key] for key in ("interpolation", "mean", "std")}


def load_image_encoder(name: str, weights: Path | None, hub_model: HubModel) -> tuple[nn.Module, int]:
    """Return a copy of the pretrained image encoder, and the width of its embeddings."""
    model, config = _load_model(_ModelSource.from_settings(name, weights))
    tower = deepcopy(model.visual)
    tower.output_tokens = False  # CoCa and MaMMUT also return the patch tokens, for their text decoders.
    return tower if hub_model[0] == OPEN_CLIP_TOWER else tower.trunk, config["embed_dim"]


def create_image_tower(config: dict[str, Any]) -> tuple[nn.Module, int]:
    """Build an untrained image encoder for a model file's weights, and return it with its width.

    A model file is untrusted input, so no file that ``config`` names is read.
    """
    vision_config = {key: value for key, value in config["vision_cfg"].items() if key != "timm_model_kwargs"}
    vision_config |= {"timm_model_pretrained": False, "output_tokens": False}
    model = _import_open_clip().CLIP(
        config["embed_dim"], vision_config, _MINIMAL_TEXT_CONFIG, quick_gelu=bool(config["quick_gelu"])
    )
    return model.visual, config["embed_dim"]


def embed_sentences(name: str, weights: Path | None, sentences: Sequence[str]) -> Tensor:
    """Embed text with an open_clip model.

    Parameters
    ----------
    name : str
        ``hf-hub:OWNER/NAME``, ``local-dir:DIRECTORY`` or ``NAME.TAG``.
    weights : Path or None
        Local weights file, used instead of the weights that ``name`` selects.
    sentences : sequence of str

    Returns
    -------
    Tensor of shape (len(sentences), width)
        Rows of unit norm.
    """
    source = _ModelSource.from_settings(name, weights)
    batches = batched(sentences, _TEXT_BATCH_SIZE, strict=False)
    return torch.cat([_embed_text_batch(source, batch) for batch in batches])


@cache
@torch.no_grad()
def _embed_text_batch(source: _ModelSource, sentences: tuple[str, ...]) -> Tensor:
    try:
        tokens = _load_tokenizer(source)(list(sentences))
    except Exception as error:  # transformers and the hub client raise their own types.
        raise ModelError(
            f"Cannot load the tokenizer of {source.name} ({format_cause(error)}). {_INSTALL_HINT}"
        ) from error
    return _load_model(source)[0].encode_text(tokens, normalize=True)


@cache
def _load_tokenizer(source: _ModelSource) -> Any:
    options = {}
    text_config = _load_model(source)[1].get("text_cfg") or {}  # MaMMUT has only a multimodal_cfg.
    if text_config.get("hf_tokenizer_name", "").startswith("timm/"):
        from transformers import PretrainedConfig

        # These repositories have no config.json, and a mirror of the hub fails the request for one.
        options["config"] = PretrainedConfig()
    return _import_open_clip().get_tokenizer(_parse_model_name(source.name)[0], **options)


def _parse_model_name(name: str) -> tuple[str, str | None]:
    """Split ``ViT-B-32.laion2b_s34b_b79k`` into architecture and tag. A ``SCHEME:PATH`` name has no tag."""
    if ":" in name:
        return name, None
    architecture, _, tag = name.partition(".")
    return architecture, tag or None


@lru_cache(1)
def _load_model(source: _ModelSource) -> tuple[Any, dict[str, Any]]:
    """Return the model and its config. The tag sets the preprocessing and the activation, also for a file."""
    open_clip = _import_open_clip()
    architecture, tag = _parse_model_name(source.name)
    tag_config = open_clip.get_pretrained_cfg(architecture, tag) if tag else {}
    try:
        if tag and not tag_config:
            raise LookupError(f"unknown tag {tag}")
        with torch.random.fork_rng(devices=[]), _suppress_random_weights_warning():
            model = open_clip.create_model(
                architecture,
                None if source.weights else tag,
                load_weights=not source.weights,
                require_pretrained=not source.weights,
                pretrained_text=False,
                force_quick_gelu=tag_config.get("quick_gelu", False),
                force_preprocess_cfg=tag_config,
            )
        config = open_clip.get_model_config(architecture)
    except Exception as error:  # The hub client, safetensors and torch each raise their own types.
        raise ModelError(
            f"open_clip cannot load {source.name} ({format_cause(error)}). Give model.backbone as "
            "hf-hub:OWNER/NAME, local-dir:DIRECTORY, or NAME.TAG from open_clip.list_pretrained()."
        ) from error
    if isinstance(model, open_clip.CoCa) and config["vision_cfg"].get("timm_model_name"):
        raise ModelError(
            f"{source.name} pools its tokens outside its image tower. Choose another model.backbone."
        )
    if source.weights:  # create_model ignores a file for an hf-hub: or local-dir: name.
        try:
            open_clip.load_checkpoint(model, str(source.weights))
        except Exception as error:  # safetensors, torch and the key conversions raise many types.
            raise ModelError(
                f"{source.weights} does not fit {source.name} ({format_cause(error)}). "
                "model.weights must hold the state dict of both the image and the text encoder."
            ) from error
    return model.eval(), config | ({"quick_gelu": True} if tag_config.get("quick_gelu") else {})


@contextmanager
def _suppress_random_weights_warning() -> Iterator[None]:
    """Drop open_clip's warning about a model that is created first and then loaded from a file."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "initialized randomly" not in record.getMessage()

    logger = logging.getLogger("open_clip.factory")
    logger.addFilter(is_relevant)
    try:
        yield
    finally:
        logger.removeFilter(is_relevant)


def _import_open_clip() -> Any:
    try:
        import open_clip
    except ImportError as error:
        raise ModelError(f"This model needs open_clip. {_INSTALL_HINT}") from error
    return open_clip
