"""The ``trainer`` section of the config."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from mada.training.hyperparameters import TRAINING_HYPERPARAMETERS


def compute_default_steps(num_classes: int, frozen: bool) -> int:
    """Return the value of ``trainer.steps=auto`` for a number of classes and a frozen or trained backbone."""
    hyperparameters = TRAINING_HYPERPARAMETERS
    min_steps = hyperparameters.min_auto_steps_frozen if frozen else hyperparameters.min_auto_steps_trained
    return min(
        hyperparameters.max_auto_steps, max(min_steps, hyperparameters.auto_steps_per_class * num_classes)
    )


def _replace_auto_steps(steps: Any) -> Any:
    """Substitute a placeholder for ``auto``, so that a config validates before the classes are known."""
    return TRAINING_HYPERPARAMETERS.min_auto_steps_frozen if steps == "auto" else steps


class TrainerSettings(
    BaseModel, frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
):
    """The ``trainer`` section of the config."""

    steps: Annotated[PositiveInt, BeforeValidator(_replace_auto_steps)]
    """Number of optimizer steps. ``auto`` derives it from the number of classes."""
    batch_size: Annotated[int, Field(ge=2)]
    """Samples from each domain in one step, summed over all ranks."""
    optimizer: Literal["adamw", "sgd"]
    """AdamW, or SGD with momentum."""
    lr: PositiveFloat
    """Peak learning rate, under a linear warm-up and a cosine decay to zero."""
    backbone_lr_scale: NonNegativeFloat
    """Multiplier of the backbone's learning rate."""
    layer_decay: Annotated[float, Field(gt=0, le=1)]
    """Ratio of each block's learning rate to that of the next. The last block has the backbone's rate."""
    frozen_start: bool
    """Initialize the layers after a trained backbone as the linear probe of its initial embeddings."""
    label_smoothing: Annotated[float, Field(ge=0, lt=1)]
    """Label smoothing of the cross-entropy on labeled samples, while a backbone is trained."""
    weight_decay: NonNegativeFloat
    """Weight decay of all parameters."""
    device: str
    """``auto``, ``cpu``, ``cuda``, ``cuda:N`` or ``mps``."""
    precision: Literal["auto", "bf16", "fp32", "int8"]
    """Precision of the network. ``int8`` applies to a frozen transformer on x86. Losses are float32."""
    compile: bool
    """Apply ``torch.compile`` to the backbone and to the objective."""
    cuda_graph: bool
    """On one GPU, replay each step as a CUDA graph if the method, critic and augmentation allow it."""
    threads: PositiveInt | None
    """Number of CPU threads. ``None`` keeps torch's default."""
    log_every: PositiveInt
    """Steps between two records of the losses."""
    eval_every: PositiveInt | None
    """Steps between two evaluations. ``None`` evaluates four times in a run, at least 25 steps apart."""
    checkpoint_every: PositiveInt
    """Steps between two checkpoints."""
