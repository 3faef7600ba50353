"""compute_principal_axes, against a full singular value decomposition."""

import pytest
import torch

from mada.models.principal_axes import compute_principal_axes


@pytest.mark.parametrize("shape", [(300, 200), (20, 4000), (300, 12), (1, 100)])
def test_principal_axes_match_the_singular_value_decomposition(shape):
    points = torch.randn(shape, generator=torch.Generator().manual_seed(0)) / torch.arange(1, shape[1] + 1)
    variances, axes = compute_principal_axes(points, 8)
    expected = torch.linalg.svdvals(points)[:8].square() / len(points)
    assert variances.flip(0)[: len(expected)].tolist() == pytest.approx(expected.tolist(), rel=0.01)
    assert torch.allclose((points @ axes).square().mean(0), variances, atol=1e-5)
    assert torch.allclose(axes.T @ axes, torch.eye(8), atol=1e-5)


def test_principal_axes_are_orthonormal_for_constant_points():
    variances, axes = compute_principal_axes(torch.zeros(30, 100), 8)
    assert not variances.any() and torch.allclose(axes.T @ axes, torch.eye(8), atol=1e-5)
