"""The largest singular triplets of a dense or sparse matrix, whose rows may be centred and weighted.

Both routes find eigenvectors of the Gram matrix of the short side: one forms it, and the other gives it to Lanczos as
an operator. Squaring loses the small singular values, so those that rounding could have reached are found again from
the matrix itself, with the larger ones taken out.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from fastla._checks import FLOAT32, FLOAT64, is_sparse, require_memory
from fastla._runtime.blas import single_blas_thread
from fastla._runtime.machine import LINE_BYTES
from fastla._solvers.design import column_statistics
from fastla._solvers.factored import as_factor
from fastla._solvers.lanczos import ROUGH, Eigenpairs, Symmetric, dense_eigenpairs, lanczos, suits_lanczos
from fastla._solvers.moments import EPSILON, Factor, Moments, moments, underflows
from fastla._solvers.operators import FAR, Operator, padded_zeros, product, rescaled, residual_energy, transpose_into
from fastla._solvers.products import gram_matrix
from fastla._solvers.regression import Regression
from fastla._solvers.small import small_svd
from fastla._solvers.triangles import lapack_threads, triangle

_ACCURACY = {FLOAT32: 1e-4, FLOAT64: 1e-9}  # the share of an eigenvalue that rounding may be, by default
_FULL_ACCURACY = {FLOAT32: 1e-5, FLOAT64: 1e-13}  # and at working precision
_CHEAP_CYCLES = 3e7  # a problem this small is solved to working precision whatever was asked
_CHEAP_ORDER = 400
_SLIGHT_CYCLES = 1e5  # a product this cheap costs less than the basis does, which a narrow block keeps small
_TALL = 4  # rows a column from which X is never copied
_MOST_RESIDUAL_WORK = 1e11
_MOST_IMAGE_CELLS = 1 << 20


Product = Callable[..., np.ndarray]


class Triplets(NamedTuple):
    values: np.ndarray  # float64, descending
    right: np.ndarray  # one vector a row, whose largest entry is positive
    left: np.ndarray | None  # one vector a column, if asked for
    mean: np.ndarray  # of the columns of X
    deviation: float  # the Frobenius norm of X less its mean
    rest: float  # that of what the triplets leave of the matrix; to full relative accuracy only if centred
    summary: Moments | None  # of X, if the route formed it
    converged: bool


def _tall_products(a: Operator) -> tuple[Product, Product]:
    """The products with whichever of A and A' is tall, and with its transpose."""
    return (a.back, a.times) if a.shape[0] < a.shape[1] else (a.times, a.back)


