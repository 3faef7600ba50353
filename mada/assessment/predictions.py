"""A calibrated classifier's predictions on a whole split."""

from typing import NamedTuple

import torch
from torch import Tensor

from mada.data.storage.sample_store import to_network_input
from mada.data.task import Split
from mada.models.classifier import Classifier
from mada.scores.inference import evaluation_mode
from mada.training.evaluation_subset import iterate_device_batches


class CalibratedPredictions(NamedTuple):
    """The columns of ``predictions.csv``, on the CPU.

    Attributes
    ----------
    labels : Tensor of shape (n_samples,)
        Class indices. ``len(classes)`` marks a sample labeled as unknown in a task without that class.
    confidence, novelty : Tensor of shape (n_samples,)
        From 0 to 1.
    """

    labels: Tensor
    confidence: Tensor
    novelty: Tensor


def predict_split(classifier: Classifier, split: Split, device: torch.device) -> CalibratedPredictions:
    """Classify ``split`` in float32, as ``mada predict`` and an ONNX export do.

    A sample that has a training label keeps that label, with confidence 1.
    """
    batch_results = []
    with evaluation_mode(classifier.network):
        for batch in iterate_device_batches(split.images, device):
            probabilities, novelty = classifier.predict_calibrated(to_network_input(batch))
            batch_results.append((probabilities.argmax(1), probabilities.amax(1), novelty))
    labels, confidence, novelty = (torch.cat(column).cpu() for column in zip(*batch_results, strict=True))
    if split.training_labels is not None:
        is_unlabeled = split.training_labels < 0
        labels = labels.where(is_unlabeled, split.training_labels)
        confidence = confidence.where(is_unlabeled, 1)
    return CalibratedPredictions(labels, confidence, novelty)
