"""Detection of a fourth channel that holds data, which preprocessing applies as transparency."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from mada.data.errors import DataError
from mada.data.images.decode import open_image

SAMPLED_IMAGE_COUNT = 16
_SAMPLED_SIDE = 64
_MIN_OPAQUE_ALPHA = 240
_MAX_OPAQUE_FRACTION = 0.25  # Of the pixels whose alpha is not 0.
_MIN_COLOR_STD = 4  # An icon has one color, and its shape is in the alpha channel.


def describe_alpha_data(origin: Path | str, images: Sequence[str | Image.Image]) -> list[str]:
    """Return a note if the alpha channel appears to hold data in most of a sample of ``images``.

    Parameters
    ----------
    origin : Path or str
        The name of the input in messages.
    images : sequence of str or PIL.Image.Image
        Paths or images.
    """
    sampled_images = images[:: max(1, len(images) // SAMPLED_IMAGE_COUNT)]
    if 2 * sum(map(_has_alpha_data, sampled_images)) <= len(sampled_images):
        return []
    return [
        f"The images of {origin} have a fourth channel that is rarely opaque. It is applied as transparency, "
        "which hides the other channels. If it holds data, such as a stain or infrared, save them without it."
    ]


def _has_alpha_data(image: str | Image.Image) -> bool:
    """Return whether the colors of ``image`` vary, but few of its visible pixels are opaque."""
    if isinstance(image, str):
        with suppress(DataError), open_image(image) as opened_image:
            return _has_alpha_data(opened_image)
        return False
    if image.mode not in ("RGBA", "LA"):
        return False
    pixels = np.asarray(image.resize((_SAMPLED_SIDE, _SAMPLED_SIDE), Image.Resampling.NEAREST))
    colors, alpha = pixels[..., :-1], pixels[..., -1]
    is_translucent = (alpha >= _MIN_OPAQUE_ALPHA).sum() <= _MAX_OPAQUE_FRACTION * (alpha > 0).sum()
    return bool(is_translucent and colors.std((0, 1)).max() >= _MIN_COLOR_STD)
