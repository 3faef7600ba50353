"""The relative weight of the frozen and the fine-tuned embedding, chosen on the source alone."""

import torch
from torch import Tensor
from torch.nn import functional

from mada.training.hyperparameters import TRAINING_HYPERPARAMETERS as HYPERPARAMETERS


def compute_embedding_scales(
    frozen: Tensor, fine_tuned: Tensor, labels: Tensor, is_downscaled: bool
) -> Tensor:
    """Scale the two embeddings by comparing their leave-one-out errors on the source.

    A fine-tuned embedding with a clearly lower error outweighs the frozen one, and one with a clearly higher
    error is dropped. In between they count equally, unless the fine-tuned backbone sees smaller images: it
    then has less detail than the frozen one, which costs accuracy on the target, and it is dropped too.

    Parameters
    ----------
    frozen, fine_tuned : Tensor of shape (n_source, d)
    labels : Tensor of shape (n_source,)
    is_downscaled : bool
        Whether the fine-tuned backbone sees smaller images.

    Returns
    -------
    Tensor of shape (2,)
        The scales of the frozen and of the fine-tuned embedding. Their mean square is 1.
    """
    frozen_error, fine_tuned_error = (
        compute_leave_one_out_error(embeddings, labels) + HYPERPARAMETERS.source_error_floor
        for embeddings in (frozen, fine_tuned)
    )
    ratio = HYPERPARAMETERS.clear_error_ratio
    if frozen_error >= ratio * fine_tuned_error:
        relative_scale = HYPERPARAMETERS.dominant_embedding_scale
    else:
        relative_scale = 0.0 if is_downscaled or fine_tuned_error >= ratio * frozen_error else 1.0
    scales = torch.tensor([1, relative_scale])
    return scales / scales.square().mean().sqrt()


def compute_leave_one_out_error(embeddings: Tensor, labels: Tensor) -> float:
    """Return the leave-one-out error rate of a ridge classifier on centered ``embeddings`` (n, d)."""
    centered, targets = embeddings - embeddings.mean(0), functional.one_hot(labels).to(embeddings)
    gram_matrix = centered.T @ centered
    penalty = HYPERPARAMETERS.source_ridge_penalty * gram_matrix.trace() / len(centered) + 1e-12
    gram_matrix.diagonal().add_(penalty)
    smoother = torch.linalg.solve(gram_matrix, centered.T)
    leverages = (centered * smoother.T).sum(1, keepdim=True)
    # The left-out scores are these divided by 1 − leverage, which does not change their order.
    scores = centered @ (smoother @ targets) - leverages * targets
    return (scores.argmax(1) != labels).float().mean().item()
