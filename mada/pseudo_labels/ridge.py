"""Ridge regression, whose time is cubic only in the smaller of the sample count and the feature count."""

import torch
from torch import Tensor


def solve_ridge(features: Tensor, targets: Tensor, penalty: Tensor | float) -> Tensor:
    """Minimize ‖features · weights − targets‖² + penalty · ‖weights‖².

    Parameters
    ----------
    features : Tensor of shape (n, d)
    targets : Tensor of shape (n, n_outputs)
    penalty : float or Tensor of shape ()

    Returns
    -------
    Tensor of shape (d, n_outputs)
    """
    regularizer = penalty * torch.eye(min(features.shape), device=features.device)
    if len(features) < features.shape[1]:
        return features.T @ torch.linalg.solve(features @ features.T + regularizer, targets)
    return torch.linalg.solve(features.T @ features + regularizer, features.T @ targets)
