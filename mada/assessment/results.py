"""Assesses a trained run: calibrates its classifier, predicts the target and computes the metrics."""

import logging
from typing import Any, NamedTuple

from torch import Tensor

from mada.assessment.estimator import Assessment, assess_predictions
from mada.assessment.metrics import compute_metrics, get_final_snapshot
from mada.assessment.predictions import CalibratedPredictions, predict_split
from mada.assessment.subset import LabeledEmbeddings, embed_subset, select_assessment_subset
from mada.models.classifier import Classifier
from mada.training.evaluation_subset import Snapshot
from mada.training.inputs import TrainingInputs
from mada.training.state import TrainingState

logger = logging.getLogger(__name__)


class RunResults(NamedTuple):
    """The result of ``assess_run``.

    Attributes
    ----------
    metrics : dict
        The content of ``metrics.json``, with the keys of ``RunMetrics``.
    target_predictions, test_predictions : CalibratedPredictions
        The same object if the task has no test split.
    source_only_snapshot : Snapshot or None
        None if the run did not adapt.
    assessed_indices : Tensor of shape (n_unlabeled,)
        Indices in ``Task.target`` of the unlabeled samples that were assessed. None is an outlier.
    labeled_embeddings : LabeledEmbeddings
        The model's output on those samples, followed by any that have a training label.
    assessment : Assessment
        Its tensors have the same rows as ``labeled_embeddings``.
    """

    metrics: dict[str, Any]
    target_predictions: CalibratedPredictions
    test_predictions: CalibratedPredictions
    source_only_snapshot: Snapshot | None
    assessed_indices: Tensor
    labeled_embeddings: LabeledEmbeddings
    assessment: Assessment


def assess_run(
    classifier: Classifier, inputs: TrainingInputs, state: TrainingState, source_only_state: TrainingState
) -> RunResults:
    """Calibrate ``classifier`` in place, then predict and score the target.

    Parameters
    ----------
    classifier : Classifier
        Holds the trained network of ``state``. Its ``calibration`` is replaced.
    inputs : TrainingInputs
    state : TrainingState
        After the last step.
    source_only_state : TrainingState
        The same for the source-only model. It is ``state`` itself if the run did not adapt.

    Returns
    -------
    RunResults
    """
    task, device, is_adapted = inputs.task, state.device_config.device, source_only_state is not state
    subset = select_assessment_subset(task, inputs.supervision)
    adapted = embed_subset(state, subset)
    source_only = embed_subset(source_only_state, subset) if is_adapted else adapted
    is_outlier = source_only.embeddings.find_outliers()
    outlier_indices = subset.target_indices[is_outlier[: len(subset.target_indices)]]
    inlier_indices = (~is_outlier).nonzero()[:, 0]
    subset, adapted, source_only = (
        subset.select_samples(inlier_indices),
        adapted.select_samples(inlier_indices),
        source_only.select_samples(inlier_indices),
    )
    evaluation_mask = subset.evaluation_mask
    assessment = assess_predictions(adapted, source_only, evaluation_mask, state.objective.last_solution)
    # This runs on the CPU, so it must precede the in-place move of the calibration to the device.
    subset_probabilities, _ = assessment.calibration(
        adapted.embeddings.target[evaluation_mask], adapted.labels[evaluation_mask]
    )
    classifier.calibration = assessment.calibration.to(device)

    target_predictions = predict_split(classifier, task.target, device)
    test_predictions = predict_split(classifier, task.test, device) if task.test else target_predictions
    metrics = compute_metrics(
        inputs,
        state,
        source_only_state,
        assessment,
        subset_probabilities,
        target_predictions,
        test_predictions,
        outlier_indices,
    )
    for note in metrics["notes"][len(task.notes) :]:
        logger.warning(note)
    return RunResults(
        metrics=dict(metrics),
        target_predictions=target_predictions,
        test_predictions=test_predictions,
        source_only_snapshot=get_final_snapshot(source_only_state) if is_adapted else None,
        assessed_indices=subset.target_indices,
        labeled_embeddings=adapted,
        assessment=assessment,
    )
