"""What the estimators share of scikit-learn's protocol."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from fastla._checks import FLOAT32, FLOAT64, as_floats, as_sparse, is_sparse, require_finite, require_unmasked

if TYPE_CHECKING:
    from fastla._distributed.regression import SpreadRegression

Fit = TypeVar("Fit", bound=Callable[..., Any])

_ROW_WISE = (
    "decision_function",
    "inverse_transform",
    "predict",
    "predict_log_proba",
    "predict_proba",
    "score_samples",
    "transform",
)


def is_dask(value: object) -> bool:
    """Whether `value` is a Dask collection, without importing Dask."""
    return type(value).__module__.startswith("dask.")


class Predictions(RegressorMixin, BaseEstimator):
    """Lets a scorer be called on predictions that are already made."""

    def predict(self, predictions: np.ndarray) -> np.ndarray:
        return predictions


class LazyOnDask:
    """Makes the row-wise methods of fastla's estimators return a Dask collection when they are given one."""

    _fits_on_dask = False  # whether `fit_transform` is lazy too

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)  # first, so that `set_output` applies to each block
        if not cls.__module__.startswith("fastla."):
            return
        for name in _ROW_WISE:
            method = inspect.getattr_static(cls, name, None)
            func = getattr(method, "fn", method)  # that of `available_if`
            if func and not hasattr(func, "lazy") and list(inspect.signature(func).parameters) == ["self", "X"]:
                setattr(cls, name, _lazy(func) if func is method else available_if(method.check)(_lazy(func)))
        if hasattr(cls, "fit_transform") and cls._fits_on_dask:
            cls.fit_transform = _fitted_first(cls.fit_transform)
        if (score := getattr(cls, "score", None)) in (RegressorMixin.score, ClassifierMixin.score):
            cls.score = _scored(score)  # type: ignore[attr-defined]

    def _example_row(self, X: Any) -> Any:
        """A row that the methods accept if they accept the Dask collection X."""
        from fastla._distributed.blocks import example_row

        return example_row(X)


def _lazy(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(method)
    def wrapper(self: Any, X: Any) -> Any:
        if type(X) is np.ndarray or not is_dask(X):
            return method(self, X)
        from fastla._distributed.apply import by_blocks

        # The example raises at once what every block would, and the copy is not changed by a later fit.
        example = method(self, self._example_row(X))
        return by_blocks(functools.partial(_call, method.__name__, get_config()), copy.copy(self), X, example)

    wrapper.lazy = True  # type: ignore[attr-defined]
    return wrapper


def _call(name: str, config: dict[str, Any], model: Any, block: Any) -> Any:
    with config_context(**config):
        return getattr(model, name)(block)


def _fitted_first(fit_transform: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fit_transform)
    def wrapper(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        return self.fit(X, *args, **kwargs).transform(X) if is_dask(X) else fit_transform(self, X, *args, **kwargs)

    return wrapper


def _scored(score: Callable[..., float]) -> Callable[..., float]:
    @functools.wraps(score)
    def wrapper(self: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
        if not is_dask(X):
            return score(self, X, y, sample_weight)
        from fastla._distributed.apply import with_predictions

        predict = functools.partial(_call, "predict", get_config())
        return score(Predictions(), *with_predictions(predict, self, X, y, sample_weight))

    return wrapper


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


def dask_features(estimator: Any, X: Any, *, reset: bool) -> np.ndarray:
    """Like `check_features` for a Dask collection, which is not computed. Returns a row of its width and dtype."""
    from fastla._distributed.blocks import example_row

    return check_features(estimator, example_row(X), reset=reset)


def spread_rows(
    estimator: Any, X: Any, y: Any = None, weights: Any = None, *, reset: bool = True, intercept: bool = True
) -> "SpreadRegression":
    """The rows of a Dask collection as the solvers take them. Nothing is computed yet."""
    from fastla._distributed.regression import SpreadRegression

    return SpreadRegression(X, y, weights, intercept, dask_features(estimator, X, reset=reset).dtype)


def check_features(estimator: Any, X: Any, *, reset: bool, sparse: str | None = None) -> Any:
    """X as a float32 or float64 matrix, with its width and column names recorded (`reset`) or compared.

    `sparse` is "csr" or "csc" if sparse input is taken. NaN and infinity are left for the caller to find, in a pass
    that it makes anyway. A plain float array costs about a microsecond.
    """
    if not reset and "n_features_in_" not in vars(estimator):
        raise NotFittedError(f"This {type(estimator).__name__} instance is not fitted yet. Call 'fit' before using it.")
    plain = type(X) is np.ndarray and X.ndim == 2 and X.size > 0 and (X.dtype is FLOAT64 or X.dtype is FLOAT32)
    if plain and X.flags.aligned and _records_width(estimator, X, reset):
        return X
    if sparse and is_sparse(X):
        checked = as_sparse(X, "X", sparse)
        if _records_width(estimator, checked, reset):
            return checked
    else:
        if isinstance(X, np.ndarray) and X.dtype.kind in "fiubmM":
            X = as_floats(X, "X")
        elif hasattr(X, "columns") and (times := list(filter(_is_temporal, getattr(X, "dtypes", ())))):
            raise ValueError(f"X must hold real numbers, but it has a column of {times[0]}.")
        try:
            array = check_array(X, dtype=[FLOAT64, FLOAT32], ensure_all_finite=False, estimator=estimator)
        except ValueError as error:
            raise ValueError(f"Invalid X: {error}") from error
        checked = as_floats(array, "X")
    validate_data(estimator, X, reset=reset, skip_check_array=True)
    return checked


def _records_width(estimator: Any, x: Any, reset: bool) -> bool:
    """What `validate_data` does for a matrix without column names; False if it has something to say or to remove."""
    if "feature_names_in_" in vars(estimator):
        return False
    if reset:
        estimator.n_features_in_ = x.shape[1]
    return x.shape[1] == estimator.n_features_in_


def _is_temporal(dtype: Any) -> bool:
    """Whether a pandas or polars dtype is one of dates or durations."""
    return dtype.is_temporal() if hasattr(dtype, "is_temporal") else getattr(dtype, "kind", "") in ("m", "M")


def require_target(estimator: Any, y: Any) -> None:
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")


def target_vector(estimator: Any, y: Any, n: int) -> np.ndarray:
    require_target(estimator, y)
    return as_column(y, n)


def as_column(y: Any, n: int | None = None) -> np.ndarray:
    """y as a vector of any dtype, with `n` entries if that is given."""
    require_unmasked(y, "y")
    vector = y if type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind != "c" else column_or_1d(y, warn=True)
    if n is not None and len(vector) != n:
        raise ValueError(f"X and y have inconsistent numbers of samples: {n} and {len(vector)}.")
    return vector


def class_labels(y: Any, n: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each row's number among them."""
    y = as_column(y, n)
    if (kind := y.dtype.kind) == "i" and len(y) > 1000 and 0 <= y.min() <= y.max() < len(y):  # no sort is needed
        present = np.bincount(y) > 0
        return np.flatnonzero(present).astype(y.dtype), (np.cumsum(present) - 1).take(y)
    if kind == "f":
        require_finite(y, "y")
    try:
        classes = np.unique(y)
    except TypeError as error:
        raise ValueError(f"y has missing labels, or labels of mixed types: {error}.") from error
    whole = kind in "biuU" or (kind == "f" and (classes == classes.round()).all())
    if not (whole or all(isinstance(label, str) for label in classes)):
        check_classification_targets(y)
    return classes, np.searchsorted(classes, y)
