"""The CDAN baseline."""

from typing import Any

import torch
from torch import Tensor

from mada.critics import Source, Target
from mada.objective.dann import Dann
from mada.objective.hyperparameters import OBJECTIVE_HYPERPARAMETERS as HYPERPARAMETERS


class Cdan(Dann):
    """DANN whose discriminator is conditioned on the predictions.

    With features z and class probabilities g::

        adversary = −½ · ( E_S log(1 − D(g ⊗ z)) + E_T log D(g ⊗ z) )

    If K · d exceeds ``cdan_max_product_dim``, (z R_z) ⊙ (g R_g) replaces the outer product.

    Parameters
    ----------
    **dann
        Arguments of ``Dann``.

    Attributes
    ----------
    feature_map, class_map : Tensor of shape (d, cdan_projection_dim) and (K, cdan_projection_dim)
        The fixed Gaussian matrices R_z and R_g.

    References
    ----------
    Long et al. (2018). Conditional Adversarial Domain Adaptation.
    """

    feature_map: Tensor
    class_map: Tensor

    def __init__(self, **dann: Any) -> None:
        super().__init__(**dann)
        projection_dim = HYPERPARAMETERS.cdan_projection_dim
        self.register_buffer(
            "feature_map", torch.randn(self.feature_dim, projection_dim) / projection_dim**0.5
        )
        self.register_buffer("class_map", torch.randn(self.num_classes, projection_dim))

    @property
    def uses_outer_product(self) -> bool:
        """Whether the discriminator receives the exact outer product."""
        return self.num_classes * self.feature_dim <= HYPERPARAMETERS.cdan_max_product_dim

    def get_discriminator_input(self, batch: Source | Target) -> Tensor:
        """Return the outer product or its random projection, of shape (n, input_dim)."""
        probabilities = batch.logits.detach().softmax(1)
        if self.uses_outer_product:
            return (probabilities[:, :, None] * batch.features[:, None]).flatten(1)
        return ((batch.features @ self.feature_map) * (probabilities @ self.class_map)).to(probabilities)

    def get_discriminator_input_dim(self) -> int:
        """Return the width of ``get_discriminator_input``."""
        if self.uses_outer_product:
            return self.num_classes * self.feature_dim
        return HYPERPARAMETERS.cdan_projection_dim
