"""The schedule of the adaptation terms."""

from typing import NamedTuple


class Schedule(NamedTuple):
    """A weight that is 0 before step ``start``, and then rises linearly to 1 over ``ramp`` steps."""

    start: int
    ramp: int

    def compute_weight(self, step: int) -> float:
        """Return the weight at ``step``."""
        return min(1.0, max(0.0, (step - self.start + 1) / max(1, self.ramp)))
