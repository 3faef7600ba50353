"""The schema of ``metrics.json``, in the current format.

These keys are stored in finished runs, so changing one needs a migration. Accuracies and class proportions
are fractions, and a list with an entry per class is in the order of ``classes``.
"""

from typing import TypedDict

from mada.assessment.estimates import Outcome


class LabelFreeMetrics(TypedDict):
    """The stored form of ``LabelFreeScores``."""

    source_accuracy: float
    weighted_source_accuracy: float
    confidence: float
    effective_classes: float
    neighbour_agreement: float
    class_agreement: float


class AccuracyMetrics(TypedDict, total=False):
    """Accuracies on ``data.test`` if it has labels, else on the target. Absent without held-out labels."""

    target_accuracy: float
    target_balanced_accuracy: float
    target_worst_class_accuracy: float


class HeldOutMetrics(AccuracyMetrics, total=False):
    """All the scores that need held-out labels."""

    target_calibration_error: float
    """Expected calibration error."""
    target_h_score: float
    """Present if the task has an unknown class, and the labels cover both it and a known class."""
    target_share_error: float
    """Total variation distance between the predicted and true class proportions of the training target."""


class SummaryMetrics(LabelFreeMetrics, HeldOutMetrics):
    """The scores that TensorBoard lists beside a run's settings. ``confidence`` is calibrated here."""

    estimated_accuracy: float
    """From the labels of ``data.test`` if it has any, else ``label_free_accuracy``."""


class SourceOnlyMetrics(AccuracyMetrics):
    """Scores of the source-only model. The keys have the same meaning as in ``RunMetrics``."""

    support: float
    estimated_accuracy: float
    target_class_shares: list[float]


class TargetLabelMetrics(TypedDict):
    """The effect of the training labels in ``data.labelled``."""

    images: int
    """Number of labeled samples."""
    estimated_accuracy: float
    estimated_accuracy_without: float


class BoundMetrics(TypedDict):
    """The stored form of ``BoundTerms``."""

    uncertainty: float
    discrepancy: float
    localisation: float
    beta: float


class RunMetrics(SummaryMetrics):
    """The content of ``metrics.json``."""

    format_version: int
    verdict: Outcome
    label_free_accuracy: float
    """The estimate from ``support``, which no label of ``data.test`` or ``data.target`` affects."""
    estimated_accuracy_interval: list[float]
    """Lower and upper limit of the 90% interval."""
    sampled_images: int
    """Number of ``data.test`` labels behind ``estimated_accuracy``. 0 for a label-free estimate."""
    support: float
    """The ensemble's mean vote margin for the run's predictions."""
    kept_accuracy: list[list[float]]
    """Rows of a coverage, its confidence threshold, and the mean confidence of the retained samples."""
    source_only: SourceOnlyMetrics | None
    """None if the run did not adapt."""
    labelled: TargetLabelMetrics | None
    """None without ``data.labelled``."""
    unknown_share: float
    """Fraction of the target in the unknown class or, without that class, that matches no source class."""
    name_trust: list[float] | None
    """Per class, the weight of the zero-shot classifier, from 0 to 1. None without class names."""
    steps: int
    images_per_second: float
    training_seconds: float
    device: str
    precision: str
    threads: int
    scored_images: int
    """Number of held-out labels behind ``target_accuracy``."""
    before_adaptation: LabelFreeMetrics | None
    """Scores of the source-only model. None if the run did not adapt."""
    domain_gap: float
    """Measured on the source-only model's features."""
    changed_predictions: float | None
    """Fraction of the predictions that differ from the source-only model's. None if the run did not adapt."""
    bound: BoundMetrics
    classes: list[str]
    source_class_shares: list[float]
    target_class_shares: list[float]
    """Estimated with the labels of ``data.test`` if it has any, else the predicted proportions."""
    target_class_share_intervals: list[list[float]]
    """Per class, the lower and upper limit of the 90% interval."""
    notes: list[str]
    """Warnings about the data."""
