"""Runs the jobs of an ``experiment=`` sweep that results/NAME.csv lacks, and prints its table.

python scripts/tables.py digits                       # what `mada train -m experiment=digits` runs
python scripts/tables.py digits method=mada seed=4,5  # other values of the swept settings
python scripts/tables.py digits --show                # run nothing
"""

import argparse
import re
import time
from itertools import product
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

import yaml
from jobs import run_training_job
from records import append_result, format_table, read_results

from mada.api import CONFIG_DIRECTORY

TARGET_METRICS = ("balanced_accuracy", "accuracy", "worst_class_accuracy", "calibration_error", "share_error")
LABEL_FREE_METRICS = (
    "source_accuracy",
    "weighted_source_accuracy",
    "estimated_accuracy",
    "effective_classes",
    "neighbour_agreement",
    "class_agreement",
)
FINAL_STEP_ONLY = ("trainer.eval_every=1000000", "trainer.checkpoint_every=1000000")


def measure_job(overrides: list[str]) -> dict[str, float]:
    start_time = time.perf_counter()
    with TemporaryDirectory() as directory:
        metrics = run_training_job([*overrides, *FINAL_STEP_ONLY], Path(directory)).metrics
    source_only_metrics = metrics["before_adaptation"] or metrics
    return {
        "seconds": metrics["training_seconds"],
        "total_seconds": time.perf_counter() - start_time,
        **{name: 100 * metrics[f"target_{name}"] for name in TARGET_METRICS},
        **{name: metrics[name] for name in LABEL_FREE_METRICS},
        "agreement_before": source_only_metrics["neighbour_agreement"],
        "changed_predictions": metrics["changed_predictions"] or 0,
        **{f"bound_{name}": value for name, value in metrics["bound"].items()},
    }


def read_sweep_axes(experiment: str) -> dict[str, str]:
    """Map each swept setting of the experiment to its comma-separated values."""
    config = yaml.safe_load((CONFIG_DIRECTORY / "experiment" / f"{experiment}.yaml").read_bytes())
    return {key: str(values) for key, values in config["hydra"]["sweeper"]["params"].items()}


def run_missing_jobs(experiment: str, axes: dict[str, str]) -> None:
    axis_values = [re.findall(r"\[.*?\]|[^,]+", values) for values in axes.values()]  # A list is one value.
    for values in product(*axis_values):
        key = dict(zip(axes, values, strict=True))
        append_result(experiment, key, measure_job, [f"experiment={experiment}", *map("=".join, key.items())])


def print_tables(experiment: str, swept_keys: list[str]) -> None:
    task_keys = [key for key in swept_keys if key.startswith(("data", "task"))]
    setting_keys = [key for key in swept_keys if key not in (*task_keys, "seed")]
    rows = read_results(experiment)
    for row in rows:
        row["setting"] = " ".join(row[key] for key in setting_keys)
        row["task"] = " ".join(row[key][:20] for key in task_keys)
    aggregate = median if experiment in ("digits", "digits_unaugmented") else fmean
    for metric in ("balanced_accuracy", "worst_class_accuracy"):
        print(format_table(rows, "setting", "task", metric, aggregate))
    print(format_table(rows, "setting", "task", "seed", len, 0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("overrides", nargs="*", metavar="KEY=A,B")
    parser.add_argument("--show", action="store_true")
    arguments = parser.parse_args()
    axes = read_sweep_axes(arguments.name)
    overridden_axes = dict(override.split("=", 1) for override in arguments.overrides)
    if unknown_keys := overridden_axes.keys() - axes.keys():
        parser.error(f"{arguments.name} does not sweep {', '.join(unknown_keys)}")
    if not arguments.show:
        run_missing_jobs(arguments.name, axes | overridden_axes)
    print_tables(arguments.name, list(axes))
