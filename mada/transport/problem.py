"""The constraints and the solution of a relaxed transport problem, shared by all solvers."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from mada.transport.class_reductions import sum_by_class

Relaxation = Literal["none", "global", "per_class"]


class SolverError(RuntimeError):
    """A numerical solver did not reach an optimum."""


@dataclass(frozen=True)
class Capacities:
    """Upper bounds on the mass that each source point receives (Proposition 22).

    Point j of class k receives at most ``weights[j] * (1 + b[k] / p[k])``, where p holds the class
    proportions and b is the class budget.

    Attributes
    ----------
    labels : Tensor of shape (n_source,)
        Class indices below ``num_classes``.
    weights : Tensor of shape (n_source,)
        Source weights that sum to 1.
    num_classes : int
    budget : Tensor of shape (num_classes,) or None
        A fixed b. With ``None`` the solver optimizes b subject to Σ b ≤ ``beta``.
    beta : Tensor or float
        Upper bound on the sum of a free budget.
    price : Tensor or float
        Cost of one unit of a free budget: a scalar, or of shape (num_classes,).
    """

    labels: Tensor
    weights: Tensor
    num_classes: int
    budget: Tensor | None = None
    beta: Tensor | float = 0.0
    price: Tensor | float = 0.0

    @classmethod
    def from_relaxation(
        cls, labels: Tensor, weights: Tensor, num_classes: int, relaxation: Relaxation, beta: Tensor | float
    ) -> Capacities:
        """Create capacities with b = 0 (``none``), b = β·p (``global``) or a free b (``per_class``)."""
        if relaxation == "per_class":
            return cls(labels, weights, num_classes, beta=beta)
        shares = sum_by_class(weights, labels, num_classes)
        return cls(labels, weights, num_classes, budget=shares * (beta if relaxation == "global" else 0.0))

    @property
    def shares(self) -> Tensor:
        """The source class proportions p, of shape (num_classes,)."""
        return sum_by_class(self.weights, self.labels, self.num_classes)

    def compute_limits(self, budget: Tensor) -> Tensor:
        """Compute the maximum mass of each source point, (n_source,), for a ``budget`` of (num_classes,)."""
        return self.weights * (1 + budget / self.shares.clamp_min(1e-30))[self.labels]


@dataclass(frozen=True)
class TransportSolution:
    """The solution of a relaxed transport problem.

    Only ``value`` and ``value_linear`` are differentiable, with respect to the cost.

    Attributes
    ----------
    plan : Tensor of shape (n_target, n_source)
        Dense, of total mass 1.
    value : scalar Tensor
        The minimum: the transport cost, plus the entropy, marginal and price terms that are in use.
    value_linear : scalar Tensor
        ⟨plan, cost⟩, with the plan held constant.
    class_budget : Tensor of shape (num_classes,)
        b. It is not unique when the constraint Σ b ≤ β is inactive.
    potential : Tensor of shape (n_source,)
        The non-negative dual variable of each source point's capacity.
    reg : scalar Tensor
        The entropy weight in units of the cost; 0 for an exact solution.
    violation : scalar Tensor
        The mass by which the plan exceeds the capacities.
    residual : scalar Tensor
        The mass that one more iteration would move.
    tol : float
        The tolerance on ``residual`` and ``violation``.
    """

    plan: Tensor
    value: Tensor
    value_linear: Tensor
    class_budget: Tensor
    potential: Tensor
    reg: Tensor
    violation: Tensor
    residual: Tensor
    tol: float

    @property
    def converged(self) -> bool:
        """Whether the plan is feasible and optimal within ``tol``. Reading it synchronizes the device."""
        return bool(self.residual <= self.tol and self.violation <= self.tol)
