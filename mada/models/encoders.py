"""Modules that map inputs to embeddings: a named backbone, a user's module, or a standardization.

The feature cache key hashes a frozen encoder's ``repr``. Each class therefore fixes its displayed name in
``_get_name``. Changing a child's name or ``extra_repr`` invalidates every cached embedding.
"""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mada.models.backbones import create_backbone
from mada.models.hyperparameters import CLASS_GAUSSIAN_HYPERPARAMETERS
from mada.models.spec import Architecture, ModelError, truncate_message

_NORM_LAYER_TYPES = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_MAX_SOURCE_Z_SCORE = 10
_COLUMN_CHUNK_SIZE = 32


class Backbone(nn.Module):
    """A named backbone with its input normalization.

    The parameters are those of ``create_backbone``.

    Attributes
    ----------
    body : nn.Module
    width : int
        Dimension of the embeddings. ``patch_mean`` doubles it.
    resized_size : int or None
        Side to which ``forward`` resizes its input, once ``set_image_size`` has been called.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, architecture: Architecture, pretrained: bool, weights: Path | None) -> None:
        super().__init__()
        self.body, self.width = create_backbone(architecture, pretrained, weights)
        pools_token = getattr(self.body, "global_pool", None) == "token"
        self.patch_mean = architecture.patch_mean and pools_token and hasattr(self.body, "num_prefix_tokens")
        if self.patch_mean:
            self.width *= 2
        self.resized_size: int | None = None
        self.body.to(memory_format=torch.channels_last)
        self.register_buffer("mean", torch.tensor(architecture.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(architecture.std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Map images (n, channels, size, size) in [0, 1] to embeddings (n, width)."""
        if self.resized_size:
            images = functional.interpolate(images, self.resized_size, mode="bilinear", antialias=True)
        inputs = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        if not self.patch_mean:
            return self.body(inputs)
        body: Any = self.body
        tokens = body.forward_features(inputs)
        pooled_tokens = body.forward_head(tokens), tokens[:, body.num_prefix_tokens :].mean(1)
        return torch.cat([functional.layer_norm(token, token.shape[1:]) for token in pooled_tokens], 1)

    def set_image_size(self, size: int) -> None:
        """Run the body at ``size`` pixels, and resample its position embeddings if it has any."""
        body: Any = self.body
        self.resized_size = size
        try:
            if hasattr(body, "set_input_size"):
                body.set_input_size(img_size=(size, size))
            with torch.no_grad():
                self.eval()(torch.zeros(1, len(self.mean), size, size))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise ModelError(
                f"model.image_size={size}: the backbone cannot be resized ({truncate_message(error)}). "
                "Set model.image_size=null."
            ) from error

    def extra_repr(self) -> str:
        """Include ``patch_mean`` and ``resized_size`` in the repr, and hence in the feature cache key."""
        return ("patch_mean" if self.patch_mean else "") + str(self.resized_size or "")

    def _get_name(self) -> str:
        return "Backbone"


class Standardizer(nn.Module):
    """Standardizes precomputed features with the source's mean and standard deviation."""

    mean: Tensor
    std: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.width = len(architecture.mean)
        self.register_buffer("mean", torch.tensor(architecture.mean), persistent=False)
        self.register_buffer("std", torch.tensor(architecture.std), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        """Map features (n, width) to embeddings (n, width)."""
        return (features - self.mean) / self.std

    def _get_name(self) -> str:
        return "Standardiser"


def compute_feature_statistics(source: Tensor, labels: Tensor) -> dict[str, Any]:
    """Compute the ``mean`` and ``std`` of a ``Standardizer``.

    A feature that is nearly constant in the source would dominate the others wherever it varies in the
    target. Its ``std`` is therefore at least a tenth of its largest deviation, and a constant feature gets
    the largest ``std`` of any feature.

    Parameters
    ----------
    source : Tensor of shape (n, width)
    labels : Tensor of shape (n,)
        Class indices. The model file holds the means of the large classes, and subtracting them from ``mean``
        leaves the mean of all other rows. If those are too few to conceal each other, they are left out.

    Returns
    -------
    dict
        The fields ``mean`` and ``std`` of ``Architecture``, each a list of ``width`` values.
    """
    min_size = CLASS_GAUSSIAN_HYPERPARAMETERS.min_samples_per_class
    is_in_small_class = labels.bincount()[labels] < min_size
    if 0 < is_in_small_class.sum() < min(min_size, len(labels)):
        source = source[~is_in_small_class]
    chunks = (
        torch.std_mean(chunk.double(), 0, correction=0) for chunk in source.split(_COLUMN_CHUNK_SIZE, 1)
    )
    std, mean = map(torch.cat, zip(*chunks, strict=True))
    max_deviation = (source.amax(0) - mean).maximum(mean - source.amin(0))
    std = std.maximum(max_deviation / _MAX_SOURCE_Z_SCORE)
    return {"mean": mean.tolist(), "std": std.where(std > 0, std.max().item() or 1).tolist()}


class CustomEncoder(nn.Module):
    """A copy of a user's module, with its output flattened to one row for each input.

    Parameters
    ----------
    module : nn.Module
    input_shape : tuple of int
        Shape of one input.
    """

    def __init__(self, module: nn.Module, input_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.body = deepcopy(module).cpu().float().eval()
        try:
            with torch.no_grad():
                self.width = self(torch.zeros(2, *input_shape)).shape[1]
        except Exception as error:  # The user's code may raise any type.
            raise ModelError(
                f"Your module does not turn a batch of shape {(2, *input_shape)} into a tensor with a row "
                f"of features for each input ({type(error).__name__}: {error})."
            ) from error

    def forward(self, inputs: Tensor) -> Tensor:
        """Map inputs (n, *input_shape) to embeddings (n, width)."""
        return self.body(inputs).flatten(1)

    def _get_name(self) -> str:
        return "OwnEncoder"


class ConcatenatedEncoder(nn.Module):
    """A pretrained encoder and a fine-tuned copy of it, whose embeddings are concatenated in that order.

    ``norm`` standardizes each of the two, and the buffer ``scales``, of shape (2,), then multiplies them.
    """

    scales: Tensor

    def __init__(self, pretrained: Any, fine_tuned: Any, norm: nn.Module) -> None:
        super().__init__()
        self.pretrained, self.fine_tuned, self.norm = pretrained, fine_tuned, norm
        self.width = pretrained.width + fine_tuned.width
        self.register_buffer("scales", torch.ones(2))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map the inputs of the pretrained encoder to embeddings (n, width)."""
        return self.concatenate_embeddings(self.pretrained(inputs), self.fine_tuned(inputs))

    def concatenate_embeddings(self, pretrained: Tensor, fine_tuned: Tensor) -> Tensor:
        """Join the two encoders' outputs, each of shape (n, width / 2)."""
        halves = torch.stack([self.norm(pretrained.float()), self.norm(fine_tuned.float())], 1)
        return (halves * self.scales.to(halves)[:, None]).flatten(1)

    def _get_name(self) -> str:
        return "ConcatenatedEncoder"


def has_trained_norm_layers(module: nn.Module) -> bool:
    """Return whether any normalization layer has unequal weights. They are all equal at initialization."""
    weights = (layer.weight for layer in module.modules() if isinstance(layer, _NORM_LAYER_TYPES))
    return any(
        weight is not None and not nn.parameter.is_lazy(weight) and weight.min() < weight.max()
        for weight in weights
    )
