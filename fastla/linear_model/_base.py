"""What the linear estimators share: checking their data, splitting it, and predicting."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, check_cv
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.validation import column_or_1d

from fastla._checks import FLOAT64, as_floats, as_weights, is_sparse, require_finite
from fastla._estimator import LazyOnDask, check_features, is_dask, require_target, spread_rows
from fastla._solvers.design import linear_scores
from fastla._solvers.least_squares import Solution
from fastla._solvers.regression import EMPTY_FOLD, Regression, as_coefficients, as_targets


def own_layout(X: Any) -> str:
    """The sparse layout to ask for where either serves."""
    return "csc" if is_sparse(X) and X.format == "csc" else "csr"


class LinearModel(LazyOnDask, BaseEstimator):
    coef_: Any
    intercept_: Any

    def _scores(self, X: Any) -> np.ndarray:
        x = check_features(self, X, reset=False, sparse=own_layout(X))
        coef = self.coef_.toarray() if is_sparse(self.coef_) else np.asarray(self.coef_)
        if coef.ndim not in (1, 2) or coef.shape[-1] != x.shape[1]:
            raise ValueError(f"coef_ of shape {coef.shape} does not fit X with {x.shape[1]} features.")
        scores = linear_scores(x, np.atleast_2d(coef), self.intercept_)
        if not np.isfinite(scores).all():
            require_finite(x.data if is_sparse(x) else x, "X")
        return scores if coef.ndim == 2 else scores[:, 0]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class LinearRegressor(RegressorMixin, LinearModel):
    fit_intercept: bool

    def predict(self, X: Any) -> np.ndarray:
        """Predict the targets of the rows of X.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
        """
        return self._scores(X)

    def _data(self, X: Any, y: Any, weights: Any, *, reset: bool = True) -> tuple[Regression, bool]:
        """The checked data, and whether y was a vector."""
        if is_dask(X):
            require_target(self, y)
            spread = spread_rows(self, X, y, weights, reset=reset, intercept=bool(self.fit_intercept))
            if not spread.vector and not self.__sklearn_tags__().target_tags.multi_output:
                column_or_1d(np.empty((1, spread.n_targets)), warn=True)
                return spread, True
            return spread, spread.vector
        x = check_features(self, X, reset=reset, sparse=own_layout(X))
        require_target(self, y)
        y = as_floats(y, "y")
        if y.ndim != 1 and not self.__sklearn_tags__().target_tags.multi_output:
            y = column_or_1d(y, warn=True)
        data = Regression(x, as_targets(y, x.shape[0], "y"), as_weights(weights, x.shape[0]), bool(self.fit_intercept))
        return data, y.ndim == 1

    def _set_fit(self, coef: np.ndarray, intercept: np.ndarray, dtype: np.dtype, flat: bool, scalar: bool) -> None:
        """Store a row of `coef` for each target, as a vector if `flat`, and the intercept as a number if `scalar`."""
        coef, intercept = as_coefficients(coef, dtype), as_coefficients(intercept, dtype)
        self.coef_ = coef[0] if flat else coef
        self.intercept_ = 0.0 if not self.fit_intercept else intercept[0] if scalar else intercept

    def _warn_if_short(self, solution: Solution) -> None:
        if solution.shortfall:
            message = (
                f"{type(self).__name__} stopped after {solution.passes} iterations with a relative "
                f"{'gradient' if solution.method == 'cg' else 'gap'} of {solution.shortfall:.3g}. "
                "Scale the columns of X, or allow more iterations or a larger tol."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=4)


def as_penalties(value: Any, name: str) -> np.ndarray:
    """A number or vector of finite, non-negative numbers, as a float64 vector."""
    values = np.atleast_1d(as_floats(value, name)).astype(FLOAT64)
    if values.ndim != 1 or len(values) == 0:
        raise ValueError(f"{name} must be a number or a vector that is not empty; got shape {values.shape}.")
    require_finite(values, name)
    if values.min() < 0:
        raise ValueError(f"{name} must not be negative; got {values.min()}.")
    return values


def routed(estimator: Any, sample_weight: Any, params: dict[str, Any]) -> Callable[[str, str], Any]:
    """A function from a consumer and its method to the metadata for it, or to None if routing is off."""
    if not get_config()["enable_metadata_routing"]:
        if params:
            raise ValueError(f"Passing {sorted(params)} to fit needs sklearn.set_config(enable_metadata_routing=True).")
        return lambda consumer, method: None
    routes = process_routing(estimator, "fit", sample_weight=sample_weight, **params)
    return lambda consumer, method: routes[consumer][method]


def folds_of(cv: Any, data: Any, split_params: Any) -> list[tuple[Any, Any]]:
    """The training and test rows of each split, as the `Regression` takes them."""
    splitter = check_cv(cv)
    if not data.in_memory and type(splitter) is KFold and not splitter.shuffle:
        return data.k_folds(splitter.n_splits)
    everything, folds = np.arange(len(data.y)), []
    y = data.y[:, 0] if data.y.shape[1] == 1 else data.y
    for split in splitter.split(data.x if data.in_memory else np.empty((len(y), 0)), y, **split_params or {}):
        try:
            train, test = (everything[np.asarray(rows)].ravel() for rows in split)
        except IndexError as error:
            raise ValueError(f"cv gave a split that does not index the {len(y)} rows: {error}.") from error
        if not all(len(rows) and (data.weights is None or data.weights[rows].any()) for rows in (train, test)):
            raise ValueError(EMPTY_FOLD)
        folds.append((train, test))
    if not folds:
        raise ValueError("cv gave no splits.")
    return folds
