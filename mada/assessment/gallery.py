"""Thumbnails that a run saves for its report, so that the report needs only the run directory."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mada.data.images.file_store import ImageFileStore
from mada.data.task import Split, Task

_MAX_THUMBNAILS_PER_KIND = 4  # For one class.
_MAX_THUMBNAILS_PER_KIND_TOTAL = 400  # Over all classes, and therefore also the maximum number of classes.
_MAX_CLUSTER_COUNT = 24
_MAX_THUMBNAILS_PER_CLUSTER = 8
_THUMBNAIL_SIZE = 72  # Pixels on the longer side.
_BATCH_SIZE = 64

GalleryKind = Literal["source", "typical", "doubtful", "group"]


class GalleryEntry(NamedTuple):
    """The description of one thumbnail. ``samples.safetensors`` stores it as a JSON list, in this order.

    Attributes
    ----------
    kind : {"source", "typical", "doubtful", "group"}
        A source sample, a target sample from the more confident half of its class, one of its least
        confident samples, or a member of a cluster of unknown samples.
    label : int
        The class index or, for ``"group"``, the cluster index.
    path : str
    confidence : float or None
        None for a source sample.
    """

    kind: GalleryKind
    label: int
    path: str
    confidence: float | None


class _Selection(NamedTuple):
    kind: GalleryKind
    label: int
    sample_index: int


def build_gallery(
    task: Task, labels: Tensor, confidence: Tensor, unknown_clusters: Sequence[Tensor] = ()
) -> tuple[Tensor, list[GalleryEntry]]:
    """Select example images of the largest predicted classes and of each cluster, and make their thumbnails.

    Parameters
    ----------
    task : Task
        With images, not their embeddings.
    labels, confidence : Tensor of shape (n_target,)
        The predictions on ``task.target``.
    unknown_clusters : sequence of Tensor
        For each cluster, indices in ``task.target``.

    Returns
    -------
    thumbnails : Tensor of shape (n_entries, channels, height, width)
        In uint8. The shape is (n_entries, 0) if the inputs are not images.
    entries : list of GalleryEntry
    """
    source_selections, target_selections = _select_class_examples(task, labels, confidence)
    for cluster_index, indices in enumerate(unknown_clusters):
        target_selections += _make_selections(
            "group", cluster_index, indices[:_MAX_THUMBNAILS_PER_CLUSTER].tolist()
        )
    entries = [
        GalleryEntry(kind, label, task.source.names[index], None) for kind, label, index in source_selections
    ]
    entries += [
        GalleryEntry(kind, label, task.target.names[index], confidence[index].item())
        for kind, label, index in target_selections
    ]
    batches = _load_thumbnails(task.source, source_selections) + _load_thumbnails(
        task.target, target_selections
    )
    return torch.cat(batches) if batches else torch.empty(0), entries


def cluster_embeddings(embeddings: Tensor) -> list[Tensor]:
    """Cluster L2-normalized embeddings with Ward's linkage.

    Parameters
    ----------
    embeddings : Tensor of shape (n_samples, embedding_dim)

    Returns
    -------
    list of Tensor
        The row indices of each cluster. Clusters are sorted by decreasing size, and their members by
        decreasing similarity to the centroid.
    """
    if len(embeddings) < 3:
        return [torch.arange(len(embeddings))] if len(embeddings) else []
    from scipy.cluster.hierarchy import fcluster, linkage

    points = functional.normalize(embeddings)
    cluster_count = min(_MAX_CLUSTER_COUNT, round((len(points) / 2) ** 0.5))
    dendrogram = linkage(torch.pdist(points).numpy(), "ward")
    assignments = torch.from_numpy(fcluster(dendrogram, cluster_count, "maxclust"))
    clusters = [(assignments == cluster_id).nonzero()[:, 0] for cluster_id in assignments.unique()]
    return [
        indices[(points[indices] @ points[indices].mean(0)).argsort(descending=True)]
        for indices in sorted(clusters, key=len, reverse=True)
    ]


def _select_class_examples(
    task: Task, labels: Tensor, confidence: Tensor
) -> tuple[list[_Selection], list[_Selection]]:
    """Return the selected source samples and the selected target samples."""
    num_classes = len(task.classes)
    count = max(1, min(_MAX_THUMBNAILS_PER_KIND, _MAX_THUMBNAILS_PER_KIND_TOTAL // num_classes))
    class_sizes = labels.bincount(minlength=num_classes)[:num_classes]
    largest_classes = class_sizes.argsort(descending=True, stable=True)[:_MAX_THUMBNAILS_PER_KIND_TOTAL]
    confidence_order = confidence.argsort(descending=True, stable=True)
    source_selections: list[_Selection] = []
    target_selections: list[_Selection] = []
    for label in largest_classes.tolist():
        if not task.has_synthetic_source:
            source_indices = (task.source.labels == label).nonzero()[:, 0].tolist()
            source_selections += _make_selections("source", label, _subsample_indices(source_indices, count))
        indices = confidence_order[labels[confidence_order] == label].tolist()
        midpoint = math.ceil(len(indices) / 2)
        target_selections += _make_selections("typical", label, _subsample_indices(indices[:midpoint], count))
        target_selections += _make_selections("doubtful", label, indices[midpoint:][::-1][:count])
    return source_selections, target_selections


def _make_selections(kind: GalleryKind, label: int, indices: list[int]) -> list[_Selection]:
    return [_Selection(kind, label, index) for index in indices]


def _subsample_indices(indices: list[int], count: int) -> list[int]:
    """Return at most ``count`` evenly spaced entries."""
    return indices[:: max(1, len(indices) // count)][:count]


def _load_thumbnails(split: Split, selections: list[_Selection]) -> list[Tensor]:
    """Return the thumbnails in batches."""
    if not selections:
        return []
    images = split.images
    if isinstance(images, ImageFileStore):
        image_format = images.image_format._replace(
            size=_THUMBNAIL_SIZE, channels=3, interpolation="bilinear"
        )
        images = replace(images, image_format=image_format)
    indices = torch.tensor([selection.sample_index for selection in selections])
    return [_convert_to_thumbnails(images[batch].cpu()) for batch in indices.split(_BATCH_SIZE)]


def _convert_to_thumbnails(inputs: Tensor) -> Tensor:
    """Return small uint8 images, or empty rows for inputs that are not images."""
    if inputs.dim() != 4 or inputs.shape[1] not in (1, 3):
        return torch.empty(len(inputs), 0)
    if inputs.is_floating_point():  # The user's normalization is unknown, so rescale by the value range.
        inputs = (255 * (inputs - inputs.min()) / (inputs.max() - inputs.min()).clamp_min(1e-12)).byte()
    longer_side = max(inputs.shape[2:])
    if longer_side <= _THUMBNAIL_SIZE:
        return inputs
    size = [max(1, side * _THUMBNAIL_SIZE // longer_side) for side in inputs.shape[2:]]
    return functional.interpolate(inputs, size, mode="bilinear", antialias=True)
