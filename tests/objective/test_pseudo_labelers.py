"""OnlinePseudoLabeler: smoothing on the k-NN graph, and peak normalization."""

import pytest
import torch
from helpers import make_clusters

from mada.objective.base import CleanView
from mada.objective.pseudo_labelers import OnlinePseudoLabeler
from mada.pseudo_labels.embeddings import DomainEmbeddings

TRUE_LABELS = torch.tensor([0] * 50 + [1] * 16 + [2] * 14)
ALL_INDICES = torch.arange(80)


def fit_and_label(scores, weight, lift=0, indices=ALL_INDICES, features=None):
    """Return a fitted pseudo-labeler, and its output for the ``scores`` at ``indices``."""
    source = make_clusters(TRUE_LABELS)[0]
    features = source if features is None else features
    labeler = OnlinePseudoLabeler(len(scores), 3, weight, lift)
    labeler.fit(DomainEmbeddings(source, TRUE_LABELS, features, scores, scores.shape[1]))
    return labeler, labeler(CleanView(features[indices], scores.log()[indices], indices))


@pytest.mark.parametrize("max_graph_size", [10_000, 40])
def test_smoothing_corrects_isolated_errors_and_keeps_rare_classes(monkeypatch, max_graph_size):
    monkeypatch.setattr("mada.pseudo_labels.neighbor_graph.MAX_GRAPH_SIZE", max_graph_size)
    scores = torch.eye(3)[TRUE_LABELS.index_fill(0, torch.tensor([3, 55]), 2)]
    indices = torch.cat([ALL_INDICES, torch.tensor([3, 3])])
    labeler, smoothed = fit_and_label(scores, 0.9, indices=indices)
    assert torch.equal(smoothed.argmax(1), TRUE_LABELS[indices]) and torch.equal(labeler.classes, TRUE_LABELS)


def test_smoothing_solves_the_linear_system():
    scores = torch.randn(80, 3).softmax(1)
    labeler, smoothed = fit_and_label(scores, 0.8)
    transitions = torch.zeros(80, 80).scatter_add_(1, labeler.graph.links, labeler.graph.strengths)
    odds = 4 * labeler.graph.attachment
    expected = torch.linalg.solve(torch.eye(80) + odds * (torch.eye(80) - transitions), scores)
    assert torch.allclose(smoothed, expected, atol=2e-3)


def test_smoothing_is_the_identity_at_weight_zero():
    scores = torch.randn(80, 3).softmax(1)
    assert torch.allclose(fit_and_label(scores, 0)[1], scores)


@pytest.mark.parametrize("size", [1, 2])
def test_smoothing_accepts_fewer_samples_than_neighbors(size):
    smoothed = fit_and_label(torch.eye(3)[[1] * size], 0.8, 1, torch.zeros(4).long(), torch.randn(size, 8))[1]
    assert smoothed.tolist() == [pytest.approx([0, 1, 0])] * 4


def test_peak_normalization_recovers_a_class_whose_scores_are_low_everywhere():
    scores = torch.tensor([[0.9, 0.08, 0.02], [0.1, 0.88, 0.02], [0.7, 0.1, 0.2]])[TRUE_LABELS]
    unnormalized, normalized = (fit_and_label(scores, 0.99, lift)[1].argmax(1) for lift in (0, 1))
    assert 2 not in unnormalized and torch.equal(normalized, TRUE_LABELS)


@pytest.mark.parametrize(("size", "expected"), [(100, 0.6), (1000, 0.6), (6000, 0.9), (50_000, 15 / 16)])
def test_neighbor_weight_grows_with_the_class_size(size, expected):
    assert OnlinePseudoLabeler(size, 10, 0.6, 0).neighbor_weight == pytest.approx(expected)
