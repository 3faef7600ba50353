"""The training stages of a job: one for most models, and two with ``model.concat_frozen``."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from mada.api.builders import build_objective
from mada.api.schema import RunConfig
from mada.data.images.custom_augment import Transform
from mada.data.settings import Augmentation
from mada.models.classifier import Classifier, Network
from mada.models.device import DeviceConfig
from mada.models.quantization import round_weights
from mada.runs.directory import RunDirectory
from mada.training.distributed import DistributedContext
from mada.training.fine_tuning import PretrainedHalf, prepare_encoder_inputs, prepare_head_inputs
from mada.training.hyperparameters import TRAINING_HYPERPARAMETERS
from mada.training.inputs import TrainingInputs
from mada.training.run import TrainingRun
from mada.training.settings import compute_default_steps
from mada.training.state import TrainingState


class TrainedStates(NamedTuple):
    """What the assessment needs from training."""

    inputs: TrainingInputs
    """The task as the classifier's network takes it."""
    state: TrainingState
    """The final state of the classifier's network."""
    source_only_state: TrainingState
    """The final state of the model that did not adapt."""


@dataclass(frozen=True)
class Trainer:
    """Trains a classifier with the settings of ``config``."""

    config: RunConfig
    augmentation: Augmentation | Transform
    device_config: DeviceConfig
    distributed: DistributedContext
    directory: RunDirectory | None

    def train_classifier(self, classifier: Classifier, inputs: TrainingInputs) -> TrainedStates:
        """Train ``classifier.network`` in one stage."""
        return TrainedStates(inputs, *self._build_run(classifier.network, inputs).train())

    def fine_tune_classifier(
        self, classifier: Classifier, encoder: Network, frozen_inputs: TrainingInputs
    ) -> TrainedStates:
        """Train ``encoder``, append its backbone to the frozen one of ``classifier``, and train a new head.

        Only the encoder stage has checkpoints. The head stage takes seconds, and a resumed run repeats it.
        The source-only model is a head on the frozen backbone alone.
        """
        frozen_network = classifier.network
        encoder_inputs, frozen_embeddings = prepare_encoder_inputs(frozen_inputs, frozen_network)
        run = replace(self._build_run(encoder, encoder_inputs), frozen_embeddings=frozen_embeddings)
        encoder_monitor = run.train_primary_model().monitor

        encoder.zero_grad()
        if self.device_config.precision == "int8":
            round_weights(encoder.backbone)
        torch.manual_seed(self.config.seed)
        classifier.append_encoder(encoder.backbone)
        inputs = prepare_head_inputs(frozen_inputs, encoder_inputs, classifier, self.device_config)
        frozen_network.backbone = PretrainedHalf()
        head_trainer = replace(
            self, config=self._get_head_config(len(inputs.task.classes)), augmentation="none", directory=None
        )
        state, source_only_state = head_trainer._build_run(classifier.network, inputs).train(frozen_network)
        if source_only_state is not state:  # Its zero-shot classifier takes the frozen half alone.
            source_only_state.supervision = frozen_inputs.supervision
        state.monitor.adopt_history(encoder_monitor)
        return TrainedStates(inputs, state, source_only_state)

    def _get_head_config(self, num_classes: int) -> RunConfig:
        world_size = self.distributed.world_size
        batch_size = world_size * math.ceil(TRAINING_HYPERPARAMETERS.head_batch_size / world_size)
        return self.config.replace_settings(
            {
                "trainer.steps": compute_default_steps(num_classes, frozen=True),
                "trainer.batch_size": batch_size,
            }
        )

    def _build_run(self, network: Network, inputs: TrainingInputs) -> TrainingRun:
        task = inputs.task
        with torch.random.fork_rng(devices=[]):  # Every method gets the same dropout masks in its warm-up.
            objective = build_objective(
                self.config, len(task.classes), network.feature_dim, len(task.unlabelled)
            )
        return TrainingRun(
            inputs=inputs,
            network=network,
            objective=objective,
            settings=self.config.trainer,
            augmentation=self.augmentation,
            seed=self.config.seed,
            device_config=self.device_config,
            distributed=self.distributed,
            directory=self.directory,
        )
