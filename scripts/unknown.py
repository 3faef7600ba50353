"""`data.unknown=true` on targets with classes that the source lacks, and on targets without such classes.

python scripts/unknown.py [SEED ...]   # needs $MADA_DATA

The score is the H-score or, where no class is unknown, the balanced accuracy with the setting enabled.
The suite runs on seed 1 only.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from records import append_result, format_table, read_results
from suite import (
    OFFICE_TASKS,
    SUITE_TASKS,
    BenchmarkTask,
    list_classes,
    list_images,
    parse_seeds,
    write_label_table,
)

SHARED_CLASSES = [
    "back_pack",
    "bike",
    "calculator",
    "headphones",
    "keyboard",
    "laptop_computer",
    "monitor",
    "mouse",
    "mug",
    "projector",
]
# The indices of the two classes that are removed from the source.
EXCLUDED_PAIRS = {
    BenchmarkTask("photo", "cartoon"): [(5, 6), (0, 1), (2, 3), (3, 4), (2, 5), (0, 6)],
    BenchmarkTask("near", "far"): [(5, 6)],
}


class OpenSetCase(NamedTuple):
    """A task restricted to some classes in each domain. ``None`` keeps all classes."""

    group: str
    task: BenchmarkTask
    source_classes: list[str] | None = None
    target_classes: list[str] | None = None
    split_name: str = ""


def generate_cases() -> Iterator[OpenSetCase]:
    private_classes = [name for name in list_classes("amazon") if name not in SHARED_CLASSES]
    office_splits = {
        "10/10/11": (SHARED_CLASSES + private_classes[:10], SHARED_CLASSES + private_classes[10:]),
        "10/0/21": (SHARED_CLASSES, None),
        "31/0/0": (None, None),
        "10/21/0": (None, SHARED_CLASSES),
    }
    for name, split in office_splits.items():
        yield from (OpenSetCase(f"office {name}", task, *split) for task in OFFICE_TASKS)
    for task, pairs in EXCLUDED_PAIRS.items():
        class_names = list_classes(task.source)
        for pair in pairs:
            source_classes = [name for index, name in enumerate(class_names) if index not in pair]
            split_name = "+".join(class_names[index] for index in pair)
            yield OpenSetCase(f"{task}, two out", task, source_classes, split_name=split_name)
    yield from (OpenSetCase("suite, nothing unknown", task) for task in SUITE_TASKS)


def measure_case(case: OpenSetCase, seed: int) -> dict[str, float]:
    settings = {"data.unknown": True} | ({"data.classes": case.target_classes} if case.target_classes else {})
    with TemporaryDirectory() as directory:
        source_images = list_images(case.task.source, case.source_classes)
        source_table = write_label_table(Path(directory, "source.csv"), source_images)
        metrics = case.task.fit(seed, settings, source=source_table).metrics
    return {
        "score": 100 * metrics.get("target_h_score", metrics["target_balanced_accuracy"]),
        "unknown_share": 100 * metrics["unknown_share"],
    }


if __name__ == "__main__":
    for seed in parse_seeds(sys.argv[1:]):
        for case in generate_cases():
            if seed in (2, 3) and case.group.startswith("suite"):
                continue
            key = {"seed": seed, "group": case.group, "task": case.task, "out": case.split_name}
            append_result("unknown", key, measure_case, case, seed)
    print(format_table([row | {"all": "mean"} for row in read_results("unknown")], "group", "all", "score"))
