"""A measure of the distance between the domains that does not depend on their class proportions."""

import torch
from torch import Tensor
from torch.nn import functional

from mada.assessment.hyperparameters import ASSESSMENT_HYPERPARAMETERS, AssessmentHyperparameters


def compute_domain_gap(
    source: Tensor,
    source_labels: Tensor,
    target: Tensor,
    hyperparameters: AssessmentHyperparameters = ASSESSMENT_HYPERPARAMETERS,
) -> float:
    """Measure how far the target lies outside the source.

    A target sample's distance to its nearest source sample is ranked among the nearest-neighbor distances of
    the source samples of that class. The gap is twice the mean rank, minus 1. A class with fewer than
    ``domain_gap_min_class_size`` source samples has too few distances to compare with, and gives rank 1.

    Parameters
    ----------
    source : Tensor of shape (n_source, feature_dim)
    source_labels : Tensor of shape (n_source,)
    target : Tensor of shape (n_target, feature_dim)
    hyperparameters : AssessmentHyperparameters

    Returns
    -------
    float
        About 0 if the class-conditional distributions are equal, and 1 if the domains do not overlap.
    """
    source, target = (functional.normalize(features - source.mean(0)) for features in (source, target))
    source_similarities = (source @ source.T).fill_diagonal_(-1).amax(1)
    target_similarities, nearest_indices = (target @ source.T).max(1)
    is_same_class = source_labels[nearest_indices, None] == source_labels
    class_sizes = is_same_class.sum(1)
    ranks = ((target_similarities[:, None] < source_similarities) & is_same_class).sum(1) / class_sizes
    ranks = torch.where(class_sizes < hyperparameters.domain_gap_min_class_size, 1, ranks)
    return max(0.0, 2 * ranks.mean().item() - 1)
