"""The samples and labels of a domain adaptation task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mada.data.storage.sample_store import SampleStore

UNSCORED = -1
"""Label of a sample that is excluded from scoring: it has no label, or is a target sample of no class."""

UNKNOWN = "(unknown)"
"""Name of the open-set class, for samples of no other class. It is always the last class."""


@dataclass(frozen=True)
class Split:
    """A set of samples with their names and labels.

    Attributes
    ----------
    images : SampleStore
        uint8 images of shape (n, channels, size, size), or other inputs.
    names : sequence of str of length n
        File paths or other sample identifiers.
    labels : Tensor of shape (n,)
        Class indices, or ``UNSCORED``. Only the source's are used for training; all others only for scoring.
    training_labels : Tensor of shape (n,), optional
        The labels from ``data.labelled``, and ``UNSCORED`` for the other samples.
    """

    images: SampleStore
    names: Sequence[str]
    labels: Tensor
    training_labels: Tensor | None = None

    @classmethod
    def from_class_names(
        cls, images: SampleStore, names: Sequence[str], labels: Sequence[str], classes: Sequence[str]
    ) -> Self:
        """Create a split whose labels are the indices of ``labels`` in ``classes``.

        An empty label becomes ``UNSCORED``. A label that is not in ``classes`` becomes the index of
        ``UNKNOWN`` if that is a class, and ``UNSCORED`` otherwise.
        """
        class_to_index = {name: index for index, name in enumerate(classes)} | {"": UNSCORED}
        default_index = class_to_index.get(UNKNOWN, UNSCORED)
        return cls(
            images, names, torch.tensor([class_to_index.get(label, default_index) for label in labels])
        )

    def select(self, indices: NDArray[np.int64]) -> Split:
        """Return the samples at ``indices``, without ``training_labels``."""
        index_tensor = torch.from_numpy(indices)
        names = [self.names[index] for index in indices]
        return Split(self.images.select(index_tensor), names, self.labels[index_tensor])


@dataclass(frozen=True)
class Task:
    """The source, target and test data of a run.

    Attributes
    ----------
    classes : tuple of str
        Class names, in the order of their indices.
    source : Split
        The labeled source samples.
    unlabelled : SampleStore of length n_target
        The target samples to train on.
    held_out_labels : Tensor of shape (n_target,)
        Labels of ``unlabelled``, used only to score the estimated class proportions.
    target : Split
        The target samples to predict. They are also scored if they have labels and ``test`` has none.
    test : Split, optional
        Further target samples, never trained on. If ``UNKNOWN`` is not a class, a label that is not a class
        has the index ``len(classes)``, which no prediction matches.
    notes : tuple of str
        Warnings about the data, to be shown to the user.
    integer_classes : bool
        Whether the source labels were integers in an array.
    white_level : tuple of (int, int)
        ``ImageFormat.white_level`` of the target.
    unlabelled_names : sequence of str of length n_target
        Names of the samples in ``unlabelled``.
    labelled : Split, optional
        The samples of ``data.labelled``. If ``UNKNOWN`` is not a class, its index is ``len(classes)``.
    target_labels : Tensor of shape (n_target,), optional
        For each sample in ``unlabelled``, its label in ``data.labelled``, or ``UNSCORED``.
    has_synthetic_source : bool
        Whether ``source`` holds synthetic embeddings instead of images.
    """

    classes: tuple[str, ...]
    source: Split
    unlabelled: SampleStore
    held_out_labels: Tensor
    target: Split
    test: Split | None = None
    notes: tuple[str, ...] = ()
    integer_classes: bool = False
    white_level: tuple[int, int] = (0, 0)
    unlabelled_names: Sequence[str] = ()
    labelled: Split | None = None
    target_labels: Tensor | None = None
    has_synthetic_source: bool = False
