"""Prediction with a finished run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mada.data.images.file_store import FeatureExtractor
from mada.data.readers.stream import stream_batches
from mada.data.storage.cache import get_cache_directory
from mada.data.storage.sample_store import to_network_input
from mada.models.device import DeviceConfig, default_torch_modes, deterministic_convolutions, supports_int8
from mada.runs.directory import RunDirectory
from mada.runs.errors import RunError
from mada.runs.model_file import TrainedModel, get_image_format, load_model
from mada.runs.predictions import Prediction
from mada.scores.inference import create_feature_extractor, evaluation_mode

_CHUNK_SIZE = 16  # Samples in one pass of the trainable network.


class Predictor:
    """Predicts classes with the model of a finished run.

    The argument ``images`` of each method is the path of an image, a directory, a list file or a table, or
    several such paths; the bytes or the binary file object of an image, or a list of them; or an array, a
    DataFrame, a tensor or a Dataset, in the forms that ``mada.fit`` accepts.

    Parameters
    ----------
    run : str or Path
        A run directory, or its ``model.safetensors``.
    device : {"auto", "cpu", "cuda", "cuda:N", "mps"}
    shares : {"balanced", "target"}
        The class priors: uniform, or the proportions that the run estimated for its target.
    model : nn.Module, optional
        Your own module, if the run was trained on one. The run's weights are loaded into a copy.
    cache : str or Path, optional
        The feature cache directory. Defaults to the run's ``data.cache``.

    Attributes
    ----------
    model : nn.Module
        Maps preprocessed images in [0, 1] to logits. It is in evaluation mode.
    classes : tuple
        The class of each logit.
    metrics : dict
        The content of the run's ``metrics.json``. Empty if ``run`` is a model file.
    """

    @default_torch_modes()
    def __init__(
        self,
        run: str | Path | TrainedModel,
        device: str = "auto",
        shares: Literal["balanced", "target"] = "balanced",
        model: nn.Module | None = None,
        cache: str | Path | None = None,
    ) -> None:
        if shares not in ("balanced", "target"):
            raise RunError(f"shares must be 'balanced' or 'target', not {shares!r}.")
        self.metrics: dict[str, Any] = {}
        if not isinstance(run, TrainedModel):
            run_directory = RunDirectory(Path(run).expanduser())
            if run_directory.is_finished:
                self.metrics = run_directory.read_metrics()
            if not cache and run_directory.is_run:
                cache = run_directory.read_config()["data"]["cache"]
            run = load_model(run_directory.model_file, model)
        self._cache_directory = get_cache_directory(cache)
        self._device_config = _select_device_config(device, run.precision)
        self.model = run.classifier.to(self._device_config.device).eval()
        architecture = self.model.architecture
        self.classes: tuple[Any, ...] = tuple(
            int(name) if architecture.integer_classes and re.fullmatch(r"-?[0-9]+", name) else name
            for name in architecture.classes
        )
        self._logit_bias: Tensor | float = 0.0
        if shares == "target":
            priors = torch.tensor(run.target_class_priors, device=self._device_config.device)
            self._logit_bias = (priors + self.model.hyperparameters.prior_smoothing / len(self.classes)).log()

    def __getstate__(self) -> dict[str, Any]:
        """Omit the feature extractor, which holds a lock and packed weights. It is rebuilt on first use."""
        return {name: value for name, value in vars(self).items() if name != "_feature_extractor"}

    def predict(self, images: Any) -> Iterator[Prediction]:
        """Predict the class of each image, holding one batch in memory at a time.

        Yields
        ------
        Prediction
            ``(path, label, confidence)``.

        Raises
        ------
        DataError
            After the last readable image, if any were unreadable. It names all of them.
        """
        for names, probabilities, _ in self.batches(images):
            confidences, labels = probabilities.max(1)
            for name, label, confidence in zip(names, labels.tolist(), confidences.tolist(), strict=True):
                yield Prediction(name, self.classes[label], confidence)

    def probabilities(self, images: Any) -> NDArray[np.float32]:
        """Return calibrated probabilities (n, num_classes), with the columns in the order of ``classes``."""
        return torch.cat([probabilities for _, probabilities, _ in self.batches(images)]).numpy()

    def batches(self, images: Any) -> Iterator[tuple[list[Any], Tensor, Tensor]]:
        """Predict one batch at a time.

        Yields
        ------
        names : list
            The path of each image, or its index if it is not a file.
        probabilities : Tensor of shape (batch_size, num_classes)
        novelty : Tensor of shape (batch_size,)
        """
        for names, chunks in self._iterate_inputs(images):
            with self._prediction_mode():
                outputs = [self.model.predict_calibrated(chunk, self._logit_bias) for chunk in chunks]
            probabilities, novelty = (torch.cat(column).cpu() for column in zip(*outputs, strict=True))
            yield names, probabilities, novelty

    def embeddings(self, images: Any) -> NDArray[np.float32]:
        """Return the backbone's embeddings, of shape (n, width)."""
        with self._prediction_mode():
            chunks = (chunk for _, chunks in self._iterate_inputs(images) for chunk in chunks)
            return torch.cat([self.model.network.embed_inputs(chunk).cpu() for chunk in chunks]).numpy()

    @contextmanager
    def _prediction_mode(self) -> Iterator[None]:
        with default_torch_modes(), deterministic_convolutions(), evaluation_mode(self.model.network):
            yield

    def _iterate_inputs(self, images: Any) -> Iterator[tuple[list[Any], Iterator[Tensor]]]:
        """Yield the names of each batch, and its inputs to the trainable network in chunks."""
        architecture, device = self.model.architecture, self._device_config.device
        image_format = get_image_format(dict(architecture))
        batches = stream_batches(
            images,
            image_format,
            architecture.shape,
            self._feature_extractor,
            self._cache_directory,
            architecture.feature_names,
        )
        while True:
            with self._prediction_mode():  # Not held across the yield, where the caller's code runs.
                batch = next(batches, None)
            if batch is None:
                return
            names, features = batch
            yield names, (to_network_input(chunk.to(device)) for chunk in features.split(_CHUNK_SIZE))

    @cached_property
    def _feature_extractor(self) -> FeatureExtractor:
        return create_feature_extractor(self.model.frozen, self._device_config)


def _select_device_config(device: str, training_precision: str) -> DeviceConfig:
    """Use the precision of training where the device supports it, else float32."""
    device_config = DeviceConfig.from_settings(device, "auto" if training_precision == "bf16" else "fp32")
    if training_precision == "int8" and supports_int8(device_config.device.type):
        return DeviceConfig(device_config.device, "int8")
    return device_config
