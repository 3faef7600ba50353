"""MadaLoss, called from a custom training loop."""

import pytest
import torch
from helpers import make_shifted_batches

from mada import MadaLoss
from mada.critics import AdversarialCritic, GeomlossCritic

ROWS = torch.arange(60)
CONFIGURATIONS = {
    "without_rows": lambda: {},
    "graph": lambda: {"target_size": 60},
    "pretrained": lambda: {"target_size": 60, "pretrained": True},
    "adversarial": lambda: {"target_size": 60, "critic": AdversarialCritic(num_classes=3, feature_dim=8)},
    "geomloss": lambda: {"critic": GeomlossCritic()},
}


@pytest.fixture(params=CONFIGURATIONS)
def build_criterion(request):
    return lambda: MadaLoss(3, 8, steps=30, **CONFIGURATIONS[request.param]())


def run_step(criterion, transform=lambda tensors: tensors):
    source, target = make_shifted_batches()
    source_features, source_logits, target_features, target_logits = transform(
        [source.features, source.logits, *target]
    )
    return criterion(
        source_features,
        source_logits,
        source.labels,
        target_features,
        target_logits,
        rows=ROWS if criterion.target_size else None,
    )


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("tensor_index", range(4))
def test_non_finite_input_does_not_affect_later_steps(build_criterion, tensor_index, value):
    def insert_value(tensors):
        tensors[tensor_index][5, 1] = value
        return tensors

    criterion = build_criterion()
    for _ in range(6):
        assert run_step(criterion).isfinite()
        run_step(criterion, insert_value)
    assert run_step(criterion).isfinite() and criterion.guide.is_ready == bool(criterion.target_size)
    assert all(
        buffer.isfinite().all() for name, buffer in criterion.named_buffers() if name != "memory.source"
    )


@pytest.mark.parametrize("converted", [False, True])
def test_forward_supports_float64_after_the_warmup(build_criterion, converted):
    criterion = build_criterion().double() if converted else build_criterion()
    for _ in range(10):
        loss = run_step(criterion, lambda tensors: [tensor.double().requires_grad_() for tensor in tensors])
        loss.backward()
    assert loss.dtype == torch.float64 and loss.isfinite()


def test_evaluation_mode_leaves_the_state_unchanged(build_criterion):
    criterion = build_criterion()
    for _ in range(10):
        before = {name: value.clone() for name, value in criterion.state_dict().items()}
        run_step(criterion.eval())
        torch.testing.assert_close(criterion.state_dict(), before, rtol=0, atol=0)
        run_step(criterion.train())


@pytest.mark.parametrize("saved_step", [2, 8])
def test_state_dict_restores_all_state(build_criterion, saved_step):
    original, restored = build_criterion(), build_criterion()
    for _ in range(saved_step):
        run_step(original)
    restored.load_state_dict(original.state_dict())
    for seed in range(8):
        losses = [torch.manual_seed(seed) and run_step(criterion) for criterion in (original, restored)]
        assert losses[0] == losses[1]


def test_forward_with_rows_estimates_the_offset():
    criterion, offset = MadaLoss(3, 8, steps=30, target_size=60, pretrained=True), 4 * torch.eye(8)[7]
    for _ in range(5):
        run_step(criterion, lambda tensors: [*tensors[:2], tensors[2] + offset, tensors[3]])
    assert (criterion.offset - offset).norm() < 0.5
    assert criterion.target_classes().tolist() == [0] * 48 + [1] * 6 + [2] * 6


def test_whole_target_setting_raises_or_warns_without_all_rows():
    for setting in [{"guide": "clusters"}, {"centre": True}, {"lift": 0.5}, {"neighbour_weight": 0.9}]:
        with pytest.raises(ValueError, match="target_size"):
            MadaLoss(3, 8, **setting)
    source, target = make_shifted_batches()
    with pytest.raises(ValueError, match="rows= in each call"):
        MadaLoss(3, 8, target_size=60)(*source, *target)
    criterion = MadaLoss(3, 8, steps=10, target_size=61)
    with pytest.warns(UserWarning, match="rows has not covered all target_size=61 indices"):
        for _ in range(10):
            run_step(criterion)


@pytest.mark.parametrize(
    ("pretrained", "expected_keys"),
    [
        (True, "guide.confidence"),
        (
            False,
            "critic.head guide.scores guide.smoothed guide.peaks guide.facts "
            "guide.graph.links guide.graph.strengths guide.graph.attachment",
        ),
    ],
)
def test_state_dict_has_the_keys_of_saved_checkpoints(pretrained, expected_keys):
    common_keys = (
        "_extra_state offset budget.source_counts guide._extra_state guide.classes guide.sourced "
        "resampler.shares memory.source memory.source_labels memory.target memory.seen"
    )
    state_dict = MadaLoss(3, 8, target_size=60, pretrained=pretrained).state_dict()
    assert set(state_dict) == {*common_keys.split(), *expected_keys.split()}
