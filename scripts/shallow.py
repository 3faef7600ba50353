"""The estimators compared with a linear SVM and skada's methods, on the feature sets in $MADA_DATA.

python scripts/shallow.py reviews    # MADAOT on the 12 Amazon review tasks
python scripts/shallow.py surf       # RelaxedOTClassifier on the 12 Office-Caltech SURF tasks
"""

import argparse
import os
import resource
import warnings
from collections.abc import Callable
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import skada
from numpy.typing import NDArray
from records import append_result, format_table, read_results
from scipy import sparse
from scipy.io import loadmat
from sklearn.datasets import load_svmlight_file
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import normalize, scale
from sklearn.svm import LinearSVC

from mada.data.datasets import sample_long_tail
from mada.estimators import MADAOT, RelaxedOTClassifier

SOURCE_ONLY = "linear SVM, source only"
EstimatorFactory = Callable[[], Any]


class FeatureTask(NamedTuple):
    """Dense or sparse feature matrices: a labeled source, an unlabeled target, and a labeled test set."""

    source: Any
    source_labels: NDArray
    target: Any
    test: Any
    test_labels: NDArray


def list_skada_baselines(n_components: int) -> dict[str, EstimatorFactory]:
    return {
        "skada CORAL": lambda: skada.CORAL(LinearSVC()),
        "skada subspace alignment": lambda: skada.SubspaceAlignment(LinearSVC(), n_components=n_components),
        "skada linear OT": lambda: skada.LinearOTMapping(LinearSVC(), reg=1e-3),
    }


def format_task_name(source_domain: str, target_domain: str) -> str:
    return f"{source_domain[0]}→{target_domain[0]}".upper()


def measure_method(method: str, create_estimator: EstimatorFactory, task: FeatureTask) -> dict[str, float]:
    source, source_labels, target, test, test_labels = task
    if method == SOURCE_ONLY:
        estimator = create_estimator().fit(source, source_labels)
    else:
        stacked = sparse.vstack([source, target]) if sparse.issparse(source) else np.r_[source, target]
        labels = np.r_[source_labels, np.full(target.shape[0], -1)]
        domains = np.repeat([1, -2], [source.shape[0], target.shape[0]])
        # skada's methods need dense input, and invert covariance matrices.
        if method.startswith("skada") and sparse.issparse(source):
            projection = TruncatedSVD(500, n_iter=2, random_state=0)
            stacked, test = projection.fit_transform(stacked), projection.transform(test)
        estimator = create_estimator().fit(stacked, labels, sample_domain=domains)
    accuracy = balanced_accuracy_score(test_labels, estimator.predict(test))
    return {"accuracy": 100 * accuracy, "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def benchmark_reviews(directory: Path) -> None:
    """Fit tf-idf on both training sets, and score on the target's test set."""

    def load_split(name: str) -> tuple[Any, NDArray]:
        counts, labels = load_svmlight_file(directory / f"{name}.svmlight", n_features=5000, zero_based=True)
        return counts, (labels > 0).astype(int)

    methods = {SOURCE_ONLY: LinearSVC, **list_skada_baselines(200), "MADAOT": partial(MADAOT, "linear")}
    for source_domain, target_domain in permutations(["books", "dvd", "electronics", "kitchen"], 2):
        source, source_labels = load_split(f"{source_domain}_train")
        target, _ = load_split(f"{target_domain}_train")
        test, test_labels = load_split(f"{target_domain}_test")
        apply_tfidf = TfidfTransformer().fit(sparse.vstack([source, target])).transform
        task = FeatureTask(
            apply_tfidf(source), source_labels, apply_tfidf(target), apply_tfidf(test), test_labels
        )
        for method, create_estimator in methods.items():
            key = {"task": format_task_name(source_domain, target_domain), "method": method}
            append_result("reviews", key, measure_method, method, create_estimator, task)
    rows = read_results("reviews")
    mean_rows = [row | {"task": "mean"} for row in rows]
    for column in ("accuracy", "seconds"):
        print(format_table(rows + mean_rows, "task", "method", column))


def benchmark_surf(directory: Path) -> None:
    """Use square-root histograms, standardized per domain and L2-normalized. Score on every target image."""

    def load_domain(name: str) -> tuple[NDArray, NDArray]:
        content = loadmat(directory / f"{name}_SURF_L10.mat")
        return np.sqrt(normalize(content["fts"].astype(float), "l1")), content["labels"].ravel().astype(int)

    methods = {
        SOURCE_ONLY: LinearSVC,
        **list_skada_baselines(30),
        "skada entropic OT": lambda: skada.EntropicOTMapping(LinearSVC(), reg_e=0.05),
        **{
            f"RelaxedOTClassifier, {relaxation}": partial(RelaxedOTClassifier, 0.25, relaxation, reg=0.5)
            for relaxation in ("none", "global", "per_class")
        },
    }
    for source_domain, target_domain in permutations(["amazon", "Caltech10", "dslr", "webcam"], 2):
        (source, source_labels), (target, target_labels) = (
            load_domain(source_domain),
            load_domain(target_domain),
        )
        for shift in (0, 1):
            indices = sample_long_tail(target_labels, shift, np.random.default_rng(1))
            test = normalize((target - target[indices].mean(0)) / target.std(0).clip(1e-9))
            task = FeatureTask(normalize(scale(source)), source_labels, test[indices], test, target_labels)
            for method, create_estimator in methods.items():
                key = {
                    "task": format_task_name(source_domain, target_domain),
                    "shift": shift,
                    "method": method,
                }
                append_result("surf", key, measure_method, method, create_estimator, task)
    for column in ("accuracy", "seconds"):
        print(format_table(read_results("surf"), "method", "shift", column, digits=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["reviews", "surf"])
    benchmark, data_directory = parser.parse_args().benchmark, Path(os.environ["MADA_DATA"])
    warnings.simplefilter("ignore", FutureWarning)  # skada uses deprecated scikit-learn interfaces.
    if benchmark == "reviews":
        benchmark_reviews(data_directory / "amazon_reviews")
    else:
        benchmark_surf(data_directory / "office_caltech_surf")
