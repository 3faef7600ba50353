"""Reading and downloading of MNIST, USPS and SVHN through torchvision."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from mada.data.errors import DataError

_REQUIRED_FILES = {
    "mnist": ("MNIST/raw/",),
    "usps": ("usps.bz2", "usps.t.bz2"),
    "svhn": ("train_32x32.mat", "test_32x32.mat"),
}


def read_digits(
    name: str, root: Path, download: bool, include_test_set: bool = True
) -> tuple[NDArray, NDArray]:
    """Read a digit dataset.

    Parameters
    ----------
    name : {"mnist", "usps", "svhn"}
        The dataset.
    root : Path
        Directory of its files.
    download : bool
        Whether to download it if its files are missing or corrupt.
    include_test_set : bool
        Whether to append the test set to the training set.

    Returns
    -------
    images : uint8 ndarray of shape (n, height, width) or (n, height, width, 3)
    labels : ndarray of shape (n,)
    """
    try:
        try:
            splits = _load_splits(name, root, download=False)
        except Exception:  # torchvision raises many exception types for a corrupt file.
            if not download:
                raise
            splits = _download_splits(name, root)
    except Exception as error:
        advice = "" if download else ", or add data.download=true"
        cause = str(error).partition("\n")[0].partition(". ")[0] or "corrupt file"
        raise DataError(
            f"Cannot read {name.upper()} in {root} ({cause}). "
            f"Put {' and '.join(_REQUIRED_FILES[name])} there, set data.root{advice}."
        ) from error
    splits = splits if include_test_set else splits[:1]
    images = np.concatenate([np.asarray(split_images) for split_images, _ in splits])
    labels = np.concatenate([np.asarray(split_labels) for _, split_labels in splits])
    return images, labels


def _download_splits(name: str, root: Path) -> list[tuple[Any, Any]]:
    """Download to a temporary directory, and move the files into ``root`` only after parsing them."""
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f".{name}.lock"), TemporaryDirectory(prefix=".download", dir=root) as directory:
        with suppress(Exception):
            return _load_splits(name, root, download=False)  # Another run may have just downloaded them.
        splits = _load_splits(name, Path(directory), download=True)
        for path in filter(Path.is_file, list(Path(directory).rglob("*"))):
            destination = root / path.relative_to(directory)
            destination.parent.mkdir(parents=True, exist_ok=True)
            path.replace(destination)
    return splits


def _load_splits(name: str, root: Path, download: bool) -> list[tuple[Any, Any]]:
    """Return the (images, labels) of the training set and of the test set."""
    from torchvision import datasets

    if name == "svhn":
        splits = [datasets.SVHN(root, split_name, download=download) for split_name in ("train", "test")]
        return [(split.data.transpose(0, 2, 3, 1), split.labels) for split in splits]
    # torchvision's USPS downloads missing files even with download=False.
    if name == "usps" and not download and not all((root / file).exists() for file in _REQUIRED_FILES[name]):
        raise FileNotFoundError("not found")
    dataset_class = datasets.MNIST if name == "mnist" else datasets.USPS
    splits = [dataset_class(root, train, download=download) for train in (True, False)]
    if not all(map(len, splits)):
        raise EOFError("empty")
    return [(split.data, split.targets) for split in splits]
