"""The report pages. Each is one HTML file without scripts or external resources."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mada.report.html import encode_image_uri, render_template
from mada.report.plots import encode_figure_uri, plot_embeddings, plot_training_curves
from mada.report.summary import format_accuracy_line, format_run_summary, format_speed_line
from mada.report.sweep import NO_RELIABLE_RUN_MESSAGE, format_sweep_summary, read_sweep
from mada.report.verdict import describe_verdict
from mada.runs.directory import RunDirectory
from mada.runs.formats import flatten_config, read_json
from mada.runs.migrations import migrate_samples
from mada.runs.tensor_file import load_tensors

_MIN_CHANGE_RATIO = 1.5  # Between a class's two proportions, for "grew" or "shrank".
_MIN_VANISHED_RATIO = 10  # Of its source proportion to its target proportion, for "vanished".

_ProportionChange = Literal["grew", "shrank", "vanished"]


class _Thumbnail(NamedTuple):
    uri: str | None  # None for an input that is not an image.
    path: str
    confidence: float | None


@dataclass(frozen=True)
class _ClassSection:
    name: str
    source_proportion: float
    target_proportion: float
    low: float
    high: float
    source_only_proportion: float | None
    thumbnails_by_kind: defaultdict[str, list[_Thumbnail]] = field(default_factory=lambda: defaultdict(list))

    @property
    def change(self) -> _ProportionChange | None:
        """Growth and shrinkage also require that the source proportion is outside the target's interval."""
        source, target = self.source_proportion, self.target_proportion
        if target < source / _MIN_VANISHED_RATIO:
            return "vanished"
        if self.low > source and target > _MIN_CHANGE_RATIO * source:
            return "grew"
        if self.high < source and target < source / _MIN_CHANGE_RATIO:
            return "shrank"
        return None


class _ClusterSection(NamedTuple):
    target_proportion: float
    thumbnails: list[_Thumbnail]


def render_run_page(run_directory: RunDirectory) -> tuple[str, str]:
    """Return the HTML page and the plain-text summary of a finished run."""
    metrics, settings = run_directory.read_metrics(), flatten_config(run_directory.read_config())
    samples, metadata = load_tensors(run_directory.samples)
    classes = _build_class_sections(metrics)
    cluster_proportions = samples["group_shares"].tolist() if "group_shares" in samples else []
    clusters = [_ClusterSection(proportion, []) for proportion in cluster_proportions]
    for image, kind, label, path, confidence in migrate_samples(samples, metadata):
        thumbnails = (
            clusters[label].thumbnails if kind == "group" else classes[label].thumbnails_by_kind[kind]
        )
        thumbnails.append(_Thumbnail(encode_image_uri(image) if image.numel() else None, path, confidence))
    page = render_template(
        "run.html",
        name=run_directory.path.absolute().name,
        verdict=describe_verdict(metrics, settings["data.name"]),
        result_lines=[format_accuracy_line(metrics), format_speed_line(metrics), *metrics["notes"]],
        curves_uri=encode_figure_uri(plot_training_curves(read_json(run_directory.history)["curves"])),
        classes=sorted(classes, key=lambda section: -section.target_proportion),
        clusters=clusters,
        coverage_curve=metrics["kept_accuracy"],
        embeddings_uri=encode_figure_uri(plot_embeddings(samples, metrics["classes"])),
        bound=metrics["bound"],
        settings=settings,
    )
    return page, format_run_summary(metrics, settings["data.name"])


def _build_class_sections(metrics: Mapping[str, Any]) -> list[_ClassSection]:
    proportions, source_only = metrics["target_class_shares"], metrics["source_only"]
    intervals = metrics["target_class_share_intervals"] or [(value, value) for value in proportions]
    source_only_proportions = source_only["target_class_shares"] if source_only else [None] * len(proportions)
    columns = (
        metrics["classes"],
        metrics["source_class_shares"],
        proportions,
        intervals,
        source_only_proportions,
    )
    return [
        _ClassSection(name, source, target, low, high, source_only_proportion)
        for name, source, target, (low, high), source_only_proportion in zip(*columns, strict=True)
    ]


def render_sweep_page(sweep_directory: Path) -> tuple[str, str]:
    """Return the HTML page and the plain-text summary of a sweep."""
    sweep = read_sweep(sweep_directory)
    page = render_template(
        "sweep.html",
        name=sweep_directory.absolute().name,
        sweep=sweep,
        no_reliable_run_message=NO_RELIABLE_RUN_MESSAGE,
    )
    return page, format_sweep_summary(sweep)
