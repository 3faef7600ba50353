"""Batched inference: predictions, and the embeddings of a frozen backbone."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from threading import Lock
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mada.data.images.file_store import FeatureExtractor
from mada.data.storage.sample_store import to_network_input
from mada.models.device import DeviceConfig
from mada.models.quantization import quantize_to_int8

_CPU_BATCH_SIZE = 8
_GPU_BATCH_SIZE = 64


class Predictions(NamedTuple):
    """A network's uncalibrated predictions, on the CPU.

    Attributes
    ----------
    labels : Tensor of shape (n_samples,)
        Predicted class indices.
    confidence : Tensor of shape (n_samples,)
        Softmax probability of the predicted class.
    features : Tensor of shape (n_samples, feature_dim)
        The shape is (n_samples, 0) unless they were requested.
    """

    labels: Tensor
    confidence: Tensor
    features: Tensor


@contextmanager
def evaluation_mode(network: nn.Module) -> Iterator[None]:
    """Disable dropout, BatchNorm updates and gradients, and restore the network's mode on exit."""
    was_training = network.training
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        network.train(was_training)


@torch.no_grad()
def embed_images(backbone: nn.Module, images: Tensor, device_config: DeviceConfig) -> Tensor:
    """Compute embeddings that are identical in training and in prediction.

    Every batch is padded to the same shape. Kernels are selected by shape and round differently in bfloat16,
    so a sample's embedding would otherwise depend on the size of its batch.

    Parameters
    ----------
    backbone : nn.Module
    images : Tensor of shape (n_samples, ...)
        uint8 images, or arrays.
    device_config : DeviceConfig

    Returns
    -------
    Tensor of shape (n_samples, ...)
        The backbone's output in float32, on the device.
    """
    batch_size = _get_batch_size(device_config)
    embeddings = []
    with device_config.autocast():
        for batch in images.to(device_config.device).split(batch_size):
            padded_batch = torch.cat([batch, batch.new_zeros(batch_size - len(batch), *batch.shape[1:])])
            embeddings.append(backbone(to_network_input(padded_batch))[: len(batch)].float())
    return torch.cat(embeddings)


def compute_feature_cache_key(backbone: nn.Module, device_config: DeviceConfig) -> str:
    """Hash a frozen backbone's layers and weights, the device type and the precision.

    The key names a directory of the feature cache, so any change to it discards every cached embedding.
    The layers enter through ``str(backbone)``. The modules of ``mada.models`` write out their name in it with
    ``_get_name``, so that renaming one of their classes does not change the key.
    """
    key = hashlib.sha256(f"{backbone} {device_config.device.type} {device_config.precision}".encode())
    for tensor in [*backbone.parameters(), *backbone.buffers()]:
        key.update(tensor.detach().cpu().contiguous().numpy().data)
    return key.hexdigest()


def create_feature_extractor(backbone: nn.Module | None, device_config: DeviceConfig) -> FeatureExtractor:
    """Wrap the frozen part of a model for the feature cache. ``backbone=None`` gives the identity."""
    if backbone is None:
        return FeatureExtractor()
    cache_key = compute_feature_cache_key(backbone, device_config)
    network = quantize_to_int8(backbone) if device_config.precision == "int8" else backbone
    # The lock limits GPU memory to one batch, however many threads decode images.
    device_lock = nullcontext() if device_config.device.type == "cpu" else Lock()

    def extract_features(images: Tensor) -> Tensor:
        with device_lock:
            return embed_images(network, images, device_config).cpu()

    return FeatureExtractor(cache_key, extract_features, _get_batch_size(device_config))


def _get_batch_size(device_config: DeviceConfig) -> int:
    return _CPU_BATCH_SIZE if device_config.device.type == "cpu" else _GPU_BATCH_SIZE


def predict_batches(
    network: nn.Module, batches: Iterable[Tensor], keep_features: bool = False, source: bool = False
) -> Predictions:
    """Classify batches in evaluation mode.

    Parameters
    ----------
    network : nn.Module
        Returns features and logits.
    batches : iterable of Tensor of shape (batch_size, ...)
        On the network's device.
    keep_features : bool
        Whether to return the features.
    source : bool
        Whether the samples are from the source domain, to which the target's offset does not apply.

    Returns
    -------
    Predictions
    """
    batch_results = []
    with evaluation_mode(network):
        for batch in batches:
            features, logits = network(to_network_input(batch), source)
            confidence, labels = logits.float().softmax(1).max(1)
            features = features.float() if keep_features else torch.empty(len(labels), 0)
            batch_results.append((labels, confidence, features))
    return Predictions(*(torch.cat(column).cpu() for column in zip(*batch_results, strict=True)))
