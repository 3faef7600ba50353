"""The contenders of speed.py that train. Each call of one takes the same number of steps."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import cache
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np
import timm
import torch
import yaml
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, RandomSampler, TensorDataset
from torchvision import datasets
from torchvision.transforms import v2

import mada
from mada.api import CONFIG_DIRECTORY
from mada.models import DeviceConfig, create_lenet

NUM_CLASSES = 10
DISCRIMINATOR_WIDTH = 512
UNTIMED_STEP_COUNT = 4  # These fit the pseudo-labels, and capture any CUDA graph.
BACKBONES = {"dinov2_finetune": "vit_small_patch14_dinov2"}


class Workload(NamedTuple):
    """A model, and two directories with enough images for ``step_count`` batches."""

    directory: Path
    device: torch.device
    model: str
    image_size: int
    batch_size: int
    step_count: int


class StopTrainingError(Exception):
    """Ends a fit after the timed steps, before its source-only model and its assessment."""


@cache
def create_workload(directory: Path, device: torch.device, model: str) -> Workload:
    if model == "lenet":
        return Workload(_write_images(directory, (28, 28), 6400), device, model, 28, 64, 100)
    if device.type == "cuda":
        return Workload(_write_images(directory, (400, 300), 1280), device, model, 224, 32, 40)
    image_size, batch_size = (70, 16) if model == "dinov2_finetune" else (224, 32)
    return Workload(_write_images(directory, (400, 300), 96), device, model, image_size, batch_size, 3)


def read_clock(device: torch.device) -> float:
    """Return the time at which ``device`` has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def build_mada_steps(
    workload: Workload, method: str = "mada", settings: dict[str, object] | None = None
) -> Callable[[], timedelta]:
    """Return a call that times adaptation steps inside `mada.fit`, including sampling and augmentation."""
    preset = yaml.safe_load((CONFIG_DIRECTORY / "method" / f"{method}.yaml").read_bytes())
    clock_readings = []

    class TimedObjective(resolve_name(preset["_target_"])):
        def prepare(self, get_embeddings):
            if self.step in (UNTIMED_STEP_COUNT, UNTIMED_STEP_COUNT + workload.step_count):
                clock_readings.append(read_clock(workload.device))
            if self.step == UNTIMED_STEP_COUNT + workload.step_count:
                raise StopTrainingError
            return super().prepare(get_embeddings)

    settings = {
        "data.cache": workload.directory / "cache",
        "method.warmup": 0,
        "model.image_size": workload.image_size,
        "trainer.batch_size": workload.batch_size,
        "trainer.cuda_graph": True,
        "trainer.device": str(workload.device),
    } | (settings or {})

    def time_steps() -> timedelta:
        domains = workload.directory / "source", workload.directory / "target"
        with suppress(StopTrainingError):
            mada.fit(
                *domains,
                model=workload.model,
                method=TimedObjective,
                steps=10**5,
                settings=settings,
                verbose=False,
            )
        return timedelta(seconds=clock_readings[-1] - clock_readings[-2])

    return time_steps


def build_bare_steps(workload: Workload) -> Callable[[], None]:
    """Return a call that runs only the network's passes and the optimizer, in mada's precision.

    Both batches go forward and backward. From scratch, `method=mada` also needs one pass without gradients.
    """
    encoder, head = _create_network(workload, is_optimized=True)
    network = nn.Sequential(encoder, head).to(workload.device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-5, fused=True)
    shape = (
        workload.batch_size,
        1 if workload.model == "lenet" else 3,
        workload.image_size,
        workload.image_size,
    )
    images = torch.rand(shape, device=workload.device).contiguous(memory_format=torch.channels_last)
    device_config = DeviceConfig.from_settings(str(workload.device))

    def run_steps() -> None:
        for _ in range(workload.step_count):
            with device_config.autocast():
                logits = network.train()(torch.cat([images, images]))
                if workload.model == "lenet":
                    with torch.no_grad():
                        network.eval()(images)
            optimizer.zero_grad()
            functional.cross_entropy(logits.float(), logits.argmin(1)).backward()
            optimizer.step()

    return run_steps


