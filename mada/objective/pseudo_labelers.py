"""Stateful modules that supply each batch's pseudo-labels: the guide h of Definition 4.

Buffer names are ``state_dict`` keys of saved checkpoints.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from mada.objective.base import CleanView
from mada.objective.hyperparameters import OBJECTIVE_HYPERPARAMETERS as HYPERPARAMETERS
from mada.pseudo_labels.embeddings import DomainEmbeddings
from mada.pseudo_labels.label_correction import apply_target_labels
from mada.pseudo_labels.neighbor_graph import MAX_GRAPH_SIZE, NeighborGraph, compute_class_peaks
from mada.pseudo_labels.probability_compression import (
    compress_probabilities,
    decompress_probabilities,
    get_chunk_size,
    get_compressed_width,
)

_TARGET_LABELS_KEY = "facts"


class PseudoLabeler(nn.Module):
    """Base class of the modules that map a target batch to class probabilities.

    Parameters
    ----------
    size, num_classes : int
        Number of target samples, and K.

    Attributes
    ----------
    classes : Tensor of shape (size,)
        The latest class of each sample.
    sourced : Tensor of shape (K,)
        True for the classes that occur in the source.
    has_target_only_classes : bool
        Whether ``sourced`` has a false entry.
    is_ready : bool
        Whether it has been fitted.
    is_final : bool
        Whether it needs no further fit.
    call_count : int
        Number of batches that have updated it.
    """

    classes: Tensor
    sourced: Tensor

    def __init__(self, size: int, num_classes: int) -> None:
        super().__init__()
        self.is_ready = self.is_final = self.has_target_only_classes = False
        self.num_classes, self.call_count = num_classes, 0
        self.register_buffer("classes", torch.zeros(size, dtype=torch.long))
        self.register_buffer("sourced", torch.ones(num_classes, dtype=torch.bool))

    def forward(self, clean: CleanView) -> Tensor:
        """Return probabilities of shape (n_target, K). Before the first fit, they are the network's."""
        model_probabilities = clean.logits.softmax(1)
        if not self.is_ready or clean.rows is None:
            return model_probabilities
        return self._label_batch(model_probabilities, clean.rows).to(model_probabilities)

    def compute_alignment_mask(self, probabilities: Tensor, threshold: float) -> Tensor | None:
        """Select the samples of a batch that the critic aligns with the source.

        Parameters
        ----------
        probabilities : Tensor of shape (n_target, K)
            The result of ``forward``.
        threshold : float
            Minimum confidence, for subclasses that require one.

        Returns
        -------
        Tensor of shape (n_target,) or None
            False for samples of a class that the source lacks. None selects all samples.
        """
        return self.sourced[probabilities.max(1).indices] if self.has_target_only_classes else None

    def get_extra_state(self) -> Tensor:
        """Store the flags and ``call_count`` in the ``state_dict``."""
        return torch.tensor([self.is_ready, self.is_final, self.call_count])

    def set_extra_state(self, state: Tensor) -> None:
        """Restore the flags and ``call_count``."""
        self.is_ready, self.is_final, self.call_count = bool(state[0]), bool(state[1]), int(state[2])
        self.has_target_only_classes = not self.sourced.all()

    def _mark_fitted(self, source_labels: Tensor, is_final: bool) -> None:
        self.sourced.zero_().index_fill_(0, source_labels, True)
        self.is_ready, self.is_final, self.has_target_only_classes = True, is_final, not self.sourced.all()

    def _label_batch(self, model_probabilities: Tensor, indices: Tensor) -> Tensor:
        raise NotImplementedError


