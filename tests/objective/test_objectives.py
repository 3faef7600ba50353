import math
from unittest.mock import Mock

import pytest
import torch
from helpers import make_shifted_batches
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy
from torch import nn

from mada import MadaLoss
from mada.critics import AdversarialCritic, GeomlossCritic, MarginCritic, Source, Target, TransportCritic
from mada.objective.base import CleanView
from mada.objective.hyperparameters import ObjectiveHyperparameters
from mada.objective.uncertainty import guided_uncertainty, hinge_uncertainty, renyi_entropy
from mada.pseudo_labels.embeddings import DomainEmbeddings

NO_WARMUP = {"warmup": 0.0}


@given(st.integers(0, 1000))
def test_renyi_entropy_matches_its_special_cases(seed):
    logits = 3 * torch.randn(5, 4, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    scores = logits.softmax(1)
    values = [renyi_entropy(logits, alpha).item() for alpha in (0.5, 1, 2, math.inf)]
    assert values == sorted(values, reverse=True)
    assert values[1] == pytest.approx(entropy(scores.numpy(), axis=1).mean())
    assert values[2] == pytest.approx(-scores.square().sum(1).log().mean().item())
    assert values[3] == pytest.approx(guided_uncertainty(logits, scores, 0).item())  # h = argmax g


def test_hinge_uncertainty_is_the_transductive_svm_loss():
    margins = torch.tensor([-2.0, -0.25, 0.5])
    assert hinge_uncertainty(torch.stack([margins, torch.zeros(3)], 1)) == pytest.approx((0 + 0.75 + 0.5) / 3)


@pytest.mark.parametrize(
    "form",
    [
        *(lambda logits, alpha=alpha: renyi_entropy(logits, alpha) for alpha in (0.5, 1, 2, math.inf)),
        hinge_uncertainty,
        lambda logits: guided_uncertainty(logits, torch.eye(4), 0.5),
    ],
)
def test_uncertainty_passes_gradcheck(form):
    assert torch.autograd.gradcheck(form, torch.randn(4, 4, dtype=torch.float64, requires_grad=True))


def compute_encoder_gradient_norm(objective, term):
    encoder, head = nn.Linear(8, 8), nn.Linear(8, 3)
    source, target = make_shifted_batches()
    features = encoder(source.features), encoder(target.features + 1)
    terms = objective.compute_terms(
        Source(features[0], head(features[0]), source.labels), Target(features[1], head(features[1]))
    )
    getattr(terms, term).backward()
    return encoder.weight.grad.norm()


@pytest.mark.parametrize("relaxation", ["none", "global", "per_class"])
@pytest.mark.parametrize("name", ["transport", "geomloss", "margin", "bounded", "lipschitz", "hdh"])
def test_critic_term_has_a_gradient_on_the_encoder(name, relaxation):
    critics = {"transport": TransportCritic, "geomloss": GeomlossCritic}
    critic = (critics | {"margin": lambda: MarginCritic(num_classes=3, feature_dim=8)}).get(name)
    critic = critic() if critic else AdversarialCritic(num_classes=3, feature_dim=8, family=name)
    if name == "bounded":
        nn.init.ones_(critic.network[-1].bias)  # f is flat where an untrained score is negative
    assert (
        compute_encoder_gradient_norm(
            MadaLoss(3, 8, critic=critic, relaxation=relaxation, **NO_WARMUP), "critic"
        )
        > 1e-5
    )


@pytest.mark.parametrize(
    ("objective", "term"),
    [
        (MadaLoss(3, 8), "source"),
        (MadaLoss(3, 8, threshold=0, **NO_WARMUP), "uncertainty"),
        *(
            (MadaLoss(3, 8, uncertainty=form, **NO_WARMUP), "uncertainty")
            for form in ("min_entropy", "shannon", "renyi", "hinge")
        ),
    ],
)
def test_source_and_uncertainty_terms_have_a_gradient_on_the_encoder(objective, term):
    assert compute_encoder_gradient_norm(objective, term) > 1e-5


@pytest.mark.parametrize(
    ("relaxation", "beta", "counts", "expected"),
    [
        ("per_class", "auto", (20, 20, 20), [0, 0, 0]),
        ("per_class", "auto", (48, 6, 6), [2 * (0.8 - 1 / 3 - 0.1), 0, 0]),
        ("per_class", 0.6, (32, 26, 2), [0.4, 0.2, 0]),
        ("global", 0.6, (48, 6, 6), [0.2] * 3),
        ("none", 0.6, (48, 6, 6), [0, 0, 0]),
    ],
)
def test_budget_is_assigned_to_overrepresented_classes(relaxation, beta, counts, expected):
    objective = MadaLoss(3, 8, relaxation=relaxation, beta=beta, **NO_WARMUP)
    objective.compute_terms(*make_shifted_batches(counts))
    assert objective.diagnostics().class_budget.tolist() == pytest.approx(expected, abs=1e-4)


def test_per_class_relaxation_does_not_penalize_an_absent_class():
    batches = make_shifted_batches((60, 0, 0))
    relaxed, balanced = (
        MadaLoss(3, 8, critic=TransportCritic(), relaxation=kind, **NO_WARMUP).compute_terms(*batches)
        for kind in ("per_class", "none")
    )
    assert relaxed.critic < 0.05 and balanced.critic > 0.3


def run_steps(objective, step_count, frozen=False):
    """Return each step's terms, and the steps at which the objective requested embeddings."""
    (source, target), terms, requested_steps = make_shifted_batches(), [], []

    def get_embeddings():
        requested_steps.append(objective.step)
        return DomainEmbeddings(
            source.features, source.labels, target.features, target.logits.softmax(1), 3, frozen
        )

    for _ in range(step_count):
        objective.prepare(get_embeddings)
        terms.append(objective.compute_terms(source, target, CleanView(*target, torch.arange(60))))
    return terms, requested_steps


@pytest.mark.parametrize(("critic_weight", "start"), [(1, 4), (0, 2)])
def test_uncertainty_term_is_delayed_only_with_a_critic(critic_weight, start):
    objective = MadaLoss(3, 8, steps=20, critic_weight=critic_weight, threshold=0, target_size=60)
    terms, requested_steps = run_steps(objective, 8)
    assert requested_steps == [start]
    assert [bool(step.uncertainty) for step in terms] == [False] * start + [True] * (8 - start)
    assert [bool(step.critic + step.uncertainty) for step in terms] == [False] * 2 + [True] * 6


@pytest.mark.parametrize(("frozen", "expected"), [(True, [3]), (False, [3, 6, 9])])
def test_offline_pseudo_labels_are_refitted_unless_frozen(frozen, expected, monkeypatch):
    monkeypatch.setattr("mada.objective.mada.HYPERPARAMETERS", ObjectiveHyperparameters(min_refit_interval=1))
    objective = MadaLoss(3, 8, steps=30, guide="clusters", lift=0, target_size=60)
    assert run_steps(objective, 10, frozen)[1] == expected
    assert objective.target_classes().tolist() == [0] * 48 + [1] * 6 + [2] * 6


def test_critic_ignores_samples_with_low_confidence():
    objective = MadaLoss(3, 8, guide="clusters", uncertainty="none", target_size=60, **NO_WARMUP)
    (source, target), is_confident = make_shifted_batches(), torch.arange(60) % 3 == 0
    embeddings = DomainEmbeddings(source.features, source.labels, target.features, None, 3)
    objective.guide.store_labels(embeddings, target.logits.argmax(1), torch.where(is_confident, 0.99, 1 / 3))
    target.features.requires_grad_()
    objective.compute_terms(source, target, CleanView(*target, torch.arange(60))).critic.backward()
    assert torch.equal(target.features.grad.any(1), is_confident)


def test_forward_supports_bfloat16_and_tiny_batches():
    source, target = make_shifted_batches()
    tensors = source.features[:2], source.logits[:2], target.features[:1], target.logits[:1]
    source_features, source_logits, target_features, target_logits = (tensor.bfloat16() for tensor in tensors)
    with torch.autocast("cpu"):
        loss = MadaLoss(3, 8, **NO_WARMUP)(
            source_features, source_logits, source.labels[:2], target_features, target_logits
        )
    assert loss.dtype == torch.float32 and loss.isfinite()


def test_forward_supports_fewer_samples_than_classes_with_fixed_size_state():
    objective = MadaLoss(345, 16, beta=0.5, **NO_WARMUP)
    sizes = [buffer.shape for buffer in objective.buffers()]
    for _ in range(3):
        features, logits = torch.randn(2, 8, 16, requires_grad=True), torch.randn(2, 8, 345)
        objective(features[0], logits[0], torch.randint(345, (8,)), features[1], logits[1]).backward()
        assert features.grad.isfinite().all() and features.grad[1].any()
    assert 0 < objective.diagnostics().class_budget.sum() <= 0.5 + 1e-6
    assert sizes == [buffer.shape for buffer in objective.buffers()]


def test_invalid_argument_is_named_in_the_error():
    with pytest.raises(ValueError, match="beta"):
        MadaLoss(3, 8, beta=-1)
    source, target = make_shifted_batches()
    with pytest.raises(ValueError, match=r"source_features has shape \(60, 8\)"):
        MadaLoss(3, 9)(*source, *target)


@pytest.mark.parametrize("critic_class", [TransportCritic, MarginCritic, GeomlossCritic])
def test_diagnostics_sums_the_plan_of_the_configured_critic(monkeypatch, critic_class):
    critic, estimates = critic_class(num_classes=3, feature_dim=8), []
    critic.register_forward_hook(lambda module, inputs, estimate: estimates.append(estimate))
    objective, (source, target) = MadaLoss(3, 8, critic=critic, **NO_WARMUP), make_shifted_batches()
    objective.compute_terms(source, target)
    monkeypatch.setattr(TransportCritic, "solve_transport", Mock(side_effect=AssertionError))
    expected = torch.eye(3)[target.logits.argmax(1)].T @ estimates[0].plan @ torch.eye(3)[source.labels]
    assert torch.allclose(objective.diagnostics().class_transport, expected, atol=1e-6)


def test_diagnostics_has_no_class_transport_for_a_critic_without_a_plan():
    objective = MadaLoss(3, 8, critic=AdversarialCritic(num_classes=3, feature_dim=8), **NO_WARMUP)
    objective.compute_terms(*make_shifted_batches())
    diagnostics = objective.diagnostics()
    assert diagnostics.class_transport is None and diagnostics.class_budget.sum() > 0


@pytest.mark.parametrize("frozen", [False, True])
def test_last_solution_is_set_only_for_frozen_embeddings(frozen):
    objective = MadaLoss(3, 8, target_size=60, pretrained=True, **NO_WARMUP)
    run_steps(objective, 1, frozen)
    assert (objective.last_solution is not None) == frozen
