"""Cross-validation on the source, which bounds the accuracy estimate.

The ensemble's members agree wherever the source determines a boundary, even if the labels on both sides of it
are mostly noise. Only held-out labels show that.
"""

import torch
from torch import Tensor

from mada.assessment.hyperparameters import ASSESSMENT_HYPERPARAMETERS, AssessmentHyperparameters
from mada.pseudo_labels.embeddings import DomainEmbeddings
from mada.pseudo_labels.linear_probe import SourceLinearProbe
from mada.pseudo_labels.probability_compression import get_chunk_size
from mada.scores.accuracy import compute_class_proportions


def estimate_max_accuracy(
    embeddings: DomainEmbeddings,
    predicted_labels: Tensor,
    hyperparameters: AssessmentHyperparameters = ASSESSMENT_HYPERPARAMETERS,
) -> float:
    """Estimate the accuracy of a linear probe on held-out source samples, at the target's class proportions.

    Parameters
    ----------
    embeddings : DomainEmbeddings
        On the CPU.
    predicted_labels : Tensor of shape (n_target,)
        They give the proportions. A class that cannot be validated counts as always correct.
    hyperparameters : AssessmentHyperparameters

    Returns
    -------
    float
        1 if the source was synthesized from the target.
    """
    source, labels, num_classes = embeddings.source, embeddings.source_labels, embeddings.num_classes
    is_validated = labels.bincount()[labels] >= hyperparameters.min_validated_class_size
    if embeddings.supervision.has_zero_shot_source or not is_validated.any():
        return 1.0
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    stratified = shuffled[labels[shuffled].argsort(stable=True)]
    stratified = stratified[is_validated[stratified]]
    error_counts, held_out_counts = torch.zeros(2, num_classes)
    for fold in range(hyperparameters.fold_count):
        held_out = stratified[fold :: hyperparameters.fold_count]
        is_training = torch.ones_like(is_validated).index_fill_(0, held_out, False)
        probe = SourceLinearProbe.fit(source[is_training], labels[is_training])
        for indices in held_out.split(get_chunk_size(num_classes)):
            logits = (source[indices] - probe.center) @ probe.weights + probe.bias
            is_error = probe.classes[logits.argmax(1)] != labels[indices]
            error_counts += labels[indices][is_error].bincount(minlength=num_classes)
        held_out_counts += labels[held_out].bincount(minlength=num_classes)
        if held_out_counts.sum() >= hyperparameters.min_held_out_count:
            break
    error_rates = error_counts / held_out_counts.clamp_min(1)
    return 1 - (compute_class_proportions(predicted_labels, num_classes) @ error_rates).item()
