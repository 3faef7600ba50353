"""Stabilized Sinkhorn iteration on a plan of mass 1, with a pluggable column update."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Between two rebuilds of the kernel, an iteration is two matrix-vector products. The bounds on the
# kernel and on the scale keep every product a normal float32 at any reg.
ITERATIONS_PER_BLOCK = 10
MAX_LOG_SCALE = 20.0
_MIN_LOG_KERNEL = -60.0
_MAX_SCALE = math.exp(MAX_LOG_SCALE)


class ColumnUpdate:
    """The half of a Sinkhorn iteration that enforces the source-side constraint or penalty.

    Parameters
    ----------
    weights : Tensor of shape (n_source,)
        The reference measure w.

    Attributes
    ----------
    is_smooth : bool
        If true, every update is over-relaxed, which saves most of the iterations.
    """

    is_smooth = False

    def __init__(self, weights: Tensor) -> None:
        self.weights = weights
        self.log_weights = weights.clamp_min(1e-30).log()

    def reset_state(self, absorbed_potential: Tensor, epsilon: Tensor) -> None:
        """Prepare for a rebuilt kernel, whose columns are already scaled by exp(−``absorbed_potential``)."""
        raise NotImplementedError

    def compute_scale(self, column_mass: Tensor, iteration: int) -> Tensor:
        """Compute the column scaling, (n_source,), from the unscaled ``column_mass``, (n_source,)."""
        raise NotImplementedError


class SinkhornSolution(NamedTuple):
    """A plan of mass 1 and its marginals.

    Attributes
    ----------
    plan : Tensor of shape (n_target, n_source)
    row_marginals : Tensor of shape (n_target,)
    column_marginals : Tensor of shape (n_source,)
    regularized_cost : scalar Tensor
        ⟨P, C⟩ + ε·KL(P | a ⊗ w), computed from the potentials.
    """

    plan: Tensor
    row_marginals: Tensor
    column_marginals: Tensor
    regularized_cost: Tensor


class SinkhornSolver:
    """Iterates on the plan diag(row_scale)·kernel·diag(column_scale).

    Parameters
    ----------
    cost : Tensor of shape (n_target, n_source)
    row_marginals : Tensor of shape (n_target,)
        The required row sums a.
    column_update : ColumnUpdate
    reg_m : float or None
        If set, the row sums may deviate from a at a cost of ``reg_m``·KL(P1 | a).

    Attributes
    ----------
    residual : scalar Tensor
        The mass that the last iteration moved.
    """

    def __init__(
        self, cost: Tensor, row_marginals: Tensor, column_update: ColumnUpdate, reg_m: float | None
    ) -> None:
        self.cost = cost
        self.row_marginals = row_marginals
        self.column_update = column_update
        self.reg_m = reg_m
        self.row_minima = cost.amin(1)
        self.kernel = torch.empty_like(cost)
        self.absorbed_potential = torch.zeros_like(column_update.weights)
        self.column_scale = torch.ones_like(column_update.weights)
        self.epsilon, self.residual = cost.new_ones(()), cost.new_zeros(())

    @property
    def potential(self) -> Tensor:
        """The column dual variables in units of the cost, of shape (n_source,)."""
        return (self.absorbed_potential - self.column_scale.log()) * self.epsilon

    def run_iterations(self, epsilon: Tensor, max_iter: int, tol: float | None) -> int:
        """Iterate at entropy weight ``epsilon``, and return the number of iterations used.

        ``tol=None`` runs all ``max_iter`` iterations and never synchronizes with the device.
        """
        for block_start in range(0, max_iter, ITERATIONS_PER_BLOCK):
            if tol is None:
                is_stale = block_start % (2 * ITERATIONS_PER_BLOCK) == 0 or not self.column_update.is_smooth
            else:
                is_stale = block_start == 0 or bool(self.column_scale.log().abs().max() > MAX_LOG_SCALE / 2)
            if is_stale:
                self._rebuild_kernel(epsilon)
                row_scale = None
            for iteration in range(min(ITERATIONS_PER_BLOCK, max_iter - block_start)):
                row_scale = self._apply_over_relaxation(self._compute_row_scale(), row_scale)
                column_mass, previous_scale = row_scale @ self.kernel + 1e-36, self.column_scale
                new_scale = self.column_update.compute_scale(column_mass, iteration)
                self.column_scale = self._apply_over_relaxation(new_scale, previous_scale)
                self.column_scale.clamp_(1 / _MAX_SCALE, _MAX_SCALE)
            self.residual = column_mass @ (self.column_scale - previous_scale).abs()
            if tol is not None and not self.residual > tol:
                return block_start + iteration + 1
        return max_iter

    def build_solution(self) -> SinkhornSolution:
        """Scale the kernel into the plan, in place. The solver cannot iterate afterwards."""
        row_scale = self._compute_row_scale()
        plan = self.kernel.mul_(self.column_scale).mul_(row_scale[:, None])
        row_sums, column_sums = plan.sum(1), plan.sum(0)
        entropy = torch.xlogy(row_sums, row_scale / self.row_marginals.clamp_min(1e-30)).sum()
        cost = self.epsilon * entropy + row_sums @ self.row_potential - column_sums @ self.potential
        return SinkhornSolution(plan, row_sums, column_sums, cost)

    def _rebuild_kernel(self, epsilon: Tensor) -> None:
        """Absorb the column scale into the kernel, and switch to the entropy weight ``epsilon``."""
        self.absorbed_potential, self.epsilon = self.potential / epsilon, epsilon
        self.column_scale = torch.ones_like(self.column_scale)
        logits = torch.sub(self.row_minima[:, None], self.cost, out=self.kernel)
        column_bias = self.column_update.log_weights - self.absorbed_potential
        torch.addcmul(column_bias, logits, 1 / epsilon, out=logits)
        max_logits = logits.amax(1)
        logits.sub_(max_logits[:, None]).clamp_min_(_MIN_LOG_KERNEL).exp_()
        self.row_potential = self.row_minima - epsilon * max_logits
        if self.reg_m is not None:
            self.row_exponent = -self.reg_m / (self.reg_m + epsilon)
            row_logits = self.row_marginals.log() - self.row_potential / (self.reg_m + epsilon)
            self.row_multiplier = row_logits.softmax(0)
        self.column_update.reset_state(self.absorbed_potential, epsilon)

    def _apply_over_relaxation(self, new_scale: Tensor, old_scale: Tensor | None) -> Tensor:
        """Extrapolate by half a step in log space. The clamp keeps this stable far from the solution."""
        if old_scale is None or not self.column_update.is_smooth:
            return new_scale
        return (new_scale / (old_scale + 1e-36)).clamp_(0.4, 2.5).sqrt_().mul_(new_scale)

    def _compute_row_scale(self) -> Tensor:
        row_mass = self.kernel @ self.column_scale
        if self.reg_m is None:
            return self.row_marginals / row_mass
        scale = (row_mass**self.row_exponent).mul_(self.row_multiplier)
        return scale.div_(scale @ row_mass)


def compute_kl_divergence(mass: Tensor, reference: Tensor) -> Tensor:
    """Compute KL(``mass`` | ``reference``) for two probability vectors of shape (n,)."""
    return torch.xlogy(mass, mass / reference.clamp_min(1e-30)).sum()
