"""Runs the job of a `mada train` command line in this process, so that its results stay in memory."""

import subprocess
import sys
from pathlib import Path

import yaml

from mada.api import JobResult, resolve_config, run_job, validate_config


def run_training_job(overrides: list[str], run_directory: Path) -> JobResult:
    """Train as `mada train OVERRIDES out=RUN_DIRECTORY` does."""
    command = [sys.executable, "-m", "mada", "train", "--show", *overrides]
    config = resolve_config(yaml.safe_load(subprocess.check_output(command)) | {"out": str(run_directory)})
    validate_config(config)
    return run_job(config)
