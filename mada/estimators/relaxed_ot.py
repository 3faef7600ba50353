"""Label propagation through a relaxed transport plan (section 7 of the relaxed IMD paper)."""

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import softmax
from sklearn.metrics import pairwise_distances, pairwise_distances_chunked

from mada.estimators.base import DomainClassifier
from mada.transport import Relaxation, SolverError, relaxed_ot
from mada.transport.arguments import PerClass

MAX_SAMPLES = 20_000


class RelaxedOTClassifier(DomainClassifier):
    """Assigns each target sample the class to which a relaxed transport plan sends most of its mass.

    A new sample is assigned through the plan's dual solution: its mass goes to the source samples with the
    lowest cost plus potential. Under an exact plan a few fitted samples are tied between classes, and
    ``predict`` may then differ from ``transduction_``.

    Parameters
    ----------
    beta, relaxation, reg, price
        See ``mada.transport.relaxed_ot``.
    metric : str
        The cost, as named in scikit-learn's ``pairwise_distances``.

    Attributes
    ----------
    classes_ : ndarray of shape (num_classes,)
    transduction_ : ndarray of shape (n_target,)
        The label of each target sample.
    label_distributions_ : ndarray of shape (n_target, num_classes)
        The fraction of each target sample's mass that each class receives.
    class_shares_ : ndarray of shape (num_classes,)
        The estimated target class proportions.
    class_budget_ : ndarray of shape (num_classes,)
        The budget b.

    References
    ----------
    Dhouib and Maghsudi (2022), Connecting Sufficient Conditions for Domain Adaptation: Source-Guided
    Uncertainty, Relaxed Divergences and Discrepancy Localization, section 7.
    """

    _parameter_constraints: ClassVar[dict] = {}  # relaxed_ot and pairwise_distances validate them.

    def __init__(
        self,
        beta: float | PerClass = 0.5,
        relaxation: Relaxation = "per_class",
        reg: float | None = None,
        *,
        price: float | PerClass = 0.0,
        metric: str = "euclidean",
    ) -> None:
        self.beta = beta
        self.relaxation = relaxation
        self.reg = reg
        self.price = price
        self.metric = metric

    def fit(self, X: Any, y: ArrayLike, sample_domain: ArrayLike | None = None) -> Self:
        """Solve relaxed transport from the target rows to the source rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            At most 20,000 rows.
        y : array-like of shape (n_samples,)
            The entries of target rows are ignored.
        sample_domain : array-like of shape (n_samples,)
            Required. Negative for target rows.

        Returns
        -------
        self
        """
        source, labels, target = self._split_domains(X, y, sample_domain, MAX_SAMPLES)
        cost = pairwise_distances(target, source, metric=self.metric)
        solution: Any = relaxed_ot(
            cost, self.classes_[labels], self.beta, self.relaxation, self.reg, price=self.price
        )
        if not solution.converged:
            raise SolverError(f"The plan did not converge at reg={self.reg}. Raise reg, or use reg=None.")
        class_mass = solution.plan @ np.eye(len(self.classes_))[labels]
        self.class_shares_, self.class_budget_ = class_mass.sum(0), solution.class_budget
        self.label_distributions_ = class_mass / class_mass.sum(1, keepdims=True)
        self.transduction_ = self.classes_[class_mass.argmax(1)]
        self._source, self._labels = source, labels
        self._potential, self._reg = solution.potential, solution.reg
        return self

    def predict_proba(
        self, X: Any, *, sample_domain: ArrayLike | None = None, allow_source: bool = True
    ) -> NDArray:
        """Predict the fraction of each sample's mass that each class receives, (n_samples, num_classes)."""
        X = self._validate_prediction_input(X)
        one_hot_labels = np.eye(len(self.classes_))[self._labels]

        def compute_probabilities(cost: NDArray, _: int) -> NDArray:
            cost = cost + self._potential
            if self._reg:
                return softmax(-cost / self._reg, 1) @ one_hot_labels
            return one_hot_labels[cost.argmin(1)]

        chunks = pairwise_distances_chunked(
            X, self._source, reduce_func=compute_probabilities, metric=self.metric, working_memory=64
        )
        return np.vstack(list(chunks))

    def predict(
        self, X: Any, *, sample_domain: ArrayLike | None = None, allow_source: bool = True
    ) -> NDArray:
        """Predict labels, (n_samples,), for ``X`` of shape (n_samples, n_features)."""
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]
