"""The subset of the target that is assessed, and a model's embeddings and predictions on it."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from mada.assessment.hyperparameters import ASSESSMENT_HYPERPARAMETERS, AssessmentHyperparameters
from mada.data.storage.sample_store import SampleStore, concatenate_stores
from mada.data.task import UNSCORED, Task
from mada.pseudo_labels.embeddings import DomainEmbeddings, TargetSupervision
from mada.pseudo_labels.probability_compression import get_chunk_size
from mada.scores.inference import evaluation_mode
from mada.training.distributed import DistributedContext
from mada.training.embeddings import embed_domains
from mada.training.evaluation_subset import sample_indices
from mada.training.state import TrainingState


class AssessmentSubset(NamedTuple):
    """A random sample of the unlabeled target, followed by target samples that have a training label.

    Attributes
    ----------
    target_indices : Tensor of shape (n_unlabeled,)
        Indices of the unlabeled samples in ``Task.target``.
    samples : SampleStore of length n_unlabeled + n_labeled
    supervision : TargetSupervision
        Its ``target_labels`` are in the order of ``samples``.
    """

    target_indices: Tensor
    samples: SampleStore
    supervision: TargetSupervision

    @property
    def evaluation_mask(self) -> Tensor:
        """Mask of the ``samples`` that estimates average over: the unlabeled ones, or all if none is."""
        return torch.arange(len(self.samples)) < (len(self.target_indices) or len(self.samples))

    def select_samples(self, indices: Tensor) -> AssessmentSubset:
        """Return the subset of the ``samples`` at the ascending ``indices``."""
        return AssessmentSubset(
            self.target_indices[indices[indices < len(self.target_indices)]],
            self.samples.select(indices),
            self.supervision.select_samples(indices),
        )


class LabeledEmbeddings(NamedTuple):
    """One model's output on an ``AssessmentSubset``, on the CPU.

    Attributes
    ----------
    embeddings : DomainEmbeddings
    labels : Tensor of shape (n_samples,)
        The predicted class of each row of ``embeddings.target``.
    """

    embeddings: DomainEmbeddings
    labels: Tensor

    def select_samples(self, indices: Tensor) -> LabeledEmbeddings:
        """Return a copy that has only the target samples at ``indices``."""
        return LabeledEmbeddings(self.embeddings.select_samples(indices), self.labels[indices])


def select_assessment_subset(
    task: Task,
    supervision: TargetSupervision,
    hyperparameters: AssessmentHyperparameters = ASSESSMENT_HYPERPARAMETERS,
) -> AssessmentSubset:
    """Draw the target samples to assess, with a fixed seed."""
    max_count = min(hyperparameters.max_sample_count, get_chunk_size(len(task.classes)))
    if task.target.training_labels is None:
        target_indices = torch.arange(len(task.target.names))
    else:
        target_indices = (task.target.training_labels < 0).nonzero()[:, 0]
    target_indices = target_indices[sample_indices(len(target_indices), max_count)]
    if supervision.target_labels is None:
        return AssessmentSubset(target_indices, task.target.images.select(target_indices), supervision)

    labeled_indices = (supervision.target_labels >= 0).nonzero()[:, 0]
    max_labeled_count = int(hyperparameters.max_labeled_fraction * max_count)
    labeled_indices = labeled_indices[sample_indices(len(labeled_indices), max_labeled_count)]
    samples = task.unlabelled.select(labeled_indices)
    if len(target_indices):
        samples = concatenate_stores(task.target.images.select(target_indices), samples)
    labels = torch.cat(
        [torch.full_like(target_indices, UNSCORED), supervision.target_labels[labeled_indices]]
    )
    return AssessmentSubset(target_indices, samples, supervision._replace(target_labels=labels))


def embed_subset(state: TrainingState, subset: AssessmentSubset) -> LabeledEmbeddings:
    """Embed and classify ``subset`` with the network of ``state``, in this process alone."""
    embeddings = embed_domains(replace(state, distributed=DistributedContext()), subset.samples)
    with evaluation_mode(state.network):
        _, logits = state.network.classify_embeddings(embeddings.target)
    cpu_embeddings = embeddings._replace(
        source=embeddings.source.cpu(),
        source_labels=embeddings.source_labels.cpu(),
        target=embeddings.target.cpu(),
        scores=embeddings.scores.cpu(),
        supervision=subset.supervision._replace(zero_shot=state.supervision.zero_shot),
    )
    return LabeledEmbeddings(cpu_embeddings, logits.argmax(1).cpu())
