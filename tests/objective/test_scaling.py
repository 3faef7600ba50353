"""No stored tensor grows as classes × target samples."""

import numpy as np
import torch
from helpers import make_blobs
from hypothesis import given
from hypothesis import strategies as st

from mada import MadaLoss
from mada.objective.base import CleanView
from mada.pseudo_labels.embeddings import DomainEmbeddings, TargetSupervision
from mada.pseudo_labels.probability_compression import (
    compress_probabilities,
    decompress_probabilities,
    get_compressed_width,
)
from mada.pseudo_labels.solver import PseudoLabelSolver


@given(st.integers(2, 5000), st.integers(0, 4999))
def test_compression_is_lossless_for_one_hot_vectors(num_classes, label):
    one_hot = torch.zeros(1, num_classes).index_fill_(1, torch.tensor(label % num_classes), 1)
    compressed = compress_probabilities(one_hot)
    assert torch.equal(decompress_probabilities(compressed, num_classes), one_hot)
    assert compressed.shape[1] == get_compressed_width(num_classes) <= 142


def test_state_dict_of_the_largest_task_is_under_150_mb():
    for pretrained in (False, True):
        with torch.device("meta"):
            objective = MadaLoss(5000, 256, target_size=100_000, pretrained=pretrained)
        assert sum(tensor.nbytes for tensor in objective.state_dict().values()) < 150e6


def test_smoothing_corrects_a_label_with_compressed_scores():
    labels = torch.arange(900) % 150
    features, logits = torch.randn(150, 32)[labels] + 0.05 * torch.randn(900, 32), 12 * torch.eye(150)[labels]
    logits[0] = logits[1] / 2
    labeler = MadaLoss(150, 32, target_size=900, neighbour_weight=0.9).guide
    labeler.fit(DomainEmbeddings(features, labels, features, compress_probabilities(logits.softmax(1)), 150))
    assert torch.equal(labeler(CleanView(features, logits, torch.arange(900))).argmax(1), labels)


def test_solver_gives_the_same_labels_and_offset_in_chunks(monkeypatch):
    labels = np.arange(600) % 5
    supervision = TargetSupervision(torch.full((600,), -1).index_fill_(0, torch.tensor([0, 5, 10]), 0))
    source, target = torch.from_numpy(make_blobs(labels)), torch.from_numpy(make_blobs(labels, 1, offset=1))
    embeddings = DomainEmbeddings(source, torch.from_numpy(labels), target, None, 5, supervision=supervision)
    unchunked = PseudoLabelSolver()(embeddings)
    monkeypatch.setattr("mada.pseudo_labels.solver.MAX_GRAPH_SIZE", 200)
    chunked = PseudoLabelSolver()(embeddings)
    assert chunked.classes.tolist() == unchunked.classes.tolist() == labels.tolist()
    assert (chunked.offset - unchunked.offset).norm() < 0.1 * unchunked.offset.norm()
