"""Class-balanced logistic regression on source embeddings.

It is never fitted to target labels or pseudo-labels, so a class that receives no sample in one iteration of
offset estimation can still receive samples in the next.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mada.models.principal_axes import compute_principal_axes
from mada.pseudo_labels.hyperparameters import PSEUDO_LABEL_HYPERPARAMETERS as HYPERPARAMETERS
from mada.pseudo_labels.probability_compression import get_chunk_size
from mada.transport import compute_class_means, count_by_class

_MAX_HISTORY_ELEMENTS = 2**25  # Bounds iterations × weights: L-BFGS stores two copies per iteration.
_PRECONDITIONER_SAMPLE_COUNT = 512
_PRECONDITIONER_RANK = 48


class SourceLinearProbe(NamedTuple):
    """The classifier and the statistics of the source that pseudo-labeling uses.

    It covers only the C classes that occur in the source.

    Attributes
    ----------
    classes : Tensor of shape (C,)
        Their indices among all K classes.
    center : Tensor of shape (d,)
        Mean of the class means.
    means : Tensor of shape (C, d)
        Class means, minus ``center``.
    residuals : Tensor of shape (n_source, d)
        Source embeddings, minus their class means.
    labels : Tensor of shape (n_source,)
        Source labels, as indices into ``classes``.
    weights, bias : Tensor of shape (d, C) and (C,)
        The classifier of embeddings from which ``center`` is subtracted.
    """

    classes: Tensor
    center: Tensor
    means: Tensor
    residuals: Tensor
    labels: Tensor
    weights: Tensor
    bias: Tensor

    @classmethod
    def fit(cls, source: Tensor, source_labels: Tensor) -> SourceLinearProbe:
        """Fit to embeddings of shape (n_source, d) and class indices of shape (n_source,)."""
        classes, labels = source_labels.unique(return_inverse=True)
        means = compute_class_means(source, labels, len(classes))
        center = means.mean(0)
        class_sizes = count_by_class(labels, len(classes), means.dtype)
        centered, means = source - center, means - center
        weights, bias = _fit_logistic_regression(centered, labels, class_sizes)
        return cls(classes, center, means, centered.sub_(means[labels]), labels, weights, bias)


def _fit_logistic_regression(source: Tensor, labels: Tensor, class_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return weights of shape (d, C) and a bias of shape (C,). All classes have equal total weight."""
    num_classes, decay = len(class_sizes), HYPERPARAMETERS.probe_weight_decay
    sample_weights = 1 / (num_classes * class_sizes[labels])
    chunks = [tensor.split(get_chunk_size(num_classes)) for tensor in (source, labels, sample_weights)]
    axes, axis_scales, bias_scale = _compute_preconditioner(source, num_classes)

    def precondition_weights(matrix: Tensor) -> Tensor:
        return torch.addmm(matrix, matrix @ axes * (axis_scales - 1), axes.T)

    # The weights are stored as (C, d): with few classes, products of that shape take half the time.
    raw_weights, raw_bias = source.new_zeros(num_classes, source.shape[1]), torch.zeros_like(class_sizes)
    max_iterations = min(HYPERPARAMETERS.probe_max_iterations, _MAX_HISTORY_ELEMENTS // raw_weights.numel())
    optimizer = torch.optim.LBFGS(
        [raw_weights, raw_bias],
        max_iter=max(HYPERPARAMETERS.probe_min_iterations, max_iterations),
        line_search_fn="strong_wolfe",
    )

    @torch.no_grad()
    def compute_loss_and_gradients() -> Tensor:
        weights, bias = precondition_weights(raw_weights), bias_scale * raw_bias
        loss = decay * weights.square().sum()
        weight_gradient, bias_gradient = 2 * decay * weights, 0 * bias
        for embeddings, chunk_labels, chunk_weights in zip(*chunks, strict=True):
            log_probabilities = torch.addmm(bias[:, None], weights, embeddings.T).log_softmax(0)
            log_likelihoods = log_probabilities.gather(0, chunk_labels[None])
            loss -= chunk_weights @ log_likelihoods[0]
            errors = log_probabilities.exp_().scatter_(0, chunk_labels[None], log_likelihoods.exp() - 1)
            errors.mul_(chunk_weights)
            weight_gradient.addmm_(errors, embeddings)
            bias_gradient += errors.sum(1)
        raw_weights.grad, raw_bias.grad = precondition_weights(weight_gradient), bias_scale * bias_gradient
        return loss

    optimizer.step(compute_loss_and_gradients)
    return precondition_weights(raw_weights.detach()).T, bias_scale * raw_bias.detach()


def _compute_preconditioner(source: Tensor, num_classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return principal axes (d, rank), and the scales along them and of the bias that equalize curvature.

    The change of variables keeps the optimum, and halves the iterations that L-BFGS needs to reach it.
    """
    sample = source[:: math.ceil(len(source) / _PRECONDITIONER_SAMPLE_COUNT)]
    variances, axes = compute_principal_axes(sample, _PRECONDITIONER_RANK, iteration_count=1)
    bias_curvature = HYPERPARAMETERS.probe_curvature / num_classes
    curvatures = bias_curvature * variances + 2 * HYPERPARAMETERS.probe_weight_decay
    return axes, (curvatures[0] / curvatures).sqrt(), (curvatures[0] / bias_curvature).sqrt()
