"""``mada predict``."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mada.api.errors import ConfigError
from mada.cli.output_file import record_output_file
from mada.data.errors import UnreadableImagesError
from mada.runs.predictions import write_predictions
from mada.runs.predictor import Predictor
from mada.runs.sorting import copy_to_class_directory
from mada.training.allocator import configure_malloc


def predict_to_csv(arguments: Namespace, output_path: Path) -> None:
    """Write a row for every readable image, and only then raise the error that names the unreadable ones."""
    configure_malloc()
    predictor = Predictor(arguments.run, arguments.device, arguments.shares)
    deferred_errors = []

    def generate_readable_rows() -> Iterator[list[Any]]:
        has_rows = False
        try:
            for row in _generate_rows(predictor, arguments):
                has_rows = True
                yield row
        except UnreadableImagesError as error:
            if not has_rows:
                raise
            deferred_errors.append(error)

    rows = tqdm(generate_readable_rows(), desc="Predicting", unit="image", leave=False, disable=None)
    write_predictions(output_path, rows, predictor.classes if arguments.probabilities else ())
    record_output_file(output_path)
    print(f"Wrote {output_path}")
    if deferred_errors:
        raise deferred_errors[0]


def _generate_rows(predictor: Predictor, arguments: Namespace) -> Iterator[list[Any]]:
    for names, batch, novelties in predictor.batches(arguments.images):
        columns = names, batch.argmax(1).tolist(), novelties.tolist(), batch.tolist()
        for name, class_index, novelty, probabilities in zip(*columns, strict=True):
            label = predictor.classes[class_index]
            if arguments.sort_into:
                if not isinstance(name, str):
                    raise ConfigError("--sort-into copies image files, and the input is an array.")
                copy_to_class_directory(arguments.sort_into, Path(name), str(label))
            row = [name, label, probabilities[class_index], novelty]
            yield row + probabilities if arguments.probabilities else row
