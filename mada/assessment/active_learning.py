"""Selects the target samples whose labels would be the most informative."""

import torch

from mada.assessment.hyperparameters import ASSESSMENT_HYPERPARAMETERS, AssessmentHyperparameters
from mada.pseudo_labels.hyperparameters import PSEUDO_LABEL_HYPERPARAMETERS
from mada.runs.candidates import Candidates


def select_informative_samples(
    candidates: Candidates,
    count: int,
    hyperparameters: AssessmentHyperparameters = ASSESSMENT_HYPERPARAMETERS,
) -> list[int]:
    """Greedily select the candidates that most reduce the variance of the label-correction Gaussian process.

    The variance is summed over the target, with larger weights on uncertain samples. A candidate is therefore
    selected if it is similar to many uncertain samples, and to none that is labeled or already selected.

    Parameters
    ----------
    candidates : Candidates
    count : int
        At most the number of candidates.
    hyperparameters : AssessmentHyperparameters

    Returns
    -------
    list of int
        Indices into the candidates, in the order of selection.
    """
    noise_variance = PSEUDO_LABEL_HYPERPARAMETERS.label_noise_variance
    features, labeled_features = candidates.kernel_features.tensor_split([len(candidates.indices)])
    sample_weights = candidates.uncertainty[:, None] + hyperparameters.active_learning_base_weight
    weighted_gram_matrix = features.T @ (features * sample_weights)
    precision = torch.eye(features.shape[1]) + labeled_features.T @ labeled_features / noise_variance
    # The posterior covariance of samples i and j is ``posterior_features[i] @ features[j]``.
    posterior_features = features @ torch.linalg.inv(precision)
    weighted_features = posterior_features @ weighted_gram_matrix
    selected_indices: list[int] = []
    for _ in range(count):
        predictive_variance = torch.linalg.vecdot(posterior_features, features) + noise_variance
        variance_reduction = torch.linalg.vecdot(posterior_features, weighted_features) / predictive_variance
        variance_reduction[selected_indices] = -torch.inf
        best_index = int(variance_reduction.argmax())
        selected_indices.append(best_index)
        # Condition on the new label with a rank-one update.
        gain = posterior_features @ features[best_index] / predictive_variance[best_index]
        for matrix in (posterior_features, weighted_features):
            matrix.addr_(gain, matrix[best_index].clone(), alpha=-1)
    return selected_indices
