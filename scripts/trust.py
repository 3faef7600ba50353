"""The quality of a run's label-free assessment: its accuracy estimate, confidence, verdict and ranking.

python scripts/trust.py frozen   # the shift suite and Office-31's four hard tasks, from $MADA_DATA
python scripts/trust.py scratch  # Kannada and USPS→MNIST, for 1,500 steps
python scripts/trust.py          # run nothing

The line from the ensemble's vote margin (the column `support`) to an accuracy is fitted again here, with the
evaluated task family held out.
"""

import argparse
import csv
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
import ot
from jobs import run_training_job
from records import append_result, read_results
from scipy.optimize import minimize
from sklearn.metrics import roc_auc_score
from suite import FAMILIES

from mada.api import JobResult, list_presets
from mada.assessment import AssessmentHyperparameters, decide_verdict, estimate_accuracy

DOMAIN_TO_FAMILY = {domain: family for family, domains in FAMILIES.items() for domain in domains}
OFFICE_PAIRS = [("amazon", "webcam"), ("amazon", "dslr"), ("webcam", "amazon"), ("dslr", "amazon")]
# For each part, a mapping from a task's overrides to its family.
TASKS = {
    "frozen": {
        f"task={name}": DOMAIN_TO_FAMILY[source]
        for name in list_presets("task")
        if (source := name.split("_")[0]) in DOMAIN_TO_FAMILY
    }
    | {
        f"data=office31 data.source={source} data.target={target}": "office"
        for source, target in OFFICE_PAIRS
    },
    "scratch": {
        "experiment=kannada trainer.steps=1500": "digits",
        "data=usps_mnist data.shift=2 trainer.steps=1500": "digits",
    },
}
KEY_COLUMNS = ("family", "task", "method")


def compute_baseline_estimates(job: JobResult) -> dict[str, float]:
    """Estimate the accuracy by the mean softmax, ATC (Garg et al., 2022) and COT (Lu et al., 2023).

    ATC's threshold is set on the source's training images.
    """
    embeddings, network = job.results.labeled_embeddings.embeddings, job.classifier.network.eval()
    source_logits = network.classify_embeddings(embeddings.source, len(embeddings.source))[1]
    source_probabilities = source_logits.detach().softmax(1)
    source_error = (source_probabilities.argmax(1) != embeddings.source_labels).float().mean().item()
    threshold = np.quantile(source_probabilities.amax(1), source_error)
    target_probabilities = embeddings.scores.double().numpy()
    source_shares = job.metrics["source_class_shares"]
    return {
        "softmax": target_probabilities.max(1).mean(),
        "atc": (target_probabilities.max(1) >= threshold).mean(),
        "cot": 1 - ot.emd2([], np.array(source_shares) / sum(source_shares), 1 - target_probabilities),
    }


def measure_job(overrides: list[str]) -> dict[str, float]:
    with TemporaryDirectory() as directory:
        job = run_training_job([*overrides, "trainer.eval_every=1000000"], Path(directory))
        predictions = list(csv.DictReader(Path(directory, "predictions.csv").read_text("utf-8").splitlines()))
    metrics, task = job.metrics, job.inputs.task
    is_correct = [
        row["label"] == task.classes[label]
        for row, label in zip(predictions, task.target.labels, strict=True)
    ]
    confidences = [float(row["confidence"]) for row in predictions]
    return {
        "classes": len(task.classes),
        "accuracy": metrics["target_accuracy"],
        "support": metrics["support"],
        "source_only_accuracy": metrics["source_only"]["target_accuracy"],
        "source_only_support": metrics["source_only"]["support"],
        "calibration_error": metrics["target_calibration_error"],
        "auroc": roc_auc_score(is_correct, confidences)
        if any(is_correct) and not all(is_correct)
        else np.nan,
        **compute_baseline_estimates(job),
    }


