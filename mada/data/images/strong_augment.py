"""The photometric part of ``data.augment=strong``, batched on the device with static shapes.

Each transform skips a random part of the batch, so that many images keep their colors. The network can then
still learn color where it predicts the class.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from mada.data.images.hyperparameters import STRONG_AUGMENTATION_HYPERPARAMETERS as HYPERPARAMETERS

_RGB_TO_YIQ = ((0.299, 0.587, 0.114), (0.596, -0.274, -0.322), (0.211, -0.523, 0.312))
_MIN_STD = 0.01


def compute_channel_statistics(images: Tensor) -> Tensor:
    """Return the standard deviations and means (n, 2, channels, 1, 1) of images (n, channels, h, w)."""
    return torch.stack(torch.std_mean(images, (2, 3), keepdim=True), 1)


def distort_colors(
    images: Tensor, draw_uniform: Callable[[int], Tensor], reference_statistics: Tensor | None
) -> Tensor:
    """Apply color jitter, blur or sharpening, posterization, solarization and a transfer of statistics.

    Parameters
    ----------
    images : Tensor of shape (n, channels, height, width)
        Floats in [0, 1], with 1 or 3 channels.
    draw_uniform : callable
        Maps k to a tensor of shape (k, n) with uniform random values in [0, 1).
    reference_statistics : Tensor of shape (m, 2, channels, 1, 1), optional
        ``compute_channel_statistics`` of images of the other domain.
    """
    images = _jitter_colors(images, draw_uniform(6))
    blur_draw, blur_amount, posterize_draw, solarize_draw = draw_uniform(4)[..., None, None, None]
    size = images.shape[2:]
    pooled = functional.avg_pool2d(images, math.ceil(min(size) / HYPERPARAMETERS.blur_size), ceil_mode=True)
    blur_amount = (2 * blur_amount - 1) * (blur_draw < HYPERPARAMETERS.blur_probability)  # Negative sharpens.
    images = images.lerp(functional.interpolate(pooled, size, mode="bilinear"), blur_amount).clamp_(0, 1)
    max_level, probability = HYPERPARAMETERS.posterize_levels - 1, HYPERPARAMETERS.posterize_probability
    images = torch.where(posterize_draw < probability, (images * max_level).round_() / max_level, images)
    images = torch.where((solarize_draw < probability) & (images > 0.5), 1 - images, images)
    if reference_statistics is None:
        return images
    return _transfer_statistics(images, reference_statistics, draw_uniform(2))


def _jitter_colors(images: Tensor, draws: Tensor) -> Tensor:
    """Change brightness and contrast and, by scaling and rotating the chroma in YIQ, saturation and hue."""
    jitter_draw, gray_draw = draws[:2]
    amounts = (2 * draws[2:] - 1) * (jitter_draw < HYPERPARAMETERS.jitter_probability)
    brightness, contrast, saturation = 1 + HYPERPARAMETERS.jitter_strength * amounts[:3]
    mean = images.mean((1, 2, 3), keepdim=True)
    if images.shape[1] == 3:
        saturation = saturation * (gray_draw >= HYPERPARAMETERS.gray_probability)
        angle = 2 * math.pi * HYPERPARAMETERS.hue_shift * amounts[3]
        cos, sin, zero = saturation * angle.cos(), saturation * angle.sin(), torch.zeros_like(angle)
        rotation = torch.stack([zero + 1, zero, zero, zero, cos, -sin, zero, sin, cos], 1).view(-1, 3, 3)
        to_yiq, to_rgb = _get_yiq_matrices(images.device)
        images = (to_rgb @ rotation @ to_yiq @ images.flatten(2)).view(images.shape)
    brightness, contrast = brightness.view(-1, 1, 1, 1), contrast.view(-1, 1, 1, 1)
    return torch.addcmul(mean * (1 - contrast) * brightness, images, contrast * brightness).clamp_(0, 1)


def _transfer_statistics(images: Tensor, reference_statistics: Tensor, draws: Tensor) -> Tensor:
    """Give each selected image the channel means and standard deviations of a random reference image."""
    indices = (draws[0] * len(reference_statistics)).long().clamp_max(len(reference_statistics) - 1)
    reference_std, reference_mean = reference_statistics[indices].unbind(1)
    std, mean = compute_channel_statistics(images).unbind(1)
    is_selected = draws[1].view(-1, 1, 1, 1) < HYPERPARAMETERS.transfer_probability
    gain = (reference_std / (std + _MIN_STD)).where(is_selected, 1)
    return torch.addcmul((reference_mean - gain * mean) * is_selected, images, gain).clamp_(0, 1)


@cache
def _get_yiq_matrices(device: torch.device) -> tuple[Tensor, Tensor]:
    to_yiq = torch.tensor(_RGB_TO_YIQ, dtype=torch.float32)
    return to_yiq.to(device), to_yiq.inverse().to(device)
