"""Fits the ``Calibration`` that gives a trained model its confidence and novelty scores."""

import torch
from scipy.optimize import brentq
from torch import Tensor

from mada.assessment.hyperparameters import ASSESSMENT_HYPERPARAMETERS, AssessmentHyperparameters
from mada.assessment.subset import LabeledEmbeddings
from mada.models.calibration import Calibration
from mada.models.hyperparameters import CLASS_GAUSSIAN_HYPERPARAMETERS
from mada.pseudo_labels.ridge import solve_ridge
from mada.transport import compute_class_means, count_by_class, sum_by_class

_MAD_TO_STANDARD_DEVIATION = 1.48  # For the median absolute deviation of a normal distribution.


def fit_calibration(
    predictions: LabeledEmbeddings,
    soft_labels: Tensor,
    accuracy: float,
    evaluation_mask: Tensor,
    hyperparameters: AssessmentHyperparameters = ASSESSMENT_HYPERPARAMETERS,
) -> Calibration:
    """Fit a calibration whose mean confidence on the target equals the estimated accuracy.

    Parameters
    ----------
    predictions : LabeledEmbeddings
        The model's embeddings and predicted classes.
    soft_labels : Tensor of shape (n_samples, num_classes)
        Regression targets of the calibration's linear map.
    accuracy : float
    evaluation_mask : Tensor of shape (n_samples,)
        Marks the samples over which the confidence is averaged.
    hyperparameters : AssessmentHyperparameters

    Returns
    -------
    Calibration
        On the CPU.
    """
    target = predictions.embeddings.target
    calibration = Calibration(predictions.embeddings.num_classes, target.shape[1])
    target_mean = target.mean(0)
    centered = target - target_mean
    penalty = hyperparameters.calibration_ridge_penalty * centered.square().sum(0).mean() + 1e-12
    calibration.weights = solve_ridge(centered, soft_labels - soft_labels.mean(0), penalty).contiguous()
    calibration.bias = soft_labels.mean(0) - target_mean @ calibration.weights

    calibration.class_centers = _estimate_class_centers(predictions, hyperparameters.center_prior_count)
    calibration.distance_statistics = _compute_median_and_scale(
        calibration.compute_center_distance(target), hyperparameters.min_relative_distance_scale
    )
    if target.shape[1] >= calibration.hyperparameters.min_normalized_width:
        low_norm = target.norm(dim=1).quantile(hyperparameters.norm_quantile)
        calibration.min_norm = hyperparameters.min_norm_fraction * low_norm

    _fit_intercept(
        calibration,
        target[evaluation_mask],
        predictions.labels[evaluation_mask],
        accuracy,
        hyperparameters.calibration_intercept_range,
    )
    return calibration


def _estimate_class_centers(predictions: LabeledEmbeddings, prior_count: int) -> Tensor:
    """Return the target's class means, shrunk towards the source's after a shift to the target's mean.

    The centers are saved, so a source class that is too small to conceal its samples contributes no mean.
    """
    embeddings, labels = predictions
    target, source_labels, num_classes = embeddings.target, embeddings.source_labels, embeddings.num_classes
    source_means = compute_class_means(embeddings.source, source_labels, num_classes)
    source_sizes = count_by_class(source_labels, num_classes, target.dtype)
    is_large = source_sizes >= CLASS_GAUSSIAN_HYPERPARAMETERS.min_samples_per_class
    source_means[~is_large] = source_means[is_large][0] if is_large.any() else 0
    class_sizes = count_by_class(labels, num_classes, target.dtype)
    prior_centers = source_means + target.mean(0) - class_sizes @ source_means / len(target)
    class_sums = sum_by_class(target.T, labels, num_classes).T + prior_count * prior_centers
    return (class_sums / (class_sizes[:, None] + prior_count)).contiguous()


def _compute_median_and_scale(distances: Tensor, min_relative_scale: float) -> Tensor:
    median = distances.median()
    scale = _MAD_TO_STANDARD_DEVIATION * (distances - median).abs().median()
    return torch.stack([median, scale.maximum(min_relative_scale * median).clamp_min(1e-6)])


def _fit_intercept(
    calibration: Calibration,
    embeddings: Tensor,
    labels: Tensor,
    accuracy: float,
    intercept_range: tuple[float, float],
) -> None:
    """Set ``calibration.intercept`` so that the mean confidence is as close to ``accuracy`` as possible."""
    _, vote_margins, novelty_logits = calibration.compute_evidence(embeddings, labels)

    def compute_residual(intercept: float) -> float:
        calibration.intercept.fill_(intercept)
        return calibration.compute_confidence(vote_margins, novelty_logits).mean().item() - accuracy

    # Outliers have low confidence at any intercept, so the residual may have no root in the range.
    min_intercept, max_intercept = intercept_range
    if compute_residual(max_intercept) < 0:
        intercept = max_intercept
    elif compute_residual(min_intercept) > 0:
        intercept = min_intercept
    else:
        intercept = brentq(compute_residual, min_intercept, max_intercept, xtol=1e-3)
    calibration.intercept.fill_(intercept)
