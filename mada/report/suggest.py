"""``mada suggest``: a CSV file of images to label, and an HTML page for labeling them."""

import csv
import io
import shlex
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from torch import Tensor

from mada.assessment.active_learning import select_informative_samples
from mada.data.errors import DataError
from mada.data.images.decode import load_preview
from mada.data.readers.table_parser import escape_formula, parse_table
from mada.data.task import UNKNOWN
from mada.report.html import encode_image_uri, render_template
from mada.runs.candidates import load_candidates
from mada.runs.directory import RunDirectory
from mada.runs.errors import RunError
from mada.runs.formats import write_text
from mada.runs.migrations import migrate_samples
from mada.runs.model_file import read_architecture
from mada.runs.tensor_file import load_tensors

_MAX_COUNT = 2000
_COLUMNS = ["path", "label", "guess"]
_PREVIEW_SIZE = 640  # Pixels.
_PAGE_SIGNATURE = b"<title>Label images for mada"


def suggest(
    run: str | Path, out: str | Path, count: int = 20, audit: bool = False, seed: int = 0
) -> list[str]:
    """Select target images to label, and write a CSV file and a labeling page for them.

    Parameters
    ----------
    run : str or Path
        The output directory of a finished run.
    out : str or Path
        The output CSV file. The page gets the same path with the suffix ``.html``.
    count : int
        Number of images, from 1 to 2,000. Images that already have a training label are not selected.
    audit : bool
        Whether to draw a uniform random sample, for ``data.test``, instead of the most informative images.
    seed : int
        Seed of that random sample.

    Returns
    -------
    list of str
        The paths of the selected images.

    Raises
    ------
    RunError
        If ``run`` has not finished, or an output path holds a file that may contain labels or other work.
    """
    run_directory, table_path = RunDirectory(Path(run).expanduser()), Path(out).expanduser()
    if not 1 <= count <= _MAX_COUNT:
        raise RunError(f"--count must be from 1 to {_MAX_COUNT:,}, not {count}.")
    if not (run_directory.is_run and run_directory.is_finished):
        raise RunError(f"{run} is not a finished run. Pass the output directory of `mada train`.")
    _validate_table_path(table_path)
    page_path = table_path.with_suffix(".html")
    _validate_page_path(page_path)

    predictions = dict(parse_table(run_directory.predictions, {"path"}).columns)
    if audit:
        indices = _sample_unlabeled_indices(run_directory, len(predictions["path"]), count, seed)
        top_classes: list[list[int]] = [[] for _ in indices]  # Suggested classes would bias the audit.
    else:
        indices, top_classes = _select_candidates(run_directory, count)
    if not indices:
        raise RunError(f"Every target image of {run} is labelled already.")
    paths = [predictions["path"][index] for index in indices]
    predicted_labels = [predictions["label"][index] for index in indices]

    architecture = read_architecture(run_directory.model)
    items = [
        {
            "path": path,
            "prediction": label,
            "topClasses": classes,
            "image": _encode_preview(path, architecture.white_level),
        }
        for path, label, classes in zip(paths, predicted_labels, top_classes, strict=True)
    ]
    content = {
        "fileName": table_path.name,
        "tablePath": str(table_path.absolute()),
        "isAudit": audit,
        "unknownLabel": UNKNOWN,
        "classes": architecture.classes,
        "items": items,
        "examples": _load_class_examples(run_directory),
    }
    table_path.parent.mkdir(parents=True, exist_ok=True)
    write_text(page_path, render_template("label.html", content=content))
    _write_table(table_path, paths, predicted_labels)
    return paths


def _validate_table_path(path: Path) -> None:
    """Allow a new or empty file, or a table of an earlier call in which no label has been entered."""
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise RunError(f"--out must name a .csv file, not {path}.")
    if not (path.exists() and path.stat().st_size):
        return
    try:
        columns = parse_table(path, {"path"}).columns
    except DataError:
        columns = []
    if [name for name, _ in columns] != _COLUMNS or any(dict(columns)["label"]):
        raise RunError(f"--out={path} exists and may contain labels. Choose another path.")


def _validate_page_path(path: Path) -> None:
    if path.exists() and _PAGE_SIGNATURE not in path.read_bytes():
        raise RunError(f"{path} exists and was not written by `mada suggest`. Choose another --out.")


def _sample_unlabeled_indices(
    run_directory: RunDirectory, target_size: int, count: int, seed: int
) -> list[int]:
    unlabeled_indices = np.arange(target_size)
    if run_directory.candidates.is_file():  # A format 1 run has no candidates, and no target labels either.
        labeled_indices = load_candidates(run_directory.candidates).labeled_indices
        unlabeled_indices = np.setdiff1d(unlabeled_indices, labeled_indices)
    return np.random.default_rng(seed).permutation(unlabeled_indices)[:count].tolist()


def _select_candidates(run_directory: RunDirectory, count: int) -> tuple[list[int], list[list[int]]]:
    """Return the target indices of the most informative candidates, and the most probable classes of each."""
    if not run_directory.candidates.is_file():
        raise RunError(
            f"{run_directory.path} has no {run_directory.candidates.name}. "
            f"Train it again: mada train --config {shlex.quote(str(run_directory.config))}"
        )
    candidates = load_candidates(run_directory.candidates)
    selected = select_informative_samples(candidates, min(count, len(candidates.indices)))
    return candidates.indices[selected].tolist(), candidates.top_classes[selected].tolist()


def _encode_preview(path: str, white_level: tuple[int, int]) -> str | None:
    """Return a data URI, or None for a row of an array and for a file that cannot be read."""
    if not Path(path).is_absolute():
        return None
    try:
        return encode_image_uri(load_preview(path, _PREVIEW_SIZE, white_level))
    except DataError:
        return None


def _load_class_examples(run_directory: RunDirectory) -> dict[int, list[str]]:
    """Return data URIs of each class's source images or, if it has none, of its confident target images."""
    images_by_kind: dict[str, dict[int, list[Tensor]]] = {
        "typical": defaultdict(list),
        "source": defaultdict(list),
    }
    for image, kind, label, *_ in migrate_samples(*load_tensors(run_directory.samples)):
        if kind in images_by_kind and image.numel():
            images_by_kind[kind][label].append(image)
    images_by_class = images_by_kind["typical"] | images_by_kind["source"]
    return {label: [encode_image_uri(image) for image in images] for label, images in images_by_class.items()}


def _write_table(table_path: Path, paths: Iterable[str], predicted_labels: Iterable[str]) -> None:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for path, label in zip(paths, predicted_labels, strict=True):
        writer.writerow([escape_formula(path), "", escape_formula(label)])
    text = buffer.getvalue()
    # Excel decodes non-ASCII text as UTF-8 only after a byte order mark.
    write_text(table_path, text if text.isascii() else "\ufeff" + text)
