import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from mada.assessment.intervals import AuditSample, estimate_audited_accuracy, estimate_class_proportions


@pytest.mark.parametrize("accuracy", [0.6, 0.85])
def test_intervals_have_90_percent_coverage_and_are_narrower_than_wilson_on_the_sample(accuracy):
    rng = np.random.default_rng(0)
    true_labels = rng.choice(5, 3000, p=[0.4, 0.25, 0.15, 0.1, 0.1])
    is_correct = rng.random(3000) < accuracy
    predicted_labels = np.where(is_correct, true_labels, (true_labels + rng.integers(1, 5, 3000)) % 5)
    probabilities = torch.eye(5)[predicted_labels] * 0.7 + 0.06
    expected = [is_correct.mean(), *np.bincount(true_labels) / 3000]
    is_covered, widths = [], []
    for _ in range(200):
        indices = rng.choice(3000, 50, replace=False)
        audit = AuditSample(torch.tensor(true_labels[indices]), torch.tensor(predicted_labels[indices]))
        proportions = estimate_class_proportions(probabilities, audit)
        intervals = [estimate_audited_accuracy(probabilities, audit), *proportions]
        is_covered.append(
            [low <= value <= high for value, (_, low, high) in zip(expected, intervals, strict=True)]
        )
        widths.append(proportions[0].high - proportions[0].low)
    coverage = np.mean(is_covered, 0)
    assert 0.85 <= coverage[0] <= 0.95
    assert 0.85 <= coverage[1:].mean() <= 0.95
    assert np.mean(widths) < np.ptp(binomtest(20, 50).proportion_ci(0.9, "wilson"))
