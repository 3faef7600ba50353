"""Selects the checkpoint from which a run resumes."""

import logging

import torch

from mada.data.task import Task
from mada.runs.checkpoint_file import Checkpoint, load_checkpoint_file
from mada.runs.directory import RunDirectory
from mada.runs.errors import RunError
from mada.runs.migrations import is_same_data

logger = logging.getLogger(__name__)


def read_checkpoint(
    run_directory: RunDirectory, task: Task, fingerprint: str, device: torch.device
) -> Checkpoint | None:
    """Return the newest intact checkpoint, or ``None`` if the run has no checkpoint file.

    A newer checkpoint that is damaged is deleted.

    Raises
    ------
    RunError
        If every checkpoint is damaged, or if the data or the device type differs from the checkpoint's.
    """
    damaged_paths = []
    for path in run_directory.checkpoints:
        if (checkpoint := load_checkpoint_file(path)) is None:
            damaged_paths.append(path)
            continue
        if not is_same_data(checkpoint, fingerprint, task.source.labels.tolist(), len(task.unlabelled)):
            raise RunError(
                f"The images have changed since {path} was saved. Restore them, or choose another out=."
            )
        if checkpoint.device_type != device.type:
            raise RunError(
                f"{path} was saved on {checkpoint.device_type}, and cannot resume on {device.type}. "
                f"Set trainer.device={checkpoint.device_type}."
            )
        for damaged_path in damaged_paths:
            logger.warning("%s is damaged. Resuming from step %d.", damaged_path, checkpoint.step)
            damaged_path.unlink()  # Otherwise the next save would keep it instead of the intact one.
        return checkpoint
    if damaged_paths:
        raise RunError(
            f"{damaged_paths[0]} is damaged. Restore it, or add overwrite=true to restart the run."
        )
    return None
