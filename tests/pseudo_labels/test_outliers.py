"""Outlier detection, and the stages that leave outliers out."""

import pytest
import torch

from mada.pseudo_labels.embeddings import DomainEmbeddings, TargetSupervision
from mada.pseudo_labels.neighbor_graph import NeighborGraph
from mada.pseudo_labels.outliers import find_outliers
from mada.pseudo_labels.solver import PseudoLabelSolver
from mada.pseudo_labels.zero_shot import ZeroShotClassifier

WIDTH = 64


def make_embeddings(counts=(50, 50, 50, 50), width=WIDTH, separation=1.0, offset_scale=0.5):
    generator = torch.Generator().manual_seed(0)
    means, offset = (separation * torch.randn(5, width, generator=generator)).split(4)
    source_labels, true_labels = (
        torch.arange(160) % 4,
        torch.arange(4).repeat_interleave(torch.tensor(counts)),
    )
    source, target = (
        centers + torch.randn(centers.shape, generator=generator)
        for centers in (means[source_labels], means[true_labels] + offset_scale * offset)
    )
    return DomainEmbeddings(source, source_labels, target, None, 4)


def make_outliers(kind):
    noise = torch.randn(41, WIDTH, generator=torch.Generator().manual_seed(1))
    return {
        "corrupt_cell": noise[:1].index_fill(1, torch.tensor(3), -7000),
        "overflowing_cell": noise[:1].index_fill(1, torch.tensor(3), 1e30),
        "corrupt_rows": 100 * noise[:20],
        "identical_frames": 2 * noise[:1].repeat(40, 1),
        "noisy_frames": 2 * noise[0] + 0.2 * noise[1:],
        "two_kinds_of_frames": 2 * noise[:2].repeat(20, 1) + 0.2 * noise[1:],
    }[kind]


def append_samples(embeddings, samples):
    return embeddings._replace(target=torch.cat([embeddings.target, samples]))


@pytest.mark.parametrize(
    "kind",
    [
        "corrupt_cell",
        "overflowing_cell",
        "corrupt_rows",
        "identical_frames",
        "noisy_frames",
        "two_kinds_of_frames",
    ],
)
def test_solver_result_is_unchanged_by_outliers(kind):
    clean = make_embeddings()
    expected, actual = map(PseudoLabelSolver(), (clean, append_samples(clean, make_outliers(kind))))
    assert torch.equal(actual.offset, expected.offset)
    assert torch.equal(actual.classes[:200], expected.classes)
    assert torch.equal(actual.confidence[:200], expected.confidence)
    assert not actual.confidence[200:].any()


@pytest.mark.parametrize("width", [2, 8, WIDTH])
@pytest.mark.parametrize("separation", [1.0, 20.0])
@pytest.mark.parametrize("offset_scale", [0.0, 1.0])
def test_find_outliers_keeps_rare_classes(width, separation, offset_scale):
    assert not make_embeddings((300, 20, 6, 1), width, separation, offset_scale).find_outliers().any()


def test_find_outliers_keeps_blank_frames_that_are_a_source_class():
    embeddings, frames = make_embeddings(), make_outliers("noisy_frames")
    embeddings = append_samples(embeddings, frames[:20])._replace(
        source=torch.cat([embeddings.source, frames[20:]]),
        source_labels=torch.cat([embeddings.source_labels, torch.full((20,), 4)]),
    )
    assert not embeddings.find_outliers().any()


def test_find_outliers_keeps_a_group_that_has_a_labeled_sample():
    embeddings = append_samples(make_embeddings(), make_outliers("noisy_frames"))
    supervision = TargetSupervision(torch.tensor([-1] * 239 + [0]))
    assert not embeddings._replace(supervision=supervision).find_outliers().any()


def test_neighbor_graph_is_unchanged_by_marked_outliers():
    clean = make_embeddings()
    corrupt = append_samples(clean, make_outliers("corrupt_cell"))
    expected, actual = NeighborGraph(200), NeighborGraph(201)
    expected.connect_neighbors(clean.target)
    actual.connect_neighbors(corrupt.target, corrupt.find_outliers())
    smoothed = actual.smooth_scores(corrupt.target, 0.8)
    assert torch.allclose(smoothed[:200], expected.smooth_scores(clean.target, 0.8), atol=1e-4)
    assert torch.equal(smoothed[200], corrupt.target[200])


def test_find_outliers_keeps_distant_rare_classes_without_a_source():
    target = make_embeddings((300, 20, 6, 1), separation=20.0).target
    assert not find_outliers(target, None).any()


def test_synthesize_source_is_unchanged_by_outliers():
    clean, class_mask = make_embeddings(), torch.ones(4, dtype=torch.bool)
    zero_shot = ZeroShotClassifier.from_head(clean.source[:4], torch.zeros(4))
    expected, actual = (
        zero_shot.synthesize_source(embeddings.target, class_mask)[1]
        for embeddings in (clean, append_samples(clean, make_outliers("noisy_frames")))
    )
    assert torch.equal(actual.means, expected.means)
