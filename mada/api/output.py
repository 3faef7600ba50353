"""The life cycle of a job's output directory: locking, overwriting, and recording a failure."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mada.api.errors import format_user_error
from mada.api.resume import list_changed_settings
from mada.api.schema import RunConfig
from mada.data.datasets.load import ensure_list
from mada.runs.directory import RunDirectory
from mada.runs.errors import RunError
from mada.runs.formats import write_text

logger = logging.getLogger(__name__)


@contextmanager
def lock_output_directory(config: RunConfig, *, is_main_process: bool) -> Iterator[RunDirectory | None]:
    """Lock ``config.out``, unless the run would destroy labels or another run there.

    Yields
    ------
    RunDirectory or None
        ``None`` if this process writes no files: ``config.out`` is not set, or it is not the main process.
    """
    if config.out is None or not is_main_process:
        yield None
        return
    directory = RunDirectory(config.out)
    label_paths = {
        Path(path).resolve() for path in (*ensure_list(config.data.labelled), *ensure_list(config.data.test))
    }
    for file in directory.outputs:
        if file.resolve() in label_paths:
            raise RunError(f"This run would replace {file}, which holds your labels. Choose another out=.")
    with directory.acquire_lock():
        if directory.is_started and not (config.resume or config.overwrite):
            content = (
                "a finished run" if directory.is_finished else "an unfinished run (resume=true continues it)"
            )
            raise RunError(
                f"{directory.path} holds {content}. Choose another out=, or add overwrite=true to replace it."
            )
        yield directory


@contextmanager
def open_training_directory(
    output_directory: RunDirectory | None, config: RunConfig, sweep_directory: Path | None
) -> Iterator[RunDirectory | None]:
    """Prepare the directory that training writes to, and write ``error.txt`` there if the job fails.

    Parameters
    ----------
    output_directory : RunDirectory or None
        From `lock_output_directory`. With ``None`` this yields ``None`` and does nothing.
    config : RunConfig
    sweep_directory : Path or None
        The ``out=`` with which to resume after an interrupt, if the job is part of a sweep.

    Yields
    ------
    RunDirectory or None
        ``output_directory``, or its replacement directory if a run is overwritten. The old run is replaced
        only once the new one has finished.
    """
    if output_directory is None:
        yield None
        return
    is_replacing = config.overwrite and output_directory.is_started
    directory = output_directory.replacement if is_replacing else output_directory
    is_resuming = (
        config.resume
        and directory.checkpoints
        and not (is_replacing and list_changed_settings(directory.read_config(), config))
    )
    directory.prepare_for_training(config.to_saved_dict(), reset=not is_resuming)
    try:
        yield directory
    except Exception as error:
        with suppress(OSError):  # The disk may be full.
            message = format_user_error(error) or f"{type(error).__name__}: {error}"
            write_text(directory.error, message + "\n")
        raise
    except KeyboardInterrupt:
        override = shlex.quote(f"out={sweep_directory or output_directory.path}")
        logger.error("To go on, repeat the command with resume=true %s", override)
        raise
    output_directory.promote_replacement()
    logger.info("Saved in %s", output_directory.path)
