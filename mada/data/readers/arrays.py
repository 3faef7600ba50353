"""Reader for Python objects (arrays, DataFrames, Datasets, file contents), and for .npy and .npz files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from io import TextIOBase
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from mada.data.errors import DataError, format_truncated_list
from mada.data.images.alpha_channel import SAMPLED_IMAGE_COUNT, describe_alpha_data
from mada.data.images.decode import decode_image, preprocess_image
from mada.data.images.image_format import ImageFormat
from mada.data.readers.data_frames import find_column_order, read_data_frame

MAX_FEATURES = 8192
LABEL_KEYS = ("y", "labels", "label")
_INPUT_KEYS = ("x", "features", "images")
_ITEM_INPUT_KEYS = (*_INPUT_KEYS, "pixel_values", "image", "img")  # In order of precedence.


class ArrayDataset(NamedTuple):
    """Inputs that are given as Python objects instead of image files.

    Attributes
    ----------
    origin : str
        The name of the input in messages.
    inputs : ndarray of shape (n, ...), sequence or Dataset
        The items of a sequence or a Dataset are single inputs, (input, label) pairs or dictionaries.
    labels : ndarray of shape (n,), optional
        Labels that were given separately from the inputs.
    feature_names : tuple of str, optional
        The column names, if the inputs were a DataFrame.
    label_name : str, optional
        The name of the labels, if they were a named column.
    """

    origin: str
    inputs: Any
    labels: NDArray | None = None
    feature_names: tuple[str, ...] | None = None
    label_name: str | None = None

    @property
    def has_files(self) -> bool:
        """Whether the inputs are a list of image files: paths, file contents or file objects."""
        return isinstance(self.inputs, list | tuple) and _is_file(self.inputs[0])

    def list_paths(self) -> list[str] | None:
        """Return the absolute paths of the inputs, or None unless all of them are paths."""
        if not (self.has_files and _are_paths(self.inputs)):
            return None
        return [os.path.abspath(Path(path).expanduser()) for path in self.inputs]  # noqa: PTH100

    def align_columns(self, feature_names: Sequence[str] | None) -> ArrayDataset:
        """Put the columns of a DataFrame in the order of ``feature_names``. Raise if the names differ."""
        if not (feature_names and self.feature_names):
            return self
        if (order := find_column_order(self.feature_names, feature_names, self.origin)) is None:
            return self
        return self._replace(inputs=self.inputs[:, order], feature_names=tuple(feature_names))


def get_feature_names(datasets: Iterable[ArrayDataset]) -> tuple[str, ...] | None:
    """Return the column names of the first of ``datasets`` that was a DataFrame."""
    return next((dataset.feature_names for dataset in datasets if dataset.feature_names), None)


def read_arrays(value: Any, origin: str) -> ArrayDataset | None:
    """Interpret a user-supplied input as an ``ArrayDataset``.

    Parameters
    ----------
    value : object
        An array, tensor, DataFrame, sparse matrix, Pillow image, file content, file object, sequence,
        Dataset, (X, y) or (paths, y) pair, or one or more paths.
    origin : str
        The name of the input in messages.

    Returns
    -------
    ArrayDataset or None
        None if ``value`` is one or more paths, without labels.
    """
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | Path):
        value = value[0]
    if isinstance(value, str | Path):
        path = Path(value)
        return _read_numpy_file(path.expanduser()) if path.suffix.lower() in (".npy", ".npz") else None
    if isinstance(value, Image.Image) or _is_file(value):
        return ArrayDataset(origin, [value])
    if _is_inputs_and_labels(value):
        return _read_inputs_and_labels(value[0], value[1], origin)
    if hasattr(value, "shape") and not is_hugging_face_dataset(value):
        array, feature_names = (
            read_data_frame(value, origin) if hasattr(value, "columns") else (convert_to_numpy(value), None)
        )
        if array.ndim == 1 and array.size and (isinstance(array[0], Image.Image) or _is_file(array[0])):
            return None if _are_paths(array) else ArrayDataset(origin, list(array))
        if array.ndim < 2 or not array.size or array.dtype.kind not in "biuf":
            raise DataError(
                f"{origin} is an array of {array.dtype} with shape {array.shape}. Pass a numeric array with "
                "one row for each input: (n, features) or (n, channels, height, width)."
            )
        return ArrayDataset(origin, array, feature_names=feature_names)
    if isinstance(value, IterableDataset):
        return ArrayDataset(origin, value)
    if hasattr(value, "__getitem__") and hasattr(value, "__len__") and not isinstance(value, dict):
        if not len(value):
            raise DataError(f"{origin} is empty.")
        if isinstance(value, Dataset) or not _are_paths(value):
            return ArrayDataset(origin, value)
    return None


def is_hugging_face_dataset(value: Any) -> bool:
    """Return whether ``value`` is a Dataset of the library ``datasets``, which is no torch Dataset."""
    return hasattr(type(value), "column_names") and hasattr(type(value), "features")


def _is_file(value: Any) -> bool:
    """Return whether ``value`` is a path, the content of a file, or a file object."""
    return isinstance(value, str | Path | bytes | bytearray) or callable(getattr(value, "read", None))


def _are_paths(values: Any) -> bool:
    return all(isinstance(value, str | Path) for value in values)


def _is_inputs_and_labels(value: Any) -> bool:
    """Return whether ``value`` is an (X, y) pair, as opposed to two paths or two images."""
    if not isinstance(value, tuple) or len(value) != 2:
        return False
    return (
        not (isinstance(value[1], Image.Image) or _is_file(value[1])) and convert_to_numpy(value[1]).ndim <= 2
    )


def _read_inputs_and_labels(inputs: Any, labels: Any, origin: str) -> ArrayDataset:
    # NumPy would convert a NaN in a list of strings to "nan".
    label_array = np.array(labels, object) if isinstance(labels, list | tuple) else convert_to_numpy(labels)
    dataset = read_arrays(inputs, origin)
    if dataset is None and isinstance(inputs, Iterable) and not isinstance(inputs, str | Mapping):
        dataset = ArrayDataset(origin, list(inputs))
    if dataset is None or label_array.shape not in ((len(dataset.inputs),), (len(dataset.inputs), 1)):
        raise DataError(
            f"{origin}: a pair (X, y) must hold an array or a list of image paths X, and one label for each "
            f"row of X, but y has shape {label_array.shape}."
        )
    return dataset._replace(labels=label_array.ravel(), label_name=getattr(labels, "name", None))


def _read_numpy_file(path: Path) -> ArrayDataset | None:
    try:
        content = np.load(path)
        if isinstance(content, np.ndarray):
            arrays = {"x": content}
        else:
            arrays = {key.lower(): content[key] for key in content}
    except (ValueError, EOFError, BadZipFile) as error:
        raise DataError(
            f"Cannot read {path}. Save numeric or string arrays, not object arrays, with numpy.savez."
        ) from error
    inputs = (
        list(arrays.values()) if len(arrays) == 1 else [arrays[key] for key in _INPUT_KEYS if key in arrays]
    )
    labels = [arrays[key] for key in LABEL_KEYS if key in arrays]
    if len(inputs) != 1 or len(labels) > 1:
        raise DataError(
            f"{path} contains {format_truncated_list(arrays) or 'no arrays'}. "
            "Save the inputs under the key X, and any labels under the key y."
        )
    return read_arrays((inputs[0], labels[0]) if labels else inputs[0], str(path))


def get_input_shape(dataset: ArrayDataset) -> tuple[int, ...]:
    """Return the shape of the first input without image preprocessing, or () if it is an image file."""
    first_item = next(_iterate_items(dataset.inputs))
    if _is_file(_split_item(first_item, dataset.origin)[0]):
        return ()
    shape = read_items([first_item], dataset.origin, None, None)[0].shape[1:]
    if len(shape) == 1 and shape[0] > MAX_FEATURES:
        raise DataError(
            f"{dataset.origin} has {shape[0]:,} features; the limit is {MAX_FEATURES:,}. Use PCA first."
        )
    return shape


def iterate_array_batches(
    dataset: ArrayDataset,
    image_format: ImageFormat | None,
    batch_size: int,
    input_shape: tuple[int, ...] | None = None,
) -> Iterator[tuple[NDArray, list[Any]]]:
    """Validate and stack the inputs of ``dataset`` in batches.

    Parameters
    ----------
    dataset : ArrayDataset
        The inputs.
    image_format : ImageFormat or None
        If set, the inputs are preprocessed like image files. Otherwise their values are unchanged.
    batch_size : int
        Maximum number of inputs in a batch.
    input_shape : tuple of int, optional
        Required shape of each input if ``image_format`` is None. Defaults to that of the batch's first input.

    Yields
    ------
    batch : ndarray of shape (m, ...)
        uint8 images, or float32 values.
    labels : list
        The labels of those items that have one.
    """
    inputs = dataset.inputs
    if image_format and isinstance(inputs, np.ndarray) and inputs.ndim == 3 and dataset.labels is None:
        if len(inputs) == 3:
            raise DataError(
                f"{dataset.origin} has shape {inputs.shape}, which is one color image or three gray images. "
                "Add an axis: X[None] for one image, or X[:, None] for three."
            )
        if inputs.shape[2] in (1, 3, 4):  # Too narrow for a stack of gray images.
            inputs = inputs[None]
    for items in batched(_iterate_items(inputs), batch_size, strict=False):
        yield read_items(items, dataset.origin, image_format, input_shape)


def read_items(
    items: Sequence[Any], origin: str, image_format: ImageFormat | None, input_shape: tuple[int, ...] | None
) -> tuple[NDArray, list[Any]]:
    """Convert the items of a sequence or a Dataset to one batch of ``iterate_array_batches``."""
    split_items = [_split_item(item, origin) for item in items]
    values, labels = [item[0] for item in split_items], [item[1] for item in split_items if len(item) > 1]
    try:
        if image_format:
            return np.stack([_preprocess_input(value, image_format) for value in values]), labels
        return _stack_inputs(values, input_shape), labels
    except (DataError, TypeError) as error:
        raise DataError(f"{origin}: {error}.") from None


def describe_array_channels(dataset: ArrayDataset) -> list[str]:
    """Return a note if an array of images may be misread because one of its axes has length 4."""
    inputs = dataset.inputs
    if not isinstance(inputs, np.ndarray):
        return []
    if inputs.ndim == 3 and len(inputs) == 4 and dataset.labels is None:
        return [f"{dataset.origin} is read as four gray images. If it is one RGBA image, pass X[None]."]
    if inputs.ndim == 4 and 4 in (inputs.shape[1], inputs.shape[3]):
        with suppress(DataError):  # The reader reports it.
            sampled_inputs = inputs[:: max(1, len(inputs) // SAMPLED_IMAGE_COUNT)]
            return describe_alpha_data(dataset.origin, list(map(_to_image, sampled_inputs)))
    return []


def _iterate_items(inputs: Any) -> Iterator[Any]:
    return (
        iter(inputs) if isinstance(inputs, IterableDataset) else map(inputs.__getitem__, range(len(inputs)))
    )


def _split_item(item: Any, origin: str) -> Sequence[Any]:
    """Return (input,) or (input, label, ...)."""
    if not isinstance(item, Mapping):
        return item if _is_sample_tuple(item) else (item,)
    inputs, labels = ([item[key] for key in keys if key in item] for keys in (_ITEM_INPUT_KEYS, LABEL_KEYS))
    if not inputs:
        raise DataError(
            f"{origin} has items with the keys {format_truncated_list(map(repr, item), 20)}. "
            "Rename the input's column to 'image' or 'features', and the label's to 'label'."
        )
    return inputs[0], *labels


def _is_sample_tuple(item: Any) -> bool:
    """Return whether ``item`` is (input, ...), as opposed to a sequence of scalars."""
    return isinstance(item, tuple | list) and (
        isinstance(item[0], Image.Image) or _is_file(item[0]) or bool(getattr(item[0], "shape", ()))
    )


def _preprocess_input(value: Any, image_format: ImageFormat) -> NDArray:
    if not _is_file(value):
        return preprocess_image(_to_image(value), image_format)
    if isinstance(value, str | Path):
        return decode_image(str(value), image_format)
    if isinstance(value, bytes | bytearray):
        return decode_image(bytes(value), image_format)
    if isinstance(value, TextIOBase) or getattr(value, "closed", False):
        raise DataError("a file object is closed or in text mode; open it with mode='rb'")
    with suppress(AttributeError, OSError):  # A stream is read from its position.
        value.seek(0)
    return decode_image(value.read(), image_format)


def convert_to_numpy(value: Any) -> NDArray:
    """Convert a tensor, a sparse matrix or any array-like value to an array."""
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() else value).numpy()
    if hasattr(value, "toarray"):
        if value.shape[1] > MAX_FEATURES:
            raise DataError(
                f"A sparse matrix has {value.shape[1]:,} features; the limit is {MAX_FEATURES:,}. "
                "Use an SVD first."
            )
        return value.toarray()
    return np.asarray(value)


def _stack_inputs(values: list[Any], input_shape: tuple[int, ...] | None) -> NDArray:
    """Stack ``values`` as float32, except that uint8 images keep their dtype."""
    if any(map(_is_file, values)):
        raise DataError("an input is an image file, but the model takes arrays; pass arrays or tensors")
    arrays = [
        np.atleast_3d(convert_to_numpy(value)).transpose(2, 0, 1)
        if isinstance(value, Image.Image)
        else convert_to_numpy(value)
        for value in values
    ]
    expected_shape = input_shape or arrays[0].shape
    for array in arrays:
        if array.dtype.kind not in "biuf":
            raise DataError(
                f"an input has dtype {array.dtype}; pass each input as an image, a tensor or an array, "
                "alone or in an (input, label) pair"
            )
        if array.shape != expected_shape:
            raise DataError(f"an input has shape {array.shape}, but the model takes {expected_shape}")
    batch = np.stack(arrays)
    batch = batch if batch.dtype == np.uint8 and batch.ndim > 2 else batch.astype(np.float32)
    if not np.isfinite(batch).all():
        raise DataError("an input contains NaN or infinite values; remove or replace them")
    return batch


def _to_image(value: Any) -> Image.Image:
    """Convert an array of shape (height, width), (height, width, channels) or (channels, height, width)."""
    if isinstance(value, Image.Image):
        return value
    array = convert_to_numpy(value)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and (array.shape[2] > 4 or isinstance(value, Tensor)):
        array = array.transpose(1, 2, 0)
    if (
        array.ndim not in (2, 3)
        or min(array.shape[:2]) <= 4
        or np.atleast_3d(array).shape[2] not in (1, 3, 4)
    ):
        raise DataError(
            f"an input has shape {array.shape}, but the model takes images (n, channels, height, width)"
        )
    white_level = 1 if array.dtype.kind in "fb" else 255
    if not (array.min() >= -1e-3 and array.max() <= white_level + 1e-3):
        raise DataError(
            f"an image's values range from {array.min():.3g} to {array.max():.3g}. Pass floats from 0 to 1 "
            "or integers from 0 to 255, without Normalize: the model normalizes its inputs"
        )
    return Image.fromarray((array.squeeze() * (255 / white_level)).round().astype(np.uint8))
