"""What follows from the triangular factor of the data: constrained and truncated fits, and standard errors."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from fastla._runtime.blas import single_blas_thread
from fastla._solvers.elastic_net import Descent, prefers_products, source_of
from fastla._solvers.least_squares import LeastSquares, Solution, augmented, factor_intercepts
from fastla._solvers.moments import EPSILON, Factor, Moments, dense_blocks
from fastla._solvers.products import multiply
from fastla._solvers.regression import Regression
from fastla._solvers.roots import cholesky_root, column_norms, non_negative
from fastla._solvers.triangles import lapack_threads, triangle

_FEW_FEATURES = 50
_DESCENT_CONDITION = 1e6


class Diagnostics(NamedTuple):
    residual_std: np.ndarray
    coef_stderr: np.ndarray
    intercept_stderr: np.ndarray
    leverages: np.ndarray


def as_factor(summary: Moments | Factor) -> Factor:
    """A factor that is only as accurate as the moments, if it comes from those."""
    if isinstance(summary, Factor):
        return summary
    with lapack_threads(len(summary.scatter)):
        root = cholesky_root(summary.scatter, 4 * EPSILON * len(summary.scatter))
    assert root is not None
    return Factor(*summary[:4], triangle(root.full()))


def singular_values(summary: Factor, p: int, intercept: bool) -> np.ndarray:
    """Those of X, weighted, and centred if there is an intercept."""
    a, _ = augmented(summary, p, intercept, 0, slice(None))
    values = np.zeros(min(summary.n_rows, p))
    with lapack_threads(min(a.shape)):
        values[: min(a.shape)] = linalg.svdvals(a)[: len(values)]
    return values


def solve_wide_factor(summary: Factor, p: int, intercept: bool, alpha: float, which: Any) -> Solution | None:
    """The fit from a factor of few rows, without its root. None for many rows, or if Cholesky's method falls short.

    The rows of the factor are data with the same solution.
    """
    if p <= _FEW_FEATURES or not 0 < (rank := summary.n_rows - intercept) < 0.75 * p:
        return None
    a, b = augmented(summary, p, intercept, 0, slice(None))
    if not alpha:
        # Centring, merging and repeats leave rows of rounding errors, which Cholesky's method would scale up and fit.
        real = (np.abs(a) > EPSILON * p * column_norms(a)).any(axis=1)
        a, b = a[real], b[real]
        if not 0 < len(a) <= rank or (sizes := column_norms(a.T)).min() < 1e-3 * sizes.max():
            return None
    with np.errstate(all="ignore"), lapack_threads(len(a)):
        fit = LeastSquares(Regression(a, b, None, False), counts=False).by_cholesky(alpha, which)
    if fit is None:
        return None
    return Solution(fit.coef, factor_intercepts(summary, fit.coef, intercept, which), "cholesky", 1, fit.freedom)


def solve_positive(summary: Factor, p: int, intercept: bool, alpha: float, which: Any) -> Solution:
    """The fit with no negative coefficient."""
    a, b = augmented(summary, p, intercept, alpha, which)
    with lapack_threads(min(a.shape)):
        coef = np.array([non_negative(a, target) for target in b.T])
    return Solution(coef, factor_intercepts(summary, coef, intercept, which), "qr", summary=summary)


def solve_positive_data(
    data: Regression, alpha: float, which: Any, tol: float, max_iter: int | None = None
) -> Solution:
    """Like `solve_positive`, but where it is safe and quicker by coordinate descent, to the gap ``tol**2``."""
    p, whole = data.n_features, prefers_products(data, 1 if data.sparse else 10)
    descends = p > _FEW_FEATURES and (alpha > 0 or (data.sparse and not whole))
    with single_blas_thread():
        if p > _FEW_FEATURES and whole:
            root = cholesky_root(data.gram(data.moments)[:p, :p] + alpha * np.eye(p))
            descends = root is not None and root.condition < _DESCENT_CONDITION
        if not descends:
            return solve_positive(data.quick_factor(), p, data.intercept, alpha, which)
        coefs, certificates = [], []
        for target in np.arange(data.n_targets)[which]:
            descent = Descent(source_of(data, target, whole), np.ones(p), True)
            certificates.append(descent.solve(0.0, alpha / data.weight, tol * tol, max_iter or 10_000))
            coefs.append(descent.coef)
    coef, epochs = np.array(coefs), max(c.epochs for c in certificates)
    shortfall = max((c.gap / descent.source.total for c in certificates if not c.converged), default=0.0)
    summary = data.moments if whole else None
    return Solution(coef, data.intercepts(coef, which), "cd", epochs, summary=summary, shortfall=shortfall)


def solve_with_errors(solver: LeastSquares) -> tuple[Solution, np.ndarray]:
    """The least-squares fit that `diagnose` needs, and each target's residual sum of squares."""
    data = solver.data
    data.factor = data.quick_factor()
    with np.errstate(all="ignore"):
        fit = solver.by_qr(0.0)
    return fit, data.exact_gradient(np.zeros(data.n_features), fit.coef, fit.intercept, slice(None)).loss


