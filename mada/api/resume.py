"""Comparison of a config and its data with those of the run that it resumes."""

import hashlib

from mada.api.config import resolve_config
from mada.api.presets import ConfigValues
from mada.api.schema import RunConfig
from mada.runs.checkpoint_file import load_checkpoint_file
from mada.runs.directory import RunDirectory
from mada.runs.errors import RunError
from mada.runs.formats import flatten_config, read_json, write_json
from mada.runs.migrations import is_same_data, migrate_config, restore_original_defaults
from mada.training.inputs import TrainingInputs, compute_data_fingerprint

_CHANGEABLE_ON_RESUME = {
    "out",
    "resume",
    "overwrite",
    "data.root",
    "data.cache",
    "data.cache_gb",
    "data.download",
    "trainer.checkpoint_every",
    "trainer.log_every",
    "trainer.eval_every",
    "trainer.cuda_graph",
    "trainer.threads",
    "trainer.device",
    "trainer.precision",
}
_MAX_REPORTED_CHANGES = 4


def restore_resumed_settings(config: RunConfig) -> RunConfig:
    """Return the config with which the run in ``config.out`` continues, or ``config`` if none is resumed.

    It has that run's number of steps in place of ``auto``, and the defaults of that run's format.

    Raises
    ------
    RunError
        If a setting that affects the result differs from the stored one.
    """
    if not (config.out and config.resume) or config.overwrite:
        return config
    directory = RunDirectory(config.out)
    if not (directory.is_run and directory.is_started):
        return config
    stored = directory.read_config()
    # A config of an earlier release may lack settings or hold `auto`. Its device need not exist here.
    original = resolve_config(migrate_config(stored), defer_host_settings=True).to_dict()
    requested = flatten_config(config.to_dict())
    restored = flatten_config(restore_original_defaults(config.to_dict(), original, stored))
    if restored["trainer.steps"] == "auto":
        restored["trainer.steps"] = original["trainer"]["steps"]
    config = config.replace_settings(
        {key: value for key, value in restored.items() if value != requested[key]}
    )
    if changes := list_changed_settings(original, config):
        raise RunError(
            f"{directory.path} was started with {', '.join(changes[:_MAX_REPORTED_CHANGES])}. "
            "Resume with those values, or choose another out=."
        )
    return config


def list_changed_settings(original: ConfigValues, config: RunConfig) -> list[str]:
    """List each setting that affects the result and differs, as ``"key=original (now value)"``."""
    old, new = flatten_config(original), flatten_config(config.to_saved_dict())
    keys = (old.keys() | new.keys()) - _CHANGEABLE_ON_RESUME
    if config.has_auto_steps:
        keys.remove("trainer.steps")
    return [
        f"{key}={old.get(key)} (now {new.get(key)})" for key in sorted(keys) if old.get(key) != new.get(key)
    ]


def write_data_fingerprints(directory: RunDirectory, inputs: TrainingInputs) -> None:
    """Record the data behind a run's results, for `validate_finished_data`."""
    write_json(directory.fingerprints, _compute_fingerprints(inputs))


def validate_finished_data(directory: RunDirectory, inputs: TrainingInputs) -> None:
    """Raise `RunError` unless the finished run in ``directory`` was trained and scored on ``inputs``."""
    fingerprints, task = _compute_fingerprints(inputs), inputs.task
    advice = "choose another out=, or add overwrite=true to train again."
    if directory.fingerprints.is_file():
        is_unchanged = fingerprints.items() <= read_json(directory.fingerprints).items()
    elif checkpoint := load_checkpoint_file(directory.checkpoint):  # All that an earlier release recorded.
        source_labels = task.source.labels.tolist()
        is_unchanged = is_same_data(checkpoint, fingerprints["training"], source_labels, len(task.unlabelled))
    else:
        raise RunError(
            f"{directory.path} has finished, and has no {directory.fingerprints.name} or checkpoint to "
            f"compare the data with. Use the run as it is, {advice}"
        )
    if not is_unchanged:
        raise RunError(
            f"The images or labels have changed since {directory.path} finished. Restore them, {advice}"
        )


def _compute_fingerprints(inputs: TrainingInputs) -> dict[str, str]:
    """Hash the training data and, separately, the samples and labels that are predicted and scored."""
    task = inputs.image_task
    splits = [split for split in (task.target, task.test) if split]
    scored = [(split.images.compute_fingerprint(), split.labels.tolist()) for split in splits]
    return {
        "training": compute_data_fingerprint(inputs),
        "scoring": hashlib.sha256(ascii(scored).encode()).hexdigest(),
    }
