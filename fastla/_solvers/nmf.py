"""Non-negative matrix factorisation ``X ~ W H``, for a checked array or CSR matrix X of moderate scale.

The Frobenius loss is minimised by hierarchical alternating least squares with the extrapolation of Ang and Gillis
(2019), and the Kullback-Leibler loss by multiplicative updates over the non-zeros. H is held as H' throughout.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastla._checks import FLOAT32, FLOAT64, is_sparse
from fastla._runtime.blas import single_blas_thread
from fastla._runtime.machine import LINE_BYTES, VECTOR_BYTES
from fastla._runtime.team import launch, threads_for
from fastla._solvers.operators import (
    Operator,
    padded,
    padded_zeros,
    product,
    residual_energy,
    row_bounds,
    sparse_as,
    transposed,
)
from fastla._solvers.sources import compressed
from fastla._solvers.svd import top_triplets
from fastla.kernels.nmf import TILE_BYTES, Ratios, Sweeps, hals, multiplicative
from fastla.kernels.sparse import to_csr

_LARGE = 1 << 18  # entries
_FLOAT32_TOL = 1e-5
_SPARSE_SHARE = 0.25  # of non-zeros, below which a dense X is quicker as a sparse one
_FINAL_SWEEPS = 400
_COLLINEAR = 1e-3
_EQUAL_SHARE = 0.01  # of the start of multiplicative updates, which cannot leave zero
_MOST_FINAL_UPDATES = 5000
_CHECK_EVERY = 10  # iterations between two values of the Kullback-Leibler loss
_MOST_RESIDUAL_WORK = 1e11


class Penalty(NamedTuple):
    """``l1 |F|_1 + l2 |F|^2 / 2`` on a factor F."""

    l1: float
    l2: float


class Options(NamedTuple):
    on_w: Penalty
    on_h: Penalty
    tol: float
    max_iter: int
    shuffler: np.random.Generator | None
    report: Callable[..., None]


class Factors(NamedTuple):
    w: np.ndarray
    ht: np.ndarray
    iterations: int
    converged: bool


def nndsvd(x: Any, k: int, seed: Any) -> tuple[np.ndarray, np.ndarray]:
    """W and H' from the larger-signed half of each singular triplet (Boutsidis and Gallopoulos, 2008)."""
    found = top_triplets(x, k, tol=0.01, seed=seed, left=True)
    assert found.left is not None
    u, v = found.left, found.right.T
    halves = [[np.maximum(sign * side, 0) for side in (u, v)] for sign in (1, -1)]
    norms = np.sqrt([[np.einsum("ij,ij->j", side, side) for side in half] for half in halves])
    masses = norms.prod(axis=1)
    positive = masses[0] > masses[1]
    sizes = np.sqrt(found.values * masses.max(axis=0))
    factors = []
    for side, (plus, minus) in enumerate(zip(*halves, strict=True)):
        lengths = np.where(positive, norms[0, side], norms[1, side])
        factors.append(np.where(positive, plus, minus) * (sizes / np.where(lengths > 0, lengths, 1)).astype(x.dtype))
    return factors[0], factors[1]


def sparse_form(x: Any) -> Any:
    """X as a CSR matrix."""
    if is_sparse(x):
        return x
    from scipy.sparse import csr_array

    return csr_array(compressed(x, np.zeros(x.shape[1], x.dtype), x.dtype)[:3], shape=x.shape)


