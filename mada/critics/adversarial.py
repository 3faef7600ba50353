"""The relaxed IMD, estimated by a network that parameterizes the witness function f (Corollary 17)."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

from mada.critics.base import ClassBudget, Critic, Estimate, Source, Target, validate_arguments
from mada.critics.cost import center_and_normalize
from mada.critics.hyperparameters import CRITIC_HYPERPARAMETERS
from mada.transport import sum_by_class


def build_mlp(input_dim: int, width: int, output_dim: int) -> nn.Sequential:
    """Build three linear layers with ReLUs between them."""
    return nn.Sequential(
        nn.Linear(input_dim, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, output_dim),
    )


def call_with_detached_parameters(module: nn.Module, inputs: Tensor) -> Tensor:
    """Apply ``module`` so that gradients flow only to ``inputs``."""
    parameters = {name: parameter.detach() for name, parameter in module.named_parameters()}
    return functional_call(module, parameters, inputs)


class AdversarialCritic(Critic):
    """sup over f of E_T f − Σ_k (p_k + b_k)·E_{S_k} f, for a family of non-negative functions.

    With ``relaxation="per_class"``, β is split by a softmax of the running class means of f.

    Parameters
    ----------
    num_classes, feature_dim : int
        K and d.
    family : {"bounded", "lipschitz", "hdh"}
        ``bounded``: f in [0, 1]. Logistic regression fits the score s = log(target density / capacity), and
        f = tanh(s₊ / 2) is 0 wherever the target is within capacity.
        ``hdh``: the same, where s is the log-odds that a second head disagrees with the classifier.
        ``lipschitz``: f = |s|, where s is spectrally normalized and maximizes the expression directly.
    width : int
        Hidden units of the score network.

    Attributes
    ----------
    class_means : Tensor of shape (K,)
        Running mean of f on each source class.
    """

    class_means: Tensor

    @validate_arguments
    def __init__(
        self,
        *,
        num_classes: PositiveInt,
        feature_dim: PositiveInt,
        family: Literal["bounded", "lipschitz", "hdh"] = "bounded",
        width: PositiveInt = 256,
    ) -> None:
        super().__init__(num_classes=num_classes, feature_dim=feature_dim)
        self.family = family
        self.network = build_mlp(feature_dim, width, num_classes if family == "hdh" else 1)
        if family == "lipschitz":
            for layer in self.network[::2]:
                spectral_norm(layer)
        self.register_buffer("class_means", torch.zeros(num_classes))

    def forward(self, source: Source, target: Target, budget: ClassBudget) -> Estimate:
        """Return the expression at the current f, and the loss that trains f."""
        split = budget.split
        if budget.relaxation == "per_class":
            temperature = CRITIC_HYPERPARAMETERS.budget_temperature * self.class_means.max() + 1e-12
            split = budget.beta * (self.class_means / temperature).softmax(0)
        capacities = budget.compute_capacities(source.labels, split)
        assert capacities.budget is not None
        weights = capacities.compute_limits(capacities.budget).to(self.class_means)
        sizes = [len(source.features), len(target.features)]
        features = torch.cat(center_and_normalize(source.features, target.features)).to(self.class_means)
        if self.family != "lipschitz":
            features = features * features.shape[1] ** 0.5  # Unit variance, which the initialization assumes.
        predictions = torch.cat([source.logits, target.logits]).argmax(1, keepdim=True)

        source_scores, target_scores = self._compute_scores(
            self.network(features.detach()), predictions
        ).split(sizes)
        if self.family == "lipschitz":
            adversary = weights @ source_scores.abs() - target_scores.abs().mean()
        else:
            adversary = (
                weights @ functional.softplus(source_scores) + functional.softplus(-target_scores).mean()
            )

        scores = self._compute_scores(call_with_detached_parameters(self.network, features), predictions)
        witness = scores.abs() if self.family == "lipschitz" else (scores.relu() / 2).tanh()
        source_witness, target_witness = witness.split(sizes)
        if self.training:
            self._update_class_means(source_witness.detach(), source.labels)
        return Estimate(target_witness.mean() - weights @ source_witness, split, adversary)

    def _compute_scores(self, outputs: Tensor, predictions: Tensor) -> Tensor:
        if self.family != "hdh":
            return outputs[:, 0]
        return outputs.scatter(1, predictions, -torch.inf).logsumexp(1) - outputs.gather(1, predictions)[:, 0]

    def _update_class_means(self, witness: Tensor, labels: Tensor) -> None:
        sums, counts = sum_by_class(
            torch.stack([witness, torch.ones_like(witness)]), labels, len(self.class_means)
        )
        means = (sums / counts.clamp_min(1)).to(self.class_means)
        momentum = CRITIC_HYPERPARAMETERS.class_mean_momentum * (counts > 0)
        self.class_means.lerp_(means.where(means.isfinite(), self.class_means), momentum.to(means))
