"""The ground cost between target and source samples."""

from torch import Tensor
from torch.nn import functional

from mada.critics.base import Source, Target


def center_and_normalize(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Subtract the source mean from both sets of features, and scale each row to unit norm.

    The result is invariant to scaling and translation, so the network cannot lower a cost by either.

    Parameters
    ----------
    source, target : Tensor of shape (n_source, d) and (n_target, d)
        Features.

    Returns
    -------
    source, target : Tensor of shape (n_source, d) and (n_target, d)
    """
    center = source.mean(0)
    return functional.normalize(source - center), functional.normalize(target - center)


def compute_matching_cost(source: Source, target: Target, task_weight: float) -> Tensor:
    """Compute the cosine distance plus ``task_weight`` times the target's log-loss on the source label.

    Returns
    -------
    Tensor of shape (n_target, n_source)
    """
    unit_source, unit_target = center_and_normalize(source.features, target.features)
    return 1 - unit_target @ unit_source.T - task_weight * target.logits.log_softmax(1)[:, source.labels]
