"""Config composition with Hydra, whose errors become one line that names the fix."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from mada.api.errors import ConfigError, format_unknown_setting
from mada.api.presets import CLASS_SECTIONS, CONFIG_DIRECTORY, GROUPS, ConfigValues, list_presets
from mada.cli.augment import resolve_augment_name
from mada.cli.overrides import quote_value
from mada.cli.saved import register_saved_config
from mada.runs.formats import flatten_config


def parse_overrides(overrides: Iterable[str]) -> list[Override]:
    """Parse ``KEY=VALUE`` strings with Hydra's grammar, or raise a `ConfigError`."""
    parsed = []
    for text in overrides:
        try:
            parsed.append(OverridesParser.create().parse_override(text))
        except HydraException as error:
            raise ConfigError(
                f"Cannot read {text!r}. Write KEY=VALUE, and quote special characters: KEY=\"'...'\"."
            ) from error
    return parsed


@dataclass(frozen=True)
class ConfigComposer:
    """Applies command-line overrides to the packaged config tree, or to a run's saved config."""

    saved_config: Path | None = None
    """The ``config.yaml`` of ``--config``, which replaces the packaged primary config."""
    config_directory: Path | None = None
    """The directory of ``--config-dir``, with the user's presets and Python modules."""

    def compose_dict(self, overrides: Sequence[str]) -> ConfigValues:
        """Compose the settings of one job as nested dicts, for `resolve_config`."""
        values = to_container(self.compose_config(overrides))
        if "augment" in (data := values["data"]):
            data["augment"] = resolve_augment_name(data["augment"], self.config_directory)
        return values

    def compose_config(self, overrides: Sequence[str], include_hydra: bool = False) -> DictConfig:
        """Compose the config of one job, with Hydra's own section if ``include_hydra``."""
        parsed = parse_overrides(overrides)
        for override in parsed:
            self._validate_override(override)
        config_name = self.prepare_primary_config(overrides)
        try:
            with initialize_hydra():
                return compose(
                    config_name, [*self.search_path_overrides, *overrides], return_hydra_config=include_hydra
                )
        except (HydraException, OmegaConfBaseException, YAMLError) as error:
            choices = [str(override.input_line) for override in parsed if override.key_or_group in GROUPS]
            if len(choices) < len(parsed) and not isinstance(error, MissingConfigException):
                _reject_unknown_keys(parsed, OmegaConf.to_container(self.compose_config(choices)))
            raise ConfigError(str(error).strip().partition("\n")[0]) from error

    def prepare_primary_config(self, overrides: Sequence[str]) -> str:
        """Return the name of Hydra's primary config, after registering the saved one if there is one."""
        if self.saved_config is None:
            return "config"
        overridden_keys = [override.key_or_group for override in parse_overrides(overrides)]
        return register_saved_config(self.saved_config, self.config_directory, overridden_keys)

    @property
    def search_path_overrides(self) -> list[str]:
        """The overrides that add ``config_directory`` to Hydra's search path."""
        if self.config_directory is None:
            return []
        return [f"hydra.searchpath=[{quote_value(f'file://{self.config_directory}')}]"]

    @contextmanager
    def extend_import_path(self) -> Iterator[None]:
        """Add ``config_directory`` to ``sys.path``, so that a ``_target_`` can name a module in it."""
        original_path = sys.path[:]
        if self.config_directory:
            sys.path.append(str(self.config_directory))
        try:
            yield
        finally:
            sys.path[:] = original_path

    def _validate_override(self, override: Override) -> None:
        key, value = override.key_or_group, override.value()
        if override.is_sweep_override():
            raise ConfigError(f"{override.input_line} has several values. Add -m to run a sweep.")
        if key not in GROUPS:
            return
        if self.saved_config and key not in (*CLASS_SECTIONS, "model"):
            raise ConfigError(
                f"{key}= cannot be combined with --config, because other saved settings depend on it. Change "
                "single settings, such as seed=2, or give data.source and data.target instead of --config."
            )
        built_in = list_presets(key)
        custom = list_presets(key, self.config_directory) if self.config_directory else []
        if value in built_in and value in custom:
            raise ConfigError(f"{key}={value} is built in. Rename the file in {self.config_directory}.")
        if value not in built_in + custom:
            raise ConfigError(f"Unknown {key}={value}. {_format_preset_hint(str(value), built_in + custom)}")


def initialize_hydra() -> initialize_config_dir:
    """Return the context manager within which Hydra reads the packaged config tree."""
    return initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3")


def to_container(config: DictConfig) -> ConfigValues:
    """Convert ``config`` to nested dicts, with its interpolations resolved."""
    try:
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise ConfigError(f"This choice needs {error.full_key}=...") from error
    except OmegaConfBaseException as error:
        raise ConfigError(str(error).partition("\n")[0]) from error
    return values


def _reject_unknown_keys(overrides: list[Override], values: Any) -> None:
    known_keys = [key for key in flatten_config(values) if not key.endswith("_target_")]
    for key in (override.key_or_group for override in overrides if not override.is_add()):
        if key not in known_keys and key not in GROUPS and not key.startswith("hydra"):
            raise ConfigError(format_unknown_setting(key, _format_key_hint(key, known_keys)))


def _format_key_hint(key: str, known_keys: list[str]) -> str | None:
    section, _, leaf = key.rpartition(".")
    if same_leaf := [name for name in known_keys if name.rpartition(".")[2] == leaf]:
        return f"Did you mean {' or '.join(same_leaf)}?"
    if matches := get_close_matches(key, known_keys, n=1, cutoff=0.85):
        return f"Did you mean {matches[0]}?"
    siblings = [name for name in known_keys if name.rpartition(".")[0] == section]
    return f"Choose from: {', '.join(siblings)}." if siblings else None


def _format_preset_hint(name: str, presets: list[str]) -> str:
    """Suggest the preset of that ``name`` in another group, or else the closest of ``presets``."""
    matches = [f"{group}={name}" for group in GROUPS if name in list_presets(group)]
    matches = matches or get_close_matches(name, presets, n=1)
    suggestion = f"Did you mean {' or '.join(matches)}? " if matches else ""
    return f"{suggestion}Choose from: {', '.join(presets)}."
