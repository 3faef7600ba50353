"""What a model file reveals about the only sample of a source class."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import mada
from mada.models.class_gaussians import fit_class_gaussians
from mada.models.encoders import compute_feature_statistics

WIDTH = 128


@pytest.mark.parametrize("rare_class", [0, 4])
def test_model_file_spans_no_embedding_of_a_single_sample_class(rare_class):
    rng = np.random.default_rng(0)
    means, labels = rng.normal(size=(5, WIDTH)), (np.r_[np.arange(160) % 4 + 1, 0] + rare_class) % 5
    source, target = (scale * means[labels] + rng.normal(size=(161, WIDTH)) for scale in (1, 0.6))
    model = mada.fit((source, labels), target[:160] + 0.3, steps=60, out="run", verbose=False).model
    embedding = model.network.embed_inputs(model.apply_frozen_part(torch.tensor(source).float()))[-1].double()
    tensors = load_file("run/model.safetensors")
    vectors = [tensors[key] for key in ("calibration.centres", "summary.means", "summary.axes")]
    vectors += [tensors["network.offset"][None], tensors["calibration.weights"].T]
    basis = torch.cat([*vectors, model.network.get_linear_head()[0]]).double()
    # No linear combination of the vectors is closer to the embedding than this projection.
    projection = embedding @ torch.linalg.pinv(basis, rtol=1e-6) @ basis
    assert (projection - embedding).norm() > 0.15 * embedding.norm()


def test_feature_statistics_do_not_depend_on_a_single_sample_class():
    source, labels = torch.randn(21, 3), torch.arange(21) // 10
    assert compute_feature_statistics(source, labels) == compute_feature_statistics(source[:20], labels[:20])


def test_class_gaussians_have_no_axis_along_an_unusual_sample():
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(80, WIDTH, generator=generator) * torch.linspace(2, 0.1, WIDTH)
    points[0] = 6 * torch.randn(WIDTH, generator=generator)
    head, class_mask = (torch.eye(2, WIDTH), torch.zeros(2)), torch.tensor([True, True])
    gaussians = fit_class_gaussians(points, torch.arange(80) % 2, head, class_mask)
    assert torch.cosine_similarity(gaussians.axes, points[:1]).abs().max() < 0.7


def test_class_gaussians_span_no_sample_of_a_one_shot_source():
    generator = torch.Generator().manual_seed(0)
    points, weights = torch.randn(2, 10, WIDTH, generator=generator)
    head, class_mask = (weights, torch.zeros(10)), torch.ones(10, dtype=torch.bool)
    means = fit_class_gaussians(points, torch.arange(10), head, class_mask).means
    projections = points @ torch.linalg.pinv(means) @ means
    assert ((projections - points).norm(dim=1) > 0.5 * points.norm(dim=1)).all()
