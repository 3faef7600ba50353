"""Every method's step on fake CUDA tensors, which have shapes and devices but no values or backward pass."""

from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import compose_config
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from mada.api.builders import build_objective
from mada.api.presets import list_presets
from mada.api.schema import RunConfig
from mada.data.batches import Sampler
from mada.data.images.augment import _get_pixel_centers
from mada.data.storage.sample_store import InMemoryStore
from mada.models.classifier import build_classifier
from mada.models.device import DeviceConfig
from mada.objective.uncertainty import renyi_entropy
from mada.training.distributed import DistributedContext
from mada.training.gpus import reserve_gpu
from mada.training.loop import compute_terms, draw_batches

CUDA = torch.device("cuda:0")
CASES = [f"{group}={name}" for group in ("method", "critic") for name in list_presets(group)]
CASES += ["method.guide=clusters critic=transport", "method.relaxation=global trainer.precision=bf16"]


@pytest.fixture
def fake_cuda(monkeypatch):
    create_generator = torch.Generator
    monkeypatch.setattr(torch, "Generator", lambda device="cpu": create_generator())
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)

    def convert_to_numpy(tensor):
        assert tensor.device.type == "cpu"
        return np.ones(tensor.shape)

    monkeypatch.setattr(FakeTensor, "numpy", convert_to_numpy, raising=False)
    yield
    _get_pixel_centers.cache_clear()  # It holds fake tensors.


def move_to_fake_cuda(root_module):
    for module in root_module.modules():
        for tensors in (module._parameters, module._buffers):
            tensors |= {
                name: torch.empty_like(tensor, device=CUDA)
                for name, tensor in tensors.items()
                if tensor is not None
            }


def make_sampler(labels):
    images = InMemoryStore(torch.empty(20, 1, 16, 16, dtype=torch.uint8, device=CUDA))
    return Sampler(
        images, labels, num_classes=3, batch_size=4, augmentation="affine_colour", seed=(0, 0), device=CUDA
    )


def compute_last_step_terms(*overrides):
    config = RunConfig.from_dict(
        compose_config("trainer.device=cpu", "trainer.precision=fp32", "model.image_size=16", *overrides)
    )
    network = build_classifier(config.model, "abc").network
    objective = build_objective(config, 3, network.feature_dim, 20)
    objective.step = config.trainer.steps - 1
    if hasattr(objective, "guide"):
        objective.guide.is_ready = objective.guide.has_target_only_classes = True
    with FakeTensorMode(allow_non_fake_inputs=True):
        move_to_fake_cuda(network)
        move_to_fake_cuda(objective)
        state = SimpleNamespace(
            network=network,
            forward_batches=network.forward_batches,
            objective=objective,
            source=make_sampler(torch.zeros(20).long()),
            target=make_sampler(None),
            labelled=make_sampler(torch.zeros(20).long()),
            distributed=DistributedContext(),
        )
        with DeviceConfig(CUDA, config.trainer.precision).autocast():
            return torch.stack(compute_terms(state, draw_batches(state)))


@pytest.mark.parametrize("case", CASES)
def test_compute_terms_stays_on_the_gpu(fake_cuda, case):
    terms = compute_last_step_terms(*case.split())
    assert terms.device == CUDA and terms.shape == (4,) and terms.dtype == torch.float32


def test_fake_cuda_detects_a_tensor_on_the_cpu(fake_cuda, monkeypatch):
    monkeypatch.setattr(
        "mada.objective.shot.renyi_entropy",
        lambda logits, order: renyi_entropy(logits + torch.ones(3), order),
    )
    with pytest.raises(RuntimeError, match=r"[dD]evice"):
        compute_last_step_terms("method=shot")


def test_reserve_gpu_assigns_round_robin_and_releases(tmp_path, monkeypatch):
    selected_indices = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", lambda index: nullcontext(selected_indices.append(index)))
    monkeypatch.setattr(DeviceConfig, "from_settings", lambda device: DeviceConfig(CUDA, "fp32"))
    with ExitStack() as jobs:
        for device in ("auto", "cuda", "cpu", "auto"):
            jobs.enter_context(reserve_gpu(tmp_path, device))
    with reserve_gpu(tmp_path, "auto"):
        assert selected_indices == [0, 1, 0, 0]
