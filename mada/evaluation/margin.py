"""The losses and bounds of the MADAOT paper, on samples.

Scores lie in [−1, 1] and labels are ±1. An argument named ``*_critics`` holds the scores of a finite class
H′, one column for each h′. For linear h′ in an L1 ball, pass the features: the supremum is at a vertex.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mada.transport import min_max_ot


class MarginBound(NamedTuple):
    """The estimable terms of Proposition 2. The target's violation rate at ρ is at most their sum + λ_α.

    Attributes
    ----------
    source_violation : float
        The source's margin violation rate at (ρ + β) / α.
    alignment : float
        (1/β)·inf over plans of Δ_H′(h, plan). It is the value of a feasible plan, so it is an upper bound.
    """

    source_violation: float
    alignment: float


def ramp_loss(margins: ArrayLike, rho: float, beta: float) -> NDArray:
    """Compute the ramp loss l^{ρ,β}, which is 1 below ρ and decreases linearly to 0 at ρ + β.

    Parameters
    ----------
    margins : array-like
    rho : float
        The margin ρ.
    beta : float
        The width β ≥ 0 of the ramp. 0 gives the indicator of ``margins < rho``.

    Returns
    -------
    ndarray of the same shape as ``margins``
    """
    if not beta >= 0:
        raise ValueError(f"beta must be non-negative, not {beta}.")
    values = np.asarray(margins, float)
    return (1 - (values - rho) / beta).clip(0, 1) if beta else np.heaviside(rho - values, 0)


def margin_violation_rate(scores: ArrayLike, labels: ArrayLike, rho: float = 0.0) -> float:
    """Compute P[y·h(x) < ρ].

    Parameters
    ----------
    scores : array-like of shape (n_samples,)
        h(x).
    labels : array-like of shape (n_samples,)
        y, each −1 or 1.
    rho : float
        The margin ρ. 0 gives the error rate.

    Returns
    -------
    float
    """
    if np.shape(scores) != np.shape(labels) or not np.isin(labels, (-1, 1)).all():
        raise ValueError(f"labels must be −1 or 1, and have the shape of scores, {np.shape(scores)}.")
    return float(ramp_loss(np.asarray(scores) * np.asarray(labels), rho, 0).mean())


def margin_discrepancy(
    source_scores: ArrayLike,
    source_critics: ArrayLike,
    target_scores: ArrayLike,
    target_critics: ArrayLike,
    *,
    rho: float,
    beta: float,
) -> float:
    """Compute d^{ρ,β} of Theorem 1: the largest difference between the domains in the ramp loss of h·h′.

    Parameters
    ----------
    source_scores : array-like of shape (n_source,)
    source_critics : array-like of shape (n_source, n_hypotheses)
    target_scores : array-like of shape (n_target,)
    target_critics : array-like of shape (n_target, n_hypotheses)
    rho, beta : float
        See ``ramp_loss``.

    Returns
    -------
    float
    """
    source_losses = ramp_loss(_multiply_scores(source_scores, source_critics), rho, beta).mean(0)
    target_losses = ramp_loss(_multiply_scores(target_scores, target_critics), rho, beta).mean(0)
    return float(np.abs(source_losses - target_losses).max())


def margin_bound(
    source_scores: ArrayLike,
    source_critics: ArrayLike,
    target_scores: ArrayLike,
    target_critics: ArrayLike,
    source_labels: ArrayLike,
    *,
    rho: float,
    beta: float,
    alpha: float,
) -> MarginBound:
    """Compute the estimable terms of the transport bound (Propositions 1 to 3).

    Parameters
    ----------
    source_scores : array-like of shape (n_source,)
    source_critics : array-like of shape (n_source, n_hypotheses)
    target_scores : array-like of shape (n_target,)
    target_critics : array-like of shape (n_target, n_hypotheses)
    source_labels : array-like of shape (n_source,)
    rho, beta, alpha : float
        They must satisfy ρ > 0, β > 0 and ρ + β < α < 1.

    Returns
    -------
    MarginBound
    """
    if not (rho > 0 and beta > 0 and rho + beta < alpha < 1):
        raise ValueError(
            f"The bound needs rho > 0, beta > 0 and rho + beta < alpha < 1; got {rho=}, {beta=}, {alpha=}."
        )
    solution = min_max_ot(
        _multiply_scores(source_scores, source_critics), _multiply_scores(target_scores, target_critics)
    )
    source_violation = margin_violation_rate(source_scores, source_labels, (rho + beta) / alpha)
    return MarginBound(source_violation, solution.value / beta)


def ideal_joint_error(
    source_critics: ArrayLike,
    source_labels: ArrayLike,
    target_critics: ArrayLike,
    target_labels: ArrayLike,
    *,
    alpha: float,
) -> float:
    """Compute λ_α of Theorem 1. It needs target labels, so it is for analysis only.

    Parameters
    ----------
    source_critics : array-like of shape (n_source, n_hypotheses)
    source_labels : array-like of shape (n_source,)
    target_critics : array-like of shape (n_target, n_hypotheses)
    target_labels : array-like of shape (n_target,)
    alpha : float
        A source score with an absolute value below α is penalized.

    Returns
    -------
    float
    """
    source_margins = _multiply_scores(source_labels, source_critics)
    target_margins = _multiply_scores(target_labels, target_critics)
    joint_errors = (source_margins < 0).mean(0) + (target_margins < 0).mean(0)
    return float((joint_errors + (np.abs(source_margins) < alpha).mean(0)).min())


def _multiply_scores(scores: ArrayLike, critics: ArrayLike) -> NDArray:
    """Validate both arguments, and return h(x)·h′(x) of shape (n_samples, n_hypotheses)."""
    scores, critics = np.asarray(scores, float), np.asarray(critics, float)
    if critics.ndim != 2 or scores.shape != critics.shape[:1]:
        raise ValueError(
            "scores must have shape (n_samples,) and critics (n_samples, n_hypotheses); "
            f"got {scores.shape} and {critics.shape}."
        )
    if not ((np.abs(scores) <= 1).all() and (np.abs(critics) <= 1).all()):
        raise ValueError("scores and critics must have values in [−1, 1].")
    return scores[:, None] * critics
