"""Schema of the ``data`` section of the config. Importing it does not import torch."""

from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

Augmentation = Literal["none", "affine", "affine_patch", "affine_colour", "crop", "crop_flip", "strong"]
IN_MEMORY_DATA: Final = "(given in Python)"
"""The value of a split or of ``data.augment`` that is a Python object. ``config.yaml`` stores it."""
NonEmptyStringList = Annotated[list[str], Field(min_length=1)]


class DataSettings(
    BaseModel,
    frozen=True,
    extra="forbid",
    allow_inf_nan=False,
    coerce_numbers_to_str=True,
    use_attribute_docstrings=True,
):
    """The ``data`` section of the config: which samples to read, and how."""

    name: str
    """``folder`` for user data, or the name of a benchmark."""
    root: Path | None
    """Directory of the benchmarks, also searched for the files of a table. Defaults to ``$MADA_DATA``, then
    to the user's cache directory."""
    download: bool | None
    """Whether to download a missing digit dataset. Null downloads only if ``root`` is not set."""
    cache: Path | None
    """Directory of the image and feature cache. Defaults to ``$MADA_CACHE``, then to the user's cache
    directory."""
    cache_gb: PositiveFloat
    """Size limit of the cache in GB. The least recently used shards are evicted when a run ends."""
    source: str | NonEmptyStringList | None
    """Labeled training data: one or more paths or benchmark domains, or a saved run."""
    target: str | None
    """Path or benchmark domain to adapt to. Its labels, if any, are held out from training."""
    test: str | None
    """Path of further target samples that are predicted and scored, but never trained on."""
    labelled: str | NonEmptyStringList | None
    """One or more paths of target samples whose labels are used for training."""
    unknown: bool
    """Whether to add the class ``(unknown)`` for target samples of no source class (open-set adaptation)."""
    classes: NonEmptyStringList | None
    """Classes to keep in the target and test sets (partial adaptation). Null keeps all."""
    names: NonEmptyStringList | dict[str, str] | None
    """Names of integer labels, and class descriptions and a prompt template for a text encoder."""
    path_column: str | None
    """Table column of the image paths. Null infers it."""
    label_column: str | None
    """Table column of the labels. Null infers it."""
    class_level: PositiveInt | None
    """Depth of the class directories below the images' common directory, from 1. Null infers it."""
    shift: Annotated[float, Field(ge=0, le=10)]
    """Exponent of the simulated label shift: target class proportions scale as rank^−shift. 0 disables it."""
    augment: Augmentation | Literal["(given in Python)"] | dict[str, Any]
    """Augmentation of the training batches: a preset, or a mapping whose ``_target_`` creates a transform."""
