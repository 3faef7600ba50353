"""The text of a run's verdict."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mada.assessment.estimates import Outcome
from mada.data.datasets.benchmarks import BENCHMARKS
from mada.data.task import UNKNOWN

_MAX_NEGLIGIBLE_DOMAIN_GAP = 0.05
_MIN_REPORTED_UNKNOWN_FRACTION = 0.15  # From this fraction on, the text recommends data.unknown=true.
_SATURATED_ACCURACY = 0.9  # From this estimate on, further labels gain little.

_LABELING_ADVICE = "Label the images that `mada suggest RUN` chooses, and train again with data.labelled."
_AUDIT_ADVICE = "label a random sample (`mada suggest RUN --count 50 --audit`) and give it as data.test"
_USE_ADVICE = "Use the predictions."
_HEADLINE_AND_ADVICE: dict[Outcome, tuple[str, str]] = {
    "helped": ("Adaptation likely helped.", f"{_USE_ADVICE} To be sure of their accuracy, {_AUDIT_ADVICE}."),
    "hurt": ("Adaptation likely hurt.", "Train again with method=source_only, and use that run."),
    "unclear": ("It is unclear whether adaptation helped.", f"To measure the accuracy, {_AUDIT_ADVICE}."),
    "not_adapted": ("This run did not adapt.", f"To measure the accuracy, {_AUDIT_ADVICE}."),
    "unreliable": ("These predictions are unreliable.", f"Do not use them. {_LABELING_ADVICE}"),
}


class VerdictText(NamedTuple):
    """A verdict as it is shown to the user.

    Attributes
    ----------
    outcome : {"helped", "hurt", "unclear", "unreliable", "not_adapted"}
    headline : str
    evidence : list of str
        One item per finding.
    advice : str
        The recommended next step.
    """

    outcome: Outcome
    headline: str
    evidence: list[str]
    advice: str


def describe_verdict(metrics: Mapping[str, Any], data_name: str = "folder") -> VerdictText:
    """Build the text of the verdict in ``metrics``, the content of a run's ``metrics.json``.

    The text recommends only settings that the run's ``data.name``, given as ``data_name``, supports.
    """
    supports_test = data_name == "folder"
    supports_labels = supports_test or data_name in BENCHMARKS  # Both data.labelled and data.unknown.
    outcome = metrics["verdict"]
    headline, advice = _HEADLINE_AND_ADVICE[outcome]
    if not supports_labels:
        advice = advice.removesuffix(f" {_LABELING_ADVICE}")
    if (metrics["sampled_images"] or not supports_test) and _AUDIT_ADVICE in advice:
        advice = _USE_ADVICE
    if metrics["estimated_accuracy"] is None:  # A format 1 run.
        evidence = ["This run has no estimate of its accuracy. Train it again for one."]
        return VerdictText(outcome, headline, evidence, advice)
    evidence = [*_describe_estimate(metrics), _describe_domain_gap(metrics)]
    if supports_labels:
        evidence += _describe_supervision(metrics)
    return VerdictText(outcome, headline, evidence, advice)


def _describe_estimate(metrics: Mapping[str, Any]) -> list[str]:
    (low, high), audit_size = metrics["estimated_accuracy_interval"], metrics["sampled_images"]
    basis = f"from {audit_size:,} labelled images" if audit_size else "without labels"
    lines = [
        f"Estimated accuracy {metrics['estimated_accuracy']:.0%}, likely between {low:.0%} and {high:.0%}, "
        f"{basis}. Guessing gives {1 / len(metrics['classes']):.0%}."
    ]
    if source_only := metrics["source_only"]:
        line = f"Adapting changed {metrics['changed_predictions']:.0%} of the labels."
        if not audit_size:  # The source-only estimate is label-free, so it is not comparable with an audit.
            line = (
                f"A model that did not adapt is estimated at {source_only['estimated_accuracy']:.0%}. {line}"
            )
        lines.append(line)
    return lines


def _describe_domain_gap(metrics: Mapping[str, Any]) -> str:
    gap = metrics["domain_gap"]
    line = f"The domain gap is {gap:.2f}, where 0 is the same kind of images and 1 is no overlap."
    return f"{line} The target looks like the source." if gap <= _MAX_NEGLIGIBLE_DOMAIN_GAP else line


def _describe_supervision(metrics: Mapping[str, Any]) -> list[str]:
    """Describe the effect of the target labels, the class names and the open-set detection."""
    lines = []
    if label_metrics := metrics.get("labelled"):
        before, after = label_metrics["estimated_accuracy_without"], label_metrics["estimated_accuracy"]
        forecast = "are likely to pay" if after < _SATURATED_ACCURACY else "are unlikely to gain much"
        lines.append(
            f"Your {label_metrics['images']:,} labels moved the estimate from {before:.0%} to {after:.0%}. "
            f"More {forecast}."
        )
    if trust := metrics.get("name_trust"):
        lines.append(f"The class names were trusted to {sum(trust) / len(trust):.0%}.")
    unknown_fraction = metrics.get("unknown_share", 0)
    if metrics["classes"][-1] == UNKNOWN:
        lines.append(f"{unknown_fraction:.0%} of the target is labelled {UNKNOWN}.")
    elif unknown_fraction >= _MIN_REPORTED_UNKNOWN_FRACTION:
        lines.append(
            f"About {unknown_fraction:.0%} of the target looks like none of the classes. "
            "To set it apart, add data.unknown=true."
        )
    return lines
