"""The config tree that ships with the package, read without Hydra. It holds every default."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from mada.api.errors import ConfigError

CONFIG_DIRECTORY = Path(str(files("mada.conf")))
GROUPS = ("data", "model", "method", "critic", "task", "ablation", "experiment")
SECTIONS = ("data", "model", "trainer", "method", "critic")
CLASS_SECTIONS = ("method", "critic")
"""The sections that hold a ``_target_`` class and its constructor's arguments."""

type ConfigValues = dict[str, Any]
"""A config, or part of one, as nested dicts with the layout of ``config.yaml``."""


def list_presets(group: str, config_directory: Path = CONFIG_DIRECTORY) -> list[str]:
    """Return the sorted names of the YAML files of a config group."""
    return sorted(file.stem for file in (config_directory / group).glob("*.yaml"))


def load_class_defaults(group: str, config_directory: Path = CONFIG_DIRECTORY) -> dict[str, ConfigValues]:
    """Load the default section of each method or critic, keyed by its ``_target_``."""
    sections = [
        yaml.safe_load(file.read_bytes()) for file in sorted((config_directory / group).glob("*.yaml"))
    ]
    return {
        section["_target_"]: section
        for section in sections
        if isinstance(section, dict) and "_target_" in section
    }


def load_default_config() -> ConfigValues:
    """Load ``conf/config.yaml`` and the default critic, with no other preset applied."""
    config = yaml.safe_load((CONFIG_DIRECTORY / "config.yaml").read_bytes())
    del config["defaults"]
    return config | load_preset("critic", "margin")


def fill_defaults(config: ConfigValues) -> ConfigValues:
    """Return a copy of ``config`` with the default of each missing setting.

    A config that was saved before a setting existed lacks it.
    """
    defaults = load_default_config() | {
        group: load_class_defaults(group).get(config[group].get("_target_"), {}) for group in CLASS_SECTIONS
    }
    return defaults | config | {section: defaults[section] | config[section] for section in SECTIONS}


def load_preset(group: str, name: str) -> ConfigValues:
    """Load a ``model``, ``method`` or ``critic`` preset, merged with those in its defaults list."""
    if name not in list_presets(group):
        raise ConfigError(f"Unknown {group}={name}. Choose from: {', '.join(list_presets(group))}.")
    text = (CONFIG_DIRECTORY / group / f"{name}.yaml").read_text("utf-8")
    values = yaml.safe_load(text)
    inherited: ConfigValues = {}
    for entry in values.pop("defaults", []):
        ((base_group, base_name),) = entry.items() if isinstance(entry, dict) else [(group, entry)]
        inherited = merge_configs(inherited, load_preset(base_group.removeprefix("override /"), base_name))
    return merge_configs(inherited, values if text.startswith("# @package _global_") else {group: values})


def merge_configs(config: ConfigValues, overrides: ConfigValues) -> ConfigValues:
    """Return ``config`` with ``overrides`` applied.

    A section of ``overrides`` with a ``_target_`` replaces the whole section. Any other is merged by key.
    """
    return config | {
        key: config.get(key, {}) | value if key in SECTIONS and "_target_" not in value else value
        for key, value in overrides.items()
    }


def format_class_path(cls: type) -> str:
    """Return the dotted path by which a ``_target_`` names ``cls``."""
    return f"{cls.__module__}.{cls.__qualname__}"
