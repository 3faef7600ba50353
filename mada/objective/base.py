"""The base class of the objectives: the source loss, the step count and the schedule."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Annotated, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from mada.critics import Source, Target
from mada.critics.base import validate_arguments
from mada.objective.diagnostics import Diagnostics
from mada.objective.schedule import Schedule
from mada.pseudo_labels.embeddings import DomainEmbeddings
from mada.pseudo_labels.solver import ChunkPseudoLabels, PseudoLabels, PseudoLabelSolver

if TYPE_CHECKING:
    from mada.models.classifier import Network

Fraction = Annotated[float, Field(ge=0, le=1)]
DEFAULT_WARMUP = 0.1


class CleanView(NamedTuple):
    """The network's output on a target batch without augmentation or dropout.

    Attributes
    ----------
    features : Tensor of shape (n_target, d)
    logits : Tensor of shape (n_target, K)
    rows : Tensor of shape (n_target,), optional
        Indices of the samples in the target dataset.
    """

    features: Tensor
    logits: Tensor
    rows: Tensor | None = None


class LossTerms(NamedTuple):
    """The weighted terms of one step's loss, each of shape ().

    Attributes
    ----------
    source : Tensor
        Cross-entropy on the source batch, and on any labeled target batch.
    uncertainty, critic : Tensor
        The adaptation terms that the network minimizes.
    adversary : Tensor
        The loss of a critic's parameters. With DANN's gradient reversal it also trains the encoder.
    """

    source: Tensor
    uncertainty: Tensor
    critic: Tensor
    adversary: Tensor


class Adaptation(NamedTuple):
    """The ``LossTerms`` that depend on the target, before the schedule's weight. Unused terms are None."""

    uncertainty: Tensor | None = None
    critic: Tensor | None = None
    adversary: Tensor | None = None


