"""Validation of the tensors that a custom loop passes to ``MadaLoss``."""

from mada.critics import Source, Target
from mada.objective.base import CleanView


def validate_batch_shapes(
    source: Source, target: Target, clean: CleanView, num_classes: int, feature_dim: int
) -> None:
    """Raise a ValueError that names the first argument of ``MadaLoss.forward`` with an unexpected shape."""
    source_count, target_count = len(source.labels), len(target.logits)
    for name, tensor, expected_shape in [
        ("source_features", source.features, (source_count, feature_dim)),
        ("source_logits", source.logits, (source_count, num_classes)),
        ("target_features", target.features, (target_count, feature_dim)),
        ("target_logits", target.logits, (target_count, num_classes)),
        ("clean[0]", clean.features, (target_count, feature_dim)),
        ("clean[1]", clean.logits, (target_count, num_classes)),
        ("rows", clean.rows, (target_count,)),
    ]:
        if tensor is not None and tensor.shape != expected_shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but MadaLoss expects {expected_shape}."
            )
