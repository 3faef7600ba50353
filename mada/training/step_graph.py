"""``trainer.cuda_graph``: records a training step's kernels once, and replays them with one launch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mada.data.batches import Batch
from mada.objective.base import Objective
from mada.runs.errors import RunError

CAPTURE_DEVICE_TYPES = ("cuda",)
"""The device types on which `capture_graph` works."""
_EAGER_STEP_COUNT = (
    2  # These create the optimizer's state and the libraries' handles, which a capture cannot.
)

type UpdateFunction = Callable[[Sequence[Batch]], Tensor]


class StepGraph:
    """Runs the weight update from static tensors, and replays it as a CUDA graph.

    A graph repeats its kernels on the same addresses, and runs no Python. Everything that differs between
    steps is therefore written in place before a replay: the batches, the learning rates and the weight of the
    adaptation terms. The warm-up and the adaptation phase each get a graph.

    Parameters
    ----------
    objective : Objective
    optimizer : torch.optim.Optimizer
    generators : sequence of torch.Generator
        Those from which the update draws, other than the device's default generator.
    device : torch.device
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: torch.optim.Optimizer,
        generators: Sequence[torch.Generator],
        device: torch.device,
    ) -> None:
        self.objective, self.optimizer, self.generators = objective, optimizer, generators
        self._learning_rates = [torch.zeros((), device=device) for _ in optimizer.param_groups]
        self._schedule_weight = objective.static_schedule_weight = torch.zeros((), device=device)
        self._batches: list[Batch] = []
        self._phase_step_count = 0
        self._replay: Callable[[], Tensor] | None = None

    def run_step(self, update_weights: UpdateFunction, batches: Sequence[Batch]) -> Tensor:
        """Return ``update_weights(batches)``, which is called only in the first steps of a phase."""
        objective, step = self.objective, self.objective.step
        if len(batches) != len(self._batches):  # The adaptation phase adds the target batch.
            self._batches = [Batch(*map(torch.empty_like, batch)) for batch in batches]
            self._phase_step_count, self._replay = 0, None
        for static_batch, batch in zip(self._batches, batches, strict=True):
            static_batch.indices.copy_(batch.indices)
            static_batch.samples.copy_(batch.samples)
        for group, learning_rate in zip(self.optimizer.param_groups, self._learning_rates, strict=True):
            group.update(lr=learning_rate.fill_(group["lr"]), capturable=learning_rate.is_cuda)
        self._schedule_weight.fill_(objective.schedule.compute_weight(step))

        self._phase_step_count += 1
        if self._phase_step_count <= _EAGER_STEP_COUNT:
            return update_weights(self._batches)
        if self._replay is None:
            self.optimizer.zero_grad()
            self._replay = capture_graph(lambda: update_weights(self._batches), self.generators)
        losses = self._replay().clone()
        objective.step = step + 1
        return losses


def capture_graph(
    function: Callable[[], Tensor], generators: Sequence[torch.Generator]
) -> Callable[[], Tensor]:
    """Record the kernels of ``function`` without running them, and return a function that runs them."""
    graph = torch.cuda.CUDAGraph()
    for generator in generators:
        graph.register_generator_state(generator)
    try:
        # Another thread may pin the next batches' memory during the capture.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            output = function()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RunError(
            f"The step cannot be captured as a CUDA graph ({str(error).partition('\n')[0]}). "
            "Set trainer.cuda_graph=false."
        ) from error

    def replay_graph() -> Tensor:
        graph.replay()
        return output

    return replay_graph
