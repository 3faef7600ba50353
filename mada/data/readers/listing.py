"""The result and the options that all readers share."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from mada.data.storage.sample_store import SampleStore

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".heic", ".heif"}
)
_SPLIT_NAME_PATTERN = re.compile(
    r"(?:.*[\W_])?(train(ing)?|test(ing)?|val(id|idation)?|dev|eval|pred)(?:[\W_\d].*|set)?", re.IGNORECASE
)


class ReaderOptions(NamedTuple):
    """Options for reading a directory or a table.

    Attributes
    ----------
    root, path_column, label_column, class_level
        The ``data`` settings of the same names.
    paths_are_indices : bool
        Whether a table's path column holds row indices of an array instead of file paths.
    """

    root: Path | None = None
    path_column: str | None = None
    label_column: str | None = None
    class_level: int | None = None
    paths_are_indices: bool = False


DEFAULT_READER_OPTIONS = ReaderOptions()


class Listing(NamedTuple):
    """The samples and labels of one input, before classes are matched across domains.

    Attributes
    ----------
    origin : Path or str
        The name of the input in messages.
    paths : list of str of length n
        Absolute paths, in table order or sorted. Row indices if ``samples`` is set.
    labels : list of str of length n
        Class names. Empty for an unlabeled sample.
    id_to_name : dict, optional
        None unless the input is a table with integer labels. Maps each integer to the name of its images'
        directory if that mapping is one-to-one, and is empty otherwise.
    has_inferred_labels : bool
        Whether the labels are directory names or an inferred column. In a target, such labels may be dates
        or camera names instead of classes.
    notes : tuple of str
        Warnings about what the reader skipped or assumed.
    has_relocated_paths : bool
        Whether the table's paths did not exist, and were resolved to other files of the same names.
    splits : dict, optional
        The listing of each subdirectory, if the subdirectories may be dataset splits.
    samples : SampleStore, optional
        The samples, if they are arrays instead of image files.
    has_integer_labels : bool
        Whether the labels were integers in an array.
    original_cells : dict, optional
        By path, the label cells of a table that the reader rewrote, such as ``null``, ``-1`` or ``+1``.
    held_out_paths : frozenset of str
        The paths that a table's split column assigns to a split other than the training split.
    name_to_id : dict, optional
        The ``class_to_idx`` through which the integer labels of a Dataset were named.
    """

    origin: Path | str
    paths: list[str]
    labels: list[str]
    id_to_name: dict[str, str] | None = None
    has_inferred_labels: bool = False
    notes: tuple[str, ...] = ()
    has_relocated_paths: bool = False
    splits: dict[str, Listing] | None = None
    samples: SampleStore | None = None
    has_integer_labels: bool = False
    original_cells: dict[str, str] | None = None
    held_out_paths: frozenset[str] = frozenset()
    name_to_id: dict[str, str] | None = None

    def select(self, indices: list[int]) -> Listing:
        """Return a listing of the samples at ``indices``."""
        return self._replace(
            paths=[self.paths[index] for index in indices],
            labels=[self.labels[index] for index in indices],
            samples=self.samples and self.samples.select(torch.tensor(indices)),
        )

    def add_notes(self, *notes: str) -> Listing:
        """Return a copy with ``notes`` appended."""
        return self._replace(notes=(*self.notes, *notes))

    def rename_labels(self, new_names: dict[str, str]) -> Listing:
        """Return a copy in which each label that is a key of ``new_names`` is replaced by its value."""
        return self._replace(labels=[new_names.get(label, label) for label in self.labels])


def concatenate_listings(listings: Sequence[Listing]) -> Listing:
    """Concatenate the paths, labels, cells and notes. The other fields are those of the first listing."""
    return listings[0]._replace(
        paths=[path for listing in listings for path in listing.paths],
        labels=[label for listing in listings for label in listing.labels],
        original_cells=dict(item for listing in listings for item in (listing.original_cells or {}).items()),
        notes=tuple(note for listing in listings for note in listing.notes),
    )


def normalize_class_name(name: str) -> str:
    """Strip ``name``, escape bytes that are not valid UTF-8, and normalize it to NFC.

    macOS stores accents in decomposed form and other systems in composed form. Both must name one class.
    """
    return unicodedata.normalize(
        "NFC", name.strip().encode(errors="surrogateescape").decode(errors="backslashreplace")
    )


def get_matching_key(name: str) -> str:
    """Remove case, whitespace, underscores and hyphens. A sign is kept: -1 is not 1, and A- is not A."""
    return re.sub(
        r"[\s_]|(?<=[^\W\d])-(?=\w)|(?<=\s)-(?=\s)", "", unicodedata.normalize("NFKC", name).casefold()
    )


def is_image_path(path: str) -> bool:
    """Return whether ``path`` has the extension of a supported image format."""
    return os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES  # noqa: PTH122  (several times faster than Path)


def parse_split_name(name: str) -> str | None:
    """Return the split that ``name`` denotes, such as "train" for "Training" or "seg_train", or None."""
    match = _SPLIT_NAME_PATTERN.fullmatch(unicodedata.normalize("NFKC", name))
    return match[1].lower().removesuffix("ing") if match else None
