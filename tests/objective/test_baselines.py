"""Each build_baseline's term, against a direct implementation of its paper's formula."""

from types import SimpleNamespace

import numpy as np
import ot
import pytest
import torch
from helpers import compose_config, make_shifted_batches
from scipy.stats import entropy
from torch.nn import functional

from mada.api.builders import build_objective
from mada.api.presets import list_presets
from mada.api.schema import RunConfig
from mada.critics import Target
from mada.objective.base import CleanView
from mada.objective.shot import Shot
from mada.pseudo_labels.embeddings import DomainEmbeddings


def build_baseline(name, *overrides):
    overrides = [f"method={name}", "method.warmup=0", "method.ramp=0", "out=run", *overrides]
    return build_objective(RunConfig.from_dict(compose_config(*overrides)), 3, 8, 60)


def compute_discriminator_scores(objective, *batches):
    return [objective.discriminator(batch.features)[:, 0] for batch in batches]


@pytest.mark.parametrize(
    "name", sorted(set(list_presets("method")) - {"source_only", "centred", "mada", "shot"})
)
def test_baseline_has_a_gradient_on_the_target(name):
    source, target = make_shifted_batches()
    target = Target(*(tensor.requires_grad_() for tensor in target))
    objective = build_baseline(name)
    terms = objective.compute_terms(source, target)
    sum(terms[1:]).backward()
    assert sum(tensor.grad.norm() for tensor in target if tensor.grad is not None) > 1e-6
    assert all(parameter.grad is not None for parameter in objective.parameters())


def test_shot_matches_its_formula():
    (source, target), objective = (
        make_shifted_batches(),
        Shot(weight=0.3, num_classes=3, feature_dim=8, steps=9, target_size=60, warmup=0, ramp=0),
    )
    scores, true_labels = target.logits.softmax(1), target.logits.argmax(1)
    objective.prepare(lambda: DomainEmbeddings(source.features, source.labels, target.features, scores, 3))
    terms = objective.compute_terms(source, target, CleanView(*target, torch.arange(60)))
    expected = (
        entropy(scores, axis=1).mean()
        - entropy(scores.mean(0))
        - 0.3 * scores[range(60), true_labels].log().mean()
    )
    assert terms.source == 0 and terms.uncertainty.item() == pytest.approx(float(expected), abs=1e-4)


def test_dann_and_sdann_match_their_formula_and_reverse_the_gradient():
    source, target = make_shifted_batches()
    target.features.requires_grad_()
    for name, overrides, selected_count in [("dann", [], 60), ("sdann", ["method.beta=2"], 20)]:
        objective = build_baseline(name, "method.weight=0.5", *overrides)
        source_scores, target_scores = (
            score.sigmoid() for score in compute_discriminator_scores(objective, source, target)
        )
        expected = (
            -((1 - source_scores.topk(selected_count).values).log().mean() + target_scores.log().mean()) / 2
        )
        loss = objective.compute_terms(source, target).adversary
        assert loss.item() == pytest.approx(expected.item())
        inputs = target.features, objective.discriminator[0].weight
        gradients, unreversed_gradients = (torch.autograd.grad(value, inputs) for value in (loss, expected))
        assert torch.allclose(gradients[0], -0.5 * unreversed_gradients[0], atol=1e-7)
        assert torch.allclose(gradients[1], unreversed_gradients[1], atol=1e-7)


def test_iwdan_estimates_the_ratio_of_class_proportions():
    objective = build_baseline("iwdan", "method.period=1")
    for _ in range(12):
        objective.compute_terms(*make_shifted_batches())
    assert objective.class_weights.tolist() == pytest.approx([2.4, 0.3, 0.3], abs=0.02)


def test_asa_matches_the_support_distance_and_uses_its_history():
    objective = build_baseline("asa", "method.weight=1")
    (source, target), next_batches = make_shifted_batches(), make_shifted_batches()
    source_scores, target_scores = compute_discriminator_scores(objective, source, target)
    distances = (source_scores[:, None] - target_scores).abs()
    expected = distances.amin(0).mean() + distances.amin(1).mean()
    assert objective.compute_terms(source, target).critic.item() == pytest.approx(expected.item(), abs=1e-6)
    assert (
        objective.compute_terms(
            source, next_batches[1]._replace(features=next_batches[1].features[:1])
        ).critic
        < 3 * expected
    )


def test_cdan_discriminator_receives_the_outer_product():
    target = make_shifted_batches()[1]
    expected = torch.outer(target.logits[0].softmax(0), target.features[0]).flatten()
    assert torch.allclose(build_baseline("cdan").get_discriminator_input(target)[0], expected)


def test_mcc_matches_its_formula():
    source, target = make_shifted_batches()
    probabilities = (target.logits / 2.5).softmax(1)
    weights = 1 + (probabilities * probabilities.log()).sum(1).exp()
    confusion = probabilities.T @ torch.diag(60 * weights / weights.sum()) @ probabilities
    confusion /= confusion.sum(1, keepdim=True)
    expected = (confusion.sum() - confusion.trace()) / 3
    assert build_baseline("mcc").compute_terms(source, target).uncertainty.item() == pytest.approx(
        expected.item(), abs=1e-6
    )


def test_deepjdot_and_jumbot_match_pot():
    source, target = make_shifted_batches()
    overrides, uniform = ["method.feature_weight=0.01", "method.label_weight=0.1"], np.full(60, 1 / 60)
    log_loss = -functional.log_softmax(target.logits, 1) @ functional.one_hot(source.labels).float().T
    cost = (0.01 * torch.cdist(target.features, source.features) ** 2 + 0.1 * log_loss).double().numpy()
    jumbot = build_baseline("jumbot", *overrides)
    for objective, plan in [
        (build_baseline("deepjdot", *overrides), ot.emd(uniform, uniform, cost)),
        (jumbot, ot.sinkhorn_unbalanced(uniform, uniform, cost, jumbot.reg, jumbot.reg_m)),
    ]:
        assert objective.compute_terms(source, target).critic.item() == pytest.approx(
            (plan * cost).sum(), rel=0.02
        )


def test_shot_freezes_the_head_after_the_warmup():
    network = SimpleNamespace(head=torch.nn.Linear(8, 3))
    objective = Shot(weight=0.3, num_classes=3, feature_dim=8, steps=10, warmup=0.1)
    assert objective.select_frozen_parameters(network) == []
    objective.compute_terms(make_shifted_batches()[0])
    assert objective.select_frozen_parameters(network) == [network.head.weight, network.head.bias]
    assert build_baseline("dann").select_frozen_parameters(network) == []
