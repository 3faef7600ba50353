"""Pseudo-labels and the offset of a whole target: the stages of this package, in order."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mada.pseudo_labels.assignment import assign_classes
from mada.pseudo_labels.embeddings import DomainEmbeddings, TargetSupervision
from mada.pseudo_labels.hyperparameters import (
    PSEUDO_LABEL_HYPERPARAMETERS,
    PseudoLabelHyperparameters,
    select_hyperparameters,
)
from mada.pseudo_labels.label_correction import (
    apply_target_labels,
    compute_kernel_features,
    compute_posterior_mean,
)
from mada.pseudo_labels.linear_probe import SourceLinearProbe
from mada.pseudo_labels.neighbor_graph import (
    MAX_GRAPH_SIZE,
    NeighborGraph,
    build_neighbor_graph,
    compute_class_peaks,
)
from mada.pseudo_labels.offset_estimation import estimate_offset
from mada.pseudo_labels.open_set import apply_unknown_probability, predict_unknown_probability
from mada.pseudo_labels.outliers import SourceGeometry, find_outliers
from mada.pseudo_labels.probability_compression import get_chunk_size
from mada.transport import Relaxation


class PseudoLabels(NamedTuple):
    """The solution for a whole target.

    Attributes
    ----------
    classes, confidence : Tensor of shape (n_target,)
        Each sample's most probable class, and its probability. An outlier has confidence 0.
    offset : Tensor of shape (d,)
        The vector to subtract from target embeddings.
    last_chunk : ChunkPseudoLabels
        The full solution of the last chunk, which is every inlier unless the target is large.
    """

    classes: Tensor
    confidence: Tensor
    offset: Tensor
    last_chunk: ChunkPseudoLabels


class _Chunk(NamedTuple):
    """The inputs that determine the solution of a chunk."""

    source: Tensor
    source_labels: Tensor
    target: Tensor
    num_classes: int
    supervision: TargetSupervision
    is_sparse: bool = False  # Most samples have no other sample of their class in the chunk.


@dataclass(frozen=True)
class PseudoLabelSolver:
    """Labels a target from pretrained embeddings. Call it on a ``DomainEmbeddings``.

    Attributes
    ----------
    use_clusters : bool
        Whether the class scores include the distances to the target's class means.
    neighbor_weight : float
        Weight with which the pseudo-labels are smoothed. 0 disables the graph in every stage.
    lift : float
        Exponent of peak normalization.
    relaxation : {"none", "global", "per_class"}
        Form of the class budget in the assignment.
    beta : float
        Total class budget in the assignment.
    critic_weight : float
        Multiplier of the budget's price.
    """

    use_clusters: bool = True
    neighbor_weight: float = PSEUDO_LABEL_HYPERPARAMETERS.neighbor_weight
    lift: float = 0.0
    relaxation: Relaxation = "per_class"
    beta: float = PSEUDO_LABEL_HYPERPARAMETERS.assignment_beta
    critic_weight: float = 1.0

    @property
    def hyperparameters(self) -> PseudoLabelHyperparameters:
        """The record for ``neighbor_weight``."""
        return select_hyperparameters(self.neighbor_weight)

    def __call__(self, embeddings: DomainEmbeddings) -> PseudoLabels:
        """Label the target. Its outliers take no part in any stage."""
        target, supervision = embeddings.target, embeddings.supervision
        probe = SourceLinearProbe.fit(embeddings.source, embeddings.source_labels)
        geometry = SourceGeometry.from_class_means(
            embeddings.source, probe.labels, probe.center + probe.means
        )
        is_outlier = find_outliers(target, geometry, supervision.target_labels)
        if not is_outlier.any():
            return self._solve_inliers(probe, embeddings)
        inlier_indices = (~is_outlier).nonzero()[:, 0]
        solution = self._solve_inliers(probe, embeddings.select_samples(inlier_indices))
        # Outliers copy the classes of evenly spaced inliers, so that rebalanced sampling favors no class.
        donors = (is_outlier.cumsum(0) - 1) * len(inlier_indices) // is_outlier.sum()
        indices = donors.where(is_outlier, (~is_outlier).cumsum(0) - 1)
        return solution._replace(
            classes=solution.classes[indices], confidence=solution.confidence[indices] * ~is_outlier
        )

    def _solve_inliers(self, probe: SourceLinearProbe, embeddings: DomainEmbeddings) -> PseudoLabels:
        """Label every sample. A large target is split into random chunks, which share the labeled samples."""
        source, source_labels, target, _, num_classes, _, supervision = embeddings
        chunk_size = min(MAX_GRAPH_SIZE, get_chunk_size(num_classes))
        order = torch.arange(len(target), device=target.device)
        labeled_indices = order[:0]
        if len(target) > chunk_size:
            order = torch.randperm(len(target), generator=torch.Generator().manual_seed(0)).to(order)
            if supervision.target_labels is not None:
                labeled_indices = order[supervision.target_labels[order] >= 0][: chunk_size // 2]
        is_sparse = len(target) > chunk_size and chunk_size < 2 * num_classes

        classes, confidence, offsets = torch.empty_like(order), target.new_empty(len(target)), list[Tensor]()
        for chunk_indices in order.tensor_split(math.ceil(len(order) / chunk_size)):
            indices = torch.cat([chunk_indices, labeled_indices[~torch.isin(labeled_indices, chunk_indices)]])
            chunk = _Chunk(
                source,
                source_labels,
                target[indices] if len(target) > chunk_size else target,
                num_classes,
                supervision.select_samples(indices),
                is_sparse,
            )
            # Sparse chunks all use the offset of the first.
            solution = self._solve_chunk(probe, chunk, offsets[0] if is_sparse and offsets else None)
            confidence[chunk_indices], classes[chunk_indices] = solution.probabilities[
                : len(chunk_indices)
            ].max(1)
            offsets.append(solution.offset)
        return PseudoLabels(classes, confidence, torch.stack(offsets).mean(0), solution)

    def solve_single_chunk(
        self, embeddings: DomainEmbeddings, previous: ChunkPseudoLabels | None = None
    ) -> ChunkPseudoLabels:
        """Label the target as one chunk, and return all intermediate results.

        Parameters
        ----------
        embeddings : DomainEmbeddings
            The target must have no outliers, and be small enough for a matrix of shape (n_target, K).
        previous : ChunkPseudoLabels, optional
            An earlier solution, which saves time and never changes the result. It is returned if its solver
            and inputs are identical. Its linear probe is reused if its source is.
        """
        source, source_labels, target, _, num_classes, _, supervision = embeddings
        chunk = _Chunk(source, source_labels, target, num_classes, supervision)
        if previous is None or not _is_identical(
            (previous.inputs.source, previous.inputs.source_labels), (source, source_labels)
        ):
            return self._solve_chunk(SourceLinearProbe.fit(source, source_labels), chunk)
        if previous.solver == self and _is_identical(previous.inputs, chunk):
            return previous
        return self._solve_chunk(previous.probe, chunk)

    def assign_classes(self, logits: Tensor) -> Tensor:
        """Map logits of shape (n, K) to probabilities, under this solver's class budget."""
        price = self.hyperparameters.budget_price * self.critic_weight
        return assign_classes(logits, self.relaxation, self.beta, price)

    def _solve_chunk(
        self, probe: SourceLinearProbe, chunk: _Chunk, offset: Tensor | None = None
    ) -> ChunkPseudoLabels:
        """Classify among the source classes, and estimate the offset unless it is given."""
        target, zero_shot = chunk.target, chunk.supervision.zero_shot
        graph = build_neighbor_graph(target, self.hyperparameters.uses_graph)
        prior_logits = target.new_zeros(())
        if zero_shot is not None:
            log_likelihoods = zero_shot.select_classes(probe.classes).compute_log_likelihoods(target)
            prior_logits = self.hyperparameters.zero_shot_weight * log_likelihoods

        def smooth_probabilities(probabilities: Tensor) -> Tensor:
            smoothed = graph.smooth_scores(probabilities, 0 if chunk.is_sparse else self.neighbor_weight)
            return functional.normalize(
                smoothed / compute_class_peaks([smoothed], len(target), self.lift), p=1
            )

        if offset is None:
            use_clusters = self.use_clusters and not chunk.is_sparse
            probabilities, offset = estimate_offset(
                probe, target, prior_logits, self.assign_classes, smooth_probabilities, use_clusters
            )
        else:
            probabilities = (
                (target - probe.center - offset) @ probe.weights + probe.bias + prior_logits
            ).softmax(1)
        padded = target.new_zeros(len(target), chunk.num_classes).index_copy_(1, probe.classes, probabilities)
        return ChunkPseudoLabels(self, chunk, probe, graph, offset, padded)


