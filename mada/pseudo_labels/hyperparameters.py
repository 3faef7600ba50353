"""The tuned numbers of pseudo-labeling."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PseudoLabelHyperparameters:
    """The tuned numbers of pseudo-labeling. A run saves them in ``hyperparameters.json``."""

    # Outliers. The spacing is the median distance within which a reference has a group's size of references.
    min_outlier_target_size: int = 12
    """A smaller target has no outliers, because its medians are unreliable."""
    outlier_centered_ratio: float = 1.05
    """A candidate's distance to the nearest source class, after centering, exceeds this times the median."""
    outlier_uncentered_ratio: float = 0.85
    """The same without centering."""
    extreme_gap_ratio: float = 3.0
    """An extreme sample's gap to the references exceeds this times the spacing and the source's radii."""
    min_degenerate_group_size: int = 5
    """Minimum number of samples in a degenerate group."""
    min_reference_count: int = 20
    """With fewer references no group is degenerate, because the spacing is unreliable."""
    degenerate_spacing_ratio: float = 0.7
    """The radius of that many samples is below this times the spacing."""
    degenerate_radius_ratio: float = 0.3
    """That radius is also below this times their gap to the references."""
    degenerate_gap_ratio: float = 1.2
    """That gap exceeds this times the spacing."""
    degenerate_member_ratio: float = 0.7
    """A sample joins a degenerate group if its distance to the group is below this times its gap."""

    # k-NN graph
    neighbor_count: int = 10
    """Edges per sample."""
    edge_exponent: int = 6
    """An edge's weight is the cosine similarity raised to this power."""
    base_edge_weight: float = 0.2
    """Multiplier of a one-directional edge. A mutual edge gets 1 + this value."""
    neighbor_weight: float = 0.8
    """Fraction of an average sample's smoothed score that comes from its neighbors."""
    cluster_neighbor_weight: float = 0.9
    """The higher ``neighbor_weight`` of open-set scores, which gives a whole cluster one decision."""
    propagation_iterations: float = 3
    """Smoothing runs this value / (1 − weight) + 2 iterations."""
    warm_start_propagation_iterations: float = 0.3
    """Replaces ``propagation_iterations`` when smoothing starts from an earlier solution."""
    max_peak_rank: int = 20
    """Largest rank of the score that peak normalization takes as a class's peak."""
    samples_per_peak_rank: int = 40
    """That rank grows by 1 for this many samples per class."""

    # Linear probe
    probe_weight_decay: float = 0.01
    """Coefficient of the squared norm of the weights in the loss."""
    probe_min_iterations: int = 8
    """L-BFGS iterations for the largest weight matrices."""
    probe_max_iterations: int = 15
    """L-BFGS iterations for small weight matrices."""
    probe_curvature: float = 0.03
    """Trace of the loss's Hessian in the logits, as the preconditioner assumes it."""

    # Offset estimation
    offset_iterations: int = 4
    """Alternations between the labels and the offset."""
    domain_shift_tolerance: float = 1.5
    """Multiple of its expected squared effect on the logits that an offset may have."""
    mean_difference_weight: float = 10
    """Weight of the mean difference, relative to the between-class spread, in the scale estimate."""
    min_confidence_ratio: float = 0.8
    """An offset is discarded if it lowers the mean confidence below this fraction."""
    min_large_class_proportion: float = 0.05
    """Small source classes are left out of the offset only if the others hold this much of the target."""
    principal_component_count: int = 64
    """Principal components of the target in which cluster distances are computed."""
    mean_prior_count: int = 40
    """Pseudo-count of the source-derived prior in each target class mean."""
    covariance_prior_count: int = 500
    """Pseudo-count of the source's within-class covariance in the target's."""
    covariance_shrinkage: float = 0.3
    """Shrinkage of the within-class covariance toward a multiple of the identity."""
    cluster_weight: float = 0.15
    """Weight of the squared cluster distance in the class scores, at uniform class proportions."""

    # Assignment
    assignment_beta: float = 1.0
    """Class budget β of the assignment, unless ``method.beta`` is a number."""
    budget_price: float = 0.5
    """Cost in nats of each sample beyond its class's uniform proportion."""
    max_assignment_classes: int = 1000
    """Above this class count softmax is used: a chunk is too small to estimate class proportions."""

    # Label correction
    label_noise_variance: float = 0.1
    """Observation noise of the Gaussian process, whose prior variance is about 1."""
    prediction_kernel_weight: float = 0.3
    """Weight of the kernel on predicted probabilities, relative to the kernel on embeddings."""
    correction_prior_weight: float = 0.5
    """Weight of the pseudo-labels, against the uniform distribution, in the prior mean."""
    correction_logit_scale: float = 16
    """Factor that converts the posterior mean to logits."""

    # Open set
    prototype_size_divisor: int = 4
    """A class prototype averages n_target / (this value · K) samples."""
    min_prototype_size: int = 4
    """Minimum number of samples in a class prototype."""
    reference_class_divisor: int = 4
    """Source similarities are relative to the mean of the best K / this value classes."""
    prototype_weight: float = 0.7
    """Weight of the similarity to the prototype, against the similarity to the source class mean."""
    presence_threshold: float = 0.3
    """A prototype with less evidence that its class occurs in the target is ignored."""
    presence_ramp: float = 0.3
    """Evidence beyond ``presence_threshold`` at which a prototype has its full weight."""
    large_relative_offset: float = 0.8
    """Offset norm, relative to the mean class mean norm, above which all classes gain evidence."""
    relative_offset_evidence: float = 2
    """Evidence gained per unit of relative offset above ``large_relative_offset``."""
    max_relative_offset: float = 2.0
    """Relative offset above which no sample is detected as unknown."""
    unknown_score_threshold: float = 0.6
    """Known-class score at which the likelihood ratio of unknown to known is 1."""
    unknown_logit_scale: float = 10
    """Factor that converts a known-class score to a log-likelihood ratio."""
    max_unknown_logit: float = 4
    """Bound in nats on that log-likelihood ratio."""
    initial_unknown_proportion: float = 0.3
    """Starting value of the EM estimate of the unknown proportion."""
    unknown_em_iterations: int = 12
    """Iterations of that estimate."""
    base_false_positive_rate: float = 0.13
    """Proportion that is detected as unknown in a target with no unknown class."""

    # Zero-shot classifier
    zero_shot_weight: float = 0.7
    """Weight of the zero-shot log-likelihoods in the class scores."""
    zero_shot_logit_scale: float = 100
    """Factor that converts an image-text cosine similarity to a logit."""
    max_zero_shot_trust: float = 0.95
    """Trust of a class whose zero-shot predictions are perfect or untested."""
    peak_logit_quantile: float = 0.97
    """Quantile of a class's zero-shot logits that is taken as its peak."""
    max_bias_correction: float = 1.5
    """Bound in nats on the correction of a class's zero-shot bias."""
    no_correction_confidence: float = 0.9
    """Mean zero-shot confidence above which the biases are not corrected."""
    full_correction_confidence: float = 0.75
    """Mean zero-shot confidence below which the biases are corrected in full."""

    @property
    def uses_graph(self) -> bool:
        """Whether any score is smoothed on the k-NN graph."""
        return bool(self.neighbor_weight or self.cluster_neighbor_weight)


PSEUDO_LABEL_HYPERPARAMETERS = PseudoLabelHyperparameters()


def select_hyperparameters(neighbor_weight: float | None) -> PseudoLabelHyperparameters:
    """Return the hyperparameters for a value of the setting ``method.neighbour_weight``.

    Parameters
    ----------
    neighbor_weight : float or None
        0 sets every graph weight to 0. Another value, or None for a method without the setting, selects
        the defaults: label correction, open-set detection and source synthesis keep their tuned weights.
    """
    if neighbor_weight == 0:
        return replace(PSEUDO_LABEL_HYPERPARAMETERS, neighbor_weight=0.0, cluster_neighbor_weight=0.0)
    return PSEUDO_LABEL_HYPERPARAMETERS
