"""The tasks that several benchmarks share, as directories under $MADA_DATA."""

import csv
import os
from collections.abc import Iterable
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

import mada

DATA_DIRECTORY = Path(os.environ.get("MADA_DATA", "."))
FAMILIES = {"styles": ("photo", "cartoon"), "aerial": ("near", "far"), "blood": ("lab1", "lab2")}
OFFICE_DOMAINS = ("amazon", "dslr", "webcam")
DOMAIN_DIRECTORIES = {
    domain: DATA_DIRECTORY / "shifts" / family / domain
    for family, domains in FAMILIES.items()
    for domain in domains
} | {domain: DATA_DIRECTORY / "office31" / domain / "images" for domain in OFFICE_DOMAINS}
DEFAULT_SEEDS = (1, 2, 3)


class BenchmarkTask(NamedTuple):
    """A source and a target domain. ``variant`` is empty, ``tail`` or ``half``, as in the ``task`` group."""

    source: str
    target: str
    variant: str = ""

    def __str__(self) -> str:
        """Return the name that the result files use."""
        return "_".join(filter(None, self))

    def fit(self, seed: int, settings: dict | None = None, **options: Any) -> mada.Predictor:
        """Call ``mada.fit`` on the task. ``options`` are its keyword arguments, ``source`` included."""
        variant_settings = {
            "tail": {"data.shift": 1.5},
            "half": {"data.classes": list_classes(self.target)[::2]},
        }
        domains = {"source": DOMAIN_DIRECTORIES[self.source], "target": DOMAIN_DIRECTORIES[self.target]}
        settings = variant_settings.get(self.variant, {}) | (settings or {})
        return mada.fit(**domains | options, seed=seed, settings=settings, verbose=False)


BASE_TASKS = [BenchmarkTask(*pair) for domains in FAMILIES.values() for pair in permutations(domains)]
SUITE_TASKS = [
    task._replace(variant=variant)
    for task in BASE_TASKS
    for variant in ([""] if task.source in FAMILIES["blood"] else ["", "tail", "half"])
]
OFFICE_TASKS = [BenchmarkTask(*pair) for pair in permutations(OFFICE_DOMAINS, 2)]


def list_classes(domain: str) -> list[str]:
    """Return the domain's class names, sorted."""
    return sorted(path.name for path in DOMAIN_DIRECTORIES[domain].iterdir() if path.is_dir())


def list_images(domain: str, class_names: Iterable[str] | None = None) -> dict[str, str]:
    """Map the path of each image to its class name. All classes are included by default."""
    return {
        str(path): class_name
        for class_name in class_names or list_classes(domain)
        for path in sorted((DOMAIN_DIRECTORIES[domain] / class_name).iterdir())
    }


def write_label_table(path: Path, labels: dict[str, str]) -> Path:
    """Write a CSV file with the columns ``path`` and ``label``, and return its path."""
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label"), *labels.items()])
    return path


def get_scores(predictor: mada.Predictor) -> dict[str, float]:
    """Return the run's true and estimated accuracies, in percent."""
    metrics = predictor.metrics
    return {
        "balanced_accuracy": 100 * metrics["target_balanced_accuracy"],
        "accuracy": 100 * metrics["target_accuracy"],
        "estimate": 100 * metrics["estimated_accuracy"],
    }


def parse_seeds(arguments: list[str]) -> Iterable[int]:
    """Convert command-line arguments to seeds, or return ``DEFAULT_SEEDS`` if there are none."""
    return list(map(int, arguments)) or DEFAULT_SEEDS
