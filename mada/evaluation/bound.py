"""The terms of the relaxed IMD paper's bounds on the target risk."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional

from mada.transport import count_by_class, relaxed_ot
from mada.transport.arguments import encode_labels

Loss = Callable[[NDArray, NDArray], NDArray]
_MAX_TARGET_SAMPLES = 500  # Bounds the size of the exact transport problem.


class DomainPredictions(Protocol):
    """A model's outputs on the samples of one domain."""

    @property
    def labels(self) -> Tensor:
        """The predicted class indices, of shape (n_samples,)."""

    @property
    def confidence(self) -> Tensor:
        """The probability of the predicted class, of shape (n_samples,)."""

    @property
    def features(self) -> Tensor:
        """The inputs of the classification head, of shape (n_samples, feature_dim)."""


class BoundTerms(NamedTuple):
    """The terms of Corollary 17 under the loss ½‖·‖₁, except the ideal joint risk, which needs target labels.

    The field names are the keys of ``bound`` in ``metrics.json``.

    Attributes
    ----------
    uncertainty : float
        L_T(g, h_g) + L_S(h_g), which bounds the source-guided uncertainty (Proposition 5).
    discrepancy : float
        The per-class relaxed IMD of 1-Lipschitz functions, on features scaled to diameter 1.
    localisation : float
        β·(r₁ + r₂), with both radii equal to the highest error rate of a source class.
    beta : float
        The smallest β that covers the predicted class proportions (Proposition 18).
    """

    uncertainty: float
    discrepancy: float
    localisation: float
    beta: float


def bound_terms(
    source: DomainPredictions, target: DomainPredictions, source_labels: Tensor, num_classes: int
) -> BoundTerms:
    """Estimate the terms of Corollary 17 from a model's predictions.

    Parameters
    ----------
    source, target : DomainPredictions
        The discrepancy uses at most 500 evenly spaced target samples.
    source_labels : Tensor of shape (n_source,)
        The true class indices.
    num_classes : int

    Returns
    -------
    BoundTerms
    """
    source_counts, error_counts, target_counts = (
        count_by_class(labels, num_classes, torch.float32)
        for labels in (source_labels, source_labels[source.labels != source_labels], target.labels)
    )
    share_differences = target_counts / target_counts.sum() - source_counts / source_counts.sum()
    beta = share_differences.clamp_min(0).sum().item()
    stride = math.ceil(len(target.features) / _MAX_TARGET_SAMPLES)
    center = source.features.mean(0)
    target_points = functional.normalize(target.features[::stride] - center)
    cost = torch.cdist(target_points, functional.normalize(source.features - center)) / 2
    return BoundTerms(
        uncertainty=1 - target.confidence.mean().item() + (error_counts.sum() / source_counts.sum()).item(),
        # beta=0 would select the network simplex, and so import POT, which is slow.
        discrepancy=relaxed_ot(cost, source_labels, max(beta, 1e-9)).value.item(),
        localisation=2 * beta * (error_counts / source_counts.clamp_min(1)).max().item(),
        beta=beta,
    )


def source_guided_uncertainty(
    scores: ArrayLike,
    on_target: ArrayLike,
    on_source: ArrayLike,
    source_labels: ArrayLike,
    target_loss: Loss = np.not_equal,
    source_loss: Loss = np.not_equal,
) -> float:
    """Compute min over h of L_T(g, h) + L_S(h), for a finite hypothesis class (Definition 4).

    Parameters
    ----------
    scores : array-like of shape (n_target, ...)
        g on each target point, in the form that ``target_loss`` takes: labels, by default.
    on_target : array-like of shape (n_hypotheses, n_target)
        The label that each hypothesis predicts for each target point.
    on_source : array-like of shape (n_hypotheses, n_source)
        The label that each hypothesis predicts for each source point.
    source_labels : array-like of shape (n_source,)
    target_loss, source_loss : callable
        Each maps two arrays to the loss on each point. The default is the 0/1 loss.

    Returns
    -------
    float
    """
    scores, labels = np.asarray(scores), np.asarray(source_labels)
    hypotheses = zip(np.asarray(on_target), np.asarray(on_source), strict=True)
    return min(
        float(target_loss(scores, target_predictions).mean() + source_loss(source_predictions, labels).mean())
        for target_predictions, source_predictions in hypotheses
    )


def localised(
    on_source: ArrayLike, source_labels: Iterable[Hashable], epsilon: ArrayLike
) -> NDArray[np.bool_]:
    """Select the functions whose source mean is at most ε (Definitions 7 and 14).

    Parameters
    ----------
    on_source : array-like of shape (n_source, n_functions)
        The value of each function on each source point.
    source_labels : iterable of length n_source
    epsilon : float or array-like of shape (num_classes,)
        A number bounds the overall mean. An array, in sorted class order, bounds the mean on each class.

    Returns
    -------
    boolean ndarray of shape (n_functions,)
    """
    values, limits = np.asarray(on_source, float), np.asarray(epsilon, float)
    if not limits.ndim:
        return values.mean(0) <= limits
    classes, labels = encode_labels(source_labels)
    class_means = [values[np.equal(labels, label)].mean(0) for label in range(len(classes))]
    return np.all([mean <= limit for mean, limit in zip(class_means, limits, strict=True)], axis=0)
