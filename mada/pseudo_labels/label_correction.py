"""Correction of pseudo-labels from a few target labels, by Gaussian process regression on their errors."""

import torch
from torch import Tensor
from torch.nn import functional

from mada.pseudo_labels.hyperparameters import PSEUDO_LABEL_HYPERPARAMETERS as HYPERPARAMETERS
from mada.pseudo_labels.neighbor_graph import NeighborGraph
from mada.pseudo_labels.probability_compression import compress_probabilities
from mada.pseudo_labels.ridge import solve_ridge


def compute_kernel_features(
    target: Tensor, probabilities: Tensor, graph: NeighborGraph, neighbor_weight: float
) -> Tensor:
    """Compute the features whose inner product is the Gaussian process's kernel.

    Parameters
    ----------
    target : Tensor of shape (n_target, d)
        Embeddings.
    probabilities : Tensor of shape (n_target, K)
        Pseudo-labels that use no target label.
    graph : NeighborGraph
        The graph of ``target``.
    neighbor_weight : float
        Weight with which the embeddings are smoothed.

    Returns
    -------
    Tensor of shape (n_target, d + get_compressed_width(K))
    """
    smoothed = graph.smooth_scores(functional.normalize(target - target.mean(0)), neighbor_weight)
    compressed = compress_probabilities(probabilities)
    centered = compressed - compressed.mean(1, keepdim=True)
    return torch.cat(
        [functional.normalize(smoothed), HYPERPARAMETERS.prediction_kernel_weight**0.5 * centered], 1
    )


def compute_posterior_mean(
    probabilities: Tensor, kernel_features: Tensor, target_labels: Tensor, prior_weight: float
) -> Tensor:
    """Compute the Gaussian process's posterior mean of each class indicator.

    Parameters
    ----------
    probabilities : Tensor of shape (n_target, K)
        Predictions to correct.
    kernel_features : Tensor of shape (n_target, width)
        The result of ``compute_kernel_features``.
    target_labels : Tensor of shape (n_target,)
        Class indices, or -1 for unlabeled samples.
    prior_weight : float
        The prior mean is ``prior_weight * probabilities + (1 - prior_weight) / K``.

    Returns
    -------
    Tensor of shape (n_target, K)
    """
    is_labeled, num_classes = target_labels >= 0, probabilities.shape[1]
    prior = prior_weight * probabilities + (1 - prior_weight) / num_classes
    labeled_features = kernel_features[is_labeled]
    errors = functional.one_hot(target_labels[is_labeled], num_classes) - prior[is_labeled]
    return prior + kernel_features @ solve_ridge(
        labeled_features, errors, HYPERPARAMETERS.label_noise_variance
    )


def apply_target_labels(probabilities: Tensor, target_labels: Tensor) -> Tensor:
    """Replace the rows of labeled samples with one-hot vectors.

    Parameters
    ----------
    probabilities : Tensor of shape (n_target, K)
        Not modified.
    target_labels : Tensor of shape (n_target,)
        Class indices, or -1 for unlabeled samples.

    Returns
    -------
    Tensor of shape (n_target, K)
    """
    one_hot = target_labels[:, None] == torch.arange(probabilities.shape[1], device=target_labels.device)
    return probabilities.where(target_labels[:, None] < 0, one_hot)
