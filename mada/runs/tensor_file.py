"""Reads and writes a run's safetensors files. Loading one runs no stored code."""

import errno
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from mada.data.storage.atomic import atomic_write
from mada.runs.errors import RunError
from mada.runs.formats import check_version
from mada.runs.migrations import FORMAT_VERSION


def save_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    """Write ``tensors`` atomically, with ``metadata`` and the format version in the header."""
    cpu_tensors: dict[str, Tensor] = {}
    storage_pointers: set[int] = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        pointer = tensor.untyped_storage().data_ptr()
        # safetensors rejects tensors that share a storage.
        cpu_tensors[name] = tensor.clone() if pointer in storage_pointers else tensor
        storage_pointers.add(pointer)
    with atomic_write(path) as temporary_path:
        temporary_path.touch()
        default_mode = (
            temporary_path.stat().st_mode
        )  # safetensors creates files that only the owner can read.
        try:
            save_file(cpu_tensors, temporary_path, {"format_version": str(FORMAT_VERSION), **metadata})
        except SafetensorError as error:
            raise OSError(errno.ENOSPC, str(error)) from error
        temporary_path.chmod(default_mode)


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata of a file that ``save_tensors`` wrote."""
    metadata = read_metadata(path)
    return load_file(path), metadata


def read_metadata(path: Path) -> dict[str, str]:
    """Read only the header's metadata, and check its format version."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise RunError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    if "format_version" not in metadata:
        raise RunError(f"{path} was not written by mada. Give a directory that `mada train` wrote.")
    check_version(metadata["format_version"], path)
    return metadata
