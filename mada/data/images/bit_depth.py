"""Conversion of images with more than 8 bits per channel.

A file does not record its white level (12-bit data is stored in 16 bits), so it is inferred from the pixels.
"""

from contextlib import suppress
from io import BytesIO
from typing import Any

import imagecodecs
import netpbmfile
import numpy as np
import tifffile
from numpy.typing import ArrayLike, NDArray
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from mada.data.errors import DataError

_WHITE_LEVELS = [2**bits - 1 for bits in (8, 10, 12, 14, 16, 24, 32)]
_VALUES_PER_CHUNK = 2**24


def read_high_bit_depth_values(image: Any) -> NDArray | None:
    """Read the pixels at full precision, or return None if ``image`` has at most 8 bits per channel.

    Pillow keeps only the high byte of an image with several bands, so other libraries read those files.

    Returns
    -------
    ndarray of shape (height, width) or (height, width, bands), or None
    """
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    if image.mode not in ("LA", "RGB", "RGBA", "CMYK") or not getattr(
        image, "tile", None
    ):  # Or it is loaded.
        return None
    decoder_arguments = image.tile[0].args
    if image.format == "TIFF" and np.max(image.tag_v2.get(BITSPERSAMPLE, 1)) > 8:
        with tifffile.TiffFile(BytesIO(_read_file_content(image))) as tiff:
            page = tiff.pages.first
            return np.moveaxis(page.asarray(maxworkers=1), page.axes.index("S"), -1)
    if image.format == "PNG" and ";16" in decoder_arguments:
        return imagecodecs.png_decode(_read_file_content(image))
    if image.format == "PPM" and decoder_arguments[-1] == 2**16 - 1:  # Pillow scales by any lower maximum.
        return netpbmfile.imread(BytesIO(_read_file_content(image)))
    if image.format == "JPEG2000":  # Pillow does not report its bit depth.
        values = imagecodecs.jpeg2k_decode(_read_file_content(image))
        return values if values.itemsize > 1 else None
    return None


def _read_file_content(image: Any) -> bytes:
    image.fp.seek(0)
    return image.fp.read()


def compute_peak_values(values: NDArray) -> tuple[float, float]:
    """Compute the 99.99th percentile of the pixel values, which ignores hot pixels.

    Returns
    -------
    tuple of (float, float)
        ``(peak, 0)`` for integer values, and ``(0, peak)`` for float values.
    """
    bands = np.atleast_3d(values)
    subsample = bands[
        :: 1 + values.size // _VALUES_PER_CHUNK, :, : 1 if bands.shape[2] == 2 else 3
    ]  # No alpha.
    peak = max(float(np.quantile(subsample, 0.9999, method="lower")), 1e-6)
    return (0, peak) if values.dtype.kind == "f" else (peak, 0)


def select_white_level(peak_values: ArrayLike, default: tuple[int, int] = (0, 0)) -> tuple[int, int]:
    """Select the white level of the smallest bit depth that holds every image of a set.

    One level for the whole set preserves the relative brightness of its images.

    Parameters
    ----------
    peak_values : array-like of shape (n_images, 2)
        The result of ``compute_peak_values`` for each image.
    default : tuple of (int, int)
        The white level of another set. It is kept unless this set's peak exceeds it or is at most 1/15 of it.

    Returns
    -------
    tuple of (int, int)
        The white level of integer images and of float images.
    """
    integer_peak, float_peak = np.asarray(peak_values).max(0).tolist()
    return (
        _select_level(integer_peak, default[0], _WHITE_LEVELS),
        _select_level(float_peak, default[1], [1, *_WHITE_LEVELS]),
    )


def _select_level(peak: float, default: int, levels: list[int]) -> int:
    if not peak > 0 or default / 15 < peak <= default:
        return default
    return next((level for level in levels if peak <= level), levels[-1])


def scale_to_8_bit(image: Any, values: NDArray, white_levels: tuple[int, int]) -> Image.Image:
    """Scale a high-bit-depth image so that its white level becomes 255.

    Parameters
    ----------
    image : PIL.Image.Image
        The original image, for its mode and metadata.
    values : ndarray of shape (height, width) or (height, width, bands)
        Its pixels at full precision.
    white_levels : tuple of (int, int)
        The white level of integer images and of float images.

    Raises
    ------
    DataError
        If ``values`` are negative or exceed the white level.
    """
    white_level = white_levels[values.dtype.kind == "f"]
    if not (values.min() >= -0.01 * white_level and max(compute_peak_values(values)) <= white_level):
        raise DataError(
            f"its values range from {values.min()} to {values.max()}; "
            f"save it with values from 0 to {white_level}"
        )
    scaled, chunk_count = np.empty(values.shape, np.uint8), 1 + values.size // _VALUES_PER_CHUNK
    chunks = zip(np.array_split(values, chunk_count), np.array_split(scaled, chunk_count), strict=True)
    for chunk, scaled_chunk in chunks:
        scaled_chunk[:] = (chunk * np.float32(255 / white_level)).round().clip(0, 255)
    has_alpha = image.mode != "CMYK" and np.atleast_3d(values).shape[2] in (2, 4)
    if has_alpha and values[..., -1].max() > white_level:  # The alpha channel uses all 16 bits.
        scaled[..., -1] = values[..., -1] >> 8
    # Pillow inverts a WhiteIsZero TIFF only if it has 8 bits.
    is_white_zero = image.format == "TIFF" and image.tag_v2.get(PHOTOMETRIC_INTERPRETATION) == 0
    result = Image.fromarray(
        255 - scaled if is_white_zero else scaled, "CMYK" if image.mode == "CMYK" else None
    )
    result.info = {"icc_profile": image.info.get("icc_profile")}
    with suppress(Exception):  # Pillow raises many exception types for a corrupt EXIF block.
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = image.getexif()[ExifTags.Base.Orientation]
        result.info["exif"] = exif.tobytes()
    return result
