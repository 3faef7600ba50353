"""Tuned numbers of the training loop."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TrainingHyperparameters:
    """Tuned numbers of the training loop that are not settings."""

    auto_steps_per_class: int = 10
    """Steps for each class, with ``trainer.steps=auto``."""
    min_auto_steps_frozen: int = 300
    """Lower bound of ``trainer.steps=auto`` with a frozen backbone."""
    min_auto_steps_trained: int = 1000
    """Lower bound of ``trainer.steps=auto`` with a trained backbone."""
    max_auto_steps: int = 3000
    """Upper bound of ``trainer.steps=auto``."""
    lr_warmup_fraction: float = 0.02
    """Fraction of the steps over which the learning rate increases linearly."""
    sgd_momentum: float = 0.9
    """Momentum of ``trainer.optimizer=sgd``."""
    source_sample_count: int = 4096
    """Source samples that ``embed_domains`` embeds, divided equally among the classes."""
    min_source_samples_per_class: int = 32
    """Lower bound of each class's quota of that sample."""
    max_source_sample_count: int = 25_000
    """Upper bound of the total, which takes precedence over the lower bound for each class."""
    evaluation_source_count: int = 500
    """Source samples in the evaluation subset."""
    evaluation_target_count: int = 2000
    """Target samples in the evaluation subset."""
    encoder_evaluation_ratio: int = 64
    """Samples trained on, for each sample of the encoder stage's evaluation subset."""
    min_encoder_evaluation_count: int = 32
    """Lower bound of that subset's size."""
    head_batch_size: int = 64
    """Samples from each domain in one step of the head stage."""
    source_ridge_penalty: float = 0.5
    """Penalty of the classifier that scores an embedding on the source, relative to the mean squared norm."""
    source_error_floor: float = 0.01
    """Added to that classifier's error rate, so that two nearly perfect embeddings compare as equal."""
    clear_error_ratio: float = 2.0
    """Ratio between the errors of two embeddings from which one is clearly better."""
    dominant_embedding_scale: float = 2.0
    """Scale of a clearly better fine-tuned embedding, relative to the frozen one."""
    max_accuracy_to_advise_fine_tuning: float = 0.75
    """Estimated accuracy of a frozen run below which its summary suggests fine-tuning."""
    neighbor_step_divisor: int = 10
    """The neighbors of the label-free scores are fixed at ``trainer.steps`` divided by this."""


TRAINING_HYPERPARAMETERS = TrainingHyperparameters()