class Objective(nn.Module):
    """Cross-entropy on the source, plus the terms that a subclass's ``adapt`` returns.

    A subclass takes its settings by keyword, passes all other keywords to this constructor, and defines
    ``adapt``. Overriding the other methods is optional. It stores trained values in parameters and other
    state in buffers, so that checkpoints include them.

    Parameters
    ----------
    num_classes, feature_dim : int
        K and d. A run always passes these, ``steps`` and ``target_size``.
    steps : int
        Number of training steps.
    target_size : int, optional
        Number of target samples.
    warmup : float
        Fraction of the steps that use only the source.
    ramp : float
        Fraction of the steps over which the weight of the adaptation terms then rises to 1.

    Attributes
    ----------
    step : int
        Number of calls of ``compute_terms`` in training mode.
    uses_clean_view : bool
        Whether ``adapt`` needs a second pass over the target batch, without augmentation or dropout.
    uses_critic : bool
        Whether the constructor also receives the run's ``critic``.
    uses_autocast : bool
        Whether ``adapt`` runs under the run's autocast, which speeds up the objective's own networks.
    keeps_source : bool
        Whether the source loss and the training of the head continue after the warm-up.
    view_count : int
        Number of augmented views of each target sample. The target batch holds one whole view after another,
        so ``target.logits.chunk(view_count)`` separates them. The clean view is repeated to match.
    label_smoothing : float
        Of the cross-entropy on labeled samples. A run sets it from ``trainer.label_smoothing``.
    static_schedule_weight : Tensor of shape () or None
        If set, it replaces the schedule's weight. A CUDA graph's owner updates it in place.
    last_solution : ChunkPseudoLabels or None
        The pseudo-label solution on frozen embeddings, for ``PseudoLabelSolver.solve_single_chunk`` to reuse.
        It is a cache, and is not in the ``state_dict``.
    """

    uses_clean_view = uses_critic = uses_autocast = False
    keeps_source = True
    view_count = 1
    label_smoothing = 0.0
    static_schedule_weight: Tensor | None = None
    last_solution: ChunkPseudoLabels | None = None

    @validate_arguments
    def __init__(
        self,
        *,
        num_classes: Annotated[int, Field(ge=2)],
        feature_dim: PositiveInt,
        steps: PositiveInt,
        target_size: PositiveInt | None = None,
        warmup: Fraction = DEFAULT_WARMUP,
        ramp: Fraction = 0.2,
    ) -> None:
        super().__init__()
        self.num_classes, self.feature_dim = num_classes, feature_dim
        self.steps, self.target_size = steps, target_size
        self.schedule = Schedule(round(steps * warmup), round(steps * ramp))
        self.step = 0

    @property
    def is_adapting(self) -> bool:
        """Whether the warm-up has ended."""
        return self.step >= self.schedule.start

    @property
    def is_capturable(self) -> bool:
        """Whether a step can be replayed as a CUDA graph.

        ``adapt`` must then keep static shapes, read no value on the host, and change its state only in place.
        """
        return False

    def adapt(self, source: Source, target: Target, clean: CleanView) -> Adaptation:
        """Compute the adaptation terms. It is called once per step after the warm-up, in at least float32."""
        raise NotImplementedError

    def prepare(self, get_embeddings: Callable[[], DomainEmbeddings], /) -> Tensor | None:
        """Update any state that depends on the whole dataset. The training loop calls this before each step.

        Parameters
        ----------
        get_embeddings : callable
            Returns a ``DomainEmbeddings``. Each call costs a pass over the data.

        Returns
        -------
        Tensor of shape (d,) or None
            A new offset, which the network then subtracts from target embeddings.
        """
        return None

    def target_classes(self) -> Tensor | None:
        """Return the classes, of shape (target_size,), for sampling. None uses the network's predictions."""
        return None

    def sampling_exponent(self) -> float:
        """Return the exponent with which target samples are drawn ∝ (class proportion)^−exponent."""
        return 0.0

    def compile_parts(self) -> None:
        """Apply ``torch.compile`` to the submodules that benefit from it."""

    def diagnostics(self) -> Diagnostics | None:
        """Return the state of the relaxation at the latest step, if there is one."""
        return None

    def select_frozen_parameters(self, network: Network) -> list[nn.Parameter]:
        """Return the parameters of ``network`` that the current step must not update."""
        return list(network.head.parameters()) if self.is_adapting and not self.keeps_source else []

    def compute_terms(
        self,
        source: Source,
        target: Target | None = None,
        clean: CleanView | None = None,
        labeled: Source | None = None,
    ) -> LossTerms:
        """Compute one step's loss terms in at least float32, and advance ``step`` in training mode.

        Parameters
        ----------
        source : Source
            The source batch.
        target : Target, optional
            The target batch. It is not needed until ``is_adapting``.
        clean : CleanView, optional
            The unaugmented view of ``target``, which is the default. No gradient flows through it.
        labeled : Source, optional
            A batch of labeled target samples.
        """
        device_type = source.logits.device.type
        with nullcontext() if self.uses_autocast else torch.autocast(device_type, enabled=False):
            source = Source(_promote_dtype(source.features), _promote_dtype(source.logits), source.labels)
            cross_entropy = partial(functional.cross_entropy, label_smoothing=self.label_smoothing)
            source_loss = cross_entropy(source.logits, source.labels)
            if self.is_adapting and not self.keeps_source:
                source_loss = 0 * source_loss
            if labeled is not None:
                source_loss = source_loss + cross_entropy(_promote_dtype(labeled.logits), labeled.labels)
            adaptation = Adaptation()
            if self.is_adapting and target is not None:
                features, logits, indices = clean or CleanView(*target)
                clean = CleanView(_promote_dtype(features.detach()), _promote_dtype(logits.detach()), indices)
                adaptation = self.adapt(source, Target(*map(_promote_dtype, target)), clean)
        static_weight = self.static_schedule_weight
        weight = self.schedule.compute_weight(self.step) if static_weight is None else static_weight
        self.step += self.training
        zero = torch.zeros_like(source_loss)
        return LossTerms(
            source_loss,
            zero if adaptation.uncertainty is None else weight * adaptation.uncertainty,
            zero if adaptation.critic is None else weight * adaptation.critic,
            zero if adaptation.adversary is None else adaptation.adversary,
        )

    def get_extra_state(self) -> Tensor:
        """Store ``step`` in the ``state_dict``."""
        return torch.tensor(self.step)

    def set_extra_state(self, state: Tensor) -> None:
        """Restore ``step``."""
        self.step = int(state)

    def _solve_pseudo_labels(self, solver: PseudoLabelSolver, embeddings: DomainEmbeddings) -> PseudoLabels:
        """Call ``solver``, and set ``last_solution`` if the embeddings cannot change."""
        pseudo_labels = solver(embeddings)
        self.last_solution = pseudo_labels.last_chunk if embeddings.frozen else None
        return pseudo_labels


def _promote_dtype(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
