"""Training of a run's two models: the adapted one, and the source-only one that it is compared with."""

from contextlib import closing, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property

import torch
from tqdm import tqdm

from mada.data.images.custom_augment import Transform
from mada.data.settings import Augmentation
from mada.models.classifier import Network
from mada.models.device import DeviceConfig
from mada.objective.base import Objective
from mada.objective.source_only import SourceOnly
from mada.runs.directory import RunDirectory
from mada.scores.accuracy import compute_class_proportions
from mada.training.checkpoint import read_checkpoint
from mada.training.distributed import DistributedContext
from mada.training.evaluation_subset import EvaluationSubset
from mada.training.frozen_start import initialize_head
from mada.training.hyperparameters import TRAINING_HYPERPARAMETERS
from mada.training.inputs import TrainingInputs, compute_data_fingerprint
from mada.training.loop import train
from mada.training.monitor import Monitor
from mada.training.optimizer import build_optimizer
from mada.training.samplers import build_samplers
from mada.training.settings import TrainerSettings
from mada.training.state import FrozenEmbeddings, TrainingState
from mada.training.step_graph import CAPTURE_DEVICE_TYPES, StepGraph
from mada.training.tensorboard_logger import TensorBoardLogger


@dataclass(frozen=True)
class TrainingRun:
    """The components of one run, built and ready to train."""

    inputs: TrainingInputs
    network: Network
    objective: Objective
    settings: TrainerSettings
    augmentation: Augmentation | Transform
    seed: int
    device_config: DeviceConfig
    distributed: DistributedContext
    directory: RunDirectory | None
    """Where checkpoints and TensorBoard events are written. Only the main process has one."""
    frozen_embeddings: FrozenEmbeddings | None = None
    """Set for the encoder stage of ``model.concat_frozen``."""

    def train(self, source_only_network: Network | None = None) -> tuple[TrainingState, TrainingState]:
        """Train ``network`` in place, and then a source-only model.

        Each continues from its checkpoint if ``directory`` has one.

        Parameters
        ----------
        source_only_network : Network, optional
            The network of the source-only model. The default is a copy of the untrained ``network``.

        Returns
        -------
        state : TrainingState
            The final state of the run's own model.
        source_only_state : TrainingState
            The final state of the model that the verdict compares it with. It is ``state`` itself if the
            objective never adapts.
        """
        source_only_network = source_only_network or deepcopy(self.network)
        state = self.train_primary_model()
        if self.objective.schedule.start >= self.settings.steps:
            return state, state
        objective = SourceOnly(
            num_classes=len(self.inputs.task.classes),
            feature_dim=source_only_network.feature_dim,
            steps=self.settings.steps,
        )
        directory = self.directory.source_only if self.directory else None
        return state, self._train_model(source_only_network, objective, directory, is_primary=False)

    def train_primary_model(self) -> TrainingState:
        """Train ``network`` in place, and leave the random state as it was."""
        device = self.device_config.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return self._train_model(self.network, self.objective, self.directory, is_primary=True)

    @cached_property
    def _fingerprint(self) -> str:
        return compute_data_fingerprint(self.inputs)

    def _train_model(
        self, network: Network, objective: Objective, directory: RunDirectory | None, is_primary: bool
    ) -> TrainingState:
        """Train one model. Only the primary one is trained on target labels and logged to TensorBoard."""
        task, device = self.inputs.task, self.device_config.device
        trains_backbone = bool(list(network.backbone.parameters()))
        network.to(device)
        objective.to(device)
        if trains_backbone:
            objective.label_smoothing = self.settings.label_smoothing
        if self.settings.compile:
            network.backbone.compile()
            objective.compile_parts()
        checkpoint = self.distributed.broadcast_object(
            read_checkpoint(directory, task, self._fingerprint, device) if directory else None
        )
        first_step = checkpoint.step if checkpoint else 0
        tensorboard = None
        if directory and is_primary:
            tensorboard = TensorBoardLogger(directory.tensorboard, task.classes, first_step + 1)
        progress_bar = tqdm(
            desc="Training" if is_primary else "Training on the source alone",
            total=self.settings.steps,
            initial=first_step,
            leave=False,
            disable=None if self.distributed.is_main_process else True,  # None disables it without a TTY.
        )
        with closing(tensorboard) if tensorboard else nullcontext(), progress_bar:
            state = self._build_state(network, objective, tensorboard, progress_bar, is_primary)
            if checkpoint:
                state.load_checkpoint(checkpoint)
            elif self.settings.frozen_start and trains_backbone:
                initialize_head(state)
            if self._can_capture_steps(state):
                samplers = filter(None, (state.source, state.target, state.labelled))
                generators = [sampler.generator for sampler in samplers]
                state.step_graph = StepGraph(objective, state.optimizer, generators, device)
            train(state, self.settings, directory)
            state.step_graph = None  # Frees the graph's memory.
        return state

    def _can_capture_steps(self, state: TrainingState) -> bool:
        return (
            self.settings.cuda_graph
            and self.device_config.device.type in CAPTURE_DEVICE_TYPES
            and self.distributed.world_size == 1
            and state.objective.is_capturable
            and not callable(self.augmentation)
        )

    def _build_state(
        self,
        network: Network,
        objective: Objective,
        tensorboard: TensorBoardLogger | None,
        progress_bar: tqdm,
        is_primary: bool,
    ) -> TrainingState:
        task = self.inputs.task
        source_proportions = compute_class_proportions(task.source.labels, len(task.classes))
        subset = EvaluationSubset(task, network, self.device_config, self._get_evaluation_limit())
        samplers = build_samplers(
            task.source.images,
            task.unlabelled,
            task.source.labels,
            task.target_labels if is_primary else None,
            num_classes=len(task.classes),
            batch_size=self.settings.batch_size,
            augmentation=self.augmentation,
            seed=self.seed,
            device=self.device_config.device,
            distributed=self.distributed,
        )
        return TrainingState(
            network,
            self.distributed.wrap_network(network),
            objective,
            build_optimizer(network, objective, self.settings),
            *samplers,
            monitor=Monitor(subset, objective, source_proportions, tensorboard, progress_bar, is_primary),
            device_config=self.device_config,
            distributed=self.distributed,
            seed=self.seed,
            fingerprint=self._fingerprint,
            supervision=self.inputs.supervision,
            frozen_embeddings=self.frozen_embeddings,
        )

    def _get_evaluation_limit(self) -> int | None:
        """Keep the encoder stage's evaluations, which only draw curves, cheap beside its training."""
        if self.frozen_embeddings is None:
            return None
        trained_count = self.settings.steps * self.settings.batch_size
        return max(
            TRAINING_HYPERPARAMETERS.min_encoder_evaluation_count,
            trained_count // TRAINING_HYPERPARAMETERS.encoder_evaluation_ratio,
        )
