"""Summaries of the rows of [X, Y] that can be merged: their weight, their mean and their scatter about it.

`Moments` holds the scatter itself, which is quick to get but squares the condition number. `Factor` holds its
triangular root, which does not. Both are tuples of numbers and float64 arrays: store ``tuple(summary)`` and rebuild
with ``Moments(*state)``. A summary of no rows has weight 0 and merges like any other.

X is a float32 or float64 array of any strides, or a canonical CSR array. Y is a float64 matrix, `weights` are float64
and `rows` is a contiguous int64 vector of valid row numbers, which may repeat. A dense X is never copied whole.
"""

import contextlib
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastla._checks import FLOAT32, FLOAT64, is_sparse, require_finite, require_memory
from fastla._runtime.team import launch, threads_for
from fastla._solvers.products import column_moments, gram_matrix
from fastla._solvers.sharing import side_by_side
from fastla._solvers.triangles import THREADED_ORDER, lapack_threads, stacked_triangle
from fastla.kernels.gram import mirror, sparse_partial_grams
from fastla.kernels.sparse import to_csr

EPSILON = float(np.finfo(np.float64).eps)
_SAMPLE = 512  # the fewest rows from which the shift is taken
_BLOCK_CELLS = 1 << 18  # of a block of rows that is made dense
_SPAN_BLOCKS = 3  # that one thread factorises in a row
_DENSE_SHARE = 0.25  # a sparse matrix fuller than this is quicker in dense blocks
_SAFE_CONDITION = 1e4  # of a scatter whose Cholesky factor is about as good as one by QR

_Centre = tuple[int, float, np.ndarray, np.ndarray]


class Moments(NamedTuple):
    n_rows: int  # those of positive weight
    weight: float
    origin: np.ndarray  # the mean is origin + offset, kept apart so that data far from zero keeps its digits
    offset: np.ndarray
    scatter: np.ndarray  # sum of w (z - mean)(z - mean)'; exactly zero for a constant column
    epsilon: (
        float  # of the products: scatter[i, j] is right to a few times this, times sqrt(scatter[i, i] scatter[j, j])
    )

    @property
    def mean(self) -> np.ndarray:
        return self.origin + self.offset

    def about_zero(self) -> np.ndarray:
        """The sum of w z z'."""
        root = self.mean * np.sqrt(self.weight)
        out = np.einsum("i,j", root, root)
        return np.add(out, self.scatter, out=out)


class Factor(NamedTuple):
    n_rows: int
    weight: float
    origin: np.ndarray
    offset: np.ndarray
    r: np.ndarray  # upper triangular, with R'R the scatter; it may have fewer rows than columns

    @property
    def mean(self) -> np.ndarray:
        return self.origin + self.offset

    def about_zero(self) -> np.ndarray:
        """The triangular root of the sum of w z z'."""
        return stacked_triangle([np.sqrt(self.weight) * self.mean[None], self.r])


def moments(
    x: Any,
    y: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    rows: np.ndarray | None = None,
    dtype: np.dtype | None = None,
) -> Moments:
    """The moments of [X, Y], or of its `rows`, in one pass.

    Products are in `dtype`, by default that of X, unless float32 lacks the range. NaN, infinity and squares beyond
    float64 raise ValueError.
    """
    y = np.empty((x.shape[0], 0)) if y is None else y
    q = x.shape[1] + y.shape[1]
    require_memory(3 * q * q, f"The {q} x {q} scatter matrix, with its workspace,")
    n_rows, weight = count_rows(x, weights, rows)
    if n_rows == 0:
        return no_moments(q)
    with np.errstate(all="ignore"):
        if is_sparse(x):
            summary = _sparse_moments(*select_rows(x, y, weights, rows), n_rows, weight)
        else:
            summary = _dense_moments(x, y, weights, rows, dtype or x.dtype, n_rows, weight)
    require_range(summary.scatter.diagonal(), x, y)
    return summary


def no_moments(q: int) -> Moments:
    """Those of no rows."""
    return Moments(0, 0.0, np.zeros(q), np.zeros(q), np.zeros((q, q)), EPSILON)


