"""Source loss + source-guided uncertainty + class-reweighted relaxed IMD."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional

from mada.critics import Critic, MarginCritic, Source, Target, TransportCritic
from mada.critics.base import validate_arguments
from mada.objective.base import DEFAULT_WARMUP, Adaptation, CleanView, Fraction, Objective
from mada.objective.batch_validation import validate_batch_shapes
from mada.objective.budget import BatchBudget
from mada.objective.defaults import resolve_auto_value
from mada.objective.diagnostics import CriticRecord, Diagnostics
from mada.objective.hyperparameters import OBJECTIVE_HYPERPARAMETERS as HYPERPARAMETERS
from mada.objective.memory_bank import FeatureMemoryBank
from mada.objective.pseudo_labelers import OfflinePseudoLabeler, OnlinePseudoLabeler
from mada.objective.resampler import Resampler
from mada.objective.schedule import Schedule
from mada.objective.uncertainty import Uncertainty, compute_uncertainty
from mada.pseudo_labels.embeddings import DomainEmbeddings
from mada.pseudo_labels.hyperparameters import PSEUDO_LABEL_HYPERPARAMETERS
from mada.pseudo_labels.solver import PseudoLabelSolver
from mada.transport import Relaxation

Auto = Literal["auto"]


class MadaLoss(Objective):
    """loss = source cross-entropy + λ_u · uncertainty + λ_c · relaxed IMD.

    Call it once per step (see ``forward``). It is differentiable in the source and target features and
    logits. It has state: move it to the device, save its ``state_dict`` with the network's, and pass its
    ``parameters()`` to the optimizer. docs/method.md has the algorithm and the value of each ``"auto"``.

    Parameters
    ----------
    num_classes, feature_dim : int
        K and d.
    steps : int
        Number of training steps.
    target_size : int, optional
        Number of target samples, if each call passes their indices as ``rows``. ``guide``, ``centre``,
        ``neighbour_weight`` and ``lift`` require it. Without it, the default critic is ``TransportCritic``,
        λ_u is 0.3 and ``rebalance`` is 1.
    pretrained : bool
        Whether the encoder starts from trained weights. It selects the default critic and each ``"auto"``.
    critic : Critic, optional
        Estimator of the IMD.
    critic_weight : float
        λ_c. 0 disables the term.
    relaxation : {"none", "global", "per_class"}
        No class budget, b = β·p, or a budget for each class with Σ b ≤ β.
    beta : float, "per_batch" or "auto"
        β. ``"per_batch"`` derives it from the class proportions of the batch's pseudo-labels.
    uncertainty : {"guided", "min_entropy", "shannon", "renyi", "hinge", "none"}
        Definition 4, or an unguided form: H∞, Shannon entropy, Rényi entropy of order 2, or the hinge loss.
    uncertainty_weight : float or "auto"
        λ_u. 0 disables the term.
    guide : {"auto", "model", "anchor", "clusters"}
        The pseudo-labeler, h in Definition 4: the network on the unaugmented view (``model``), a linear probe
        of the source (``anchor``), or that probe with the target's class means (``clusters``).
    centre : bool or "auto"
        Whether to estimate the target's offset from the source, which the network subtracts.
    neighbour_weight : float or "auto"
        Fraction of a sample's pseudo-label that comes from its neighbors. 0 disables the k-NN graph, also in
        label correction and open-set detection.
    lift : float or "auto"
        Exponent of peak normalization, which compensates for a class whose scores are low everywhere. 1
        assumes that every class occurs in the target.
    threshold : float or "auto"
        Minimum confidence of a pseudo-label.
    rebalance : float or "auto"
        Target samples are drawn ∝ (proportion of their pseudo-label)^−rebalance.
    warmup : float
        Fraction of the steps that use only the source. The rest of the schedule scales with it.

    Attributes
    ----------
    offset : Tensor of shape (d,)
        In a custom loop, the vector to subtract from the target features before the head.

    References
    ----------
    Dhouib and Maghsudi (2022). Connecting Sufficient Conditions for Domain Adaptation: Source-Guided
    Uncertainty, Relaxed Divergences and Discrepancy Localization.
    """

    uses_critic = True
    guide: OnlinePseudoLabeler | OfflinePseudoLabeler
    offset: Tensor

    @validate_arguments
    def __init__(
        self,
        num_classes: int,
        feature_dim: int,
        *,
        steps: int = 3000,
        target_size: int | None = None,
        pretrained: bool = False,
        critic: Critic | None = None,
        critic_weight: NonNegativeFloat = 1.0,
        relaxation: Relaxation = "per_class",
        beta: NonNegativeFloat | Literal["auto", "per_batch"] = "auto",
        uncertainty: Uncertainty | Literal["none"] = "guided",
        uncertainty_weight: NonNegativeFloat | Auto = "auto",
        guide: Literal["auto", "model", "anchor", "clusters"] = "auto",
        centre: bool | Auto = "auto",
        neighbour_weight: Fraction | Auto = "auto",
        lift: Fraction | Auto = "auto",
        threshold: Fraction | Auto = "auto",
        rebalance: Fraction | Auto = "auto",
        warmup: Fraction = DEFAULT_WARMUP,
    ) -> None:
        super().__init__(
            num_classes=num_classes,
            feature_dim=feature_dim,
            steps=steps,
            target_size=target_size,
            warmup=warmup,
            ramp=warmup,
        )
        if target_size is None:
            if guide not in ("auto", "model") or centre is True or {neighbour_weight, lift} - {"auto", 0}:
                raise ValueError(
                    f"{guide=}, {centre=}, {neighbour_weight=}, {lift=}: these settings act on the whole "
                    "target, but target_size=None. Pass target_size=, and rows= in each call."
                )
            guide = "model"
            if uncertainty_weight == "auto":
                uncertainty_weight = HYPERPARAMETERS.unindexed_uncertainty_weight
            if rebalance == "auto":
                rebalance = HYPERPARAMETERS.unindexed_rebalance
        resolve_value = partial(resolve_auto_value, pretrained=pretrained)
        guide, total_budget = resolve_value("guide", guide), resolve_value("beta", beta)
        neighbor_weight = resolve_value("neighbour_weight", neighbour_weight)
        peak_exponent = resolve_value("lift", lift)
        self.centre = resolve_value("centre", centre)
        self.threshold = resolve_value("threshold", threshold)
        self.rebalance = resolve_value("rebalance", rebalance)
        self.uncertainty_weight = resolve_value("uncertainty_weight", uncertainty_weight)
        self.uncertainty, self.critic_weight = uncertainty, critic_weight

        if critic is None:
            critic_class = TransportCritic if pretrained or not target_size else MarginCritic
            critic = critic_class(num_classes=num_classes, feature_dim=feature_dim)
        self.critic = critic
        self.budget = BatchBudget(
            num_classes, relaxation, None if total_budget == "per_batch" else total_budget
        )

        size, self.uses_clean_view = target_size or 0, guide == "model"
        if guide == "model":
            self.guide = OnlinePseudoLabeler(size, num_classes, neighbor_weight, peak_exponent)
        else:
            self.guide = OfflinePseudoLabeler(size, num_classes)
        self.solver = PseudoLabelSolver(
            use_clusters=guide != "anchor",
            neighbor_weight=neighbor_weight,
            lift=peak_exponent,
            relaxation=relaxation,
            beta=PSEUDO_LABEL_HYPERPARAMETERS.assignment_beta
            if total_budget == "per_batch"
            else total_budget,
            critic_weight=critic_weight,
        )
        # With guide="model", delay the uncertainty term by one warm-up period. The critic aligns the
        # features first, so that the pseudo-labels do not reinforce the source-only model's errors.
        start, ramp = self.schedule
        is_delayed = guide == "model" and critic_weight
        self.guide_schedule = Schedule(2 * start, ramp) if is_delayed else Schedule(start, 0)

        self.resampler, self.memory = Resampler(num_classes), FeatureMemoryBank(size, num_classes)
        self.register_buffer("offset", torch.zeros(feature_dim))
        self._critic_record: CriticRecord | None = None

    @property
    def is_capturable(self) -> bool:
        """Whether the pseudo-labels are stored between fits, and the critic is capturable."""
        return isinstance(self.guide, OfflinePseudoLabeler) and self.critic.is_capturable

    def prepare(self, get_embeddings: Callable[[], DomainEmbeddings], /) -> Tensor | None:
        """Fit the pseudo-labeler if a fit is due, and return any new offset, of shape (d,)."""
        if not self._is_fit_due():
            return None
        embeddings = get_embeddings()
        needs_solver = self.centre or embeddings.supervision.has_unknown_class
        if isinstance(self.guide, OnlinePseudoLabeler) and not needs_solver:
            self.guide.fit(embeddings)
            return None
        pseudo_labels = self._solve_pseudo_labels(self.solver, embeddings)
        if isinstance(self.guide, OnlinePseudoLabeler):
            self.guide.fit(embeddings, pseudo_labels.classes)
        else:
            self.guide.store_labels(embeddings, pseudo_labels.classes, pseudo_labels.confidence)
        return pseudo_labels.offset if self.centre else None

    def adapt(self, source: Source, target: Target, clean: CleanView) -> Adaptation:
        """Compute the uncertainty and critic terms from the batch's pseudo-labels."""
        probabilities, uncertainty = self.guide(clean), None
        if self.uncertainty != "none" and self.uncertainty_weight:
            uncertainty = compute_uncertainty(self.uncertainty, target.logits, probabilities, self.threshold)
            uncertainty = (
                self.uncertainty_weight * self.guide_schedule.compute_weight(self.step) * uncertainty
            )
        if not self.critic_weight:
            return Adaptation(uncertainty)

        weight: Tensor | float = self.critic_weight
        if (mask := self.guide.compute_alignment_mask(probabilities, self.threshold)) is not None:
            indices = _repeat_selected_indices(mask)
            target, probabilities = (
                Target(target.features[indices], target.logits[indices]),
                probabilities[indices],
            )
            weight = weight * mask.float().mean()
        estimate = self.critic(source, target, self.budget(source.labels, probabilities))
        self._critic_record = CriticRecord(
            estimate.class_budget, estimate.violation, estimate.plan, source.labels, target.logits.detach()
        )
        return Adaptation(uncertainty, weight * estimate.discrepancy, estimate.adversary)

    def target_classes(self) -> Tensor | None:
        """Return the pseudo-labels, of shape (target_size,), once they are fitted."""
        return self.guide.classes if self.guide.is_ready else None

    def sampling_exponent(self) -> float:
        """Return ``rebalance``."""
        return self.rebalance

    def compile_parts(self) -> None:
        """Compile the critic."""
        self.critic.compile()

    def diagnostics(self) -> Diagnostics | None:
        """Summarize the critic's latest estimate, without calling a solver."""
        return None if self._critic_record is None else self._critic_record.compute_diagnostics()

    def forward(
        self,
        source_features: Tensor,
        source_logits: Tensor,
        source_labels: Tensor,
        target_features: Tensor,
        target_logits: Tensor,
        clean: tuple[Tensor, Tensor] | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Compute the total loss of one step of a custom loop, for a uniformly drawn target batch.

        A non-finite input may give a non-finite loss, but does not affect later steps.

        Parameters
        ----------
        source_features, source_logits, source_labels : Tensor
            Of shape (n_source, d), (n_source, K) and (n_source,).
        target_features, target_logits : Tensor
            Of shape (n_target, d) and (n_target, K).
        clean : tuple of Tensor, optional
            The unaugmented view: features and logits of the same target samples without augmentation or
            dropout, for the pseudo-labeler. No gradient flows through them. The default is the training view.
        rows : Tensor of shape (n_target,), optional
            Sample indices, from 0 to ``target_size`` − 1. They are ignored in evaluation mode.

        Returns
        -------
        Tensor of shape ()
        """
        source, target = (
            Source(source_features, source_logits, source_labels),
            Target(target_features, target_logits),
        )
        indices = None
        if self.training and rows is not None:
            indices = torch.as_tensor(rows, device=self.offset.device).long()
        view = CleanView(*(clean or target), indices)
        validate_batch_shapes(source, target, view, self.num_classes, self.feature_dim)
        if self.training and (indices is None) != (self.target_size is None):
            raise ValueError(
                f"rows is {'missing' if indices is None else 'set'}, but target_size={self.target_size}. "
                "Pass both target_size= to MadaLoss and rows= in each call, or neither."
            )
        if indices is not None and not self.guide.is_final:
            self._prepare_from_memory(source, view)

        if indices is not None and self.guide.is_ready:
            probabilities = functional.one_hot(self.guide.classes[indices], self.num_classes)
        else:
            probabilities = view.logits.detach().float().softmax(1)
        selected = self.resampler(probabilities, self.rebalance)
        target = Target(target.features[selected] - self.offset, target.logits[selected])
        view = CleanView(
            view.features[selected], view.logits[selected], None if indices is None else indices[selected]
        )
        return torch.stack(self.compute_terms(source, target, view)).sum()

    def _is_fit_due(self) -> bool:
        elapsed_steps = self.step - self.guide_schedule.start
        if elapsed_steps < 0 or self.guide.is_final:
            return False
        interval = max(
            HYPERPARAMETERS.min_refit_interval, math.ceil(self.steps / HYPERPARAMETERS.max_refit_count)
        )
        return not self.guide.is_ready or elapsed_steps % interval == 0

    def _prepare_from_memory(self, source: Source, view: CleanView) -> None:
        """Store the batches in the memory bank, and call ``prepare`` on its contents if a fit is due."""
        self.memory.store_batch(source, view, self.step)
        if self._is_fit_due() and self.memory.is_complete:
            with torch.autocast(self.offset.device.type, enabled=False):
                offset = self.prepare(self.memory.get_embeddings)
            self.offset = self.offset if offset is None else offset
        elif not self.guide.is_ready and self.step == (self.guide_schedule.start + self.steps) // 2:
            warnings.warn(
                f"rows has not covered all target_size={self.target_size} indices by step {self.step}, so "
                "MadaLoss cannot fit its pseudo-labels. Check target_size, and draw the target in shuffled "
                "epochs.",
                stacklevel=2,
            )


def _repeat_selected_indices(mask: Tensor) -> Tensor:
    """Cycle through the indices where ``mask`` is true. The fixed length avoids a device synchronization."""
    positions = torch.arange(len(mask), device=mask.device) % mask.sum().clamp_min(1)
    return mask.argsort(descending=True, stable=True)[positions]
