"""Validation of user-supplied labels, weights, β and prices, and their conversion to capacities."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mada.transport.problem import Capacities, Relaxation

PerClass = ArrayLike | Tensor | Mapping[Any, float]


class ParsedRelaxation(NamedTuple):
    """Solver constraints, and the mapping from the solver's budget back to the user's classes.

    Attributes
    ----------
    capacities : Capacities
    classes : tuple
        The distinct source labels.
    budget_scale : Tensor of shape (num_classes,)
        The solver's budget times this is the budget of each class. It is 1, except for a global budget
        with a price: that is solved for one pooled class, and scaled by the class proportions.
    """

    capacities: Capacities
    classes: tuple[Hashable, ...]
    budget_scale: Tensor


def parse_relaxation(
    source_labels: Iterable[Hashable],
    weights: Tensor,
    beta: float | PerClass,
    relaxation: Relaxation,
    price: float | PerClass,
) -> ParsedRelaxation:
    """Validate the relaxation arguments of ``relaxed_ot`` and convert them to capacities.

    Parameters
    ----------
    source_labels, beta, relaxation, price
        See ``relaxed_ot``.
    weights : Tensor of shape (n_source,)
        Source weights that sum to 1.

    Returns
    -------
    ParsedRelaxation
    """
    if relaxation not in get_args(Relaxation):
        raise ValueError(f"relaxation must be one of {get_args(Relaxation)}, not {relaxation!r}.")
    classes, class_indices = encode_labels(source_labels)
    if len(class_indices) != len(weights):
        raise ValueError(
            f"source_labels has {len(class_indices)} entries for {len(weights)} source points. "
            "cost must have shape (n_target, n_source)."
        )
    budget = _parse_per_class("beta", beta, classes, weights)
    prices = _parse_per_class("price", price, classes, weights)
    if prices.isinf().any():
        raise ValueError(f"price must be finite, not {price}.")
    if budget.dim() and relaxation != "per_class":
        raise ValueError(f"beta with one value per class needs relaxation='per_class', not {relaxation!r}.")
    if budget.dim() and budget.isinf().any():
        raise ValueError(f"beta with one value per class must be finite, not {beta}.")

    labels, budget_scale = torch.tensor(class_indices, device=weights.device), weights.new_ones(len(classes))
    capacities = Capacities(labels, weights, len(classes), budget, price=prices)
    if not budget.dim():
        # At this bound, any single source point can already receive all of the mass.
        total_budget = budget.clamp_max(2 / weights[weights > 0].min())
        if relaxation == "global" and prices.any():
            budget_scale = capacities.shares
            pooled_price = (prices * budget_scale).sum()
            capacities = Capacities(labels * 0, weights, 1, beta=total_budget, price=pooled_price)
        else:
            capacities = Capacities.from_relaxation(labels, weights, len(classes), relaxation, total_budget)
            capacities = replace(capacities, price=prices)
    return ParsedRelaxation(capacities, classes, budget_scale)


def encode_labels(labels: Iterable[Hashable]) -> tuple[tuple[Hashable, ...], list[int]]:
    """Return the distinct labels, sorted if they are comparable, and the index of each label among them."""
    values: list[Any] = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    # Scalar tensors hash by identity, so convert them to Python values.
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    if any(isinstance(value, list) or value != value for value in values):
        raise ValueError("source_labels must hold one hashable label for each source point, and no NaN.")
    classes = list(dict.fromkeys(values))
    with suppress(TypeError):
        classes = sorted(classes)
    label_to_index = {label: index for index, label in enumerate(classes)}
    return tuple(classes), [label_to_index[value] for value in values]


def as_tensor(values: Any) -> Tensor:
    """Return a tensor unchanged, and convert any other array-like to a float64 tensor."""
    if isinstance(values, Tensor):
        return values
    return torch.from_numpy(np.require(values, np.float64, ["C", "W"]))


def parse_weights(name: str, values: ArrayLike | Tensor | None, reference: Tensor) -> Tensor:
    """Validate sample weights and normalize them to sum to 1.

    Parameters
    ----------
    name : str
        The argument's name, for the error message.
    values : array-like of shape (n_samples,) or None
        ``None`` gives uniform weights.
    reference : Tensor of shape (n_samples,)
        Gives the expected shape, and the dtype and device of the result.

    Returns
    -------
    Tensor of shape (n_samples,)
    """
    weights = torch.ones_like(reference) if values is None else as_tensor(values).detach().to(reference)
    if weights.shape != reference.shape or not ((weights >= 0).all() and 0 < weights.sum() < math.inf):
        raise ValueError(f"{name} must be {len(reference)} finite, non-negative numbers that are not all 0.")
    return weights / weights.sum()


def _parse_per_class(
    name: str, values: float | PerClass, classes: Sequence[Hashable], reference: Tensor
) -> Tensor:
    """Convert to a scalar or to one value per class. A class that a mapping omits gets 0."""
    if isinstance(values, Mapping):
        if unknown_labels := values.keys() - set(classes):
            raise ValueError(
                f"{name} names labels that no source point has: {sorted(map(repr, unknown_labels))}."
            )
        values = [values.get(label, 0.0) for label in classes]
    tensor = as_tensor(values).detach().to(reference)
    if tensor.shape not in ((), (len(classes),)) or not (tensor >= 0).all():
        raise ValueError(
            f"{name} must be a non-negative number, or one for each of the {len(classes)} classes."
        )
    return tensor
