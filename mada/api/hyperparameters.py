"""``hyperparameters.json``: the tuned numbers with which a run was trained and assessed."""

from dataclasses import asdict

from mada.api.schema import RunConfig
from mada.assessment.hyperparameters import ASSESSMENT_HYPERPARAMETERS
from mada.critics.hyperparameters import CRITIC_HYPERPARAMETERS
from mada.data.images.hyperparameters import STRONG_AUGMENTATION_HYPERPARAMETERS
from mada.models.classifier import Classifier
from mada.models.hyperparameters import CLASS_GAUSSIAN_HYPERPARAMETERS
from mada.objective.hyperparameters import OBJECTIVE_HYPERPARAMETERS
from mada.pseudo_labels.hyperparameters import PseudoLabelHyperparameters, select_hyperparameters
from mada.runs.directory import RunDirectory
from mada.runs.formats import write_json
from mada.training.hyperparameters import TRAINING_HYPERPARAMETERS


def get_pseudo_label_hyperparameters(config: RunConfig) -> PseudoLabelHyperparameters:
    """Return the run's record, in which ``method.neighbour_weight=0`` disables the k-NN graph."""
    return select_hyperparameters(config.method.get("neighbour_weight"))


def write_hyperparameters(directory: RunDirectory, config: RunConfig, classifier: Classifier) -> None:
    """Write one JSON object for each record of hyperparameters."""
    records = {
        "pseudo_labels": asdict(get_pseudo_label_hyperparameters(config)),
        "objective": asdict(OBJECTIVE_HYPERPARAMETERS),
        "critics": asdict(CRITIC_HYPERPARAMETERS),
        "strong_augmentation": asdict(STRONG_AUGMENTATION_HYPERPARAMETERS),
        "training": asdict(TRAINING_HYPERPARAMETERS),
        "assessment": asdict(ASSESSMENT_HYPERPARAMETERS),
        "class_gaussians": asdict(CLASS_GAUSSIAN_HYPERPARAMETERS),
        "prediction": asdict(classifier.hyperparameters),  # The model file stores these too.
    }
    write_json(directory.hyperparameters, records)
