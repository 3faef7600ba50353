"""Per-class counts, sums and means that are deterministic and do not synchronize with the device."""

import torch
from torch import Tensor

_CHUNK_SIZE = 4096  # Samples per one-hot matrix product on a GPU.


def count_by_class(labels: Tensor, num_classes: int, dtype: torch.dtype) -> Tensor:
    """Count the samples of each class. Unlike ``bincount``, this does not synchronize with the device.

    Parameters
    ----------
    labels : Tensor of shape (n_samples,)
        Class indices below ``num_classes``.
    num_classes : int
    dtype : torch.dtype
        The dtype of the result.

    Returns
    -------
    Tensor of shape (num_classes,)
    """
    return sum_by_class(torch.ones_like(labels, dtype=dtype), labels, num_classes)


def sum_by_class(values: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Sum the last axis of ``values`` by class.

    A GPU uses one-hot matrix products, because its scatter-add is not deterministic.

    Parameters
    ----------
    values : Tensor of shape (..., n_samples)
    labels : Tensor of shape (n_samples,)
        Class indices below ``num_classes``.
    num_classes : int

    Returns
    -------
    Tensor of shape (..., num_classes)
    """
    sums = values.new_zeros(*values.shape[:-1], num_classes)
    if values.device.type == "cpu":
        return sums.index_add(-1, labels, values)
    classes = torch.arange(num_classes, device=labels.device)
    for chunk, chunk_labels in zip(values.split(_CHUNK_SIZE, -1), labels.split(_CHUNK_SIZE), strict=True):
        sums = sums + chunk @ (chunk_labels[:, None] == classes).to(values.dtype)
    return sums


def compute_class_means(points: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Compute the mean point of each class.

    Parameters
    ----------
    points : Tensor of shape (n_samples, n_features)
    labels : Tensor of shape (n_samples,)
        Class indices below ``num_classes``.
    num_classes : int

    Returns
    -------
    Tensor of shape (num_classes, n_features)
        The row of a class without samples is 0.
    """
    counts = count_by_class(labels, num_classes, points.dtype).clamp_min(1)
    return (sum_by_class(points.T, labels, num_classes) / counts).T.contiguous()
