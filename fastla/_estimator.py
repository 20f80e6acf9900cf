"""What the estimators share of scikit-learn's protocol."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from sklearn import get_config
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_array, validate_data

from fastla._checks import FLOAT32, FLOAT64, as_floats, as_sparse, is_sparse

Fit = TypeVar("Fit", bound=Callable[..., Any])


def fit_method(fit: Fit) -> Fit:
    """Check the parameters first, and put the estimator's attributes back if `fit` fails or is interrupted.

    `fit` must therefore replace fitted arrays, never change them in place.
    """

    @functools.wraps(fit)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not get_config()["skip_parameter_validation"]:
            self._validate_params()
        before = vars(self).copy()
        try:
            return fit(self, *args, **kwargs)
        except BaseException:
            self.__dict__ = before
            raise

    return cast(Fit, wrapper)


def check_features(estimator: Any, X: Any, *, reset: bool, sparse: str | None = None) -> Any:
    """X as a float32 or float64 matrix, with its width and column names recorded (`reset`) or compared.

    `sparse` is "csr" or "csc" if sparse input is taken. NaN and infinity are left for the caller to find, in a pass
    that it makes anyway. A plain float array costs about a microsecond.
    """
    state = vars(estimator)
    if not reset and "n_features_in_" not in state:
        raise NotFittedError(f"This {type(estimator).__name__} instance is not fitted yet. Call 'fit' before using it.")
    plain = type(X) is np.ndarray and X.ndim == 2 and X.size > 0 and (X.dtype is FLOAT64 or X.dtype is FLOAT32)
    if plain and X.flags.aligned and "feature_names_in_" not in state:
        if reset:
            estimator.n_features_in_ = X.shape[1]
        if X.shape[1] == estimator.n_features_in_:
            return X
    if sparse and is_sparse(X):
        checked = as_sparse(X, "X", sparse)
    else:
        if isinstance(X, np.ndarray) and X.dtype.kind in "fiub":
            X = as_floats(X, "X")
        try:
            array = check_array(X, dtype=[FLOAT64, FLOAT32], ensure_all_finite=False, estimator=estimator)
        except ValueError as error:
            raise ValueError(f"Invalid X: {error}") from error
        checked = as_floats(array, "X")
    validate_data(estimator, X, reset=reset, skip_check_array=True)
    return checked
