"""The order of class names, which defines their indices."""

import re
from collections.abc import Iterable


def sort_class_names(names: Iterable[str]) -> list[str]:
    """Sort ``names`` in natural order, in which ``2`` precedes ``10``."""
    return sorted(names, key=_get_natural_sort_key)


def _get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    return [int(token) if index % 2 else token for index, token in enumerate(re.split(r"(\d+)", name))], name
