"""Builders of the task, the classifier and the objective that a config describes."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError
from torch import nn

from mada.api.config import find_source_run
from mada.api.errors import ConfigError, format_validation_error
from mada.api.schema import SPLIT_KEYS, RunConfig
from mada.critics import Critic
from mada.data.datasets.load import load_task
from mada.data.errors import DataError, format_truncated_list
from mada.data.images.custom_augment import Transform, instantiate_transform
from mada.data.readers.arrays import ArrayDataset, get_feature_names, get_input_shape, read_arrays
from mada.data.readers.class_names import parse_class_names
from mada.data.settings import IN_MEMORY_DATA, Augmentation
from mada.data.task import UNKNOWN, Task
from mada.models.backbones import resolve_preprocessing
from mada.models.classifier import Classifier, Network, build_classifier
from mada.models.clip import embed_sentences
from mada.models.encoders import compute_feature_statistics
from mada.models.quantization import round_weights
from mada.models.spec import CUSTOM_BACKBONE, FEATURES_BACKBONE
from mada.objective.base import Objective
from mada.pseudo_labels.zero_shot import ZeroShotClassifier
from mada.runs.directory import RunDirectory
from mada.runs.model_file import TrainedModel, get_image_format, load_model
from mada.training.fine_tuning import widen_zero_shot_classifier
from mada.training.inputs import ClassSideInformation


class TaskAndModel(NamedTuple):
    """The result of `build_task_and_model`."""

    task: Task
    """The data as it was read, before feature extraction."""
    classifier: Classifier
    """The model to train, with one output for each of the task's classes."""
    side_information: ClassSideInformation
    """The class statistics of a saved run, and the zero-shot classifier of a text encoder."""
    encoder: Network | None = None
    """With ``model.concat_frozen``, the copy of the backbone to fine-tune, under a head of its own."""


def load_array_splits(config: RunConfig, arrays: Mapping[str, ArrayDataset]) -> dict[str, ArrayDataset]:
    """Return the in-memory ``arrays`` and the NumPy files that ``config`` names, keyed by split."""
    splits = dict(arrays)
    if config.data.name != "folder":
        return splits
    for key in SPLIT_KEYS:
        if key in splits:
            continue
        if (path := getattr(config.data, key)) == IN_MEMORY_DATA:
            raise ConfigError(f"This run's {key} was given in Python. Call mada.fit, or add data.{key}=PATH.")
        if dataset := read_arrays(path, key):
            splits[key] = dataset
    return splits


def build_task_and_model(
    config: RunConfig, arrays: Mapping[str, ArrayDataset], module: nn.Module | None
) -> TaskAndModel:
    """Load the data, and build a new classifier or load the one of the source run.

    The two depend on each other: the model sets the image format, and the data sets the classes.

    Parameters
    ----------
    config : RunConfig
    arrays : mapping
        The splits that are not image files, from `load_array_splits`.
    module : nn.Module or None
        The user's encoder, which is copied.
    """
    torch.manual_seed(config.seed)  # For a Dataset's random transforms.
    source_run = find_source_run(config.data.name, config.data.source)
    saved_model = load_model(RunDirectory(source_run).model_file, module) if source_run else None
    task, classifier, side_information, _ = (
        _build_from_saved_run(config, saved_model, arrays)
        if saved_model
        else _build_new_model(config, arrays, module)
    )
    if config.model.library == "open_clip" and (config.data.names or not saved_model):
        zero_shot = _build_zero_shot_classifier(config, task.classes)
        if classifier.architecture.concat_frozen:
            zero_shot = widen_zero_shot_classifier(zero_shot, classifier.frozen.scales[0].item())
        side_information = side_information._replace(
            zero_shot_classifier=zero_shot, needs_trust_estimate=bool(config.data.source)
        )
    encoder = classifier.create_encoder_network(module) if config.model.has_encoder_stage else None
    is_rounded = saved_model is not None and saved_model.precision == "int8"
    if config.trainer.precision == "int8" and classifier.frozen and not is_rounded:
        round_weights(classifier.frozen)
    return TaskAndModel(task, classifier, side_information, encoder)


def build_augmentation(config: RunConfig, transform: Transform | None) -> Augmentation | Transform:
    """Return the name of the preset in ``data.augment``, or else the user's transform."""
    augment = config.data.augment
    if isinstance(augment, dict):
        transform = instantiate_transform(augment)
    elif augment != "(given in Python)":
        return augment
    if not callable(transform):
        raise ConfigError(
            f"data.augment={augment} is not a transform. Give a preset's name, a config with a _target_, or "
            "a callable as mada.fit(augment=)."
        )
    return transform


def build_objective(config: RunConfig, num_classes: int, feature_dim: int, target_size: int) -> Objective:
    """Build the objective of the ``method`` section, with the critic of the ``critic`` section.

    Parameters
    ----------
    config : RunConfig
    num_classes : int
    feature_dim : int
        The width of the features that the network's head takes.
    target_size : int
        The number of unlabeled target samples.
    """
    dimensions = {"num_classes": num_classes, "feature_dim": feature_dim}
    objective_class = _import_target_class("method", config.method, Objective)
    critic_class = _import_target_class("critic", config.critic, Critic)
    critic = _instantiate_section("critic", critic_class, config.critic | dimensions)
    arguments = config.method | dimensions | {"steps": config.trainer.steps, "target_size": target_size}
    if objective_class.uses_critic:
        arguments["critic"] = critic
    return _instantiate_section("method", objective_class, arguments)


