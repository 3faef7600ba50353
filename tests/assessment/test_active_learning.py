import torch

from mada.assessment.active_learning import select_informative_samples
from mada.assessment.hyperparameters import ASSESSMENT_HYPERPARAMETERS
from mada.pseudo_labels.hyperparameters import PSEUDO_LABEL_HYPERPARAMETERS
from mada.runs.candidates import Candidates


def test_select_informative_samples_minimizes_weighted_variance_at_each_step():
    features, uncertainty, labeled_indices = torch.randn(17, 5), torch.rand(15), [15, 16]
    selected = select_informative_samples(Candidates(torch.arange(15), features, uncertainty, None, None), 4)
    kernel = features @ features.T
    weights = uncertainty + ASSESSMENT_HYPERPARAMETERS.active_learning_base_weight

    def compute_weighted_variance(indices):
        noise = PSEUDO_LABEL_HYPERPARAMETERS.label_noise_variance * torch.eye(len(indices))
        explained = kernel[:, indices] @ torch.linalg.solve(
            kernel[indices][:, indices] + noise, kernel[indices]
        )
        return (kernel - explained).diagonal()[:15] @ weights

    for step, index in enumerate(selected):
        observed = [*labeled_indices, *selected[:step]]
        remaining = set(range(15)) - set(observed)
        assert index == min(remaining, key=lambda other: compute_weighted_variance([*observed, other]))
