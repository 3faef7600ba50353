"""Computes the content of ``metrics.json``."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from mada.assessment.domain_gap import compute_domain_gap
from mada.assessment.estimates import decide_verdict, estimate_accuracy
from mada.assessment.estimator import Assessment
from mada.assessment.intervals import (
    AuditSample,
    Interval,
    estimate_audited_accuracy,
    estimate_class_proportions,
)
from mada.assessment.metrics_schema import (
    AccuracyMetrics,
    BoundMetrics,
    HeldOutMetrics,
    LabelFreeMetrics,
    RunMetrics,
    SourceOnlyMetrics,
    SummaryMetrics,
    TargetLabelMetrics,
)
from mada.assessment.predictions import CalibratedPredictions
from mada.data.errors import format_truncated_list
from mada.data.task import UNKNOWN, UNSCORED, Task
from mada.evaluation.bound import bound_terms
from mada.runs.migrations import FORMAT_VERSION
from mada.scores.accuracy import (
    compute_accuracy,
    compute_calibration_error,
    compute_class_proportions,
    compute_h_score,
)
from mada.scores.inference import predict_batches
from mada.training.evaluation_subset import Snapshot, get_scored_split, iterate_device_batches
from mada.training.inputs import TrainingInputs
from mada.training.monitor import Monitor
from mada.training.state import TrainingState

_COVERAGES = (1, 0.9, 0.75, 0.5, 0.25)  # The rows of ``kept_accuracy``.


def compute_metrics(
    inputs: TrainingInputs,
    state: TrainingState,
    source_only_state: TrainingState,
    assessment: Assessment,
    subset_probabilities: Tensor,
    target_predictions: CalibratedPredictions,
    test_predictions: CalibratedPredictions,
    outlier_indices: Tensor,
) -> RunMetrics:
    """Compute all the scores of a trained run.

    Parameters
    ----------
    inputs : TrainingInputs
    state, source_only_state : TrainingState
        The same object if the run did not adapt.
    assessment : Assessment
    subset_probabilities : Tensor of shape (n_unlabeled, num_classes)
        Calibrated class probabilities of the assessed samples.
    target_predictions, test_predictions : CalibratedPredictions
        On ``Task.target`` and ``Task.test``.
    outlier_indices : Tensor of shape (n_outliers,)
        Indices in ``Task.target`` of the samples that were left out of the assessment.

    Returns
    -------
    RunMetrics
    """
    task, monitor, num_classes = inputs.task, state.monitor, len(inputs.task.classes)
    snapshot, source_only_snapshot = get_final_snapshot(state), get_final_snapshot(source_only_state)
    inliers, source_only_inliers = map(monitor.remove_outliers, (snapshot, source_only_snapshot))
    source_labels, zero_shot = (
        monitor.evaluation_subset.source_labels,
        inputs.side_information.zero_shot_classifier,
    )
    is_adapted = source_only_state is not state

    scored_split = get_scored_split(task)
    is_scored = scored_split.labels != UNSCORED
    predicted_proportions = compute_predicted_proportions(monitor, snapshot)
    label_free_accuracy = _estimate_bounded_accuracy(assessment.vote_margin, assessment, num_classes)
    if scored_split is task.target:  # Held-out labels of the target itself enter no estimate.
        scored_predictions, audit = target_predictions, None
        accuracy = label_free_accuracy
    else:
        scored_predictions = test_predictions
        audit = AuditSample(scored_split.labels[is_scored], test_predictions.labels[is_scored])
        accuracy = estimate_audited_accuracy(subset_probabilities, audit)
    intervals = estimate_class_proportions(subset_probabilities, audit)
    proportions = [interval.value for interval in intervals] if audit else predicted_proportions.tolist()

    confidence = _select_unlabeled_confidence(
        target_predictions, task.target.training_labels, outlier_indices
    )
    source_only_margin = assessment.source_only_vote_margin if is_adapted else None
    changed_fraction = (source_only_inliers.target.labels != inliers.target.labels).float().mean().item()
    unknown_fraction = assessment.unknown_fraction
    if inputs.supervision.has_unknown_class:
        unknown_fraction = (target_predictions.labels == num_classes - 1).float().mean().item()
    return {
        "format_version": FORMAT_VERSION,
        "verdict": decide_verdict(assessment.vote_margin, source_only_margin, accuracy.value, num_classes),
        **_compute_label_free_metrics(monitor, snapshot),
        "confidence": confidence.mean().item(),
        "estimated_accuracy": accuracy.value,
        "label_free_accuracy": label_free_accuracy.value,
        **_compute_held_out_metrics(task, scored_predictions, predicted_proportions),
        "estimated_accuracy_interval": [accuracy.low, accuracy.high],
        "sampled_images": len(audit.true_labels) if audit else 0,
        "support": assessment.vote_margin,
        "kept_accuracy": _compute_coverage_curve(confidence),
        "source_only": _compute_source_only_metrics(source_only_state, source_only_inliers, task, assessment)
        if is_adapted
        else None,
        "labelled": _compute_target_label_metrics(task, assessment),
        "unknown_share": unknown_fraction,
        "name_trust": None if zero_shot is None else zero_shot.trust.tolist(),
        "steps": monitor.step_count,
        "images_per_second": monitor.sample_count / monitor.training_seconds,
        "training_seconds": monitor.training_seconds,
        "device": state.device_config.device.type,
        "precision": state.device_config.precision,
        "threads": torch.get_num_threads(),
        "scored_images": int(is_scored.sum()),
        "before_adaptation": _compute_label_free_metrics(monitor, source_only_snapshot)
        if is_adapted
        else None,
        "domain_gap": compute_domain_gap(
            source_only_inliers.source.features, source_labels, source_only_inliers.target.features
        ),
        "changed_predictions": changed_fraction if is_adapted else None,
        "bound": _compute_bound_metrics(inliers, source_labels, num_classes),
        "classes": list(task.classes),
        "source_class_shares": monitor.source_class_proportions.tolist(),
        "target_class_shares": proportions,
        # Without an audit the estimates are the predicted proportions, which the intervals must contain.
        "target_class_share_intervals": [
            [min(interval.low, proportion), max(interval.high, proportion)]
            for interval, proportion in zip(intervals, proportions, strict=True)
        ],
        "notes": [*task.notes, *_format_outlier_notes(task, outlier_indices)],
    }


def select_summary_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the entries of ``SummaryMetrics``. Only those named ``target_*`` depend on held-out labels."""
    scores = {key: value for key, value in metrics.items() if key in SummaryMetrics.__annotations__}
    return scores | {"estimated_accuracy": metrics["label_free_accuracy"]}


