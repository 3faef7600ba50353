"""Class-conditional Gaussians of the source's embeddings, which replace its images for a saved run."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mada.models.hyperparameters import CLASS_GAUSSIAN_HYPERPARAMETERS, ClassGaussianHyperparameters
from mada.models.principal_axes import compute_principal_axes

_CLASS_CHUNK_SIZE = 256
_SUBSPACE_ITERATIONS = 4


class ClassGaussians(NamedTuple):
    """One Gaussian for each class, with a low-rank plus diagonal covariance.

    Attributes
    ----------
    means : Tensor of shape (num_classes, width)
        NaN for a class that the source lacks.
    axes : Tensor of shape (rank, width)
        Principal axes of the pooled within-class covariance, each scaled by its standard deviation.
    scales : Tensor of shape (num_classes, rank)
        Each class's standard deviation along the axes, relative to the pooled one.
    residual_std : Tensor of shape (width,)
        Standard deviation of each dimension that the axes do not explain.
    """

    means: Tensor
    axes: Tensor
    scales: Tensor
    residual_std: Tensor

    def sample_embeddings(self, samples_per_class: int) -> tuple[Tensor, Tensor]:
        """Draw embeddings of every class that has a mean, with a fixed seed.

        Returns
        -------
        embeddings : Tensor of shape (n, width)
            The sample mean of each class equals its entry of ``means``.
        labels : Tensor of shape (n,)
        """
        generator = torch.Generator().manual_seed(0)
        classes = self.means.isfinite().all(1).nonzero()[:, 0]
        axis_noise = torch.randn(len(classes), samples_per_class, len(self.axes), generator=generator)
        noise = torch.randn(len(classes), samples_per_class, len(self.residual_std), generator=generator)
        noise.mul_(self.residual_std).add_((axis_noise * self.scales[classes, None]) @ self.axes)
        embeddings = noise.add_(self.means[classes, None] - noise.mean(1, keepdim=True))
        return embeddings.flatten(0, 1), classes.repeat_interleave(samples_per_class)

    def select_classes(self, class_indices: Tensor) -> ClassGaussians:
        """Reindex the classes. An index of -1 is a new class, whose mean is NaN."""
        means = self.means[class_indices].where(class_indices[:, None] >= 0, torch.nan)
        return self._replace(means=means, scales=self.scales[class_indices])


def fit_class_gaussians(
    embeddings: Tensor,
    labels: Tensor,
    head: tuple[Tensor, Tensor],
    class_mask: Tensor,
    hyperparameters: ClassGaussianHyperparameters = CLASS_GAUSSIAN_HYPERPARAMETERS,
    is_source: bool = True,
) -> ClassGaussians:
    """Fit class-conditional Gaussians to labeled embeddings.

    Parameters
    ----------
    embeddings : Tensor of shape (n, width)
    labels : Tensor of shape (n,)
    head : tuple of Tensor
        Weights (num_classes, width) and bias (num_classes,) of a linear classifier of the embeddings. It is
        used to impute the mean of a class that has too few samples.
    class_mask : bool Tensor of shape (num_classes,)
        The classes that get a Gaussian.
    hyperparameters : ClassGaussianHyperparameters
    is_source : bool
        Whether the embeddings are source samples, of which the result must reveal none. Otherwise the labels
        are predictions, and a class with too few starts from the samples that the head scores highest for it.
    """
    width = embeddings.shape[1]
    class_sizes = labels.bincount(minlength=len(class_mask))
    has_enough_samples = class_sizes >= hyperparameters.min_samples_per_class
    sample_mask = has_enough_samples[labels]
    means = torch.zeros_like(head[0]).index_add_(0, labels, embeddings) / class_sizes.clamp_min(1)[:, None]
    weights = head[0] - head[0][class_mask].mean(0)
    origin = means[has_enough_samples].mean(0) if has_enough_samples.any() else embeddings.mean(0)
    for class_indices in (class_mask & ~has_enough_samples).nonzero()[:, 0].split(_CLASS_CHUNK_SIZE):
        if is_source:
            # The head is saved too, so a projection on its weights reveals only one number of the class mean.
            directions = functional.normalize(weights[class_indices])
            estimates = origin + directions * ((means[class_indices] - origin) * directions).sum(1, True)
        else:
            sample_count = min(hyperparameters.min_samples_per_class, len(embeddings))
            estimates = embeddings[(weights[class_indices] @ embeddings.T).topk(sample_count).indices].mean(1)
        means[class_indices] = _shift_to_margin(
            estimates, weights, head[1].where(class_mask, -torch.inf), class_indices, hyperparameters
        )

    deviations = (embeddings - means[labels])[sample_mask]
    if is_source and len(deviations):
        deviations = _clip_deviations(deviations, hyperparameters.max_deviation_ratio)
    if not len(deviations):
        total_std = embeddings.var(0, correction=0).mean().sqrt()
        deviations = (hyperparameters.fallback_std_fraction * total_std).expand(1, width)
    rank = min(hyperparameters.max_rank, len(deviations) // hyperparameters.min_samples_per_axis, width)
    variances, axes = compute_principal_axes(deviations, rank, _SUBSPACE_ITERATIONS)
    axis_stds, axes = variances.flip(0).clamp_min(1e-12).sqrt(), axes.flip(1).T
    coordinates = deviations @ axes.T

    prior_count = hyperparameters.scale_prior_count
    squared_sums = coordinates.new_full((len(means), rank), prior_count)
    if sample_mask.any():
        squared_sums.index_add_(0, labels[sample_mask], (coordinates / axis_stds).square())
    return ClassGaussians(
        means=means.where(class_mask[:, None], torch.nan),
        axes=axes * axis_stds[:, None],
        scales=(squared_sums / (class_sizes * has_enough_samples + prior_count)[:, None]).sqrt(),
        residual_std=(deviations - coordinates @ axes).square().mean(0).sqrt(),
    )


def _clip_deviations(deviations: Tensor, max_ratio: float) -> Tensor:
    """Limit the norms to ``max_ratio`` times their median, so that no unusual sample becomes an axis."""
    norms = deviations.norm(dim=1, keepdim=True)
    if not norms.any():
        return deviations
    clipped = deviations * (max_ratio * norms[norms > 0].median() / norms).clamp_max(1)
    return clipped * (deviations.norm() / clipped.norm())


def _shift_to_margin(
    means: Tensor,
    weights: Tensor,
    bias: Tensor,
    class_indices: Tensor,
    hyperparameters: ClassGaussianHyperparameters,
) -> Tensor:
    """Shift each imputed mean until the head prefers its class to the runner-up."""
    logits = means @ weights.T + bias
    class_logits = logits.gather(1, class_indices[:, None])[:, 0]
    runner_up_logits, runner_up_classes = logits.scatter(1, class_indices[:, None], -torch.inf).max(1)
    margin_deficit = (runner_up_logits + hyperparameters.imputed_logit_margin - class_logits).clamp_min(0)
    direction = weights[class_indices] - weights[runner_up_classes]
    return means + (margin_deficit / direction.square().sum(1).clamp_min(1e-12))[:, None] * direction
