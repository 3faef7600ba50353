"""The DANN baseline, which is the base class of the other adversarial baselines."""

from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from mada.critics import Source, Target
from mada.critics.adversarial import build_mlp
from mada.critics.base import validate_arguments
from mada.objective.base import Adaptation, CleanView, Objective


class Dann(Objective):
    """Domain-adversarial training: a discriminator minimizes the domain loss, and the encoder maximizes it.

    With the discriminator's probability D(z) that the features z are from the target::

        adversary = −½ · ( E_S log(1 − D(z)) + E_T log D(z) )

    Parameters
    ----------
    weight : float
        The encoder receives the gradient of the loss times −weight, and times the schedule's weight.
    width : int
        Hidden units of the discriminator.
    **shared
        Arguments of ``Objective``.

    References
    ----------
    Ganin et al. (2016). Domain-Adversarial Training of Neural Networks.
    """

    uses_autocast = True

    @validate_arguments
    def __init__(self, *, weight: NonNegativeFloat, width: PositiveInt, **shared: Any) -> None:
        super().__init__(**shared)
        self.weight = weight
        self.discriminator = build_mlp(self.get_discriminator_input_dim(), width, 1)

    def adapt(self, source: Source, target: Target, clean: CleanView) -> Adaptation:
        """Compute the domain loss behind a gradient reversal, so that one backward pass trains both sides."""
        inputs = torch.cat([self.get_discriminator_input(source), self.get_discriminator_input(target)])
        # The values are unchanged, and the gradient is multiplied by -alpha.
        detached = inputs.detach()
        inputs = detached.add(detached - inputs, alpha=self.weight * self.schedule.compute_weight(self.step))
        return Adaptation(adversary=self.compute_domain_loss(inputs, source.labels))

    def get_discriminator_input(self, batch: Source | Target) -> Tensor:
        """Return the features, of shape (n, d)."""
        return batch.features

    def get_discriminator_input_dim(self) -> int:
        """Return the width of ``get_discriminator_input``."""
        return self.feature_dim

    def compute_source_weights(self, source_scores: Tensor, labels: Tensor) -> Tensor:
        """Map discriminator logits and labels, each of shape (n_source,), to loss weights with mean 1."""
        return torch.ones_like(source_scores)

    def compute_domain_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Compute the discriminator's loss.

        Parameters
        ----------
        inputs : Tensor of shape (n_source + n_target, input_dim)
            The source samples, followed by the target samples.
        labels : Tensor of shape (n_source,)
            Source class indices.
        """
        scores = self.discriminator(inputs)[:, 0]
        source_scores, target_scores = scores.to(inputs).tensor_split([len(labels)])
        source_weights = self.compute_source_weights(source_scores.detach(), labels)
        source_loss = (source_weights * functional.softplus(source_scores)).mean()
        return (source_loss + functional.softplus(-target_scores).mean()) / 2
