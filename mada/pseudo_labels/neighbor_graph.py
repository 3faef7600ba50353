"""The k-NN graph of the target, and label propagation on it."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from mada.pseudo_labels.hyperparameters import PSEUDO_LABEL_HYPERPARAMETERS as HYPERPARAMETERS
from mada.scores.label_free import find_nearest_neighbors

MAX_GRAPH_SIZE = 10_000
"""Neighbors are searched within random chunks of at most this many samples, which keeps the time linear."""


class NeighborGraph(nn.Module):
    """Weighted k-NN graph. Until ``connect_neighbors`` is called, smoothing is the identity.

    Parameters
    ----------
    size : int
        Number of samples.

    Attributes
    ----------
    links : Tensor of shape (size, neighbor_count)
        Indices of each sample's neighbors.
    strengths : Tensor of shape (size, neighbor_count)
        Edge weights, which sum to 1 for each sample.
    attachment : Tensor of shape (size, 1)
        Squared ratio of each sample's degree to the mean degree. A sample with a low degree keeps more of
        its own score, because it may be the only sample of its class.
    """

    links: Tensor
    strengths: Tensor
    attachment: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("links", torch.arange(size)[:, None].repeat(1, HYPERPARAMETERS.neighbor_count))
        self.register_buffer("strengths", torch.zeros(size, HYPERPARAMETERS.neighbor_count))
        self.register_buffer("attachment", torch.zeros(size, 1))

    def connect_neighbors(self, embeddings: Tensor, is_outlier: Tensor | None = None) -> None:
        """Compute the edges from ``embeddings`` (size, d). Samples marked in ``is_outlier`` get none."""
        device, size = self.links.device, len(embeddings)
        permutation = torch.randperm(size, generator=torch.Generator().manual_seed(0))
        if is_outlier is not None:
            permutation = permutation[~is_outlier.cpu()[permutation]]
        for indices in permutation.tensor_split(math.ceil(len(permutation) / MAX_GRAPH_SIZE)):
            similarities, neighbors = find_nearest_neighbors(
                embeddings[indices].to(device), HYPERPARAMETERS.neighbor_count
            )
            indices, neighbor_count = indices.to(device), neighbors.shape[1]
            self.links[indices, :neighbor_count] = indices[neighbors]
            self.strengths[indices, :neighbor_count] = (
                similarities.to(self.strengths).clamp_min(1e-3) ** HYPERPARAMETERS.edge_exponent
            )
        is_mutual = (self.links[self.links] == torch.arange(size, device=device)[:, None, None]).any(2)
        self.strengths *= is_mutual + HYPERPARAMETERS.base_edge_weight
        degrees = self.strengths.sum(1, keepdim=True)
        self.strengths /= degrees.clamp_min(1e-30)
        self.attachment.copy_((degrees * len(permutation) / degrees.sum()) ** 2)

    def propagate_scores(
        self, scores: Tensor, neighbor_scores: Tensor, weight: float, indices: Tensor | slice = slice(None)
    ) -> Tensor:
        """Interpolate each sample's scores toward the weighted mean of its neighbors', once.

        Parameters
        ----------
        scores : Tensor of shape (n, width)
            Scores of the samples at ``indices``.
        neighbor_scores : Tensor of shape (size, width)
            Scores of all samples.
        weight : float
            Fraction of the result that comes from the neighbors, for a sample of average degree.
        indices : Tensor of shape (n,) or slice
            All samples by default.

        Returns
        -------
        Tensor of shape (n, width)
        """
        neighbor_means = functional.embedding_bag(
            self.links[indices], neighbor_scores, per_sample_weights=self.strengths[indices], mode="sum"
        )
        sample_weights = weight * self.attachment[indices]
        return scores.lerp(neighbor_means, sample_weights / (sample_weights + (1 - weight)).clamp_min(1e-30))

    def smooth_scores(self, scores: Tensor, weight: float, warm_start: Tensor | None = None) -> Tensor:
        """Iterate ``propagate_scores`` to its fixed point.

        Parameters
        ----------
        scores : Tensor of shape (size, width)
            Unsmoothed scores.
        weight : float
            0 returns ``scores``. Near 1, scores propagate over many edges.
        warm_start : Tensor of shape (size, width), optional
            An approximate solution, from which fewer iterations are run.

        Returns
        -------
        Tensor of shape (size, width)
        """
        if not weight:
            return scores
        if warm_start is None:
            smoothed, base_iterations = scores, HYPERPARAMETERS.propagation_iterations
        else:
            smoothed, base_iterations = warm_start, HYPERPARAMETERS.warm_start_propagation_iterations
        for _ in range(round(base_iterations / max(1 - weight, 0.01)) + 2):
            smoothed = self.propagate_scores(scores, smoothed, weight)
        return smoothed


def build_neighbor_graph(embeddings: Tensor, connect: bool) -> NeighborGraph:
    """Build the graph of ``embeddings`` of shape (n, d). ``connect=False`` skips the neighbor search."""
    graph = NeighborGraph(len(embeddings)).to(embeddings)
    if connect:
        graph.connect_neighbors(embeddings)
    return graph


def compute_class_peaks(score_chunks: Iterable[Tensor], size: int, exponent: float) -> Tensor:
    """Compute the divisors of peak normalization.

    Dividing by them assigns a class whose scores are low everywhere to the cluster where they are highest.
    Unlike the sum of a class's scores, their peak does not depend on the class's proportion.

    Parameters
    ----------
    score_chunks : iterable of Tensor of shape (chunk_size, K)
        The scores of all samples.
    size : int
        Total number of samples.
    exponent : float
        The setting ``method.lift``. 0 disables the normalization.

    Returns
    -------
    Tensor of shape (K,)
        Each class's peak score, whose rank is at most ``max_peak_rank``, raised to ``exponent``.
    """
    top_scores = None
    for scores in score_chunks:
        scores = scores if top_scores is None else torch.cat([top_scores, scores])
        rank = 1 + size // (HYPERPARAMETERS.samples_per_peak_rank * scores.shape[1])
        top_scores = scores.topk(min(HYPERPARAMETERS.max_peak_rank, rank, len(scores)), 0).values
    assert top_scores is not None
    return top_scores[-1].clamp_min(1e-3) ** exponent