@dataclass(frozen=True, eq=False)
class ChunkPseudoLabels:
    """The solution for one chunk of the target. Each later stage is computed once, on first access.

    The tensors are shared between readers, and must not be modified in place.

    Attributes
    ----------
    solver, inputs
        The settings and the tensors from which it was computed.
    probe : SourceLinearProbe
        The classifier of the source classes.
    graph : NeighborGraph
        The graph of the chunk.
    offset : Tensor of shape (d,)
        The vector to subtract from the chunk's embeddings.
    closed_set_probabilities : Tensor of shape (n, K)
        Probabilities of the source classes, and 0 for the others.
    """

    solver: PseudoLabelSolver
    inputs: _Chunk
    probe: SourceLinearProbe
    graph: NeighborGraph
    offset: Tensor
    closed_set_probabilities: Tensor

    @cached_property
    def unknown_probability(self) -> Tensor:
        """Probability, of shape (n,), that a sample belongs to no source class."""
        return predict_unknown_probability(
            self.probe, self.inputs.target, self.offset, self.graph, self.solver.hyperparameters
        )

    @cached_property
    def unsupervised_probabilities(self) -> Tensor:
        """Probabilities of shape (n, K), including any unknown class, that use no target label."""
        if not self.inputs.supervision.has_unknown_class:
            return self.closed_set_probabilities
        return apply_unknown_probability(self.closed_set_probabilities, self.unknown_probability)

    @cached_property
    def kernel_features(self) -> Tensor:
        """Features of shape (n, width), whose inner product is the kernel of label correction."""
        weight = self.solver.hyperparameters.neighbor_weight
        return compute_kernel_features(
            self.inputs.target, self.unsupervised_probabilities, self.graph, weight
        )

    @cached_property
    def probabilities(self) -> Tensor:
        """Final probabilities of shape (n, K), corrected by any target labels."""
        labels, hyperparameters = self.inputs.supervision.target_labels, self.solver.hyperparameters
        if labels is None or labels.max() < 0:
            return self.unsupervised_probabilities
        posterior_mean = compute_posterior_mean(
            self.unsupervised_probabilities,
            self.kernel_features,
            labels,
            hyperparameters.correction_prior_weight,
        )
        corrected = apply_target_labels(
            (hyperparameters.correction_logit_scale * posterior_mean).softmax(1), labels
        )
        return apply_target_labels(self.solver.assign_classes(corrected.log()), labels)


def _is_identical(first: object, second: object) -> bool:
    """Compare nested tuples of tensors and scalars. Tensors must also match in device and dtype."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return (first.device, first.dtype) == (second.device, second.dtype) and torch.equal(first, second)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return all(map(_is_identical, first, second, strict=True))
    return type(first) is type(second) and first == second