def _build_new_model(
    config: RunConfig, arrays: Mapping[str, ArrayDataset], module: nn.Module | None
) -> TaskAndModel:
    has_array_source = "source" in arrays and not arrays["source"].has_files
    takes_raw_arrays = config.model.backbone in (FEATURES_BACKBONE, CUSTOM_BACKBONE) and has_array_source
    image_format = None if takes_raw_arrays else get_image_format(resolve_preprocessing(config.model))
    classes = None
    if not config.data.source:
        classes = list(dict.fromkeys(parse_class_names(config.data.names).index_to_name.values()))
    task = load_task(config.data, image_format, config.seed, arrays, classes)
    fields = _get_architecture_fields(task) | {"integer_classes": task.integer_classes}
    if takes_raw_arrays:
        fields["input_shape"] = get_input_shape(arrays["source"])
        fields["feature_names"] = get_feature_names(arrays.values())
    if config.model.backbone == FEATURES_BACKBONE:
        fields |= compute_feature_statistics(
            task.source.images[torch.arange(len(task.source.names))], task.source.labels
        )
    torch.manual_seed(config.seed)
    classifier = build_classifier(config.model, task.classes, module, **fields)
    return TaskAndModel(task, classifier, ClassSideInformation())


def _build_from_saved_run(
    config: RunConfig, saved_model: TrainedModel, arrays: Mapping[str, ArrayDataset]
) -> TaskAndModel:
    classifier = saved_model.classifier
    shape, image_format = classifier.architecture.shape, get_image_format(dict(classifier.architecture))
    if image_format is None and ("target" not in arrays or get_input_shape(arrays["target"]) != shape):
        raise DataError(
            f"{config.data.source} was trained on arrays of shape {shape}. "
            "data.target must hold arrays of that shape."
        )
    classes, feature_names = _list_source_classes(saved_model), classifier.architecture.feature_names
    task = load_task(config.data, image_format, config.seed, arrays, classes, feature_names)
    torch.manual_seed(config.seed)
    class_indices = classifier.reset_head(task.classes, **_get_architecture_fields(task))
    gaussians, zero_shot = saved_model.class_gaussians, saved_model.zero_shot_classifier
    side_information = ClassSideInformation(
        class_gaussians=gaussians.select_classes(class_indices) if gaussians else None,
        zero_shot_classifier=zero_shot.select_classes(class_indices) if zero_shot else None,
    )
    return TaskAndModel(task, classifier, side_information)


def _list_source_classes(saved_model: TrainedModel) -> list[str]:
    """List the classes of a saved model, except those for which it stores no mean."""
    classes = saved_model.classifier.architecture.classes
    if saved_model.class_gaussians is None:
        return list(classes)
    has_means = saved_model.class_gaussians.means[:, 0].isfinite().tolist()
    return [name for name, has_mean in zip(classes, has_means, strict=True) if has_mean]


def _get_architecture_fields(task: Task) -> dict[str, Any]:
    return {"white_level": task.white_level, "unknown": task.classes[-1] == UNKNOWN}


def _build_zero_shot_classifier(config: RunConfig, classes: tuple[str, ...]) -> ZeroShotClassifier:
    class_names = parse_class_names(config.data.names)
    if unknown_names := sorted(class_names.descriptions.keys() - set(classes)):
        raise ConfigError(
            f"data.names describes {format_truncated_list(unknown_names)}, "
            f"but the classes are {format_truncated_list(classes, 20)}."
        )
    prompts = [class_names.format_prompt(name) for name in classes]
    text_embeddings = embed_sentences(config.model.backbone, config.model.weights, prompts)
    class_indices = torch.tensor([-1 if name == UNKNOWN else index for index, name in enumerate(classes)])
    return ZeroShotClassifier.from_text_embeddings(text_embeddings).select_classes(class_indices)


def _import_target_class[T](section: str, settings: dict[str, Any], base: type[T]) -> type[T]:
    """Return the subclass of ``base`` that ``_target_`` is, or names."""
    target = settings.get("_target_")
    try:
        cls = target if isinstance(target, type) else resolve_name(str(target))
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"{section}._target_={target} is not a class that can be imported ({error})."
        ) from error
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise ConfigError(f"{section}._target_={target} is not a subclass of {base.__name__}.")
    return cls


def _instantiate_section[T](section: str, cls: type[T], arguments: dict[str, Any]) -> T:
    try:
        return cls(**{key: value for key, value in arguments.items() if key != "_target_"})
    except ValidationError as error:
        raise ConfigError(format_validation_error(error, section)) from error
    except TypeError as error:
        raise ConfigError(
            f"{error}. A {section} must pass the keywords that are not its own to super().__init__."
        ) from error
