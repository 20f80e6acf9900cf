"""The public kernel and distance functions."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from fastla._checks import as_dense_or_csr, as_floats, as_number, is_sparse, require_finite
from fastla._runtime.threads import num_threads, threads_for_jobs
from fastla._solvers.sources import named_formula
from fastla.kernels.panel import Formula
from fastla.kernels.panel.formula import PLAIN, ROOT, SQUARED
from fastla.pairwise._evaluate import (
    check_pair,
    cosines,
    evaluate,
    inner_products,
    require_finite_pair,
    unit_rows,
    values_of,
)

_ARRAYS = """X : array-like or sparse matrix of shape (n_samples_X, n_features)
    Y : array-like or sparse matrix of shape (n_samples_Y, n_features), optional
        X itself by default."""
_GAMMA = """gamma : float, optional
        ``1 / n_features`` by default."""
_DENSE_OUTPUT = """dense_output : bool, default=True
        If False, the result is sparse when X and Y both are."""
_RETURNS = """Returns
    -------
    ndarray of shape (n_samples_X, n_samples_Y)
        float32 if X and Y both are, and float64 otherwise."""


def _documented(function: Any) -> Any:
    parts = {"arrays": _ARRAYS, "gamma": _GAMMA, "dense_output": _DENSE_OUTPUT, "returns": _RETURNS}
    function.__doc__ = (function.__doc__ or "").format(**parts)
    return function


def _named(name: str, X: Any, Y: Any, gamma: float | None, coef0: float = 0, degree: int = 1) -> np.ndarray:
    x, y = check_pair(X, Y)
    gamma = 1 / x.shape[1] if gamma is None else as_number(gamma, "gamma", 0)
    return evaluate(named_formula(name, gamma, as_number(coef0, "coef0"), degree), x, y)


def _stays_sparse(X: Any, Y: Any, dense_output: bool) -> bool:
    return not dense_output and is_sparse(X) and (Y is None or is_sparse(Y))


def _like(X: Any, product: Any) -> Any:
    from scipy import sparse

    return sparse.csr_matrix(product) if isinstance(X, sparse.spmatrix) else product


@_documented
def linear_kernel(X: Any, Y: Any = None, dense_output: bool = True) -> Any:
    """Compute ``<x, y>`` for each row x of X and y of Y.

    Parameters
    ----------
    {arrays}
    {dense_output}

    {returns}
    """
    x, y = check_pair(X, Y)
    if not _stays_sparse(X, Y, dense_output):
        return inner_products(x, y)
    require_finite_pair(x, y)
    return _like(X, x @ y.T)


@_documented
def polynomial_kernel(
    X: Any, Y: Any = None, degree: float = 3, gamma: float | None = None, coef0: float = 1
) -> np.ndarray:
    """Compute ``(gamma <x, y> + coef0) ** degree`` for each row x of X and y of Y.

    Parameters
    ----------
    {arrays}
    degree : float, default=3
    {gamma}
    coef0 : float, default=1

    {returns}
    """
    degree = as_number(degree, "degree", 0)
    if degree.is_integer() and degree < 1 << 62:
        return _named("poly", X, Y, gamma, coef0, int(degree))
    base = _named("poly", X, Y, gamma, coef0)
    if base.min() < 0:
        raise ValueError(f"degree must be a whole number where gamma <x, y> + coef0 is negative; got {degree}.")
    return np.power(base, degree, out=base)


@_documented
def sigmoid_kernel(X: Any, Y: Any = None, gamma: float | None = None, coef0: float = 1) -> np.ndarray:
    """Compute ``tanh(gamma <x, y> + coef0)`` for each row x of X and y of Y.

    Parameters
    ----------
    {arrays}
    {gamma}
    coef0 : float, default=1

    {returns}
    """
    return _named("sigmoid", X, Y, gamma, coef0)


@_documented
def rbf_kernel(X: Any, Y: Any = None, gamma: float | None = None) -> np.ndarray:
    """Compute ``exp(-gamma ||x - y||^2)`` for each row x of X and y of Y, however far they are from the origin.

    Parameters
    ----------
    {arrays}
    {gamma}

    {returns}
    """
    return _named("rbf", X, Y, gamma)


@_documented
def laplacian_kernel(X: Any, Y: Any = None, gamma: float | None = None) -> np.ndarray:
    """Compute ``exp(-gamma ||x - y||_1)`` for each row x of X and y of Y.

    Parameters
    ----------
    {arrays}
    {gamma}

    {returns}
    """
    return _named("laplacian", X, Y, gamma)


@_documented
def cosine_similarity(X: Any, Y: Any = None, dense_output: bool = True) -> Any:
    """Compute ``<x, y> / (||x|| ||y||)`` for each row x of X and y of Y: within [-1, 1], and 0 for a row of zeros.

    Parameters
    ----------
    {arrays}
    {dense_output}

    {returns}
    """
    x, y = check_pair(X, Y)
    if not _stays_sparse(X, Y, dense_output):
        return cosines(x, y)
    left = unit_rows(x, "X")
    product = left @ (left if y is x else unit_rows(y, "Y")).T
    np.clip(product.data, -1, 1, out=product.data)
    return _like(X, product)


@_documented
def euclidean_distances(
    X: Any, Y: Any = None, *, Y_norm_squared: Any = None, squared: bool = False, X_norm_squared: Any = None
) -> np.ndarray:
    """Compute ``||x - y||`` for each row x of X and y of Y. Small distances keep their relative accuracy.

    Parameters
    ----------
    {arrays}
    Y_norm_squared, X_norm_squared : array-like, optional
        scikit-learn's shortcut. Their sizes are checked, but the distances always come from X and Y alone.
    squared : bool, default=False
        Return squared distances.

    {returns}
    """
    x, y = check_pair(X, Y)
    for name, norms, rows in ("X_norm_squared", X_norm_squared, x), ("Y_norm_squared", Y_norm_squared, y):
        if norms is not None and as_floats(norms, name).size != rows.shape[0]:
            raise ValueError(f"{name} must have {rows.shape[0]} entries, one a row; got shape {np.shape(norms)}.")
    return evaluate(Formula(SQUARED, PLAIN if squared else ROOT), x, y)


_METRICS: dict[str, Callable[..., Any]] = {
    "linear": linear_kernel,
    "poly": polynomial_kernel,
    "polynomial": polynomial_kernel,
    "rbf": rbf_kernel,
    "sigmoid": sigmoid_kernel,
    "laplacian": laplacian_kernel,
    "cosine": cosine_similarity,
}
_PARAMETERS = {name: list(inspect.signature(function).parameters)[2:] for name, function in _METRICS.items()}


@_documented
def pairwise_kernels(
    X: Any,
    Y: Any = None,
    metric: str | Callable[..., float] = "linear",
    *,
    filter_params: bool = False,
    n_jobs: int | None = None,
    **params: Any,
) -> Any:
    """Compute the kernel named `metric` for each row of X and of Y.

    Parameters
    ----------
    {arrays}
    metric : str or callable, default="linear"
        "linear", "poly" or "polynomial", "rbf", "sigmoid", "laplacian" or "cosine"; "precomputed", which returns X;
        or a function of two rows, which is called in a Python loop.
    filter_params : bool, default=False
        Drop those of `params` that the named kernel does not take.
    n_jobs : int, optional
        Threads; `get_num_threads` by default.
    **params
        For the kernel.

    {returns}
    """
    if callable(metric):
        return _by_callable(metric, X, Y, params)
    if metric == "precomputed":
        x = as_dense_or_csr(X, "X")
        require_finite(values_of(x), "X")
        if x.shape[1] != (rows := np.shape(x if Y is None else Y)[0]):
            raise ValueError(f"A precomputed X must have {rows} columns, one for each row of Y; got shape {x.shape}.")
        return x
    if not isinstance(metric, str) or metric not in _METRICS:
        raise ValueError(f"metric must be {', '.join(map(repr, _METRICS))}, 'precomputed' or callable; got {metric!r}.")
    unknown = [name for name in params if name not in _PARAMETERS[metric]]
    if unknown and not filter_params:
        raise ValueError(f"The {metric} kernel takes {', '.join(_PARAMETERS[metric])}, not {', '.join(unknown)}.")
    with num_threads(threads_for_jobs(n_jobs)):
        return _METRICS[metric](X, Y, **{name: params[name] for name in params if name not in unknown})


def _by_callable(metric: Callable[..., float], X: Any, Y: Any, params: dict[str, Any]) -> np.ndarray:
    x, y = check_pair(X, Y)
    require_finite_pair(x, y)
    left, right = ([z[[i]] for i in range(z.shape[0])] if is_sparse(z) else z for z in (x, y))
    out = np.empty((len(left), len(right)), x.dtype)
    for i, row in enumerate(left):
        out[i] = [metric(row, other, **params) for other in right]
    return out
