import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.neighbors import kneighbors_graph

from mada.evaluation.bound import bound_terms
from mada.scores.accuracy import compute_accuracy, compute_calibration_error, compute_confusion_matrix
from mada.scores.inference import Predictions
from mada.scores.label_free import compute_label_free_scores, find_nearest_neighbors


@given(st.lists(st.tuples(st.sampled_from([-1, 0, 1, 3]), st.integers(0, 3)), min_size=1, max_size=30))
def test_accuracy_and_confusion_matrix_match_scikit_learn(pairs):
    true_labels, predicted_labels = torch.tensor(pairs).T
    is_scored = true_labels >= 0
    if not is_scored.any():
        assert compute_accuracy(true_labels, predicted_labels) is None
        return
    scored = true_labels[is_scored], predicted_labels[is_scored]
    recall = metrics.recall_score(*scored, labels=np.unique(scored[0]), average=None)
    expected_accuracy = (metrics.accuracy_score(*scored), recall.mean(), recall.min())
    assert compute_accuracy(true_labels, predicted_labels) == pytest.approx(expected_accuracy)
    expected_matrix = metrics.confusion_matrix(*scored, labels=range(4))
    assert compute_confusion_matrix(true_labels, predicted_labels, 4).tolist() == expected_matrix.tolist()


def test_calibration_error_weights_bins_by_size():
    true_labels, predicted_labels = torch.tensor([0, 0, 1, 1, -1]), torch.tensor([0, 1, 1, 1, 0])
    confidence = torch.tensor([0.9, 0.9, 0.6, 1.0, 0.3])
    error = compute_calibration_error(true_labels, predicted_labels, confidence)
    assert error == pytest.approx((2 * 0.4 + 0.4 + 0) / 4)


def test_nearest_neighbors_match_scikit_learn_across_chunks():
    features = torch.randn(700, 6, dtype=torch.float64)
    expected = kneighbors_graph(features - features.mean(0), 5, metric="cosine").indices.reshape(-1, 5)
    assert np.array_equal(find_nearest_neighbors(features)[1], expected)


@pytest.fixture
def label_shift():
    """Source predictions with one error, their true labels, and target predictions with proportions 4:1."""
    source_labels, target_labels = torch.tensor([0] * 10 + [1] * 10), torch.tensor([0] * 16 + [1] * 4)
    predicted_labels = source_labels.index_fill(0, torch.tensor([19]), 0)
    source = Predictions(predicted_labels, torch.ones(20), torch.eye(2)[source_labels])
    target = Predictions(target_labels, torch.full((20,), 0.9), torch.eye(2)[target_labels])
    return source, source_labels, target


def test_label_free_scores_match_closed_form_under_label_shift(label_shift):
    source, source_labels, target = label_shift
    _, neighbor_indices = find_nearest_neighbors(target.features, 3)
    scores = compute_label_free_scores(source, source_labels, target, neighbor_indices, 2)
    assert scores == pytest.approx((0.95, 0.8 + 0.2 * 0.9, 0.9, 0.8**-0.8 * 0.2**-0.2, 1, 1))


def test_agreement_scores_are_corrected_for_chance(label_shift):
    scores = compute_label_free_scores(*label_shift, torch.zeros(20, 1).long(), 2)
    assert scores.neighbor_agreement == pytest.approx((0.8 - 0.68) / (1 - 0.68))
    assert scores.class_agreement == pytest.approx((2 * 1 + 1 * -0.2 / 0.8) / 3)


def test_bound_terms_match_closed_form_under_label_shift(label_shift):
    source, source_labels, target = label_shift
    expected = (0.1 + 0.05, 0, 2 * 0.3 * 0.1, 0.3)
    assert bound_terms(source, target, source_labels, 2) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("sample_count", [7, 256, 259, 700])
def test_find_nearest_neighbors_matches_the_full_similarity_matrix(sample_count):
    features = torch.randn(sample_count, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    points = torch.nn.functional.normalize(features - features.mean(0))
    expected = (points @ points.T).fill_diagonal_(-torch.inf).topk(5)
    similarities, indices = find_nearest_neighbors(features)
    assert torch.equal(indices, expected.indices) and torch.allclose(similarities, expected.values)
