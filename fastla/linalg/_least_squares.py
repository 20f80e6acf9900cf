"""Least squares and condition numbers."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastla._checks import as_dense_or_csr, as_floats, as_number, as_weights, is_sparse, require_finite


class LstsqResult(NamedTuple):
    """What `lstsq` returns."""

    x: np.ndarray
    residuals: Any
    rank: int | None


def lstsq(a: Any, b: ArrayLike, rcond: float | None = None, *, sample_weight: ArrayLike | None = None) -> LstsqResult:
    """Find the shortest x that minimises ``|a x - b|``, by Cholesky or QR as the conditioning demands.

    Parameters
    ----------
    a : {array-like, sparse matrix} of shape (m, n)
    b : array-like of shape (m,) or (m, k)
    rcond : float, optional
        Treat the singular values up to `rcond` times the largest as zero. By default a column is dropped only if it
        depends on the others to within rounding, whatever its scale.
    sample_weight : array-like of shape (m,), optional
        A factor on each row's squared error.

    Returns
    -------
    x : ndarray of shape (n,) or (n, k)
        float32 if `a` and `b` both are.
    residuals : float or ndarray of shape (k,)
        The weighted sum of squared errors.
    rank : int or None
        None if `a` is large and sparse, and was solved by conjugate gradient.
    """
    from fastla._solvers.small import small_least_squares  # here, since `matmul` should not wait for SciPy

    x, y = as_dense_or_csr(a, "a"), as_floats(b, "b")
    dtype, rank = np.promote_types(x.dtype, y.dtype), x.shape[1]
    plain = rcond is None and sample_weight is None and y.ndim in (1, 2) and len(y) == x.shape[0] and y.size
    if plain and (found := small_least_squares(x, y.reshape(len(y), -1))):
        coef, squares = found[0].astype(dtype, order="C"), found[1]
    else:
        coef, squares, rank = _solve(x, y, rcond, sample_weight, dtype)
    return LstsqResult(coef[:, 0], float(squares[0]), rank) if y.ndim == 1 else LstsqResult(coef, squares, rank)


def _solve(x: Any, y: np.ndarray, rcond: Any, weights: Any, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, Any]:
    from fastla._solvers.factored import solve_truncated
    from fastla._solvers.least_squares import ITERATIVE_TOL, LeastSquares
    from fastla._solvers.regression import Regression, as_coefficients, as_targets

    data = Regression(x, as_targets(y, x.shape[0], "b"), as_weights(weights, x.shape[0]), False)
    cut = rcond is not None and as_number(rcond, "rcond", 0)
    try:
        solution = cut and solve_truncated(data.factor, data.n_features, False, cut)
        solution = solution or LeastSquares(data).solve(0.0, tol=ITERATIVE_TOL)
    except ValueError:
        require_finite(x.data if data.sparse else x, "a")
        raise
    if solution.shortfall:
        message = f"lstsq stopped with a relative gradient of {solution.shortfall:.3g}; scale the columns of a."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    rank = None if np.isnan(solution.freedom) else round(solution.freedom)
    return as_coefficients(solution.coef.T, dtype, "a and b"), data.squared_errors(solution.coef), rank


def condition_number(a: Any, *, center: bool = False, scale: bool = False) -> float:
    """Compute the largest singular value of a matrix over its smallest.

    Parameters
    ----------
    a : {array-like, sparse matrix} of shape (m, n)
    center : bool, default=False
        Subtract each column's mean first, as a model with an intercept does.
    scale : bool, default=False
        Give each column norm 1 first. The result then measures collinearity alone, whatever the units.

    Returns
    -------
    float
        Infinite, or around 1e16, if the matrix is singular.
    """
    from fastla._solvers.small import small_svd

    x = as_dense_or_csr(a, "a")
    if not (center or scale) and (found := small_svd(x, min(x.shape), vectors=False)):
        return float(found[1][0] / found[1][-1])

    from scipy.linalg import svdvals

    from fastla._solvers.moments import factor
    from fastla._solvers.roots import column_norms
    from fastla._solvers.triangles import lapack_threads

    try:
        if x.shape[0] < x.shape[1] and not (center or scale):
            x = x.T.tocsr() if is_sparse(x) else x.T
        summary = factor(x)
    except ValueError:
        require_finite(x.data if is_sparse(x) else x, "a")
        raise
    r = summary.r if center else summary.about_zero()
    if scale:
        norms = column_norms(r)
        r = r / np.where(norms > 0, norms, 1)
    with lapack_threads(min(r.shape)):
        values = svdvals(r)[: min(x.shape)]
    singular = len(values) < min(x.shape) or values[-1] == 0
    return np.inf if singular else float(values[0]) / float(values[-1])
