"""The largest eigenpairs of a symmetric matrix or operator.

Block Lanczos with full reorthogonalisation and thick restarts. With the basis Q, ``A Q = Q T + B R E'`` holds
throughout, where B is the next block and E picks the last one. So the Ritz pair from the eigenpair (theta, y) of T has
the residual ``|R E'y|``, which is what stops the iteration.
"""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg

from fastla._checks import FLOAT32, FLOAT64, require_memory
from fastla._runtime.blas import single_blas_thread
from fastla._solvers.operators import product, transpose_into
from fastla._solvers.triangles import lapack_threads
from fastla.kernels.krylov import extend_basis

ROUGH = 3e-3  # the default relative residual; an eigenvalue's relative error is about its square over the gap
_STEP_CYCLES = 4e5  # the interpreter's share of a step
_SMALL_PRODUCT = 1 << 20
_LEAST_KEPT = {FLOAT32: 1e-7, FLOAT64: 1e-16}  # of a new vector's square, below which the Krylov space may have closed
_BRISK_PACE = 6  # the fall of the residuals' logarithm in a step, until it has been seen
_MOST_STEPS = 5000
_QUICK_ORDER = 260  # up to here LAPACK takes no longer than the fewest steps
_CACHED_ORDER = 1200  # from here a product waits for memory, so a wide block costs little more than a narrow one
_UNTHREADED_ORDER = 16  # up to here BLAS uses no threads, and limiting them would cost as much as the work


class Eigenpairs(NamedTuple):
    values: np.ndarray  # float64, descending
    vectors: np.ndarray  # one a column
    converged: bool = True


class Symmetric(NamedTuple):
    times: Callable[[np.ndarray], np.ndarray]  # with a C-ordered matrix of `dtype`, as a new array
    order: int
    dtype: np.dtype
    cycles: float  # for one vector
    block: int = 16  # the vectors to take at once
    noise: float = 0.0  # for the operator B'B, the rounding error of a product with B


def suits_lanczos(order: int, k: int) -> bool:
    """Whether the basis would stay well short of the whole space."""
    return order >= 7 * k + 200


