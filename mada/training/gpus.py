"""Assigns the jobs of a parallel sweep to a machine's GPUs."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from mada.models.device import DeviceConfig


@contextmanager
def reserve_gpu(lock_directory: Path, device: str) -> Iterator[None]:
    """Make the current CUDA device a GPU that no other job has reserved.

    If there are more jobs than GPUs, they are assigned round-robin.

    Parameters
    ----------
    lock_directory : Path
        Shared by all jobs of the sweep.
    device : str
        ``trainer.device``. Only ``auto`` and ``cuda`` reserve a GPU.
    """
    gpu_count = torch.cuda.device_count()
    if (
        gpu_count < 2
        or device not in ("auto", "cuda")
        or DeviceConfig.from_settings(device).device.type != "cuda"
    ):
        yield
        return
    for slot in count():
        try:
            lock = FileLock(lock_directory / f"{platform.node()}-{slot}.lock").acquire(blocking=False)
        except Timeout:
            continue
        with lock, torch.cuda.device(slot % gpu_count):
            yield
        return
