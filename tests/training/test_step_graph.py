"""A CUDA graph, emulated on the CPU: one step's operators are recorded, and rerun on the same tensors."""

import pytest
import torch
from helpers import FINE_TUNING_OVERRIDES, load_weights, read_losses, train_on_directories, write_labels
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mada.objective.pseudo_labelers import OfflinePseudoLabeler
from mada.training import run, step_graph

OVERRIDES = [*FINE_TUNING_OVERRIDES, "trainer.steps=14", "trainer.log_every=1", "method.threshold=0"]


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags) or (
            operator is torch.ops.aten.index.Tensor
            and all(index is None or index.dtype == torch.long for index in args[1])
        ), f"{operator} would synchronize with the device"
        output = operator(*args, **kwargs or {})
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            # Aliases keep the present shapes, which a later in-place view operator may change.
            self.calls.append(
                (operator, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, output)))
            )
        return output

    @torch.no_grad()
    def replay_calls(self):
        for operator, args, kwargs, output in self.calls:
            for static, value in zip(
                tree_leaves(output), tree_leaves(operator(*args, **kwargs)), strict=True
            ):
                if isinstance(static, torch.Tensor) and static is not value:
                    static.data.copy_(value)


@pytest.fixture
def replay_counts(monkeypatch):
    """Replace CUDA graphs with the emulation, and return a list with the number of replays of each graph."""
    counts = []

    def capture_graph(function, generators):
        with OperatorRecorder() as recorder:
            output = function()
        counts.append(0)

        def replay_graph():
            if counts[-1]:  # The recording has already run the first step.
                recorder.replay_calls()
            counts[-1] += 1
            return output

        return replay_graph

    monkeypatch.setattr(step_graph, "capture_graph", capture_graph)
    monkeypatch.setattr(run, "CAPTURE_DEVICE_TYPES", ("cpu",))
    return counts


def train_both_ways(image_directories, *overrides):
    for name, is_enabled in [("eager", False), ("replayed", True)]:
        train_on_directories(
            *image_directories, *OVERRIDES, *overrides, f"trainer.cuda_graph={is_enabled}", f"out={name}"
        )


@pytest.fixture
def frequent_fits(monkeypatch):
    """Fit the pseudo-labels at every step and rotate their classes, so that a stale tensor has an effect."""
    store_labels, calls = OfflinePseudoLabeler.store_labels, []

    def store_rotated_labels(self, embeddings, classes, confidence):
        self.call_count += 1
        store_labels(self, embeddings, (classes + self.call_count) % 3, confidence)
        calls.append(self.call_count)

    monkeypatch.setattr(OfflinePseudoLabeler, "store_labels", store_rotated_labels)
    monkeypatch.setattr(
        "mada.MadaLoss._is_fit_due", lambda self: self.is_adapting and not self.guide.is_final
    )
    return calls


def test_step_graph_replays_to_the_eager_losses(tmp_path, image_directories, replay_counts, frequent_fits):
    labeled = write_labels("ask.csv", [(image_directories[1] / "red" / "0.png", "red")])
    train_both_ways(image_directories, "method.warmup=0.36", f"data.labelled={labeled}")
    assert replay_counts[:2] == [3, 7] and max(frequent_fits) == 9
    assert read_losses(tmp_path / "replayed") == pytest.approx(
        read_losses(tmp_path / "eager"), rel=2e-3, abs=1e-5
    )
    eager, replayed = (load_weights(tmp_path / name) for name in ("eager", "replayed"))
    for key in [key for key in eager if key.startswith("frozen.fine_tuned.")]:
        torch.testing.assert_close(
            torch.tensor(replayed[key]), torch.tensor(eager[key]), rtol=1e-3, atol=1e-4
        )


@pytest.mark.parametrize("override", ["method=dann", "method.guide=model", "critic=adversarial"])
def test_step_graph_skips_an_objective_that_is_not_capturable(image_directories, replay_counts, override):
    train_on_directories(
        *image_directories,
        "method.guide=clusters" if "critic" in override else "seed=0",
        override,
        "trainer.cuda_graph=true",
    )
    assert replay_counts == [10]  # Only the source-only model.
