"""Conversion of images with an embedded ICC profile to sRGB."""

from functools import lru_cache
from io import BytesIO
from itertools import product

import numpy as np
from PIL import Image, ImageCms

# By the color space signature in a profile's header: the mode that it transforms, and the image modes that it
# applies to. Pillow opens a 16-bit gray-alpha PNG as RGBA.
_COLOR_SPACES = {
    b"GRAY": ("L", {"L", "LA", "RGBA", "I", "I;16", "I;16B", "F"}),
    b"RGB ": ("RGB", {"RGB", "RGBA", "P", "PA"}),
    b"CMYK": ("CMYK", {"CMYK"}),
}
_TEST_LEVELS = (0, 16, 48, 96, 160, 224, 255)
_MAX_SRGB_DEVIATION = 2  # The sRGB profiles of different vendors differ by rounding.


def get_srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from the profile of ``image`` to sRGB, without decoding ``image``.

    Return None if there is no profile, if it is equivalent to sRGB, or if it is corrupt or for another color
    space. Web browsers ignore the latter two as well.
    """
    profile = image.info.get("icc_profile")
    if not isinstance(profile, bytes):
        return None
    profile_mode, image_modes = _COLOR_SPACES.get(profile[16:20], ("", set()))
    return _build_transform(profile, profile_mode) if image.mode in image_modes else None


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Apply the embedded profile of an 8-bit image. The result keeps its transparency and EXIF data."""
    if (transform := get_srgb_transform(image)) is None:
        return image
    rgba_image = image.convert("RGBA") if image.has_transparency_data else None
    result = transform.apply((rgba_image or image).convert(transform.input_mode))
    if rgba_image:
        result.putalpha(rgba_image.getchannel("A"))
    result.info = {key: value for key, value in image.info.items() if key != "transparency"}
    del result.info["icc_profile"]
    return result


@lru_cache(maxsize=16)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    colors = list(product(_TEST_LEVELS, repeat=Image.getmodebands(mode)))
    test_image = Image.frombytes(mode, (len(colors), 1), np.array(colors, np.uint8).tobytes())
    deviation = np.asarray(transform.apply(test_image), int) - np.asarray(test_image.convert("RGB"))
    return transform if np.abs(deviation).max() > _MAX_SRGB_DEVIATION else None
