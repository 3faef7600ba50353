"""Class probabilities of a whole target, in memory that does not grow as classes × samples.

Above 128 classes, a probability vector is reshaped to a square matrix, and only its row and column sums are
stored. The map is linear, so compressed vectors can be averaged. It is lossless for one-hot vectors.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

_MAX_UNCOMPRESSED_CLASSES = 128
_MAX_CHUNK_ELEMENTS = 2**24


def get_chunk_size(num_classes: int) -> int:
    """Return the number of samples whose uncompressed class scores may be in memory at once."""
    return _MAX_CHUNK_ELEMENTS // num_classes


def get_compressed_width(num_classes: int) -> int:
    """Return the length of a compressed probability vector."""
    return num_classes if num_classes <= _MAX_UNCOMPRESSED_CLASSES else 2 * _get_side_length(num_classes)


def compress_probabilities(probabilities: Tensor) -> Tensor:
    """Map probabilities of shape (n, K) to shape (n, get_compressed_width(K))."""
    num_classes = probabilities.shape[1]
    if num_classes <= _MAX_UNCOMPRESSED_CLASSES:
        return probabilities
    side_length = _get_side_length(num_classes)
    padded = functional.pad(probabilities, (0, side_length**2 - num_classes))
    matrices = padded.view(-1, side_length, side_length)
    return torch.cat([matrices.sum(2), matrices.sum(1)], 1)


def decompress_probabilities(compressed: Tensor, num_classes: int) -> Tensor:
    """Map shape (n, get_compressed_width(K)) to (n, K), as the outer product of the row and column sums."""
    if num_classes <= _MAX_UNCOMPRESSED_CLASSES:
        return compressed
    row_sums, column_sums = compressed.chunk(2, 1)
    return (row_sums[:, :, None] * column_sums[:, None]).flatten(1)[:, :num_classes]


def _get_side_length(num_classes: int) -> int:
    return math.isqrt(num_classes - 1) + 1
