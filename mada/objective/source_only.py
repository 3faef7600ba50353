"""The baseline without adaptation."""

from typing import Any

from mada.objective.base import Objective


class SourceOnly(Objective):
    """loss = source cross-entropy. The warm-up lasts for the whole run, so the target is never read.

    Parameters
    ----------
    **shared
        Arguments of ``Objective``, except ``warmup``.
    """

    def __init__(self, **shared: Any) -> None:
        super().__init__(warmup=1.0, **shared)

    @property
    def is_capturable(self) -> bool:
        """Always true: a step is only the source loss."""
        return True
