from dataclasses import replace

import pytest

from mada.assessment import AssessmentHyperparameters, decide_verdict, estimate_accuracy


@pytest.mark.parametrize(
    ("vote_margin", "source_only_vote_margin", "expected"),
    [
        (0.7, 0.5, "helped"),
        (0.5, 0.7, "hurt"),
        (0.7, 0.69, "unclear"),
        (0.7, None, "not_adapted"),
        (0.2, 0, "unreliable"),
    ],
)
def test_decide_verdict_compares_vote_margins(vote_margin, source_only_vote_margin, expected):
    accuracy = estimate_accuracy(vote_margin, 7).value
    assert decide_verdict(vote_margin, source_only_vote_margin, accuracy, 7) == expected


def test_estimate_accuracy_uses_the_given_slope_and_intercept():
    hyperparameters = replace(AssessmentHyperparameters(), accuracy_slope=2.0, accuracy_intercept=-1.0)
    # A logit of 0 is halfway between chance and 1.
    assert estimate_accuracy(0.5, 4, hyperparameters).value == pytest.approx((0.25 + 1) / 2)
