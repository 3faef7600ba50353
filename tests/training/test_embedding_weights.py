import numpy as np
import pytest
import torch
from helpers import make_blobs
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from mada.training.embedding_weights import compute_embedding_scales, compute_leave_one_out_error

LABELS = np.arange(60) % 4


@pytest.mark.parametrize("width", [5, 100])
def test_leave_one_out_error_matches_scikit_learn(width):
    embeddings = make_blobs(LABELS, width=width, noise=width**0.4)
    centered = embeddings - embeddings.mean(0)
    ridge = Ridge(0.5 * (centered**2).sum() / len(centered), fit_intercept=False)
    scores = cross_val_predict(ridge, centered, np.eye(4)[LABELS], cv=LeaveOneOut())
    expected = (scores.argmax(1) != LABELS).mean()
    assert 0.1 < expected < 0.7
    assert compute_leave_one_out_error(*map(torch.from_numpy, (embeddings, LABELS))) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("frozen", "fine_tuned", "is_downscaled", "expected_squares"),
    [
        ("noise", "separable", True, [0.4, 1.6]),
        ("separable", "noise", False, [2.0, 0.0]),
        ("separable", "separable", False, [1.0, 1.0]),
        ("separable", "separable", True, [2.0, 0.0]),
    ],
)
def test_embedding_scales_follow_the_source_errors(frozen, fine_tuned, is_downscaled, expected_squares):
    embeddings = {"separable": torch.from_numpy(make_blobs(LABELS)), "noise": torch.randn(60, 48)}
    labels = torch.from_numpy(LABELS)
    scales = compute_embedding_scales(embeddings[frozen], embeddings[fine_tuned], labels, is_downscaled)
    assert scales.square().tolist() == pytest.approx(expected_squares)
