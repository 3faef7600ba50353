"""All that follows training: accuracy estimation, calibration, metrics, output files and active learning."""

from mada.assessment.estimates import decide_verdict, estimate_accuracy
from mada.assessment.hyperparameters import AssessmentHyperparameters

__all__ = ["AssessmentHyperparameters", "decide_verdict", "estimate_accuracy"]
