"""Scores of a model on the target that use no target labels."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mada.scores.accuracy import compute_class_proportions
from mada.scores.inference import Predictions

_QUERY_CHUNK_SIZE = 256


class LabelFreeScores(NamedTuple):
    """The result of ``compute_label_free_scores``.

    Attributes
    ----------
    source_accuracy : float
        Accuracy on source training samples.
    weighted_source_accuracy : float
        The same, with each class weighted by its predicted target proportion.
    confidence : float
        Mean probability of the predicted class on the target.
    effective_classes : float
        Perplexity of the predicted class proportions. It is 1 if the predictions collapse to one class.
    neighbor_agreement : float
        Rate at which a target sample has the predicted class of its nearest neighbors, corrected for chance
        (Cohen's κ). The neighbors are fixed early in the run, so training cannot change them.
    class_agreement : float
        The same per predicted class, averaged with weights √proportion, so that rare classes contribute.
    """

    source_accuracy: float
    weighted_source_accuracy: float
    confidence: float
    effective_classes: float
    neighbor_agreement: float
    class_agreement: float

    def to_stored(self) -> dict[str, float]:
        """Return the scores under the keys that ``metrics.json``, ``history.json`` and TensorBoard store."""
        return {
            "source_accuracy": self.source_accuracy,
            "weighted_source_accuracy": self.weighted_source_accuracy,
            "confidence": self.confidence,
            "effective_classes": self.effective_classes,
            "neighbour_agreement": self.neighbor_agreement,
            "class_agreement": self.class_agreement,
        }


def find_nearest_neighbors(features: Tensor, neighbor_count: int = 5) -> tuple[Tensor, Tensor]:
    """Find each row's nearest other rows by the cosine similarity of the centered features.

    Parameters
    ----------
    features : Tensor of shape (n_samples, feature_dim)
    neighbor_count : int
        It is reduced to ``n_samples - 1`` if that is smaller, but not below 1.

    Returns
    -------
    similarities, indices : Tensor of shape (n_samples, neighbor_count)
        Sorted by decreasing similarity.
    """
    points = features.detach() - features.detach().mean(0)
    functional.normalize(points, out=points)
    neighbor_count = max(1, min(neighbor_count, len(points) - 1))
    similarities = points.new_full((len(points), neighbor_count), -torch.inf)
    all_indices = torch.arange(len(points), device=points.device)
    indices = all_indices[:, None].repeat(1, neighbor_count)

    def merge_candidates(rows: slice, candidates: Tensor, first_index: int) -> None:
        values, columns = candidates.topk(min(neighbor_count, candidates.shape[1]))
        similarities[rows], order = torch.cat([similarities[rows], values], 1).topk(neighbor_count)
        indices[rows] = torch.cat([indices[rows], columns + first_index], 1).gather(1, order)

    # The similarity matrix is symmetric, so each block above its diagonal also serves as the block below.
    for start in range(0, len(points), _QUERY_CHUNK_SIZE):
        end = start + _QUERY_CHUNK_SIZE
        block = points[start:end] @ points[start:].T
        block.diagonal().fill_(-torch.inf)
        merge_candidates(slice(start, end), block, start)
        merge_candidates(slice(end, None), block[:, _QUERY_CHUNK_SIZE:].T, start)
    return similarities, indices


def compute_label_free_scores(
    source: Predictions,
    source_labels: Tensor,
    target: Predictions,
    neighbor_indices: Tensor,
    num_classes: int,
) -> LabelFreeScores:
    """Score a model by its source accuracy and by the consistency of its target predictions.

    Parameters
    ----------
    source, target : Predictions
    source_labels : Tensor of shape (n_source,)
        True classes of the source samples.
    neighbor_indices : Tensor of shape (n_target, neighbor_count)
        Each target sample's nearest target samples.
    num_classes : int

    Returns
    -------
    LabelFreeScores
    """
    proportions = compute_class_proportions(target.labels, num_classes)
    chance_agreement = proportions.square().sum()
    agreement = (target.labels[neighbor_indices] == target.labels[:, None]).float().mean(1)
    sample_proportions = proportions[target.labels]
    sample_kappa = (agreement - sample_proportions) / (1 - sample_proportions).clamp_min(1e-6)
    kappa_weights = sample_proportions.rsqrt()
    is_correct = (source.labels == source_labels).float()
    source_weights = (proportions / compute_class_proportions(source_labels, num_classes))[source_labels]
    return LabelFreeScores(
        source_accuracy=is_correct.mean().item(),
        weighted_source_accuracy=(is_correct @ source_weights / source_weights.sum().clamp_min(1e-9)).item(),
        confidence=target.confidence.mean().item(),
        effective_classes=torch.special.entr(proportions).sum().exp().item(),
        neighbor_agreement=(
            (agreement.mean() - chance_agreement) / (1 - chance_agreement).clamp_min(1e-6)
        ).item(),
        class_agreement=(sample_kappa @ kappa_weights / kappa_weights.sum()).item(),
    )
