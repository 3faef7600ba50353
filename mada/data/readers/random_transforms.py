"""Reproducible draws of a Dataset's own random transforms, which use the process's global generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from mada.data.images.image_format import ImageFormat
from mada.data.readers.arrays import ArrayDataset, read_items


@contextmanager
def seed_python_and_numpy(seed: int) -> Iterator[None]:
    """Seed the global generators of ``random`` and NumPy, and restore their states on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def hash_generator_states() -> int:
    """Hash the states of the global generators. The hash changes when any of them draws a number."""
    _, numpy_keys, *numpy_position = np.random.get_state()
    torch_state = torch.get_rng_state().numpy().tobytes()
    return hash((random.getstate(), np.asarray(numpy_keys).tobytes(), *numpy_position, torch_state))


def draw_samples(
    dataset: ArrayDataset,
    image_format: ImageFormat | None,
    input_shape: tuple[int, ...] | None,
    indices: Tensor,
) -> Tensor:
    """Read the items at ``indices`` (m,) again, with a new draw of their random transforms.

    The seed is one draw from torch's generator of the device of ``indices``, whose state a checkpoint holds.
    It also depends on ``indices``, so that the ranks of a distributed run differ.
    """
    index_list = indices.tolist()
    entropy = torch.randint(2**62, (), device=indices.device if indices.is_cuda else "cpu").item()
    seed = int(np.random.SeedSequence([int(entropy), *index_list]).generate_state(1)[0])
    with torch.random.fork_rng(devices=[]), seed_python_and_numpy(seed):
        torch.default_generator.manual_seed(seed)
        items = [dataset.inputs[index] for index in index_list]
        return torch.from_numpy(read_items(items, dataset.origin, image_format, input_shape)[0])
