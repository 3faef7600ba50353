"""Preparation of a task for training: feature extraction, a synthetic source, and target supervision."""

import hashlib
from dataclasses import replace
from typing import NamedTuple

from mada.data.datasets.inventory import mask_source_duplicates
from mada.data.datasets.target_labels import attach_target_labels
from mada.data.datasets.unreadable import exclude_unreadable_images
from mada.data.errors import UnreadableImagesError
from mada.data.storage.sample_store import InMemoryStore
from mada.data.task import UNKNOWN, Split, Task
from mada.models.class_gaussians import ClassGaussians
from mada.models.classifier import Classifier, Network
from mada.models.device import DeviceConfig
from mada.models.spec import CUSTOM_BACKBONE, FEATURES_BACKBONE
from mada.pseudo_labels.embeddings import TargetSupervision
from mada.pseudo_labels.hyperparameters import PseudoLabelHyperparameters
from mada.pseudo_labels.zero_shot import ZeroShotClassifier
from mada.scores.inference import create_feature_extractor
from mada.training.distributed import DistributedContext
from mada.training.embeddings import embed_samples, get_samples_per_class, sample_source_indices
from mada.training.evaluation_subset import sample_indices
from mada.training.features import extract_task_features, fix_random_transforms

_MAX_TARGET_SAMPLES = 10_000  # The number of target samples to which a synthetic source is fitted.
_MAX_SYNTHETIC_SAMPLES_PER_CLASS = 256


class ClassSideInformation(NamedTuple):
    """What is known about the classes apart from source images. A model file stores it for a later run."""

    class_gaussians: ClassGaussians | None = None
    """The distribution of each class's source embeddings."""
    zero_shot_classifier: ZeroShotClassifier | None = None
    """The classifier made from the text embeddings of the class names."""
    needs_trust_estimate: bool = False
    """Whether the zero-shot classifier's trust in each class is yet to be estimated on the source."""


class TrainingInputs(NamedTuple):
    """The data of a run, prepared for training."""

    task: Task
    """The inputs of the trained part of the network."""
    image_task: Task
    """The same task as it was read, before feature extraction."""
    supervision: TargetSupervision
    """The target labels and the zero-shot classifier that the objective may use."""
    side_information: ClassSideInformation
    """What the model file is to store about the classes."""


def prepare_inputs(
    image_task: Task,
    classifier: Classifier,
    device_config: DeviceConfig,
    side_information: ClassSideInformation,
    hyperparameters: PseudoLabelHyperparameters,
    mask_duplicates: bool = False,
) -> TrainingInputs:
    """Move ``classifier`` to the device, extract features, and synthesize the source if it has no images.

    Parameters
    ----------
    image_task : Task
    classifier : Classifier
    device_config : DeviceConfig
    side_information : ClassSideInformation
    hyperparameters : PseudoLabelHyperparameters
        For the pseudo-labels to which a synthetic source is fitted.
    mask_duplicates : bool
        Exclude from the scores the target images that are also in the source.
    """
    network = classifier.to(device_config.device).network
    extractor = create_feature_extractor(classifier.frozen, device_config)
    use_cache = classifier.architecture.backbone != CUSTOM_BACKBONE
    try:
        task = extract_task_features(image_task, extractor, use_cache)
    except UnreadableImagesError as error:
        image_task = exclude_unreadable_images(image_task, error)
        task = extract_task_features(image_task, extractor, use_cache)
    if classifier.architecture.frozen and classifier.architecture.backbone != FEATURES_BACKBONE:
        task = fix_random_transforms(task)
    network.has_synthetic_source = task.has_synthetic_source
    gaussians, zero_shot, needs_trust_estimate = side_information
    has_zero_shot_source = task.has_synthetic_source and gaussians is None
    training_zero_shot = zero_shot
    if task.has_synthetic_source:
        if gaussians is None:
            training_zero_shot, gaussians = _fit_source_to_target(
                task, network, zero_shot, device_config, hyperparameters
            )
        task = replace(task, source=_sample_source(gaussians, len(task.classes)))
    if zero_shot is not None and needs_trust_estimate:
        training_zero_shot = zero_shot = _estimate_trust(task, network, zero_shot, device_config)
    task = attach_target_labels(mask_source_duplicates(task, image_task) if mask_duplicates else task)
    supervision = TargetSupervision(
        target_labels=task.target_labels,
        has_unknown_class=task.classes[-1] == UNKNOWN,
        zero_shot=training_zero_shot,
        has_zero_shot_source=has_zero_shot_source,
    )
    return TrainingInputs(task, image_task, supervision, ClassSideInformation(gaussians, zero_shot))


def compute_data_fingerprint(inputs: TrainingInputs) -> str:
    """Hash the classes, images and training labels. A checkpoint resumes only on data with the same hash."""
    task, image_task = inputs.task, inputs.image_task
    source = task.source.labels.tolist(), image_task.source.images.compute_fingerprint()
    labeled = None
    if image_task.labelled:
        labeled = image_task.labelled.labels.tolist(), image_task.labelled.images.compute_fingerprint()
    content = [task.classes, source, image_task.unlabelled.compute_fingerprint(), labeled]
    return hashlib.sha256(ascii(content).encode()).hexdigest()


def _fit_source_to_target(
    task: Task,
    network: Network,
    zero_shot: ZeroShotClassifier | None,
    device_config: DeviceConfig,
    hyperparameters: PseudoLabelHyperparameters,
) -> tuple[ZeroShotClassifier, ClassGaussians]:
    """Fit class Gaussians to the target as ``zero_shot`` classifies it, or else the network's head."""
    indices = sample_indices(len(task.unlabelled), _MAX_TARGET_SAMPLES)
    embeddings = embed_samples(network, task.unlabelled.select(indices), device_config, DistributedContext())
    class_mask = task.source.labels.bincount(minlength=len(task.classes)) > 0
    zero_shot = zero_shot or ZeroShotClassifier.from_head(*network.get_linear_head())
    return zero_shot.synthesize_source(embeddings.cpu(), class_mask, hyperparameters)


def _sample_source(gaussians: ClassGaussians, num_classes: int) -> Split:
    samples_per_class = min(_MAX_SYNTHETIC_SAMPLES_PER_CLASS, get_samples_per_class(num_classes))
    embeddings, labels = gaussians.sample_embeddings(samples_per_class)
    return Split(InMemoryStore(embeddings), ["(summary)"] * len(labels), labels)


def _estimate_trust(
    task: Task, network: Network, zero_shot: ZeroShotClassifier, device_config: DeviceConfig
) -> ZeroShotClassifier:
    indices = sample_source_indices(task.source.labels, len(task.classes))
    samples = task.source.images.select(indices)
    embeddings = embed_samples(network, samples, device_config, DistributedContext(), is_source=True)
    return zero_shot.estimate_trust(embeddings.cpu(), task.source.labels[indices])
