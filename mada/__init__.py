"""Unsupervised domain adaptation for images when class proportions differ."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mada.api.fit import fit
    from mada.objective.mada import MadaLoss
    from mada.runs.predictor import Predictor

__all__ = ["MadaLoss", "Predictor", "fit"]

_EXPORT_MODULES = {
    "MadaLoss": "mada.objective.mada",
    "Predictor": "mada.runs.predictor",
    "fit": "mada.api.fit",
}


def __getattr__(name: str) -> object:
    # The exports are imported lazily, so that `mada --help` and config errors do not load torch.
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'mada' has no attribute {name!r}")
    return getattr(import_module(_EXPORT_MODULES[name]), name)