class OnlinePseudoLabeler(PseudoLabeler):
    """The network's predictions on the clean view, smoothed on the k-NN graph and peak-normalized.

    It is meant for training from scratch. The graph is built once, before the network is trained on the
    pseudo-labels, so that the network's errors cannot feed back into it.

    Parameters
    ----------
    size, num_classes : int
        Number of target samples, and K.
    neighbor_weight : float
        Smoothing weight for up to ``reference_class_size`` samples per class. Its odds grow proportionally
        above that, because a label must then cross more edges. 0 disables the graph.
    lift : float
        Exponent of peak normalization.

    Attributes
    ----------
    scores, smoothed : Tensor of shape (size, get_compressed_width(K))
        The network's latest compressed probabilities for each sample, before and after smoothing.
    peaks : Tensor of shape (K,)
        Divisors of peak normalization.
    """

    scores: Tensor
    smoothed: Tensor
    peaks: Tensor

    def __init__(self, size: int, num_classes: int, neighbor_weight: float, lift: float) -> None:
        super().__init__(size, num_classes)
        self.graph, self.lift = NeighborGraph(size), lift
        size_ratio = min(size, MAX_GRAPH_SIZE) / (HYPERPARAMETERS.reference_class_size * num_classes)
        scaled_weight = neighbor_weight * max(1, size_ratio)
        self.neighbor_weight = scaled_weight / (scaled_weight + 1 - neighbor_weight)
        self.register_buffer("scores", torch.zeros(size, get_compressed_width(num_classes)))
        self.register_buffer("smoothed", torch.zeros_like(self.scores))
        self.register_buffer("peaks", torch.ones(num_classes))
        self.register_buffer(_TARGET_LABELS_KEY, torch.full((size,), -1))

    @property
    def target_labels(self) -> Tensor:
        """Fixed class indices of shape (size,), with -1 for the samples whose class is predicted."""
        return self.get_buffer(_TARGET_LABELS_KEY)

    def fit(self, embeddings: DomainEmbeddings, detected_classes: Tensor | None = None) -> None:
        """Build the graph, initialize the scores, and fix the classes of labeled and unknown samples.

        Parameters
        ----------
        embeddings : DomainEmbeddings
            Its supervision supplies any target labels.
        detected_classes : Tensor of shape (size,), optional
            Result of ``PseudoLabelSolver``. Unlabeled samples that it puts in the unknown class stay there.
        """
        if self.neighbor_weight:
            self.graph.connect_neighbors(embeddings.target, embeddings.find_outliers())
        supervision, unknown_class = embeddings.supervision, self.num_classes - 1
        if supervision.target_labels is not None:
            self.target_labels.copy_(supervision.target_labels)
        if supervision.has_unknown_class and detected_classes is not None:
            self.target_labels.masked_fill_(
                (detected_classes == unknown_class) & (self.target_labels < 0), unknown_class
            )
        label_chunks = self.target_labels.split(get_chunk_size(self.num_classes))
        chunks = map(
            apply_target_labels, self._decompress_chunks(embeddings.scores), label_chunks, strict=True
        )
        self.scores.copy_(torch.cat([compress_probabilities(chunk) for chunk in chunks]))
        self._update_classes(self.scores)
        self._mark_fitted(embeddings.source_labels, is_final=True)

    def _label_batch(self, model_probabilities: Tensor, indices: Tensor) -> Tensor:
        labels = self.target_labels[indices]
        scores = compress_probabilities(apply_target_labels(model_probabilities.to(self.scores), labels))
        if self.training:
            interval = len(self.scores) // (HYPERPARAMETERS.refreshes_per_epoch * len(indices))
            if self.call_count % max(HYPERPARAMETERS.min_refresh_interval, interval) == 0:
                self._refresh_smoothed_scores()
            self.call_count += 1
            # A repeated index gets the scores of its first occurrence, for a deterministic write on a GPU.
            first_scores = scores[(indices[:, None] == indices).byte().argmax(1)]
            self.scores[indices] = first_scores.where(first_scores.isfinite(), self.scores[indices])
        smoothed = self.graph.propagate_scores(scores, self.smoothed, self.neighbor_weight, indices)
        normalized = decompress_probabilities(smoothed, self.num_classes) / self.peaks
        return apply_target_labels(functional.normalize(normalized, p=1), labels)

    def _refresh_smoothed_scores(self) -> None:
        warm_start = self.smoothed if self.call_count else None
        self.smoothed = self.graph.smooth_scores(self.scores, self.neighbor_weight, warm_start)
        peaks = compute_class_peaks(self._decompress_chunks(self.smoothed), len(self.scores), self.lift)
        self.peaks = peaks.where(self.sourced, 1)
        self._update_classes(self.smoothed)

    def _decompress_chunks(self, scores: Tensor) -> Iterator[Tensor]:
        chunks = scores.split(get_chunk_size(self.num_classes))
        return (decompress_probabilities(chunk, self.num_classes) for chunk in chunks)

    def _update_classes(self, scores: Tensor) -> None:
        predictions = torch.cat([(chunk / self.peaks).argmax(1) for chunk in self._decompress_chunks(scores)])
        self.classes = predictions.where(self.target_labels < 0, self.target_labels)


class OfflinePseudoLabeler(PseudoLabeler):
    """Stored pseudo-labels of the whole target. A sample's probabilities are 0 except at its class.

    Attributes
    ----------
    confidence : Tensor of shape (size,)
        Probability of each sample's class.
    """

    confidence: Tensor

    def __init__(self, size: int, num_classes: int) -> None:
        super().__init__(size, num_classes)
        self.register_buffer("confidence", torch.zeros(size))

    def store_labels(self, embeddings: DomainEmbeddings, classes: Tensor, confidence: Tensor) -> None:
        """Store ``classes`` and ``confidence`` of shape (size,). They are final if ``embeddings.frozen``."""
        self.classes.copy_(classes)
        self.confidence.copy_(confidence)
        self._mark_fitted(embeddings.source_labels, is_final=embeddings.frozen)

    def compute_alignment_mask(self, probabilities: Tensor, threshold: float) -> Tensor:
        """Also exclude samples below ``threshold``, because alignment would reinforce their errors."""
        confidence, classes = probabilities.max(1)
        return self.sourced[classes] & (confidence >= threshold)

    def _label_batch(self, model_probabilities: Tensor, indices: Tensor) -> Tensor:
        confidence = self.confidence[indices, None].to(model_probabilities)
        return torch.zeros_like(model_probabilities).scatter_(1, self.classes[indices, None], confidence)
