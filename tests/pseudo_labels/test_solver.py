"""PseudoLabelSolver, on embeddings whose classes, offset and scale are known."""

from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from mada.pseudo_labels import solver as solver_module
from mada.pseudo_labels.embeddings import DomainEmbeddings, TargetSupervision
from mada.pseudo_labels.hyperparameters import PSEUDO_LABEL_HYPERPARAMETERS
from mada.pseudo_labels.linear_probe import SourceLinearProbe
from mada.pseudo_labels.solver import PseudoLabelSolver
from mada.pseudo_labels.zero_shot import ZeroShotClassifier

NUM_CLASSES, FEATURE_DIM = 5, 40
BALANCED = (40,) * NUM_CLASSES
solve_pseudo_labels = PseudoLabelSolver()


def make_domains(counts, seed=0, offset_scale=0.0, scale=1.0):
    """Return embeddings, true target labels and the offset, ``offset_scale`` times a noise vector."""
    generator = torch.Generator().manual_seed(seed)
    means, direction = torch.randn(NUM_CLASSES + 1, FEATURE_DIM, generator=generator).split(NUM_CLASSES)
    means, offset = means - means.mean(0), offset_scale * direction[0]
    source_labels = torch.arange(NUM_CLASSES).repeat(40)
    true_labels = torch.arange(NUM_CLASSES).repeat_interleave(torch.tensor(counts))
    source, target = (
        centers + torch.randn(centers.shape, generator=generator)
        for centers in (means[source_labels], scale * means[true_labels] + offset)
    )
    return DomainEmbeddings(source, source_labels, target, None, NUM_CLASSES), true_labels, offset


def make_supervised_embeddings():
    """Return embeddings with an unknown class, a few target labels and a zero-shot classifier."""
    embeddings, true_labels, _ = make_domains(BALANCED, offset_scale=0.5)
    zero_shot = ZeroShotClassifier.from_head(
        torch.eye(NUM_CLASSES + 1, FEATURE_DIM), torch.zeros(NUM_CLASSES + 1)
    )
    supervision = TargetSupervision(true_labels.where(torch.arange(200) % 20 == 0, -1), True, zero_shot)
    return embeddings._replace(num_classes=NUM_CLASSES + 1, supervision=supervision)


def assert_same_solution(actual, expected):
    for name in (
        "offset",
        "probabilities",
        "unsupervised_probabilities",
        "unknown_probability",
        "kernel_features",
    ):
        assert torch.equal(getattr(actual, name), getattr(expected, name)), name


@given(
    st.integers(0, 1000),
    st.sampled_from([BALANCED, (150, 30, 10, 5, 5), (90, 90, 0, 0, 0), (200, 0, 0, 0, 0)]),
)
def test_solver_finds_no_offset_under_label_shift_alone(seed, counts):
    embeddings, true_labels, _ = make_domains(counts, seed)
    pseudo_labels = solve_pseudo_labels(embeddings)
    assert (pseudo_labels.classes == true_labels).float().mean() > 0.95
    assert pseudo_labels.offset.norm() < 1.8  # A class mean has a norm of about 5.7.


@pytest.mark.parametrize("counts", [BALANCED, (120, 40, 20, 10, 10), (70, 70, 70, 0, 0)])
def test_solver_finds_the_offset_under_any_label_shift(counts):
    results = []
    for seed in range(8):
        embeddings, true_labels, offset = make_domains(counts, seed, offset_scale=4.0, scale=0.7)
        source_only = LogisticRegression().fit(embeddings.source, embeddings.source_labels)
        pseudo_labels = solve_pseudo_labels(embeddings)
        mean_difference = embeddings.target.mean(0) - embeddings.source.mean(0)
        results.append(
            [
                (pseudo_labels.classes == true_labels).float().mean(),
                source_only.score(embeddings.target, true_labels),
                (pseudo_labels.offset - offset).norm(),
                (mean_difference - offset).norm(),
            ]
        )
    accuracy, source_only_accuracy, offset_error, mean_difference_error = torch.tensor(results).T
    assert accuracy.min() > 0.8 and accuracy.mean() > source_only_accuracy.mean() + 0.2
    assert offset_error.mean() < (1.05 if counts == BALANCED else 0.75) * mean_difference_error.mean()


def test_solver_has_low_confidence_on_a_target_without_clusters():
    clustered, unclustered = (
        solve_pseudo_labels(make_domains(BALANCED, scale=scale)[0]) for scale in (1.0, 0.0)
    )
    assert (unclustered.confidence > 0.8).float().mean() < 0.05
    assert (clustered.confidence > 0.8).float().mean() > 0.95


