"""The tuned numbers of the critics that are not settings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CriticHyperparameters:
    """The tuned numbers of the critics. A run saves them in ``hyperparameters.json``."""

    class_mean_momentum: float = 0.01
    """Update rate of the adversarial critic's running class means of the witness function."""
    budget_temperature: float = 0.2
    """Temperature of the softmax that splits its budget, relative to the largest class mean."""


CRITIC_HYPERPARAMETERS = CriticHyperparameters()
