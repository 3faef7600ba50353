"""The ``model`` settings, and the complete description that is stored with a model's weights."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

FEATURES_BACKBONE = "features"
"""The backbone's name if the inputs are precomputed features."""
CUSTOM_BACKBONE = "own"
"""The backbone's name if it is a user's module."""
MAX_IMAGE_SIZE = 1024
ImageSize = Annotated[int, Field(ge=16, le=MAX_IMAGE_SIZE)]
HubModel = tuple[str, dict[str, Any]]
"""A timm architecture name and its constructor's arguments."""

_MAX_MESSAGE_LENGTH = 200


class ModelError(ValueError):
    """A model cannot be built or loaded. The message names the fix."""


def truncate_message(error: Exception) -> str:
    """Return the start of the first line of an exception's message."""
    return str(error).strip().partition("\n")[0][:_MAX_MESSAGE_LENGTH]


def format_cause(error: Exception) -> str:
    """Format another library's exception as one line, with its type."""
    return f"{type(error).__name__}: {truncate_message(error)}"


class _ModelStructure(BaseModel, frozen=True, extra="forbid", use_attribute_docstrings=True):
    """The fields that the settings and the stored architecture share."""

    backbone: str
    """``lenet``, ``small_cnn``, a timm name or ``hf-hub:OWNER/NAME``. It determines the preprocessing."""
    library: Literal["timm", "open_clip"] = "timm"
    """The library that resolves ``backbone``."""
    frozen: bool
    """Compute the backbone's embeddings once, and train only the layers after it."""
    trained_blocks: PositiveInt | None
    """If not ``frozen``, the number of final blocks to train. ``None`` trains the whole backbone."""
    concat_frozen: bool = False
    """Fine-tune a copy of the backbone, then train the head on its embedding and the frozen backbone's."""
    patch_mean: bool
    """For a backbone with a class token, concatenate the mean of the patch tokens to it."""
    normalise: bool
    """Standardize each embedding and apply dropout to it, unless it is below ``min_normalized_width``."""
    projection: NonNegativeInt
    """Width of a linear layer before the head, or 0 for no such layer."""
    dropout: Annotated[float, Field(ge=0, lt=1)]
    """Dropout probability before the head and, with ``normalise``, before the projection."""
    batch_norm: Literal["joint", "separate", "frozen"]
    """BatchNorm statistics: of both domains together, of each batch separately, or the stored ones."""


class ModelSettings(_ModelStructure, frozen=True):
    """The ``model`` section of the config."""

    pretrained: bool
    """Download the backbone's pretrained weights, unless ``weights`` is set."""
    weights: Path | None
    """Local file of the backbone's weights. They may be nested in a dictionary or have a key prefix."""
    image_size: ImageSize | None
    """Side of the square input in pixels. ``None`` uses the backbone's default."""
    frozen_image_size: ImageSize | None = None
    """With ``concat_frozen``, the side for the frozen backbone. It is at least ``image_size``."""

    @property
    def has_encoder_stage(self) -> bool:
        """Whether a copy of the backbone is fine-tuned before the head is trained."""
        return self.concat_frozen and not self.frozen


class Architecture(_ModelStructure, frozen=True):
    """Everything that is needed to rebuild a model and to preprocess its inputs."""

    classes: tuple[str, ...]
    """The class name of each logit."""
    integer_classes: bool = False
    """Whether the classes were given in Python as integers, and are returned as integers."""
    unknown: bool = False
    """Whether the last class collects the samples that belong to no other class."""
    input_shape: tuple[int, ...] | None = None
    """Shape of one input, for a model that takes arrays without image preprocessing."""
    feature_names: tuple[str, ...] | None = Field(default=None, exclude_if=lambda names: names is None)
    """Column names of the training DataFrames, to which those of a later DataFrame are matched."""
    image_size: ImageSize
    """Side of the square input in pixels."""
    fine_tuned_image_size: ImageSize | None = None
    """With ``concat_frozen``, the smaller side to which the fine-tuned backbone resizes its input."""
    channels: Literal[1, 3]
    """Number of color channels."""
    crop: Annotated[float, Field(gt=0, le=1)]
    """Fraction of the image's side that is kept."""
    crop_mode: Literal["center", "center_or_whole", "squash", "border"]
    """How an image is made square. See ``ImageFormat``."""
    white_level: tuple[NonNegativeInt, NonNegativeInt] = (0, 0)
    """Value of white in integer and in float images of more than 8 bits, or 0 if unknown."""
    hub_model: HubModel | None = None
    """How to build a hub model's backbone without contacting the hub."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"]
    """Resampling filter of the resize."""
    mean: tuple[float, ...]
    """Mean that is subtracted from each channel, or from each precomputed feature."""
    std: tuple[float, ...]
    """Standard deviation that divides each channel, or each precomputed feature."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Shape of one input, whether an image or an array."""
        return self.input_shape or (self.channels, self.image_size, self.image_size)
