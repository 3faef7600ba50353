"""Embeds the whole target and a sample of the source with the current network."""

import torch
from torch import Tensor

from mada.data.storage.sample_store import SampleStore, to_network_input
from mada.models.classifier import Network
from mada.models.device import DeviceConfig
from mada.models.quantization import quantize_to_int8
from mada.pseudo_labels.embeddings import DomainEmbeddings
from mada.pseudo_labels.probability_compression import compress_probabilities, get_chunk_size
from mada.runs.errors import RunError
from mada.scores.inference import evaluation_mode
from mada.training.distributed import DistributedContext
from mada.training.evaluation_subset import iterate_device_batches
from mada.training.hyperparameters import TRAINING_HYPERPARAMETERS
from mada.training.state import TrainingState


def get_samples_per_class(num_classes: int) -> int:
    """Return the maximum number of source samples of each class that ``embed_domains`` embeds."""
    hyperparameters = TRAINING_HYPERPARAMETERS
    quota = max(
        hyperparameters.min_source_samples_per_class, hyperparameters.source_sample_count // num_classes
    )
    return min(quota, hyperparameters.max_source_sample_count // num_classes)


def sample_source_indices(labels: Tensor, num_classes: int) -> Tensor:
    """Return the indices of a class-stratified sample of the source's ``labels`` (n,), with a fixed seed."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    indices_by_class = shuffled[labels[shuffled].argsort(stable=True)].split(labels.bincount().tolist())
    return torch.cat([indices[: get_samples_per_class(num_classes)] for indices in indices_by_class])


def embed_domains(state: TrainingState, target_samples: SampleStore | None = None) -> DomainEmbeddings:
    """Embed a sample of the source and every target sample, without augmentation or dropout.

    Any ``state.frozen_embeddings`` are prepended to the network's own.

    Parameters
    ----------
    state : TrainingState
    target_samples : SampleStore, optional
        Defaults to the target that is trained on.

    Raises
    ------
    RunError
        If an embedding is not finite.
    """
    network, num_classes = state.network, state.source.num_classes
    source_labels = state.source.classes.cpu()
    source_indices = sample_source_indices(source_labels, num_classes)
    source_samples = state.source.samples.select(source_indices)
    if target_samples is None:
        target_samples = state.target.samples
    encoder = quantize_to_int8(network) if state.device_config.precision == "int8" else network
    source = embed_samples(encoder, source_samples, state.device_config, state.distributed, is_source=True)
    target = embed_samples(encoder, target_samples, state.device_config, state.distributed)
    if not (source.isfinite().all() and target.isfinite().all()):
        raise RunError(f"The embeddings became non-finite by step {state.step}. Lower trainer.lr.")
    with evaluation_mode(network):
        chunks = target.split(get_chunk_size(num_classes) // 4)
        scores = torch.cat(
            [compress_probabilities(network.classify_embeddings(chunk)[1].softmax(1)) for chunk in chunks]
        )
    if state.frozen_embeddings is not None:
        source = torch.cat([state.frozen_embeddings.source[source_indices], source], 1)
        target = torch.cat([state.frozen_embeddings.target, target], 1)
    is_frozen = not list(network.backbone.parameters())
    supervision = state.supervision
    if supervision.target_labels is not None:
        supervision = supervision._replace(target_labels=supervision.target_labels.to(target.device))
    sampled_labels = source_labels[source_indices].to(source.device)
    return DomainEmbeddings(source, sampled_labels, target, scores, num_classes, is_frozen, supervision)


def embed_samples(
    network: Network,
    samples: SampleStore,
    device_config: DeviceConfig,
    distributed: DistributedContext,
    is_source: bool = False,
) -> Tensor:
    """Return float32 embeddings (len(samples), width). Each rank computes a shard, and all get the result."""
    if distributed.world_size > 1:
        shard_indices = torch.arange(len(samples)).tensor_split(distributed.world_size)[distributed.rank]
        samples = samples.select(shard_indices)
    embeddings = torch.empty(len(samples), len(network.offset), device=device_config.device)
    start = 0
    with evaluation_mode(network), device_config.autocast():
        for batch in iterate_device_batches(samples, device_config.device) if len(samples) else []:
            embeddings[start : start + len(batch)] = network.embed_inputs(to_network_input(batch), is_source)
            start += len(batch)
    if distributed.world_size == 1:
        return embeddings
    return torch.cat(distributed.all_gather_object(embeddings.cpu())).to(device_config.device)