@pytest.mark.parametrize("indices", [[0], [0, 0, 0], [0, 1]])
def test_solver_accepts_one_source_sample_per_class_and_a_tiny_target(indices):
    source, labels, target, *_ = make_domains((1,) * 5)[0]
    pseudo_labels = solve_pseudo_labels(
        DomainEmbeddings(source[:NUM_CLASSES], labels[:NUM_CLASSES], target[indices], None, NUM_CLASSES)
    )
    assert pseudo_labels.offset.isfinite().all() and (pseudo_labels.confidence >= 1 / NUM_CLASSES).all()


@pytest.mark.parametrize("seed", range(4))
def test_solver_keeps_a_shifted_single_class_target_in_its_class(seed):
    embeddings, true_labels, _ = make_domains((60, 0, 0, 0, 0), seed)
    means = torch.stack(
        [embeddings.source[embeddings.source_labels == k].mean(0) for k in range(NUM_CLASSES)]
    )
    direction = torch.randn(FEATURE_DIM, generator=torch.Generator().manual_seed(seed + 100))
    orthogonal_offset = 6 * (direction - direction @ torch.linalg.pinv(means) @ means)
    pseudo_labels = solve_pseudo_labels(embeddings._replace(target=embeddings.target + orthogonal_offset))
    assert (pseudo_labels.classes == true_labels).float().mean() > 0.7


def test_linear_probe_matches_class_balanced_logistic_regression():
    embeddings = make_domains((1,) * 5)[0]
    source, labels = embeddings.source[:133] / 3, embeddings.source_labels[:133]
    probe = SourceLinearProbe.fit(source, labels)
    alpha = 2 * PSEUDO_LABEL_HYPERPARAMETERS.probe_weight_decay * len(source)
    oracle = LogisticRegression(alpha=alpha, class_weight="balanced", tol=1e-8).fit(source, labels)
    probabilities = ((source - probe.center) @ probe.weights + probe.bias).softmax(1)
    assert probabilities.numpy() == pytest.approx(oracle.predict_proba(source), abs=2e-3)


@pytest.mark.parametrize("price", [0.0, 0.5])
def test_assign_classes_subtracts_the_price_from_an_overrepresented_class(price):
    logits = torch.randn(300, 3) + torch.tensor([3.0, 0, 0])
    expected = (logits - torch.tensor([price, 0, 0])).softmax(1)
    solver = PseudoLabelSolver(critic_weight=price / PSEUDO_LABEL_HYPERPARAMETERS.budget_price)
    assert torch.allclose(solver.assign_classes(logits), expected, atol=5e-3)


@pytest.mark.parametrize("scale", [0.3, 3.0])
def test_assign_classes_is_continuous_where_the_budget_becomes_unlimited(scale):
    logits = scale * torch.randn(300, 6, generator=torch.Generator().manual_seed(0)) + torch.linspace(0, 1, 6)
    expected, actual = (PseudoLabelSolver(beta=beta).assign_classes(logits) for beta in (0.99, 1.0))
    assert torch.allclose(actual, expected, atol=5e-3)


def test_solve_single_chunk_returns_a_previous_solution_that_equals_a_new_one():
    previous = solve_pseudo_labels(make_supervised_embeddings()).last_chunk
    assert PseudoLabelSolver().solve_single_chunk(make_supervised_embeddings(), previous) is previous
    assert_same_solution(previous, PseudoLabelSolver().solve_single_chunk(make_supervised_embeddings()))


@pytest.mark.parametrize(
    "changed",
    ["solver", "source", "source_labels", "target", "target_labels", "has_unknown_class", "zero_shot"],
)
def test_solve_single_chunk_refits_the_stages_whose_inputs_changed(changed):
    embeddings, solver = make_supervised_embeddings(), PseudoLabelSolver()
    previous = solver(embeddings).last_chunk
    if changed == "solver":
        solver = PseudoLabelSolver(lift=1.0)
    elif changed in DomainEmbeddings._fields:
        embeddings = embeddings._replace(**{changed: getattr(embeddings, changed).roll(1, 0)})
    else:
        default = TargetSupervision._field_defaults[changed]
        embeddings = embeddings._replace(supervision=embeddings.supervision._replace(**{changed: default}))
    solution = solver.solve_single_chunk(embeddings, previous)
    assert solution is not previous
    assert (solution.probe is previous.probe) == (changed not in ("source", "source_labels"))
    assert_same_solution(solution, solver.solve_single_chunk(embeddings))


@pytest.mark.parametrize("stage", ["predict_unknown_probability", "compute_kernel_features"])
def test_chunk_pseudo_labels_computes_each_stage_once(monkeypatch, stage):
    spy = Mock(wraps=getattr(solver_module, stage))
    monkeypatch.setattr(solver_module, stage, spy)
    solution = solve_pseudo_labels(make_supervised_embeddings()).last_chunk
    assert len(solution.unknown_probability) == len(solution.kernel_features) == 200
    assert spy.call_count == 1
