"""Simulation of label shift by subsampling classes."""

import numpy as np
from numpy.typing import NDArray


def sample_power_law_weights(num_classes: int, shift: float, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return the weights rank^−shift, of shape (num_classes,), with the ranks in random order."""
    return (rng.permutation(num_classes) + 1.0) ** -shift


def sample_per_class(labels: NDArray, counts: NDArray, rng: np.random.Generator) -> NDArray[np.int64]:
    """Draw a given number of samples from each class, without replacement.

    Parameters
    ----------
    labels : ndarray of shape (n,)
        Class indices or names.
    counts : ndarray of shape (num_classes,)
        Number of samples for each distinct label, in sorted order.
    rng : numpy.random.Generator
        Source of randomness.

    Returns
    -------
    ndarray of shape (m,)
        Sorted indices into ``labels``.
    """
    class_indices = [
        rng.permutation(np.flatnonzero(labels == label))[:count]
        for label, count in zip(np.unique(labels), counts, strict=True)
    ]
    return np.sort(np.concatenate(class_indices))


def sample_long_tail(labels: NDArray, shift: float, rng: np.random.Generator) -> NDArray[np.int64]:
    """Draw max(1, round(n_k · rank^−shift)) of the n_k samples of each class k, with random ranks.

    Returns
    -------
    ndarray of shape (m,)
        Sorted indices into ``labels`` (n,).
    """
    class_sizes = np.unique(labels, return_counts=True)[1]
    weights = sample_power_law_weights(len(class_sizes), shift, rng)
    return sample_per_class(labels, np.maximum(1, np.round(class_sizes * weights)).astype(int), rng)
