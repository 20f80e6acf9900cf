"""Triangular roots of Gram matrices that may be singular, and the minimum-norm solutions that they give."""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from fastla._solvers.moments import EPSILON
from fastla._solvers.triangles import triangle

_NO_COLUMNS, _NO_MATRIX = np.empty(0, np.intp), np.empty((0, 0))
_LARGEST_BLUR = 1e-6  # a dependence stronger than this is never put down to rounding


class Root(NamedTuple):
    """G = X'X by a basis of the columns of X, each divided by its norm."""

    scale: np.ndarray  # the norm of every column
    kept: np.ndarray  # the basis
    r: np.ndarray  # upper triangular, with R'R the Gram matrix of the basis
    condition: float  # an estimate for R'R
    dropped: np.ndarray = _NO_COLUMNS  # the other columns that are not zero
    t: np.ndarray = _NO_MATRIX  # these, as combinations of the basis
    tied: np.ndarray = _NO_COLUMNS  # the columns of the basis that take part in a combination
    share: np.ndarray = _NO_MATRIX  # spreads their coefficients over the tied and dropped columns, with the least norm

    def solve(self, g: np.ndarray) -> np.ndarray:
        """G^+ g for each row of `g`."""
        if len(self.kept) == 0:
            return np.zeros(g.shape)
        return self.expand(lapack.dpotrs(self.r, (g[:, self.kept] / self.scale[self.kept]).T)[0].T)

    def expand(self, basic: np.ndarray) -> np.ndarray:
        """The shortest coefficients that fit as each row of coefficients on the scaled basis does."""
        coef = np.zeros((len(basic), len(self.scale)))
        coef[:, self.kept] = basic / self.scale[self.kept]
        return self.shortest(coef)

    def shortest(self, coef: np.ndarray) -> np.ndarray:
        """Change coefficients that are zero outside the basis, in place, to the shortest that fit as they do."""
        if len(self.tied):
            coef[:, np.r_[self.tied, self.dropped]] = coef[:, self.tied] @ self.share.T
        return coef

    def null_vectors(self) -> np.ndarray:
        """A row for each dropped column: the coefficients that take it from its combination."""
        null = np.zeros((len(self.dropped), len(self.scale)))
        if len(null):
            null[:, self.kept] = self.t.T / self.scale[self.kept]
            null[np.arange(len(null)), self.dropped] = -1 / self.scale[self.dropped]
        return null

    def with_null_vectors(self, null: np.ndarray, noise: np.ndarray) -> "Root":
        """This root with better `null_vectors`."""
        t = (null[:, self.kept] * self.scale[self.kept]).T
        return _with_dependents(self, self.dropped, t, noise[self.dropped] / self.scale[self.dropped])

    def full(self) -> np.ndarray:
        """An A with A'A = G, and a row for each column of the basis."""
        a = np.zeros((len(self.kept), len(self.scale)))
        a[:, self.kept] = self.r
        if len(self.dropped):
            a[:, self.dropped] = self.r @ self.t
        return a * self.scale

    def inverse(self) -> np.ndarray:
        """The M with X[:, kept] M orthonormal."""
        return _invert(self.r) / self.scale[self.kept, None]

    def degrees_of_freedom(self, alpha: float) -> float:
        """The trace of (G - alpha I) G^+."""
        return len(self.kept) - (float(np.square(np.sqrt(alpha) * self.inverse()).sum()) if alpha else 0.0)


def column_norms(a: np.ndarray) -> np.ndarray:
    """Free of overflow and underflow."""
    squares = np.einsum("ij,ij->j", a, a)
    if a.dtype == np.float64 and len(squares) and 1e-200 < squares.min() <= squares.max() < 1e200:
        return np.sqrt(squares)
    peak = np.abs(a).max(axis=0, initial=0)
    return peak * np.linalg.norm(a / np.where(peak > 0, peak, 1), axis=0)


def cholesky_root(gram: np.ndarray, cut: float = 0.0, noise: np.ndarray | None = None) -> Root | None:
    """The root of a Gram matrix, or None if Cholesky's method breaks down. Columns of zeros are left out.

    With a positive `cut` it cannot: a column is dropped if less than that share of its square is outside the basis.
    Solutions then have the least norm only given `noise`, which is how far rounding may have moved each column.
    """
    scale = np.sqrt(np.maximum(gram.diagonal(), 0))
    live = np.flatnonzero(scale)
    if len(live) == 0:
        return Root(scale, live, _NO_MATRIX, 1.0)
    unit = (gram if len(live) == len(gram) else gram[live][:, live]) / scale[live]
    unit /= scale[live, None]
    norm = lapack.dlange("1", unit.T)
    if not cut:
        r, failed = lapack.dpotrf(unit.T, overwrite_a=True)
        return None if failed else Root(scale, live, r, _condition(r, norm))
    r, order, rank, _ = lapack.dpstrf(unit.T, cut, overwrite_a=True)
    r = np.triu(r[:rank])
    condition = _condition(r[:, :rank], norm)
    order = live[order - 1]
    blur = None if noise is None else 8 * EPSILON * np.sqrt(condition) + noise[order[rank:]] / scale[order[rank:]]
    return _from_trapezoid(scale, order, r, condition, blur)


