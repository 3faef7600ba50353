"""One job, from a validated config to a finished run: resolve, build, train, assess, write."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from mada.api.advice import format_fine_tuning_advice
from mada.api.builders import build_augmentation, build_task_and_model, load_array_splits
from mada.api.config import resolve_backbone, resolve_steps
from mada.api.hyperparameters import get_pseudo_label_hyperparameters, write_hyperparameters
from mada.api.output import lock_output_directory, open_training_directory
from mada.api.resume import restore_resumed_settings, validate_finished_data, write_data_fingerprints
from mada.api.schema import RunConfig
from mada.api.stages import Trainer
from mada.assessment.outputs import write_results
from mada.assessment.results import RunResults, assess_run
from mada.data.datasets.inventory import format_class_table
from mada.data.images.custom_augment import Transform
from mada.data.readers.arrays import ArrayDataset, get_input_shape
from mada.data.settings import Augmentation
from mada.data.storage.cache import get_cache_directory, lease_cache
from mada.data.task import Task
from mada.models.classifier import Classifier, Network
from mada.models.device import DeviceConfig, deterministic_convolutions
from mada.report.summary import format_run_summary
from mada.runs.directory import RunDirectory
from mada.training.allocator import configure_malloc
from mada.training.distributed import DistributedContext, init_distributed
from mada.training.inputs import TrainingInputs, prepare_inputs

logger = logging.getLogger(__name__)


class JobResult(NamedTuple):
    """The result of `run_job`. Only ``metrics`` is set if the output directory held the finished run."""

    metrics: dict[str, Any]
    """The content of ``metrics.json``."""
    classifier: Classifier | None = None
    """The trained model."""
    inputs: TrainingInputs | None = None
    """The task as the network was trained on it."""
    results: RunResults | None = None
    """The predictions and embeddings behind ``metrics``. Only the main process has them."""


class _PreparedJob(NamedTuple):
    config: RunConfig  # With the number of steps resolved.
    device_config: DeviceConfig
    classifier: Classifier
    encoder: Network | None
    inputs: TrainingInputs


def run_job(
    config: RunConfig,
    arrays: Mapping[str, ArrayDataset] | None = None,
    module: nn.Module | None = None,
    sweep_directory: Path | None = None,
    transform: Transform | None = None,
) -> JobResult:
    """Train and assess one model, and write its run directory if ``config.out`` is set.

    The thread count and the CPU's random generator are restored afterwards.

    Parameters
    ----------
    config : RunConfig
        From `resolve_config`, and accepted by `validate_config`. Neither is called again.
    arrays : mapping, optional
        In-memory data, keyed by ``"source"``, ``"target"``, ``"test"`` or ``"labelled"``.
    module : nn.Module, optional
        The user's encoder, for ``model.backbone=own``.
    sweep_directory : Path, optional
        The output directory of the sweep that the job is part of.
    transform : callable, optional
        The user's augmentation, for ``data.augment="(given in Python)"``.

    Returns
    -------
    JobResult
    """
    augmentation = build_augmentation(config, transform)
    arrays = load_array_splits(config, arrays or {})
    source_has_features = "source" in arrays and len(get_input_shape(arrays["source"])) == 1
    config = resolve_backbone(config, source_has_features=source_has_features)
    with _configure_process(config) as distributed:
        is_main_process = distributed.is_main_process
        config = distributed.broadcast_object(restore_resumed_settings(config) if is_main_process else config)
        with lock_output_directory(config, is_main_process=is_main_process) as output_directory:
            is_finished = output_directory and output_directory.is_finished and not config.overwrite
            if distributed.broadcast_object(is_finished):
                inputs = _prepare_job(config, arrays, module, distributed, None).inputs
                return _load_finished_result(output_directory, inputs, config.data.name)
            with open_training_directory(output_directory, config, sweep_directory) as directory:
                return _run_stages(config, arrays, module, augmentation, distributed, directory)


def _run_stages(
    config: RunConfig,
    arrays: Mapping[str, ArrayDataset],
    module: nn.Module | None,
    augmentation: Augmentation | Transform,
    distributed: DistributedContext,
    directory: RunDirectory | None,
) -> JobResult:
    config, device_config, classifier, encoder, inputs = _prepare_job(
        config, arrays, module, distributed, directory
    )
    if directory:
        write_data_fingerprints(directory, inputs)

    logged_note_count = len(inputs.task.notes)
    trainer = Trainer(config, augmentation, device_config, distributed, directory)
    inputs, state, source_only_state = (
        trainer.fine_tune_classifier(classifier, encoder, inputs)
        if encoder
        else trainer.train_classifier(classifier, inputs)
    )
    if not distributed.is_main_process:
        return JobResult(distributed.broadcast_object({}), classifier, inputs)

    _log_notes(inputs.task.notes[logged_note_count:])
    results = assess_run(classifier, inputs, state, source_only_state)
    if directory:
        write_hyperparameters(directory, config, classifier)
        write_results(directory, classifier, inputs, results, state.monitor)
    metrics = distributed.broadcast_object(results.metrics)
    logger.info(format_run_summary(metrics, config.data.name))
    if advice := format_fine_tuning_advice(config, inputs.task, classifier, metrics, device_config):
        logger.info(advice)
    return JobResult(metrics, classifier, inputs, results)


def _prepare_job(
    config: RunConfig,
    arrays: Mapping[str, ArrayDataset],
    module: nn.Module | None,
    distributed: DistributedContext,
    directory: RunDirectory | None,
) -> _PreparedJob:
    configure_malloc(config.model.frozen)
    device_config = DeviceConfig.from_settings(config.trainer.device, config.trainer.precision)
    task, classifier, side_information, encoder = build_task_and_model(config, arrays, module)
    if config.has_auto_steps:
        config = resolve_steps(config, len(task.classes))
        if directory:
            directory.write_config(config.to_saved_dict())
    if distributed.is_main_process:
        _log_task(task, config, device_config, distributed.world_size)
    inputs = prepare_inputs(
        task,
        classifier,
        device_config,
        side_information,
        get_pseudo_label_hyperparameters(config),
        mask_duplicates=config.data.name == "folder",
    )
    if distributed.is_main_process:
        _log_notes(inputs.task.notes[len(task.notes) :])
    return _PreparedJob(config, device_config, classifier, encoder, inputs)


@contextmanager
def _configure_process(config: RunConfig) -> Iterator[DistributedContext]:
    """Set the process-wide state that a job needs, and restore it on exit."""
    thread_count = torch.get_num_threads()
    try:
        torch.set_num_threads(config.trainer.threads or thread_count)
        with (
            init_distributed(DeviceConfig.from_settings(config.trainer.device).device) as distributed,
            torch.random.fork_rng(devices=[]),
            deterministic_convolutions(),
            lease_cache(get_cache_directory(config.data.cache), config.data.cache_gb * 1e9),
        ):
            yield distributed
    finally:
        torch.set_num_threads(thread_count)


def _load_finished_result(
    directory: RunDirectory | None, inputs: TrainingInputs, data_name: str
) -> JobResult:
    """Validate a finished run's data and read its metrics. Only the main process has a ``directory``."""
    if directory is None:
        return JobResult({})
    validate_finished_data(directory, inputs)
    metrics = directory.read_metrics()
    logger.info("%s has already finished.\n%s", directory.path, format_run_summary(metrics, data_name))
    return JobResult(metrics)


def _log_task(task: Task, config: RunConfig, device_config: DeviceConfig, world_size: int) -> None:
    if config.data.name == "folder":
        logger.info(format_class_table(task))
    _log_notes(task.notes)
    device = device_config.device
    device_description = device if world_size == 1 else f"{world_size} {device.type} ranks"
    source_count = "No" if task.has_synthetic_source else f"{len(task.source.images):,}"
    logger.info(
        f"{source_count} source and {len(task.unlabelled):,} target images, {len(task.classes)} classes; "
        f"{config.model.backbone} on {device_description} in {device_config.precision}."
    )


def _log_notes(notes: tuple[str, ...]) -> None:
    for note in notes:
        logger.warning(note)
