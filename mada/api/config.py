"""Config resolution: every ``auto`` is decided here, so that a saved config holds only values.

Modules that load torch are imported inside the functions, after the schema has accepted the values.
"""

import os
from pathlib import Path
from typing import Any

from mada.api.errors import ConfigError
from mada.api.presets import ConfigValues, fill_defaults, load_default_config, load_preset, merge_configs
from mada.api.schema import SPLIT_KEYS, RunConfig
from mada.data.settings import IN_MEMORY_DATA
from mada.models.spec import CUSTOM_BACKBONE, FEATURES_BACKBONE, ModelSettings
from mada.objective.defaults import resolve_auto_value
from mada.runs.directory import RunDirectory
from mada.training.settings import compute_default_steps

_DINOV2_SMALL = "vit_small_patch14_dinov2"  # The backbone on which 196 pixels and int8 were measured.
_DIRECTORY_VARIABLES = {"root": "MADA_DATA", "cache": "MADA_CACHE"}


def resolve_config(values: ConfigValues, *, defer_host_settings: bool = False) -> RunConfig:
    """Fill in defaults, decide each ``auto``, make paths absolute, and check types and ranges.

    The one ``auto`` that remains is ``trainer.steps``. It depends on the number of classes, so the job calls
    `resolve_steps` once it has read the data.

    Parameters
    ----------
    values : dict
        The composed settings, with the layout of ``config.yaml``. They are not modified.
    defer_host_settings : bool
        Leave out `resolve_host_settings`, for a job that may run on another machine and calls it there.

    Returns
    -------
    RunConfig

    Raises
    ------
    ConfigError
        For a value of the wrong type or range. torch is not loaded before this, unless the source is a
        saved run, whose model file supplies the ``model`` section.
    """
    values = fill_defaults(values)
    _make_paths_absolute(values)
    if source_run := find_source_run(values["data"]["name"], values["data"]["source"]):
        values["model"] |= _load_source_model_settings(source_run, values["model"])
    _resolve_model_dependent_settings(values)
    if isinstance(values["data"]["names"], str):
        values["data"]["names"] = [values["data"]["names"]]
    config = _resolve_names_file(RunConfig.from_dict(values))
    return config if defer_host_settings else resolve_host_settings(config)


def resolve_host_settings(config: RunConfig) -> RunConfig:
    """Decide the settings that depend on the machine: device, precision, data root and cache directory."""
    from mada.models.device import DeviceConfig, supports_int8

    updates: dict[str, Any] = {
        f"data.{key}": Path(_to_absolute_path(os.environ[variable]))
        for key, variable in _DIRECTORY_VARIABLES.items()
        if getattr(config.data, key) is None and os.environ.get(variable)
    }
    trainer = config.trainer
    if "auto" in (trainer.device, trainer.precision):
        device_config = DeviceConfig.from_settings(trainer.device, trainer.precision)
        device_type = device_config.device.type
        if trainer.device == "auto":
            updates["trainer.device"] = device_type
        if trainer.precision == "auto":
            use_int8 = (
                device_config.precision == "fp32"
                and (config.model.frozen or config.model.concat_frozen)
                and _is_dinov2_small(dict(config.model))
                and supports_int8(device_type)
            )
            updates["trainer.precision"] = "int8" if use_int8 else device_config.precision
    return config.replace_settings(updates)


def resolve_steps(config: RunConfig, num_classes: int) -> RunConfig:
    """Decide ``trainer.steps=auto`` from the number of classes."""
    if not config.has_auto_steps:
        return config
    return config.replace_settings({"trainer.steps": compute_default_steps(num_classes, config.model.frozen)})


def resolve_backbone(config: RunConfig, *, source_has_features: bool) -> RunConfig:
    """Replace a frozen backbone with ``features`` if the source holds feature vectors instead of images."""
    model = config.model
    if model.backbone == CUSTOM_BACKBONE or find_source_run(config.data.name, config.data.source):
        return config
    if not source_has_features:
        if model.backbone == FEATURES_BACKBONE:
            raise ConfigError("model.backbone=features needs a source of shape (n, features).")
        return config
    if not model.frozen:
        raise ConfigError(f"The source holds features, and {model.backbone} takes images. Omit model=.")
    return config.replace_settings(
        {"model.backbone": FEATURES_BACKBONE, "model.weights": None, "model.pretrained": True}
    )


