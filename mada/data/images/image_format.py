"""Preprocessing parameters of images."""

from typing import NamedTuple


class ImageFormat(NamedTuple):
    """Parameters that convert an image to a uint8 array of shape (channels, size, size).

    The field values, in this order, are hashed into cache keys and data fingerprints.

    Attributes
    ----------
    size : int
        Side length of the output, in pixels.
    channels : int
        1 for grayscale, or 3 for RGB.
    crop : float
        Fraction of the side length that the crop keeps.
    interpolation : str
        Name of a Pillow resampling filter.
    crop_mode : {"center", "squash", "border", "center_or_whole"}
        ``center`` crops the central square, whose side is ``crop`` times the shorter side. ``squash`` crops
        ``crop`` of each side, and ``border`` pads the shorter side first. ``center_or_whole`` is ``center``,
        but resizes an elongated image without cropping.
    white_level : tuple of (int, int)
        The value of white in integer and in float images of more than 8 bits, or 0 if it is unknown.
    """

    size: int
    channels: int
    crop: float
    interpolation: str
    crop_mode: str = "center_or_whole"
    white_level: tuple[int, int] = (0, 0)
