"""Fixed subsets of both domains, on which a model is evaluated during training."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mada.data.storage.sample_store import SampleStore, iterate_batches
from mada.data.task import UNSCORED, Split, Task
from mada.models.classifier import Network
from mada.models.device import DeviceConfig
from mada.scores.inference import Predictions, predict_batches
from mada.training.hyperparameters import TRAINING_HYPERPARAMETERS

_VALUES_PER_BATCH = 2**21
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 8, 256
_GPU_BATCH_MULTIPLIER = 16


class Snapshot(NamedTuple):
    """A network's predictions and features on the evaluation subset."""

    source: Predictions
    target: Predictions


class EvaluationSubset:
    """Fixed random samples of the source, of the training target and of the scored split.

    Parameters
    ----------
    task : Task
    network : Network
    device_config : DeviceConfig
    max_count : int, optional
        A further limit on the size of each sample.

    Attributes
    ----------
    source_labels : Tensor of shape (n_source,)
    sample_names : list of two lists of str
        The names of the source samples, and of the target samples.
    """

    def __init__(
        self, task: Task, network: Network, device_config: DeviceConfig, max_count: int | None = None
    ) -> None:
        self.network, self.device_config = network, device_config
        device = device_config.device
        source_count = TRAINING_HYPERPARAMETERS.evaluation_source_count
        target_count = TRAINING_HYPERPARAMETERS.evaluation_target_count
        if max_count:
            source_count, target_count = min(source_count, max_count), min(target_count, max_count)
        source_indices = sample_indices(len(task.source.images), source_count)
        self.source = task.source.images.select(source_indices).to(device)
        self.source_labels = task.source.labels[source_indices]
        self.target = task.unlabelled.select(sample_indices(len(task.unlabelled), target_count)).to(device)
        self.sample_names = [
            [names[index] for index in sample_indices(len(names), count).tolist()]
            for names, count in [(task.source.names, source_count), (task.unlabelled_names, target_count)]
        ]
        self._scored: tuple[SampleStore, Tensor] | None = None
        scored_split = get_scored_split(task)
        if scored_split.labels.max() >= 0:
            indices = sample_indices(len(scored_split.images), target_count)
            self._scored = scored_split.images.select(indices).to(device), scored_split.labels[indices]

    def take_snapshot(self) -> Snapshot:
        """Run the network on the source and target samples."""
        return Snapshot(
            self._predict_samples(self.source, is_source=True), self._predict_samples(self.target)
        )

    def predict_scored_samples(self) -> tuple[Tensor, Tensor] | None:
        """Return the true and the predicted classes (n,) of the scored split, or ``None`` without labels."""
        if self._scored is None:
            return None
        samples, true_labels = self._scored
        return true_labels, self._predict_samples(samples).labels

    def _predict_samples(self, samples: SampleStore, is_source: bool = False) -> Predictions:
        batches = iterate_device_batches(samples, self.device_config.device)
        with self.device_config.autocast():
            return predict_batches(self.network, batches, keep_features=True, source=is_source)


def get_scored_split(task: Task) -> Split:
    """Return the test set if it has labels, else the target."""
    return task.test if task.test and (task.test.labels != UNSCORED).any() else task.target


def iterate_device_batches(samples: SampleStore, device: torch.device) -> Iterator[Tensor]:
    """Yield ``samples`` on ``device``, in batches whose size depends on the size of one sample."""
    values_per_sample = samples[torch.arange(1)].numel()
    batch_size = max(_MIN_BATCH_SIZE, min(_MAX_BATCH_SIZE, _VALUES_PER_BATCH // values_per_sample))
    if device.type != "cpu":
        batch_size *= _GPU_BATCH_MULTIPLIER
    return (batch.to(device) for batch in iterate_batches(samples, batch_size))


def sample_indices(population_size: int, max_count: int) -> Tensor:
    """Return up to ``max_count`` distinct indices below ``population_size``, sorted, with a fixed seed."""
    generator = torch.Generator().manual_seed(0)
    return torch.randperm(population_size, generator=generator)[:max_count].sort().values
