"""Converts what earlier releases stored to the current format. No other module handles older formats.

The functions take and return stored keys, not Python names. A format 1 model has no calibration, so its
probabilities are its softmax.
"""

import json
import re
from typing import Any

FORMAT_VERSION = 2
SUPPORTED_VERSIONS = ("1", "2")

_REMOVED_METHOD_SETTINGS = {
    "alpha",
    "gapless_weight",
    "lead",
    "memory",
    "ramp",
    "settle",
    "shifted_neighbour_weight",
    "shifted_threshold",
    "task_weight",
}
# Settings that format 2 added, or whose default it changed.
_CHANGED_DEFAULTS = {
    "data": {"augment"},
    "model": {"trained_blocks", "patch_mean", "normalise", "dropout", "image_size"},
    "trainer": {"frozen_start", "backbone_lr_scale", "steps"},
    "method": {"centre", "threshold", "neighbour_weight", "rebalance", "warmup"},
}
# Settings whose default for a fine-tuned backbone changed with ``model.concat_frozen``.
_CHANGED_FINE_TUNING_DEFAULTS = {
    "data": {"augment"},
    "model": {"concat_frozen", "frozen_image_size", "trained_blocks", "batch_norm"},
    "trainer": {"backbone_lr_scale", "layer_decay", "label_smoothing"},
    "method": {"warmup"},
}
# The constants of the releases whose model files store no hyperparameters. They must not follow the defaults.
_ORIGINAL_PREDICTION_HYPERPARAMETERS = {
    "min_normalized_width": 32,
    "vote_margin_slope": 3.5,
    "min_confidence_fraction": 1e-3,
    "max_runner_up_fraction": 0.9,
    "novelty_distance": 3.0,
    "novelty_norm_slope": 30.0,
    "max_norm_ratio": 2.0,
    "novelty_confidence_slope": 3.0,
    "unknown_novelty_start": 0.6,
    "unknown_novelty_end": 0.85,
    "prior_smoothing": 0.01,
}


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a current config with the same data, network and training.

    ``method=mada`` keeps the settings that it still has.
    """
    if config.get("format_version") != 1:
        return config
    data, model = config["data"], config["model"]
    is_pretrained = bool(model.get("pretrained") or model.get("weights"))
    if data.get("augment") == "auto" and not is_pretrained:
        data = data | {"augment": "affine_patch"}
    return config | {
        "format_version": FORMAT_VERSION,
        "data": data,
        "model": _add_model_settings(model),
        "method": _migrate_method(config["method"], is_pretrained),
        "trainer": config["trainer"] | {"frozen_start": False},
    }


def _migrate_method(method: dict[str, Any], is_pretrained: bool) -> dict[str, Any]:
    if method.get("_target_") == "mada.objective.mada.MadaLoss":
        method = {key: value for key, value in method.items() if key not in _REMOVED_METHOD_SETTINGS}
        method["centre"] = "auto"
        if method.get("warmup") == "auto":
            method["warmup"] = 0.1
        if method.get("guide") == "plan":
            method["guide"] = "auto"
    elif method.get("_target_") == "mada.objective.self_training.SelfTraining":
        method = method | {"centre": False}
        if method.get("rebalance") == "auto":
            method["rebalance"] = 0.6 if is_pretrained else 0.8
    return method


def _add_model_settings(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"trained_blocks": None, "patch_mean": False, "normalise": fields.get("frozen")}


def restore_original_defaults(
    config: dict[str, Any], saved_config: dict[str, Any], stored_config: dict[str, Any]
) -> dict[str, Any]:
    """Give a resuming command the defaults that applied when its run started.

    Parameters
    ----------
    config : dict
        The config of the repeated command.
    saved_config : dict
        The run's config, already migrated.
    stored_config : dict
        The run's config as it is stored, which identifies the release in which the run started.
    """
    changes = list(_CHANGED_DEFAULTS.items()) if stored_config["format_version"] == 1 else []
    if "concat_frozen" not in stored_config["model"] and config["trainer"]["frozen_start"]:
        changes += _CHANGED_FINE_TUNING_DEFAULTS.items()
    restored = dict(config)
    for section, keys in changes:
        common_keys = keys & saved_config[section].keys() & config[section].keys()
        restored[section] = restored[section] | {key: saved_config[section][key] for key in common_keys}
    return restored


def migrate_architecture(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """Add the fields that format 1 lacks, with the values that reproduce its preprocessing."""
    if version != 1:
        return fields
    return _add_model_settings(fields) | {"crop_mode": "center", "white": (65535, 1)}


def migrate_prediction_hyperparameters(stored: dict[str, Any]) -> dict[str, Any]:
    """Add the values that a model file does not store, because they were constants when it was written."""
    return _ORIGINAL_PREDICTION_HYPERPARAMETERS | stored


def migrate_weights(weights: dict[str, Any], version: int, prefix: str = "network.") -> dict[str, Any]:
    """Convert format 1 weights, which have the projection inside a ``Sequential`` and no offset."""
    if version != 1:
        return weights
    weights = {re.sub(rf"^({prefix}projection)\.\d", r"\1", key): value for key, value in weights.items()}
    first_layer = weights.get(f"{prefix}projection.weight", weights[f"{prefix}head.1.weight"])
    return weights | {f"{prefix}offset": first_layer.new_zeros(first_layer.shape[1])}


def migrate_split_backbone(weights: dict[str, Any]) -> dict[str, Any]:
    """Join the two parts in which earlier releases stored a backbone with ``model.trained_blocks``."""
    if not any(key.startswith("network.backbone.") for key in weights):
        return weights
    return {
        re.sub(r"^frozen\.", "network.backbone.", key): value
        for key, value in weights.items()
        if key not in ("frozen.mean", "frozen.std")
    }


def migrate_network_state(state: dict[str, Any], initial_state: dict[str, Any]) -> dict[str, Any]:
    """Add the frozen blocks, which earlier releases left out of a checkpoint, from the new network."""
    return initial_state | state


def migrate_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that format 1 lacks. Its estimates are ``None``, because computing them needs the data."""
    if metrics["format_version"] != 1:
        return metrics
    return metrics | {
        "estimated_accuracy": None,
        "estimated_accuracy_interval": None,
        "target_class_share_intervals": None,
        "source_only": None,
        "verdict": "unclear" if metrics["before_adaptation"] else "not_adapted",
        "sampled_images": 0,
        "kept_accuracy": [],
    }


