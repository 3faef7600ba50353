"""Scores a trained model's predictions against the ensemble, without the held-out target labels."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mada.assessment.calibration import fit_calibration
from mada.assessment.ensemble import compute_ensemble_votes, compute_head_votes
from mada.assessment.estimates import estimate_accuracy
from mada.assessment.hyperparameters import ASSESSMENT_HYPERPARAMETERS, AssessmentHyperparameters
from mada.assessment.source_validation import estimate_max_accuracy
from mada.assessment.subset import LabeledEmbeddings
from mada.models.calibration import Calibration, compute_vote_margin
from mada.pseudo_labels.embeddings import DomainEmbeddings
from mada.pseudo_labels.hyperparameters import PSEUDO_LABEL_HYPERPARAMETERS
from mada.pseudo_labels.label_correction import compute_posterior_mean
from mada.pseudo_labels.open_set import apply_unknown_probability
from mada.pseudo_labels.solver import ChunkPseudoLabels, PseudoLabelSolver


class Assessment(NamedTuple):
    """The result of ``assess_predictions``.

    Attributes
    ----------
    vote_margin, source_only_vote_margin : float
        The ensemble's mean vote margin for the predictions of the run and of the source-only model.
    unsupervised_vote_margin : float
        The same for the pseudo-labels, with the user's target labels left out of both them and the votes.
    max_accuracy : float
        Upper bound of the accuracy estimates, from cross-validation on the source.
    unknown_fraction : float
        Fraction of the target that matches no source class.
    calibration : Calibration
    kernel_features : Tensor of shape (n_samples, kernel_dim)
        Gaussian process features of the run's own embeddings, for active learning.
    pseudo_label_probabilities : Tensor of shape (n_samples, num_classes)
        Pseudo-labels of the run's own embeddings, for active learning.
    """

    vote_margin: float
    source_only_vote_margin: float
    unsupervised_vote_margin: float
    max_accuracy: float
    unknown_fraction: float
    calibration: Calibration
    kernel_features: Tensor
    pseudo_label_probabilities: Tensor


class _EnsembleVotes(NamedTuple):
    """Votes (n_samples, num_classes) with and without the target labels, and the matching pseudo-labels."""

    votes: Tensor
    unsupervised_votes: Tensor
    pseudo_labels: ChunkPseudoLabels


@torch.no_grad()
def assess_predictions(
    adapted: LabeledEmbeddings,
    source_only: LabeledEmbeddings,
    evaluation_mask: Tensor,
    training_solution: ChunkPseudoLabels | None = None,
    hyperparameters: AssessmentHyperparameters = ASSESSMENT_HYPERPARAMETERS,
) -> Assessment:
    """Compute the vote margins of a run and of its source-only model, and calibrate the run's confidence.

    The ensemble is fitted on the source-only model's embeddings, which adaptation has not changed. If the
    run's embeddings differ from them, that ensemble is biased towards the source-only model. A second
    ensemble, on the run's embeddings and biased towards the run, then also compares the two models. The mean
    of the two margin differences sets ``source_only_vote_margin``.

    If the run's embeddings are wider, because they append a fine-tuned backbone's to the source-only model's,
    the first ensemble cannot see what fine-tuning has added. All margins then use the mean of both votes.

    Parameters
    ----------
    adapted, source_only : LabeledEmbeddings
        The two models' outputs on the same samples, of which none is an outlier.
    evaluation_mask : Tensor of shape (n_samples,)
        Marks the samples to average over, which have no training label.
    training_solution : ChunkPseudoLabels, optional
        The last pseudo-labels of training. They are reused where fitting again would give the same result.
    hyperparameters : AssessmentHyperparameters

    Returns
    -------
    Assessment
    """
    num_classes = adapted.embeddings.num_classes

    def compute_mean_margin(votes: Tensor, labels: Tensor) -> float:
        label_mask = labels[:, None] == torch.arange(num_classes)
        return compute_vote_margin(votes, label_mask)[evaluation_mask].mean().item()

    ensemble = adapted_ensemble = _collect_votes(source_only.embeddings, training_solution, hyperparameters)
    if not torch.equal(adapted.embeddings.target, source_only.embeddings.target):
        adapted_ensemble = _collect_votes(adapted.embeddings, training_solution, hyperparameters)
    if adapted.embeddings.target.shape[1] > source_only.embeddings.target.shape[1]:
        ensemble = adapted_ensemble._replace(
            votes=adapted_ensemble.votes.lerp(ensemble.votes, 0.5),
            unsupervised_votes=adapted_ensemble.unsupervised_votes.lerp(ensemble.unsupervised_votes, 0.5),
        )
        adapted_ensemble = ensemble
    vote_margin = compute_mean_margin(ensemble.votes, adapted.labels)
    source_only_margin = compute_mean_margin(ensemble.votes, source_only.labels)
    if adapted_ensemble is not ensemble:
        margin_gain = compute_mean_margin(adapted_ensemble.votes, adapted.labels)
        margin_gain -= compute_mean_margin(adapted_ensemble.votes, source_only.labels)
        source_only_margin = (source_only_margin + vote_margin - margin_gain) / 2

    soft_labels = ensemble.votes.lerp(
        ensemble.pseudo_labels.probabilities, hyperparameters.calibration_pseudo_label_weight
    )
    max_accuracy = estimate_max_accuracy(adapted.embeddings, adapted.labels, hyperparameters)
    accuracy = estimate_accuracy(vote_margin, num_classes, hyperparameters, max_accuracy).value
    unsupervised_labels = ensemble.pseudo_labels.unsupervised_probabilities.argmax(1)
    pseudo_labels = adapted_ensemble.pseudo_labels
    is_unknown = pseudo_labels.unknown_probability[evaluation_mask] > hyperparameters.unknown_threshold
    return Assessment(
        vote_margin=vote_margin,
        source_only_vote_margin=source_only_margin,
        unsupervised_vote_margin=compute_mean_margin(ensemble.unsupervised_votes, unsupervised_labels),
        max_accuracy=max_accuracy,
        unknown_fraction=is_unknown.float().mean().item(),
        calibration=fit_calibration(adapted, soft_labels, accuracy, evaluation_mask, hyperparameters),
        kernel_features=pseudo_labels.kernel_features,
        pseudo_label_probabilities=pseudo_labels.probabilities,
    )


def _collect_votes(
    embeddings: DomainEmbeddings,
    training_solution: ChunkPseudoLabels | None,
    hyperparameters: AssessmentHyperparameters,
) -> _EnsembleVotes:
    """Smooth the ensemble's votes on the k-NN graph, then add the unknown class and the target labels.

    The solver and the graph weight are the defaults, not the run's, so that all runs are scored alike.
    """
    pseudo_labels = PseudoLabelSolver().solve_single_chunk(embeddings, previous=training_solution)
    source_class_votes = pseudo_labels.graph.smooth_scores(
        _compute_source_class_votes(embeddings, pseudo_labels, hyperparameters),
        PSEUDO_LABEL_HYPERPARAMETERS.neighbor_weight,
    )
    votes = torch.zeros_like(pseudo_labels.probabilities)
    votes.index_copy_(1, pseudo_labels.probe.classes, source_class_votes)
    if embeddings.supervision.has_unknown_class:
        # Agreement of the members on a source class is evidence against the unknown class.
        discount = hyperparameters.unknown_vote_discount * votes.amax(1)
        votes = apply_unknown_probability(votes, pseudo_labels.unknown_probability * (1 - discount))
    target_labels = embeddings.supervision.target_labels
    if target_labels is None:
        return _EnsembleVotes(votes, votes, pseudo_labels)
    posterior_mean = compute_posterior_mean(
        votes, pseudo_labels.kernel_features, target_labels, prior_weight=1
    )
    return _EnsembleVotes(functional.normalize(posterior_mean.clamp_min(0), p=1), votes, pseudo_labels)


def _compute_source_class_votes(
    embeddings: DomainEmbeddings, pseudo_labels: ChunkPseudoLabels, hyperparameters: AssessmentHyperparameters
) -> Tensor:
    """Return votes of shape (n_samples, n_source_classes), with those of any zero-shot classifier."""
    probe, supervision, target = pseudo_labels.probe, embeddings.supervision, embeddings.target
    zero_shot = None if supervision.zero_shot is None else supervision.zero_shot.select_classes(probe.classes)
    if zero_shot is not None and supervision.has_zero_shot_source:
        # A source that was synthesized from the target is no independent evidence.
        return compute_head_votes(zero_shot.weights, zero_shot.bias, target, hyperparameters)
    votes = compute_ensemble_votes(
        embeddings.source, probe.labels, target - pseudo_labels.offset, len(probe.classes), hyperparameters
    )
    if zero_shot is None:
        return votes
    zero_shot_weight = hyperparameters.zero_shot_vote_weight * zero_shot.trust.mean()
    return votes.lerp_(zero_shot.compute_log_likelihoods(target).softmax(1), zero_shot_weight)
