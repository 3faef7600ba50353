"""The default run on the shift suite and Office-31, under other devices and precisions.

python scripts/hardware.py int8 [SEED...]   # the backbone in 8 bits, as on a processor without bf16
python scripts/hardware.py cuda [SEED...]
"""

import sys
from itertools import product

from records import append_result, format_table, read_results
from suite import OFFICE_TASKS, SUITE_TASKS, BenchmarkTask, get_scores, parse_seeds

HARDWARE_SETTINGS = {
    "int8": {"trainer.device": "cpu", "trainer.precision": "int8"},
    "cuda": {"trainer.device": "cuda"},
}


def measure_task(task: BenchmarkTask, seed: int, hardware: str) -> dict[str, float]:
    return get_scores(task.fit(seed, HARDWARE_SETTINGS[hardware]))


if __name__ == "__main__":
    hardware, *seed_arguments = sys.argv[1:]
    for seed, task in product(parse_seeds(seed_arguments), SUITE_TASKS + OFFICE_TASKS):
        task_set = "suite" if task in SUITE_TASKS else "office31"
        key = {"hardware": hardware, "set": task_set, "task": task, "seed": seed}
        append_result("hardware", key, measure_task, task, seed, hardware)
    print(format_table(read_results("hardware"), "set", "hardware", "balanced_accuracy"))
