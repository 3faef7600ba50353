"""Joint estimation of the target's labels and offset, which separates a domain shift from a label shift.

The model is

    target embedding of class k = offset + scale · (source mean of class k) + noise.

The *mean difference*, the target mean minus the source center, is then offset + scale · Σ_k q_k · mean_k for
target class proportions q. Given the labels, the second term is known, and the remainder is the offset.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from mada.models.hyperparameters import CLASS_GAUSSIAN_HYPERPARAMETERS
from mada.models.principal_axes import compute_eigenpairs, compute_principal_axes
from mada.pseudo_labels.hyperparameters import PSEUDO_LABEL_HYPERPARAMETERS as HYPERPARAMETERS
from mada.pseudo_labels.linear_probe import SourceLinearProbe
from mada.transport import count_by_class

_MAX_RESIDUAL_COUNT = 4096
_EPSILON = 1e-12


def estimate_offset(
    probe: SourceLinearProbe,
    target: Tensor,
    prior_logits: Tensor,
    assign_classes: Callable[[Tensor], Tensor],
    smooth_probabilities: Callable[[Tensor], Tensor],
    use_clusters: bool,
) -> tuple[Tensor, Tensor]:
    """Alternate between estimating the labels and the offset.

    Parameters
    ----------
    probe : SourceLinearProbe
        The classifier of the C source classes.
    target : Tensor of shape (n_target, d)
        Embeddings.
    prior_logits : Tensor broadcastable to (n_target, C)
        Added to the probe's logits.
    assign_classes : callable
        Maps logits of shape (n_target, C) to probabilities.
    smooth_probabilities : callable
        Maps probabilities of shape (n_target, C) to smoothed probabilities.
    use_clusters : bool
        Whether the scores include the distances to the target's class means.

    Returns
    -------
    probabilities : Tensor of shape (n_target, C)
    offset : Tensor of shape (d,)
    """
    means, weights, bias = probe.means, probe.weights, probe.bias + prior_logits
    target_mean = target.mean(0)
    mean_difference, target = target_mean - probe.center, target - target_mean
    logits, class_logits, difference_logits = target @ weights, means @ weights, mean_difference @ weights
    shift_fraction = _estimate_domain_shift_fraction(mean_difference, probe, logits)
    if use_clusters:
        _, components = compute_principal_axes(target, HYPERPARAMETERS.principal_component_count)
        projected_target, projected_means = target @ components, means @ components
        projected_residuals = probe.residuals @ components

    probabilities = smooth_probabilities(
        (logits + (1 - shift_fraction) * difference_logits + bias).softmax(1)
    )
    for _ in range(HYPERPARAMETERS.offset_iterations):
        proportions = probabilities.mean(0)
        scale = _estimate_scale(probabilities, logits, class_logits, difference_logits, shift_fraction)
        label_shift = scale * proportions @ means
        scores = logits + label_shift @ weights + bias
        if use_clusters:
            prior_means = scale * (projected_means - proportions @ projected_means)
            # The less uniform the proportions, the likelier it is that a cluster is part of a large class.
            uniformity = proportions.clamp_max(1 / len(proportions)).sum()
            distances = _compute_cluster_distances(
                projected_target, probabilities, prior_means, projected_residuals
            )
            scores -= HYPERPARAMETERS.cluster_weight * uniformity**2 * distances
        probabilities = smooth_probabilities(assign_classes(scores))

    # Centering a single-class target moves it between all classes, which lowers the confidence. Its mean
    # difference is then the class mean and not an offset.
    uncentered = smooth_probabilities((logits + difference_logits + bias).softmax(1))
    if probabilities.amax(1).mean() < HYPERPARAMETERS.min_confidence_ratio * uncentered.amax(1).mean():
        return uncentered, torch.zeros_like(mean_difference)
    is_safe_class = _select_offset_classes(probe, probabilities.mean(0), scale)
    if is_safe_class.all():
        return probabilities, mean_difference - label_shift
    safe_probabilities, safe_means = probabilities[:, is_safe_class], means[is_safe_class]
    safe_probabilities /= safe_probabilities.sum()
    expected_mean = safe_means.mean(0).lerp(safe_probabilities.sum(0) @ safe_means, scale)
    return probabilities, mean_difference + safe_probabilities.sum(1) @ target - expected_mean


def _select_offset_classes(probe: SourceLinearProbe, proportions: Tensor, scale: Tensor) -> Tensor:
    """Mark the classes, of shape (C,), from which the saved offset may be computed.

    The offset is linear in the source's class means, and the model file holds those of the large classes. The
    remainder, a weighted mean of the samples of small classes, must not be dominated by a few of them.
    """
    min_size = CLASS_GAUSSIAN_HYPERPARAMETERS.min_samples_per_class
    class_sizes = count_by_class(probe.labels, len(proportions), proportions.dtype)
    is_large = class_sizes >= min_size
    small_weights = ((1 - scale) / len(proportions) + scale * proportions).abs() * ~is_large
    is_concealed = small_weights.sum() ** 2 >= min_size * (small_weights.square() / class_sizes).sum()
    is_needed = (proportions * is_large).sum() < HYPERPARAMETERS.min_large_class_proportion
    return is_large | is_concealed | is_needed


def _estimate_domain_shift_fraction(
    mean_difference: Tensor, probe: SourceLinearProbe, centered_logits: Tensor
) -> Tensor:
    """Estimate the fraction, in [0, 1], of the mean difference's effect on the logits that is domain shift.

    A label shift moves the mean only within the span of the class means, so the component orthogonal to that
    span is offset. The source residuals give the expected effect on the logits of a vector of that norm.
    A label shift also cannot make the target's logits larger in mean square than the source's.
    """
    means, residuals = probe.means, probe.residuals[:: math.ceil(len(probe.residuals) / _MAX_RESIDUAL_COUNT)]
    basis = torch.linalg.svd(means, full_matrices=False).Vh[: min(len(means) - 1, len(mean_difference) // 2)]

    def compute_orthogonal_energy(vectors: Tensor) -> Tensor:
        return (vectors.norm(dim=-1).square() - (vectors @ basis.T).square().sum(-1)).mean().clamp_min(0)

    def compute_logit_energy(vectors: Tensor) -> Tensor:
        return (vectors @ probe.weights).square().sum(-1).mean()

    difference_energy, residual_energy = map(compute_logit_energy, (mean_difference, residuals))
    expected_energy = (
        HYPERPARAMETERS.domain_shift_tolerance
        * compute_orthogonal_energy(mean_difference)
        * residual_energy
        / (compute_orthogonal_energy(residuals) + _EPSILON)
    )
    target_energy = difference_energy + centered_logits.square().sum(1).mean()
    excess_energy = (target_energy - compute_logit_energy(means) - residual_energy).clamp_min(0)
    return ((expected_energy + excess_energy) / (difference_energy + _EPSILON)).clamp_max(1)


def _estimate_scale(
    probabilities: Tensor,
    logits: Tensor,
    class_logits: Tensor,
    difference_logits: Tensor,
    shift_fraction: Tensor,
) -> Tensor:
    """Estimate the ratio of target to source class separation, by least squares on the logits.

    The fit uses the between-class spread of the target, and the fraction of the mean difference that is not
    domain shift. Only the latter is informative for a single-class target. The scale exceeds 1 only by the
    factor by which soft labels understate the proportions: a larger one would explain any mean difference
    as a label shift.
    """
    proportions = probabilities.mean(0)
    mean_logits = proportions @ class_logits
    deviations = class_logits - mean_logits
    weight = HYPERPARAMETERS.mean_difference_weight * (1 - shift_fraction)
    covariance = (
        shift_fraction * (probabilities.T @ logits * deviations).sum() / len(probabilities)
        + weight * difference_logits @ mean_logits
    )
    variance = shift_fraction * proportions @ deviations.square().sum(1) + weight * mean_logits.square().sum()
    return (covariance / (variance + _EPSILON)).clamp_min(0).minimum(1 / probabilities.amax(1).mean())


def _compute_cluster_distances(
    target: Tensor, probabilities: Tensor, prior_means: Tensor, source_residuals: Tensor
) -> Tensor:
    """Compute squared Mahalanobis distances, of shape (n_target, C), to the target's class means.

    The means are shrunk toward ``prior_means``. They are leave-one-out, so that a sample does not reinforce
    its own label. If the classes form no clusters, the means nearly coincide and no class is favored.
    """
    mean_count, covariance_count = HYPERPARAMETERS.mean_prior_count, HYPERPARAMETERS.covariance_prior_count
    class_sizes = probabilities.sum(0) + mean_count
    means = (probabilities.T @ target + mean_count * prior_means) / class_sizes[:, None]
    residuals = target - probabilities @ means
    prior_scatter = source_residuals.T @ source_residuals * (covariance_count / len(source_residuals))
    covariance = (residuals.T @ residuals + prior_scatter) / (len(residuals) + covariance_count)
    variances, axes = compute_eigenpairs(covariance)
    variances = variances.lerp(variances.mean(), HYPERPARAMETERS.covariance_shrinkage)
    whitening = axes * variances.clamp_min(_EPSILON).rsqrt()
    distances = torch.cdist(target @ whitening, means @ whitening)
    return (distances * class_sizes / (class_sizes - probabilities)).square()
