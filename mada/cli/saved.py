"""Loading of a run's ``config.yaml`` for ``--config``.

The file is untrusted, so it is read as literal values: Hydra would evaluate its interpolations, its defaults
list and its ``hydra`` section.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore

from mada.api.errors import ConfigError
from mada.api.presets import (
    CLASS_SECTIONS,
    SECTIONS,
    ConfigValues,
    fill_defaults,
    load_class_defaults,
    load_default_config,
)
from mada.cli.augment import is_custom_augment_config
from mada.cli.overrides import escape_interpolations
from mada.runs.formats import check_version
from mada.runs.migrations import migrate_config

_CONFIG_NAME = "saved_run"


def register_saved_config(path: Path, config_directory: Path | None, overridden_keys: Collection[str]) -> str:
    """Store a run's config in Hydra's ``ConfigStore``, and return its name there.

    Parameters
    ----------
    path : Path
        The run's ``config.yaml``.
    config_directory : Path or None
        The user's ``--config-dir``. The classes that its presets name, and its augmentations, are trusted.
    overridden_keys : collection of str
        The keys set on the command line. A ``_target_`` that is set there is trusted. The preset of a
        ``method`` or ``critic`` that is set there replaces the saved section. That of a ``model`` also
        resets the settings that depend on the model.
    """
    values = _read_saved_config(path)
    replaced_groups = [group for group in CLASS_SECTIONS if group in overridden_keys]
    for group in CLASS_SECTIONS:
        target = values[group].get("_target_")
        trusted_targets = list(load_class_defaults(group))
        if config_directory:
            trusted_targets += load_class_defaults(group, config_directory)
        if target not in trusted_targets and {group, f"{group}._target_"}.isdisjoint(overridden_keys):
            raise ConfigError(
                f"{path} names {target}, which is not part of mada, and importing it runs its code. "
                f"If you trust it, add its --config-dir, or {group}._target_={target}"
            )
    if isinstance(augment := values["data"].get("augment"), dict):
        if "data.augment" in overridden_keys:
            del values["data"]["augment"]  # Hydra would merge a new mapping into the saved one.
        elif not is_custom_augment_config(augment, config_directory):
            raise ConfigError(
                f"{path} has a data.augment that names {augment.get('_target_')}, and creating it runs its "
                "code. If you trust it, add the --config-dir that holds it, or set data.augment=NAME."
            )
    values = _escape_strings(fill_defaults(migrate_config(values)))
    presets: dict[str, str | None] = dict.fromkeys(replaced_groups)
    if "model" in overridden_keys:
        values = _reset_model_dependent_settings(values)
        presets |= {"critic": "margin", "model": None}  # The model comes last, and may override the critic.
    values |= {group: {} for group in CLASS_SECTIONS if group in presets}
    values["defaults"] = ["_self_", *({group: name} for group, name in presets.items())]
    ConfigStore.instance().store(_CONFIG_NAME, values)
    return _CONFIG_NAME


def _reset_model_dependent_settings(values: ConfigValues) -> ConfigValues:
    """Keep the data, the seed, the device and the method's class, and restore all other defaults."""
    defaults, method = load_default_config(), values["method"]
    return values | {
        "data": values["data"] | {"augment": defaults["data"]["augment"]},
        "model": defaults["model"],
        "trainer": defaults["trainer"] | {"device": values["trainer"]["device"]},
        "method": load_class_defaults("method").get(method.get("_target_"), method),
    }


def _read_saved_config(path: Path) -> ConfigValues:
    values = None
    if path.is_file() and path.suffix.lower() == ".yaml":
        try:
            values = yaml.safe_load(path.read_bytes())
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            location = f" near line {mark.line + 1}" if mark else ""
            raise ConfigError(
                f"{path} is damaged{location}. Fix its YAML syntax, or restore it from a copy."
            ) from error
    if not isinstance(values, dict) or not all(isinstance(values.get(key), dict) for key in SECTIONS):
        raise ConfigError(f"--config needs a run's config.yaml, and {path} is not one.")
    check_version(values.get("format_version"), path)
    if hydra_keys := sorted({"hydra", "defaults"} & values.keys()):
        raise ConfigError(f"{path} has a {hydra_keys[0]} section, which mada never writes. Remove it.")
    return values


def _escape_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escape_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_strings(item) for item in value]
    return escape_interpolations(value) if isinstance(value, str) else value
