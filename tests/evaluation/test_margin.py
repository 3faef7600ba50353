"""The results of the MADAOT paper, on random finite hypothesis classes."""

import numpy as np
import ot
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import solve_min_max_lp

from mada.evaluation.margin import (
    ideal_joint_error,
    margin_bound,
    margin_discrepancy,
    margin_violation_rate,
    ramp_loss,
)

seeds, widths = st.integers(0, 10_000), st.floats(0.01, 0.45)
LIPSCHITZ_CONSTANT = 3


def generate_domains(seed):
    """Yield each domain's points, labels, and scores under six hypotheses, of which the first is accurate."""
    rng = np.random.default_rng(seed)
    angles = np.append(0, rng.uniform(0, 2 * np.pi, 5))
    for shift in (0, 0.1):
        labels = rng.choice([-1, 1], 8)
        points = np.c_[labels, 0 * labels] + rng.normal(shift, 0.3, (8, 2))
        yield points, labels, np.tanh(LIPSCHITZ_CONSTANT * points @ [np.cos(angles), np.sin(angles)])


@given(st.floats(-2, 2), widths, widths)
def test_ramp_loss_satisfies_equation_1(margin, rho, beta):
    margins = np.array([margin, rho, rho + beta / 4, rho + beta])
    losses = ramp_loss(margins, rho, beta)
    assert losses[1:] == pytest.approx([1, 0.75, 0])
    assert np.array_equal(ramp_loss(margins, rho, 0), margins < rho)
    assert (ramp_loss(margins, rho, 0) <= losses).all()
    assert (losses <= ramp_loss(margins, rho + beta, 0) + 1e-12).all()


@given(seeds, widths, widths)
def test_margin_bound_satisfies_theorem_1_and_propositions_1_to_3(seed, rho, beta):
    (source, source_labels, source_critics), (target, target_labels, target_critics) = generate_domains(seed)
    joint_error = ideal_joint_error(source_critics, source_labels, target_critics, target_labels, alpha=0.95)
    for source_scores, target_scores in zip(source_critics.T[:3], target_critics.T[:3], strict=True):
        scores = source_scores, source_critics, target_scores, target_critics
        discrepancy = margin_discrepancy(*scores, rho=rho, beta=beta)
        bound = margin_bound(*scores, source_labels, rho=rho, beta=beta, alpha=0.95)
        target_violation = margin_violation_rate(target_scores, target_labels, rho)
        assert bound.source_violation == (source_labels * source_scores < (rho + beta) / 0.95).mean()
        assert target_violation <= bound.source_violation + discrepancy + joint_error + 1e-12
        assert discrepancy <= bound.alignment + 1e-9
        optimum = solve_min_max_lp(
            source_scores[:, None] * source_critics,
            target_scores[:, None] * target_critics,
            np.full(8, 1 / 8),
        )
        assert beta * bound.alignment == pytest.approx(optimum, rel=2e-4)
        assert optimum <= 2 * LIPSCHITZ_CONSTANT * ot.emd2([], [], ot.dist(source, target, "euclidean"))


def test_margin_violation_rate_rejects_labels_other_than_signs():
    with pytest.raises(ValueError, match="−1 or 1"):
        margin_violation_rate([0.5, 0.1], [0, 1])


def test_margin_discrepancy_rejects_scores_out_of_range():
    with pytest.raises(ValueError, match="values in"):
        margin_discrepancy([2.0], [[1.0]], [1.0], [[1.0]], rho=0.1, beta=0.1)


def test_margin_discrepancy_rejects_mismatched_shapes():
    with pytest.raises(ValueError, match=r"got \(2,\) and \(1, 1\)"):
        margin_discrepancy([1.0, 1.0], [[1.0]], [1.0], [[1.0]], rho=0.1, beta=0.1)


def test_margin_bound_rejects_alpha_below_rho_plus_beta():
    with pytest.raises(ValueError, match="alpha"):
        margin_bound([1.0], [[1.0]], [1.0], [[1.0]], [1], rho=0.3, beta=0.3, alpha=0.5)