def compute_predicted_proportions(monitor: Monitor, snapshot: Snapshot) -> Tensor:
    """Return the proportion of each predicted class, of shape (num_classes,), among the target's inliers."""
    labels = monitor.remove_outliers(snapshot).target.labels
    return compute_class_proportions(labels, len(monitor.source_class_proportions))


def get_final_snapshot(state: TrainingState) -> Snapshot:
    """Return the predictions on the evaluation subset that the monitor took after the last step."""
    assert state.monitor.latest_snapshot is not None
    return state.monitor.latest_snapshot


def _estimate_bounded_accuracy(vote_margin: float, assessment: Assessment, num_classes: int) -> Interval:
    return estimate_accuracy(vote_margin, num_classes, max_accuracy=assessment.max_accuracy)


def _format_outlier_notes(task: Task, outlier_indices: Tensor) -> list[str]:
    if not len(outlier_indices):
        return []
    names = format_truncated_list([task.target.names[index] for index in outlier_indices.tolist()])
    return [
        f"Target outliers, such as blank frames or corrupt rows, are left out of the estimates: {names} "
        f"({len(outlier_indices):,} in all). They still have predictions. To include one, give it a label in "
        "data.labelled."
    ]


def _select_unlabeled_confidence(
    predictions: CalibratedPredictions, training_labels: Tensor | None, outlier_indices: Tensor
) -> Tensor:
    """Return the confidence of the inliers without a training label, or of all samples if there are none."""
    mask = torch.ones_like(predictions.labels, dtype=torch.bool).index_fill_(0, outlier_indices, False)
    if training_labels is not None:
        mask &= training_labels < 0
    return predictions.confidence[mask] if mask.any() else predictions.confidence


