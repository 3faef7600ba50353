"""``model.safetensors``: weights, class names, preprocessing and prediction hyperparameters."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mada.data.images.image_format import ImageFormat
from mada.models.calibration import Calibration
from mada.models.class_gaussians import ClassGaussians
from mada.models.classifier import Classifier
from mada.models.hyperparameters import PredictionHyperparameters
from mada.models.spec import Architecture, ModelError
from mada.pseudo_labels.zero_shot import ZeroShotClassifier
from mada.runs.errors import RunError
from mada.runs.migrations import (
    migrate_architecture,
    migrate_prediction_hyperparameters,
    migrate_split_backbone,
    migrate_weights,
)
from mada.runs.stored_keys import (
    ARCHITECTURE_KEYS,
    CLASS_GAUSSIAN_KEYS,
    CLASSIFIER_PREFIXES,
    PREDICTION_HYPERPARAMETER_KEYS,
    ZERO_SHOT_KEYS,
    KeyTable,
    decode_fields,
    decode_state_dict,
    encode_fields,
    encode_state_dict,
)
from mada.runs.tensor_file import load_tensors, read_metadata, save_tensors


class TrainedModel(NamedTuple):
    """The content of a model file.

    Attributes
    ----------
    classifier : Classifier
    precision : str
        The precision in which the frozen part computed the training features.
    target_class_priors : list of float
        The estimated proportion of each class in the target.
    class_gaussians : ClassGaussians or None
    zero_shot_classifier : ZeroShotClassifier or None
        With ``class_gaussians``, what a later run needs to adapt the model without its source images.
    """

    classifier: Classifier
    precision: str
    target_class_priors: list[float]
    class_gaussians: ClassGaussians | None = None
    zero_shot_classifier: ZeroShotClassifier | None = None


def get_image_format(fields: Mapping[str, Any]) -> ImageFormat | None:
    """Return the image format in the fields of an ``Architecture``, or ``None`` if its inputs are arrays."""
    if fields.get("input_shape"):
        return None
    image_format = ImageFormat(
        size=fields["image_size"],
        channels=fields["channels"],
        crop=fields["crop"],
        interpolation=fields["interpolation"],
    )
    return image_format._replace(
        **{name: fields[name] for name in ("crop_mode", "white_level") if name in fields}
    )


def save_model(path: Path, model: TrainedModel) -> None:
    """Write a model file."""
    classifier = model.classifier
    tensors = encode_state_dict(classifier.state_dict(), CLASSIFIER_PREFIXES)
    if model.class_gaussians:
        tensors |= encode_fields(model.class_gaussians._asdict(), CLASS_GAUSSIAN_KEYS)
    if model.zero_shot_classifier:
        tensors |= encode_fields(model.zero_shot_classifier._asdict(), ZERO_SHOT_KEYS)
    architecture = encode_fields(classifier.architecture.model_dump(mode="json"), ARCHITECTURE_KEYS)
    hyperparameters = encode_fields(asdict(classifier.hyperparameters), PREDICTION_HYPERPARAMETER_KEYS)
    save_tensors(
        path,
        tensors,
        architecture=json.dumps(architecture),
        hyperparameters=json.dumps(hyperparameters),
        precision=model.precision,
        target_shares=json.dumps(model.target_class_priors),
    )


def read_architecture(path: Path) -> Architecture:
    """Read the architecture of a model file without loading its weights."""
    return _parse_architecture(read_metadata(path), path)


def load_model(path: Path, module: nn.Module | None = None) -> TrainedModel:
    """Read a model file of any supported format. No stored code runs.

    Parameters
    ----------
    path : Path
    module : nn.Module, optional
        The user's encoder, if the model was built on one. The weights are loaded into a copy.
    """
    tensors, metadata = load_tensors(path)
    architecture = _parse_architecture(metadata, path)
    try:
        hyperparameters = _parse_hyperparameters(metadata)
        with torch.random.fork_rng(devices=[]):
            classifier = Classifier(architecture, module=module, hyperparameters=hyperparameters)
        if "calibration.centres" in tensors:
            num_classes, width = tensors["calibration.centres"].shape
            classifier.calibration = Calibration(num_classes, width, hyperparameters)
        class_gaussians = _pop_record(tensors, CLASS_GAUSSIAN_KEYS, ClassGaussians)
        zero_shot_classifier = _pop_record(tensors, ZERO_SHOT_KEYS, ZeroShotClassifier)
        weights = migrate_split_backbone(migrate_weights(tensors, int(metadata["format_version"])))
        classifier.load_state_dict(decode_state_dict(weights, CLASSIFIER_PREFIXES))
        priors = json.loads(metadata["target_shares"])
        return TrainedModel(classifier, metadata["precision"], priors, class_gaussians, zero_shot_classifier)
    except ModelError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise _create_load_error(path, error, has_module=module is not None) from error


def _parse_architecture(metadata: dict[str, str], path: Path) -> Architecture:
    try:
        stored = migrate_architecture(json.loads(metadata["architecture"]), int(metadata["format_version"]))
        return Architecture(**decode_fields(stored, ARCHITECTURE_KEYS))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _create_load_error(path, error) from error


def _parse_hyperparameters(metadata: dict[str, str]) -> PredictionHyperparameters:
    stored = migrate_prediction_hyperparameters(json.loads(metadata.get("hyperparameters", "{}")))
    # Every field is given, so that no default applies.
    fields = {name: stored[key] for key, name in PREDICTION_HYPERPARAMETER_KEYS.items()}
    if not all(isinstance(value, int | float) for value in fields.values()):
        raise TypeError(f"hyperparameters must be numbers: {metadata['hyperparameters']}")
    return PredictionHyperparameters(**fields)


def _pop_record[Record](
    tensors: dict[str, Tensor], table: KeyTable, record_type: Callable[..., Record]
) -> Record | None:
    """Remove an optional record's tensors from ``tensors``, and build the record from them."""
    if tensors.keys().isdisjoint(table):
        return None
    return record_type(**{name: tensors.pop(key) for key, name in table.items()})


def _create_load_error(path: Path, error: Exception, has_module: bool = False) -> RunError:
    expected = "the weights of a module like yours" if has_module else "a model that this mada can rebuild"
    return RunError(f"{path} does not hold {expected} ({str(error)[:200]}).")
