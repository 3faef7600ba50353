"""MADAOT's binary optimization problem (Proposition 4), solved by alternating between w and the plan."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import minimize
from sklearn.metrics import euclidean_distances

from mada.transport.min_max import min_max_ot, solve_balanced_ot

KAPPA = 0.1  # The smoothing width κ of the paper's proxies.
_CHUNK_ELEMENTS = 2**17  # Small enough to stay in the CPU cache.


def compute_smooth_relu(values: NDArray) -> tuple[NDArray, NDArray]:
    """Compute pos_κ, which is (·)₊ smoothed quadratically over a width κ, and its derivative."""
    slope = (values / KAPPA + 0.5).clip(0, 1)
    return slope * (values + KAPPA / 2 * (1 - slope)), slope


class StoppingCriteria(NamedTuple):
    """Limits on the alternation and on each min-max step. ``MADAOT`` describes the fields."""

    max_iter: int
    tol: float
    transport_iter: int
    transport_tol: float


class MarginSolution(NamedTuple):
    """The state after one alternation.

    Attributes
    ----------
    coef : ndarray of shape (n_features,)
        w.
    plan : sparse array of shape (n_source, n_target)
        γ.
    objective : float
        Equation 35, without smoothing.
    duality_gap : float
        The gap of the min-max step that gave ``plan``.
    iteration : int
        The number of alternations so far.
    """

    coef: NDArray
    plan: sparse.coo_array
    objective: float
    duality_gap: float
    iteration: int


class MarginProgram:
    """The objective hinge loss + δ·‖Σ_ij γ_ij·|x_i (x_i·w) − x′_j (x′_j·w)|‖∞ + ζ‖w‖².

    Parameters
    ----------
    source : float64 ndarray of shape (n_source, n_features)
        x.
    target : float64 ndarray of shape (n_target, n_features)
        x′.
    delta, zeta : float
        δ and ζ.
    """

    def __init__(self, source: NDArray, target: NDArray, delta: float, zeta: float) -> None:
        self.source, self.target, self.delta, self.zeta = source, target, delta, zeta
        self._source_float32 = torch.from_numpy(source).float()
        self._target_float32 = torch.from_numpy(target).float()
        # The features are nearly collinear, so L-BFGS optimizes R·w, where RᵀR approximates the Hessian.
        hessian = source.T @ source / len(source)
        hessian[np.diag_indices_from(hessian)] += 2 * zeta + 1e-12 * hessian.trace()
        self._cholesky_factor = cholesky(hessian, overwrite_a=True, check_finite=False)

    def compute_initial_plan(self, weights: NDArray) -> sparse.coo_array:
        """Solve exact transport on squared distances, with source ``weights`` of shape (n_source,)."""
        return solve_balanced_ot(euclidean_distances(self.source, self.target, squared=True), weights)

    def minimize_objective(
        self, signs: NDArray, weights: NDArray, plan: sparse.coo_array, criteria: StoppingCriteria
    ) -> MarginSolution:
        """Alternate between w and the plan, and return the iterate with the lowest objective.

        Parameters
        ----------
        signs : ndarray of shape (n_source,)
            The labels, −1 or 1.
        weights : ndarray of shape (n_source,)
            The sample weights in the hinge loss, and the row sums of the plan.
        plan : sparse array of shape (n_source, n_target)
            A feasible initial plan.
        criteria : StoppingCriteria

        Returns
        -------
        MarginSolution
        """
        coef, best = np.zeros(self.source.shape[1]), None
        for iteration in range(1, criteria.max_iter + 1):
            coef = self._optimize_coef(coef, signs, weights, plan, criteria.tol)
            source_scores, target_scores = self.source @ coef, self.target @ coef
            transport = min_max_ot(
                self._source_float32.numpy() * source_scores.astype(np.float32)[:, None],
                self._target_float32.numpy() * target_scores.astype(np.float32)[:, None],
                weights,
                start=plan,
                tol=criteria.transport_tol,
                max_iter=criteria.transport_iter,
            )
            plan = transport.plan
            hinge_loss = weights @ (1 - signs * source_scores).clip(0)
            objective = hinge_loss + self.delta * transport.value + self.zeta * coef @ coef
            current = MarginSolution(coef, plan, objective, transport.gap, iteration)
            if best is not None and objective > best.objective - criteria.tol:
                return min(current, best, key=lambda solution: solution.objective)
            best = current
        assert best is not None
        return best

    def compute_smooth_objective(
        self, coef: NDArray, signs: NDArray, weights: NDArray, plan: sparse.coo_array
    ) -> tuple[float, NDArray]:
        """Compute the objective under the smooth proxies, and its gradient with respect to w.

        Parameters
        ----------
        coef : ndarray of shape (n_features,)
            w.
        signs, weights, plan
            See ``minimize_objective``.

        Returns
        -------
        value : float
        gradient : ndarray of shape (n_features,)
        """
        source_scores, target_scores = self.source @ coef, self.target @ coef
        hinge_losses, slopes = compute_smooth_relu(1 - signs * source_scores)
        alignment, source_gradient, target_gradient = self._compute_smooth_alignment(
            source_scores, target_scores, plan
        )
        gradient = (self.delta * source_gradient - weights * signs * slopes) @ self.source
        gradient += self.delta * target_gradient @ self.target + 2 * self.zeta * coef
        return weights @ hinge_losses + self.delta * alignment + self.zeta * coef @ coef, gradient

    def _compute_smooth_alignment(
        self, source_scores: NDArray, target_scores: NDArray, plan: sparse.coo_array
    ) -> tuple[float, NDArray, NDArray]:
        """Compute logsumexp_κ of Σ γ·abs_κ(D w), and its gradients in the source and target scores.

        Only the pairs in the support of the plan are formed.
        """
        feature_count = self.source.shape[1]
        source_indices, target_indices = torch.from_numpy(plan.row), torch.from_numpy(plan.col)
        mass, pair_source_scores, pair_target_scores = (
            torch.from_numpy(values).float()
            for values in (plan.data, source_scores[plan.row], target_scores[plan.col])
        )
        coordinate_sums = torch.zeros(feature_count, dtype=torch.float64)
        source_terms, target_terms = [], []
        for chunk in torch.arange(len(mass)).split(max(1, _CHUNK_ELEMENTS // feature_count)):
            source = self._source_float32.index_select(0, source_indices[chunk])
            target = self._target_float32.index_select(0, target_indices[chunk])
            differences = source * pair_source_scores[chunk, None]
            differences.addcmul_(target, pair_target_scores[chunk, None], value=-1)
            clamped = differences.clamp(-KAPPA / 2, KAPPA / 2)
            # abs_κ(t) = (2·c·t − c²)/κ + κ/4, with c the clamped t; its derivative is 2c/κ.
            coordinate_sums += mass[chunk] @ differences.sub_(clamped, alpha=0.5).mul_(clamped)
            source_terms.append(source.mul_(clamped))
            target_terms.append(target.mul_(clamped))
        logits = (coordinate_sums * (2 / KAPPA) + KAPPA / 4) / KAPPA
        coordinate_weights = logits.softmax(0).float() * (2 / KAPPA)
        source_gradients, target_gradients = (
            (mass * torch.cat([term @ coordinate_weights for term in terms])).numpy()
            for terms in (source_terms, target_terms)
        )
        return (
            KAPPA * logits.logsumexp(0).item(),
            np.bincount(plan.row, source_gradients, len(source_scores)),
            -np.bincount(plan.col, target_gradients, len(target_scores)),
        )

    def _optimize_coef(
        self, coef: NDArray, signs: NDArray, weights: NDArray, plan: sparse.coo_array, tol: float
    ) -> NDArray:
        """Minimize the smooth objective over w for a fixed plan, starting from ``coef``."""

        def compute_whitened_objective(whitened_coef: NDArray) -> tuple[float, NDArray]:
            coef = self._unwhiten_coef(whitened_coef)
            value, gradient = self.compute_smooth_objective(coef, signs, weights, plan)
            return value, solve_triangular(self._cholesky_factor, gradient, trans="T", check_finite=False)

        result = minimize(
            compute_whitened_objective,
            self._cholesky_factor @ coef,
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": 100, "ftol": tol / 10, "gtol": 0},
        )
        return self._unwhiten_coef(result.x)

    def _unwhiten_coef(self, whitened_coef: NDArray) -> NDArray:
        return solve_triangular(self._cholesky_factor, whitened_coef, check_finite=False)
