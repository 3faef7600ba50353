"""The training loop. The only target labels that it reads are those given for training."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from mada.critics import Source, Target
from mada.data.batches import Batch
from mada.data.storage.sample_store import to_network_input
from mada.objective.base import CleanView, LossTerms
from mada.runs.checkpoint_file import serialize_checkpoint
from mada.runs.directory import RunDirectory
from mada.runs.errors import RunError
from mada.scores.inference import evaluation_mode
from mada.training.embeddings import embed_domains
from mada.training.optimizer import compute_learning_rate
from mada.training.settings import TrainerSettings
from mada.training.state import TrainingState

# Without trainer.eval_every, a run is evaluated this many times, at least this many steps apart.
_DEFAULT_EVALUATION_COUNT = 4
_MIN_EVALUATION_INTERVAL = 25


def train(state: TrainingState, settings: TrainerSettings, run_directory: RunDirectory | None) -> None:
    """Train from ``state.step`` to ``settings.steps``.

    Only the main process logs, evaluates and, if ``run_directory`` is given, saves checkpoints.

    Raises
    ------
    RunError
        If a loss, an embedding or a weight becomes non-finite. That state is never saved.
    """
    is_main_process = state.distributed.is_main_process
    pending_losses: list[Tensor] = []  # They stay on the device until they are logged.
    state.network.train()
    state.monitor.restart_timer()
    while state.step < settings.steps:
        if is_main_process:
            state.monitor.update_neighbors(state.step)
        losses, sample_count = take_step(state, settings)
        if is_main_process:
            pending_losses.append(losses)
            state.monitor.record_step(sample_count)
            _log_and_save(state, settings, run_directory, pending_losses)


def take_step(state: TrainingState, settings: TrainerSettings) -> tuple[Tensor, int]:
    """Update the weights once.

    Returns
    -------
    losses : Tensor of shape (4,)
        The fields of ``LossTerms``, detached.
    sample_count : int
        Number of samples in the step's batches.
    """
    if (offset := state.objective.prepare(lambda: embed_domains(state))) is not None:
        state.network.offset.copy_(offset[-len(state.network.offset) :])  # Any frozen embeddings come first.
    state.distributed.seed_step(state.seed, state.step)
    for group in state.optimizer.param_groups:
        group["lr"] = compute_learning_rate(state.step, settings) * group["scale"]
    batches, update = draw_batches(state), partial(update_weights, state)
    losses = state.step_graph.run_step(update, batches) if state.step_graph else update(batches)
    return losses, sum(len(batch.indices) for batch in batches) * state.distributed.world_size


def draw_batches(state: TrainingState) -> list[Batch]:
    """Draw the source batch, then the target batch if the objective adapts, then any labeled batch."""
    objective = state.objective
    batches = [state.source.draw_batch(rebalance_exponent=1)]
    if objective.is_adapting:
        if (target_classes := objective.target_classes()) is not None:
            state.target.classes = target_classes
        batches.append(state.target.draw_batch(objective.sampling_exponent()))
    if state.labelled:
        batches.append(state.labelled.draw_batch(rebalance_exponent=1))
    return batches


def update_weights(state: TrainingState, batches: Sequence[Batch]) -> Tensor:
    """Take the optimizer step for the result of `draw_batches`, and return the detached loss terms (4,)."""
    frozen_parameters = state.objective.select_frozen_parameters(state.network)
    with state.device_config.autocast():
        losses = torch.stack(compute_terms(state, batches))
    state.optimizer.zero_grad()
    losses.sum().backward()
    for parameter in frozen_parameters:
        parameter.grad = None  # The optimizer skips it, including its weight decay.
    state.optimizer.step()
    return losses.detach()


def compute_terms(state: TrainingState, batches: Sequence[Batch]) -> LossTerms:
    """Augment the result of `draw_batches`, run the network on it, and return the loss terms."""
    objective, gather = state.objective, state.distributed.all_gather
    inputs = [state.source.augment_samples(batches[0].samples)]
    if objective.is_adapting:
        views = [state.target.augment_samples(batches[1].samples) for _ in range(objective.view_count)]
        inputs.append(torch.cat(views))
    if state.labelled:
        inputs.append(state.labelled.augment_samples(batches[-1].samples))

    outputs = [Target(*map(gather, output)) for output in state.forward_batches(*inputs)]
    source = Source(*outputs[0], gather(state.source.classes[batches[0].indices]))
    labeled = (
        Source(*outputs[-1], gather(state.labelled.classes[batches[-1].indices])) if state.labelled else None
    )
    if not objective.is_adapting:
        return objective.compute_terms(source, None, None, labeled)

    target = clean = outputs[1]
    target_indices = gather(batches[1].indices).repeat(objective.view_count)
    if objective.uses_clean_view:
        with evaluation_mode(state.network):
            output = state.network(to_network_input(batches[1].samples))
        clean = Target(*(gather(part).repeat(objective.view_count, 1) for part in output))
    if objective.target_classes() is None:
        state.target.update_predicted_classes(target_indices, clean.logits.argmax(1))
    return objective.compute_terms(source, target, CleanView(*clean, target_indices), labeled)


def _log_and_save(
    state: TrainingState,
    settings: TrainerSettings,
    run_directory: RunDirectory | None,
    pending_losses: list[Tensor],
) -> None:
    """Log, evaluate and save a checkpoint, each if it is due. Logging clears ``pending_losses``."""
    monitor, step = state.monitor, state.step
    evaluation_interval = settings.eval_every or max(
        _MIN_EVALUATION_INTERVAL, math.ceil(settings.steps / _DEFAULT_EVALUATION_COUNT)
    )
    is_last_step = step == settings.steps
    is_warmup_end = (
        step == state.objective.schedule.start >= min(evaluation_interval, _MIN_EVALUATION_INTERVAL)
    )
    has_tensorboard = monitor.tensorboard is not None
    should_save = is_last_step or step % settings.checkpoint_every == 0
    should_evaluate = is_last_step or (has_tensorboard and step % evaluation_interval == 0)
    if should_save or should_evaluate or step % settings.log_every == 0:
        losses = torch.stack(pending_losses).cpu()
        pending_losses.clear()
        _check_losses_finite(losses, step)
        monitor.log_losses(losses, step)
    if should_evaluate or (has_tensorboard and is_warmup_end):
        monitor.evaluate_model(step)
    if should_save:
        state.check_weights_finite()
        if run_directory:
            run_directory.save_checkpoint(serialize_checkpoint(state.create_checkpoint()))


def _check_losses_finite(losses: Tensor, last_step: int) -> None:
    """Check the ``losses`` (n_steps, 4) of the steps up to ``last_step``, and name the first bad step."""
    is_non_finite = ~losses.isfinite()
    if not is_non_finite.any():
        return
    index = int(is_non_finite.any(1).nonzero()[0])
    names = [name for name, is_bad in zip(LossTerms._fields, is_non_finite[index], strict=True) if is_bad]
    raise RunError(
        f"The {' and '.join(names)} loss became non-finite at step {last_step - len(losses) + index + 1}. "
        "Any earlier checkpoint is kept. Lower trainer.lr or that term's weight."
    )
