import pytest
import torch
from sklearn.linear_model import Ridge

from mada.pseudo_labels.ridge import solve_ridge


@pytest.mark.parametrize("shape", [(30, 5), (5, 30)])
def test_solve_ridge_matches_scikit_learn(shape):
    features, targets = torch.randn(shape), torch.randn(shape[0], 2)
    expected = Ridge(alpha=0.5, fit_intercept=False).fit(features, targets).coef_.T
    assert solve_ridge(features, targets, 0.5).numpy() == pytest.approx(expected, abs=1e-4)
