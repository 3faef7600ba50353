"""The training loop, with its checkpoints, distributed training and monitoring."""

from mada.training.allocator import configure_malloc

__all__ = ["configure_malloc"]
