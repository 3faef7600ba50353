"""Detection of target samples that belong to no source class.

The relaxed transport plan gets one more column, with unlimited capacity. A sample's cost for a class is its
distance to the class *prototype*, the mean of the target samples most similar to the source class mean. Its
cost for the extra column is one price that all samples share.
"""

import torch
from torch import Tensor
from torch.nn import functional

from mada.pseudo_labels.hyperparameters import PseudoLabelHyperparameters
from mada.pseudo_labels.linear_probe import SourceLinearProbe
from mada.pseudo_labels.neighbor_graph import NeighborGraph
from mada.transport import compute_class_means


def predict_unknown_probability(
    probe: SourceLinearProbe,
    target: Tensor,
    offset: Tensor,
    graph: NeighborGraph,
    hyperparameters: PseudoLabelHyperparameters,
) -> Tensor:
    """Estimate the probability that each target sample belongs to no source class.

    The price of the extra column is the prior log-odds against being unknown, estimated by EM. It becomes
    prohibitive if the detected proportion does not exceed ``base_false_positive_rate``.

    Parameters
    ----------
    probe : SourceLinearProbe
        Statistics of the source.
    target : Tensor of shape (n_target, d)
        Embeddings.
    offset : Tensor of shape (d,)
        The estimated offset of ``target``.
    graph : NeighborGraph
        The graph of ``target``.
    hyperparameters : PseudoLabelHyperparameters
        The graph weights and the open-set fields are read.

    Returns
    -------
    Tensor of shape (n_target,)
        All 0 if the offset exceeds ``max_relative_offset``, or there are fewer than two samples per class.
    """
    relative_offset = offset.norm() / probe.means.norm(dim=1).mean().clamp_min(1e-12)
    if relative_offset > hyperparameters.max_relative_offset or len(target) < 2 * len(probe.means):
        return torch.zeros_like(target[:, 0])
    known_scores = _compute_known_class_scores(
        probe, target - probe.center - offset, offset, relative_offset, graph, hyperparameters
    )
    logits = hyperparameters.unknown_logit_scale * (hyperparameters.unknown_score_threshold - known_scores)
    logits = logits.clamp(-hyperparameters.max_unknown_logit, hyperparameters.max_unknown_logit)
    proportion = logits.new_tensor(hyperparameters.initial_unknown_proportion)
    for _ in range(hyperparameters.unknown_em_iterations):
        probability = (logits + proportion.logit()).sigmoid()
        proportion = (probability.mean() - hyperparameters.base_false_positive_rate).clamp_min(1e-3)
    return probability


def apply_unknown_probability(probabilities: Tensor, unknown_probability: Tensor) -> Tensor:
    """Move a fraction of each sample's probability mass to the last class.

    Parameters
    ----------
    probabilities : Tensor of shape (n_target, K)
        Not modified.
    unknown_probability : Tensor of shape (n_target,)
        The fraction to move.

    Returns
    -------
    Tensor of shape (n_target, K)
    """
    probabilities = probabilities * (1 - unknown_probability[:, None])
    probabilities[:, -1] += unknown_probability
    return probabilities


def _compute_known_class_scores(
    probe: SourceLinearProbe,
    aligned_target: Tensor,
    offset: Tensor,
    relative_offset: Tensor,
    graph: NeighborGraph,
    hyperparameters: PseudoLabelHyperparameters,
) -> Tensor:
    """Score each sample: about 1 if it is as close to a class as the prototype's members, 0 if unrelated.

    ``aligned_target`` holds the embeddings minus ``probe.center`` and ``offset``.
    """
    means, labels, num_classes = probe.means, probe.labels, len(probe.means)
    unit_target, unit_means = functional.normalize(aligned_target), functional.normalize(means)
    source_cosines = (functional.normalize(probe.residuals + means[labels]) * unit_means[labels]).sum(1)
    expected_cosines = compute_class_means(source_cosines[:, None], labels, num_classes)[:, 0]
    source_similarity = unit_target @ unit_means.T / expected_cosines.clamp_min(0.05)

    member_count = len(unit_target) // (hyperparameters.prototype_size_divisor * num_classes)
    member_count = min(len(unit_target), max(hyperparameters.min_prototype_size, member_count))
    members = graph.smooth_scores(source_similarity, hyperparameters.neighbor_weight).topk(member_count, 0)[1]
    prototypes = functional.normalize(functional.embedding_bag(members.T, unit_target))
    prototype_similarity, source_similarity = (
        graph.smooth_scores(similarity, hyperparameters.cluster_neighbor_weight)
        for similarity in (unit_target @ prototypes.T, source_similarity)
    )
    member_prototype_similarity, member_source_similarity = (
        similarity.gather(0, members).mean(0).clamp_min(0.01)
        for similarity in (prototype_similarity, source_similarity)
    )
    reference_count = min(num_classes, max(2, num_classes // hyperparameters.reference_class_divisor))
    reference_similarity = member_source_similarity.topk(reference_count).values.mean()

    # A class that is absent from the target still has a prototype, whose similarity to the class is low.
    # Under a large offset that also holds for some present classes, so all classes then gain evidence.
    member_means = functional.embedding_bag(members.T, aligned_target) + offset
    cosines = functional.cosine_similarity(member_means, means)
    second_cosine = cosines.topk(min(2, num_classes)).values[-1]
    excess_offset = (relative_offset - hyperparameters.large_relative_offset).clamp_min(0)
    evidence = member_source_similarity / reference_similarity + cosines - second_cosine
    evidence = evidence + hyperparameters.relative_offset_evidence * excess_offset
    presence = ((evidence - hyperparameters.presence_threshold) / hyperparameters.presence_ramp).clamp(0, 1)
    prototype_scores = (prototype_similarity / member_prototype_similarity).clamp_max(1) * presence
    source_scores = source_similarity / reference_similarity
    return source_scores.lerp(prototype_scores, hyperparameters.prototype_weight).amax(1)