def qr_root(a: np.ndarray, b: np.ndarray, noise: np.ndarray) -> tuple[Root, np.ndarray]:
    """The root of A'A, and the minimum-norm least-squares coefficients of each column of B, in rows.

    A column of A is dropped if what lies outside the basis is less than its `noise`.
    """
    scale = column_norms(a)
    live = np.flatnonzero(scale > noise)
    if (p := len(live)) == 0:
        return Root(scale, live, _NO_MATRIX, 1.0), np.zeros((b.shape[1], len(scale)))
    r = np.empty((len(a), p + b.shape[1]), order="F")
    np.divide(a if p == len(scale) else a[:, live], scale[live], out=r[:, :p])
    r[:, p:] = b
    if p < 32 or linalg.bandwidth(r)[0]:  # a factor is triangular already, unless it has lost columns
        r = triangle(r)
    r, b, blur = r[:p, :p], r[:p, p:], noise[live] / scale[live]
    condition = _condition(r, p) if len(r) == p else np.inf
    if 100 * blur.max() * np.sqrt(condition) < 1:
        root = Root(scale, live, np.asfortranarray(r), condition)
    else:
        turned, r, order = linalg.qr_multiply(r / blur, b.T, pivoting=True)
        rank = int(np.count_nonzero(np.abs(r.diagonal()) > 1))
        r, b = r[:rank] * blur[order], turned.T[:rank]
        root = _from_trapezoid(scale, live[order], r, _condition(r[:, :rank], rank), blur[order[rank:]])
    return root, root.expand(linalg.solve_triangular(root.r, b, check_finite=False).T)


def non_negative(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The x >= 0 that minimises |A x - b|, whatever the scales of b and of the columns of A."""
    from scipy.optimize import nnls

    scale, size, x = column_norms(a), np.abs(b).max(initial=0), np.zeros(a.shape[1])
    if size and len(live := np.flatnonzero(scale)):
        x[live] = nnls(a[:, live] / scale[live], b / size, maxiter=30 * len(live))[0] * size / scale[live]
    return x


def _invert(r: np.ndarray) -> np.ndarray:
    return lapack.dtrtri(r)[0] if len(r) else r


def _condition(r: np.ndarray, norm: float) -> float:
    return 1 / max(lapack.dpocon(r, norm)[0], 1e-300) if len(r) else 1.0


def _from_trapezoid(scale: np.ndarray, order: np.ndarray, r: np.ndarray, condition: float, blur: Any) -> Root:
    """The root whose trapezoidal factor `r` has the columns `order`."""
    rank = len(r)
    root = Root(scale, order[:rank], np.asfortranarray(r[:, :rank]), condition)
    if rank in (0, len(order)):
        return root
    dropped, t = order[rank:], linalg.solve_triangular(root.r, r[:, rank:], check_finite=False)
    return root._replace(dropped=dropped, t=t) if blur is None else _with_dependents(root, dropped, t, blur)


def _with_dependents(root: Root, dropped: np.ndarray, t: np.ndarray, blur: Any) -> Root:
    """`root` with the columns `dropped`, which are the combinations `t` of its basis to within `blur`."""
    # A term that is only rounding would tie in a column of any scale, and the least norm would then be far off.
    t[np.abs(t) <= np.minimum(np.linalg.norm(_invert(root.r), axis=1)[:, None] * blur, _LARGEST_BLUR)] = 0
    scale, places = root.scale, np.flatnonzero(t.any(axis=1))
    tied = root.kept[places]
    # The coefficients c that fit as b does solve [I, T] c = b. With its rows sorted, QR is accurate for any scales.
    system = np.vstack([np.eye(len(tied)), (t[places] * scale[dropped] / scale[tied, None]).T])
    by_size = np.argsort(-np.abs(system).max(axis=1, initial=0), kind="stable")
    q, u, columns = linalg.qr(system[by_size], mode="economic", pivoting=True, check_finite=False)
    share = np.empty_like(system)
    share[np.ix_(by_size, columns)] = linalg.solve_triangular(u, q.T, check_finite=False).T
    return root._replace(dropped=dropped, t=t, tied=tied, share=share)
