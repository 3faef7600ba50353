"""The plain-text summary of a run. Each function takes the content of ``metrics.json``."""

from collections.abc import Mapping
from typing import Any

from mada.report.verdict import describe_verdict


def format_accuracy_line(metrics: Mapping[str, Any]) -> str:
    """Format the accuracies that were measured with held-out labels."""
    if "target_accuracy" not in metrics:
        return "The target has no labels, so its accuracy is not measured."
    h_score = f" H-score {metrics['target_h_score']:.1%}." if "target_h_score" in metrics else ""
    return (
        f"Target accuracy {metrics['target_accuracy']:.1%}, "
        f"balanced {metrics['target_balanced_accuracy']:.1%}, "
        f"worst class {metrics['target_worst_class_accuracy']:.1%}, on {metrics['scored_images']:,} images."
        f"{h_score}"
    )


def format_speed_line(metrics: Mapping[str, Any]) -> str:
    """Format the training time, the throughput and the source accuracy."""
    return (
        f"{metrics['steps']:,} steps in {metrics['training_seconds']:.0f} s "
        f"({metrics['images_per_second']:,.0f} images a second). "
        f"Source accuracy {metrics['source_accuracy']:.1%}."
    )


def format_run_summary(metrics: Mapping[str, Any], data_name: str = "folder") -> str:
    """Format the speed, the accuracies and the verdict of a run on ``data_name``, one item per line."""
    verdict = describe_verdict(metrics, data_name)
    lines = [format_speed_line(metrics), format_accuracy_line(metrics), *verdict.evidence]
    return "\n".join([*lines, f"{verdict.headline} {verdict.advice}"])
