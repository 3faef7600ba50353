"""``mada train``."""

import secrets
from argparse import Namespace
from datetime import datetime
from pathlib import Path

import yaml

from mada.api.config import resolve_config
from mada.api.errors import ConfigError
from mada.cli.compose import ConfigComposer
from mada.cli.overrides import escape_override
from mada.cli.sweep import run_sweep


def run_train(arguments: Namespace) -> int:
    """Train one model or run a sweep, and return the exit code."""
    overrides = [escape_override(override, arguments.multirun) for override in arguments.overrides]
    composer = _create_composer(arguments.config, arguments.config_dir)
    keys = {override.partition("=")[0] for override in overrides}
    has_data_preset = composer.saved_config or keys & {"data", "task", "experiment"}
    if keys & {"data.source", "data.names"} and not has_data_preset:
        overrides.insert(0, "data=folder")
    if arguments.multirun:
        return run_sweep(overrides, composer, arguments.show, _generate_output_path())

    values = composer.compose_dict(overrides)
    if values["resume"] is True and not values["out"]:
        raise ConfigError("resume=true needs the run's directory. Add out=DIRECTORY.")
    config = resolve_config(values)
    if arguments.show:
        print(yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True), end="")
        return 0

    # These load torch, so they are imported only once the values have been accepted.
    from mada.api.job import run_job
    from mada.api.validation import validate_config

    with composer.extend_import_path():
        validate_config(config)
        run_job(config.replace_settings({"out": config.out or _generate_output_path()}))
    return 0


def _create_composer(saved_config: Path | None, config_directory: Path | None) -> ConfigComposer:
    if saved_config is not None:
        saved_config = (saved_config / "config.yaml" if saved_config.is_dir() else saved_config).absolute()
    if config_directory is not None:
        if not config_directory.is_dir():
            raise ConfigError(f"--config-dir needs a directory, and {config_directory} is not one.")
        config_directory = config_directory.absolute()
    return ConfigComposer(saved_config, config_directory)


def _generate_output_path() -> Path:
    """Return a path under ``runs/`` that differs even between commands started in the same second."""
    return Path("runs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}").absolute()
