"""The path from a config to a finished run, shared by ``mada.fit`` and ``mada train``.

Both make the same three calls, once for each run::

    config = resolve_config(values)
    validate_config(config)
    result = run_job(config)

The exports are imported lazily, because an invalid value must be rejected before torch is loaded.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mada.api.config import resolve_config
    from mada.api.job import JobResult, run_job
    from mada.api.presets import CONFIG_DIRECTORY, list_presets
    from mada.api.schema import RunConfig
    from mada.api.validation import validate_config

__all__ = [
    "CONFIG_DIRECTORY",
    "JobResult",
    "RunConfig",
    "list_presets",
    "resolve_config",
    "run_job",
    "validate_config",
]

_EXPORT_MODULES = {
    "CONFIG_DIRECTORY": "presets",
    "JobResult": "job",
    "RunConfig": "schema",
    "list_presets": "presets",
    "resolve_config": "config",
    "run_job": "job",
    "validate_config": "validation",
}


def __getattr__(name: str) -> object:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'mada.api' has no attribute {name!r}")
    return getattr(import_module(f"mada.api.{_EXPORT_MODULES[name]}"), name)
