"""Leave-one-out errors of ridge regression for many penalties, from one decomposition."""

from collections.abc import Iterator

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from fastla._solvers.dual import Dual
from fastla._solvers.least_squares import LeastSquares, augmented
from fastla._solvers.moments import dense_blocks, lapack_threads
from fastla._solvers.products import multiply
from fastla._solvers.regression import Regression

_EIGEN_CONDITION = 1e9  # beyond this, the small eigenvalues of a Gram matrix have too few digits
_UNEVEN = 1e18  # a ratio of two columns' sums of squares
_LEAST_FREE = 1e-9  # a row whose leverage is closer to 1 than this is really left out


def leave_one_out(solver: LeastSquares, alphas: np.ndarray, by_svd: bool) -> Iterator[tuple[slice, np.ndarray]]:
    """Blocks of rows, each with the errors of the fits that leave one row out, by row, target and positive alpha."""
    data = solver.data
    if data.n_rows > 1.2 * data.n_features + 1:
        yield from _primal(data, alphas, by_svd)
    else:
        with lapack_threads(data.n_rows):
            errors = _dual(solver.dual, alphas, by_svd)
        yield slice(0, len(errors)), errors


def _eigen(gram: np.ndarray, alphas: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    values, vectors = linalg.eigh(gram, driver="evd", check_finite=False)
    values = np.maximum(values, 0)
    return (values, vectors) if values[-1] <= _EIGEN_CONDITION * (values[0] + alphas.min()) else None


def _uneven(data: Regression, alphas: np.ndarray) -> bool:
    """Whether the usual SVD would lose small columns that matter beside the large ones."""
    squares = data.columns[1] * data.weight
    return bool(squares.max() / _UNEVEN > squares.min() + alphas.min())


def _svd(a: np.ndarray, uneven: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """U, s and V of a matrix that is not wide; by Jacobi's slower method if its rows or columns are `uneven`."""
    if uneven:
        s, u, v, work, _, failed = lapack.dgejsv(a, joba=2, jobr=0, jobp=0)
        if not failed:
            return u, s * (work[0] / work[1]), v
    u, s, vt = linalg.svd(a, full_matrices=False)
    return u, s, vt.T


def _primal(data: Regression, alphas: np.ndarray, by_svd: bool) -> Iterator[tuple[slice, np.ndarray]]:
    # With X'WX = V diag(s) V' and U = X V, the leverages are w U^2 / (s + alpha), and the error is r / (1 - leverage).
    p, k, gram = data.n_features, data.y.shape[1], data.gram(data.moments)
    with lapack_threads(p):
        if not by_svd and (pair := _eigen(gram[:p, :p], alphas)):
            values, vectors = pair
            projected = vectors.T @ gram[:p, p:]
        else:
            a, b = augmented(data.factor, p, data.intercept, 0, slice(None))
            u, s, vectors = _svd(a, _uneven(data, alphas))
            values, projected = s * s, s[:, None] * (u.T @ b)
    inverse = 1 / (values[:, None] + alphas)
    coefs, vectors = (projected[:, :, None] * inverse[:, None]).reshape(p, -1), np.ascontiguousarray(vectors)
    start = 0
    for x, y, w in dense_blocks(data.by_rows, data.targets.T, data.weights, None):
        n = len(x)
        u, fits, leverages = np.empty((n, p)), np.empty((n, k * len(alphas))), np.empty((n, len(alphas)))
        multiply(x - data.columns[0], vectors, u)
        multiply(u, coefs, fits)
        multiply(np.square(u, out=u), inverse, leverages)
        leverages += data.intercept / data.weight
        free = 1 - (leverages if w is None else leverages * w[:, None])
        errors = (y[:, :, None] - fits.reshape(n, k, -1)) / np.maximum(free, _LEAST_FREE)[:, None]
        if free.min() < _LEAST_FREE:
            for row in np.flatnonzero(free.min(axis=1) < _LEAST_FREE):
                errors[row] = _refitted(data, start + int(row), alphas)
        yield slice(start, start + n), errors
        start += n


def _refitted(data: Regression, row: int, alphas: np.ndarray) -> np.ndarray:
    solver = LeastSquares(data.masked(np.delete(np.arange(len(data.y)), row)))
    fits = [solver.solve(alpha) for alpha in alphas]
    return np.array([data.y[row] - fit.intercept - (data.by_rows[[row]] @ fit.coef.T)[0] for fit in fits]).T


def _dual(dual: Dual, alphas: np.ndarray, by_svd: bool) -> np.ndarray:
    # With H the inverse of K + alpha I on the complement of u, the weighted error is H y / diag(H).
    data = dual.data
    if not by_svd and (pair := _eigen(dual.gram, alphas)):
        values, vectors = pair
    else:
        r = dual.root_of_gram(uneven := _uneven(data, alphas))
        _, s, vectors = _svd(np.pad(r, [(0, data.n_rows - len(r)), (0, 0)]), uneven)
        values = s * s
    inverse = 1 / (values[:, None] + alphas)
    diagonal = np.square(vectors) @ inverse - np.outer(dual.u**2, 1 / (dual.lift + alphas))
    errors = np.empty((*data.y.shape, len(alphas)))
    for target, y in enumerate(dual.targets):
        c = vectors @ ((y @ vectors)[:, None] * inverse)
        if data.n_rows < len(data.y):  # a row of weight zero is left out of every fit
            errors[:, target] = (data.targets[target] - data.design.forward(dual.to_primal(c.T))).T
        errors[dual.rows, target] = c / diagonal / dual.root[:, None]
    return errors
