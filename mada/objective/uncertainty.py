"""The uncertainty of a classifier on target samples (Definitions 1 and 4).

Each function takes ``logits`` of shape (n_target, K), and returns a mean over the samples, of shape ().
"""

import math
from typing import Literal

from torch import Tensor
from torch.nn import functional

Uncertainty = Literal["guided", "min_entropy", "shannon", "renyi", "hinge"]
_RENYI_ORDERS = {"min_entropy": math.inf, "shannon": 1.0, "renyi": 2.0}


def compute_uncertainty(kind: Uncertainty, logits: Tensor, guide: Tensor, threshold: float) -> Tensor:
    """Compute the uncertainty that ``kind`` names. Only ``"guided"`` reads ``guide`` and ``threshold``."""
    if kind == "guided":
        return guided_uncertainty(logits, guide, threshold)
    return hinge_uncertainty(logits) if kind == "hinge" else renyi_entropy(logits, _RENYI_ORDERS[kind])


def renyi_entropy(logits: Tensor, alpha: float) -> Tensor:
    """Compute the mean Rényi entropy log(Σ_k g_k^α) / (1 − α) of g = softmax(logits).

    Parameters
    ----------
    logits : Tensor of shape (n_target, K)
        The classifier's output.
    alpha : float
        The order α. 1 gives the Shannon entropy, and infinity the min-entropy H∞.
    """
    log_probabilities = logits.log_softmax(1)
    if alpha == 1:
        return -(log_probabilities.exp() * log_probabilities).sum(1).mean()
    if alpha == math.inf:
        return -log_probabilities.amax(1).mean()
    return (alpha * log_probabilities).logsumexp(1).mean() / (1 - alpha)


def hinge_uncertainty(logits: Tensor) -> Tensor:
    """Compute the mean of (1 − margin)₊, where the margin is the difference of the two largest logits."""
    largest, second_largest = logits.topk(2).values.unbind(1)
    return (1 - (largest - second_largest)).relu().mean()


def guided_uncertainty(logits: Tensor, guide: Tensor, threshold: float) -> Tensor:
    """Compute L_T(g, h): the cross-entropy of g against the labels of a classifier h that fits the source.

    Parameters
    ----------
    logits : Tensor of shape (n_target, K)
        The output of g.
    guide : Tensor of shape (n_target, K)
        The class probabilities of h.
    threshold : float
        Samples on which the confidence of h is lower contribute 0 to the mean.
    """
    confidence, labels = guide.max(1)
    return (functional.cross_entropy(logits, labels, reduction="none") * (confidence >= threshold)).mean()
