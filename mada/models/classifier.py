"""The classifier: a backbone, an optional projection and a linear head."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from mada.models.backbones import resolve_preprocessing
from mada.models.blocks import freeze_leading_blocks
from mada.models.calibration import Calibration
from mada.models.encoders import Backbone, ConcatenatedEncoder, CustomEncoder, Standardizer
from mada.models.hyperparameters import PREDICTION_HYPERPARAMETERS, PredictionHyperparameters
from mada.models.spec import CUSTOM_BACKBONE, FEATURES_BACKBONE, Architecture, ModelError, ModelSettings

NetworkOutput = tuple[Tensor, Tensor]
"""Features (n, feature_dim) and logits (n, num_classes)."""


class _UniformDropout(nn.Dropout):
    """Dropout from uniform samples, which a CPU generates three times as fast as Bernoulli samples."""

    def forward(self, features: Tensor) -> Tensor:
        if not self.training:
            return features
        scaled_mask = torch.rand(features.shape, device=features.device).ge_(self.p).div_(1 - self.p)
        return features * scaled_mask.to(features.dtype)


class Network(nn.Module):
    """The trainable part of a classifier. Its inputs are images, or the outputs of the frozen part.

    Parameters
    ----------
    architecture : Architecture
    backbone : nn.Module
        The encoder to train, or a module without parameters if the inputs are embeddings.
    width : int
        Dimension of the backbone's embeddings.
    hyperparameters : PredictionHyperparameters

    Attributes
    ----------
    offset : Tensor of shape (width,)
        Shift of the target's embeddings relative to the source's. It is subtracted from every sample that is
        not marked as a source sample, so the later layers receive one domain.
    has_synthetic_source : bool
        Whether source inputs are embeddings sampled from class Gaussians, which bypass the backbone.
    """

    offset: Tensor

    def __init__(
        self,
        architecture: Architecture,
        backbone: nn.Module,
        width: int,
        hyperparameters: PredictionHyperparameters = PREDICTION_HYPERPARAMETERS,
    ) -> None:
        super().__init__()
        self.batch_norm = architecture.batch_norm
        self.has_synthetic_source = False
        self.feature_dim = architecture.projection or width
        self.backbone = backbone
        self.trained_block_count = None if architecture.frozen else architecture.trained_blocks
        if self.trained_block_count:
            freeze_leading_blocks(backbone, self.trained_block_count)
        should_normalize = architecture.normalise and width >= hyperparameters.min_normalized_width
        self.norm = nn.LayerNorm(width, elementwise_affine=False) if should_normalize else nn.Identity()
        self.register_buffer("offset", torch.zeros(width))
        # Cached inputs cannot be augmented, so dropout provides the perturbed view.
        self.dropout = _UniformDropout(architecture.dropout) if should_normalize else nn.Identity()
        self.projection = nn.Linear(width, self.feature_dim) if architecture.projection else nn.Identity()
        self.head = nn.Sequential(
            _UniformDropout(architecture.dropout), nn.Linear(self.feature_dim, len(architecture.classes))
        )

    def embed_inputs(self, inputs: Tensor, is_source: bool = False) -> Tensor:
        """Return the embeddings (n, width) of a batch, before the offset is subtracted."""
        return inputs if is_source and self.has_synthetic_source else self.norm(self.backbone(inputs))

    def get_linear_head(self) -> tuple[Tensor, Tensor]:
        """Compose the projection and the head into one linear map from source embeddings to logits.

        Returns
        -------
        weights : Tensor of shape (num_classes, width), on the CPU
        bias : Tensor of shape (num_classes,), on the CPU
        """
        head: Any = self.head[1]
        weights, bias = head.weight.detach(), head.bias.detach()
        if isinstance(self.projection, nn.Linear):
            weights, bias = weights @ self.projection.weight, bias + weights @ self.projection.bias
        return weights.detach().cpu(), bias.detach().cpu()

    @torch.no_grad()
    def set_linear_head(self, weights: Tensor, bias: Tensor) -> None:
        """Make the projection and the head compute a linear map: the inverse of ``get_linear_head``.

        A projection that is narrower than the rank of ``weights`` gives its best approximation.
        """
        head: Any = self.head[1]
        if isinstance(self.projection, nn.Linear):
            basis = torch.linalg.svd(weights, full_matrices=False).Vh[: self.feature_dim]
            self.projection.weight[: len(basis)] = basis
            self.projection.bias.zero_()
            weights = functional.pad(weights @ basis.T, (0, self.feature_dim - len(basis)))
        head.weight.copy_(weights)
        head.bias.copy_(bias)

    def classify_embeddings(self, embeddings: Tensor, source_count: int = 0) -> NetworkOutput:
        """Apply the offset, the projection and the head.

        Parameters
        ----------
        embeddings : Tensor of shape (n, width)
        source_count : int
            Number of leading rows that are source samples. The offset is subtracted from the others.

        Returns
        -------
        features : Tensor of shape (n, feature_dim)
        logits : Tensor of shape (n, num_classes)
        """
        aligned = embeddings[source_count:] - self.offset.to(embeddings.dtype)
        if source_count:
            aligned = torch.cat([embeddings[:source_count], aligned])
        features = self.projection(self.dropout(aligned))
        return features, self.head(features)

    def forward(self, inputs: Tensor, is_source: bool = False) -> NetworkOutput:
        """Return the features (n, feature_dim) and logits (n, num_classes) of a batch from one domain."""
        return self.classify_embeddings(self.embed_inputs(inputs, is_source), len(inputs) if is_source else 0)

    def forward_batches(self, *batches: Tensor) -> list[NetworkOutput]:
        """Run a source batch and any target batches under the ``batch_norm`` policy.

        Parameters
        ----------
        *batches : Tensor
            The source batch first.

        Returns
        -------
        list of (features, logits)
            One pair for each batch.
        """
        batch_sizes = [len(batch) for batch in batches]
        embedded_count = 1 if self.has_synthetic_source else 0
        embedded, backbone_inputs = batches[:embedded_count], batches[embedded_count:]
        if backbone_inputs and self.batch_norm != "separate":
            backbone_inputs = (torch.cat(backbone_inputs),)
        embeddings = torch.cat([*embedded, *map(self.embed_inputs, backbone_inputs)])
        features, logits = self.classify_embeddings(embeddings, batch_sizes[0])
        return list(zip(features.split(batch_sizes), logits.split(batch_sizes), strict=True))

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. Frozen BatchNorm layers, and those of frozen blocks, do not follow it."""
        super().train(mode)
        if self.batch_norm == "frozen" or self.trained_block_count:
            for module in self.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm) and (
                    self.batch_norm == "frozen" or (module.affine and not module.weight.requires_grad)
                ):
                    module.eval()
        return self


