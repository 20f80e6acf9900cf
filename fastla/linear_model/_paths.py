"""Regularisation paths of the lasso and the elastic net."""

import warnings
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils._param_validation import Interval, StrOptions, validate_params

from fastla._checks import (
    FLOAT64,
    as_floats,
    as_matrix,
    as_sparse,
    as_weights,
    is_sparse,
    require_finite,
    require_memory,
)
from fastla._runtime.blas import single_blas_thread
from fastla._solvers.descent_sources import Columns, Products
from fastla._solvers.elastic_net import Certificate, Descent, prefers_products, source_of
from fastla._solvers.group_descent import GroupDescent
from fastla._solvers.progress import progress
from fastla._solvers.regression import Regression, as_coefficients, as_targets
from fastla.linear_model._base import as_penalties, own_layout

DESCENT_CONSTRAINTS: dict[str, list[Any]] = {
    "precompute": ["boolean", StrOptions({"auto"}), "array-like"],
    "max_iter": [Interval(Integral, 1, None, closed="left")],
    "tol": [Interval(Real, 0, None, closed="left")],
    "copy_X": ["boolean"],
    "positive": ["boolean"],
    "random_state": ["random_state"],
    "selection": [StrOptions({"cyclic", "random"})],
    "penalty_weights": ["array-like", None],
}
GRID_CONSTRAINTS: dict[str, list[Any]] = {
    "eps": [Interval(Real, 0, None, closed="neither")],
    "alphas": [Interval(Integral, 1, None, closed="left"), "array-like"],
    "verbose": ["verbose"],
}
RATIO = Interval(Real, 0, 1, closed="both")


def as_vector(value: Any, p: int, name: str) -> np.ndarray:
    """One finite float64 number for each of `p` features."""
    vector = as_floats(value, name).astype(FLOAT64)
    if vector.shape != (p,):
        raise ValueError(f"{name} must have shape ({p},), one number a feature; got shape {vector.shape}.")
    require_finite(vector, name)
    return vector


def penalty_weights_of(value: Any, p: int) -> np.ndarray:
    return np.ones(p) if value is None else as_penalties(as_vector(value, p, "penalty_weights"), "penalty_weights")


def wants_products(data: Regression, precompute: Any, fits: int) -> bool:
    """Whether to compute the whole Gram matrix. False, like "auto", leaves the choice to cost."""
    return (isinstance(precompute, bool | np.bool_) and bool(precompute) and not data.sparse) or prefers_products(
        data, fits
    )


def source_for(data: Regression, target: int, precompute: Any, fits: int, xy: Any = None) -> Products | Columns:
    """The source that a `precompute` parameter asks for."""
    if isinstance(precompute, str | bool | np.bool_) or not data.in_memory:
        return source_of(data, target, wants_products(data, precompute, fits))
    gram, p = as_matrix(precompute, "precompute").astype(FLOAT64), data.n_features
    require_finite(gram, "precompute")
    if gram.shape != (p, p):
        raise ValueError(f"precompute must have shape ({p}, {p}); got shape {gram.shape}.")
    # One random combination of the columns tests every entry.
    columns, norms = Columns(data, target), np.sqrt(data.columns[1])
    mix = np.random.default_rng(0).normal(size=p) / np.where(norms > 0, norms, np.inf)
    image = columns.slope(data.design.forward(mix[None])[0] * columns.root)
    # The weights in it may be those given or, as in scikit-learn, scaled to sum to the number of rows.
    claimed = gram @ mix
    weight = min(data.weight, data.length, key=lambda total: np.abs(claimed / total - image).sum())
    if (np.abs(claimed / weight - image) > 1e-4 * np.sqrt(p) * np.where(norms > 0, norms, np.inf)).any():
        raise ValueError(
            "precompute is not the Gram matrix of X, which must be weighted, and centred for an intercept."
        )
    gram[norms == 0], gram[:, norms == 0] = 0, 0
    return Products(gram / weight, columns.start if xy is None else xy / weight, columns.total)


def alpha_grid(alphas: Any, eps: float, l1_ratio: float, largest_l1: float) -> np.ndarray:
    """Decreasing alphas: those given, or that many from the largest that matters down to `eps` times it."""
    if not isinstance(alphas, Integral):
        return np.sort(as_penalties(alphas, "alphas"))[::-1].copy()
    if l1_ratio == 0:
        raise ValueError("With l1_ratio=0 no alpha makes the coefficients zero, so alphas must be given as an array.")
    if largest_l1 == 0:
        return np.full(int(alphas), np.finfo(FLOAT64).resolution)
    return np.geomspace(largest_l1 / l1_ratio, largest_l1 / l1_ratio * eps, int(alphas))


