"""The gain from a few target labels: two per class and then three more, selected by several strategies.

python scripts/labelling.py [SEED ...]   # needs $MADA_DATA and scikit-activeml

Every method is scored on the images that it left unlabeled. The baselines get mada's embeddings, centered on
each domain's mean. Their logistic regression also gets the source, and the labels have a third of its weight.
"""

import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray
from records import append_result, format_table, read_results
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import KFold, cross_val_predict
from suite import (
    BASE_TASKS,
    BenchmarkTask,
    get_scores,
    list_classes,
    list_images,
    parse_seeds,
    write_label_table,
)

import mada
from mada.report.suggest import suggest

BUDGETS = (2, 5)  # Cumulative labels per class.
STRATEGIES = ("UncertaintySampling", "Badge", "Clue", "TypiClust", "MaxHerding")
create_head = partial(LogisticRegression, C=0.1, class_weight="balanced", max_iter=200)


def get_previous_budget(budget: int) -> int:
    return max((other for other in BUDGETS if other < budget), default=0)


class LabelingTrial:
    """The experiments on one task and seed. Intermediate results are computed lazily and cached.

    A ``selection`` is ``chosen`` for ``mada suggest``, ``random`` for its audit mode, or ``none``.
    """

    def __init__(self, task: BenchmarkTask, seed: int, work_directory: Path) -> None:
        self.task, self.seed, self.work_directory = task, seed, work_directory
        self.path_to_label = list_images(task.target)
        self.true_labels = np.array(list(self.path_to_label.values()))
        self.num_classes = len(list_classes(task.source))
        self.train_model = cache(self._train_model)
        self.select_labels = cache(self._select_labels)
        self.embed_domain = cache(self._embed_domain)
        self.query_indices = cache(self._query_indices)

    def list_methods(self) -> dict[str, Callable[[], dict[str, float]]]:
        """Map each method's name in the result file to the function that measures it."""
        methods = {"no labels": partial(self.measure_mada, "none", 0), "all labels": self.measure_all_labels}
        for budget in BUDGETS:
            for selection in ("chosen", "random"):
                methods[f"{budget} {selection}"] = partial(self.measure_mada, selection, budget)
            methods[f"{budget} labels alone"] = partial(self.measure_labels_alone, budget)
            for strategy in STRATEGIES:
                methods[f"{budget} {strategy}"] = partial(self.measure_baseline, strategy, budget)
        return methods

    def measure_mada(self, selection: str, budget: int) -> dict[str, float]:
        return get_scores(self.train_model(selection, budget))

    def measure_all_labels(self) -> dict[str, float]:
        folds = KFold(5, shuffle=True, random_state=self.seed)
        target = self.embed_domain(self.task.target)
        return self._score_unlabeled(cross_val_predict(create_head(), target, self.true_labels, cv=folds), [])

    def measure_labels_alone(self, budget: int) -> dict[str, float]:
        is_labeled = np.isin(list(self.path_to_label), list(self.select_labels("chosen", budget)))
        target = self.embed_domain(self.task.target)
        head = create_head().fit(target[is_labeled], self.true_labels[is_labeled])
        return self._score_unlabeled(head.predict(target), is_labeled)

    def measure_baseline(self, strategy: str, budget: int) -> dict[str, float]:
        indices = self.query_indices(strategy, budget)
        predictions = self._fit_head(indices).predict(self.embed_domain(self.task.target))
        return self._score_unlabeled(predictions, indices)

    def _get_run_directory(self, selection: str, budget: int) -> Path:
        return self.work_directory / f"{selection}{budget}"

    def _train_model(self, selection: str, budget: int) -> mada.Predictor:
        table = None
        if budget:
            table = write_label_table(
                self.work_directory / "labels.csv", self.select_labels(selection, budget)
            )
        return self.task.fit(self.seed, labelled=table, out=self._get_run_directory(selection, budget))

    def _select_labels(self, selection: str, budget: int) -> dict[str, str]:
        previous_budget = get_previous_budget(budget)
        previous_run = (selection, previous_budget) if previous_budget else ("none", 0)
        self.train_model(*previous_run)
        paths = suggest(
            self._get_run_directory(*previous_run),
            self.work_directory / "ask.csv",
            (budget - previous_budget) * self.num_classes,
            selection == "random",
            self.seed,
        )
        previous_labels = self.select_labels(selection, previous_budget) if previous_budget else {}
        return previous_labels | {path: self.path_to_label[path] for path in paths}

    def _embed_domain(self, domain: str) -> NDArray:
        embeddings = self.train_model("none", 0).embeddings(list(list_images(domain)))
        return embeddings - embeddings.mean(0)

    def _fit_head(self, indices: list[int]) -> LogisticRegression:
        source, target = self.embed_domain(self.task.source), self.embed_domain(self.task.target)
        labels = [*list_images(self.task.source).values(), *self.true_labels[indices]]
        weights = np.r_[np.ones(len(source)), np.full(len(indices), len(source) / 2 / max(1, len(indices)))]
        return create_head().fit(np.r_[source, target[indices]], labels, weights)

    def _query_indices(self, strategy: str, budget: int) -> list[int]:
        from skactiveml import pool
        from skactiveml.classifier import SklearnClassifier

        previous_budget = get_previous_budget(budget)
        indices = self.query_indices(strategy, previous_budget) if previous_budget else []
        known_labels = np.full_like(self.true_labels, "")
        known_labels[indices] = self.true_labels[indices]
        options = {"method": "margin_sampling"} if strategy == "UncertaintySampling" else {}
        sampler = getattr(pool, strategy)(missing_label="", random_state=self.seed, **options)
        query_options = {"batch_size": (budget - previous_budget) * self.num_classes}
        if strategy not in ("TypiClust", "MaxHerding"):
            head = self._fit_head(indices)
            keyword = "estimator" if strategy == "Clue" else "clf"
            classifier = SklearnClassifier(head, classes=head.classes_, missing_label="")
            query_options |= {keyword: classifier, f"fit_{keyword}": False}
        return [*indices, *sampler.query(self.embed_domain(self.task.target), known_labels, **query_options)]

    def _score_unlabeled(self, predictions: NDArray, labeled: NDArray | list[int]) -> dict[str, float]:
        """Score the images other than ``labeled``, which is a mask or a list of indices."""
        true_labels, predictions = np.delete(self.true_labels, labeled), np.delete(predictions, labeled)
        return {
            "balanced_accuracy": 100 * balanced_accuracy_score(true_labels, predictions),
            "accuracy": 100 * (true_labels == predictions).mean(),
            "estimate": np.nan,
        }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for seed, task in product(parse_seeds(sys.argv[1:]), [*BASE_TASKS, BenchmarkTask("webcam", "amazon")]):
        with TemporaryDirectory() as directory:
            for method, measure in LabelingTrial(task, seed, Path(directory)).list_methods().items():
                append_result("labelling", {"seed": seed, "task": task, "method": method}, measure)
    rows = read_results("labelling")
    mean_rows = [row | {"task": "mean"} for row in rows]
    print(format_table(rows + mean_rows, "method", "task", "balanced_accuracy"))
    errors = [
        abs(float(row["estimate"]) - float(row["accuracy"]))
        for row in rows
        if row["method"].endswith("chosen")
    ]
    print(f"With chosen labels, the mean absolute error of the estimated accuracy is {fmean(errors):.1f}.")
