"""The baseline that only subtracts the target's offset."""

from typing import Any

from mada.objective.self_training import SelfTraining


class Centred(SelfTraining):
    """loss = source cross-entropy, and the prediction for a target embedding z is head(z − offset).

    It is an ablation of ``MadaLoss`` with no paper of its own: the offset is all that the target determines.

    Parameters
    ----------
    **shared
        Arguments of ``Objective``.
    """

    uses_clean_view = False

    def __init__(self, **shared: Any) -> None:
        super().__init__(weight=0, threshold=1, rebalance=0, centre=True, **shared)
