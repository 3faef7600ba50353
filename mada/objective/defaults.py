"""Resolution of the ``method`` settings whose value is ``auto``."""

from dataclasses import asdict
from typing import Any

from mada.objective.hyperparameters import OBJECTIVE_HYPERPARAMETERS


def resolve_auto_value(name: str, value: Any, pretrained: bool) -> Any:
    """Return the default of the setting ``name`` if it has one and ``value`` is ``auto``, else ``value``."""
    if value != "auto":
        return value
    defaults = OBJECTIVE_HYPERPARAMETERS.pretrained if pretrained else OBJECTIVE_HYPERPARAMETERS.scratch
    return asdict(defaults).get(name, value)
