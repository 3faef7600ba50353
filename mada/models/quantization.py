"""Int8 quantization of a frozen transformer's linear layers, for processors without bfloat16."""

import re
from copy import deepcopy

import torch
from torch import Tensor, nn

from mada.models.spec import ModelError

_MAX_WEIGHT_LEVEL = 63  # Above this, AVX2's sums of two products would overflow 16 bits.
_MAX_ACTIVATION_LEVEL = 127
_ZERO_POINT = 128
# Adding this to a small float leaves round(value) + _ZERO_POINT in its lowest byte. A cast is slower.
_ROUNDING_OFFSET = 2.0**23 + _ZERO_POINT
# The first block's MLP is excluded, because its inputs have a few channels of very large magnitude.
_QUANTIZED_LAYER_PATTERN = re.compile(r"\bblocks\.(.*\.(qkv|proj)|[1-9].*\.fc[12])$")


class _Int8Linear(nn.Module):
    """Has one scale for each output channel and each token, so a result does not depend on its batch."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        # EVA-02, BEiT and SwinV2 multiply by qkv.weight themselves, so that layer stays in float32.
        self.weight = linear.weight.detach()
        levels, self.weight_scales = _quantize_weight(linear)
        self.packed_weight = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None)
        self.weight_zero_points = torch.zeros(len(levels), dtype=torch.long)
        self.bias = torch.zeros(len(levels)) if linear.bias is None else linear.bias.detach()
        # A vector, because addcmul does not use SIMD with a scalar operand.
        self.rounding_offset = torch.full((linear.in_features,), _ROUNDING_OFFSET)

    def forward(self, inputs: Tensor) -> Tensor:
        tokens = inputs.reshape(-1, inputs.shape[-1])
        magnitudes = torch.maximum(tokens.amax(1, keepdim=True), -tokens.amin(1, keepdim=True))
        token_scales = magnitudes.clamp_min_(1e-12) / _MAX_ACTIVATION_LEVEL
        levels = torch.addcmul(self.rounding_offset, tokens, 1 / token_scales).view(torch.int32).byte()
        products = torch.ops.onednn.qlinear_pointwise(
            levels,
            1.0,  # Input scale. The token scales are applied below.
            _ZERO_POINT,
            self.packed_weight,
            self.weight_scales,
            self.weight_zero_points,
            None,  # Bias.
            1.0,  # Output scale.
            0,  # Output zero point.
            torch.float32,
            "none",  # Post-operation, followed by its arguments and its algorithm.
            [],
            "",
        )
        return torch.addcmul(self.bias, products, token_scales, out=products).view(*inputs.shape[:-1], -1)


def quantize_to_int8[Module: nn.Module](backbone: Module) -> Module:
    """Return a copy of ``backbone`` whose transformer blocks multiply in int8."""
    return deepcopy(backbone, {id(layer): _Int8Linear(layer) for layer in _find_quantizable_layers(backbone)})


def round_weights(backbone: nn.Module) -> None:
    """Replace the weights in place by their dequantized values, so that float and int8 outputs are close.

    Raises
    ------
    ModelError
        If ``backbone`` has weights, but none that int8 applies to.
    """
    layers = _find_quantizable_layers(backbone)
    if not layers and list(backbone.parameters()):
        raise ModelError(
            "trainer.precision=int8 applies to the linear layers in the blocks of a timm transformer, "
            "and model.backbone has none. Set trainer.precision=auto."
        )
    for layer in layers:
        levels, scales = _quantize_weight(layer)
        layer.weight.data = levels * scales[:, None]


def _find_quantizable_layers(backbone: nn.Module) -> list[nn.Linear]:
    return [
        layer
        for name, layer in backbone.named_modules()
        if _QUANTIZED_LAYER_PATTERN.search(name) and type(layer) is nn.Linear
    ]


def _quantize_weight(layer: nn.Linear) -> tuple[Tensor, Tensor]:
    """Return the integer levels (out_features, in_features), as floats, and the scales (out_features,)."""
    weight = layer.weight.detach()
    scales = weight.abs().amax(1).clamp_min(1e-12) / _MAX_WEIGHT_LEVEL
    return (weight / scales[:, None]).round(), scales