def migrate_samples(tensors: dict[str, Any], metadata: dict[str, str]) -> list[tuple[Any, ...]]:
    """Return the gallery of ``samples.safetensors`` as (image, kind, class, path, confidence) tuples.

    Format 1 stored only the least confident images.
    """
    if metadata["format_version"] != "1":
        entries = json.loads(metadata["gallery"])
        return [(image, *entry) for image, entry in zip(tensors["gallery"], entries, strict=True)]
    labels, confidence = tensors["doubtful.labels"].tolist(), tensors["doubtful.confidence"].tolist()
    kinds, paths = ["doubtful"] * len(labels), json.loads(metadata["doubtful"])
    return list(zip(tensors["doubtful.images"], kinds, labels, paths, confidence, strict=True))


def migrate_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Convert a checkpoint's network and monitor.

    ``format_version`` is kept, because ``is_same_data`` and ``migrate_objective_state`` depend on it.
    """
    if checkpoint["format_version"] != 1:
        return checkpoint
    monitor = dict(checkpoint["monitor"])
    monitor["latest"] = monitor.pop("snapshots")[1]
    return checkpoint | {"monitor": monitor, "network": migrate_weights(checkpoint["network"], 1, prefix="")}


def migrate_objective_state(
    state: dict[str, Any], initial_state: dict[str, Any], version: int
) -> dict[str, Any]:
    """Complete a format 1 objective's state from ``initial_state``, that of a new objective at step 0.

    The pseudo-labeler is fitted when training resumes.
    """
    if version != 1:
        return state
    return {key: state.get(key, initial_value) for key, initial_value in initial_state.items()}


def is_same_data(checkpoint: Any, fingerprint: str, source_labels: list[int], target_size: int) -> bool:
    """Return whether a ``Checkpoint`` was trained on the data that the other arguments describe.

    Format 1's fingerprint hashed modification times, so only its labels and sizes can be compared.
    """
    if checkpoint.format_version != 1:
        return checkpoint.fingerprint == fingerprint
    return (
        checkpoint.source_sampler["classes"].tolist() == source_labels
        and len(checkpoint.target_sampler["classes"]) == target_size
    )
