"""The keys of a run's files, each mapped to the Python name that holds its value.

The left side of each table is the file format: changing it needs a migration. The right side follows the
code. A name that is missing from a table raises ``KeyError``, so a rename cannot silently change a file.
"""

from collections.abc import Mapping
from typing import Any

KeyTable = Mapping[str, str]

# Prefixes of state dict keys; the first match applies. The keys below "body." are the backbone's own.
NETWORK_PREFIXES = {
    "backbone.body.": "backbone.body.",
    "offset": "offset",
    "projection.": "projection.",
    "head.1.": "head.1.",
}
CLASSIFIER_PREFIXES = {
    "frozen.body.": "frozen.body.",
    "frozen.pretrained.body.": "frozen.pretrained.body.",
    "frozen.scales": "frozen.scales",
    "frozen.fine_tuned.body.": "frozen.fine_tuned.body.",
    **{f"network.{key}": f"network.{name}" for key, name in NETWORK_PREFIXES.items()},
    "calibration.weights": "calibration.weights",
    "calibration.bias": "calibration.bias",
    "calibration.level": "calibration.intercept",
    "calibration.centres": "calibration.class_centers",
    "calibration.usual": "calibration.distance_statistics",
    "calibration.shortest": "calibration.min_norm",
}

# Tensors of model.safetensors.
CLASS_GAUSSIAN_KEYS = {
    "summary.means": "means",
    "summary.axes": "axes",
    "summary.scales": "scales",
    "summary.rest": "residual_std",
}
ZERO_SHOT_KEYS = {"names.weights": "weights", "names.bias": "bias", "names.trust": "trust"}

# JSON objects in the metadata of model.safetensors.
ARCHITECTURE_KEYS = {
    "backbone": "backbone",
    "library": "library",
    "frozen": "frozen",
    "trained_blocks": "trained_blocks",
    "concat_frozen": "concat_frozen",
    "patch_mean": "patch_mean",
    "normalise": "normalise",
    "projection": "projection",
    "dropout": "dropout",
    "batch_norm": "batch_norm",
    "classes": "classes",
    "integer_classes": "integer_classes",
    "unknown": "unknown",
    "input_shape": "input_shape",
    "feature_names": "feature_names",
    "image_size": "image_size",
    "fine_tuned_image_size": "fine_tuned_image_size",
    "channels": "channels",
    "crop": "crop",
    "crop_mode": "crop_mode",
    "white": "white_level",
    "hub_model": "hub_model",
    "interpolation": "interpolation",
    "mean": "mean",
    "std": "std",
}
PREDICTION_HYPERPARAMETER_KEYS = {
    "min_normalized_width": "min_normalized_width",
    "vote_margin_slope": "vote_margin_slope",
    "min_confidence_fraction": "min_confidence_fraction",
    "max_runner_up_fraction": "max_runner_up_fraction",
    "novelty_distance": "novelty_distance",
    "novelty_norm_slope": "novelty_norm_slope",
    "max_norm_ratio": "max_norm_ratio",
    "novelty_confidence_slope": "novelty_confidence_slope",
    "unknown_novelty_start": "unknown_novelty_start",
    "unknown_novelty_end": "unknown_novelty_end",
    "prior_smoothing": "prior_smoothing",
}

# checkpoint.pt, and the dictionary under its key "monitor".
CHECKPOINT_KEYS = {
    "format_version": "format_version",
    "step": "step",
    "fingerprint": "fingerprint",
    "device": "device_type",
    "rng": "rng_state",
    "network": "network",
    "objective": "objective",
    "optimizer": "optimizer",
    "source": "source_sampler",
    "target": "target_sampler",
    "labelled": "labeled_sampler",
    "monitor": "monitor",
}
MONITOR_KEYS = {
    "history": "history",
    "latest": "latest_snapshot",
    "neighbours": "neighbors",
    "images": "sample_count",
    "seconds": "training_seconds",
}

# candidates.safetensors.
CANDIDATE_KEYS = {
    "rows": "indices",
    "likeness": "kernel_features",
    "doubt": "uncertainty",
    "likely": "top_classes",
    "labelled": "labeled_indices",
}

# The curves "loss/*" of history.json and TensorBoard.
LOSS_TERM_KEYS = {
    "source": "source",
    "uncertainty": "uncertainty",
    "critic": "critic",
    "adversary": "adversary",
}


def encode_fields(fields: Mapping[str, Any], table: KeyTable) -> dict[str, Any]:
    """Replace Python names by stored keys."""
    return decode_fields(fields, _invert_table(table))


def decode_fields(stored: Mapping[str, Any], table: KeyTable) -> dict[str, Any]:
    """Replace stored keys by Python names."""
    return {table[key]: value for key, value in stored.items()}


def encode_state_dict(state_dict: Mapping[str, Any], prefixes: KeyTable) -> dict[str, Any]:
    """Replace the attribute path that starts each key by its stored prefix."""
    return decode_state_dict(state_dict, _invert_table(prefixes))


def decode_state_dict(stored: Mapping[str, Any], prefixes: KeyTable) -> dict[str, Any]:
    """Replace the stored prefix of each key by its attribute path."""
    return {_replace_prefix(key, prefixes): value for key, value in stored.items()}


def _replace_prefix(key: str, prefixes: KeyTable) -> str:
    for prefix, replacement in prefixes.items():
        if key.startswith(prefix):
            return replacement + key.removeprefix(prefix)
    raise KeyError(key)


def _invert_table(table: KeyTable) -> KeyTable:
    return {name: key for key, name in table.items()}