def solve_truncated(summary: Factor, p: int, intercept: bool, cut: float) -> Solution | None:
    """The fit without the singular values up to `cut` times the largest, or None if there are none."""
    a, b = augmented(summary, p, intercept, 0, slice(None))
    with lapack_threads(min(a.shape)):
        u, s, vt = linalg.svd(a, full_matrices=False)
        if (rank := np.count_nonzero(s > cut * s.max(initial=0))) == p:
            return None
        coef = (b.T @ u[:, :rank] / s[:rank]) @ vt[:rank]
    return Solution(coef, factor_intercepts(summary, coef, intercept, slice(None)), "qr", 1, rank, summary)


def diagnose(solution: Solution, data: Regression, squares: np.ndarray | None = None) -> Diagnostics:
    """The standard errors of a fit by `solve_factor`, and the leverages in it of the rows of `data`.

    `squares` is each target's residual sum of squares, if it is known better than the factor has it.
    """
    summary, root, p = solution.summary, solution.root, data.n_features
    assert isinstance(summary, Factor) and root is not None
    if squares is None:
        a, b = augmented(summary, p, data.intercept, 0, slice(None))
        squares = np.square(a @ solution.coef.T - b).sum(axis=0)
    spare = summary.n_rows - len(root.kept) - data.intercept
    sigma = np.sqrt(squares / spare) if spare > 0 else np.full(len(squares), np.nan)
    # The covariance of the coefficients is sigma^2 M M'.
    m, mean, base = root.inverse(), summary.mean[root.kept] * data.intercept, data.intercept / summary.weight
    unit = np.full(p, np.nan)
    unit[root.kept] = column_norms(m.T)
    unit[root.tied] = np.nan
    leverages = data.reduce(partial(_leverages, root.kept, mean, m, base), np.concatenate)
    # The intercept is the fit at x = 0, which the data determines only if that point obeys their dependences.
    others = np.ones(p, bool)
    others[root.kept] = False
    implied = np.zeros(p)
    if len(root.dropped):
        implied[root.dropped] = (mean / root.scale[root.kept]) @ root.t * root.scale[root.dropped]
    slack = 1e-6 * (np.abs(implied) + root.scale / np.sqrt(summary.weight))
    known = not data.intercept or (np.abs(summary.mean[:p] - implied) <= slack)[others].all()
    at_zero = np.sqrt(base + np.square(mean @ m).sum()) if known else np.nan
    return Diagnostics(sigma, np.outer(sigma, unit), sigma * at_zero, leverages)


def _leverages(kept: np.ndarray, mean: np.ndarray, m: np.ndarray, base: float, block: Regression) -> np.ndarray:
    leverages = []
    for x, _, w in dense_blocks(block.by_rows, block.y, block.weights, None):
        z = np.zeros((len(x), len(m)))
        if len(m):
            multiply(x[:, kept] - mean, m, z)
        leverages.append((np.einsum("ij,ij->i", z, z) + base) * (1 if w is None else w))
    return np.concatenate(leverages)