class _Problem:
    """The matrix A and the sums of its columns. `times` and `back` are its `_tall_products`."""

    def __init__(self, x: Any, weights: np.ndarray | None, center: bool, by_gram: bool) -> None:
        n, p = x.shape
        self.x, self.weights, self.center, self.wide = x, weights, center, n < p
        self.order, self.length = min(n, p), max(n, p)
        self.weight = float(n if weights is None else weights.sum())
        self.summary, self.precision = None, FLOAT64 if n * p * self.order < _CHEAP_CYCLES / 10 else x.dtype
        if by_gram and not self.wide:
            self.summary = moments(x, None, weights, dtype=self.precision)
            self.mean, variance = self.summary.mean, np.maximum(self.summary.scatter.diagonal(), 0) / self.weight
        else:
            self.mean, variance = column_statistics(x, weights, True)
        self.scatter = self.weight * float(variance.sum())
        self.offset = 0.0 if center else self.weight * float(np.square(self.mean).sum())
        self.energy = self.scatter + self.offset
        far = np.abs(self.mean) > FAR * np.sqrt(variance)
        self.a = Operator(x, self.mean if center else None, None if weights is None else np.sqrt(weights), far)
        if self.summary is None and n < _TALL * p:
            self.a.shift_now()
        self.times, self.back = _tall_products(self.a)

    def images(self, v: np.ndarray) -> Iterator[tuple[np.ndarray, Product]]:
        """For each block of rows of the tall matrix, its product with `v`, and its transpose as a function."""
        if self.wide or self.a.sparse or self.length * v.shape[1] <= _MOST_IMAGE_CELLS:
            yield self.times(v), self.back
        else:
            yield from ((product(rows, v), partial(product, rows.T)) for _, rows in self.a.blocks())

    def gram(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """The Gram matrix in float64 from products in `dtype`, and the rounding error of its diagonal."""
        if not self.wide:
            if self.summary is None or self.summary.epsilon > np.finfo(dtype).eps:
                self.summary = moments(self.x, None, self.weights, dtype=dtype)
            gram = self.summary.scatter if self.center else self.summary.about_zero()
            return gram, self.summary.epsilon * gram.diagonal()
        a, n = self.a, self.order
        require_memory(4 * n * n, f"The {n} x {n} Gram matrix, with its workspace,")
        if a.sparse:
            gram, dtype = moments(a.transposed).about_zero(), FLOAT64
        else:
            gram = np.empty((n, n))
            gram_matrix(a.x.T, gram, dtype=dtype)
        noise = float(np.finfo(dtype).eps) * gram.diagonal()
        if self.center:
            # (I - 1 w') G (I - w 1') for weights w that sum to 1
            w = np.full(n, 1 / n) if self.weights is None else self.weights / self.weight
            means = np.einsum("ij,j", gram, w)
            means -= np.einsum("i,i", means, w) / 2
            gram -= means
            gram -= means[:, None]
        if self.weights is not None:
            gram *= np.outer(root := np.sqrt(self.weights), root)
            noise *= self.weights
        return gram, noise


def top_triplets(
    x: Any,
    k: int,
    *,
    share: float | None = None,
    center: bool = False,
    weights: np.ndarray | None = None,
    tol: float | None = None,
    seed: Any = 0,
    left: bool = False,
) -> Triplets:
    """The `k` largest triplets of ``diag(sqrt(weights)) (X - mean)``, or without the mean unless `center`.

    X is a checked array or CSR matrix; NaN and infinity raise an error. Given a `share`, there are only as many
    triplets as make sure of that share of the variance. `tol` is the relative residual to reach: 0 is working
    precision, and None is `ROUGH` unless more comes cheaply.
    """
    x, unit = rescaled(x)
    heaviest = 1.0 if weights is None else float(weights.max())
    relative = None if weights is None else weights / heaviest
    count = k if share is None else min(k, 16)
    problem = _Problem(x, relative, center, _prefers_gram(x, count, tol))
    if not problem.energy < (1e30 if x.dtype == FLOAT32 else 1e200):  # an outlier that the sample missed
        x, unit = rescaled(x, thorough=True)
        problem = _Problem(x, relative, center, _prefers_gram(x, count, tol))
    accuracy = (_FULL_ACCURACY if tol == 0 else _ACCURACY)[x.dtype]

    def wanted(values: np.ndarray) -> int:
        if share is None:
            return k
        return min(k, int(np.searchsorted(np.cumsum(values), share * problem.scatter + problem.offset, "right")) + 1)

    while not _prefers_gram(x, count, tol):
        found = _by_lanczos(problem, count, tol, accuracy, np.random.default_rng(seed))
        if wanted(found.values) <= count or problem.scatter == 0:
            break
        # No later value is above the last, which bounds how many more are needed.
        missing = (share or 0) * problem.scatter + problem.offset - found.values.sum()
        count = int(min(k, max(2 * count, count + 2 * missing / max(found.values[-1], missing / k, 1e-300))))
    else:
        found = _by_gram(problem, k, wanted, accuracy, problem.precision)
    count = wanted(found.values)
    squares, short = np.maximum(found.values[:count], 0), found.vectors[:, :count].astype(x.dtype, copy=False)
    long = orthonormal(problem.times(short)) if left or problem.wide else short
    u, v = (short, long) if problem.wide else (long, short)
    right = transpose_into(v, np.empty(v.shape[::-1], v.dtype))
    signs = leading_signs(right)
    right *= signs[:, None]
    rest = max(problem.energy - float(squares.sum()), 0.0) if count < problem.order - (center and problem.wide) else 0.0
    cancels = rest < problem.energy * np.finfo(x.dtype).eps / _ACCURACY[x.dtype] and count < problem.order
    if center and cancels and math.prod(x.shape) * count < _MOST_RESIDUAL_WORK:
        rest = residual_energy(problem.a, problem.a.times(right.T), right)
    size, summary = unit * math.sqrt(heaviest), None
    if problem.summary is not None and 1e-100 < size < 1e100:
        rows, weight, origin, offset, scatter, epsilon = problem.summary
        scatter = scatter if size == 1 else scatter * size**2
        summary = Moments(rows, weight * heaviest, origin * unit, offset * unit, scatter, epsilon)
    norms = size * math.sqrt(problem.scatter), size * math.sqrt(rest)
    values = size * np.sqrt(squares)
    return Triplets(values, right, u * signs if left else None, unit * problem.mean, *norms, summary, found.converged)


def factor_triplets(summary: Factor, center: bool, k: int | None = None) -> Triplets:
    """The first `k` or more triplets of the rows that a factor stands for, by default all.

    Their mean, deviation and summary say nothing of those rows.
    """
    r = summary.r if center else summary.about_zero()
    count = min(summary.n_rows, r.shape[1])
    if k and 8 * k < min(count, len(r)):
        found = top_triplets(r, k, tol=1e-12)
        if found.rest > 1e-3 * found.values[0]:  # it is a difference of squares
            return found
    r = np.pad(r, [(0, count - len(r)), (0, 0)]) if len(r) < count else r
    if small := small_svd(r, count):
        return Triplets(small[1], small[2] * leading_signs(small[2])[:, None], None, np.empty(0), 0.0, 0.0, None, True)
    return top_triplets(r, count)._replace(rest=0.0)


def summary_triplets(
    data: Regression, center: bool, wanted: Callable[[Factor, Triplets], int], tol: float | None
) -> tuple[Factor, Triplets]:
    """A factor and its triplets: from the moments if the `wanted` triplets keep their digits, or else by QR."""
    accuracy = (_FULL_ACCURACY if tol == 0 else _ACCURACY)[data.dtype]
    try:
        scatter = data.moments.scatter.diagonal()
    except ValueError:  # QR has the range for squares that overflow
        data.require_finite()
    else:
        if not underflows(data.moments, scatter):
            found = factor_triplets(summary := as_factor(data.moments), center)
            k = wanted(summary, found)
            # Rounding must be small beside the scatter along each wanted vector, and beside that along all the others.
            noise = EPSILON * np.einsum("kp,kp,p->k", found.right, found.right, scatter)
            spread = np.square(product(summary.r, found.right.T)).sum(axis=0)
            if (noise[:k] <= accuracy * spread[:k]).all() and (
                not center or noise[k:].sum() <= accuracy * spread[k:].sum()
            ):
                return summary, found
    return data.factor, factor_triplets(data.factor, center)


def leading_signs(rows: np.ndarray) -> np.ndarray:
    """The sign of the entry of each row that is largest in size."""
    leading = rows[np.arange(len(rows)), np.abs(rows).argmax(axis=1)]
    return np.copysign(1, leading + 0)  # the sum makes a zero positive


def _vector_cycles(x: Any) -> float:
    """What it costs to multiply one vector of a block by X and then by X'."""
    return (x.nnz + 8 * sum(x.shape) if is_sparse(x) else x.size / 3) * x.dtype.itemsize / 8


def _prefers_gram(x: Any, k: int, tol: float | None) -> bool:
    order, length = sorted(x.shape)
    if k == 0 or not suits_lanczos(order, k):
        return k > 0 or order < 200
    vectors = (3 * k + 150) * (2 if tol == 0 else 1)
    forming = x.nnz * (20 + x.nnz / length) if is_sparse(x) else x.size * order * x.dtype.itemsize / 128
    return forming + order * order * (30 + vectors / 4) < vectors * _vector_cycles(x)


def _by_gram(
    problem: _Problem, k: int, wanted: Callable[[np.ndarray], int], accuracy: float, dtype: np.dtype
) -> Eigenpairs:
    gram, noise = problem.gram(dtype)
    order, count = len(gram), k
    while True:
        values, vectors = _live_eigenpairs(gram, count, 1e-6 if problem.x.dtype == FLOAT32 else 1e-12)
        error = np.einsum("pk,pk,p->k", vectors, vectors, noise)
        doubtful = (error > 0) & (error + EPSILON * values[:1] > accuracy * values)
        if not doubtful[: wanted(values)].any():
            return Eigenpairs(values, vectors)
        if count == order:
            break
        count = order
    if dtype == FLOAT32 and 6 * doubtful.sum() > order:
        return _by_gram(problem, k, wanted, accuracy, FLOAT64)
    small = vectors[:, doubtful]
    if dtype == problem.x.dtype:
        # Rounding mixed the two sets a little. A'A times the small vectors shows by what angles, to first order.
        large, gaps = vectors[:, ~doubtful], values[~doubtful, None] - values[doubtful]
        pulled = sum(product(large.T, back(image).astype(FLOAT64)) for image, back in problem.images(small))
        angles = np.divide(pulled, gaps, out=np.zeros_like(gaps), where=np.abs(gaps) > np.abs(pulled) / accuracy / 10)
        small, vectors[:, ~doubtful] = small - product(large, angles), large + product(small, angles.T)
    # The singular values of A times the small vectors, by QR, which squares nothing.
    r = np.empty((0, small.shape[1]))
    for image, _ in problem.images(small):
        r = triangle(np.vstack([r, image]))
    with lapack_threads(len(r)):
        _, roots, turn = np.linalg.svd(r)
    values[doubtful], vectors[:, doubtful] = roots * roots, product(small, turn.T)
    ranking = np.argsort(-values, kind="stable")
    return Eigenpairs(values[ranking], vectors[:, ranking])


def _live_eigenpairs(gram: np.ndarray, k: int, tol: float) -> tuple[np.ndarray, np.ndarray]:
    """A row of zeros, as from a constant column, is left out and gives an exact zero with its unit vector."""
    alive = gram.diagonal() != 0
    if alive.all():
        return dense_eigenpairs(gram, k, tol)[:2]
    live, dead = np.flatnonzero(alive), np.flatnonzero(~alive)
    values, vectors, count = np.zeros(k), np.zeros((len(gram), k)), min(k, len(live))
    values[:count], vectors[live, :count] = dense_eigenpairs(gram[live].take(live, axis=1), count, tol)[:2]
    vectors[dead[: k - count], np.arange(count, k)] = 1
    return values, vectors


def _squared(a: Operator, k: int) -> Symmetric:
    """The Gram matrix of the short side."""
    first, second = _tall_products(a)
    block = LINE_BYTES // a.dtype.itemsize if a.sparse and k <= 32 else 16
    cycles = _vector_cycles(a.x)
    if k <= 16 and cycles < _SLIGHT_CYCLES:
        block = 4

    @cache
    def buffers(width: int) -> list[np.ndarray]:
        return [padded_zeros(length, width, a.dtype) for length in sorted(a.shape)]

    def sparse_times(v: np.ndarray) -> np.ndarray:
        """The factors are kept in the layout that the kernel reads, which saves it a copy of each."""
        (short, long), width = buffers(v.shape[1]), v.shape[1]
        short[:, :width] = v
        first(short, long)
        return second(long)[:, :width]

    return Symmetric(sparse_times if a.sparse else lambda v: second(first(v)), min(a.shape), a.dtype, cycles, block)


def _by_lanczos(problem: _Problem, k: int, tol: float | None, accuracy: float, rng: np.random.Generator) -> Eigenpairs:
    dtype, cycles = problem.x.dtype, _vector_cycles(problem.x)
    eps = float(np.finfo(dtype).eps)
    if tol is None:
        cheap = (6 * k + 300) * cycles < _CHEAP_CYCLES and (problem.center or problem.order <= _CHEAP_ORDER)
        tol = 0.0 if cheap else ROUGH
    a = problem.a
    if a.sparse and dtype == FLOAT64 and tol >= ROUGH and 1e-9 < problem.energy < 1e15:
        # Far above its rounding, float32 reaches the same residual for half the memory traffic.
        found = lanczos(_squared(a.narrowed(), k), k, tol, rng)
        if found.values[-1] > 1e-3 * found.values[0]:
            return found._replace(vectors=orthonormal(found.vectors.astype(FLOAT64)))
    operator = _squared(a, k)
    values, vectors, converged = np.empty(0), np.empty((problem.order, 0), dtype), True
    while len(values) < k:
        # A round keeps the values that its rounding leaves accurate, and the next works in their complement.
        noise = eps * math.sqrt(values.max(initial=0))
        found = lanczos(operator._replace(noise=noise), k - len(values), tol, rng, vectors.T)
        sure = found.values >= found.values[0] * eps / accuracy
        if found.values[0] <= noise * noise:
            sure[:] = True
        values, converged = np.append(values, found.values[sure]), converged and found.converged
        vectors = np.hstack([vectors, found.vectors[:, sure]]) if vectors.size or not sure.all() else found.vectors
    if (np.diff(values) > 0).any():
        ranking = np.argsort(-values, kind="stable")
        values, vectors = values[ranking], vectors[:, ranking]
    return Eigenpairs(values, vectors, converged)


def orthonormal(y: np.ndarray) -> np.ndarray:
    """The Q of ``y = Q R`` with no negative entry on R's diagonal. It is quick for nearly orthogonal columns."""
    if y.size == 0:
        return y
    gram = np.empty((y.shape[1],) * 2)
    gram_matrix(y, gram)
    lengths = np.sqrt(gram.diagonal())
    if lengths.min() > (1e-15 if y.dtype == FLOAT32 else 1e-140):
        gram /= np.outer(lengths, lengths)
        overlap = np.abs(gram - np.eye(len(gram)))
        if overlap.max() < 16 * np.finfo(y.dtype).eps:
            return np.divide(y, lengths.astype(y.dtype), out=y)
        if np.square(overlap).sum() < 0.5:
            with single_blas_thread():
                inverse = linalg.lapack.dtrtri(linalg.lapack.dpotrf(gram)[0])[0]
            return product(y, inverse / lengths[:, None])
    with lapack_threads(y.shape[1]):
        q, r = linalg.qr(y, mode="economic", check_finite=False)
    return q * np.where(r.diagonal() < 0, -1, 1).astype(y.dtype)
