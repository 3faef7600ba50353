"""The mutable state of training, and its conversion to and from a checkpoint."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mada.data.batches import Sampler
from mada.models.classifier import Network
from mada.models.device import DeviceConfig
from mada.objective.base import Objective
from mada.pseudo_labels.embeddings import TargetSupervision
from mada.runs.checkpoint_file import Checkpoint
from mada.runs.errors import RunError
from mada.runs.migrations import migrate_network_state, migrate_objective_state
from mada.training.distributed import DistributedContext, ForwardFunction
from mada.training.monitor import Monitor
from mada.training.step_graph import StepGraph


class FrozenEmbeddings(NamedTuple):
    """The frozen backbone's embeddings, while a copy of it is fine-tuned. They are on the training device."""

    source: Tensor
    """Of shape (n_source, d)."""
    target: Tensor
    """Of shape (n_target, d)."""


@dataclass
class TrainingState:
    """Everything that the training loop reads or changes.

    Attributes
    ----------
    forward_batches : callable
        ``network.forward_batches``, wrapped by DDP if there are several ranks.
    source, target : Sampler
    labelled : Sampler or None
        Draws the target samples that the user has labeled.
    fingerprint : str
        Hash of the data, which prevents resuming on other images.
    supervision : TargetSupervision
    frozen_embeddings : FrozenEmbeddings or None
        If set, the objective's pseudo-labels are fitted to these and the network's embeddings together.
    step_graph : StepGraph or None
        If set, it runs the weight updates.
    """

    network: Network
    forward_batches: ForwardFunction
    objective: Objective
    optimizer: torch.optim.Optimizer
    source: Sampler
    target: Sampler
    labelled: Sampler | None
    monitor: Monitor
    device_config: DeviceConfig
    distributed: DistributedContext
    seed: int
    fingerprint: str
    supervision: TargetSupervision
    frozen_embeddings: FrozenEmbeddings | None = None
    step_graph: StepGraph | None = None

    @property
    def step(self) -> int:
        """Number of completed steps."""
        return self.objective.step

    def check_weights_finite(self) -> None:
        """Raise ``RunError`` if a parameter or a buffer of the network is not finite."""
        if not all(tensor.isfinite().all() for tensor in self.network.state_dict().values()):
            raise RunError(f"The weights became non-finite by step {self.step}. Lower trainer.lr.")

    def create_checkpoint(self) -> Checkpoint:
        """Collect the current state. The tensors are not copied."""
        device = self.device_config.device
        return Checkpoint(
            step=self.step,
            fingerprint=self.fingerprint,
            device_type=device.type,
            rng_state=torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state(),
            network=self.network.state_dict(),
            objective=self.objective.state_dict(),
            optimizer=self.optimizer.state_dict(),
            source_sampler=self.source.state_dict(),
            target_sampler=self.target.state_dict(),
            labeled_sampler=self.labelled.state_dict() if self.labelled else None,
            monitor=self.monitor.get_state(),
        )

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Restore every component, and the device's random generator, into a newly built state."""
        self.network.load_state_dict(migrate_network_state(checkpoint.network, self.network.state_dict()))
        self.objective.load_state_dict(
            migrate_objective_state(
                checkpoint.objective, self.objective.state_dict(), checkpoint.format_version
            )
        )
        self.optimizer.load_state_dict(checkpoint.optimizer)
        self.source.load_state_dict(checkpoint.source_sampler)
        self.target.load_state_dict(checkpoint.target_sampler)
        if self.labelled:
            assert checkpoint.labeled_sampler is not None  # The fingerprint covers the target labels.
            self.labelled.load_state_dict(checkpoint.labeled_sampler)
        self.monitor.load_state(checkpoint.monitor)
        device = self.device_config.device
        if device.type == "cuda":
            torch.cuda.set_rng_state(checkpoint.rng_state, device)
        else:
            torch.set_rng_state(checkpoint.rng_state)
