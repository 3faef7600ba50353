"""A user's own transform as ``data.augment``."""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from mada.data.errors import DataError

type Transform = Callable[[Tensor], Tensor]


def instantiate_transform(config: Any) -> Any:
    """Call each mapping's ``_target_`` with its other keys as arguments, from the innermost outwards."""
    if isinstance(config, list):
        return [instantiate_transform(item) for item in config]
    if not isinstance(config, Mapping):
        return config
    arguments = {key: instantiate_transform(value) for key, value in config.items() if key != "_target_"}
    if "_target_" not in config:
        return arguments
    try:
        return resolve_name(config["_target_"])(**arguments)
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        raise DataError(f"data.augment: cannot create {config['_target_']} ({error}).") from error


def apply_transform(samples: Tensor, transform: Transform, seeds: list[int]) -> Tensor:
    """Apply ``transform`` to each of ``samples`` (n, ...), with torch's generators set to that one's seed.

    torchvision's transforms would draw one set of parameters for a whole batch. The seeds make the result
    independent of resuming and of the number of ranks.
    """
    device, outputs = samples.device, []
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        for sample, seed in zip(samples, seeds, strict=True):
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed)
            output = transform(sample.clone())
            if not (
                isinstance(output, Tensor) and output.is_floating_point() and output.shape == sample.shape
            ):
                description = (
                    f"{output.dtype} of shape {tuple(output.shape)}"
                    if isinstance(output, Tensor)
                    else type(output).__name__
                )
                raise DataError(
                    f"data.augment returned {description}. It must map a float tensor of shape "
                    f"{tuple(sample.shape)} to another such tensor."
                )
            outputs.append(output)
    return torch.stack(outputs)
