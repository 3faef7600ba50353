"""Selection of the device and the numeric precision."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch

from mada.models.spec import ModelError, truncate_message

logger = logging.getLogger(__name__)

Precision = Literal["bf16", "fp32", "int8"]


@dataclass(frozen=True)
class DeviceConfig:
    """A device, and the precision in which networks run on it."""

    device: torch.device
    precision: Precision

    @classmethod
    def from_settings(
        cls, device: str = "auto", precision: Precision | Literal["auto"] = "auto"
    ) -> DeviceConfig:
        """Resolve and validate ``trainer.device`` and ``trainer.precision``.

        Parameters
        ----------
        device : {"auto", "cpu", "cuda", "cuda:N", "mps"}
            ``auto`` selects a CUDA device if one is usable, else the CPU.
        precision : {"auto", "bf16", "fp32", "int8"}
            ``auto`` selects bfloat16 if the hardware supports it natively, else float32.

        Raises
        ------
        ModelError
            If the device is unknown or unusable, or does not support int8.
        """
        resolved_device = _resolve_device(device)
        if precision == "auto":
            precision = "bf16" if _supports_bfloat16(resolved_device) else "fp32"
        if precision == "int8" and not supports_int8(resolved_device.type):
            raise ModelError(
                "trainer.precision=int8 needs trainer.device=cpu and an x86 processor with AVX2. "
                "Set it to auto."
            )
        return cls(resolved_device, precision)

    def autocast(self) -> torch.autocast:
        """Return an autocast context that is enabled only for ``bf16``."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")


def supports_int8(device_type: str) -> bool:
    """Return whether a frozen transformer can run in int8 on this type of device."""
    return device_type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@contextmanager
def deterministic_convolutions() -> Iterator[None]:
    """Make cuDNN deterministic and disable TF32 for it. The host's settings are restored on exit.

    ``cudnn.flags`` cannot be used: it raises once the host has set any ``fp32_precision``.
    """
    cudnn: Any = torch.backends.cudnn
    settings: list[tuple[Any, str, object]] = [
        (cudnn, "enabled", True),
        (cudnn, "benchmark", False),
        (cudnn, "deterministic", True),
    ]
    # An unset fp32_precision reads as its parent's. Parents come first, so that only one that the host has
    # set still differs, and the others keep inheriting after exit.
    settings += [
        (scope, "fp32_precision", "ieee") for scope in (torch.backends, cudnn, cudnn.conv, cudnn.rnn)
    ]
    with ExitStack() as stack:
        for scope, name, value in settings:
            if (host_value := getattr(scope, name)) != value:
                setattr(scope, name, value)
                stack.callback(setattr, scope, name, host_value)
        yield


@contextmanager
def default_torch_modes() -> Iterator[None]:
    """Suspend the host's ``no_grad``, ``inference_mode``, autocast, default dtype and default device."""
    host_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            # A device context intercepts every torch call, so it is entered only if it has an effect.
            nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
        ):
            yield
    finally:
        torch.set_default_dtype(host_dtype)


def _resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = _select_default_device()
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = _get_local_gpu()
    device_type, _, index = name.partition(":")
    if name not in ("cpu", "mps") and not (device_type == "cuda" and (index or "0").isdecimal()):
        raise ModelError(f"Unknown device {name!r}. Use auto, cpu, cuda, cuda:N or mps.")
    if device_type == "cpu":
        return torch.device(name)
    gpu_count = torch.cuda.device_count() if device_type == "cuda" else int(torch.backends.mps.is_available())
    if int(index or 0) >= gpu_count:
        raise ModelError(f"There is no device {name}: torch detects {gpu_count} GPUs. Use auto or cpu.")
    if device_type == "cuda" and (error_message := _detect_cuda_error(name)):
        raise ModelError(f"{error_message} Or set trainer.device=cpu.")
    if name == "cuda":  # The current device is thread-local, so make the index explicit.
        name = f"cuda:{torch.cuda.current_device()}"
    return torch.device(name)


def _get_local_gpu() -> str:
    """Assign GPUs round-robin to torchrun's processes, so that all of them get the same device type."""
    return f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % max(torch.cuda.device_count(), 1)}"


def _supports_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return (
        device.type == "cpu"
        and torch.cpu._is_avx512_bf16_supported()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


@cache
def _select_default_device() -> str:
    if not torch.cuda.device_count():
        return "cpu"
    if error_message := _detect_cuda_error(_get_local_gpu()):
        logger.warning("%s Using the CPU.", error_message)
        return "cpu"
    return "cuda"


@cache
def _detect_cuda_error(device: str) -> str | None:
    """Run a kernel: torch also counts a GPU whose driver is too old or for which it has no kernels."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:
        return (
            f"The GPU {device} cannot be used ({truncate_message(error)}). "
            "Update its driver, or install a build of torch for this GPU from pytorch.org."
        )
    return None
