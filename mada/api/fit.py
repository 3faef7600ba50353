"""``mada.fit``: training from Python, with the defaults of the command line."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from torch import nn

from mada.api.config import resolve_config
from mada.api.console import log_to_console, log_to_host_only
from mada.api.errors import ConfigError, format_unknown_setting
from mada.api.job import JobResult, run_job
from mada.api.presets import (
    SECTIONS,
    ConfigValues,
    format_class_path,
    load_class_defaults,
    load_default_config,
    load_preset,
    merge_configs,
)
from mada.api.validation import validate_config
from mada.critics import Critic
from mada.data.images.custom_augment import Transform
from mada.data.readers.arrays import ArrayDataset, read_arrays
from mada.data.settings import IN_MEMORY_DATA
from mada.models.device import default_torch_modes
from mada.models.encoders import has_trained_norm_layers
from mada.models.spec import CUSTOM_BACKBONE
from mada.objective.base import Objective
from mada.runs.model_file import TrainedModel
from mada.runs.predictor import Predictor


def fit(
    source: Any,
    target: Any,
    labelled: Any = None,
    test: Any = None,
    out: str | Path | None = None,
    seed: int = 0,
    *,
    model: str | nn.Module = "dinov2_small",
    method: str | type[Objective] = "mada",
    steps: int | None = None,
    critic: str | type[Critic] | None = None,
    augment: str | Transform | None = None,
    settings: Mapping[str, Any] | None = None,
    verbose: bool = True,
) -> Predictor:
    """Train on a labeled source and an unlabeled target, as ``mada train data=folder`` does.

    Parameters
    ----------
    source : path, pair (X, y), torch Dataset of (input, label), or None
        The labeled domain. X is an array or a tensor of features of shape (n_source, n_features), or of
        images, and y has shape (n_source,). The path may be that of a finished run. ``None`` needs the
        setting ``data.names``.
    target : path, X, pair (X, y), or torch Dataset
        The domain to adapt to. The labels of a pair are only scored.
    labelled : same forms as ``source``, or a list of paths, optional
        A few labeled target samples to train on.
    test : same forms as ``source``, optional
        Labeled target samples that are only scored.
    out : str or Path, optional
        The output directory. Without it nothing is saved.
    seed : int, default=0
        The seed of the initial weights, the batches and the data split.
    model : str or nn.Module, default="dinov2_small"
        The name of a preset, or a module that maps a batch to its features. A copy of the module is
        trained, unless none of its parameters requires a gradient. Feature inputs need neither.
    method : str or subclass of Objective, default="mada"
        The training objective.
    steps : int, optional
        The number of training steps. The default depends on ``model``.
    critic : str or subclass of Critic, optional
        The critic of ``method="mada"``. The default depends on ``model``.
    augment : str or callable, optional
        The name of an augmentation preset, or a transform from one float tensor of shape (channels, height,
        width) to another. It is applied to each training sample at every step, unless the backbone is frozen.
    settings : mapping, optional
        Any other settings, with the keys of the command line: ``{"trainer.lr": 1e-4, "overwrite": True}``.
    verbose : bool, default=True
        Print a description of the data and a summary of the run. With ``False`` these messages reach only
        the handlers that the program has configured for the ``mada`` logger or the root logger.

    Returns
    -------
    Predictor
        The trained model, with ``classes``, ``metrics``, ``predict`` and ``probabilities``.

    Examples
    --------
    >>> predictor = mada.fit((X, y), X_target)  # doctest: +SKIP
    >>> probabilities = predictor.probabilities(X_target)  # doctest: +SKIP
    """
    with ExitStack() as stack:
        stack.enter_context(log_to_console() if verbose else log_to_host_only())
        stack.enter_context(default_torch_modes())
        arrays, overrides = _read_splits(source=source, target=target, labelled=labelled, test=test)
        overrides |= {"seed": seed, "out": out, "data.name": "folder"}
        if steps is not None:
            overrides["trainer.steps"] = steps
        transform = augment if callable(augment) else None
        if augment is not None:
            overrides["data.augment"] = augment if transform is None else IN_MEMORY_DATA
        overrides |= settings or {}
        module = model if isinstance(model, nn.Module) else None
        values = _compose_presets(model, method, critic, overrides)
        if module is not None and arrays:  # A Dataset's random transforms would fill the shared cache.
            values["data"]["cache"] = stack.enter_context(TemporaryDirectory())
        _apply_overrides(values, overrides)

        config = resolve_config(values)
        validate_config(config)
        result = run_job(config, arrays, module, transform=transform)
        return _create_predictor(result, values, module)


def _read_splits(**splits: Any) -> tuple[dict[str, ArrayDataset], dict[str, Any]]:
    """Return the splits that are in memory, and the ``data.*`` override of every split."""
    arrays, overrides = {}, {}
    for key, value in splits.items():
        is_path = value is None or isinstance(value, str | Path)
        if not is_path and (dataset := read_arrays(value, f"The {key}")):
            arrays[key], value = dataset, IN_MEMORY_DATA
        elif not is_path and not (key in ("source", "labelled") and isinstance(value, list | tuple)):
            raise ConfigError(
                f"The {key} must be one path, an array or a Dataset, not a {type(value).__name__}."
            )
        overrides[f"data.{key}"] = value
    return arrays, overrides


def _compose_presets(
    model: str | nn.Module, method: str | type, critic: str | type | None, overrides: Mapping[str, Any]
) -> ConfigValues:
    model_values = (
        _load_module_preset(model, overrides)
        if isinstance(model, nn.Module)
        else load_preset("model", str(model))
    )
    values = merge_configs(load_default_config(), model_values)
    for group, choice in [("method", method), ("critic", critic)]:
        if isinstance(choice, str):
            values = merge_configs(values, load_preset(group, choice))
        elif choice is not None:
            values = merge_configs(values, _load_subclass_preset(group, choice))
    return values


def _load_module_preset(module: nn.Module, overrides: Mapping[str, Any]) -> ConfigValues:
    """Load the preset whose training mode suits ``module``: frozen, fine-tuned or from scratch."""
    is_trainable = any(parameter.requires_grad for parameter in module.parameters())
    is_frozen = overrides.get("model.frozen", not is_trainable)
    is_pretrained = overrides.get("model.pretrained", is_frozen or has_trained_norm_layers(module))
    preset = load_preset("model", "dinov2_small" if is_frozen else "timm" if is_pretrained else "lenet")
    return merge_configs(preset, {"model": {"backbone": CUSTOM_BACKBONE, "pretrained": is_pretrained}})


def _load_subclass_preset(group: str, cls: type) -> ConfigValues:
    """Return a section for ``cls``, with the settings of its nearest built-in base class."""
    class_defaults = load_class_defaults(group)
    base_paths = map(format_class_path, cls.__mro__)
    inherited = next((class_defaults[path] for path in base_paths if path in class_defaults), {})
    return {group: inherited | {"_target_": cls}}


def _apply_overrides(values: ConfigValues, overrides: Mapping[str, Any]) -> None:
    for dotted_key, value in overrides.items():
        section, _, key = dotted_key.rpartition(".")
        if section not in SECTIONS and dotted_key not in values.keys() - SECTIONS:
            raise ConfigError(format_unknown_setting(dotted_key))
        values.get(section, values)[key] = _to_yaml_types(value)


def _to_yaml_types(value: Any) -> Any:
    """Convert paths, tuples and NumPy scalars, at any depth, to types that YAML can store."""
    if isinstance(value, list | tuple):
        return [_to_yaml_types(item) for item in value]
    if isinstance(value, Mapping):
        return {_to_yaml_types(key): _to_yaml_types(item) for key, item in value.items()}
    if isinstance(value, Path):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value


def _create_predictor(result: JobResult, values: ConfigValues, module: nn.Module | None) -> Predictor:
    device, metrics = values["trainer"]["device"], result.metrics
    if result.classifier is None:
        return Predictor(values["out"], device, model=module)
    model = TrainedModel(result.classifier, metrics["precision"], metrics["target_class_shares"])
    predictor = Predictor(model, device, cache=values["data"]["cache"])
    predictor.metrics = metrics
    return predictor
