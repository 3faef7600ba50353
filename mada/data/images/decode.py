"""Decoding and preprocessing of one image."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from io import BytesIO
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence
from PIL.TiffImagePlugin import (
    EXTRASAMPLES,
    PHOTOMETRIC_INTERPRETATION,
    PLANAR_CONFIGURATION,
    SAMPLESPERPIXEL,
)

from mada.data.errors import DataError
from mada.data.images.bit_depth import (
    compute_peak_values,
    read_high_bit_depth_values,
    scale_to_8_bit,
    select_white_level,
)
from mada.data.images.color_profile import convert_to_srgb, get_srgb_transform
from mada.data.images.image_format import ImageFormat

MAX_PIXELS = 250_000_000
_LARGE_IMAGE_PIXELS = 30_000_000
_LARGE_IMAGE_LOCK = Lock()  # Bounds memory use: only one thread at a time decodes a large image.
_MAX_CENTER_CROP_ASPECT_RATIO = 1.4  # Above it, a center crop discards too much of the image.
_MIN_LIGHT_LUMINANCE = 200
_TIFF_COLOR_BAND_COUNTS = {0: 1, 1: 1, 3: 1, 5: 4}  # By photometric interpretation. All others have 3.


class ImageProperties(NamedTuple):
    """The properties of a file that determine its cache key.

    Attributes
    ----------
    peak_values : tuple of (float, float)
        ``compute_peak_values`` of a high-bit-depth file, and (0, 0) of an 8-bit file.
    decoder_revision : int
        The last revision of the decoder that changed this file's pixels. Revision 1 applies ICC profiles,
        and keeps the low byte of 16-bit files other than RGB or RGBA in PNG or interleaved TIFF.
    """

    peak_values: tuple[float, float]
    decoder_revision: int


def decode_image(path: str | bytes, image_format: ImageFormat) -> NDArray[np.uint8]:
    """Read and preprocess an image file, given by its path or its content.

    Returns
    -------
    ndarray of shape (channels, size, size)

    Raises
    ------
    DataError
        On any failure. The message starts with the path.
    """
    with open_image(path) as image:
        side = round(2 * image_format.size / image_format.crop)
        image.draft(None, (side, side))  # A large JPEG decodes several times faster at a reduced scale.
        return preprocess_image(image, image_format)


def read_image_properties(path: str) -> ImageProperties:
    """Read the properties of a file. An 8-bit file is not decoded."""
    image: Any
    with open_image(path) as image:
        has_profile = get_srgb_transform(image) is not None
        if (values := read_high_bit_depth_values(image)) is None:
            return ImageProperties((0, 0), int(has_profile))
        is_interleaved = image.format == "TIFF" and image.tag_v2.get(PLANAR_CONFIGURATION, 1) == 1
        is_unchanged = values.ndim == 2 or (
            values.shape[2] > 2 and image.mode != "CMYK" and (image.format == "PNG" or is_interleaved)
        )
        return ImageProperties(compute_peak_values(values), int(has_profile or not is_unchanged))


def load_preview(path: str, side: int, white_level: tuple[int, int]) -> Image.Image:
    """Load an uncropped RGB thumbnail of at most ``side`` × ``side`` pixels."""
    with open_image(path) as image:
        image.draft(None, (side, side))
        thumbnail = _convert_to_8_bit(image, white_level, side).convert("RGB")
    thumbnail.thumbnail((side, side))
    return thumbnail


def preprocess_image(image: Image.Image, image_format: ImageFormat) -> NDArray[np.uint8]:
    """Convert an image to 8-bit sRGB, apply its EXIF orientation, remove transparency, crop and resize it.

    Returns
    -------
    ndarray of shape (channels, size, size)
    """
    size, crop, crop_mode = image_format.size, image_format.crop, image_format.crop_mode
    image = _convert_to_8_bit(image, image_format.white_level, round(4 * size / crop))
    image = image.convert("L" if image_format.channels == 1 else "RGB")
    resampling = Image.Resampling[image_format.interpolation.upper()]
    if crop_mode == "center_or_whole":
        is_elongated = max(image.size) > _MAX_CENTER_CROP_ASPECT_RATIO * min(image.size)
        crop, crop_mode = (1, "squash") if is_elongated else (crop, "center")
    if crop_mode == "border":
        image = ImageOps.pad(image, (round(size / crop),) * 2, resampling, "gray")
    width, height = (crop * (side if crop_mode == "squash" else min(image.size)) for side in image.size)
    left, top = (image.width - width) / 2, (image.height - height) / 2
    image = image.resize((size, size), resampling, box=(left, top, left + width, top + height))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _convert_to_8_bit(image: Image.Image, white_level: tuple[int, int], min_side: int) -> Image.Image:
    """Return an opaque sRGB image in its EXIF orientation. A large one is downscaled toward ``min_side``."""
    if (values := read_high_bit_depth_values(image)) is not None:
        inferred_level = select_white_level([compute_peak_values(values)])
        white_level = white_level[0] or inferred_level[0], white_level[1] or inferred_level[1]
        image = scale_to_8_bit(image, values, white_level)
    image.load()
    image = convert_to_srgb(_downscale_large_image(image, min_side))
    with suppress(Exception):  # Pillow raises many exception types for a corrupt EXIF block.
        image = ImageOps.exif_transpose(image)
    return _composite_on_background(image.convert("RGBA")) if image.has_transparency_data else image


def _downscale_large_image(image: Image.Image, min_side: int) -> Image.Image:
    """Downscale a large image toward ``min_side`` in strips, which avoids a full-size copy."""
    if image.width * image.height <= _LARGE_IMAGE_PIXELS or (factor := min(image.size) // min_side) < 2:
        return image
    mode, strip_height = "RGBA" if image.has_transparency_data else "RGB", 16 * factor
    downscaled = Image.new(mode, (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        downscaled.paste(convert_to_srgb(strip).convert(mode).reduce(factor), (0, top // factor))
    downscaled.info = {key: image.info[key] for key in image.info.keys() - {"transparency", "icc_profile"}}
    return downscaled


def _composite_on_background(image: Image.Image) -> Image.Image:
    """Composite an RGBA image on white, or on black if over 95% of its visible pixels are light."""
    histogram = image.convert("L").histogram(image.getchannel("A"))
    is_light = sum(histogram[_MIN_LIGHT_LUMINANCE:]) > 0.95 * sum(histogram)
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), image)


@contextmanager
def open_image(file: str | bytes) -> Iterator[Image.Image]:
    """Open a path or a file's content, and convert any exception in the block to a ``DataError``."""
    _configure_pillow()
    path = file if isinstance(file, str) else f"a file of {len(file):,} bytes"
    try:
        with Image.open(file if isinstance(file, str) else BytesIO(file)) as image:
            pixel_count = image.width * image.height
            if pixel_count > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.format == "TIFF":
                _validate_tiff(image)
            needs_lock = pixel_count > _LARGE_IMAGE_PIXELS and image.format != "JPEG"
            with _LARGE_IMAGE_LOCK if needs_lock else nullcontext():
                try:
                    yield image
                finally:
                    image.close()
    except Image.DecompressionBombError:
        raise DataError(f"{path}: more than {MAX_PIXELS:,} pixels; downscale it") from None
    except Image.UnidentifiedImageError:
        example = ", such as a TIFF with extra bands" if path.lower().endswith((".tif", ".tiff")) else ""
        raise DataError(f"{path}: empty, or not in a format that Pillow reads{example}") from None
    except Exception as error:  # Pillow's plugins raise many exception types for corrupt files.
        raise DataError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _validate_tiff(image: Any) -> None:
    """Reject extra pages, which Pillow would ignore, and extra bands, which it would drop or use as alpha."""
    tags, first_page_width = image.tag_v2, image.width
    color_band_count = _TIFF_COLOR_BAND_COUNTS.get(tags.get(PHOTOMETRIC_INTERPRETATION, 1), 3)
    has_alpha = tags.get(EXTRASAMPLES) in ((1,), (2,))
    if tags.get(SAMPLESPERPIXEL, 1) > color_band_count and not has_alpha:
        raise DataError(f"a TIFF with {tags[SAMPLESPERPIXEL]} bands; save it with 1 or 3 bands")
    # Narrower pages are thumbnails.
    page_count = sum(page.width >= first_page_width for page in ImageSequence.Iterator(image))
    if page_count > 1:
        raise DataError(f"a TIFF with {page_count} pages; save each page as a separate file")
    image.seek(0)


@cache
def _configure_pillow() -> None:
    from pi_heif import register_heif_opener

    register_heif_opener()
    # Pillow's pixel limit is a global, and its default rejects a 200-megapixel phone photo.
    Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
