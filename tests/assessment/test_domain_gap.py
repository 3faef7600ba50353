import numpy as np
import pytest
import torch
from helpers import make_clusters, read_metrics, train_on_directories, write_class_directories
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import percentileofscore

from mada.assessment.domain_gap import compute_domain_gap

SOURCE_LABELS = torch.arange(3).repeat(150)


@given(st.integers(0, 1000))
def test_domain_gap_equals_mean_within_class_rank(seed):
    rng = np.random.default_rng(seed)
    source, target, labels = rng.normal(size=(20, 4)), rng.normal(1, size=(9, 4)), np.arange(20) % 2
    source[:, 0] *= 10
    target_distances, source_distances = (
        cdist(domain - source.mean(0), source - source.mean(0), "cosine") for domain in (target, source)
    )
    neighbor_distances = np.sort(source_distances)[:, 1]
    percentiles = [
        percentileofscore(neighbor_distances[labels == labels[row.argmin()]], row.min())
        for row in target_distances
    ]
    gap = compute_domain_gap(*map(torch.from_numpy, (source, labels, target)))
    assert gap == pytest.approx(max(0, np.mean(percentiles) / 50 - 1), abs=1e-6)


@pytest.mark.parametrize("class_sizes", [(200, 200, 200), (570, 30, 0)])
def test_domain_gap_responds_to_an_offset_but_not_to_label_shift(class_sizes):
    source, _ = make_clusters(SOURCE_LABELS)
    target, _ = make_clusters(torch.arange(3).repeat_interleave(torch.tensor(class_sizes)))
    assert compute_domain_gap(source, SOURCE_LABELS, target) < 0.2
    assert compute_domain_gap(source, SOURCE_LABELS, target + 0.5) > 0.2


def test_domain_gap_is_one_if_source_classes_are_too_small():
    source, _ = make_clusters(SOURCE_LABELS[:12])
    target, _ = make_clusters(SOURCE_LABELS)
    assert compute_domain_gap(source, SOURCE_LABELS[:12], target) == 1


def test_domain_gap_is_zero_if_target_equals_source(tmp_path, capsys):
    images = write_class_directories(tmp_path / "images", count=6)
    train_on_directories(images, images, "out=run")
    assert read_metrics(tmp_path / "run")["domain_gap"] == 0
    assert "looks like the source" in capsys.readouterr().out