def build_plain_dann_steps(workload: Workload, use_bf16: bool) -> Callable[[], timedelta]:
    """Return a call that times DANN as a script would write it, with DataLoader workers on all cores.

    The default is float32, with cuDNN's TF32. ``use_bf16`` adds autocast and the channels-last layout.
    """
    device, layout = workload.device, torch.channels_last if use_bf16 else torch.contiguous_format
    encoder, head = _create_network(workload)
    modules = nn.ModuleList([encoder, head, _create_discriminator(head[1].in_features)])
    optimizer = torch.optim.SGD(modules.to(device, memory_format=layout).parameters(), 1e-4, momentum=0.9)
    crop = v2.RandomResizedCrop(workload.image_size)
    transform = v2.Compose(
        [crop, v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    )
    worker_count = os.cpu_count() // 2 if device.type == "cuda" else 0
    untimed_count = UNTIMED_STEP_COUNT + 2 * worker_count  # Drains the batches that were loaded while idle.

    def iterate_domain(domain: str) -> Iterator:
        dataset = datasets.ImageFolder(workload.directory / domain, transform)
        sampler = RandomSampler(dataset, num_samples=10**7)
        options = {"num_workers": worker_count, "pin_memory": device.type == "cuda"}
        return iter(DataLoader(dataset, workload.batch_size, sampler=sampler, **options))

    batches = zip(iterate_domain("source"), iterate_domain("target"), strict=True)
    domain_labels = torch.tensor([1.0, 0.0], device=device).repeat_interleave(workload.batch_size)

    def run_steps(count: int) -> None:
        for (source, labels), (target, _) in islice(batches, count):
            images = torch.cat([batch.to(device, non_blocking=True) for batch in (source, target)])
            with torch.autocast(device.type, torch.bfloat16, enabled=use_bf16):
                features = encoder(images.contiguous(memory_format=layout))
                reversed_features = (
                    2 * features.detach() - features
                )  # The same value, and the negated gradient.
                loss = functional.cross_entropy(
                    head(features[: len(source)]), labels.to(device, non_blocking=True)
                )
                loss += functional.binary_cross_entropy_with_logits(
                    modules[2](reversed_features)[:, 0], domain_labels
                )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def time_steps() -> timedelta:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            run_steps(untimed_count)
            start_time = read_clock(device)
            run_steps(workload.step_count)
            return timedelta(seconds=read_clock(device) - start_time)

    return time_steps


def build_library_steps(workload: Workload, method: str) -> dict[str, Callable[[], object]]:
    """Return the calls of skada and pytorch-adapt: the same network, batch and optimizer, unaugmented."""
    size = workload.image_size
    steps = [v2.Grayscale()] if workload.model == "lenet" else [v2.Resize(size), v2.CenterCrop(size)]
    transform = v2.Compose([*steps, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    domains = [datasets.ImageFolder(workload.directory / name, transform) for name in ("source", "target")]
    tensors = [next(iter(DataLoader(domain, len(domain)))) for domain in domains]
    contenders = {"skada": _build_skada_steps(workload, method, tensors)}
    if method == "dann":  # pytorch-adapt has no DeepJDOT.
        domains = [TensorDataset(*pair) for pair in tensors] if workload.model == "lenet" else domains
        contenders["pytorch_adapt"] = _build_pytorch_adapt_steps(workload, domains)
    return contenders


@cache
def _write_images(parent_directory: Path, size: tuple[int, int], count_per_domain: int) -> Path:
    directory, rng = parent_directory / f"{size[0]}_pixels", np.random.default_rng(0)
    for index in range(2 * count_per_domain):
        path = directory / ("source", "target")[index % 2] / str(index // 2 % NUM_CLASSES) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize(size).save(path)
    return directory


def _create_network(workload: Workload, is_optimized: bool = False) -> tuple[nn.Module, nn.Sequential]:
    """Return an encoder and a head. ``is_optimized`` selects mada's faster implementation of LeNet."""
    if workload.model != "lenet":
        options = {"img_size": workload.image_size} if workload.model in BACKBONES else {}
        encoder = timm.create_model(BACKBONES.get(workload.model, workload.model), num_classes=0, **options)
        return encoder, nn.Sequential(nn.Dropout(0.2), nn.Linear(encoder.num_features, NUM_CLASSES))
    layers = nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)
    encoder = nn.Sequential(*layers, nn.Dropout2d(), nn.ReLU(), nn.Flatten(), nn.Linear(800, 500), nn.ReLU())
    head = nn.Sequential(nn.Dropout(), nn.Linear(500, NUM_CLASSES))
    return create_lenet(workload.image_size) if is_optimized else encoder, head


def _create_discriminator(feature_dim: int) -> nn.Module:
    width = DISCRIMINATOR_WIDTH
    return nn.Sequential(
        nn.Linear(feature_dim, width),
        nn.LeakyReLU(),
        nn.Linear(width, width),
        nn.LeakyReLU(),
        nn.Linear(width, 1),
    )


def _build_skada_steps(workload: Workload, method: str, tensors: list) -> Callable[[], object]:
    """Give skada decoded arrays, so that it reads no file while it is timed."""
    from skada.deep import DANN, DeepJDOT
    from skada.deep.base import DeepDADataset
    from skada.deep.modules import DomainClassifier

    class Network(nn.Sequential):
        def forward(self, images: torch.Tensor, sample_weight: None = None) -> torch.Tensor:
            return super().forward(images)

    encoder, head = _create_network(workload)
    options = {"batch_size": workload.batch_size, "max_epochs": 1, "train_split": None, "verbose": 0}
    options |= {"optimizer": torch.optim.AdamW, "lr": 1e-3, "device": workload.device, "warm_start": True}
    if method == "dann":
        discriminator = DomainClassifier(head[1].in_features)
        discriminator.classifier = nn.Sequential(_create_discriminator(head[1].in_features), nn.Sigmoid())
        estimator = DANN(Network(encoder, head), "0", domain_classifier=discriminator, **options)
    else:
        estimator = DeepJDOT(Network(encoder, head), "0", reg_dist=0.0003, reg_cl=0.02, **options)
    images, labels = map(torch.cat, zip(*tensors, strict=True))
    domain_labels = torch.tensor([1, -1]).repeat_interleave(len(images) // 2)
    dataset = DeepDADataset(images, labels, domain_labels, device=workload.device)
    return lambda: estimator.fit(dataset, None)


def _build_pytorch_adapt_steps(workload: Workload, domains: list) -> Callable[[], None]:
    from pytorch_adapt.datasets import CombinedSourceAndTargetDataset, SourceDataset, TargetDataset
    from pytorch_adapt.hooks import DANNHook
    from pytorch_adapt.utils.common_functions import batch_to_device

    encoder, head = _create_network(workload)
    discriminator = nn.Sequential(_create_discriminator(head[1].in_features), nn.Flatten(0))
    models = {"G": encoder, "C": head, "D": discriminator}
    hook = DANNHook([torch.optim.AdamW(model.to(workload.device).parameters()) for model in models.values()])
    dataset = CombinedSourceAndTargetDataset(SourceDataset(domains[0]), TargetDataset(domains[1]))
    worker_count = 8 if workload.device.type == "cuda" else 0
    loader = DataLoader(
        dataset,
        workload.batch_size,
        shuffle=True,
        num_workers=worker_count,
        persistent_workers=bool(worker_count),
    )

    def run_steps() -> None:
        for batch in islice(loader, workload.step_count):
            hook({**models, **batch_to_device(batch, workload.device)})

    return run_steps
