"""Random-subspace ensemble of ridge classifiers, fitted on source embeddings only.

Its vote margin for the predicted class is the input of ``estimate_accuracy``. If the class structure
transfers between the domains, the members agree with each other and with the predictions. If the predictions
are arbitrary, they disagree, however confident self-training has made the network.
"""

import torch
from torch import Tensor
from torch.nn import functional

from mada.assessment.hyperparameters import ASSESSMENT_HYPERPARAMETERS, AssessmentHyperparameters
from mada.transport import count_by_class, sum_by_class


def compute_ensemble_votes(
    source: Tensor,
    source_labels: Tensor,
    target: Tensor,
    num_classes: int,
    hyperparameters: AssessmentHyperparameters = ASSESSMENT_HYPERPARAMETERS,
) -> Tensor:
    """Fit ridge classifiers on random features of a randomly reweighted source, and count their votes.

    Parameters
    ----------
    source : Tensor of shape (n_source, embedding_dim)
    source_labels : Tensor of shape (n_source,)
    target : Tensor of shape (n_target, embedding_dim)
    num_classes : int
    hyperparameters : AssessmentHyperparameters

    Returns
    -------
    Tensor of shape (n_target, num_classes)
        Fraction of the members that predict each class.
    """
    generator = torch.Generator().manual_seed(0)
    class_sizes = count_by_class(source_labels, num_classes, source.dtype)
    balanced_weights = functional.normalize(1 / class_sizes[source_labels], p=1, dim=0)
    center = balanced_weights @ source
    votes = target.new_zeros(len(target), num_classes)
    for _ in range(hyperparameters.ensemble_size):
        feature_indices = _sample_feature_indices(source.shape[1], generator, hyperparameters)
        features = source[:, feature_indices] - center[feature_indices]
        bootstrap_weights = torch.empty_like(balanced_weights).exponential_(generator=generator)
        weighted_features = features.T * balanced_weights * bootstrap_weights
        weights = _solve_normal_equations(
            weighted_features @ features,
            sum_by_class(weighted_features, source_labels, num_classes),
            hyperparameters.ensemble_ridge_penalty,
        )
        scores = (target[:, feature_indices] - center[feature_indices]) @ weights
        votes[torch.arange(len(target)), scores.argmax(1)] += 1 / hyperparameters.ensemble_size
    return votes


def compute_head_votes(
    weights: Tensor,
    bias: Tensor,
    target: Tensor,
    hyperparameters: AssessmentHyperparameters = ASSESSMENT_HYPERPARAMETERS,
) -> Tensor:
    """Count the votes of one linear head on random feature subsets, for a run without source samples.

    Parameters
    ----------
    weights : Tensor of shape (num_classes, embedding_dim)
    bias : Tensor of shape (num_classes,)
    target : Tensor of shape (n_target, embedding_dim)
    hyperparameters : AssessmentHyperparameters

    Returns
    -------
    Tensor of shape (n_target, num_classes)
        Fraction of the feature subsets on which the head predicts each class.
    """
    generator = torch.Generator().manual_seed(0)
    center, feature_count = target.mean(0), target.shape[1]
    centered_target = target - center
    votes = target.new_zeros(len(target), len(bias))
    for _ in range(hyperparameters.ensemble_size):
        feature_indices = _sample_feature_indices(feature_count, generator, hyperparameters)
        scale = feature_count / len(feature_indices)
        centered_logits = centered_target[:, feature_indices] @ weights[:, feature_indices].T * scale
        logits = centered_logits + weights @ center + bias
        votes[torch.arange(len(target)), logits.argmax(1)] += 1 / hyperparameters.ensemble_size
    return votes


def _solve_normal_equations(gram_matrix: Tensor, cross_products: Tensor, relative_penalty: float) -> Tensor:
    """Solve the normal equations of a ridge regression.

    Parameters
    ----------
    gram_matrix : Tensor of shape (n_features, n_features)
        XᵀX of the centered features X.
    cross_products : Tensor of shape (n_features, n_outputs)
        XᵀY of the regression targets Y.
    relative_penalty : float
        The penalty as a multiple of the mean diagonal entry of ``gram_matrix``.

    Returns
    -------
    Tensor of shape (n_features, n_outputs)
    """
    penalty = relative_penalty * gram_matrix.diagonal().mean() + 1e-12
    return torch.linalg.solve(gram_matrix + penalty * torch.eye(len(gram_matrix)), cross_products)


def _sample_feature_indices(
    feature_count: int, generator: torch.Generator, hyperparameters: AssessmentHyperparameters
) -> Tensor:
    subset_size = max(
        hyperparameters.ensemble_min_feature_count, feature_count // hyperparameters.ensemble_feature_divisor
    )
    return torch.randperm(feature_count, generator=generator)[:subset_size]
