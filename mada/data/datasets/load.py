"""Loading of the task that the ``data`` settings describe."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from platformdirs import user_cache_path

from mada.data.datasets.assemble import assemble_task
from mada.data.datasets.benchmarks import BENCHMARKS, BENCHMARKS_WITH_TEST_SPLIT, read_domain
from mada.data.datasets.class_matching import match_classes
from mada.data.datasets.digits import load_digit_pair, load_mnist_m, load_sklearn_digits
from mada.data.errors import DataError
from mada.data.images.image_format import ImageFormat
from mada.data.readers.array_listing import cache_arrays
from mada.data.readers.arrays import ArrayDataset, get_feature_names, get_input_shape
from mada.data.readers.class_names import parse_class_names
from mada.data.readers.image_folder import read_listing
from mada.data.readers.labeled_samples import read_labeled_samples
from mada.data.readers.listing import Listing, ReaderOptions, concatenate_listings
from mada.data.settings import DataSettings
from mada.data.storage.cache import get_cache_directory
from mada.data.storage.sample_store import InMemoryStore
from mada.data.task import Task

_DIGIT_PAIRS = ("usps_mnist", "mnist_usps", "svhn_mnist", "usps_usps")


def validate_data_settings(settings: DataSettings) -> None:
    """Raise ``DataError`` if a setting is missing or unsupported for the dataset ``settings.name``."""
    reader_keys = ["path_column", "label_column", "class_level"]
    if settings.name == "folder" or settings.name in BENCHMARKS:
        if not (settings.target and (settings.source or parse_class_names(settings.names).index_to_name)):
            raise DataError(f"data={settings.name} needs data.source=... and data.target=...")
        unsupported_keys = [] if settings.name == "folder" else ["test", *reader_keys]
    elif settings.name in (*_DIGIT_PAIRS, "digits", "mnist_m", "mnist_blend"):
        unsupported_keys = [
            "source",
            "target",
            "test",
            "classes",
            "labelled",
            "unknown",
            "names",
            *reader_keys,
        ]
    else:
        raise DataError(f"Unknown data.name={settings.name}. Select a dataset with data=NAME.")
    for key in unsupported_keys:
        if getattr(settings, key):
            raise DataError(
                f"data={settings.name} does not support data.{key}. For your own images, add data=folder."
            )


def load_task(
    settings: DataSettings,
    image_format: ImageFormat | None,
    seed: int,
    arrays: Mapping[str, ArrayDataset] | None = None,
    classes: Sequence[str] | None = None,
    feature_names: Sequence[str] | None = None,
) -> Task:
    """Load the source, target and test data.

    Parameters
    ----------
    settings : DataSettings
        Settings that have passed ``validate_data_settings``.
    image_format : ImageFormat or None
        Preprocessing parameters. None keeps ``arrays`` unprocessed, and permits no image files.
    seed : int
        Seed of the random splits and of the label shift.
    arrays : mapping, optional
        The inputs that are not image files, keyed by "source", "target", "test" or "labelled".
    classes : sequence of str, optional
        The classes of a source without images. The task's source then has one placeholder sample per class.
    feature_names : sequence of str, optional
        The order of the columns of every DataFrame in ``arrays``. Defaults to that of the first.
    """
    rng, shift = np.random.default_rng(seed), settings.shift
    root = settings.root or user_cache_path("mada") / "data"
    download = settings.root is None if settings.download is None else settings.download
    if settings.name == "folder" or settings.name in BENCHMARKS:
        arrays = arrays or {}
        feature_names = feature_names or get_feature_names(arrays.values())
        arrays = {role: dataset.align_columns(feature_names) for role, dataset in arrays.items()}
        return _load_listed_task(settings, image_format, arrays, classes, root, rng)
    assert image_format is not None
    if settings.name == "digits":
        return load_sklearn_digits(image_format, shift, rng)
    if settings.name == "mnist_m":
        return load_mnist_m(root, download, image_format, get_cache_directory(settings.cache), shift, rng)
    if settings.name == "mnist_blend":
        backgrounds = read_domain("shifts", "photo", "target", root)
        return load_digit_pair("mnist", "mnist", root, download, image_format, shift, rng, backgrounds)
    source_name, target_name = settings.name.split("_")
    return load_digit_pair(source_name, target_name, root, download, image_format, shift, rng)


def _load_listed_task(
    settings: DataSettings,
    image_format: ImageFormat | None,
    arrays: Mapping[str, ArrayDataset],
    classes: Sequence[str] | None,
    root: Path,
    rng: np.random.Generator,
) -> Task:
    """Load user data or the domains of an image benchmark."""
    is_benchmark, cache_directory = settings.name != "folder", get_cache_directory(settings.cache)
    input_shape = None if image_format else get_input_shape(arrays["target" if classes else "source"])
    options = ReaderOptions(settings.root, settings.path_column, settings.label_column, settings.class_level)

    def read_input(role: Any, location: str, target_paths: Collection[str] = ()) -> Listing:
        if role in arrays:
            return cache_arrays(
                arrays[role], image_format, input_shape, cache_directory, read_item_labels=role != "target"
            )
        if image_format is None:
            raise DataError(
                f"The source is arrays of shape {input_shape}, so the {role} must be too. {location} is not."
            )
        if is_benchmark:
            return read_domain(settings.name, location, role, root)
        return read_listing(location, options, target_paths)

    # Read a benchmark's source first, so that an invalid domain name is reported before any missing file.
    source_locations = ensure_list(settings.source)
    sources = [read_input("source", location) for location in source_locations] if is_benchmark else []
    assert settings.target
    target = read_input("target", settings.target)
    test_location = settings.target if settings.name in BENCHMARKS_WITH_TEST_SPLIT else settings.test
    test = read_input("test", test_location) if test_location else None
    user_targets = [] if is_benchmark else [listing for listing in (target, test) if listing]
    if classes:
        placeholders = InMemoryStore(torch.zeros(len(classes), 1))
        origin = str(settings.source or "data.names")
        sources = [Listing(origin, list(classes), list(classes), samples=placeholders)]
    elif not is_benchmark:
        target_paths = {
            os.path.realpath(path)
            for listing in user_targets
            if not listing.has_relocated_paths
            for path in listing.paths
        }
        sources = [read_input("source", location, target_paths) for location in source_locations]
    for listing in user_targets:
        _reject_relocation_into_source(listing, sources)
    labeled = [
        read_input("labelled", path)
        if "labelled" in arrays
        else read_labeled_samples(path, settings.root, target)
        for path in ensure_list(settings.labelled)
    ]
    listings = match_classes(
        sources,
        target,
        test,
        labeled,
        index_to_name=parse_class_names(settings.names).index_to_name,
        target_classes=settings.classes,
        add_unknown_class=settings.unknown,
    )
    task = assemble_task(
        listings,
        image_format=image_format,
        cache_directory=cache_directory,
        shift=settings.shift,
        rng=rng,
        split_domain=is_benchmark and [source.paths for source in sources] == [target.paths],
    )
    return replace(task, has_synthetic_source=bool(classes))


def _reject_relocation_into_source(target: Listing, sources: Sequence[Listing]) -> None:
    """Raise if the missing files of a target table were resolved to source files of the same names."""
    if target.has_relocated_paths and not set(target.paths).isdisjoint(concatenate_listings(sources).paths):
        raise DataError(
            f"The images of {target.origin} were not found: only the source has files of those names. "
            "Set data.root to the directory that contains them."
        )


def ensure_list(value: str | Sequence[str] | None) -> Sequence[str]:
    """Wrap a string in a list, and convert None to an empty list."""
    return [value] if isinstance(value, str) else value or []