def underflows(summary: Moments, squares: np.ndarray) -> bool:
    """Whether a column is too small for its sum of `squares`, about its mean or about zero, to have all its digits."""
    size = np.abs(summary.origin) + np.abs(summary.offset)
    return bool(((squares < 1e-260) & ((squares != 0) | (summary.offset != 0) | ((size > 0) & (size < 1e-130)))).any())


def merge_moments(parts: Sequence[Moments]) -> Moments:
    """The moments of all the parts' rows together."""
    centre, between = _merge_means(parts)
    scatter = np.empty_like(parts[0].scatter)
    gram_matrix(between, scatter)
    for part in parts:
        scatter += part.scatter
    return Moments(*centre, scatter, max(part.epsilon for part in parts))


def factor(
    x: Any, y: np.ndarray | None = None, weights: np.ndarray | None = None, rows: np.ndarray | None = None
) -> Factor:
    """The factor of [X, Y], or of its `rows`, in float64: by Cholesky where that loses nothing, and otherwise by QR."""
    if (x.shape[0] if rows is None else len(rows)) > 1.5 * x.shape[1]:
        with contextlib.suppress(ValueError):  # QR has more range, and reports bad values itself
            if found := safe_factor(moments(x, y, weights, rows, FLOAT64)):
                return found
    return householder_factor(x, y, weights, rows)


def householder_factor(
    x: Any, y: np.ndarray | None = None, weights: np.ndarray | None = None, rows: np.ndarray | None = None
) -> Factor:
    """Like `factor`, always by QR, a block of rows at a time."""
    y = np.empty((x.shape[0], 0)) if y is None else y
    p, q = x.shape[1], x.shape[1] + y.shape[1]
    n_rows = count_rows(x, weights, rows)[0]
    if n_rows == 0:
        return Factor(0, 0.0, np.zeros(q), np.zeros(q), np.zeros((0, q)))
    require_memory(6 * min(n_rows, q) * q, f"The triangular factor of {q} columns, with its workspace,")
    # The spans depend on the shape alone. Where LAPACK would use one thread, they share out fastla's.
    spans = row_spans(x.shape[0] if rows is None else len(rows), p, _SPAN_BLOCKS)

    def of_span(span: slice) -> Factor:
        if rows is None:
            return _factor_in_blocks(*select_rows(x, y, weights, span), None)
        return _factor_in_blocks(x, y, weights, rows[span])

    parts = side_by_side(of_span, spans) if q < THREADED_ORDER else (of_span(span) for span in spans)
    with np.errstate(all="ignore"), lapack_threads(q), contextlib.closing(parts):
        whole = reduce(lambda *pair: merge_factors(pair), parts)
    require_range(whole.r, x, y)
    return whole


def _factor_in_blocks(x: Any, y: np.ndarray, weights: np.ndarray | None, rows: np.ndarray | None) -> Factor:
    p, q = x.shape[1], x.shape[1] + y.shape[1]
    parts: list[Factor] = []
    with np.errstate(all="ignore"):
        for xs, ys, ws in dense_blocks(x, y, weights, rows):
            count, total = count_rows(xs, ws, None)
            z = np.empty((len(xs), q), order="F")
            z[:, :p], z[:, p:] = xs, ys
            origin, offset, _ = column_moments(z, ws if count else None)
            require_range(offset, x, y)
            z -= origin
            z -= offset
            if ws is not None:
                z *= np.sqrt(ws)[:, None]
            parts = [merge_factors([*parts, Factor(count, total, origin, offset, z)])]
    return parts[0]


def merge_factors(parts: Sequence[Factor]) -> Factor:
    """The factor of all the parts' rows together."""
    centre, between = _merge_means(parts)
    return Factor(*centre, stacked_triangle([part.r for part in parts] + [between] * (len(parts) > 1)))


def nearly_dense(x: Any) -> bool:
    """Whether the Gram matrix of a sparse X is quicker from dense blocks."""
    return x.nnz > _DENSE_SHARE * x.shape[0] * x.shape[1]