def dense_eigenpairs(matrix: np.ndarray, k: int, tol: float = 0.0) -> Eigenpairs:
    """Of a float64 matrix: by Lanczos if that converges before it has cost as much as LAPACK would."""
    order = len(matrix)
    if k and order > _QUICK_ORDER and suits_lanczos(order, k):
        block, steps = (4, order // 6) if order < _CACHED_ORDER else (8, order // 20)
        operator = Symmetric(lambda v: product(matrix, v), order, FLOAT64, order * order / 6, block)
        found = lanczos(operator, k, tol, np.random.default_rng(0), steps=steps)
        if found.converged:
            return found
    with lapack_threads(order) if order > _UNTHREADED_ORDER else contextlib.nullcontext():
        return Eigenpairs(*_largest(matrix, k))


def _largest(matrix: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """By LAPACK, from the upper triangle."""
    order = len(matrix)
    if 0 < 8 * k < order:
        values, vectors = linalg.eigh(matrix.T, subset_by_index=(order - k, order - 1), check_finite=False)
        if len(values) == k:  # bisection can come back short from a cluster of equal values
            return values[::-1], vectors[:, ::-1]
    values, vectors = np.linalg.eigh(matrix, "U")
    return values[::-1][:k], vectors[:, ::-1][:, :k]


def lanczos(
    a: Symmetric,
    k: int,
    tol: float,
    rng: np.random.Generator,
    locked: np.ndarray | None = None,
    steps: int | None = None,
) -> Eigenpairs:
    """The `k` largest eigenpairs of `a` in the complement of the orthonormal rows `locked`.

    Pair i has converged when its residual is below ``tol sqrt(theta_i theta_k)``, or at the level of rounding.
    """
    locked = np.empty((0, a.order), a.dtype) if locked is None else locked
    block, widest = a.block, min(k, (a.order - len(locked) - k) // 4)
    with single_blas_thread():
        while True:
            found = _iterate(a, k, tol, rng, locked, block, steps or _MOST_STEPS)
            # A block finds no more copies of a repeated eigenvalue than it has vectors.
            values, eps = found.values, float(np.finfo(a.dtype).eps)
            close = np.maximum(max(tol, 100 * eps) * np.abs(values), 4 * eps * abs(values[0]) + a.noise**2)
            if block >= widest or not found.converged:
                return found
            first, last, close = values[: k - block + 1], values[block - 1 :], close[block - 1 :]
            if not ((first - last <= close) & (last - values[-1] > close)).any():
                return found
            block = min(4 * block, widest)


def _iterate(
    a: Symmetric, k: int, tol: float, rng: np.random.Generator, locked: np.ndarray, b: int, steps: int
) -> Eigenpairs:
    held, eps = len(locked), float(np.finfo(a.dtype).eps)
    room = min(max(5 * k, k + 20 * b), max(2 * k + 6 * b, (1 << 26) // a.order), a.order - held - b)
    require_memory((held + room) * a.order * a.dtype.itemsize // 8, f"The basis for {k} vectors of length {a.order}")
    whole, t = np.empty((held + room, a.order), a.dtype), np.zeros((room, room))
    whole[:held], basis = locked, whole[held:]
    block = _next_block(locked, rng.random((a.order, b), a.dtype) - a.dtype.type(0.5), 1.0, rng)[0]
    m = recent = checked = step = unsettled = 0
    spent, blur, earlier, gap, resume = 0.0, 0.0, (-math.inf, 0), 0.0, 0.0
    while True:
        transpose_into(block, basis[m : m + b])
        m, step, w = m + b, step + 1, a.times(block)
        if held:
            _remove(locked, w)
        block, r, t[:m, m - b : m] = _extend(whole[: held + m], held, recent, w, rng)
        older, recent, full = recent, m - b, m + b > room
        spent += _STEP_CYCLES + b * (a.cycles + a.order * m / 2)
        # A check costs an eigendecomposition of T, and a step seldom settles more than half a block of pairs.
        checks = 2 * spent / (m * m * (300 + m))
        due = checks > 10 or (step >= resume and 2 * unsettled <= m - checked and (checks > 1 or m > 1.15 * checked))
        if m < k or not (full or step >= steps or (due and m >= k + b)):
            continue
        if older:
            # Only the operator's own rounding reaches the older blocks, which therefore show how large it is.
            blur = float(np.linalg.norm(t[:older, m - b : m], axis=0).max()) * math.sqrt(a.order / older)
        keep = min(k + (room - k) // 3, m) if full else k
        theta, y = _largest(t[:m, :m], min(m, max(keep, k + b)) if tol >= ROUGH else keep)
        residual, peak = np.linalg.norm(r @ y[m - b :, :k], axis=0), float(np.abs(t[:m, :m]).max())
        floor = max(4 * eps * peak, a.noise * math.sqrt(peak), 2 * blur if (step + 1) * b > room else 0)
        size = np.abs(theta[:k])
        limit = np.maximum(tol * np.sqrt(size) * math.sqrt(size[-1]), floor)
        unsettled = int(np.count_nonzero(residual > limit))
        converged, total = unsettled == 0, float(theta[:k].sum())
        if converged and tol >= ROUGH:
            # So large a residual does not vouch for the sum. Its error is about residual^2 / gap where there is a
            # gap, and in a dense cluster about what is left of a gain that falls off as 1 / step^2.
            apart = theta[k - 1] - theta[-1] > 10 * tol * size[-1]
            by_gaps = (residual**2 / (theta[:k] - theta[-1])).sum() if apart else math.inf
            by_gain = (total - earlier[0]) * step / (step - earlier[1]) / 2
            converged = min(by_gaps, by_gain) <= 2 * tol * tol * size.sum() or residual.max() <= floor
        if converged or step >= steps:
            return Eigenpairs(theta[:k], product(basis[:m].T, y[:, :k]), bool(converged))
        # The next check waits for most of the steps that the residuals need at their present pace.
        last, gap = gap, math.log(float(residual.max()) / (float(limit.max()) or 1) + 1)
        pace = (last - gap) / (step - earlier[1]) if last else _BRISK_PACE
        resume = step + (min(step / 2 + 3, 0.7 * gap / pace) if pace > 0 else 0)
        if full:
            basis[:keep] = product(y[:, :keep].T.astype(a.dtype), basis[:m])
            m, recent = keep, 0
            t[:m, :m] = np.diag(theta[:keep])
        checked, spent, earlier = m, 0.0, (total, step)


def _times(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A small product is left to BLAS, which is held to one thread here and costs less to call."""
    return a @ b if a.size * b.shape[1] < _SMALL_PRODUCT else product(a, b)


def _remove(rows: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Take the span of the orthonormal `rows` out of the columns of `w`, and return the coefficients."""
    coefficients = _times(rows, w)
    w -= _times(rows.T, coefficients)
    return coefficients.astype(FLOAT64, copy=False)


def _extend(
    rows: np.ndarray, held: int, recent: int, w: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Like `_next_block`, with C only for the basis, which follows the `held` rows.

    The recurrence, which starts at the basis's row `recent`, goes first. So one pass against all the rows has only
    rounding errors to take out.
    """
    m, b = len(rows), w.shape[1]
    if rows.size * b < _SMALL_PRODUCT // 4:
        new, out = w.T.copy(), np.zeros((m + b, b))
        if extend_basis(rows, held + recent, new, _LEAST_KEPT[w.dtype], out):
            return new.T.copy(), out[m:], out[held:m]
    near = _remove(rows[held + recent :], w)
    block, r, rest = _next_block(rows, w, float(np.linalg.norm(near)), rng)
    rest[held + recent :] += near
    return block, r, rest[held:]


def _next_block(
    rows: np.ndarray, w: np.ndarray, size: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """B, R and C with ``w = B R + rows' C`` and B orthonormal, up to the rounding of numbers of this `size`."""
    eps, b = float(np.finfo(w.dtype).eps), w.shape[1]
    r, total, fresh = np.eye(b), np.zeros((len(rows), b)), True
    if not 1e-4 < size < 1e4 and (size := max(size, float(np.abs(w).max()))) > 1e-30 * eps:
        w, r, size = w / w.dtype.type(size), r * size, 1.0
    while True:
        removed = _remove(rows, w)
        total += removed @ r
        squares, turn, failed = linalg.lapack.dsyevd(_times(w.T, w))
        if failed or not math.isfinite(squares[-1]):
            raise ValueError(f"X is too large: its products overflow {w.dtype}. Scale it down.")
        if fresh and squares[0] <= eps * max(eps * size**2 * 1e4, squares[-1]):
            # The Krylov space may have closed. Noise of the size of the rounding errors opens new directions.
            noise = eps * max(size, math.sqrt(abs(squares[-1]))) / math.sqrt(len(w))
            if noise < 1e-6 * eps / math.sqrt(len(w)):
                w[...], r, noise = 0, 0 * r, 1.0
            w += (rng.random(w.shape, w.dtype) - w.dtype.type(0.5)) * w.dtype.type(noise)
            fresh = False
            continue
        done = squares[0] > max(squares[-1] / 100, float(np.square(removed).sum()))
        lengths = np.sqrt(np.maximum(squares, eps * squares[-1]))
        w, r, fresh = _times(w, (turn / lengths).astype(w.dtype)), (lengths[:, None] * turn.T) @ r, False
        if done:
            return w, r, total
