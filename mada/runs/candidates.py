"""``candidates.safetensors``: the target samples among which ``mada suggest`` selects."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from mada.runs.stored_keys import CANDIDATE_KEYS, decode_fields, encode_fields
from mada.runs.tensor_file import load_tensors, save_tensors


class Candidates(NamedTuple):
    """Unlabeled target samples, with the inputs of the active learning criterion.

    Attributes
    ----------
    indices : Tensor of shape (n_candidates,)
        Row of each candidate in ``predictions.csv``.
    kernel_features : Tensor of shape (n_candidates + n_labeled, n_features)
        Output of ``compute_kernel_features`` for the candidates, followed by a sample of the labeled images.
    uncertainty : Tensor of shape (n_candidates,)
        1 minus the confidence of the pseudo-label.
    top_classes : Tensor of shape (n_candidates, k)
        The predicted class, followed by the next most probable classes.
    labeled_indices : Tensor
        Every row of ``predictions.csv`` that the user has labeled.
    """

    indices: Tensor
    kernel_features: Tensor
    uncertainty: Tensor
    top_classes: Tensor
    labeled_indices: Tensor


def save_candidates(path: Path, candidates: Candidates) -> None:
    """Write ``candidates``, with the kernel features in float16."""
    candidates = candidates._replace(kernel_features=candidates.kernel_features.half())
    save_tensors(path, encode_fields(candidates._asdict(), CANDIDATE_KEYS))


def load_candidates(path: Path) -> Candidates:
    """Read the candidates, with the kernel features in float32."""
    candidates = Candidates(**decode_fields(load_tensors(path)[0], CANDIDATE_KEYS))
    return candidates._replace(kernel_features=candidates.kernel_features.float())
