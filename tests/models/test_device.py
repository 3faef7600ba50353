import pytest
import torch
from torch.backends import cudnn

from mada.models import device
from mada.models.device import DeviceConfig, deterministic_convolutions
from mada.models.spec import ModelError
from mada.runs.errors import RunError
from mada.training.distributed import init_distributed


@pytest.fixture
def unusable_gpu(monkeypatch):
    def raise_cuda_error(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    for name in ("_select_default_device", "_detect_cuda_error"):  # Bypass their caches.
        monkeypatch.setattr(device, name, getattr(device, name).__wrapped__)


def test_auto_device_warns_and_uses_the_cpu_if_the_gpu_is_unusable(unusable_gpu, monkeypatch):
    warnings = []
    monkeypatch.setattr(device.logger, "warning", lambda message, *args: warnings.append(message % args))
    assert DeviceConfig.from_settings().device.type == "cpu"
    assert len(warnings) == 1 and "no kernel image" in warnings[0]


def test_cuda_device_raises_if_the_gpu_is_unusable(unusable_gpu):
    with pytest.raises(ModelError, match=r"no kernel image.*driver"):
        DeviceConfig.from_settings("cuda")


@pytest.fixture
def precision_state():
    """Return a function that reads torch's unresolved precision settings, and restore them afterwards."""
    original = torch.backends._get_fp32_precision_state()
    yield torch.backends._get_fp32_precision_state
    torch.backends._set_fp32_precision_state(original)


@pytest.mark.parametrize(
    ("scope", "name", "value"),
    [
        (torch.backends, "fp32_precision", "none"),
        (torch.backends, "fp32_precision", "tf32"),
        (torch.backends, "fp32_precision", "ieee"),
        (cudnn, "fp32_precision", "tf32"),
        (cudnn.conv, "fp32_precision", "tf32"),
        (cudnn.conv, "fp32_precision", "ieee"),
        (cudnn, "allow_tf32", True),
        (cudnn, "allow_tf32", False),
    ],
)
def test_deterministic_convolutions_disables_tf32_and_restores_host_settings(
    precision_state, monkeypatch, scope, name, value
):
    monkeypatch.setattr(cudnn, "benchmark", True)
    setattr(scope, name, value)
    expected = precision_state()
    with deterministic_convolutions():
        assert cudnn.conv.fp32_precision == cudnn.rnn.fp32_precision == "ieee"
        assert cudnn.deterministic and not cudnn.benchmark
    assert precision_state() == expected and cudnn.benchmark and not cudnn.deterministic


@pytest.mark.parametrize("local_rank", [0, 2])
@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_every_rank_rejects_more_ranks_than_gpus(monkeypatch, name, local_rank):
    environment = {"TORCHELASTIC_RUN_ID": 1, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4, "LOCAL_RANK": local_rank}
    for variable, value in environment.items():
        monkeypatch.setenv(variable, str(value))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(device, "_detect_cuda_error", lambda name: None if name < "cuda:2" else "No device.")
    monkeypatch.setattr(device, "_select_default_device", device._select_default_device.__wrapped__)
    monkeypatch.setattr(torch.distributed, "init_process_group", pytest.fail)
    selected = DeviceConfig.from_settings(name, "fp32").device
    with pytest.raises(RunError, match=r"4 ranks.*--nproc-per-node 2"), init_distributed(selected):
        pass
