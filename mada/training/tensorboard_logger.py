"""Writes a run's TensorBoard events."""

import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from mada.data.readers.listing import normalize_class_name
from mada.training.evaluation_subset import Snapshot
from mada.training.figures import draw_class_bars, draw_class_matrix

_MAX_PROJECTOR_SAMPLES = 250  # For each domain.
_PRINCIPAL_COMPONENT_COUNT = 50


class TensorBoardLogger:
    """Logs scalars, per-class figures, embeddings and settings. All tensors must be on the CPU.

    Parameters
    ----------
    log_directory : Path
    classes : sequence of str
    purge_step : int, optional
        Hides the events that an interrupted run wrote at or after this step.
    """

    def __init__(self, log_directory: Path, classes: Sequence[str], purge_step: int | None = None) -> None:
        self.log_directory = log_directory
        self.classes = [_format_label(name) for name in classes]
        self.writer = SummaryWriter(str(log_directory), purge_step=purge_step)

    def log_scalars(self, values: Mapping[str, float], step: int) -> None:
        """Write scalars and flush them."""
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def log_class_proportions(self, source: Tensor, target: Tensor, step: int) -> None:
        """Draw the source's class proportions (num_classes,) beside the target's estimated ones."""
        series = {"source": source.numpy(), "target, estimated": target.numpy()}
        self._log_image("class_shares", draw_class_bars(series, self.classes), step)

    def log_class_budget(self, budget: Tensor, step: int) -> None:
        """Draw the relaxation budget (num_classes,) of each class."""
        self._log_image("class_budget", draw_class_bars({"class budget": budget.numpy()}, self.classes), step)

    def log_class_transport(self, transport: Tensor, step: int) -> None:
        """Draw the mass (num_classes, num_classes) that each predicted class sends to each source class."""
        image = draw_class_matrix(
            transport.numpy(), self.classes, "predicted class in the target", "source class"
        )
        self._log_image("class_transport", image, step)

    def log_confusion_matrix(self, counts: Tensor, step: int) -> None:
        """Draw a confusion matrix (num_classes, num_classes) whose rows are the true classes."""
        image = draw_class_matrix(counts.numpy(), self.classes, "true class", "predicted class")
        self._log_image("confusion", image, step)

    def log_embeddings(
        self, name: str, snapshot: Snapshot, source_labels: Tensor, paths: Sequence[Sequence[str]], step: int
    ) -> None:
        """Write the principal components of a subsample of both domains for the embedding projector.

        Parameters
        ----------
        name : str
        snapshot : Snapshot
            Target samples are annotated with their predicted class.
        source_labels : Tensor of shape (n_source,)
        paths : pair of sequences of str
            The name of each source sample, and of each target sample.
        step : int
        """
        domain_features, metadata = [], []
        for domain, features, labels, domain_paths in [
            ("source", snapshot.source.features, source_labels, paths[0]),
            ("target", snapshot.target.features, snapshot.target.labels, paths[1]),
        ]:
            stride = math.ceil(len(labels) / _MAX_PROJECTOR_SAMPLES)
            domain_features.append(features[::stride])
            for label, path in zip(labels[::stride].tolist(), domain_paths[::stride], strict=True):
                metadata.append((domain, self.classes[label], _format_label(path)))
        shutil.rmtree(self.log_directory / f"{step:05d}" / name, ignore_errors=True)
        features = torch.cat(domain_features).double()
        left_vectors, singular_values, _ = torch.linalg.svd(features - features.mean(0), full_matrices=False)
        components = (left_vectors * singular_values)[:, :_PRINCIPAL_COMPONENT_COUNT].numpy().round(3)
        self.writer.add_embedding(
            components, metadata, global_step=step, tag=name, metadata_header=["domain", "class", "path"]
        )

    def log_hparams(self, settings: Mapping[str, Any], scores: Mapping[str, float], step: int) -> None:
        """Write the flattened settings and the final scores for the HParams dashboard."""
        hparams = {
            key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()
        }
        metrics = {f"final/{key}": value for key, value in scores.items()}
        self.writer.add_hparams(hparams, metrics, run_name=".", global_step=step)

    def close(self) -> None:
        """Flush and close the event file."""
        self.writer.close()

    def _log_image(self, name: str, image: Image.Image, step: int) -> None:
        self.writer.add_image(name, np.asarray(image), step, dataformats="HWC")


def _format_label(text: str) -> str:
    """Collapse whitespace, because tabs and newlines delimit the projector's metadata."""
    return " ".join(normalize_class_name(text).split())
