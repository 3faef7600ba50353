"""Tuned numbers of ``data.augment=strong``."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class StrongAugmentationHyperparameters:
    """The ranges and probabilities of ``data.augment=strong``."""

    zoom: tuple[float, float] = (0.45, 2.2)
    """Bounds of the view's side, relative to the image's."""
    degrees: float = 29.0
    """Largest rotation."""
    rotation_probability: float = 0.5
    """Fraction of the images that are rotated."""
    jitter_probability: float = 0.8
    """Fraction of the images whose brightness, contrast, saturation and hue change."""
    jitter_strength: float = 0.5
    """Largest relative change of brightness, contrast and saturation."""
    hue_shift: float = 0.1
    """Largest change of hue, in turns."""
    gray_probability: float = 0.2
    """Fraction of the images that become gray."""
    blur_probability: float = 0.5
    """Fraction of the images that are blurred or sharpened."""
    blur_size: int = 56
    """Largest side, in pixels, of the downsampled image that is blended in or subtracted."""
    posterize_probability: float = 0.1
    """Fraction of the images that are posterized and, independently, of those that are solarized."""
    posterize_levels: int = 8
    """Levels per channel after posterization."""
    transfer_probability: float = 0.5
    """Fraction of the images that get the channel statistics of an image of the other domain."""
    reference_count: int = 256
    """Images of the other domain that supply those statistics."""


STRONG_AUGMENTATION_HYPERPARAMETERS = StrongAugmentationHyperparameters()
