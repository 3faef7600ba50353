"""Atomic file writes."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces ``path`` if the block succeeds.

    Parameters
    ----------
    path : Path
        The destination file.
    durable : bool
        Whether to call ``fsync`` before the rename. Without it, a power failure may leave the file empty.

    Raises
    ------
    OSError
        If the write fails. The error names ``path``, not the temporary file.
    """
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.filename not in (None, str(temporary_path)):
            raise
        cause = error.strerror or "the disk is full"  # NumPy reports a short write without strerror.
        raise OSError(
            error.errno, f"cannot write it ({cause}). Free disk space or choose another path.", str(path)
        ) from error
    finally:
        temporary_path.unlink(missing_ok=True)
