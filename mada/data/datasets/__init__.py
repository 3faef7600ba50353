"""Construction of a ``Task`` from user data or from a benchmark."""

from mada.data.datasets.digits import load_digit_pair
from mada.data.datasets.label_shift import sample_long_tail

__all__ = ["load_digit_pair", "sample_long_tail"]
