"""The layout, locking and replacement of a run directory."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from mada.data.storage.atomic import atomic_write
from mada.runs.errors import RunError
from mada.runs.formats import check_version, read_json, write_text
from mada.runs.migrations import migrate_metrics

# This first line of config.yaml identifies a run directory, so its text is part of the format.
_CONFIG_HEADER = "# A mada run. Repeat it with: mada train --config THIS_FILE out=NEW_FOLDER\n"


class RunDirectory:
    """The paths of a run's files, and the operations that change several of them.

    Parameters
    ----------
    path : Path
        The directory. It need not exist.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.hyperparameters = path / "hyperparameters.json"
        self.fingerprints = path / "fingerprints.json"
        self.metrics = path / "metrics.json"
        self.history = path / "history.json"
        self.predictions = path / "predictions.csv"
        self.test_predictions = path / "test_predictions.csv"
        self.model = path / "model.safetensors"
        self.samples = path / "samples.safetensors"
        self.candidates = path / "candidates.safetensors"
        self.checkpoint = path / "checkpoint.pt"
        self.previous_checkpoint = path / "checkpoint.previous.pt"
        self.tensorboard = path / "tensorboard"
        self.error = path / "error.txt"
        self.report = path / "report.html"
        self._lock_path = path / ".lock"

    @property
    def is_run(self) -> bool:
        """Whether the directory has a config that mada wrote."""
        return self.config.is_file() and self.config.read_bytes().startswith(_CONFIG_HEADER.strip().encode())

    @property
    def is_finished(self) -> bool:
        """Whether ``metrics.json`` exists. A run writes it last."""
        return self.metrics.is_file()

    @property
    def is_started(self) -> bool:
        """Whether the directory holds results or a checkpoint, which a new run would destroy."""
        return self.is_finished or bool(self.checkpoints)

    @property
    def checkpoints(self) -> list[Path]:
        """The checkpoint files that exist, newest first."""
        return [path for path in (self.checkpoint, self.previous_checkpoint) if path.exists()]

    @property
    def outputs(self) -> list[Path]:
        """The files that a new run in this directory replaces, other than the config."""
        return [
            self.metrics,  # First, so that a partly cleared run does not count as finished.
            self.hyperparameters,
            self.fingerprints,
            self.history,
            self.predictions,
            self.test_predictions,
            self.error,
            self.model,
            self.samples,
            self.candidates,
            self.previous_checkpoint,
            self.checkpoint,
            self.report,
        ]

    @property
    def model_file(self) -> Path:
        """The existing model file. ``path`` may be that file itself."""
        model_path = self.path if self.path.is_file() else self.model
        if not model_path.is_file():
            raise RunError(f"There is no {model_path}. Give the directory of one finished run.")
        return model_path

    @property
    def replacement(self) -> RunDirectory:
        """The staging directory of a run that overwrites this one."""
        return RunDirectory(self.path / ".replacement")

    @property
    def source_only(self) -> RunDirectory:
        """The directory that holds the source-only baseline's checkpoints while it is trained."""
        return RunDirectory(self.path / ".source_only")

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory and lock it.

        Raises
        ------
        RunError
            If it holds files that are not a run's, or another process has the lock.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        if not self.is_run and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            raise RunError(
                f"{self.path} holds other files and is not a mada run. Give a new or empty directory as out=."
            )
        try:
            lock = FileLock(self._lock_path).acquire(blocking=False)
        except Timeout:
            raise RunError(
                f"Another run is writing to {self.path}. Wait for it, or choose another out=."
            ) from None
        with lock:
            self.promote_replacement()  # An earlier promotion may have been interrupted.
            yield

    def prepare_for_training(self, config: dict[str, Any], reset: bool) -> None:
        """Remove ``error.txt`` and temporary files.

        With ``reset``, also remove an earlier run's outputs, but no other files, and write ``config``.
        """
        for path in [self.error, *self.path.glob(".*.tmp")]:
            path.unlink(missing_ok=True)
        if reset:
            self.path.mkdir(exist_ok=True)
            self._remove_outputs()
            self.write_config(config)

    def save_checkpoint(self, content: memoryview) -> None:
        """Write a checkpoint atomically. The previous one is kept as a fallback until the run finishes."""
        self.path.mkdir(exist_ok=True)
        with atomic_write(self.checkpoint) as temporary_path:
            temporary_path.write_bytes(content)
            if self.checkpoint.exists():
                self.checkpoint.replace(self.previous_checkpoint)

    def promote_replacement(self) -> None:
        """Move a finished replacement into this directory.

        Its config moves first and its metrics last, so a later call completes an interrupted one.
        """
        replacement = self.replacement
        if not replacement.is_finished:
            return
        if replacement.config.exists():
            self._remove_outputs()
            replacement.config.replace(self.config)
        for entry in sorted(replacement.path.iterdir(), key=lambda entry: entry == replacement.metrics):
            entry.replace(self.path / entry.name)
        replacement.path.rmdir()

    def write_config(self, config: dict[str, Any]) -> None:
        """Write ``config.yaml``, with the header that identifies a run."""
        write_text(self.config, _CONFIG_HEADER + yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def read_config(self) -> dict[str, Any]:
        """Read ``config.yaml`` as it is stored, without migrating it."""
        try:
            config = yaml.safe_load(self.config.read_bytes())
        except yaml.YAMLError as error:
            raise RunError(f"{self.config} is damaged. Restore it from a copy.") from error
        check_version(config.get("format_version"), self.config)
        return config

    def read_metrics(self) -> dict[str, Any]:
        """Read ``metrics.json``, migrated to the current format."""
        return migrate_metrics(read_json(self.metrics))

    def _remove_outputs(self) -> None:
        for path in self.outputs:
            path.unlink(missing_ok=True)
        for directory in (self.tensorboard, self.source_only.path):
            shutil.rmtree(directory, ignore_errors=True)