def sparse_gram(x: Any, weights: np.ndarray) -> np.ndarray:
    """Z'WZ in float64, for Z = [X, 1] and a CSR X."""
    n, q = x.shape[0], x.shape[1] + 1
    chunk = -(-n // min(32, max(1, x.nnz // (q * q + 5000))))
    partials = np.full((-(-n // chunk) * q, q), 0.0)  # untouched zeros would fault twice: when read, and when written
    launch(sparse_partial_grams, threads_for(x.nnz * (5 + x.nnz / n)), to_csr(x), weights, chunk, partials)
    out = partials.reshape(-1, q, q).sum(axis=0) if chunk < n else partials
    out[-1, -1] = weights.sum()
    launch(mirror, threads_for(out.size), out)
    return out


def count_rows(x: Any, weights: np.ndarray | None, rows: np.ndarray | None) -> tuple[int, float]:
    """How many of the rows have weight, and how much in all."""
    if weights is None:
        n = x.shape[0] if rows is None else len(rows)
        return n, float(n)
    weights = weights if rows is None else weights[rows]
    with np.errstate(over="ignore"):
        total = float(weights.sum())
    if total == np.inf:
        raise ValueError("sample_weight is too large: its sum overflows float64. Scale it down.")
    return int(np.count_nonzero(weights)), total


def select_rows(
    x: Any, y: np.ndarray, weights: np.ndarray | None, rows: Any
) -> tuple[Any, np.ndarray, np.ndarray | None]:
    """X, Y and the weights at `rows`, which None leaves whole."""
    if rows is None:
        return x, y, weights
    return x[rows], y[rows], None if weights is None else np.ascontiguousarray(weights[rows])


def row_spans(n: int, p: int, blocks: int = 1) -> list[slice]:
    """`n` rows of `p` columns, that many `blocks` at a time."""
    height = blocks * max(4 * p, _BLOCK_CELLS // p)
    return [slice(start, start + height) for start in range(0, n, height)]


def dense_blocks(
    x: Any, y: np.ndarray, weights: np.ndarray | None, rows: np.ndarray | None
) -> Iterator[tuple[Any, Any, Any]]:
    """A dense X, Y and the weights, a block of rows at a time."""
    for span in row_spans(x.shape[0] if rows is None else len(rows), x.shape[1]):
        xs, ys, ws = select_rows(x, y, weights, span if rows is None else rows[span])
        yield xs.toarray() if is_sparse(xs) else xs, ys, ws


def require_range(result: np.ndarray, *data: Any) -> None:
    """Explain a result that is not finite, from X and then y if they are given."""
    if not np.isfinite(result).all():
        for values, name in zip(data, "Xy", strict=False):
            require_finite(values.data if is_sparse(values) else values, name)
        raise ValueError("The data is too large: its sums of squares overflow float64. Scale it down.")


def _merge_means(parts: Sequence[Moments] | Sequence[Factor]) -> tuple[_Centre, np.ndarray]:
    """The rows, weight, origin and offset of the union, and B such that B'B is the scatter between the parts."""
    weights = np.array([part.weight for part in parts])
    heaviest = parts[int(weights.argmax())]
    gaps = np.array([(part.origin - heaviest.origin) + (part.offset - heaviest.offset) for part in parts])
    move = (weights[:, None] * gaps).sum(axis=0) / (weights.sum() or 1)
    between = np.sqrt(weights)[:, None] * (gaps - move)
    n_rows = sum(part.n_rows for part in parts)
    return (n_rows, float(weights.sum()), heaviest.origin, heaviest.offset + move), between


def _dense_moments(
    x: np.ndarray, y: np.ndarray, weights: Any, rows: Any, dtype: np.dtype, n_rows: int, weight: float
) -> Moments:
    # The shift is the mean of a sample of the rows, and the pass is repeated in the rare case that it was far off.
    live = rows
    if weights is not None and n_rows < len(x if rows is None else rows):
        live = np.flatnonzero(weights) if rows is None else rows[weights[rows] > 0]
    if live is None:
        xs, ys, ws = select_rows(x, y, weights, slice(None, None, min(31, n_rows // _SAMPLE | 1)))
    else:
        xs, ys, ws = select_rows(x, y, weights, live[:: n_rows // _SAMPLE | 1])
    sample = [column_moments(part, ws) for part in (xs, ys) if part.size]
    shift, spread = np.concatenate([a + b for a, b, _ in sample]), np.concatenate([v for _, _, v in sample])
    q, repeated = len(shift), False
    sums = np.empty((q + 1, q + 1))
    while True:
        gram_matrix(x, sums, shift, weights, y=y, rows=rows, dtype=dtype)
        offset, squares = sums[q, :q] / weight, sums.diagonal()[:q]
        lost = (squares < 1e-28 * n_rows) & ((offset != 0) | (spread > 0))
        if dtype == FLOAT32 and (lost.any() or not 1e-28 * n_rows < sums[q, q] or not np.isfinite(sums).all()):
            dtype = FLOAT64
        elif not repeated and (weight * offset * offset > 0.8 * squares).any():
            shift, repeated = shift + offset, True
        else:
            root = offset * np.sqrt(weight)
            scatter = np.einsum("i,j", root, root)
            np.subtract(sums[:q, :q], scatter, out=scatter)
            return Moments(n_rows, weight, shift, offset, scatter, float(np.finfo(dtype).eps))


def _sparse_moments(x: Any, y: np.ndarray, weights: np.ndarray | None, n_rows: int, weight: float) -> Moments:
    n, p = x.shape
    if nearly_dense(x):
        blocks = dense_blocks(x, y, weights, None)
        total = moments(*next(blocks), dtype=FLOAT64)
        for block in blocks:
            total = merge_moments([total, moments(*block, dtype=FLOAT64)])
        return total
    # A column with mean^2 <= variance can be centred after the product. The others are non-zero for half the weight,
    # so they join Y and are centred before it.
    w, q = np.ones(n) if weights is None else weights, p + y.shape[1]
    sums = sparse_gram(x, w)
    origin, offset, scatter = np.zeros(q), np.zeros(q), sums if q == p + 1 else np.empty((q, q))
    offset[:p] = sums[p, :p] / weight
    root = offset[:p] * np.sqrt(weight)
    full = np.flatnonzero(2 * root * root > sums.diagonal()[:p])
    for start in range(0, p, 64):  # a few rows at a time, so that no second matrix is made
        span = slice(start, min(start + 64, p))
        np.subtract(sums[span, :p], root[span, None] * root, out=scatter[span, :p])
    if len(places := np.r_[full, p:q]):
        dense = np.hstack([x[:, full].toarray(), y]) if len(full) else y
        part = _dense_moments(dense, y[:, :0], weights, None, FLOAT64, n_rows, weight)
        cross = x.T @ (((dense - part.origin) - part.offset) * w[:, None])
        scatter[:p, places], scatter[places, :p] = cross, cross.T
        origin[places], offset[places], scatter[np.ix_(places, places)] = part.origin, part.offset, part.scatter
    return Moments(n_rows, weight, origin, offset, scatter, EPSILON)


def safe_factor(summary: Moments) -> Factor | None:
    """The Cholesky factor of the scatter, if that is well conditioned once its columns are scaled."""
    squares = summary.scatter.diagonal()
    live = np.flatnonzero((squares != 0) | (summary.offset != 0))
    if len(live) == 0 or squares[live].min() < 1e-280:
        return None
    scale = np.sqrt(squares[live])
    whole = len(live) == len(squares)
    unit = (summary.scatter if whole else summary.scatter[np.ix_(live, live)]) / scale
    unit /= scale[:, None]
    with lapack_threads(len(live)):
        root, failed = lapack.dpotrf(unit.T, overwrite_a=True)
        if failed or lapack.dpocon(root, 1.0)[0] < 1 / _SAFE_CONDITION:
            return None
    root *= scale
    if whole:
        return Factor(*summary[:4], root)
    r = np.zeros_like(summary.scatter)
    r[np.ix_(live, live)] = root
    return Factor(*summary[:4], r)
