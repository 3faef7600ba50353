"""Writes the files of a finished run."""

import json
import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch

from mada.assessment.gallery import build_gallery, cluster_embeddings
from mada.assessment.metrics import compute_predicted_proportions, select_summary_metrics
from mada.assessment.predictions import CalibratedPredictions
from mada.assessment.results import RunResults
from mada.data.task import UNKNOWN, Split, Task
from mada.models.class_gaussians import ClassGaussians, fit_class_gaussians
from mada.models.classifier import Classifier
from mada.runs.candidates import Candidates, save_candidates
from mada.runs.directory import RunDirectory
from mada.runs.formats import flatten_config, write_json
from mada.runs.model_file import TrainedModel, save_model
from mada.runs.predictions import write_predictions
from mada.runs.tensor_file import save_tensors
from mada.training.inputs import TrainingInputs
from mada.training.monitor import Monitor
from mada.training.tensorboard_logger import TensorBoardLogger

_TOP_CLASS_COUNT = 5  # Classes that the labeling page offers first for a candidate.


def write_results(
    run_directory: RunDirectory,
    classifier: Classifier,
    inputs: TrainingInputs,
    results: RunResults,
    monitor: Monitor,
) -> None:
    """Write the model, the predictions and the report's data, and remove the files that only a resume needs.

    ``metrics.json`` is written last, because it marks the run as finished.
    """
    task, metrics = inputs.task, results.metrics
    assert monitor.latest_snapshot is not None
    model = TrainedModel(
        classifier,
        metrics["precision"],
        compute_predicted_proportions(monitor, monitor.latest_snapshot).tolist(),
        _build_class_gaussians(classifier, inputs, results),
        inputs.side_information.zero_shot_classifier,
    )
    save_model(run_directory.model, model)
    _write_split_predictions(run_directory.predictions, task.target, results.target_predictions, task.classes)
    if task.test:
        _write_split_predictions(
            run_directory.test_predictions, task.test, results.test_predictions, task.classes
        )
    _write_samples(run_directory.samples, inputs.image_task, results, monitor)
    save_candidates(run_directory.candidates, _build_candidates(task, results))
    write_json(run_directory.history, {"curves": monitor.history})
    _write_tensorboard_summary(run_directory, task, results, monitor)
    shutil.rmtree(run_directory.source_only.path, ignore_errors=True)
    write_json(run_directory.metrics, metrics)
    run_directory.previous_checkpoint.unlink(missing_ok=True)


def _build_class_gaussians(
    classifier: Classifier, inputs: TrainingInputs, results: RunResults
) -> ClassGaussians:
    """Fit the source's Gaussians, unless the run was given some. A target-only class gets its target mean."""
    (embeddings, labels), head = results.labeled_embeddings, classifier.network.get_linear_head()
    is_source_class = embeddings.source_labels.bincount(minlength=embeddings.num_classes) > 0
    gaussians = inputs.side_information.class_gaussians
    if gaussians is None:
        gaussians = fit_class_gaussians(embeddings.source, embeddings.source_labels, head, is_source_class)
    is_target_only = ~is_source_class & torch.tensor([name != UNKNOWN for name in inputs.task.classes])
    if not is_target_only.any():
        return gaussians
    aligned_target = embeddings.target - classifier.network.offset.cpu()
    target_means = fit_class_gaussians(
        aligned_target, labels, head, is_source_class | is_target_only, is_source=False
    ).means
    return gaussians._replace(means=target_means.where(is_target_only[:, None], gaussians.means))


def _write_split_predictions(
    path: Path, split: Split, predictions: CalibratedPredictions, classes: Sequence[str]
) -> None:
    class_names = (*classes, UNKNOWN)
    labels = (class_names[label] for label in predictions.labels.tolist())
    confidence, novelty = predictions.confidence.tolist(), predictions.novelty.tolist()
    write_predictions(path, zip(split.names, labels, confidence, novelty, strict=True))


def _build_candidates(task: Task, results: RunResults) -> Candidates:
    indices, training_labels = results.assessed_indices, task.target.training_labels
    probabilities = results.assessment.pseudo_label_probabilities[: len(indices)]
    uncertainty = 1 - probabilities.amax(1)
    # A score above every probability ranks the predicted class first.
    class_scores = probabilities.scatter(1, results.target_predictions.labels[indices, None], 2.0)
    top_classes = class_scores.topk(min(_TOP_CLASS_COUNT, class_scores.shape[1])).indices
    labeled_indices = (
        indices.new_empty(0) if training_labels is None else (training_labels >= 0).nonzero()[:, 0]
    )
    return Candidates(indices, results.assessment.kernel_features, uncertainty, top_classes, labeled_indices)


def _write_samples(path: Path, task: Task, results: RunResults, monitor: Monitor) -> None:
    """Write the thumbnails and features that the report shows."""
    indices, predictions = results.assessed_indices, results.target_predictions
    is_unknown = (predictions.labels[indices] == len(task.classes) - 1) & (task.classes[-1] == UNKNOWN)
    clusters = cluster_embeddings(results.labeled_embeddings.embeddings.target[: len(indices)][is_unknown])
    unknown_clusters = [indices[is_unknown][cluster] for cluster in clusters]
    thumbnails, entries = build_gallery(task, predictions.labels, predictions.confidence, unknown_clusters)
    tensors = {
        "gallery": thumbnails,
        "source.labels": monitor.evaluation_subset.source_labels,
        "group_shares": torch.tensor([len(cluster) / len(indices) for cluster in clusters]),
    }
    for stage, snapshot in [("before", results.source_only_snapshot), ("after", monitor.latest_snapshot)]:
        if snapshot:
            tensors[f"{stage}.source.features"] = snapshot.source.features.to(torch.bfloat16)
            tensors[f"{stage}.target.features"] = snapshot.target.features.to(torch.bfloat16)
            tensors[f"{stage}.target.labels"] = snapshot.target.labels
    save_tensors(path, tensors, gallery=json.dumps(entries))


def _write_tensorboard_summary(
    run_directory: RunDirectory, task: Task, results: RunResults, monitor: Monitor
) -> None:
    subset, step = monitor.evaluation_subset, results.metrics["steps"]
    snapshots = {"before_adaptation": results.source_only_snapshot, "final": monitor.latest_snapshot}
    with closing(TensorBoardLogger(run_directory.tensorboard, task.classes)) as tensorboard:
        for tag, snapshot in snapshots.items():
            if snapshot:
                tensorboard.log_embeddings(tag, snapshot, subset.source_labels, subset.sample_names, step)
        settings = flatten_config(run_directory.read_config())
        tensorboard.log_hparams(settings, select_summary_metrics(results.metrics), step)
