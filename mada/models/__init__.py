"""Networks that map images to features, and features to logits."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mada.models.backbones import create_lenet
    from mada.models.clip import embed_sentences
    from mada.models.device import DeviceConfig

__all__ = ["DeviceConfig", "create_lenet", "embed_sentences"]

_MODULES = {"DeviceConfig": "device", "create_lenet": "backbones", "embed_sentences": "clip"}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that config validation does not load torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
