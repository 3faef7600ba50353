"""The jobs of a sweep, grouped over seeds and ranked without target labels."""

import shlex
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from mada.assessment.estimates import estimate_accuracy, is_unreliable
from mada.runs.directory import RunDirectory
from mada.runs.errors import RunError
from mada.runs.formats import flatten_config

NO_RELIABLE_RUN_MESSAGE = "No run is reliable. `mada report RUN` gives the advice for one run."
_ACCURACY_COLUMN_TITLES = {
    "target_balanced_accuracy": "balanced accuracy",
    "target_accuracy": "accuracy",
    "target_worst_class_accuracy": "worst class",
}
_TASK_KEYS = {
    f"data.{key}" for key in ("name", "source", "target", "test", "labelled", "unknown", "classes", "shift")
}
_IGNORED_KEYS = {"seed", "data.root", "data.cache"}  # Jobs that differ only in these share a row.


class _Job(NamedTuple):
    directory: RunDirectory
    settings: dict[str, Any]
    metrics: dict[str, Any]


class Ranking(NamedTuple):
    """The settings that were tried on one task. Scores on different tasks are not comparable.

    Attributes
    ----------
    task : str
        The settings that distinguish the task. Empty if the sweep has only one.
    header : list of str
    rows : list of list of str
        One row per combination of settings, the best first.
    commands : list of str
        Shell commands that repeat and use the best run. Empty if that run is unreliable.
    """

    task: str
    header: list[str]
    rows: list[list[str]]
    commands: list[str]


class Sweep(NamedTuple):
    """The result of ``read_sweep``.

    Attributes
    ----------
    rankings : list of Ranking
        One per task.
    failures : list of (str, str)
        The directory name and the error message of each job that did not finish or cannot be read.
    """

    rankings: list[Ranking]
    failures: list[tuple[str, str]]


def read_sweep(path: Path) -> Sweep:
    """Read and rank the runs in the subdirectories of ``path``."""
    directories = [directory for directory in map(RunDirectory, sorted(path.glob("*"))) if directory.is_run]
    if not directories:
        raise RunError(f"{path} is not a run and holds no runs. Pass the output directory of `mada train`.")
    jobs, failures = [], []
    for directory in directories:
        try:
            jobs.append(_read_job(directory))
        except RunError as error:
            failures.append((directory.path.name, str(error)))
    jobs_by_task = _group_jobs(jobs, _TASK_KEYS)
    return Sweep([_rank_jobs(task, task_jobs) for task, task_jobs in jobs_by_task.items()], failures)


def _read_job(directory: RunDirectory) -> _Job:
    if not directory.is_finished:
        raise RunError(
            directory.error.read_text("utf-8").strip() if directory.error.is_file() else "Not finished."
        )
    return _Job(directory, flatten_config(directory.read_config()), directory.read_metrics())


def _group_jobs(jobs: list[_Job], keys: set[str]) -> dict[str, list[_Job]]:
    """Group ``jobs`` by those ``keys`` whose values vary, and name each group by its values."""
    varying_keys = [
        key
        for key in sorted(keys)
        if len({str(job.settings[key]) for job in jobs if key in job.settings}) > 1
    ]
    groups = defaultdict(list)
    for job in jobs:
        group_keys = [
            key for key in varying_keys if key in job.settings and _is_independent_key(key, job, jobs)
        ]
        groups[" ".join(_format_setting(key, job.settings[key]) for key in group_keys)].append(job)
    return groups


def _is_independent_key(key: str, job: _Job, jobs: list[_Job]) -> bool:
    """Return False for a setting whose value follows from the job's method, critic or backbone."""
    selector = "model.backbone" if key.startswith("model.") else f"{key.partition('.')[0]}._target_"
    matching_jobs = [other for other in jobs if other.settings.get(selector) == job.settings.get(selector)]
    return key == selector or len({str(other.settings.get(key)) for other in matching_jobs}) > 1


def _format_setting(key: str, value: Any) -> str:
    if key.endswith("._target_"):  # A built-in method or critic has the name of its module.
        return f"{key.partition('.')[0]}={value.split('.')[-2] if value.startswith('mada.') else value}"
    return f"{key}={value}"


def _rank_jobs(task: str, jobs: list[_Job]) -> Ranking:
    has_estimates = all(job.metrics["estimated_accuracy"] is not None for job in jobs)

    def compute_score(job: _Job) -> float:
        if not has_estimates:
            return job.metrics["confidence"]
        # The stored estimate may come from the labels of data.test, which must not select a run.
        if "label_free_accuracy" in job.metrics:  # Runs of earlier releases lack it.
            return job.metrics["label_free_accuracy"]
        return estimate_accuracy(job.metrics["support"], len(job.metrics["classes"])).value

    def is_unreliable_job(job: _Job) -> bool:
        return has_estimates and is_unreliable(compute_score(job), len(job.metrics["classes"]))

    groups = _group_jobs(jobs, {key for job in jobs for key in job.settings} - _IGNORED_KEYS)
    ranked_names = sorted(groups, key=lambda name: -fmean(map(compute_score, groups[name])))
    accuracy_keys = [key for key in _ACCURACY_COLUMN_TITLES if all(key in job.metrics for job in jobs)]
    header = [
        "rank",
        "settings",
        "runs",
        "estimated accuracy" if has_estimates else "confidence",
        "unreliable",
    ]
    header += [_ACCURACY_COLUMN_TITLES[key] for key in accuracy_keys]
    rows = [
        [
            str(rank),
            name or "(the sweep's settings)",
            str(len(groups[name])),
            _format_percentages([compute_score(job) for job in groups[name]]),
            str(sum(map(is_unreliable_job, groups[name]))),
            *(_format_percentages([job.metrics[key] for job in groups[name]]) for key in accuracy_keys),
        ]
        for rank, name in enumerate(ranked_names, 1)
    ]
    best_job = max(groups[ranked_names[0]], key=compute_score)
    return Ranking(
        task, header, rows, [] if is_unreliable_job(best_job) else _format_commands(best_job.directory)
    )


def _format_percentages(fractions: list[float]) -> str:
    """Format the mean in percent, with the standard deviation if there are several values."""
    percentages = [100 * fraction for fraction in fractions]
    mean = f"{fmean(percentages):.1f}"
    return f"{mean} ± {stdev(percentages):.1f}" if len(percentages) > 1 else mean


def _format_commands(directory: RunDirectory) -> list[str]:
    return [
        shlex.join(["mada", "train", "--config", str(directory.config.absolute())]),
        shlex.join(["mada", "predict", str(directory.path.absolute()), "IMAGES", "--out", "predictions.csv"]),
    ]


def format_sweep_summary(sweep: Sweep) -> str:
    """Format each ranking as a plain-text table, followed by the failed jobs."""
    lines = []
    for ranking in sweep.rankings:
        table = [ranking.header, *ranking.rows]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        if ranking.task:
            lines.append(ranking.task)
        lines += ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in table]
        lines.append("To repeat or use the winner:" if ranking.commands else NO_RELIABLE_RUN_MESSAGE)
        lines += [*(f"  {command}" for command in ranking.commands), ""]
    lines += [f"Failed: {name}: {error}" for name, error in sweep.failures]
    return "\n".join(lines).rstrip()