def _compute_coverage_curve(confidence: Tensor) -> list[list[float]]:
    sorted_confidence = confidence.sort(descending=True).values
    curve = []
    for coverage in _COVERAGES:
        retained = sorted_confidence[: max(1, round(coverage * len(confidence)))]
        curve.append([coverage, retained[-1].item(), retained.mean().item()])
    return curve


def _compute_label_free_metrics(monitor: Monitor, snapshot: Snapshot) -> LabelFreeMetrics:
    return cast(LabelFreeMetrics, monitor.compute_label_free_scores(snapshot).to_stored())


def _compute_accuracy_metrics(true_labels: Tensor, predicted_labels: Tensor) -> AccuracyMetrics:
    accuracy = compute_accuracy(true_labels, predicted_labels)
    if accuracy is None:
        return {}
    return {
        "target_accuracy": accuracy.accuracy,
        "target_balanced_accuracy": accuracy.balanced_accuracy,
        "target_worst_class_accuracy": accuracy.worst_class_accuracy,
    }


def _compute_held_out_metrics(
    task: Task, predictions: CalibratedPredictions, predicted_proportions: Tensor
) -> HeldOutMetrics:
    true_labels, num_classes = get_scored_split(task).labels, len(task.classes)
    metrics: HeldOutMetrics = {**_compute_accuracy_metrics(true_labels, predictions.labels)}
    if metrics:
        metrics["target_calibration_error"] = compute_calibration_error(
            true_labels, predictions.labels, predictions.confidence
        )
    if task.classes[-1] == UNKNOWN:
        h_score = compute_h_score(true_labels, predictions.labels, num_classes - 1)
        if h_score is not None:
            metrics["target_h_score"] = h_score
    if (task.held_out_labels != UNSCORED).all():
        true_proportions = compute_class_proportions(task.held_out_labels, num_classes)
        metrics["target_share_error"] = (predicted_proportions - true_proportions).abs().sum().item() / 2
    return metrics


def _compute_source_only_metrics(
    state: TrainingState, snapshot: Snapshot, task: Task, assessment: Assessment
) -> SourceOnlyMetrics:
    num_classes, scored_split = len(task.classes), get_scored_split(task)
    accuracy_metrics: AccuracyMetrics = {}
    if scored_split.labels.max() >= 0:
        batches = iterate_device_batches(scored_split.images, state.device_config.device)
        predictions = predict_batches(state.network, batches)
        accuracy_metrics = _compute_accuracy_metrics(scored_split.labels, predictions.labels)
    proportions = compute_class_proportions(snapshot.target.labels, num_classes)
    return {
        "support": assessment.source_only_vote_margin,
        "estimated_accuracy": _estimate_bounded_accuracy(
            assessment.source_only_vote_margin, assessment, num_classes
        ).value,
        "target_class_shares": proportions.tolist(),
        **accuracy_metrics,
    }


def _compute_target_label_metrics(task: Task, assessment: Assessment) -> TargetLabelMetrics | None:
    if task.target_labels is None:
        return None
    num_classes = len(task.classes)
    return {
        "images": int((task.target_labels >= 0).sum()),
        "estimated_accuracy": _estimate_bounded_accuracy(
            assessment.vote_margin, assessment, num_classes
        ).value,
        "estimated_accuracy_without": _estimate_bounded_accuracy(
            assessment.unsupervised_vote_margin, assessment, num_classes
        ).value,
    }


def _compute_bound_metrics(snapshot: Snapshot, source_labels: Tensor, num_classes: int) -> BoundMetrics:
    uncertainty, discrepancy, localization, beta = bound_terms(*snapshot, source_labels, num_classes)
    return {
        "uncertainty": uncertainty,
        "discrepancy": discrepancy,
        "localisation": localization,
        "beta": beta,
    }