def warn_if_unconverged(certificates: Sequence[Certificate], stacklevel: int) -> None:
    if short := [certificate for certificate in certificates if not certificate.converged]:
        gap, tolerance, epochs = max(short, key=lambda certificate: certificate.gap)
        message = (
            f"Coordinate descent did not converge in {len(short)} of {len(certificates)} fits: after {epochs} epochs "
            f"the duality gap is {gap:.3g}, above the tolerance {tolerance:.3g}. Raise max_iter or alpha."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel + 1)


@validate_params(
    DESCENT_CONSTRAINTS | GRID_CONSTRAINTS | {"l1_ratio": [RATIO], "return_n_iter": ["boolean"]},
    prefer_skip_nested_validation=True,
)
def enet_path(
    X: Any,
    y: Any,
    *,
    l1_ratio: float = 0.5,
    eps: float = 1e-3,
    alphas: Any = 100,
    precompute: Any = "auto",
    Xy: Any = None,
    copy_X: bool = True,
    coef_init: Any = None,
    verbose: bool | int = False,
    return_n_iter: bool = False,
    positive: bool = False,
    check_input: bool = True,
    tol: float = 1e-4,
    max_iter: int = 1000,
    sample_weight: Any = None,
    penalty_weights: Any = None,
    random_state: Any = None,
    selection: str = "cyclic",
) -> tuple[Any, ...]:
    """Fit the elastic net, without an intercept, for each of a decreasing series of alphas.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        Several targets share their features: the L1 term is on the norm of each feature's coefficients.
    eps : float, default=1e-3
        The smallest alpha over the largest, if `alphas` is a count.
    alphas : int or array-like, default=100
    Xy : array-like of shape (n_features,), optional
        X'y, which saves a pass if `precompute` is the Gram matrix.
    coef_init : array-like of shape (n_features,) or (n_targets, n_features), optional
    verbose : bool or int, default=False
        Show a progress bar.
    return_n_iter : bool, default=False
    check_input : bool, default=True
        The input is checked either way.
    sample_weight : array-like of shape (n_samples,), optional
    l1_ratio, precompute, copy_X, positive, tol, max_iter, penalty_weights, random_state, selection
        As for `ElasticNet`.

    Returns
    -------
    alphas : ndarray of shape (n_alphas,)
    coefs : ndarray of shape (n_features, n_alphas) or (n_targets, n_features, n_alphas)
    dual_gaps : ndarray of shape (n_alphas,)
    n_iters : list of int
        Only if `return_n_iter`.
    """
    x = as_sparse(X, "X", own_layout(X)) if is_sparse(X) else as_matrix(X, "X")
    n, p = x.shape
    data = Regression(x, as_targets(y, n, "y"), as_weights(sample_weight, n), False)
    k, count = data.n_targets, int(alphas if isinstance(alphas, Integral) else np.size(alphas))
    require_memory(k * p * count, f"A path of {count} alphas")
    with single_blas_thread(), progress(verbose, "Path", count, "alphas") as report:
        if k > 1:
            if positive or penalty_weights is not None:
                raise ValueError(f"positive and penalty_weights need y to be one target; got shape {data.y.shape}.")
            descent: Any = GroupDescent(data, count, None if coef_init is None else _as_start(coef_init, k, p).T)
            alphas = alpha_grid(alphas, eps, l1_ratio, descent.largest_l1)
        else:
            penalty, xy = (
                penalty_weights_of(penalty_weights, p),
                None if Xy is None else as_vector(np.ravel(Xy), p, "Xy"),
            )
            descent = Descent(source := source_for(data, 0, precompute, count, xy), penalty, bool(positive))
            alphas = alpha_grid(alphas, eps, l1_ratio, descent.largest_l1())
            if coef_init is not None:
                descent = Descent(source, penalty, bool(positive), as_vector(np.ravel(coef_init), p, "coef_init"))
        coefs, certificates = np.zeros((k, p, len(alphas))), []
        for i, (values, proof) in enumerate(descent.path(alphas * l1_ratio, alphas * (1 - l1_ratio), tol, max_iter)):
            certificates.append(proof)
            coefs[:, descent.features[: len(values)], i] = values.T
            report(i + 1, features=len(descent.features))
    warn_if_unconverged(certificates, 3)
    coefs = as_coefficients(coefs if np.ndim(y) == 2 else coefs[0], x.dtype)
    gaps, _, epochs = zip(*certificates, strict=True)
    return (alphas, coefs, np.array(gaps), list(epochs))[: 4 if return_n_iter else 3]


def _as_start(value: Any, k: int, p: int) -> np.ndarray:
    coef = as_matrix(value, "coef_init").astype(FLOAT64)
    if coef.shape != (k, p):
        raise ValueError(f"coef_init must have shape ({k}, {p}), one row a target; got shape {coef.shape}.")
    require_finite(coef, "coef_init")
    return coef


def lasso_path(X: Any, y: Any, **params: Any) -> tuple[Any, ...]:
    """Fit the lasso along a series of alphas: `enet_path` with ``l1_ratio=1`` and its other parameters."""
    return enet_path(X, y, l1_ratio=1.0, **params)
