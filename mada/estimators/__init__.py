"""scikit-learn estimators on feature matrices."""

from mada.estimators.mada_classifier import MadaClassifier
from mada.estimators.madaot import MADAOT
from mada.estimators.relaxed_ot import RelaxedOTClassifier

__all__ = ["MADAOT", "MadaClassifier", "RelaxedOTClassifier"]
