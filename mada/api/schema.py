"""The typed schema of a run's config. It does not import torch, so an invalid value is rejected at once."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PrivateAttr, ValidationError

from mada.api.errors import ConfigError, format_validation_error
from mada.api.presets import CLASS_SECTIONS, ConfigValues, format_class_path
from mada.data.settings import DataSettings
from mada.models.spec import ModelSettings
from mada.training.settings import TrainerSettings

SPLIT_KEYS = ("source", "target", "test", "labelled")
"""The keys of the ``data`` section that each name one split."""


class RunConfig(BaseModel, frozen=True, extra="forbid", use_attribute_docstrings=True):
    """The settings of one run, with their types and ranges checked.

    Create one with `mada.api.config.resolve_config`. The defaults are in ``conf/``, and the field names are
    the keys of ``config.yaml``.
    """

    format_version: Literal[2]
    """The version of the run directory's format. Older configs are migrated before they are validated."""
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    """The seed of the initial weights, the batches and the data split."""
    out: Path | None
    """The output directory. With ``None`` nothing is saved."""
    resume: bool
    """Continue from the checkpoint in ``out``, or start if there is none."""
    overwrite: bool
    """Replace the run in ``out``, once the new run has finished."""
    data: DataSettings
    """The datasets, how they are read, and their augmentation."""
    model: ModelSettings
    """The backbone and the layers after it."""
    trainer: TrainerSettings
    """The optimizer, the device and the logging and checkpoint intervals."""
    method: dict[str, Any]
    """The `Objective` subclass in ``_target_``, and the arguments that its constructor validates."""
    critic: dict[str, Any]
    """The `Critic` subclass in ``_target_``, and the arguments that its constructor validates."""

    # The values before type coercion. A run saves these: a sweep's report labels its rows with them, so
    # data.shift=2 must not become 2.0.
    _values: ConfigValues = PrivateAttr()

    @classmethod
    def from_dict(cls, values: ConfigValues) -> Self:
        """Check the type and range of each setting in ``values``, or raise a `ConfigError`."""
        try:
            config = cls(**values)
        except ValidationError as error:
            raise ConfigError(format_validation_error(error)) from error
        return config._attach_values(deepcopy(values))

    def to_dict(self) -> ConfigValues:
        """Return a copy of the settings as nested dicts."""
        return deepcopy(self._values)

    def to_saved_dict(self) -> ConfigValues:
        """Return the content of ``config.yaml``: the settings that repeat the run in any directory."""
        values = self.to_dict()
        values.update(out=None, resume=False, overwrite=False)
        for section in CLASS_SECTIONS:
            if isinstance(target := values[section]["_target_"], type):
                values[section]["_target_"] = format_class_path(target)
        return values

    def replace_settings(self, updates: Mapping[str, Any]) -> Self:
        """Return a copy with other values for some settings, without validating it again.

        Parameters
        ----------
        updates : mapping
            From a dotted key, such as ``"trainer.steps"``, to a valid value of the field's type.
        """
        fields, values = dict(self), self.to_dict()
        for dotted_key, value in updates.items():
            section, _, key = dotted_key.rpartition(".")
            values.get(section, values)[key] = str(value) if isinstance(value, Path) else value
            if not section:
                fields[key] = value
            elif section in CLASS_SECTIONS:
                fields[section] = fields[section] | {key: value}
            else:
                fields[section] = fields[section].model_copy(update={key: value})
        return self.model_copy(update=fields)._attach_values(values)

    def _attach_values(self, values: ConfigValues) -> Self:
        self._values = values  # type: ignore[misc]  # pydantic does not freeze private attributes.
        return self

    @property
    def has_auto_steps(self) -> bool:
        """Whether ``trainer.steps`` is still ``auto``, because the number of classes is not yet known."""
        return self._values["trainer"]["steps"] == "auto"
