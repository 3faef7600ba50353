"""Digit tasks: scikit-learn's digits, pairs of MNIST, USPS and SVHN, and MNIST-M."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from mada.data.datasets.benchmarks import read_mnist_m
from mada.data.datasets.digit_files import read_digits
from mada.data.datasets.label_shift import sample_long_tail, sample_per_class, sample_power_law_weights
from mada.data.images.decode import decode_image, preprocess_image
from mada.data.images.file_store import open_image_files
from mada.data.images.image_format import ImageFormat
from mada.data.readers.listing import Listing
from mada.data.storage.sample_store import InMemoryStore
from mada.data.task import Split, Task

_DIGIT_CLASSES = tuple("0123456789")
_MAX_BACKGROUND_COUNT = 500
_TRAINING_FRACTION = 0.85


def load_sklearn_digits(image_format: ImageFormat, shift: float, rng: np.random.Generator) -> Task:
    """Split scikit-learn's 1,797 digits (Alpaydin and Kaynak) into a source half and a corrupted target half.

    ``shift`` is the exponent of the label shift of the target training samples.
    """
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = (digits.images * (255 / 16)).round().astype(np.uint8), digits.target
    source_indices, target_indices = np.array_split(rng.permutation(len(labels)), 2)
    source = _create_split("digits", images, labels, source_indices, image_format)
    target = _create_split("digits", _corrupt_digits(images, rng), labels, target_indices, image_format)
    return _create_task(source, target.select(sample_long_tail(labels[target_indices], shift, rng)), target)


def _corrupt_digits(images: NDArray, rng: np.random.Generator) -> NDArray:
    """Upscale to 28 × 28, rotate by 25°, halve the contrast, and add horizontal stripes and noise."""
    upscaled = (Image.fromarray(image).resize((28, 28), Image.Resampling.BILINEAR) for image in images)
    rotated = np.stack([np.asarray(image.rotate(-25, Image.Resampling.BILINEAR)) for image in upscaled])
    stripes = 45 * np.sin(np.arange(28)[:, None] + rng.uniform(0, 2 * np.pi, (len(images), 1, 1)))
    return (80 + stripes + 0.5 * rotated + rng.normal(0, 12, rotated.shape)).clip(0, 255).astype(np.uint8)


def load_digit_pair(
    source_name: str,
    target_name: str,
    root: Path,
    download: bool,
    image_format: ImageFormat,
    shift: float,
    rng: np.random.Generator,
    backgrounds: Listing | None = None,
) -> Task:
    """Build a digit task with the protocol of Tong et al. (2022).

    The source is class-balanced, the target's class proportions follow a power law, and 15% of each domain
    is held out. The held-out target samples are scored.

    Parameters
    ----------
    source_name, target_name : {"mnist", "usps", "svhn"}
        The domains. If they are equal, the source gets the even indices and the target the odd ones.
    root, download
        See ``read_digits``.
    image_format : ImageFormat
        Preprocessing parameters.
    shift : float
        Exponent of the power law.
    rng : numpy.random.Generator
        Source of randomness.
    backgrounds : Listing, optional
        Photos to blend the target digits with.
    """
    stride, num_classes = 2 if source_name == target_name else 1, len(_DIGIT_CLASSES)
    images, labels = read_digits(source_name, root, download)
    indices, _ = _split_indices(np.arange(0, len(labels), stride), rng)
    counts = np.full(num_classes, np.bincount(labels[indices]).min())
    indices = indices[sample_per_class(labels[indices], counts, rng)]
    source = _create_split(source_name, images, labels, indices, image_format)

    images, labels = read_digits(target_name, root, download)
    if backgrounds is not None:
        images = _blend_backgrounds(images, backgrounds.paths, rng)
    indices, held_out_indices = _split_indices(np.arange(stride - 1, len(labels), stride), rng)
    weights = sample_power_law_weights(num_classes, shift, rng)
    counts = np.floor((np.bincount(labels[indices]) / weights).min() * weights + 1e-9).astype(int)
    indices = indices[sample_per_class(labels[indices], counts, rng)]
    training_target = _create_split(target_name, images, labels, indices, image_format)
    target = _create_split(target_name, images, labels, held_out_indices, image_format)
    return _create_task(source, training_target, target)


def _blend_backgrounds(digits: NDArray, paths: Sequence[str], rng: np.random.Generator) -> NDArray:
    """Return the absolute difference between each digit and a random crop of a photo, as in MNIST-M."""
    photo_format, side = ImageFormat(224, 3, 1.0, "bilinear"), digits.shape[1]
    photos = np.stack(
        [decode_image(path, photo_format) for path in rng.permutation(paths)[:_MAX_BACKGROUND_COUNT]]
    )
    windows = sliding_window_view(photos, (side, side), axis=(2, 3))
    photo_index, top, left = rng.integers([len(windows), *windows.shape[2:4]], size=(len(digits), 3)).T
    crops, digits = np.moveaxis(windows[photo_index, :, top, left], 1, -1), digits[..., None]
    return np.maximum(crops, digits) - np.minimum(crops, digits)


def load_mnist_m(
    root: Path,
    download: bool,
    image_format: ImageFormat,
    cache_directory: Path,
    shift: float,
    rng: np.random.Generator,
) -> Task:
    """Build the task from MNIST's training set to MNIST-M's training and test sets.

    The parameters are those of ``load_digit_pair``. Only MNIST can be downloaded.
    """
    listings = read_mnist_m(root, "train"), read_mnist_m(root, "test")
    images, labels = read_digits("mnist", root, download, include_test_set=False)
    stores = open_image_files([listing.paths for listing in listings], image_format, cache_directory)
    target, test = (
        Split.from_class_names(store, listing.paths, listing.labels, _DIGIT_CLASSES)
        for store, listing in zip(stores, listings, strict=True)
    )
    source = _create_split("mnist", images, labels, np.arange(len(labels)), image_format)
    return _create_task(
        source, target.select(sample_long_tail(target.labels.numpy(), shift, rng)), target, test
    )


def _split_indices(indices: NDArray, rng: np.random.Generator) -> list[NDArray]:
    """Split ``indices`` at random into training and held-out indices."""
    return np.split(rng.permutation(indices), [round(_TRAINING_FRACTION * len(indices))])


def _create_split(
    dataset_name: str, images: NDArray, labels: NDArray, indices: NDArray, image_format: ImageFormat
) -> Split:
    indices = np.sort(indices)
    pixels = np.stack([preprocess_image(Image.fromarray(images[index]), image_format) for index in indices])
    names = [f"{dataset_name}/{index}" for index in indices]
    return Split(InMemoryStore(torch.from_numpy(pixels)), names, torch.from_numpy(labels[indices]).long())


def _create_task(source: Split, training_target: Split, target: Split, test: Split | None = None) -> Task:
    return Task(
        classes=_DIGIT_CLASSES,
        source=source,
        unlabelled=training_target.images,
        held_out_labels=training_target.labels,
        target=target,
        test=test,
        unlabelled_names=training_target.names,
    )
