"""Scores that need true labels. Each ignores the samples whose true label is ``UNSCORED``."""

from statistics import harmonic_mean
from typing import NamedTuple

import torch
from torch import Tensor

from mada.data.task import UNSCORED


class Accuracy(NamedTuple):
    """Accuracies as fractions.

    Attributes
    ----------
    accuracy : float
    balanced_accuracy, worst_class_accuracy : float
        The mean and the minimum recall over the classes that have labeled samples.
    """

    accuracy: float
    balanced_accuracy: float
    worst_class_accuracy: float

    def to_stored(self) -> dict[str, float]:
        """Return the scores under the keys that ``history.json`` and TensorBoard store."""
        return {
            "accuracy": self.accuracy,
            "balanced_accuracy": self.balanced_accuracy,
            "worst_class_accuracy": self.worst_class_accuracy,
        }


def compute_confusion_matrix(true_labels: Tensor, predicted_labels: Tensor, num_classes: int) -> Tensor:
    """Count the samples of each pair of a true and a predicted class.

    Parameters
    ----------
    true_labels, predicted_labels : Tensor of shape (n_samples,)
    num_classes : int

    Returns
    -------
    Tensor of shape (num_classes, num_classes)
        Rows are true classes. A true label of ``num_classes``, which marks no class, is not counted.
    """
    has_class = (true_labels != UNSCORED) & (true_labels < num_classes)
    flat_indices = (true_labels * num_classes + predicted_labels)[has_class]
    return torch.bincount(flat_indices, minlength=num_classes**2).view(num_classes, num_classes)


def compute_accuracy(true_labels: Tensor, predicted_labels: Tensor) -> Accuracy | None:
    """Compute the overall, balanced and worst-class accuracy.

    Parameters
    ----------
    true_labels, predicted_labels : Tensor of shape (n_samples,)

    Returns
    -------
    Accuracy or None
        None if no sample has a true label.
    """
    is_scored = true_labels != UNSCORED
    if not is_scored.any():
        return None
    is_correct = (true_labels == predicted_labels)[is_scored].double()
    class_sizes = torch.bincount(true_labels[is_scored])
    recall = (torch.bincount(true_labels[is_scored], is_correct) / class_sizes)[class_sizes > 0]
    return Accuracy(is_correct.mean().item(), recall.mean().item(), recall.min().item())


def compute_h_score(true_labels: Tensor, predicted_labels: Tensor, unknown_class: int) -> float | None:
    """Compute the harmonic mean of the known classes' balanced accuracy and the unknown class's recall.

    Parameters
    ----------
    true_labels, predicted_labels : Tensor of shape (n_samples,)
    unknown_class : int
        Index of the unknown class.

    Returns
    -------
    float or None
        None unless ``true_labels`` has both a known class and ``unknown_class``.
    """
    is_unknown = true_labels == unknown_class
    known = compute_accuracy(true_labels.where(~is_unknown, UNSCORED), predicted_labels)
    unknown = compute_accuracy(true_labels.where(is_unknown, UNSCORED), predicted_labels)
    if known is None or unknown is None:
        return None
    return harmonic_mean([known.balanced_accuracy, unknown.accuracy])


def compute_calibration_error(
    true_labels: Tensor, predicted_labels: Tensor, confidence: Tensor, bin_count: int = 15
) -> float:
    """Compute the expected calibration error.

    It is the absolute difference between confidence and accuracy in each bin, weighted by the bin's size.

    Parameters
    ----------
    true_labels, predicted_labels, confidence : Tensor of shape (n_samples,)
    bin_count : int
        Number of equal-width confidence bins.
    """
    is_scored = true_labels != UNSCORED
    residuals = (confidence - (true_labels == predicted_labels).float())[is_scored]
    bin_indices = (confidence[is_scored] * bin_count).long().clamp_max(bin_count - 1)
    return torch.bincount(bin_indices, residuals).abs().sum().item() / len(residuals)


def compute_class_proportions(labels: Tensor, num_classes: int) -> Tensor:
    """Compute the fraction of the samples in each class.

    Parameters
    ----------
    labels : Tensor of shape (n_samples,)
        Class indices. ``UNSCORED`` is not allowed here.
    num_classes : int

    Returns
    -------
    Tensor of shape (num_classes,)
    """
    return torch.bincount(labels, minlength=num_classes) / len(labels)
