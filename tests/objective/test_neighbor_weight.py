"""``neighbour_weight=0`` disables every use of the k-NN graph in the method."""

from unittest.mock import Mock

import pytest
import torch
from helpers import make_shifted_batches

from mada import MadaLoss
from mada.objective.base import CleanView
from mada.pseudo_labels import neighbor_graph
from mada.pseudo_labels.embeddings import DomainEmbeddings, TargetSupervision
from mada.pseudo_labels.hyperparameters import PSEUDO_LABEL_HYPERPARAMETERS, select_hyperparameters
from mada.pseudo_labels.zero_shot import ZeroShotClassifier


@pytest.fixture
def neighbor_search(monkeypatch):
    spy = Mock(wraps=neighbor_graph.find_nearest_neighbors)
    monkeypatch.setattr(neighbor_graph, "find_nearest_neighbors", spy)
    return spy


@pytest.mark.parametrize("weight", [0, 0.5])
@pytest.mark.parametrize("guide", ["model", "anchor", "clusters"])
def test_mada_loss_searches_neighbors_only_at_a_positive_weight(neighbor_search, guide, weight):
    source, target = make_shifted_batches()
    source, target = (
        batch._replace(logits=torch.nn.functional.pad(batch.logits, (0, 1))) for batch in (source, target)
    )
    target_labels = target.logits.argmax(1).where(torch.arange(60) % 10 == 0, -1)
    supervision = TargetSupervision(target_labels, has_unknown_class=True)
    embeddings = DomainEmbeddings(
        source.features, source.labels, target.features, target.logits.softmax(1), 4, supervision=supervision
    )
    objective = MadaLoss(4, 8, target_size=60, guide=guide, centre=True, neighbour_weight=weight, warmup=0)
    objective.prepare(lambda: embeddings)
    terms = objective.compute_terms(source, target, CleanView(*target, torch.arange(60)))
    assert objective.guide.is_ready and torch.stack(terms).isfinite().all()
    assert neighbor_search.called == bool(weight)


@pytest.mark.parametrize("weight", [0, 0.5])
def test_synthesize_source_searches_neighbors_only_at_a_positive_weight(neighbor_search, weight):
    classifier = ZeroShotClassifier.from_head(torch.eye(3, 8), torch.zeros(3))
    target, class_mask = make_shifted_batches()[1].features, torch.ones(3, dtype=torch.bool)
    gaussians = classifier.synthesize_source(target, class_mask, select_hyperparameters(weight))[1]
    assert torch.allclose(gaussians.means, 3 * torch.eye(3, 8), atol=0.2)
    assert neighbor_search.called == bool(weight)


@pytest.mark.parametrize("weight", [None, 0.6, 0.8])
def test_select_hyperparameters_returns_the_defaults_unless_the_weight_is_zero(weight):
    assert select_hyperparameters(weight) is PSEUDO_LABEL_HYPERPARAMETERS
