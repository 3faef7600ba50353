"""Margin-aware adversarial domain adaptation with optimal transport (Dhouib, Redko and Lartizien, 2020)."""

from itertools import product
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.metrics.pairwise import linear_kernel, rbf_kernel
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.utils import gen_batches
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.extmath import row_norms

from mada.estimators.base import DomainClassifier
from mada.estimators.margin_program import MarginProgram, MarginSolution, StoppingCriteria

MAX_SAMPLES = 10_000
Penalties = tuple[float, float]  # (δ, ζ)


class MADAOT(DomainClassifier):
    """A linear classifier on similarities to all source and target samples, with task-dependent alignment.

    It minimizes, over the coefficients w and the plan γ::

        hinge loss + δ·‖Σ_ij γ_ij·|x_i (x_i·w) − x′_j (x′_j·w)|‖∞ + ζ‖w‖²

    γ is a balanced plan in which the source classes have equal weight. More than two classes are fitted
    one-vs-rest, and γ then gives equal weight to all of them.

    Parameters
    ----------
    kernel : {"rbf", "linear", "precomputed"}
        ``linear`` centers the samples and adds a constant, unless at least 90% of X is zeros.
        ``precomputed`` takes X as similarities to any fixed landmarks. All similarities are divided by their
        largest absolute value in ``fit``, so that they lie in [−1, 1].
    delta, zeta : float or array-like
        δ and ζ. Several values of either are compared by reverse validation. Under the linear kernel, ζ is in
        units of the largest squared norm of a row of similarities: sparse samples are similar to little but
        themselves, and an unscaled ζ would let w memorize the source.
    gamma : float, optional
        The RBF kernel's inverse width. By default 0.5 / the mean squared distance between source samples.
    cv : int
        The number of folds in reverse validation.
    max_iter : int
        The maximum number of alternations between w and γ.
    tol : float
        Stop when an alternation decreases the objective by less than this.
    transport_iter : int
        The maximum number of new plans in a min-max step.
    transport_tol : float
        The relative duality gap that ends a min-max step.

    Attributes
    ----------
    classes_ : ndarray of shape (num_classes,)
    coef_ : ndarray of shape (n_problems, n_landmarks)
        ``n_problems`` is 1 for two classes, and otherwise ``num_classes``.
    delta_, zeta_ : float
        The selected values.
    validation_scores_ : dict
        The reverse-validated balanced accuracy of each (δ, ζ). Empty if there is only one pair.
    plans_ : list of n_problems sparse arrays of shape (n_source, n_target)
        γ.
    objective_, duality_gap_, n_iter_ : ndarray of shape (n_problems,)
        The objective, the duality gap of its min-max step, and the iteration that attained it.

    References
    ----------
    Dhouib, Redko and Lartizien (ICML 2020), Margin-aware Adversarial Domain Adaptation with Optimal
    Transport, Proposition 4.
    """

    _parameter_constraints: ClassVar = {
        "kernel": [StrOptions({"linear", "rbf", "precomputed"})],
        "gamma": [Interval(Real, 0, None, closed="neither"), None],
        "cv": [Interval(Integral, 2, None, closed="left")],
        **{name: [Interval(Integral, 1, None, closed="left")] for name in ("max_iter", "transport_iter")},
        **{name: [Interval(Real, 0, None, closed="left")] for name in ("tol", "transport_tol")},
    }

    def __init__(
        self,
        kernel: Literal["linear", "rbf", "precomputed"] = "rbf",
        delta: ArrayLike = 1.0,
        zeta: ArrayLike = 1e-5,
        *,
        gamma: float | None = None,
        cv: int = 3,
        max_iter: int = 10,
        tol: float = 1e-3,
        transport_iter: int = 4,
        transport_tol: float = 0.01,
    ) -> None:
        self.kernel = kernel
        self.delta = delta
        self.zeta = zeta
        self.gamma = gamma
        self.cv = cv
        self.max_iter = max_iter
        self.tol = tol
        self.transport_iter = transport_iter
        self.transport_tol = transport_tol

    def fit(self, X: Any, y: ArrayLike, sample_domain: ArrayLike | None = None) -> Self:
        """Select δ and ζ, and fit the coefficients and the plans.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            At most 10,000 rows.
        y : array-like of shape (n_samples,)
            The entries of target rows are ignored.
        sample_domain : array-like of shape (n_samples,)
            Required. Negative for target rows.

        Returns
        -------
        self
        """
        source, labels, target = self._split_domains(X, y, sample_domain, MAX_SAMPLES)
        grid = list(product(*(np.ravel(values).astype(float).tolist() for values in (self.delta, self.zeta))))
        if not grid or not all(0 <= delta < np.inf and 0 < zeta < np.inf for delta, zeta in grid):
            raise ValueError(
                "delta must be non-negative and zeta positive, each a finite number or a non-empty list; "
                f"got delta={self.delta!r}, zeta={self.zeta!r}."
            )
        features, feature_scale = self._fit_kernel(source, target)
        source, target = np.split(features, [len(labels)])

        self.validation_scores_ = {}
        if len(grid) > 1:
            self.validation_scores_ = {
                penalties: self._run_reverse_validation(source, labels, target, penalties)
                for penalties in grid
            }
        self.delta_, self.zeta_ = max(grid, key=lambda penalties: self.validation_scores_.get(penalties, 0))
        solutions = self._solve_one_vs_rest(source, labels, target, (self.delta_, self.zeta_))
        self.coef_ = np.stack([solution.coef for solution in solutions]) / feature_scale
        self.plans_ = [solution.plan for solution in solutions]
        self.objective_ = np.array([solution.objective for solution in solutions])
        self.duality_gap_ = np.array([solution.duality_gap for solution in solutions])
        self.n_iter_ = np.array([solution.iteration for solution in solutions])
        return self

    def decision_function(self, X: Any) -> NDArray:
        """Compute the classifier's scores.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, num_classes)
            One-dimensional for two classes, where a positive score means ``classes_[1]``.
        """
        X = self._validate_prediction_input(X)
        batches = gen_batches(X.shape[0], 1024)
        scores = np.vstack([self._compute_similarities(X[batch]) @ self.coef_.T for batch in batches])
        return scores[:, 0] if len(self.coef_) == 1 else scores

    def predict(
        self, X: Any, *, sample_domain: ArrayLike | None = None, allow_source: bool = True
    ) -> NDArray:
        """Predict labels, (n_samples,), for ``X`` of shape (n_samples, n_features)."""
        class_indices = _select_class_indices(self.decision_function(X))
        return self.classes_[class_indices]

    def _fit_kernel(self, source: Any, target: Any) -> tuple[NDArray, float]:
        """Set the kernel's state. Return the stacked similarities, scaled into [−1, 1], and the divisor."""
        stacked = sparse.vstack([source, target]) if sparse.issparse(source) else np.vstack([source, target])
        self.landmarks_ = None if self.kernel == "precomputed" else stacked
        self.gamma_ = self.gamma or 0.5 / (_compute_mean_squared_distance(source) or 1)
        # Centering reduces the accuracy on sparse features, such as word counts.
        is_dense = (stacked != 0).sum() > 0.1 * np.prod(stacked.shape)
        self._mean, self._constant = is_dense * np.asarray(stacked.mean(0)).reshape(1, -1), 0.0
        features = self._compute_similarities(stacked)
        if self.kernel == "linear" and is_dense:  # w has no intercept, so the constant provides one.
            self._constant = features.std()
            features += self._constant
        feature_scale = max(features.max(), -features.min()) or 1.0
        features /= feature_scale
        self._zeta_unit = (row_norms(features, squared=True).max() or 1.0) if self.kernel == "linear" else 1.0
        return features, feature_scale

    def _compute_similarities(self, samples: Any) -> NDArray:
        if self.kernel == "precomputed":
            return samples.toarray() if sparse.issparse(samples) else samples
        if self.kernel == "linear":
            # Center the kernel instead of the samples, so that sparse samples stay sparse.
            similarities = linear_kernel(samples, self.landmarks_)
            similarities -= linear_kernel(samples, self._mean)
            similarities -= (
                linear_kernel(self._mean, self.landmarks_) - self._mean @ self._mean.T - self._constant
            )
            return similarities
        return rbf_kernel(samples, self.landmarks_, self.gamma_)

    def _solve_one_vs_rest(
        self, source: NDArray, labels: NDArray, target: NDArray, penalties: Penalties
    ) -> list[MarginSolution]:
        """Solve one binary problem for two classes, and otherwise one for each class in ``labels``."""
        classes, class_indices, class_counts = np.unique(labels, return_inverse=True, return_counts=True)
        delta, zeta = penalties
        program = MarginProgram(source, target, delta, zeta * self._zeta_unit)
        criteria = StoppingCriteria(self.max_iter, self.tol, self.transport_iter, self.transport_tol)
        weights = 1 / (len(classes) * class_counts[class_indices])
        initial_plan = program.compute_initial_plan(weights)
        positive_classes = classes[1:] if len(classes) == 2 else classes
        return [
            program.minimize_objective(np.where(labels == label, 1, -1), weights, initial_plan, criteria)
            for label in positive_classes
        ]

    def _fit_and_predict(
        self, source: NDArray, labels: NDArray, target: NDArray, penalties: Penalties, samples: NDArray
    ) -> NDArray:
        """Adapt from ``source`` to ``target``, and return the predicted class indices of ``samples``."""
        classes = np.unique(labels)
        if len(classes) == 1:
            return np.full(len(samples), classes[0])
        solutions = self._solve_one_vs_rest(source, labels, target, penalties)
        scores = samples @ np.stack([solution.coef for solution in solutions], 1)
        return classes[_select_class_indices(scores)]

    def _run_reverse_validation(
        self, source: NDArray, labels: NDArray, target: NDArray, penalties: Penalties
    ) -> float:
        """Adapt to the target and back from its pseudo-labels. Return the held-out balanced accuracy."""
        if min(int(np.bincount(labels).min()), len(target)) < self.cv:
            raise ValueError(
                f"cv={self.cv} needs at least {self.cv} rows in each source class and in the target."
            )
        options = {"n_splits": self.cv, "shuffle": True, "random_state": 0}
        folds = zip(
            StratifiedKFold(**options).split(source, labels), KFold(**options).split(target), strict=True
        )
        is_correct = np.zeros(len(labels))
        for (source_indices, held_out_indices), (target_indices, _) in folds:
            fold_source, fold_target = source[source_indices], target[target_indices]
            pseudo_labels = self._fit_and_predict(
                fold_source, labels[source_indices], fold_target, penalties, fold_target
            )
            predictions = self._fit_and_predict(
                fold_target, pseudo_labels, fold_source, penalties, source[held_out_indices]
            )
            is_correct[held_out_indices] = predictions == labels[held_out_indices]
        return float((np.bincount(labels, is_correct) / np.bincount(labels)).mean())


def _select_class_indices(scores: NDArray) -> NDArray:
    """Threshold binary scores at 0, or take the argmax of one-vs-rest scores."""
    scores = scores.reshape(len(scores), -1)
    return (scores[:, 0] > 0).astype(int) if scores.shape[1] == 1 else scores.argmax(1)


def _compute_mean_squared_distance(samples: Any) -> float:
    """Compute the mean squared Euclidean distance over all pairs of distinct rows."""
    mean, count = np.ravel(samples.mean(0)), samples.shape[0]
    return max(0.0, 2 * (row_norms(samples, squared=True).mean() - mean @ mean) * count / (count - 1))
