"""End-to-end time from two image directories to labels: mada's commands, interleaved with timm_sklearn.py.

python scripts/commands.py time KIND SOURCE TARGET   # directories of class directories; use an idle machine
python scripts/commands.py warm KIND SOURCE TARGET   # five runs of mada alone, on a full cache
python scripts/commands.py suite                     # timm_sklearn.py's accuracy on the shift suite

KIND names the hardware. `avx2` also restricts the libraries to AVX2, as on a processor without bf16.
"""

import csv
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from numpy.typing import NDArray
from records import append_result, format_table, read_results
from sklearn.metrics import recall_score
from suite import SUITE_TASKS, BenchmarkTask, list_classes, list_images

AVX2_ENVIRONMENT = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}


def run_python(
    hardware: str, predictions_path: Path, *arguments: object, cache_directory: Path | None = None
) -> dict[str, float]:
    """Run Python with ``arguments``, and return the accuracy of the CSV file that it writes."""
    environment = os.environ | (AVX2_ENVIRONMENT if hardware == "avx2" else {})
    if cache_directory:
        environment["MADA_CACHE"] = str(cache_directory)
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    rows = csv.DictReader(predictions_path.read_text("utf-8").splitlines())
    return {"accuracy": 100 * fmean(row["label"] == Path(row["path"]).parent.name for row in rows)}


def run_training(
    hardware: str, source: str, target: str, run_directory: Path, cache_directory: Path | None = None
) -> dict[str, float]:
    arguments = (
        "-m",
        "mada",
        "train",
        f"data.source={source}",
        f"data.target={target}",
        f"out={run_directory}",
    )
    return run_python(
        hardware, run_directory / "predictions.csv", *arguments, cache_directory=cache_directory
    )


def format_case_name(hardware: str, source: str, target: str) -> str:
    domains = (Path(directory.rstrip("/").removesuffix("/images")).name for directory in (source, target))
    return f"{'→'.join(domains)}, {hardware}"


def benchmark_commands(hardware: str, source: str, target: str) -> None:
    case_name = format_case_name(hardware, source, target)
    with TemporaryDirectory() as directory:
        work_directory = Path(directory)
        output_path, cache_directory = work_directory / "labels.csv", work_directory / "cache"
        baseline_script = Path(__file__).with_name("timm_sklearn.py")
        run_command = partial(run_python, hardware, output_path)
        run_baseline = partial(run_command, baseline_script, work_directory / "head.pkl", target, output_path)
        predict_arguments = "predict", work_directory / "cold", target, "--out", output_path, "--overwrite"
        run_prediction = partial(run_command, "-m", "mada", *predict_arguments)
        train_into = partial(run_training, hardware, source, target, cache_directory=cache_directory)

        def run_cold_prediction() -> dict[str, float]:
            cache_directory.rename(work_directory / "stale_cache")
            return run_prediction()

        for command, measure in {
            "train, cold": partial(train_into, work_directory / "cold"),
            "timm, train": partial(run_baseline, source),
            "train, warm": partial(train_into, work_directory / "warm"),
            "predict, warm": run_prediction,
            "predict, cold": run_cold_prediction,
            "timm, predict": run_baseline,
        }.items():
            append_result("commands", {"case": case_name, "command": command}, measure)
    for column in ("seconds", "accuracy"):
        print(format_table(read_results("commands"), "command", "case", column))


def benchmark_warm_training(hardware: str, source: str, target: str) -> None:
    with TemporaryDirectory() as directory:
        run_training(hardware, source, target, Path(directory, "first"))
        for repetition in range(1, 6):
            key = {
                "case": format_case_name(hardware, source, target),
                "command": f"train, warm, {repetition}",
            }
            run_directory = Path(directory, str(repetition))
            append_result("commands", key, run_training, hardware, source, target, run_directory)


def benchmark_baseline_on_suite() -> None:
    from timm_sklearn import create_head, embed_images

    @cache
    def embed_domain(domain: str) -> NDArray:
        return embed_images(list(map(Path, list_images(domain)))).numpy()

    def measure_task(task: BenchmarkTask) -> dict[str, float]:
        head = create_head().fit(embed_domain(task.source), list(list_images(task.source).values()))
        scored_classes = list_classes(task.target)[:: 2 if task.variant == "half" else 1]
        true_labels = list(list_images(task.target).values())
        predictions = head.predict(embed_domain(task.target))
        recall = recall_score(true_labels, predictions, labels=scored_classes, average="macro")
        return {"balanced_accuracy": 100 * recall}

    for task in SUITE_TASKS:
        append_result("timm_suite", {"task": task}, measure_task, task)
    print(f"Mean {fmean(float(row['balanced_accuracy']) for row in read_results('timm_suite')):.1f}")


BENCHMARKS = {
    "time": benchmark_commands,
    "warm": benchmark_warm_training,
    "suite": benchmark_baseline_on_suite,
}

if __name__ == "__main__":
    BENCHMARKS[sys.argv[1]](*sys.argv[2:])
