"""Tuned numbers of the accuracy estimator, the calibration fit and active learning."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class AssessmentHyperparameters:
    """Tuned numbers that act after training. None of them is read when a saved model predicts.

    The graph weight and the label noise variance are those of ``PseudoLabelHyperparameters``.
    """

    max_sample_count: int = 5000
    """Maximum number of unlabeled target samples that are assessed."""
    max_labeled_fraction: float = 0.5
    """Maximum number of labeled target samples that are appended to them, as a fraction of that limit."""

    ensemble_size: int = 32
    """Number of classifiers in the random-subspace ensemble."""
    ensemble_feature_divisor: int = 8
    """Each ensemble member uses ``feature_count // ensemble_feature_divisor`` random features."""
    ensemble_min_feature_count: int = 16
    """Lower limit on the number of features of an ensemble member."""
    ensemble_ridge_penalty: float = 0.3
    """Ridge penalty of an ensemble member, relative to the mean feature variance."""
    zero_shot_vote_weight: float = 0.5
    """Fraction of the votes that a fully trusted zero-shot classifier contributes."""
    unknown_vote_discount: float = 0.5
    """Fraction by which a unanimous vote for a source class reduces a sample's unknown probability."""
    unknown_threshold: float = 0.5
    """Unknown probability above which a sample counts towards ``unknown_share``."""

    accuracy_slope: float = 5.0
    """Slope of the linear map from the mean vote margin to the logit of the chance-corrected accuracy."""
    accuracy_intercept: float = -1.5
    """Intercept of that linear map."""
    accuracy_logit_half_width: float = 1.2
    """Half-width of the accuracy's 90% interval, in logits."""
    interval_saturation_threshold: float = 0.97
    """An upper limit above this chance-corrected accuracy is set to 1, which no finite logit reaches."""
    fold_count: int = 4
    """Folds of the cross-validation on the source that bounds the estimate."""
    min_held_out_count: int = 500
    """No further fold is fitted once this many source samples have been held out."""
    min_validated_class_size: int = 5
    """A smaller source class sets no bound, because holding out a sample removes too much of it."""
    min_accuracy_bound: float = 0.05
    """Lower limit on the chance-corrected bound, which keeps the interval from collapsing."""
    min_reliable_accuracy: float = 0.47
    """Chance-corrected accuracy below which the verdict is ``unreliable``."""
    min_margin_change: float = 0.04
    """Change in the mean vote margin that the verdicts ``helped`` and ``hurt`` require."""

    prior_count_per_class: float = 0.5
    """Dirichlet pseudo-count of the model's probabilities per predicted class, given a labeled sample."""
    min_prior_count: int = 3
    """Lower limit on the total of those pseudo-counts."""
    label_free_prior_count: int = 20
    """Total Dirichlet pseudo-count of the model's probabilities without a labeled sample."""

    calibration_pseudo_label_weight: float = 0.5
    """Weight of the pseudo-labels, against the ensemble's votes, in the calibration's regression targets."""
    calibration_ridge_penalty: float = 1.0
    """Ridge penalty of the calibration's linear map, relative to the mean feature variance."""
    calibration_intercept_range: tuple[float, float] = (-12.0, 2.0)
    """Range in which the intercept of the confidence logit is searched."""
    center_prior_count: int = 3
    """Pseudo-count with which a target class center is shrunk towards the shifted source class mean."""
    min_relative_distance_scale: float = 0.05
    """Lower limit on the scale of the distances to the nearest center, as a fraction of their median."""
    norm_quantile: float = 0.02
    """Quantile of the target's embedding norms from which the minimum norm is derived."""
    min_norm_fraction: float = 0.7
    """An embedding is novel if its norm is below this fraction of that quantile."""

    domain_gap_min_class_size: int = 5
    """Minimum number of source samples with which a class gives a usable distance distribution."""
    active_learning_base_weight: float = 0.2
    """Added to each sample's uncertainty to give its weight in the variance that a query reduces."""


ASSESSMENT_HYPERPARAMETERS = AssessmentHyperparameters()
"""The defaults."""
