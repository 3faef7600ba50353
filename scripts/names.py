"""`model=siglip`: the accuracy with class names added to a source, and with class names alone.

python scripts/names.py [SEED ...]   # needs $MADA_DATA and the clip extra

`shuffled` describes each class by the next one's name, and `meaningless` by x0, x1 and so on.
`no names` gives every class the same description. `zero-shot` predicts the name nearest to each image.
Those four run on seed 1 only.
"""

import sys
from functools import lru_cache
from itertools import product

import numpy as np
from records import append_result, format_table, read_results
from sklearn.metrics import recall_score
from suite import OFFICE_TASKS, SUITE_TASKS, BenchmarkTask, get_scores, list_classes, list_images, parse_seeds

import mada
from mada.data.readers import parse_class_names
from mada.models import embed_sentences


@lru_cache(maxsize=1)  # `zero-shot` reuses the model of the preceding `names alone` run.
def fit_without_source(task: BenchmarkTask, seed: int) -> mada.Predictor:
    return task.fit(seed, {"data.names": list_classes(task.source)}, source=None, model="siglip")


def measure_zero_shot(task: BenchmarkTask, seed: int) -> dict[str, float]:
    class_names, predictor = list_classes(task.source), fit_without_source(task, seed)
    images = list_images(task.target, class_names[::2] if task.variant == "half" else None)
    prompts = list(map(parse_class_names(None).format_prompt, class_names))
    text_embeddings = embed_sentences(predictor.model.architecture.backbone, None, prompts)
    similarities = predictor.embeddings(list(images)) @ text_embeddings.numpy().T
    predictions, true_labels = np.array(class_names)[similarities.argmax(1)], list(images.values())
    recall = recall_score(true_labels, predictions, labels=sorted(set(true_labels)), average="macro")
    return {
        "balanced_accuracy": 100 * recall,
        "accuracy": 100 * (predictions == true_labels).mean(),
        "estimate": np.nan,
    }


def measure_method(task: BenchmarkTask, seed: int, method: str) -> dict[str, float]:
    if method == "names alone":
        return get_scores(fit_without_source(task, seed))
    if method == "zero-shot":
        return measure_zero_shot(task, seed)
    class_names = list_classes(task.source)
    descriptions = {
        "shuffled": [*class_names[1:], class_names[0]],
        "meaningless": [f"x{index}" for index in range(len(class_names))],
        "no names": ["thing"] * len(class_names),
    }.get(method)
    settings = {"data.names": dict(zip(class_names, descriptions, strict=True))} if descriptions else {}
    return get_scores(task.fit(seed, settings, model="siglip"))


if __name__ == "__main__":
    for seed, task in product(parse_seeds(sys.argv[1:]), SUITE_TASKS + OFFICE_TASKS):
        methods = ["source and names"]
        if task in SUITE_TASKS:
            methods.append("names alone")
        if task in SUITE_TASKS and seed == 1:
            methods += ["zero-shot", "no names", "shuffled", "meaningless"]
        for method in methods:
            key = {"seed": seed, "task": task, "method": method}
            append_result("names", key, measure_method, task, seed, method)
    print(format_table(read_results("names"), "task", "method", "balanced_accuracy"))
