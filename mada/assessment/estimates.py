"""The label-free accuracy estimate and the verdict, as functions of the ensemble's mean vote margin."""

from typing import Literal

import numpy as np
from scipy.special import expit, logit

from mada.assessment.hyperparameters import ASSESSMENT_HYPERPARAMETERS, AssessmentHyperparameters
from mada.assessment.intervals import Interval

Outcome = Literal["helped", "hurt", "unclear", "unreliable", "not_adapted"]


def estimate_accuracy(
    vote_margin: float,
    num_classes: int,
    hyperparameters: AssessmentHyperparameters = ASSESSMENT_HYPERPARAMETERS,
    max_accuracy: float = 1.0,
) -> Interval:
    """Map the ensemble's mean vote margin to a target accuracy with a 90% interval.

    The chance-corrected accuracy is ``sigmoid(accuracy_slope * vote_margin + accuracy_intercept)``.

    Parameters
    ----------
    vote_margin : float
        Mean over the target of the vote for the predicted class minus the largest vote for another class.
        ``metrics.json`` stores it as ``support``.
    num_classes : int
    hyperparameters : AssessmentHyperparameters
    max_accuracy : float
        Upper bound of the point estimate, from ``estimate_max_accuracy``.

    Returns
    -------
    Interval
        Accuracies from ``1 / num_classes`` to 1.
    """
    max_chance_corrected = (max_accuracy - 1 / num_classes) / (1 - 1 / num_classes)
    log_odds = min(
        hyperparameters.accuracy_slope * vote_margin + hyperparameters.accuracy_intercept,
        logit(np.clip(max_chance_corrected, hyperparameters.min_accuracy_bound, 1)),
    )
    half_width = hyperparameters.accuracy_logit_half_width
    chance_corrected = expit(log_odds + np.array([0, -half_width, half_width]))
    if chance_corrected[2] > hyperparameters.interval_saturation_threshold:
        chance_corrected[2] = 1
    return Interval(*(chance_corrected + (1 - chance_corrected) / num_classes).tolist())


def is_unreliable(
    accuracy: float, num_classes: int, hyperparameters: AssessmentHyperparameters = ASSESSMENT_HYPERPARAMETERS
) -> bool:
    """Return whether the chance-corrected ``accuracy`` is below ``min_reliable_accuracy``."""
    return (accuracy - 1 / num_classes) / (1 - 1 / num_classes) < hyperparameters.min_reliable_accuracy


def decide_verdict(
    vote_margin: float,
    source_only_vote_margin: float | None,
    accuracy: float,
    num_classes: int,
    hyperparameters: AssessmentHyperparameters = ASSESSMENT_HYPERPARAMETERS,
) -> Outcome:
    """Decide whether a run's predictions are reliable, and whether adaptation improved them.

    Parameters
    ----------
    vote_margin : float
        The ensemble's mean vote margin for the run's predictions.
    source_only_vote_margin : float or None
        The same for the source-only model's predictions. None if the run did not adapt.
    accuracy : float
        The run's estimated target accuracy.
    num_classes : int
    hyperparameters : AssessmentHyperparameters

    Returns
    -------
    {"helped", "hurt", "unclear", "unreliable", "not_adapted"}
    """
    if is_unreliable(accuracy, num_classes, hyperparameters):
        return "unreliable"
    if source_only_vote_margin is None:
        return "not_adapted"
    if vote_margin > source_only_vote_margin + hyperparameters.min_margin_change:
        return "helped"
    if vote_margin < source_only_vote_margin - hyperparameters.min_margin_change:
        return "hurt"
    return "unclear"
