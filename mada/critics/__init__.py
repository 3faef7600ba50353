"""Estimators of the relaxed discrepancy between target and source features."""

from mada.critics.adversarial import AdversarialCritic
from mada.critics.base import ClassBudget, Critic, Estimate, Source, Target
from mada.critics.cost import center_and_normalize
from mada.critics.geomloss import GeomlossCritic
from mada.critics.margin import MarginCritic
from mada.critics.transport import TransportCritic

__all__ = [
    "AdversarialCritic",
    "ClassBudget",
    "Critic",
    "Estimate",
    "GeomlossCritic",
    "MarginCritic",
    "Source",
    "Target",
    "TransportCritic",
    "center_and_normalize",
]