def quickest_form(x: Any, tol: float) -> Any:
    """A large X in float32 if `tol` is far above its rounding, and as a CSR matrix if it is mostly zeros."""
    if x.size < _LARGE:
        return x
    dtype = FLOAT32 if tol >= _FLOAT32_TOL else x.dtype
    if is_sparse(x):
        return sparse_as(x, dtype)
    sample = x[:: len(x) // 64 + 1]
    if np.count_nonzero(sample) < _SPARSE_SHARE * sample.size:
        x = sparse_form(x)
    return x.astype(dtype, copy=False)


class _Side:
    """One factor in the layout of the kernel, with its extrapolation `ahead` and the Gram matrix of that."""

    def __init__(self, start: np.ndarray, penalty: Penalty, cycles: float) -> None:
        (self.n, self.k), self.dtype, self.penalty = start.shape, start.dtype, penalty
        height = TILE_BYTES // start.itemsize
        tiles = -(-self.n // height)
        self.plain, self.ahead, self.right = (padded_zeros(tiles * height, self.k, self.dtype) for _ in range(3))
        self.plain[: self.n, : self.k] = self.ahead[: self.n, : self.k] = start
        self.restless, width = np.empty(tiles * height, self.dtype), self.plain.shape[1]
        self.chunk = height * max(-(-tiles // max(2, min(256, (1 << 20) // self.k**2))), min(8, 1 + tiles // 16))
        self.sums = np.empty((-(-tiles * height // self.chunk), 2 + self.k**2))
        self.sweep_cycles = self.plain.size * (self.k / 2 + 6) * start.itemsize / VECTOR_BYTES
        self.threads = threads_for(4 * self.sweep_cycles)
        self.scratch = np.empty((self.threads, (2 * height + self.k) * width + LINE_BYTES), self.dtype)
        # Sweep again while that costs less than the product did, and than the interpreter does.
        self.sweeps = int(min(10, 2 + (cycles + 1e5) / self.sweep_cycles / 2))
        self.gram = np.zeros((self.k, self.k))

    def settle(self) -> None:
        """Drop the extrapolation."""
        self.ahead[...] = self.plain
        self.gram = product(self.plain.T, self.plain)[: self.k, : self.k].astype(FLOAT64)

    def update(self, gram: np.ndarray, order: np.ndarray, most: int, tol: float, shrink: float, beta: float) -> Any:
        """Given ``right = X H'`` and ``gram = H H'``; returns the first sweep's movement and the objective."""
        g = gram.astype(self.dtype)
        g.flat[:: self.k + 1] += self.penalty.l2
        diagonal = g.diagonal()
        inverse = 1 / np.where(diagonal > 1e-30, diagonal, np.inf)
        sweeps = Sweeps(g, inverse, order, float(self.penalty.l1), most, tol, shrink, beta)
        self.sums[:, :2] = 0
        buffers = self.right, self.plain, self.ahead, self.chunk, self.restless, self.sums, self.scratch
        launch(hals, self.threads, sweeps, *buffers)
        sums = self.sums.sum(axis=0)
        self.gram = sums[2:].reshape(self.k, self.k)
        return sums[0], sums[1]

    def penalty_ahead(self) -> float:
        l1, l2 = self.penalty
        return (l1 * float(self.ahead.sum(dtype=FLOAT64)) if l1 else 0.0) + (l2 * self.gram.trace() / 2 if l2 else 0.0)


def _product_cycles(x: Any, k: int) -> float:
    return (x.nnz if is_sparse(x) else x.size / 2) * (1 + k * x.dtype.itemsize / VECTOR_BYTES)


def fit_frobenius(x: Any, w0: np.ndarray, ht0: np.ndarray, options: Options) -> Factors:
    """Stops when a sweep over each factor moves the components, together, by under `tol` of their size."""
    a, k, cycles = Operator(x), w0.shape[1], _product_cycles(x, w0.shape[1])
    w, h = _Side(w0, options.on_w, cycles), _Side(ht0, options.on_h, cycles)
    h.settle()
    order, slack = np.arange(k), 8 * float(np.finfo(x.dtype).eps)
    beta, ceiling, last, converged = 0.5, 1.0, (math.inf, math.inf), False
    for iteration in range(1, options.max_iter + 1):
        order = order if options.shuffler is None else options.shuffler.permutation(k)
        reach = beta if iteration > 2 else 0.0
        a.times(h.ahead[: h.n], w.right[: w.n])
        moved, objective = w.update(h.gram, order, w.sweeps, 0.0, 0.01, reach)
        objective += h.penalty_ahead()
        # Where rounding hides the objective's fall, the length of the step stands in for it.
        if objective > last[0] if abs(objective - last[0]) > slack * abs(objective) else moved > last[1]:
            # The extrapolation overshot: go on from the plain iterate, with a shorter reach.
            w.settle()
            h.settle()
            beta, ceiling, reach = beta / 1.5, beta, 0.0
        else:
            beta, ceiling = min(ceiling, 1.05 * beta), min(1.0, 1.01 * ceiling)
        last = objective, moved
        a.back(w.ahead[: w.n], h.right[: h.n])
        moved += h.update(w.gram, order, h.sweeps, 0.0, 0.01, reach)[0]
        size = float((w.gram.diagonal() * h.gram.diagonal()).sum())
        change = math.sqrt(moved / size) if size > 0 else 0.0
        options.report(iteration, change=change)
        if converged := change <= max(options.tol, slack) and options.tol > 0:
            break
    return Factors(w.plain[: w.n, :k], h.plain[: h.n, :k], iteration, converged)


def solve_frobenius(x: Any, ht: np.ndarray, penalty: Penalty, tol: float) -> np.ndarray:
    """The best W for this H. Each row is solved alone and from zero, so it does not depend on the others."""
    n, k, wide = x.shape[0], ht.shape[1], ht.astype(FLOAT64)
    gram, step = product(wide.T, wide), min(tol, 1e-4) * 1e-3
    if (least := _least_eigenvalue(gram)) < _COLLINEAR:  # sweeps then take short steps while still far off
        x, step = x.astype(FLOAT64, copy=False), step * math.sqrt(max(least, 1e-8))
    w = _Side(np.zeros((n, k), x.dtype), penalty, 0)
    Operator(x).times(ht, w.right[:n, :k])
    step = max(step, 4 * float(np.finfo(x.dtype).eps) * math.sqrt(k))
    w.update(gram, np.arange(k), _FINAL_SWEEPS, step * step, 0.0, 0.0)
    out = np.ascontiguousarray(w.plain[:n, :k])
    if len(slow := np.flatnonzero(w.restless[:n])):
        right = Operator(x[slow].astype(FLOAT64)).times(wide) - penalty.l1
        out[slow] = _by_active_set(gram + penalty.l2 * np.eye(k), right, out[slow])
    return out.astype(ht.dtype, copy=False)


def _least_eigenvalue(gram: np.ndarray) -> float:
    """Of the cosines between the components that are not zero."""
    live = np.flatnonzero(gram.diagonal())
    lengths = np.sqrt(gram.diagonal()[live])
    with single_blas_thread():
        return float(np.linalg.eigvalsh(gram[live][:, live] / lengths / lengths[:, None]).min(initial=1))


def _by_active_set(gram: np.ndarray, right: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Finish rows on which coordinate descent crawls, as ``min |R w - R^-T b|`` with R'R the scaled Gram matrix."""
    from scipy import linalg, optimize

    scale = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    with single_blas_thread():
        root = linalg.cholesky(gram / scale / scale[:, None] + 1e-13 * len(gram) * np.eye(len(gram)))
        targets = linalg.solve_triangular(root, (right / scale).T, trans="T").T
        root = np.ascontiguousarray(root)
        for row, target in zip(w, targets, strict=True):
            row[:] = optimize.nnls(root, target, maxiter=100 * len(gram))[0] / scale
    return w


def frobenius_error(x: Any, w: np.ndarray, ht: np.ndarray) -> float:
    """``|X - W H|``."""
    a, values = Operator(x), x.data[None] if is_sparse(x) else x
    total = float(np.einsum("ij,ij", values, values, dtype=FLOAT64))
    grams = (product(f.T, f).astype(FLOAT64) for f in (w, ht))
    square = total - 2 * np.einsum("ij,ij", a.times(ht), w, dtype=FLOAT64) + np.einsum("ij,ij", *grams)
    cancels = square < total * (1e-2 if x.dtype == FLOAT32 else 1e-7)
    if cancels and math.prod(x.shape) * w.shape[1] < _MOST_RESIDUAL_WORK:
        square = residual_energy(a, w, ht.T)
    return math.sqrt(max(square, 0))


class _Counts:
    """A CSR matrix whose rows' factor is updated for the Kullback-Leibler loss."""

    def __init__(self, x: Any, start: np.ndarray, penalty: Penalty) -> None:
        self.x, self.bounds, self.penalty = to_csr(x), row_bounds(x.indptr), penalty
        self.factor = padded(start.astype(x.dtype))
        self.threads = threads_for(3 * _product_cycles(x, start.shape[1]))
        self.scratch = np.empty((self.threads, self.factor.shape[1] + LINE_BYTES), x.dtype)

    def update(self, other: np.ndarray, sums: np.ndarray, most: int, tol: float, level: float) -> float:
        """`sums` are those of the columns of `other`, and `level` is the size of an entry of X."""
        dtype, sums = other.dtype, sums + self.penalty.l1
        tiny = level * (1e-12 if dtype == FLOAT32 else 1e-30)
        floor = np.where(sums > 0, 1e-12 * level / np.where(sums > 0, sums, 1), 0).astype(dtype)
        ratios = Ratios(np.where(sums > 0, sums, 1).astype(dtype), floor, float(self.penalty.l2), most, tol, tiny)
        out = np.empty(len(self.bounds) - 1)
        launch(
            multiplicative, self.threads, ratios, self.x, len(out), self.bounds, self.factor, other, out, self.scratch
        )
        return float(out.sum())


def _column_sums(factor: np.ndarray) -> np.ndarray:
    return np.einsum("ij->j", factor, dtype=FLOAT64)


def _level(ht: np.ndarray) -> float:
    return float(ht.max()) ** 2 or 1.0


def _divergence(w: _Counts, ht: np.ndarray) -> float:
    sums = _column_sums(ht)
    logs = w.update(ht, sums, 0, 0.0, _level(ht))
    return logs + float((_column_sums(w.factor) * sums).sum() - w.x.data.sum(dtype=FLOAT64))


def fit_divergence(x: Any, w0: np.ndarray, ht0: np.ndarray, options: Options) -> Factors:
    """For a CSR X. Stops when ten iterations lower the root of the objective by under `tol` of its first value."""
    k, level = w0.shape[1], float(x.data.max(initial=0)) or 1.0
    w, h = _Counts(x, w0, options.on_w), _Counts(transposed(x), ht0, options.on_h)

    def error() -> float:
        total = _divergence(w, h.factor)
        for side in (side for side in (w, h) if any(side.penalty)):
            squares = np.einsum("ij,ij", side.factor, side.factor, dtype=FLOAT64)
            total += side.penalty.l1 * _column_sums(side.factor).sum() + side.penalty.l2 * squares / 2
        return math.sqrt(2 * max(total, 0))

    first = last = error()
    converged = False
    for iteration in range(1, options.max_iter + 1):
        for side, other in (w, h), (h, w):
            side.update(other.factor, _column_sums(other.factor), 2, 0.01, level)
        if iteration % _CHECK_EVERY == 0 and options.tol > 0:
            before, last = last, error()
            if converged := before - last <= options.tol * first:
                break
        options.report(iteration, error=last)
    return Factors(w.factor[:, :k], h.factor[:, :k], iteration, converged)


def solve_divergence(x: Any, ht: np.ndarray, penalty: Penalty, tol: float) -> np.ndarray:
    """The best W for a CSR X and this H. Each row is solved alone.

    Multiplicative updates crawl where components are alike, so they start from least squares with each column weighted
    by one over its level, which is the divergence to second order.
    """
    k, totals = ht.shape[1], _column_sums(ht)
    levels = np.einsum("pk,k->p", ht, 1 / np.where(totals > 0, totals, np.inf))
    roots = np.sqrt(levels.mean() / np.where(levels > 1e-12 * levels.mean(), levels, np.inf)).astype(x.dtype)
    weighted = type(x)((x.data * roots[x.indices], x.indices, x.indptr), shape=x.shape)
    start = solve_frobenius(weighted, ht * roots[:, None], Penalty(0, 0), 1e-4) * (1 - _EQUAL_SHARE)
    start += np.outer(x.sum(axis=1), _EQUAL_SHARE / (k * np.where(totals > 0, totals, np.inf)))
    w, ht = _Counts(x, start, penalty), padded(ht)
    sums = _column_sums(ht)
    tol = min(tol or 1e-4, 1e-4)
    w.update(ht, sums, int(min(2 / math.sqrt(tol), _MOST_FINAL_UPDATES)), tol, _level(ht))
    return np.ascontiguousarray(w.factor[:, :k])


def divergence_error(x: Any, w: np.ndarray, ht: np.ndarray) -> float:
    """The root of twice the divergence of W H from a CSR X."""
    counts = _Counts(sparse_as(x, FLOAT64), w, Penalty(0, 0))  # its terms cancel
    return math.sqrt(2 * max(_divergence(counts, padded(ht.astype(FLOAT64))), 0))
