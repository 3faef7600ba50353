"""The relaxed IMD between two samples, for each function family in section 6 of the paper, and for kernels.

    min over b of   sup over f of   E_T f − Σ_k (p_k + b_k)·E_{S_k} f   + price·b

Every function runs on the CPU, in float64.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.optimize import linprog
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances, pairwise_distances_argmin_min
from sklearn.metrics.pairwise import check_pairwise_arrays, rbf_kernel
from sklearn.utils import check_array

from mada.transport import Relaxation, SolverError, relaxed_ot
from mada.transport.arguments import PerClass, encode_labels, parse_relaxation

Array = Any  # Any input that scikit-learn accepts as an array.
Labels = Iterable[Hashable]
Hypothesis = Callable[[Any], Array]


class Discrepancy(NamedTuple):
    """A relaxed IMD and the budget that attains it.

    Attributes
    ----------
    value : float
    class_budget : ndarray of shape (num_classes,)
        An optimal budget b. It need not be unique.
    classes : tuple
        The label of each entry of ``class_budget``.
    """

    value: float
    class_budget: NDArray
    classes: tuple[Hashable, ...]


def lipschitz_imd(
    target: Array,
    source: Array,
    source_labels: Labels,
    beta: float | PerClass = 0.5,
    relaxation: Relaxation = "per_class",
    *,
    price: float | PerClass = 0.0,
    metric: str = "euclidean",
) -> Discrepancy:
    """Compute the relaxed IMD of non-negative 1-Lipschitz functions (Proposition 22).

    Parameters
    ----------
    target : array-like of shape (n_target, n_features)
    source : array-like of shape (n_source, n_features)
    source_labels, beta, relaxation, price
        See ``mada.transport.relaxed_ot``.
    metric : str
        The metric of the Lipschitz constraint, as named in scikit-learn's ``pairwise_distances``.

    Returns
    -------
    Discrepancy
    """
    cost = pairwise_distances(target, source, metric=metric)
    return _solve_transport(cost, source_labels, beta, relaxation, price=price)


def support_distance(target: Array, source: Array, *, metric: str = "euclidean") -> float:
    """Compute the mean distance from a target point to its nearest source point.

    This is the limit of ``lipschitz_imd`` as β → ∞.

    Parameters
    ----------
    target : array-like of shape (n_target, n_features)
    source : array-like of shape (n_source, n_features)
    metric : str
        As named in scikit-learn's ``pairwise_distances``.

    Returns
    -------
    float
    """
    return float(pairwise_distances_argmin_min(target, source, metric=metric)[1].mean())


def bounded_imd(
    target: Array,
    source: Array,
    source_labels: Labels,
    beta: float | PerClass = 0.5,
    relaxation: Relaxation = "per_class",
    *,
    price: float | PerClass = 0.0,
    cells: int | None = None,
) -> Discrepancy:
    """Compute the relaxed IMD of functions with values in [0, 1] (Proposition 19).

    This is the target mass above capacity, Σ (t − Σ_k (p_k + b_k)·s_k)₊.

    Parameters
    ----------
    target : array-like of shape (n_target, n_features)
    source : array-like of shape (n_source, n_features)
    source_labels, beta, relaxation, price
        See ``mada.transport.relaxed_ot``.
    cells : int, optional
        Restrict the functions to be constant on this many k-means cells of the pooled sample. Set it for
        continuous distributions: their samples share no point, so the value would be 1.

    Returns
    -------
    Discrepancy
    """
    target, source = check_pairwise_arrays(target, source, accept_sparse=False)
    pooled = np.vstack([target, source])
    if cells is None:
        cell_indices = np.unique(pooled, axis=0, return_inverse=True)[1]
    else:
        cell_indices = KMeans(cells, random_state=0).fit_predict(pooled)
    classes, labels = encode_labels(source_labels)
    if len(labels) != len(source):
        raise ValueError(f"source_labels has {len(labels)} entries for {len(source)} source points.")
    target_cells, target_counts = np.unique(cell_indices[: len(target)], return_counts=True)
    label_cell_pairs = np.c_[labels, cell_indices[len(target) :]]
    source_groups, source_counts = np.unique(label_cell_pairs, axis=0, return_counts=True)
    group_labels, source_cells = source_groups.T
    return _solve_transport(
        target_cells[:, None] != source_cells,  # The family is the 1-Lipschitz one of the 0/1 metric.
        [classes[label] for label in group_labels],
        beta,
        relaxation,
        price=price,
        source_weights=source_counts,
        target_weights=target_counts,
    )


def finite_imd(
    on_target: Array,
    on_source: Array,
    source_labels: Labels,
    beta: float | PerClass = 0.5,
    relaxation: Relaxation = "per_class",
    *,
    price: float | PerClass = 0.0,
) -> Discrepancy:
    """Compute the relaxed IMD of a finite family, given by its values (Definition 8).

    The zero function is always a member. The family need not be convex: as in equation 16, the minimum over
    b is taken outside the supremum.

    Parameters
    ----------
    on_target : array-like of shape (n_target, n_functions)
        The non-negative value of each function on each target point.
    on_source : array-like of shape (n_source, n_functions)
        The non-negative value of each function on each source point.
    source_labels, beta, relaxation, price
        See ``mada.transport.relaxed_ot``.

    Returns
    -------
    Discrepancy
    """
    on_target = check_array(on_target, ensure_non_negative=True)
    on_source = check_array(on_source, ensure_non_negative=True)
    constraints = _BudgetConstraints(source_labels, len(on_source), beta, relaxation, price)
    gaps = on_target.mean(0) - constraints.weights @ on_source
    return constraints.minimize_max_gap(gaps, (constraints.within_class_weights.T @ on_source).T)


def hdh_imd(
    target: Array,
    source: Array,
    source_labels: Labels,
    beta: float | PerClass = 0.5,
    relaxation: Relaxation = "per_class",
    *,
    hypotheses: Iterable[Hypothesis],
    price: float | PerClass = 0.0,
) -> Discrepancy:
    """Compute the relaxed IMD of HΔH, the disagreements of all pairs of hypotheses (Corollary 20).

    Parameters
    ----------
    target : array-like of shape (n_target, n_features)
    source : array-like of shape (n_source, n_features)
    source_labels, beta, relaxation, price
        See ``mada.transport.relaxed_ot``.
    hypotheses : iterable of callables
        Each maps an array of samples to their labels.

    Returns
    -------
    Discrepancy
    """
    on_target, on_source = _evaluate_hypotheses(hypotheses, target, source)
    constraints = _BudgetConstraints(source_labels, on_source.shape[1], beta, relaxation, price)
    gaps, class_means = [], []
    for index in range(len(on_target)):
        target_disagreements = on_target[index:] != on_target[index]
        source_disagreements = on_source[index:] != on_source[index]
        gaps.append(target_disagreements.mean(1) - source_disagreements @ constraints.weights)
        class_means.append(source_disagreements @ constraints.within_class_weights)
    return constraints.minimize_max_gap(np.concatenate(gaps), np.vstack(class_means))


def hdh_support(target: Array, source: Array, hypotheses: Iterable[Hypothesis]) -> NDArray[np.bool_]:
    """Select the target points that lie in the HΔH-support of the source (Proposition 21).

    These are the points on which any two hypotheses agree if they agree on the whole source.

    Parameters
    ----------
    target : array-like of shape (n_target, n_features)
    source : array-like of shape (n_source, n_features)
    hypotheses : iterable of callables
        Each maps an array of samples to their labels.

    Returns
    -------
    boolean ndarray of shape (n_target,)
    """
    on_target, on_source = _evaluate_hypotheses(hypotheses, target, source)
    _, representatives, group_indices = np.unique(on_source, axis=0, return_index=True, return_inverse=True)
    return (on_target == on_target[representatives[group_indices]]).all(0)


def kernel_imd(
    target: Array,
    source: Array,
    source_labels: Labels,
    beta: float | PerClass = 0.5,
    relaxation: Relaxation = "per_class",
    *,
    gamma: float | None = None,
) -> Discrepancy:
    """Compute the smallest MMD between the target and any reweighting of the source within its capacities.

    Kernel functions are signed, so the MMD against the enlarged source itself would not be a relaxation.

    Parameters
    ----------
    target : array-like of shape (n_target, n_features)
    source : array-like of shape (n_source, n_features)
    source_labels, beta, relaxation
        See ``mada.transport.relaxed_ot``.
    gamma : float, optional
        γ of the kernel exp(−γ‖x − x′‖²). By default 0.5 / the mean squared distance between source points.

    Returns
    -------
    Discrepancy
    """
    import clarabel

    target, source = check_pairwise_arrays(target, source, accept_sparse=False, dtype=np.float64)
    gamma = gamma or 0.25 / (source.var(0).sum() or 1)
    constraints = _BudgetConstraints(source_labels, len(source), beta, relaxation, 0.0)
    source_kernel, cross_kernel = rbf_kernel(source, gamma=gamma), rbf_kernel(source, target, gamma).mean(1)
    n_source, num_classes = constraints.within_class_weights.shape
    source_identity, class_identity = sparse.eye_array(n_source), sparse.eye_array(num_classes)
    # The variables are the source weights and then the budget. Only the first block is an equality.
    blocks: list[tuple[list, ArrayLike]] = [
        ([np.ones((1, n_source)), None], [1.0]),
        ([-source_identity, None], np.zeros(n_source)),
        ([source_identity, -constraints.within_class_weights], constraints.weights),
        ([None, -class_identity], np.zeros(num_classes)),
        ([None, class_identity], constraints.max_budget),
        ([None, np.ones((1, num_classes))], [constraints.total_budget]),
    ]
    limits = np.concatenate([np.asarray(limit) for _, limit in blocks])
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.tol_gap_abs, settings.tol_gap_rel = False, 1e-11, 1e-11
    solution = clarabel.DefaultSolver(
        sparse.block_diag([np.triu(source_kernel), 0 * class_identity], "csc"),
        np.append(-cross_kernel, np.zeros(num_classes)),
        sparse.block_array([row for row, _ in blocks], format="csc"),
        limits,
        [clarabel.ZeroConeT(1), clarabel.NonnegativeConeT(len(limits) - 1)],
        settings,
    ).solve()
    if str(solution.status) not in ("Solved", "AlmostSolved"):
        raise SolverError(f"Clarabel did not reach an optimum: {solution.status}.")
    weights, budget = np.split(np.array(solution.x), [n_source])
    target_term = rbf_kernel(target, gamma=gamma).mean()
    squared_mmd = weights @ source_kernel @ weights - 2 * weights @ cross_kernel + target_term
    return constraints.build_discrepancy(max(0.0, squared_mmd) ** 0.5, budget.clip(constraints.min_budget))


def least_beta(source_shares: Array, target_shares: Array, relaxation: Relaxation = "per_class") -> float:
    """Compute the smallest β under which a pure label shift has no discrepancy (Proposition 18).

    Parameters
    ----------
    source_shares, target_shares : array-like of shape (num_classes,)
        The class proportions p and q, or class counts.
    relaxation : {"per_class", "global"}

    Returns
    -------
    float
        Σ (q − p)₊, at most 1, for ``per_class``, and max q / p − 1 for ``global``. It is infinite if a class
        has p = 0 and q > 0.
    """
    shares = check_array([source_shares, target_shares], ensure_non_negative=True)
    if relaxation not in ("global", "per_class"):
        raise ValueError(f"relaxation must be 'global' or 'per_class', not {relaxation!r}.")
    if not shares.any(1).all():
        raise ValueError("source_shares and target_shares must each have a positive entry.")
    p, q = shares / shares.sum(1, keepdims=True)
    if q[p == 0].any():
        return np.inf
    if relaxation == "per_class":
        return float((q - p).clip(0).sum())
    return float(max(0, (q[p > 0] / p[p > 0]).max() - 1))


def _solve_transport(cost: NDArray, *arguments: Any, **options: Any) -> Discrepancy:
    solution: Any = relaxed_ot(cost, *arguments, **options)
    return Discrepancy(float(solution.value), solution.class_budget, solution.classes)


def _evaluate_hypotheses(hypotheses: Iterable[Hypothesis], target: Array, source: Array) -> list[NDArray]:
    """Return predicted class indices of shapes (n_hypotheses, n_target) and (n_hypotheses, n_source)."""
    predictions = [(np.ravel(hypothesis(target)), np.ravel(hypothesis(source))) for hypothesis in hypotheses]
    if not predictions:
        raise ValueError("hypotheses is empty. Pass at least one function from samples to labels.")
    class_indices = np.unique([np.concatenate(pair) for pair in predictions], return_inverse=True)[1]
    return np.split(class_indices.reshape(len(predictions), -1), [len(predictions[0][0])], axis=1)


class _BudgetConstraints:
    """The capacities as linear constraints on the budget b.

    Point j has weight at most ``weights[j] + within_class_weights[j] @ b``, subject to
    ``min_budget ≤ b ≤ max_budget`` and ``Σ b ≤ total_budget``.
    """

    def __init__(
        self,
        source_labels: Labels,
        n_source: int,
        beta: float | PerClass,
        relaxation: Relaxation,
        price: float | PerClass,
    ) -> None:
        self.weights = np.full(n_source, 1 / n_source)
        capacities, self.classes, self.budget_scale = parse_relaxation(
            source_labels, torch.from_numpy(self.weights), beta, relaxation, price
        )
        labels, shares = capacities.labels.numpy(), capacities.shares.numpy()
        self.within_class_weights = sparse.csr_array(
            (self.weights / shares[labels], (np.arange(n_source), labels))
        )
        self.price = np.broadcast_to(np.asarray(capacities.price), shares.shape)
        if capacities.budget is None:
            self.total_budget = float(capacities.beta)
            self.min_budget, self.max_budget = np.zeros_like(shares), np.full_like(shares, self.total_budget)
        else:
            self.min_budget = self.max_budget = capacities.budget.numpy()
            self.total_budget = self.max_budget.sum() + 1  # The constraint on the sum is inactive.

    def minimize_max_gap(self, gaps: NDArray, class_means: NDArray) -> Discrepancy:
        """Minimize max(0, max(gaps − class_means·b)) + price·b over b.

        Parameters
        ----------
        gaps : ndarray of shape (n_functions,)
            E_T f − E_S f.
        class_means : ndarray of shape (n_functions, num_classes)
            E_{S_k} f.
        """
        gaps, class_means = gaps[gaps > 0], class_means[gaps > 0]
        solution = linprog(
            np.append(self.price, 1),
            A_ub=np.vstack([-np.c_[class_means, np.ones(len(gaps))], np.append(np.ones_like(self.price), 0)]),
            b_ub=np.append(-gaps, self.total_budget),
            bounds=np.c_[np.append(self.min_budget, 0), np.append(self.max_budget, np.inf)],
        )
        if not solution.success:
            raise SolverError(f"HiGHS did not reach an optimum: {solution.message}")
        return self.build_discrepancy(solution.fun, solution.x[:-1])

    def build_discrepancy(self, value: float, budget: NDArray) -> Discrepancy:
        return Discrepancy(float(value), budget * self.budget_scale.numpy(), self.classes)