class Classifier(nn.Module):
    """The whole model: a frozen part, a trainable network and, after training, a calibration.

    Parameters
    ----------
    architecture : Architecture
    pretrained : bool
        Whether to download the backbone's pretrained weights.
    weights : Path, optional
        Local file of the backbone's weights.
    module : nn.Module, optional
        The user's encoder. It is required if and only if ``architecture.backbone`` is ``CUSTOM_BACKBONE``.
    hyperparameters : PredictionHyperparameters

    Attributes
    ----------
    frozen : nn.Module or None
        The backbone, if ``network`` does not train it. Its outputs are cached.
    network : Network
    calibration : Calibration or None
        Set when a run finishes.
    """

    def __init__(
        self,
        architecture: Architecture,
        pretrained: bool = False,
        weights: Path | None = None,
        module: nn.Module | None = None,
        hyperparameters: PredictionHyperparameters = PREDICTION_HYPERPARAMETERS,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.hyperparameters = hyperparameters
        backbone: Any = _create_encoder(architecture, pretrained, weights, module)
        self.frozen: Any = backbone.requires_grad_(False).eval() if architecture.frozen else None
        trainable = nn.Identity() if architecture.frozen else backbone
        self.network = Network(architecture, trainable, backbone.width, hyperparameters).train()
        self.calibration: Calibration | None = None
        if architecture.concat_frozen:
            self.append_encoder(self.create_encoder_network(module).backbone)

    def create_encoder_network(self, module: nn.Module | None = None) -> Network:
        """Return a trainable copy of the frozen backbone, or of ``module``, under a linear head."""
        architecture = self.architecture
        backbone: Any
        if module is not None:  # It keeps the user's choice of trainable parameters.
            backbone = CustomEncoder(module, architecture.shape)
        else:
            backbone = deepcopy(self.frozen).requires_grad_()
        if architecture.fine_tuned_image_size:
            backbone.set_image_size(architecture.fine_tuned_image_size)
        linear = architecture.model_copy(update={"frozen": False, "projection": 0, "dropout": 0.0})
        return Network(linear, backbone, backbone.width, self.hyperparameters).train()

    def append_encoder(self, fine_tuned: nn.Module) -> None:
        """Freeze ``fine_tuned`` beside the frozen backbone, and replace ``network`` with a wider, new one."""
        self.architecture = self.architecture.model_copy(update={"concat_frozen": True})
        encoders = ConcatenatedEncoder(self.frozen, fine_tuned, self.network.norm)
        self.frozen = encoders.requires_grad_(False).eval()
        self.network = Network(self.architecture, nn.Identity(), encoders.width, self.hyperparameters)

    def reset_head(self, classes: Sequence[str], **architecture_changes: Any) -> Tensor:
        """Prepare a trained model for a new target. Known classes keep their rows of the head.

        The offset and the calibration are cleared. The hyperparameters return to their defaults, with which
        the new calibration is fitted, except the one that determines the network's layers.

        Parameters
        ----------
        classes : sequence of str
        **architecture_changes
            Other fields of ``Architecture`` to replace.

        Returns
        -------
        Tensor of shape (len(classes),)
            The previous index of each class, or -1 for a new class.
        """
        index_by_name = {name: index for index, name in enumerate(self.architecture.classes)}
        previous_indices = torch.tensor([index_by_name.get(name, -1) for name in classes])
        is_known = previous_indices >= 0
        previous_head: Any = self.network.head[1]
        self.network.head[1] = head = nn.Linear(self.network.feature_dim, len(classes))
        with torch.no_grad():
            head.weight[is_known] = previous_head.weight[previous_indices[is_known]]
            head.bias[is_known] = previous_head.bias[previous_indices[is_known]]
        self.architecture = self.architecture.model_copy(
            update={"classes": tuple(classes), **architecture_changes}
        )
        self.hyperparameters = replace(
            PREDICTION_HYPERPARAMETERS, min_normalized_width=self.hyperparameters.min_normalized_width
        )
        self.calibration = None
        self.network.offset.zero_()
        return previous_indices

    def forward(self, images: Tensor) -> Tensor:
        """Map images (n, channels, size, size) in [0, 1], or arrays, to logits (n, num_classes)."""
        return self.network(self.apply_frozen_part(images))[1]

    def apply_frozen_part(self, images: Tensor) -> Tensor:
        """Return the inputs of ``network`` for a batch of images or arrays."""
        return images if self.frozen is None else self.frozen(images)

    def predict_calibrated(self, inputs: Tensor, bias: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """Compute calibrated class probabilities and novelty.

        Parameters
        ----------
        inputs : Tensor of shape (n, ...)
            Outputs of the frozen part.
        bias : Tensor of shape (num_classes,) or float
            Added to the logits.

        Returns
        -------
        probabilities : Tensor of shape (n, num_classes)
            The softmax of the logits if the model has no calibration.
        novelty : Tensor of shape (n,)
            From 0 to 1, or NaN if the model has no calibration.
        """
        embeddings = self.network.embed_inputs(inputs)
        logits = self.network.classify_embeddings(embeddings)[1] + bias
        if self.calibration is None:
            return logits.softmax(1), torch.full_like(logits[:, 0], torch.nan)
        probabilities, novelty = self.calibration(embeddings, logits.argmax(1))
        if self.architecture.unknown:
            # A novel sample is unknown even if it differs from the unknown samples of the training target.
            start, end = self.hyperparameters.unknown_novelty_start, self.hyperparameters.unknown_novelty_end
            unknown_mass = ((novelty[:, None] - start) / (end - start)).clamp(0, 1)
            unknown_column = functional.pad(unknown_mass, (logits.shape[1] - 1, 0))
            probabilities = (1 - unknown_mass) * probabilities + unknown_column
        return probabilities, novelty


class ProbabilityModel(nn.Module):
    """Wraps a classifier so that ``forward`` returns calibrated class probabilities."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: Tensor) -> Tensor:
        """Map the inputs of ``Classifier.forward`` to probabilities (n, num_classes)."""
        return self.classifier.predict_calibrated(self.classifier.apply_frozen_part(images))[0]


def build_classifier(
    settings: ModelSettings, classes: Sequence[str], module: nn.Module | None = None, **data_fields: Any
) -> Classifier:
    """Build a model for training. Layers without pretrained weights use torch's global generator.

    With ``settings.has_encoder_stage`` it is the frozen model, which ``append_encoder`` later completes.

    Parameters
    ----------
    settings : ModelSettings
    classes : sequence of str
    module : nn.Module, optional
        The user's encoder.
    **data_fields
        The fields of ``Architecture`` that depend on the data.
    """
    structure = settings.model_dump(exclude={"pretrained", "weights", "image_size", "frozen_image_size"})
    structure |= {"frozen": settings.frozen or settings.concat_frozen, "concat_frozen": False}
    input_fields = resolve_preprocessing(settings) | data_fields
    architecture = Architecture(classes=tuple(classes), **structure, **input_fields)
    return Classifier(architecture, settings.pretrained, settings.weights, module)


def _create_encoder(
    architecture: Architecture, pretrained: bool, weights: Path | None, module: nn.Module | None
) -> nn.Module:
    if architecture.backbone == CUSTOM_BACKBONE:
        if module is None:
            raise ModelError(
                "This model was built on your own module, whose code is never saved. "
                "In Python, give it as model=."
            )
        return CustomEncoder(module, architecture.shape)
    if module is not None:
        raise ModelError(f"This model is built on {architecture.backbone}, and takes no module. Omit model=.")
    if architecture.backbone == FEATURES_BACKBONE:
        return Standardizer(architecture)
    return Backbone(architecture, pretrained, weights)
