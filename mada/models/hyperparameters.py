"""Tuned numbers of the classifier and of the class Gaussians."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PredictionHyperparameters:
    """Tuned numbers that act at prediction time.

    The model file stores them, so changing a default does not change what a saved model predicts.
    """

    min_normalized_width: int = 32
    """Narrower embeddings lose too much to standardization and dropout, and their norm is uninformative."""
    vote_margin_slope: float = 3.5
    """Log-odds that the predicted class is correct, per unit of vote margin."""
    min_confidence_fraction: float = 1e-3
    """Lower bound of the confidence, as a fraction of the range from chance level to 1."""
    max_runner_up_fraction: float = 0.9
    """Upper bound of another class's probability, from the mean of the others (0) to the confidence (1)."""
    novelty_distance: float = 3.0
    """Standard deviations above the target's median distance to a class center at which novelty is 0.5."""
    novelty_norm_slope: float = 30.0
    """Log-odds of novelty per unit of the ratio of ``Calibration.min_norm`` to the embedding's norm."""
    max_norm_ratio: float = 2.0
    """Upper bound of that ratio."""
    novelty_confidence_slope: float = 3.0
    """Multiplier of the log-odds of novelty in the sigmoid that reduces the confidence."""
    unknown_novelty_start: float = 0.6
    """Novelty at which probability starts to move to the unknown class."""
    unknown_novelty_end: float = 0.85
    """Novelty at which the unknown class has all the probability."""
    prior_smoothing: float = 0.01
    """Total mass added to the target's class priors, so that a never-predicted class stays possible."""


@dataclass(frozen=True, kw_only=True)
class ClassGaussianHyperparameters:
    """Tuned numbers of ``fit_class_gaussians``."""

    max_rank: int = 64
    """Maximum number of principal axes of the within-class covariance."""
    min_samples_per_axis: int = 8
    """Samples required for each axis. With fewer, the axes would describe individual samples."""
    min_samples_per_class: int = 5
    """Samples required for a class mean. The mean of fewer would reveal too much about each sample."""
    max_deviation_ratio: float = 1.1
    """Largest distance of a source sample from its class mean that counts, relative to the median."""
    scale_prior_count: int = 3
    """Pseudo-count that shrinks each class's scales toward 1."""
    imputed_logit_margin: float = 2.0
    """Margin in nats by which the head must prefer a class at its imputed mean."""
    fallback_std_fraction: float = 0.5
    """Within-class standard deviation as a fraction of the total, if no class has enough samples."""


PREDICTION_HYPERPARAMETERS = PredictionHyperparameters()
CLASS_GAUSSIAN_HYPERPARAMETERS = ClassGaussianHyperparameters()
