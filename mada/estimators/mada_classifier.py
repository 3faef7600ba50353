"""``mada.fit`` as a scikit-learn estimator."""

import warnings
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval
from sklearn.utils.validation import check_X_y

from mada.api.fit import fit
from mada.data.task import UNKNOWN
from mada.estimators.base import DomainClassifier
from mada.models.classifier import ProbabilityModel


class MadaClassifier(DomainClassifier):
    """A linear classifier for the target domain, trained on features by ``mada.fit``.

    Parameters
    ----------
    method, steps, settings
        See ``mada.fit``.
    random_state : int, RandomState or None
        An integer is passed as ``seed``. Otherwise the seed is drawn from it.

    Attributes
    ----------
    classes_ : ndarray of shape (num_classes,)
        With the setting ``data.unknown``, the last is the unknown class: ``"(unknown)"`` or, for numeric
        labels, -1. If a source label is negative, it is the smallest label minus 1.
    model_ : nn.Module
        Maps float64 features to class probabilities.
    metrics_ : dict
        The run's label-free scores, as in ``metrics.json``.
    """

    _requires_target: ClassVar = False
    _parameter_constraints: ClassVar = {
        "method": [str, type],
        "steps": [Interval(Integral, 1, None, closed="left"), None],
        "settings": [dict, None],
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        method: Any = "mada",
        steps: int | None = None,
        settings: dict[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.method = method
        self.steps = steps
        self.settings = settings
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_domain: ArrayLike | None = None) -> Self:
        """Train on the source rows and adapt to the target rows.

        If there are no target rows, warn and fit the source alone.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
            The entries of target rows are ignored.
        sample_domain : array-like of shape (n_samples,), optional
            Negative for target rows. By default these are the rows with ``y == -1``, provided that at least
            two other classes remain.

        Returns
        -------
        self
        """
        if sample_domain is None:
            y = check_X_y(X, y, accept_sparse=True, estimator=self)[1]
            sample_domain = -1 * (y == -1) if len(set(y.tolist()) - {-1}) > 1 else np.zeros(len(y))
        source, labels, target = self._split_domains(X, y, sample_domain, max_samples=np.inf)
        method, settings, seed = self.method, self.settings or {}, self.random_state
        if not target.shape[0]:
            warnings.warn("Nothing is adapted: no row has a negative sample_domain.", stacklevel=2)
            method, target = "source_only", source
            settings = {key: value for key, value in settings.items() if not key.startswith("method.")}
        seed = int(seed) if isinstance(seed, Integral) else check_random_state(seed).randint(2**31)
        predictor = fit(
            (source, labels),
            target,
            seed=seed,
            method=method,
            steps=self.steps,
            settings=settings,
            verbose=False,
        )
        if predictor.model.architecture.unknown:
            is_numeric = self.classes_.dtype.kind in "biuf"
            unknown_label = min(int(self.classes_.min()), 0) - 1 if is_numeric else UNKNOWN
            self.classes_ = np.append(self.classes_, unknown_label)
        self.model_ = ProbabilityModel(predictor.model).cpu().double()
        self.metrics_ = predictor.metrics
        return self

    def predict_proba(
        self, X: Any, *, sample_domain: ArrayLike | None = None, allow_source: bool = True
    ) -> NDArray:
        """Predict calibrated probabilities, (n_samples, num_classes), in the order of ``classes_``."""
        X = self._validate_prediction_input(X)
        with torch.no_grad():
            return self.model_(torch.tensor(X.toarray() if sparse.issparse(X) else X.copy())).numpy()

    def predict(
        self, X: Any, *, sample_domain: ArrayLike | None = None, allow_source: bool = True
    ) -> NDArray:
        """Predict labels, (n_samples,), for ``X`` of shape (n_samples, n_features)."""
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]
