"""Adaptation of a saved source-only run without source images: mada, SHOT, and three targets in sequence.

python scripts/source_free.py [SEED ...]   # needs $MADA_DATA

The first target of a chain has every other class, and the second has a long tail.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from records import append_result, format_table, read_results
from suite import BASE_TASKS, OFFICE_TASKS, SUITE_TASKS, BenchmarkTask, get_scores, parse_seeds

# The domain of the first two targets in each task's chain.
INTERMEDIATE_DOMAINS = {task: task.target for task in BASE_TASKS[:4]} | {
    BenchmarkTask("amazon", "webcam"): "dslr",
    BenchmarkTask("webcam", "amazon"): "dslr",
}


def measure_method(task: BenchmarkTask, seed: int, method: str, work_directory: Path) -> dict[str, float]:
    source = work_directory / f"{task.source}.safetensors"  # Only the model file is passed on.
    if not source.exists():
        task._replace(variant="").fit(seed, method="source_only", out=work_directory / task.source)
        (work_directory / task.source / "model.safetensors").rename(source)
    for variant in ("half", "tail") if method == "chain" else ():
        intermediate_task = BenchmarkTask(task.source, INTERMEDIATE_DOMAINS[task], variant)
        run_directory = work_directory / str(intermediate_task)
        intermediate_task.fit(seed, source=source, out=run_directory)
        source = run_directory
    return get_scores(task.fit(seed, source=source, method="shot" if method == "shot" else "mada"))


if __name__ == "__main__":
    for seed in parse_seeds(sys.argv[1:]):
        with TemporaryDirectory() as directory:
            for task in SUITE_TASKS + OFFICE_TASKS:
                for method in ["mada", "shot", "chain"] if task in INTERMEDIATE_DOMAINS else ["mada", "shot"]:
                    key = {"seed": seed, "task": task, "method": method}
                    append_result("source_free", key, measure_method, task, seed, method, Path(directory))
    print(format_table(read_results("source_free"), "task", "method", "balanced_accuracy"))
