"""The optimizer and its learning rate schedule."""

import math
from itertools import chain
from typing import Any

import torch

from mada.models.blocks import group_parameters_by_block
from mada.models.classifier import Network
from mada.objective.base import Objective
from mada.training.hyperparameters import TRAINING_HYPERPARAMETERS
from mada.training.settings import TrainerSettings


def build_optimizer(
    network: Network, objective: Objective, settings: TrainerSettings
) -> torch.optim.Optimizer:
    """Build one optimizer for the network and for the objective's parameters, such as a critic's.

    The ``scale`` of each parameter group multiplies its learning rate. Checkpoints store that key, and
    depend on the order of the groups and of their parameters.
    """
    groups = [
        {"params": [*network.projection.parameters(), *network.head.parameters()], "scale": 1.0},
        # A separate group, because these get no gradient during the warm-up.
        {"params": list(objective.parameters()), "scale": 1.0},
        *_group_backbone_parameters(network, settings),
    ]
    if settings.optimizer == "sgd":
        momentum = TRAINING_HYPERPARAMETERS.sgd_momentum
        return torch.optim.SGD(
            groups, settings.lr, momentum=momentum, weight_decay=settings.weight_decay, fused=True
        )
    return torch.optim.AdamW(groups, settings.lr, weight_decay=settings.weight_decay, fused=True)


def _group_backbone_parameters(network: Network, settings: TrainerSettings) -> list[dict[str, Any]]:
    """Return one group for each trained block, or a single group if their learning rates are equal."""
    blocks = group_parameters_by_block(network.backbone)
    if network.trained_block_count:
        blocks = blocks[1:][-network.trained_block_count :]
    if settings.layer_decay == 1:
        blocks = [list(chain.from_iterable(blocks))]
    return [
        {"params": parameters, "scale": settings.backbone_lr_scale * settings.layer_decay**depth}
        for depth, parameters in enumerate(reversed(blocks))
    ]


def compute_learning_rate(step: int, settings: TrainerSettings) -> float:
    """Return the learning rate at ``step``: a linear warm-up multiplied by a cosine decay to zero."""
    warmup = min(1.0, (step + 1) / (TRAINING_HYPERPARAMETERS.lr_warmup_fraction * settings.steps))
    return settings.lr * warmup * (1 + math.cos(math.pi * step / settings.steps)) / 2
