"""Batched augmentation on the device: affine transforms, lighting, occlusion patches and recoloring."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mada.data.images.hyperparameters import STRONG_AUGMENTATION_HYPERPARAMETERS as STRONG
from mada.data.images.strong_augment import distort_colors
from mada.data.settings import Augmentation


class _Ranges(NamedTuple):
    """Bounds of the uniform draws of a preset. ``zoom`` and ``shift`` are in units of half the image side."""

    zoom: tuple[float, float]
    stretch: float
    shift: float
    degrees: float = 0.0
    shear: float = 0.0
    lighting: float = 0.0
    flip: bool = False
    patch_probability: float = 0.0
    recolor_probability: float = 0.0
    padding_mode: str = "border"


_CHANNEL_DROPOUT = 0.1
_CROP = _Ranges(zoom=(0.6, 1.3), stretch=0.12, shift=0.2, lighting=0.3)
_AFFINE = _Ranges(zoom=(0.75, 1.45), stretch=0.15, shift=0.15, degrees=15, shear=0.25)
_RANGES = {
    "affine": _AFFINE,
    "affine_patch": _AFFINE._replace(patch_probability=0.7),
    "affine_colour": _AFFINE._replace(patch_probability=0.7, recolor_probability=0.5),
    "crop": _CROP,
    "crop_flip": _CROP._replace(flip=True),
    "strong": _CROP._replace(zoom=STRONG.zoom, degrees=STRONG.degrees, lighting=0, padding_mode="reflection"),
}


@cache
def _get_pixel_centers(height: int, width: int, device: torch.device) -> Tensor:
    """Return the homogeneous coordinates (x, y, 1), of shape (3, height, width), with x and y in (−1, 1)."""
    x_axis, y_axis = ((2 * torch.arange(size, device=device) + 1) / size - 1 for size in (width, height))
    x, y = torch.meshgrid(x_axis, y_axis, indexing="xy")
    return torch.stack([x, y, torch.ones_like(x)])


def augment_batch(
    images: Tensor,
    augmentation: Augmentation,
    draw_uniform: Callable[[int], Tensor],
    reference_statistics: Tensor | None = None,
) -> Tensor:
    """Apply an independent random transform to each sample of a batch.

    Parameters
    ----------
    images : Tensor of shape (n, channels, height, width)
        Float images in [0, 1]. With more than 3 channels they get the same geometric transform, and channel
        dropout instead of any color transform. Inputs with another number of dimensions, such as feature
        vectors, are returned unchanged.
    augmentation : str
        Name of the preset.
    draw_uniform : callable
        Maps k to a tensor of shape (k, n) with uniform random values in [0, 1).
    reference_statistics : Tensor of shape (m, 2, channels, 1, 1), optional
        For ``strong``: ``compute_channel_statistics`` of images of the other domain.

    Returns
    -------
    Tensor of the same shape as ``images``
    """
    if augmentation == "none" or images.dim() != 4:
        return images
    ranges = _RANGES[augmentation]
    draws = draw_uniform(9) * 2 - 1
    zoom, stretch, angle, shear, shift_x, shift_y, flip_sign, contrast, brightness = draws
    low, high = map(math.log, ranges.zoom)
    zoom = (low + high) / 2 + zoom * (high - low) / 2
    scale_x, scale_y = (zoom + stretch * ranges.stretch).exp(), (zoom - stretch * ranges.stretch).exp()
    if ranges.flip:
        scale_x = scale_x.copysign(flip_sign)
    if augmentation == "strong":
        angle = angle * (draw_uniform(1)[0] < STRONG.rotation_probability)
    angle = angle * math.radians(ranges.degrees)
    cos, sin, shear = angle.cos(), angle.sin(), shear * ranges.shear
    matrix = [
        *(scale_x * cos, scale_x * (shear * cos - sin), shift_x * ranges.shift),
        *(scale_y * sin, scale_y * (shear * sin + cos), shift_y * ranges.shift),
    ]
    with torch.autocast(images.device.type, enabled=False):  # bfloat16 is too imprecise for coordinates.
        pixel_centers = _get_pixel_centers(*images.shape[2:], images.device)
        grid = torch.stack(matrix, 1).view(-1, 3) @ pixel_centers.flatten(1)
    grid = grid.view(-1, 2, *images.shape[2:]).movedim(1, -1)
    images = functional.grid_sample(images, grid, padding_mode=ranges.padding_mode, align_corners=False)
    if images.shape[1] > 3:
        channel_mask = draw_uniform(images.shape[1]).T[..., None, None] > _CHANNEL_DROPOUT
        return images * channel_mask / (1 - _CHANNEL_DROPOUT)
    if augmentation == "strong":
        with torch.autocast(images.device.type, enabled=False):
            return distort_colors(images, draw_uniform, reference_statistics)
    if ranges.lighting:
        mean = images.mean((1, 2, 3), keepdim=True)
        contrast, brightness = (
            1 + ranges.lighting * draw.view(-1, 1, 1, 1) for draw in (contrast, brightness)
        )
        images = torch.addcmul(mean * (1 - contrast) * brightness, images, contrast * brightness).clamp_(0, 1)
    if ranges.patch_probability:
        images = _add_patch(images, ranges.patch_probability, draw_uniform(6))
    if ranges.recolor_probability:
        images = _recolor_images(images, ranges.recolor_probability, draw_uniform)
    return images


def _recolor_images(images: Tensor, probability: float, draw_uniform: Callable[[int], Tensor]) -> Tensor:
    """Apply a signed gain to each channel, and add a random background that varies across the image.

    The other images keep their colors, so the network still learns color where it predicts the class:
    recolored images cover all colors and favor no class. Where it does not, the network learns to ignore it.
    """
    image_count, channels, *size = images.shape

    def draw_noise(side: int) -> Tensor:
        return (2 * draw_uniform(channels * side**2) - 1).T.reshape(image_count, channels, side, side)

    def upsample_noise(noise: Tensor) -> Tensor:
        return functional.interpolate(noise, size, mode="bilinear")

    selection_draw, coarse_amplitude, fine_amplitude = draw_uniform(3)[..., None, None, None]
    background = (
        0.4 * draw_noise(1)
        + 0.4 * coarse_amplitude * upsample_noise(draw_noise(3))
        + 0.25 * fine_amplitude * upsample_noise(draw_noise(8)[:, :1])
    )
    gain = draw_noise(1) + 0.5 * coarse_amplitude * upsample_noise(draw_noise(3))
    centered = images - images.mean((2, 3), keepdim=True)
    recolored = torch.addcmul(0.5 + background, gain, centered).clamp_(0, 1)
    return torch.where(selection_draw < probability, recolored, images)


def _add_patch(images: Tensor, probability: float, draws: Tensor) -> Tensor:
    """Occlude about 1% of an image, in place, with a black or white rectangle of random aspect ratio."""
    size, aspect, center_x, center_y, selection_draw, color = draws[..., None, None, None]
    size, aspect = 0.075 * (1 + size), 5 ** (2 * aspect - 1)
    x, y, _ = _get_pixel_centers(*images.shape[2:], images.device)
    column_mask = (x[0] - (1.4 * center_x - 0.7)).abs() < size * aspect * (selection_draw < probability)
    row_mask = (y[:, :1] - (1.4 * center_y - 0.7)).abs() < size / aspect
    return images.lerp_(color.round(), column_mask.float() * row_mask.float())
