"""Loads a backbone's weights from a file, in the layouts that training scripts save."""

import pickle
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from mada.models.spec import ModelError

_ERROR_HINT = "Check model.backbone."


def load_backbone_weights(backbone: nn.Module, path: Path, name: str) -> None:
    """Load weights that may be nested in dictionaries and have a key prefix.

    Parameters
    ----------
    backbone : nn.Module
    path : Path
        A safetensors file, or a torch file that holds no code.
    name : str
        The backbone's name, for error messages.

    Raises
    ------
    ModelError
        If the file is unreadable, lacks a weight of the backbone, or has a layer that the backbone lacks.
    """
    tensors = _flatten_tensors(_read_weights_file(path))
    expected_keys = backbone.state_dict().keys()
    prefix = _find_key_prefix(tensors, expected_keys)
    weights = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
    try:
        # timm's conversion of other projects' key names, and of position embeddings for another image size.
        if convert := getattr(sys.modules[type(backbone).__module__], "checkpoint_filter_fn", None):
            weights = convert(weights, backbone)
        missing_keys, unexpected_keys = backbone.load_state_dict(weights, strict=False)
    except Exception as error:  # The conversions raise many types.
        raise ModelError(
            f"{path} does not fit {name} ({' '.join(str(error).split())[:200]}). {_ERROR_HINT}"
        ) from error
    if missing_keys:
        raise ModelError(
            f"{path} lacks {len(missing_keys)} of the weights of {name}, such as {missing_keys[0]}. "
            f"{_ERROR_HINT}"
        )
    body_modules = {key.partition(".")[0] for key in expected_keys} - {"head"}
    for key in unexpected_keys:
        if key.partition(".")[0] in body_modules and "index" not in key and "mask" not in key:
            raise ModelError(f"{path} holds a larger network than {name}: it has {key}. {_ERROR_HINT}")


def _find_key_prefix(keys: Collection[str], expected_keys: Collection[str]) -> str:
    """Return the dotted prefix under which the most ``expected_keys`` occur. The first one wins a tie."""
    prefix_counts = Counter(
        key[:start]
        for key in keys
        for start in [0, *(index + 1 for index, character in enumerate(key) if character == ".")]
        if key[start:] in expected_keys
    )
    return prefix_counts.most_common(1)[0][0] if prefix_counts else ""


def _read_weights_file(path: Path) -> Any:
    if not path.is_file():
        raise ModelError(f"model.weights: there is no file {path}.")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, SafetensorError) as error:
        raise ModelError(
            f"{path} is damaged, or holds code as well as weights. Save only the tensors: "
            "torch.save(model.state_dict(), FILE)."
        ) from error


def _flatten_tensors(content: Any, prefix: str = "") -> dict[str, Tensor]:
    """Collect every tensor of nested dictionaries under its dotted key."""
    if isinstance(content, Mapping):
        return {
            name: tensor
            for key, child in content.items()
            for name, tensor in _flatten_tensors(child, f"{prefix}{key}.").items()
        }
    return {prefix.removesuffix("."): content} if isinstance(content, Tensor) else {}
