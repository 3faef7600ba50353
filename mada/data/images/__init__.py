"""Image decoding, preprocessing and augmentation."""

from mada.data.images.augment import augment_batch
from mada.data.images.image_format import ImageFormat

__all__ = ["ImageFormat", "augment_batch"]
