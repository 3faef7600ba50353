"""The augmentation configs of ``--config-dir``, which ``data.augment=NAME`` selects."""

from pathlib import Path
from typing import Any, get_args

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from mada.api.errors import ConfigError
from mada.api.presets import ConfigValues, list_presets
from mada.data.settings import Augmentation

_GROUP = "augment"
_BUILT_IN_NAMES = ("auto", *get_args(Augmentation))


def resolve_augment_name(value: Any, config_directory: Path | None) -> Any:
    """Return the mapping in ``augment/<value>.yaml``, or ``value`` if it is built in or names no file."""
    if value not in _list_custom_names(config_directory):
        return value
    assert config_directory is not None
    path = config_directory / _GROUP / f"{value}.yaml"
    try:
        config = OmegaConf.to_container(OmegaConf.load(path), resolve=True, throw_on_missing=True)
    except (YAMLError, OmegaConfBaseException, UnicodeDecodeError) as error:
        raise ConfigError(f"Cannot read {path}: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict) or "_target_" not in config:
        raise ConfigError(f"{path} must be a mapping whose _target_ names a transform.")
    return config


def is_custom_augment_config(config: ConfigValues, config_directory: Path | None) -> bool:
    """Return whether ``config`` equals one of the augmentation files in ``config_directory``."""
    names = _list_custom_names(config_directory)
    return any(resolve_augment_name(name, config_directory) == config for name in names)


def _list_custom_names(config_directory: Path | None) -> list[str]:
    names = list_presets(_GROUP, config_directory) if config_directory else []
    return [name for name in names if name not in _BUILT_IN_NAMES]
