"""The inputs of the two stages of ``model.concat_frozen``.

The *encoder stage* trains a copy of the backbone on augmented images. Its pseudo-labels come from the
concatenation of the frozen backbone's embeddings and the copy's. The *head stage* freezes the copy, and is an
ordinary frozen run on that concatenation.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mada.data.images.file_store import FeatureExtractor
from mada.data.storage.sample_store import InMemoryStore, SampleStore, concatenate_stores
from mada.data.task import Split, Task
from mada.models.classifier import Classifier, Network
from mada.models.device import DeviceConfig
from mada.pseudo_labels.zero_shot import ZeroShotClassifier
from mada.scores.inference import create_feature_extractor
from mada.training.embedding_weights import compute_embedding_scales
from mada.training.embeddings import sample_source_indices
from mada.training.features import extract_task_features
from mada.training.inputs import TrainingInputs
from mada.training.state import FrozenEmbeddings

_DROPPED_NOTE = (
    "The fine-tuned backbone does not separate the source classes clearly better than the frozen one, so the "
    "head uses only the frozen one. A larger model.image_size or more trainer.steps may change that."
)


class EncoderInputs(NamedTuple):
    """The result of `prepare_encoder_inputs`."""

    inputs: TrainingInputs
    """Its task holds images, and its zero-shot classifier takes concatenated embeddings."""
    frozen_embeddings: FrozenEmbeddings
    """Aligned with the task's source and training target."""


def prepare_encoder_inputs(frozen_inputs: TrainingInputs, frozen_network: Network) -> EncoderInputs:
    """Replace the embeddings of ``frozen_inputs``, which ``frozen_network`` takes, with their images."""
    task, images = frozen_inputs.task, extract_task_features(frozen_inputs.image_task, FeatureExtractor())
    pool, names = images.unlabelled, list(images.unlabelled_names)
    if images.labelled:  # The training target includes any labeled images that the target lacks.
        pool, names = concatenate_stores(pool, images.labelled.images), [*names, *images.labelled.names]

    image_task = _combine_splits(task, images, lambda _, pixels: pixels)
    image_task = replace(image_task, unlabelled=_select_by_name(pool, names, task.unlabelled_names))
    device = frozen_network.offset.device
    source, target = (
        frozen_network.embed_inputs(samples.read_all().to(device))
        for samples in (task.source.images, task.unlabelled)
    )
    inputs = _widen_zero_shot_classifiers(frozen_inputs, scale=1)._replace(task=image_task)
    return EncoderInputs(inputs, FrozenEmbeddings(source, target))


def prepare_head_inputs(
    frozen_inputs: TrainingInputs,
    encoder_inputs: TrainingInputs,
    classifier: Classifier,
    device_config: DeviceConfig,
) -> TrainingInputs:
    """Embed the images with the fine-tuned half of ``classifier.frozen``, and append the result.

    It sets the ``scales`` of the two halves. These embeddings belong to one run, so they are not cached.
    """
    encoders, task = classifier.frozen, frozen_inputs.task
    extractor = create_feature_extractor(encoders.fine_tuned, device_config)
    fine_tuned = extract_task_features(encoder_inputs.task, extractor, use_cache=False)

    indices = sample_source_indices(task.source.labels, len(task.classes))
    first, second = (encoders.norm(split.images[indices]) for split in (task.source, fine_tuned.source))
    is_downscaled = classifier.architecture.fine_tuned_image_size is not None
    encoders.scales.copy_(compute_embedding_scales(first, second, task.source.labels[indices], is_downscaled))
    if not encoders.scales[1]:
        task = replace(task, notes=(*task.notes, _DROPPED_NOTE))

    def concatenate_halves(first: SampleStore, second: SampleStore) -> SampleStore:
        return InMemoryStore(encoders.concatenate_embeddings(first.read_all(), second.read_all()))

    head_task = _combine_splits(task, fine_tuned, concatenate_halves)
    head_task = replace(head_task, unlabelled=concatenate_halves(task.unlabelled, fine_tuned.unlabelled))
    return _widen_zero_shot_classifiers(frozen_inputs, encoders.scales[0].item())._replace(task=head_task)


def widen_zero_shot_classifier(classifier: ZeroShotClassifier, scale: float) -> ZeroShotClassifier:
    """Undo the frozen half's ``scale``, and ignore the fine-tuned half, which has left the text's space."""
    weights = functional.pad(classifier.weights / scale, (0, classifier.weights.shape[1]))
    return classifier._replace(weights=weights)


class PretrainedHalf(nn.Module):
    """Selects the frozen backbone's half of a concatenated embedding, for the source-only model."""

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map embeddings (n, 2 · d) to (n, d)."""
        return embeddings.chunk(2, 1)[0]


def _combine_splits(
    task: Task, other: Task, combine: Callable[[SampleStore, SampleStore], SampleStore]
) -> Task:
    """Replace the samples of the source, target and test splits with ``combine`` of both tasks' samples."""

    def combine_split(split: Split, other_split: Split) -> Split:
        return replace(split, images=combine(split.images, other_split.images))

    return replace(
        task,
        source=combine_split(task.source, other.source),
        target=combine_split(task.target, other.target),
        test=combine_split(task.test, other.test) if task.test and other.test else None,
        labelled=None,  # Its labels are in task.target_labels.
    )


def _select_by_name(samples: SampleStore, names: Sequence[str], selected_names: Sequence[str]) -> SampleStore:
    if list(names) == list(selected_names):
        return samples
    index_by_name = {name: index for index, name in enumerate(names)}
    return samples.select(torch.tensor([index_by_name[name] for name in selected_names]))


def _widen_zero_shot_classifiers(inputs: TrainingInputs, scale: float) -> TrainingInputs:
    supervision, side_information = inputs.supervision, inputs.side_information
    training, stored = (
        classifier and widen_zero_shot_classifier(classifier, scale)
        for classifier in (supervision.zero_shot, side_information.zero_shot_classifier)
    )
    return inputs._replace(
        supervision=supervision._replace(zero_shot=training),
        side_information=side_information._replace(zero_shot_classifier=stored),
    )
