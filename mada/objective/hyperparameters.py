"""The tuned numbers of the objectives."""

from dataclasses import dataclass
from typing import Literal

from mada.pseudo_labels.hyperparameters import PSEUDO_LABEL_HYPERPARAMETERS


@dataclass(frozen=True, kw_only=True)
class AutoValues:
    """The values of ``auto`` in one training mode. Each field is named after its ``method`` setting."""

    beta: float | Literal["per_batch"] = "per_batch"
    """Total class budget."""
    uncertainty_weight: float = 1.0
    """Weight of the uncertainty term."""
    guide: Literal["model", "anchor", "clusters"]
    """Source of the pseudo-labels."""
    centre: bool
    """Whether the offset is estimated and subtracted."""
    neighbour_weight: float
    """Weight with which the pseudo-labels are smoothed."""
    lift: float
    """Exponent of peak normalization."""
    threshold: float
    """Minimum confidence of a pseudo-label."""
    rebalance: float
    """Exponent of target sampling."""


@dataclass(frozen=True)
class ObjectiveHyperparameters:
    """The tuned numbers of the objectives. A run saves them in ``hyperparameters.json``."""

    scratch: AutoValues = AutoValues(
        guide="model", centre=False, neighbour_weight=0.6, lift=1.0, threshold=0.7, rebalance=0.9
    )
    """The values of ``auto`` for a randomly initialized encoder."""
    pretrained: AutoValues = AutoValues(
        guide="clusters",
        centre=True,
        neighbour_weight=PSEUDO_LABEL_HYPERPARAMETERS.neighbor_weight,
        lift=0.0,
        threshold=0.6,
        rebalance=0.3,
    )
    """The values of ``auto`` for a pretrained encoder."""
    unindexed_uncertainty_weight: float = 0.3
    """``uncertainty_weight="auto"`` without ``target_size``: unsmoothed pseudo-labels are less accurate."""
    unindexed_rebalance: float = 1.0
    """``rebalance="auto"`` without ``target_size``."""

    max_refit_count: int = 10
    """Fits of the pseudo-labels per run, if the backbone is trained."""
    min_refit_interval: int = 50
    """Minimum number of steps between those fits."""
    min_refresh_interval: int = 25
    """Minimum number of steps between two smoothings of the online pseudo-labels."""
    refreshes_per_epoch: int = 5
    """Smoothings per pass over a large target."""
    reference_class_size: int = 100
    """Samples per class above which the odds of the online neighbor weight grow proportionally."""

    budget_noise_allowance: float = 0.1
    """Label shift of a batch that is attributed to sampling noise."""
    budget_multiplier: float = 2
    """Ratio of β to the label shift. At 1, mass is transported to classes that the target lacks."""

    proportion_momentum: float = 0.02
    """Update rate of the running class proportions, in a custom loop."""
    source_memory_size: int = 4096
    """Source samples in the memory bank, in a custom loop."""

    cdan_max_product_dim: int = 4096
    """CDAN: largest K · d for which the discriminator receives the exact outer product."""
    cdan_projection_dim: int = 1024
    """CDAN: dimension of the random projection that is used otherwise."""
    iwdan_momentum: float = 0.5
    """IWDAN: update rate of the class weights."""
    jumbot_iterations: int = 20
    """JUMBOT: Sinkhorn iterations per batch."""
    shot_refresh_count: int = 15
    """SHOT: updates of the nearest-centroid labels per run."""


OBJECTIVE_HYPERPARAMETERS = ObjectiveHyperparameters()
