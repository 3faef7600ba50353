"""Protection of an existing ``--out`` file.

The content of a file cannot show that a user has edited it, for example by correcting a label. The cache
directory therefore records the digest of each file that a command writes.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mada.api.errors import ConfigError


def prepare_output_file(
    path: Path, suffixes: tuple[str, ...], overwrite: bool, inputs: Iterable[str | Path] = ()
) -> None:
    """Validate ``--out`` and create its parent directory.

    Parameters
    ----------
    path : Path
    suffixes : tuple of str
        The accepted suffixes, in lowercase.
    overwrite : bool
        Whether ``path`` may be an existing file other than an unchanged earlier output.
    inputs : iterable of str or Path
        The command's input files, which are never replaced.
    """
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise ConfigError(f"--out must name a {' or '.join(suffixes)} file, not {path}.")
    if any(path.resolve() == Path(input_path).resolve() for input_path in inputs):
        raise ConfigError(f"--out would replace the input {path}. Choose another file.")
    has_content = path.is_file() and path.stat().st_size > 0
    if has_content and not overwrite and not _is_unchanged_output(path):
        raise ConfigError(
            f"{path} exists, and is not an unchanged earlier output of this command. "
            "Choose another --out, or add --overwrite."
        )
    path.parent.mkdir(parents=True, exist_ok=True)


def record_output_file(path: Path) -> None:
    """Record the digest of a file that was just written, so that a later command may replace it."""
    record_path = _get_record_path(path)
    with suppress(OSError):  # With a read-only cache, replacing the file needs --overwrite.
        record_path.parent.mkdir(parents=True, exist_ok=True)
        record_path.write_bytes(_compute_file_digest(path))


def _is_unchanged_output(path: Path) -> bool:
    record_path = _get_record_path(path)
    return record_path.is_file() and record_path.read_bytes() == _compute_file_digest(path)


def _get_record_path(path: Path) -> Path:
    from mada.data.storage.cache import get_cache_directory  # Loads torch.

    return get_cache_directory(None) / "outputs" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()


def _compute_file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
