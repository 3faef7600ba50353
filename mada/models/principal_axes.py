"""Leading principal axes of a data matrix, in time that is linear in both of its dimensions."""

import torch
from torch import Tensor

_OVERSAMPLING = 16


def compute_principal_axes(points: Tensor, count: int, iteration_count: int = 2) -> tuple[Tensor, Tensor]:
    """Find the axes of largest mean square by seeded subspace iteration, on the device of ``points``.

    The result is exact if ``min(n, d)`` is at most ``count + 16``.

    Parameters
    ----------
    points : Tensor of shape (n, d)
        They are not centered.
    count : int
        Number of axes. It is reduced to d if that is smaller.
    iteration_count : int
        Number of multiplications by the scatter matrix.

    Returns
    -------
    variances : Tensor of shape (count,)
        Mean square along each axis, in ascending order.
    axes : Tensor of shape (d, count)
        Orthonormal columns.
    """
    width = points.shape[1]
    if width <= count + _OVERSAMPLING:
        basis = torch.eye(width).to(points)
    else:
        basis = torch.randn(width, count + _OVERSAMPLING, generator=torch.Generator().manual_seed(0))
        for _ in range(iteration_count):
            basis = torch.linalg.qr(((points @ basis.to(points)).T @ points).T).Q
    coordinates = points @ basis
    variances, rotation = compute_eigenpairs(coordinates.T @ coordinates / len(points))
    start = max(0, len(variances) - count)
    return variances[start:].clamp_min(0), basis @ rotation[:, start:]


def compute_eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ascending eigenvalues and the eigenvectors of a small symmetric ``matrix``."""
    # In float32, eigh fails to converge when many features are constant.
    eigenvalues, eigenvectors = torch.linalg.eigh(matrix.cpu().double())
    return eigenvalues.to(matrix), eigenvectors.to(matrix)
