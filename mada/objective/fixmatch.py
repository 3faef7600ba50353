"""The FixMatch baseline."""

from typing import Any

from mada.objective.self_training import SelfTraining


class FixMatch(SelfTraining):
    """Self-training with uniform sampling and no offset. The run's augmentation is the strong augmentation.

    With probabilities h on the unaugmented view and g on the augmented view::

        uncertainty = weight · E_T [ 1(max h ≥ threshold) · −log g_{argmax h} ]

    Parameters
    ----------
    **self_training
        Arguments of ``SelfTraining``, except ``rebalance`` and ``centre``.

    References
    ----------
    Sohn et al. (2020). FixMatch: Simplifying Semi-Supervised Learning with Consistency and Confidence.
    """

    def __init__(self, **self_training: Any) -> None:
        super().__init__(rebalance=0.0, centre=False, **self_training)