def fit_estimator(training_rows: list[dict]) -> AssessmentHyperparameters:
    """Fit the estimator's slope and intercept by minimizing the mean absolute error."""

    def to_hyperparameters(coefficients: Sequence[float]) -> AssessmentHyperparameters:
        return AssessmentHyperparameters(accuracy_slope=coefficients[0], accuracy_intercept=coefficients[1])

    def compute_error(coefficients: Sequence[float]) -> float:
        hyperparameters = to_hyperparameters(coefficients)
        return fmean(
            abs(estimate_accuracy(row["support"], row["classes"], hyperparameters).value - row["accuracy"])
            for row in training_rows
        )

    defaults = AssessmentHyperparameters()
    initial = [defaults.accuracy_slope, defaults.accuracy_intercept]
    return to_hyperparameters(minimize(compute_error, initial, method="Nelder-Mead").x.tolist())


def add_held_out_estimates(rows: list[dict]) -> None:
    """Add each row's estimate, interval, verdict and gain, with an estimator fitted on the other families."""
    estimators = {
        family: fit_estimator([row for row in rows if row["family"] != family])
        for family in {row["family"] for row in rows}
    }
    for row in rows:
        vote_margin, num_classes = row["support"], row["classes"]
        estimate, low, high = estimate_accuracy(vote_margin, num_classes, estimators[row["family"]])
        verdict = decide_verdict(vote_margin, row["source_only_support"], estimate, num_classes)
        gain = row["accuracy"] - row["source_only_accuracy"]
        row.update(estimate=estimate, low=low, high=high, verdict=verdict, gain=gain)


def print_summary(title: str, rows: list[dict]) -> None:
    print(f"\n{title}: {len(rows)} runs")
    for column in ("estimate", "softmax", "atc", "cot"):
        print(f"  error of {column}: {100 * fmean(abs(row[column] - row['accuracy']) for row in rows):.1f}")
    print(f"  covered: {sum(row['low'] <= row['accuracy'] <= row['high'] for row in rows)}")
    print(f"  calibration error: {100 * fmean(row['calibration_error'] for row in rows):.1f}")
    print(f"  AUROC: {np.nanmean([row['auroc'] for row in rows]):.3f}")
    near_chance_rows = [row for row in rows if row["accuracy"] < 1 / row["classes"] + 0.1]
    for description, verdict, subset in [
        ("lost over 2 points", "helped", [row for row in rows if row["gain"] < -0.02]),
        ("gained 5 points", "helped", [row for row in rows if row["gain"] >= 0.05]),
        ("within 10 points of chance", "unreliable", near_chance_rows),
    ]:
        count = sum(row["verdict"] == verdict for row in subset)
        print(f"  {description}: {count} of {len(subset)} are {verdict}")


def compute_selection_regret(rows: list[dict]) -> float:
    """Compute the mean accuracy lost on a suite task by selecting the model with the highest vote margin."""
    candidates = defaultdict(list)
    for row in rows:
        if row["task"].startswith("task="):
            candidates[row["task"]] += [
                (row["support"], row["accuracy"]),
                (row["source_only_support"], row["source_only_accuracy"]),
            ]
    return fmean(max(accuracy for _, accuracy in models) - max(models)[1] for models in candidates.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=TASKS)
    parser.add_argument("--methods", nargs="+", default=["mada", "self_training", "dann"])
    arguments = parser.parse_args()
    for method, (task, family) in product(arguments.methods, TASKS.get(arguments.part, {}).items()):
        key = {"family": family, "task": task, "method": method}
        append_result("trust", key, measure_job, [*task.split(), f"method={method}", "seed=1"])
    rows = [
        {column: value if column in KEY_COLUMNS else float(value) for column, value in row.items()}
        for row in read_results("trust")
    ]
    add_held_out_estimates(rows)
    print_summary("mada", [row for row in rows if row["method"] == "mada"])
    print_summary("all", rows)
    print(f"\nRegret on the suite's sweeps: {100 * compute_selection_regret(rows):.1f}")
