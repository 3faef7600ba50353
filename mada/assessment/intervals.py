"""90% intervals of the target accuracy and class proportions, from predictions and a labeled sample."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor

from mada.assessment.hyperparameters import ASSESSMENT_HYPERPARAMETERS, AssessmentHyperparameters

_QUANTILES = (0.05, 0.95)
_Z_SCORE = 1.645  # Standard normal quantile at 0.95.


class Interval(NamedTuple):
    """A point estimate with the lower and upper limits of its 90% interval."""

    value: float
    low: float
    high: float


class AuditSample(NamedTuple):
    """A random sample of the target domain whose true labels are known.

    Attributes
    ----------
    true_labels, predicted_labels : Tensor of shape (n_labeled,)
    """

    true_labels: Tensor
    predicted_labels: Tensor


def estimate_audited_accuracy(probabilities: Tensor, audit: AuditSample) -> Interval:
    """Compute the Wilson score interval of the accuracy on ``audit``.

    The model's mean confidence counts as one more observation.

    Parameters
    ----------
    probabilities : Tensor of shape (n_target, num_classes)
        Calibrated class probabilities.
    audit : AuditSample
    """
    correct_count = int((audit.true_labels == audit.predicted_labels).sum())
    mean_confidence = probabilities.amax(1).mean().item()
    return _compute_wilson_interval(correct_count + mean_confidence, len(audit.true_labels) + 1)


def estimate_class_proportions(
    probabilities: Tensor,
    audit: AuditSample | None,
    hyperparameters: AssessmentHyperparameters = ASSESSMENT_HYPERPARAMETERS,
) -> list[Interval]:
    """Estimate the true class proportions of the target.

    The predicted proportions are known exactly. The true classes within each predicted class follow a
    Dirichlet distribution, whose counts come from ``audit`` and from ``probabilities``. Each interval is that
    of the beta distribution with the resulting mean and variance.

    Parameters
    ----------
    probabilities : Tensor of shape (n_target, num_classes)
        Calibrated class probabilities.
    audit : AuditSample or None
    hyperparameters : AssessmentHyperparameters

    Returns
    -------
    list of Interval, of length num_classes
    """
    predicted_labels, num_classes = probabilities.argmax(1), probabilities.shape[1]
    class_sizes = predicted_labels.bincount(minlength=num_classes)
    proportions = (class_sizes / len(predicted_labels)).double()

    prior_count: float = hyperparameters.label_free_prior_count
    if audit is not None:
        prior_count = hyperparameters.prior_count_per_class * (class_sizes > 0).sum().item()
        prior_count = max(hyperparameters.min_prior_count, prior_count)
    class_prior_counts = prior_count * proportions.sqrt() / proportions.sqrt().sum()

    # Rows are predicted classes, and columns are true classes.
    counts = probabilities.new_zeros(num_classes, num_classes).index_add_(0, predicted_labels, probabilities)
    counts *= (class_prior_counts / class_sizes.clamp_min(1))[:, None]
    if audit is not None:
        has_class = audit.true_labels < num_classes  # The proportions are among the samples of the classes.
        label_pairs = audit.predicted_labels[has_class], audit.true_labels[has_class]
        counts.index_put_(label_pairs, torch.ones(()), accumulate=True)
    row_totals = counts.sum(1)
    conditionals = counts / row_totals.clamp_min(1e-12)[:, None]
    variance_weights = (proportions**2 / (row_totals + 1)).float()
    return _compute_beta_intervals(
        proportions.float() @ conditionals, variance_weights @ (conditionals * (1 - conditionals))
    )


def _compute_wilson_interval(success_count: float, trial_count: int) -> Interval:
    denominator = trial_count + _Z_SCORE**2
    center = (success_count + _Z_SCORE**2 / 2) / denominator
    variance = success_count * (trial_count - success_count) / trial_count
    half_width = _Z_SCORE * (variance + _Z_SCORE**2 / 4) ** 0.5 / denominator
    return Interval(success_count / trial_count, center - half_width, min(1, center + half_width))


def _compute_beta_intervals(means: Tensor, variances: Tensor) -> list[Interval]:
    mean = means.double().numpy().clip(1e-9, 1 - 1e-9)
    concentration = (mean * (1 - mean) / variances.double().numpy().clip(1e-15) - 1).clip(1e-3, 1e7)
    alpha, beta = concentration * mean, concentration * (1 - mean)
    low, high = (betaincinv(alpha, beta, quantile) for quantile in _QUANTILES)
    return [Interval(*row) for row in np.c_[mean, np.minimum(low, mean), np.maximum(high, mean)].tolist()]
