"""The checks of a resolved config that span several settings or need torch."""

import torch

from mada.api.builders import build_objective
from mada.api.config import find_source_run
from mada.api.errors import ConfigError
from mada.api.schema import RunConfig
from mada.data.datasets.load import validate_data_settings
from mada.data.readers.class_names import DEFAULT_PROMPT_TEMPLATE, parse_class_names
from mada.models.backbones import resolve_preprocessing
from mada.models.device import DeviceConfig
from mada.training.distributed import get_world_size


def validate_config(config: RunConfig, *, check_device: bool = True) -> None:
    """Raise an error for each problem that can be found without reading the data.

    Parameters
    ----------
    config : RunConfig
        The result of `resolve_config`.
    check_device : bool
        Whether this machine must have ``trainer.device``. A cluster's login node may have no GPU.
    """
    _validate_world_size(config)
    validate_data_settings(config.data)
    _validate_class_names(config)
    if config.model.has_encoder_stage and not config.data.source and config.data.names:
        raise ConfigError("Fine-tuning needs source images. Add data.source=PATH, or use a frozen model.")
    if config.trainer.precision == "int8" and not (config.model.frozen or config.model.concat_frozen):
        raise ConfigError("trainer.precision=int8 is for a frozen backbone. Set it to auto.")
    with torch.random.fork_rng(devices=[]):  # The constructors validate the method and critic sections.
        build_objective(config, num_classes=2, feature_dim=2, target_size=2)
    if not find_source_run(config.data.name, config.data.source):
        resolve_preprocessing(config.model)
    if check_device:
        DeviceConfig.from_settings(config.trainer.device, config.trainer.precision)


def _validate_world_size(config: RunConfig) -> None:
    trainer, world_size = config.trainer, get_world_size()
    if trainer.batch_size % world_size:
        raise ConfigError(
            f"trainer.batch_size={trainer.batch_size} must be a multiple of {world_size}, because each batch "
            f"is split over {world_size} ranks."
        )
    if trainer.device.startswith("cuda:") and world_size > 1:
        raise ConfigError(
            f"trainer.device={trainer.device} assigns all {world_size} ranks to one GPU. "
            "Set trainer.device=cuda to select the GPU by LOCAL_RANK."
        )


def _validate_class_names(config: RunConfig) -> None:
    class_names = parse_class_names(config.data.names)
    needs_text_encoder = (
        class_names.descriptions
        or class_names.prompt_template != DEFAULT_PROMPT_TEMPLATE
        or (class_names.index_to_name and not config.data.source)
    )
    if needs_text_encoder and config.model.library != "open_clip":
        raise ConfigError(
            "data.names needs a text encoder if it has descriptions or a phrase, or if there is no "
            "data.source. Add model=siglip."
        )
