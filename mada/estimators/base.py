"""The base class of the estimators, which implements skada's convention of stacked domains."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from mada.transport.arguments import encode_labels

_SKADA_PREDICTION_REQUEST = {"sample_domain": True, "allow_source": True}


class DomainClassifier(ClassifierMixin, BaseEstimator):
    """Base class of classifiers that are fitted on stacked source and target samples.

    Rows with ``sample_domain >= 0`` are the source. The others are the target, whose ``y`` is never read.
    skada's scorers also pass ``sample_domain`` and ``allow_source`` to the prediction methods and to
    ``score``. These ignore them, because one classifier serves both domains.

    Attributes
    ----------
    classes_ : ndarray of shape (num_classes,)
        The distinct source labels.
    """

    __metadata_request__fit: ClassVar = {"sample_domain": True}
    __metadata_request__predict: ClassVar = _SKADA_PREDICTION_REQUEST
    __metadata_request__predict_proba: ClassVar = _SKADA_PREDICTION_REQUEST
    __metadata_request__score: ClassVar = _SKADA_PREDICTION_REQUEST | {"sample_weight": True}
    _requires_target: ClassVar = True
    classes_: NDArray

    def __sklearn_tags__(self) -> Any:
        """Declare support for sparse input."""
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def score(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        sample_domain: ArrayLike | None = None,
        allow_source: bool = True,
    ) -> float:
        """Return the accuracy on ``X`` (n_samples, n_features), whose true labels are ``y`` (n_samples,)."""
        return super().score(X, y, sample_weight)

    def _split_domains(
        self, X: Any, y: Any, sample_domain: ArrayLike | None, max_samples: float
    ) -> tuple[Any, NDArray, Any]:
        """Validate the inputs and set ``classes_``. Return the source, its class indices and the target."""
        self._validate_params()
        if sample_domain is None:
            raise ValueError("fit needs sample_domain: 0 or more for source rows, negative for target rows.")
        X = validate_data(self, X, accept_sparse="csr", dtype=np.float64)
        domains, y = column_or_1d(sample_domain, dtype=float), column_or_1d(y)
        if not X.shape[0] == len(y) == len(domains) or np.isnan(domains).any():
            raise ValueError(
                f"X has {X.shape[0]} rows, y {len(y)} and sample_domain {len(domains)}. "
                "Stack source and target rows in all three, with no NaN in sample_domain."
            )
        if X.shape[0] > max_samples:
            raise ValueError(
                f"X has {X.shape[0]:,} rows, but {type(self).__name__} takes at most {max_samples:,}, "
                "because its memory is quadratic in the row count. Fit on a subsample, then predict the rest."
            )
        is_source = domains >= 0
        if is_source.all() and self._requires_target:
            raise ValueError("sample_domain marks no target rows. Set it to a negative value for them.")
        classes, labels = encode_labels(y[is_source])
        if len(classes) < 2:
            raise ValueError(f"y has {len(classes)} class(es) in the source rows. At least two are needed.")
        if y.dtype.kind == "f":
            check_classification_targets(y[is_source])
        has_mixed_types = len({type(label) for label in classes}) > 1
        self.classes_ = np.array(classes, object if has_mixed_types else None)
        return X[is_source], np.array(labels), X[~is_source]

    def _validate_prediction_input(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False)
