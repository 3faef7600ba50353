"""``checkpoint.pt``: all the state from which training resumes."""

import io
import pickle
import zlib
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import torch
from torch import Tensor

from mada.runs.formats import check_version
from mada.runs.migrations import FORMAT_VERSION, migrate_checkpoint
from mada.runs.stored_keys import (
    CHECKPOINT_KEYS,
    MONITOR_KEYS,
    NETWORK_PREFIXES,
    decode_fields,
    decode_state_dict,
    encode_fields,
    encode_state_dict,
)

StateDict = dict[str, Any]


class MonitorState(NamedTuple):
    """The attributes of ``Monitor`` that a checkpoint stores.

    ``latest_snapshot`` holds ``[labels, confidence, features]`` of the source and then of the target.
    """

    history: dict[str, list[list[float]]]
    latest_snapshot: list[list[Tensor]] | None
    neighbors: Tensor | None
    sample_count: int
    training_seconds: float


class Checkpoint(NamedTuple):
    """The content of a checkpoint file.

    Attributes
    ----------
    step : int
        Number of completed steps.
    fingerprint : str
        Hash of the training data.
    device_type : str
    rng_state : Tensor
        State of that device's default generator.
    network, objective, optimizer, source_sampler, target_sampler, labeled_sampler : dict
        State dicts. ``labeled_sampler`` is ``None`` for a run without target labels.
    monitor : MonitorState
    format_version : int
        The version in which the file was written.
    """

    step: int
    fingerprint: str
    device_type: str
    rng_state: Tensor
    network: StateDict
    objective: StateDict
    optimizer: StateDict
    source_sampler: StateDict
    target_sampler: StateDict
    monitor: MonitorState
    labeled_sampler: StateDict | None = None
    format_version: int = FORMAT_VERSION


def serialize_checkpoint(checkpoint: Checkpoint) -> memoryview:
    """Return the bytes of a checkpoint file."""
    fields = checkpoint._asdict()
    fields["network"] = encode_state_dict(checkpoint.network, NETWORK_PREFIXES)
    fields["monitor"] = encode_fields(checkpoint.monitor._asdict(), MONITOR_KEYS)
    stored = encode_fields(
        {name: value for name, value in fields.items() if value is not None}, CHECKPOINT_KEYS
    )
    buffer = io.BytesIO()
    torch.save(stored, buffer)
    return buffer.getbuffer()


def load_checkpoint_file(path: Path) -> Checkpoint | None:
    """Read a checkpoint of any supported format onto the CPU, or return ``None`` if the file is damaged."""
    try:
        with ZipFile(path) as archive:
            if archive.testzip():  # torch writes checksums, but does not verify them.
                return None
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except BadZipFile, RuntimeError, EOFError, OSError, ValueError, pickle.UnpicklingError, zlib.error:
        return None
    check_version(stored.get("format_version"), path)
    fields = decode_fields(migrate_checkpoint(stored), CHECKPOINT_KEYS)
    fields["network"] = decode_state_dict(fields["network"], NETWORK_PREFIXES)
    fields["monitor"] = MonitorState(**decode_fields(fields["monitor"], MONITOR_KEYS))
    return Checkpoint(**fields)
