import pytest
import torch
from helpers import make_class_budget, make_shifted_batches
from oracles import solve_dense_lp

from mada.critics import AdversarialCritic, GeomlossCritic, MarginCritic, Source, Target, TransportCritic
from mada.critics.cost import center_and_normalize

NONE = make_class_budget("none", 0.0, [0.0] * 3)
GLOBAL = make_class_budget("global", 0.7, [0.7 / 3] * 3)
PER_CLASS = make_class_budget("per_class", 0.7, [0.7, 0.0, 0.0])
FAMILIES = ["bounded", "lipschitz", "hdh"]


def build_adversarial_critic(family):
    return AdversarialCritic(num_classes=3, feature_dim=8, family=family, width=32)


@pytest.mark.parametrize(
    "critic", [TransportCritic(reg=0.05, reg_m=None, iterations=200), GeomlossCritic(reach=None)]
)
def test_transport_discrepancy_ignores_label_shift_only_with_a_per_class_budget(critic):
    source, target = make_shifted_batches()
    unrelaxed_value, global_value, per_class_value = (
        critic(source, target, budget).discrepancy for budget in (NONE, GLOBAL, PER_CLASS)
    )
    assert per_class_value < 0.02
    if isinstance(critic, TransportCritic):
        # The excess of class 0 over its capacity moves between clusters whose centered cosine is −1/2.
        assert unrelaxed_value == pytest.approx(1.5 * (0.8 - 1 / 3), abs=0.03)
        assert global_value == pytest.approx(1.5 * (0.8 - 1.7 / 3), abs=0.03)
    assert unrelaxed_value > global_value > 0.1


@pytest.mark.parametrize("family", FAMILIES)
def test_adversarial_discrepancy_ignores_label_shift_only_with_a_per_class_budget(family):
    values = []
    for relaxation in (NONE, GLOBAL, PER_CLASS):
        critic = build_adversarial_critic(family)
        optimizer = torch.optim.Adam(critic.parameters(), 5e-3)
        for _ in range(120):
            estimate = critic(*make_shifted_batches(), relaxation)
            optimizer.zero_grad()
            estimate.adversary.backward()
            optimizer.step()
        values.append(estimate.discrepancy.item())
    assert values[0] > values[1] > values[2] and abs(values[2]) < 0.03 and values[0] > 0.1
    assert estimate.class_budget.argmax() == 0 and estimate.class_budget.sum() == pytest.approx(0.7)


@pytest.mark.parametrize("family", FAMILIES)
def test_adversarial_losses_have_disjoint_gradients(family):
    source, target = make_shifted_batches()
    features, critic = target.features.requires_grad_(), build_adversarial_critic(family)
    estimate = critic(source, target, PER_CLASS)
    estimate.adversary.backward()
    assert features.grad is None
    critic.zero_grad()
    estimate.discrepancy.backward()
    assert all(parameter.grad is None for parameter in critic.parameters())


def test_margin_critic_matches_the_linear_program_and_its_head_maximizes_it():
    source, target = make_shifted_batches()
    critic = MarginCritic(num_classes=3, feature_dim=8, reg=0.02, reg_m=None, iterations=300)
    inputs = torch.cat(center_and_normalize(source.features, target.features))
    second_head = torch.tanh(2 * inputs @ (critic.head / critic.head.norm(dim=1, keepdim=True)).T)
    products = (torch.cat([source.logits, target.logits]).softmax(1) * second_head).detach().numpy()
    cost = abs(products[60:, None] - products[:60]).sum(2) / 2
    for budget in (NONE, GLOBAL, PER_CLASS):
        expected = solve_dense_lp(cost, source.labels.numpy(), budget.split.numpy())
        assert critic(source, target, budget).discrepancy.item() == pytest.approx(expected, abs=0.01)
    features, optimizer = target.features.requires_grad_(), torch.optim.Adam(critic.parameters(), 0.1)
    initial_discrepancy = critic(source, target, NONE).discrepancy
    assert torch.autograd.grad(initial_discrepancy, critic.head, allow_unused=True) == (None,)
    for _ in range(10):
        optimizer.zero_grad()
        critic(source, target, NONE).adversary.backward()
        optimizer.step()
    assert critic(source, target, NONE).discrepancy > initial_discrepancy + 0.05 and features.grad is None


def test_margin_critic_compiles_into_one_graph():
    critic, batches = MarginCritic(num_classes=3, feature_dim=8, iterations=10), make_shifted_batches()
    compiled = torch.compile(critic, backend="eager", fullgraph=True)
    assert compiled(*batches, PER_CLASS).discrepancy == critic(*batches, PER_CLASS).discrepancy


def test_lipschitz_family_has_gradient_norm_at_most_one():
    network = build_adversarial_critic("lipschitz").network
    inputs = torch.randn(200, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(network(inputs).abs().sum(), inputs)
    assert gradient.norm(dim=1).max() <= 1.01


@pytest.mark.parametrize(
    "critic", [TransportCritic(), GeomlossCritic(), build_adversarial_critic("lipschitz").eval()]
)
def test_discrepancy_is_invariant_to_scaling_and_translation(critic):
    source, target = make_shifted_batches()
    transformed = (batch._replace(features=batch.features * 0.01 + 5) for batch in (source, target))
    expected = critic(source, target, NONE).discrepancy.item()
    assert critic(*transformed, NONE).discrepancy.item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_adversarial_critic_passes_gradcheck(family):
    source, target = make_shifted_batches((2, 1, 1))
    source = Source(source.features[:6].double(), source.logits[:6], source.labels[:6])
    critic, budget = (
        build_adversarial_critic(family).double().eval(),
        GLOBAL._replace(split=GLOBAL.split.double()),
    )

    def compute_discrepancy(features):
        return critic(source, Target(features, target.logits), budget).discrepancy

    assert torch.autograd.gradcheck(compute_discrepancy, target.features.double().requires_grad_())


def test_geomloss_critic_preserves_no_grad_and_accepts_identical_features():
    source, target = (batch._replace(features=torch.ones(60, 8)) for batch in make_shifted_batches())
    with torch.no_grad():
        assert GeomlossCritic()(source, target, NONE).discrepancy.isfinite()
        assert not torch.is_grad_enabled()


def test_capacities_stay_feasible_for_a_batch_without_a_class():
    capacities = GLOBAL.compute_capacities(torch.tensor([0, 0, 0, 2]))
    assert capacities.weights.tolist() == pytest.approx([1 / 6] * 3 + [1 / 2])
    assert capacities.compute_limits(capacities.budget).sum() == pytest.approx(1.7)
