"""Complete runs on a simulated second device, ``cpu:1``, which rejects the operations that a GPU rejects."""

import numpy as np
import pytest
import torch
from helpers import interrupt_at_step, make_blobs, train_on_directories, write_labels
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import mada
from mada.models.device import DeviceConfig

SECOND_DEVICE = torch.device("cpu", 1)


def find_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def is_on_second_device(tensor):
    return hasattr(tensor.untyped_storage(), "on_second_device")


def mark_on_second_device(values):
    for tensor in find_tensors(values):
        tensor.untyped_storage().on_second_device = True
    return values


class SecondDeviceMode(TorchFunctionMode):
    """Tracks each tensor's device through an attribute of its storage."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        inputs, result = find_tensors((args, kwargs)), function(*args, **kwargs)
        devices = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.device)]
        uses_second_device = any(map(is_on_second_device, inputs))
        if name == "__get__" and isinstance(result, torch.device):
            return SECOND_DEVICE if is_on_second_device(inputs[0]) else result
        if name == "_parse_to":  # Called by Module.to.
            return (SECOND_DEVICE, *result[1:]) if uses_second_device else result
        if name in ("to", "cpu") or (devices and find_tensors(result)):
            should_mark = (
                devices[0] == SECOND_DEVICE if devices else name == "to" and is_on_second_device(inputs[-1])
            )
            result = result.clone() if is_on_second_device(result) != should_mark else result
            return mark_on_second_device(result) if should_mark else result
        if name in ("copy_", "__set__", "_has_compatible_shallow_copy_type") or not uses_second_device:
            return result
        assert name not in ("numpy", "__array__"), "NumPy cannot read another device"
        if name in ("__getitem__", "__setitem__") and is_on_second_device(args[0]):
            inputs = [args[0], *find_tensors(args[2:])]  # An index may be on the CPU.
        assert all(is_on_second_device(tensor) or not tensor.dim() for tensor in inputs), (
            f"{name} mixes devices"
        )
        return mark_on_second_device(result)


@pytest.fixture(autouse=True)
def second_device(monkeypatch):
    monkeypatch.setattr(DeviceConfig, "from_settings", lambda *_: DeviceConfig(SECOND_DEVICE, "fp32"))
    with SecondDeviceMode():
        yield


def test_second_device_mode_detects_mixed_devices():
    with pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2).to(SECOND_DEVICE).exp() + torch.ones(2)


@pytest.mark.parametrize(
    "overrides",
    [[], ["model=resnet18", "model.pretrained=false", "model.image_size=32", "method.guide=clusters"]],
    ids=["from_scratch", "fine_tuned"],
)
def test_run_resumes_and_predicts_on_a_second_device(monkeypatch, image_directories, overrides):
    labels_path = write_labels("labels.csv", [(image_directories[1] / "red" / "0.png", "red")])
    overrides = [*overrides, f"data.labelled={labels_path}", "trainer.steps=4", "trainer.checkpoint_every=2"]
    overrides += ["resume=true", "trainer.frozen_start=false", "out=run"]
    interrupt_at_step(monkeypatch, 3)
    train_on_directories(*image_directories, *overrides, expected_status=130)
    train_on_directories(*image_directories, *overrides)
    assert mada.Predictor("run", shares="target").probabilities(image_directories[1]).shape == (9, 3)


def test_saved_run_adapts_with_labels_and_unknown_classes_on_a_second_device():
    labels, options = np.arange(120) % 6, {"steps": 4, "verbose": False}
    mada.fit((make_blobs(labels % 4), labels % 4), make_blobs(labels, 1), out="first", **options)
    target = make_blobs(labels, 2)
    settings = {"data.unknown": True, "trainer.frozen_start": True}
    predictor = mada.fit(
        "first", target, (target[:5], labels[:5]), out="second", settings=settings, **options
    )
    assert predictor.classes == (0, 1, 2, 3, 4, "(unknown)")
