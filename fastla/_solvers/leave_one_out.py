"""Leave-one-out errors of ridge regression for many penalties, from one decomposition."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from fastla._checks import FLOAT64, is_sparse
from fastla._solvers.dual import Dual
from fastla._solvers.least_squares import LeastSquares, augmented
from fastla._solvers.moments import nearly_dense, row_spans, select_rows
from fastla._solvers.operators import Operator, product
from fastla._solvers.products import multiply
from fastla._solvers.regression import Regression
from fastla._solvers.sharing import side_by_side
from fastla._solvers.triangles import lapack_threads

_EIGEN_CONDITION = 1e9  # beyond this, the small eigenvalues of a Gram matrix have too few digits
_UNEVEN = 1e18  # a ratio of two columns' sums of squares
_LEAST_FREE = 1e-9  # a row whose leverage is closer to 1 than this is really left out


class Errors(NamedTuple):
    """Of the fits that leave one row out, for some consecutive rows."""

    length: int
    squares: np.ndarray  # their weighted sum, by target and alpha
    each: np.ndarray  # by row, target and alpha; it has no rows unless they were asked for
    pending: np.ndarray  # the rows that must really be left out, and count as 0 until then


def leave_one_out(solver: LeastSquares, alphas: np.ndarray, by_svd: bool, keep: bool) -> tuple[Errors, np.ndarray]:
    """The errors for positive alphas, with those of each row if `keep`; and each alpha's degrees of freedom."""
    data = solver.data
    if data.in_memory and data.n_rows <= 1.2 * data.n_features + 1:
        with lapack_threads(data.n_rows):
            errors, freedom = _dual(solver.dual, alphas, by_svd)
        return _totalled(errors, data.weights, keep, np.zeros(data.length, bool)), freedom
    errors_of, freedom = _primal(data, alphas, by_svd, keep)
    found = data.reduce(errors_of, _joined)
    for row in found.pending:
        errors, weights = _refitted(data, row, alphas)
        found.squares[...] += errors * errors * (1 if weights is None else weights[0])
        if keep:
            found.each[row] = errors
    return found, freedom


def _totalled(errors: np.ndarray, weights: np.ndarray | None, keep: bool, pending: np.ndarray) -> Errors:
    errors[pending] = 0
    squares = errors * errors if weights is None else errors * errors * weights[:, None, None]
    return Errors(len(errors), squares.sum(axis=0), errors if keep else errors[:0].copy(), np.flatnonzero(pending))


def _joined(parts: list[Errors]) -> Errors:
    lengths, squares, each, pending = zip(*parts, strict=True)
    rows = [own + start for own, start in zip(pending, np.cumsum(lengths) - lengths, strict=True)]
    return Errors(sum(lengths), np.sum(squares, axis=0), np.concatenate(each), np.concatenate(rows))


def _eigen(gram: np.ndarray, alphas: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    values, vectors = linalg.eigh(gram, driver="evd", check_finite=False)
    values = np.maximum(values, 0)
    return (values, vectors) if values[-1] / _EIGEN_CONDITION <= values[0] + alphas.min() else None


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


def _primal(
    data: Regression, alphas: np.ndarray, by_svd: bool, keep: bool
) -> tuple[Callable[[Regression], Errors], np.ndarray]:
    # With X'WX = V diag(s) V' and U = X V, the leverages are w U^2 / (s + alpha), and the error is r / (1 - leverage).
    p, k, gram = data.n_features, data.n_targets, data.gram(data.moments)
    with lapack_threads(p):
        if not by_svd and (pair := _eigen(gram[:p, :p], alphas)):
            values, vectors = pair
            projected = vectors.T @ gram[:p, p:]
        else:
            a, b = augmented(data.factor, p, data.intercept, 0, slice(None))
            a, b = (np.pad(part, [(0, max(0, p - len(part))), (0, 0)]) for part in (a, b))
            u, s, vectors = _svd(a, _uneven(data, alphas))
            values, projected = s * s, s[:, None] * (u.T @ b)
    inverse = 1 / (values[:, None] + alphas)
    coefs, vectors = (projected[:, :, None] * inverse[:, None]).reshape(p, -1), np.ascontiguousarray(vectors)
    shift, y_shift, base = data.columns[0], data.y_shift, data.intercept / data.weight
    far = shift * shift > data.columns[1]  # such columns of a sparse X are half full anyway

    def of_rows(x: Any, y: np.ndarray, w: np.ndarray | None) -> Errors:
        n, x = len(y), x.toarray() if is_sparse(x) and nearly_dense(x) else x
        if is_sparse(x):
            u = Operator(x.astype(FLOAT64), shift, None, far).times(vectors)
        else:
            u = product(x - shift, vectors)
        fits, leverages = np.empty((n, k * len(alphas))), np.empty((n, len(alphas)))
        multiply(u, coefs, fits)
        multiply(np.square(u, out=u), inverse, leverages)
        leverages += base
        free = 1 - (leverages if w is None else leverages * w[:, None])
        errors = ((y - y_shift)[:, :, None] - fits.reshape(n, k, -1)) / np.maximum(free, _LEAST_FREE)[:, None]
        pending = free.min(axis=1) < _LEAST_FREE if free.min() < _LEAST_FREE else np.zeros(n, bool)
        return _totalled(errors, w, keep, pending)

    def errors_of(block: Regression) -> Errors:
        rows = partial(select_rows, block.by_rows, block.y, block.weights)
        spans = row_spans(len(block.y), p)
        parts = list((side_by_side if len(spans) > 3 else map)(lambda span: of_rows(*rows(span)), spans))
        return _joined(parts) if len(parts) > 1 else parts[0]

    return errors_of, values @ inverse


def _refitted(data: Regression, row: int, alphas: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The errors of one row by target and alpha, and its weight."""
    solver = LeastSquares(data.masked(np.delete(np.arange(data.length), row)))
    fits = [solver.solve(alpha) for alpha in alphas]
    one = data.subset(np.array([row])).reduce(lambda block: block, lambda blocks: blocks[0])
    return np.array([one.y[0] - fit.intercept - (one.x @ fit.coef.T)[0] for fit in fits]).T, one.weights


def _dual(dual: Dual, alphas: np.ndarray, by_svd: bool) -> tuple[np.ndarray, np.ndarray]:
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
    return errors, values @ inverse - dual.lift / (dual.lift + alphas)