def find_source_run(data_name: str, source: object) -> Path | None:
    """Return the run directory or model file that ``data.source`` names, or ``None`` for other sources."""
    if data_name != "folder" or not isinstance(source, str):
        return None
    run = RunDirectory(Path(source))
    return run.path if run.path.suffix == ".safetensors" or run.model.is_file() or run.is_run else None


def _make_paths_absolute(values: ConfigValues) -> None:
    data = values["data"]
    # A benchmark's source, target and test are names of domains.
    split_keys = SPLIT_KEYS if data["name"] == "folder" else ["labelled"]
    path_settings = [(values, "out"), (values["model"], "weights")]
    path_settings += [(data, key) for key in (*_DIRECTORY_VARIABLES, *split_keys)]
    for section, key in path_settings:
        if not (value := section[key]):
            section[key] = None
        elif isinstance(value, list):
            section[key] = [_to_absolute_path(path) for path in value]
        else:
            section[key] = _to_absolute_path(value)


def _to_absolute_path(path: object) -> str:
    if path == IN_MEMORY_DATA:
        return IN_MEMORY_DATA
    return os.path.abspath(os.path.expanduser(str(path)))  # noqa: PTH100, PTH111


def _load_source_model_settings(source_run: Path, requested: ConfigValues) -> ConfigValues:
    """Load the ``model`` section of a saved run, and reject ``requested`` settings that conflict with it."""
    from mada.models.backbones import FROM_SCRATCH
    from mada.runs.model_file import read_architecture

    architecture = read_architecture(RunDirectory(source_run).model_file)
    saved = architecture.model_dump(include=set(ModelSettings.model_fields))
    if requested["backbone"] != CUSTOM_BACKBONE:
        defaults = merge_configs(load_default_config(), load_preset("model", "dinov2_small"))["model"]
        for key, value in saved.items():
            if requested[key] not in (defaults[key], value, None, "auto"):
                raise ConfigError(
                    f"model.{key}={requested[key]} conflicts with the source: {source_run} has "
                    f"model.{key}={value}, and keeps its architecture. Omit the model settings."
                )
    is_from_scratch = saved["backbone"] in FROM_SCRATCH or (
        saved["backbone"] == CUSTOM_BACKBONE and not saved["normalise"]
    )
    return saved | {"pretrained": saved["frozen"] or not is_from_scratch, "weights": None}


def _resolve_model_dependent_settings(values: ConfigValues) -> None:
    """Replace, in ``values``, each ``auto`` that depends only on other settings."""
    data, model, trainer = values["data"], values["model"], values["trainer"]
    is_pretrained = bool(model["pretrained"] or model["weights"])
    values["method"] = {
        key: resolve_auto_value(key, value, is_pretrained) for key, value in values["method"].items()
    }
    if model["concat_frozen"] == "auto":
        model["concat_frozen"] = is_pretrained and not model["frozen"]
    if data["augment"] == "auto":
        data["augment"] = _select_augmentation(model, is_pretrained)
    if model["image_size"] == "auto":
        model["image_size"] = _select_image_size(model, model["frozen"])
    if model["frozen_image_size"] == "auto":
        model["frozen_image_size"] = _select_image_size(model, True) if model["concat_frozen"] else None
    if model["normalise"] == "auto":
        model["normalise"] = model["frozen"]
    if trainer["cuda_graph"] == "auto":
        trainer["cuda_graph"] = trainer["compile"]
    if trainer["backbone_lr_scale"] == "auto":
        trainer["backbone_lr_scale"] = 0.1 if is_pretrained else 1.0


def _select_augmentation(model: ConfigValues, is_pretrained: bool) -> str:
    if is_pretrained:
        return "strong" if model["concat_frozen"] and not model["frozen"] else "crop"
    return "affine_patch" if model["backbone"] == "lenet" else "affine_colour"


def _select_image_size(model: ConfigValues, is_frozen: bool) -> int | None:
    """Return the side in pixels, or ``None`` for the backbone's default."""
    if is_frozen and _is_dinov2_small(model):
        return 196
    return 224 if "dinov2" in str(model["backbone"]) else None


def _is_dinov2_small(model: ConfigValues) -> bool:
    return str(model["backbone"]).partition(".")[0] == _DINOV2_SMALL


def _resolve_names_file(config: RunConfig) -> RunConfig:
    """Replace a ``data.names`` that is the path of a ``.txt`` file with the file's entries."""
    names = config.data.names
    if not (isinstance(names, list) and len(names) == 1 and names[0].lower().endswith(".txt")):
        return config
    from mada.data.readers.class_names import read_class_names

    return config.replace_settings({"data.names": read_class_names(Path(names[0]).expanduser())})
