"""Detection of the target samples that nothing may be fitted to, such as corrupt rows and blank frames.

A sample is a *candidate* if it is farther from the source classes than the median sample is. The others are
*references*. A candidate is an outlier if it is

- *extreme*: farther from every reference than the source classes are from each other, or
- *degenerate*: in a group of near-identical samples that is far from every reference.

A rare class is neither, however few samples it has: it lies near its source class, and it has the spread of
other classes.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mada.pseudo_labels.hyperparameters import PSEUDO_LABEL_HYPERPARAMETERS as HYPERPARAMETERS
from mada.transport import compute_class_means

_MAX_CHUNK_SIZE = 10_000
_QUERY_CHUNK_SIZE = 1024
_STATISTIC_SAMPLE_COUNT = 128
_SPACING_SAMPLE_COUNT = 32


class SourceGeometry(NamedTuple):
    """The statistics of the source that outlier detection uses.

    Attributes
    ----------
    center : Tensor of shape (d,)
        Mean of the class means.
    means : Tensor of shape (C, d)
        Class means, minus ``center``.
    radius : Tensor of shape ()
        Median distance of a sample to its class mean.
    """

    center: Tensor
    means: Tensor
    radius: Tensor

    @classmethod
    def fit(cls, source: Tensor, source_labels: Tensor) -> SourceGeometry:
        """Fit to embeddings of shape (n_source, d) and class indices of shape (n_source,)."""
        classes, labels = source_labels.unique(return_inverse=True)
        return cls.from_class_means(source, labels, compute_class_means(source, labels, len(classes)))

    @classmethod
    def from_class_means(cls, source: Tensor, labels: Tensor, means: Tensor) -> SourceGeometry:
        """Build from ``means`` of shape (C, d), which ``labels`` of shape (n_source,) index."""
        indices = _shuffle_indices(source)[:_STATISTIC_SAMPLE_COUNT]
        radius = (source[indices] - means[labels[indices]]).norm(dim=1).median()
        return cls(means.mean(0), means - means.mean(0), radius)


def find_outliers(
    target: Tensor, source: SourceGeometry | None, target_labels: Tensor | None = None
) -> Tensor:
    """Mark the extreme and the degenerate samples, which are always fewer than half.

    Parameters
    ----------
    target : Tensor of shape (n_target, d)
        Embeddings.
    source : SourceGeometry or None
        Without a source, the target is compared with its own median.
    target_labels : Tensor of shape (n_target,), optional
        Class indices, or -1 for unlabeled samples. A labeled sample is always a reference.

    Returns
    -------
    bool Tensor of shape (n_target,)
    """
    is_outlier = torch.zeros(len(target), dtype=torch.bool, device=target.device)
    if len(target) < HYPERPARAMETERS.min_outlier_target_size:
        return is_outlier
    is_unlabeled = ~is_outlier if target_labels is None else target_labels.to(target.device) < 0
    for indices in _shuffle_indices(target).tensor_split(math.ceil(len(target) / _MAX_CHUNK_SIZE)):
        is_outlier[indices] = _find_chunk_outliers(target[indices], source, is_unlabeled[indices])
    return is_outlier


def _find_chunk_outliers(points: Tensor, source: SourceGeometry | None, is_unlabeled: Tensor) -> Tensor:
    """Mark the outliers among ``points``, which are in random order and are centered in place."""
    median = points[:_STATISTIC_SAMPLE_COUNT].median(0).values
    points -= median
    if source is None:
        source = SourceGeometry(median, torch.zeros_like(median)[None], points.norm(dim=1).median())
        class_extent = median.norm()  # The classes may be as far from each other as from the origin.
    else:
        class_extent = source.means.norm(dim=1).max()
    # The offset is not known yet, so a sample may match a class either with or without centering.
    centered, uncentered = (
        _compute_neighbor_distances(points, means)
        for means in (source.means, source.means + source.center - median)
    )
    is_candidate = (
        is_unlabeled
        & (centered > HYPERPARAMETERS.outlier_centered_ratio * centered.median())
        & (uncentered > HYPERPARAMETERS.outlier_uncentered_ratio * uncentered.median())
    )
    is_outlier = torch.zeros_like(is_candidate)
    if not is_candidate.any():
        return is_outlier

    candidates, references = points[is_candidate], points[~is_candidate]
    group_size = HYPERPARAMETERS.min_degenerate_group_size
    spacing = _compute_neighbor_distances(references[:_SPACING_SAMPLE_COUNT], references, group_size).median()
    group_radii = _compute_neighbor_distances(candidates, candidates, group_size)
    is_dense = group_radii < HYPERPARAMETERS.degenerate_spacing_ratio * spacing
    is_dense &= len(references) >= HYPERPARAMETERS.min_reference_count
    extreme_gap = (
        HYPERPARAMETERS.extreme_gap_ratio * torch.stack([spacing, source.radius, class_extent]).max()
    )
    # The gap to one reference bounds the gap to the nearest, so a clean target needs no search.
    if not is_dense.any() and not ((candidates - references[0]).norm(dim=1) > extreme_gap).any():
        return is_outlier

    gaps = _compute_neighbor_distances(candidates, references)
    is_isolated = gaps > source.radius.maximum(HYPERPARAMETERS.degenerate_gap_ratio * spacing)
    max_group_distances = HYPERPARAMETERS.degenerate_radius_ratio * gaps
    is_core = is_isolated & is_dense & (group_radii < max_group_distances)
    core_distances = _compute_neighbor_distances(candidates, candidates[is_core])
    is_degenerate = core_distances < HYPERPARAMETERS.degenerate_member_ratio * gaps
    is_outlier[is_candidate] = is_degenerate | (gaps > extreme_gap)
    return is_outlier


def _compute_neighbor_distances(queries: Tensor, points: Tensor, rank: int = 1) -> Tensor:
    """Return each query's distance to its ``rank``-th nearest point, or infinity if there are too few."""
    if len(points) < rank:
        return torch.full_like(queries[:, 0], torch.inf)
    squared_norms = points.norm(dim=1).square()
    nearest_terms = [
        torch.addmm(squared_norms, chunk, points.T, alpha=-2).topk(rank, largest=False).values[:, -1]
        for chunk in queries.split(_QUERY_CHUNK_SIZE)
    ]
    # The square of a value such as 1e30 overflows.
    return (queries.norm(dim=1).square() + torch.cat(nearest_terms)).nan_to_num(torch.inf).clamp_min(0).sqrt()


def _shuffle_indices(points: Tensor) -> Tensor:
    return torch.randperm(len(points), generator=torch.Generator().manual_seed(0)).to(points.device)
