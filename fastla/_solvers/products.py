"""Plans for matrix products and Gram matrices of checked float32 or float64 arrays."""

import functools
import math

import numpy as np

from fastla._runtime.machine import KC, MR, NV, VECTOR_BYTES
from fastla._runtime.team import launch, threads_for
from fastla.kernels.columns import column_sums
from fastla.kernels.gram import Rows, add_partials, gram_workspace_size, mirror, partial_grams
from fastla.kernels.matmul import DOTS, ROWS, SMALL, TILES, multiply_batch, multiply_small
from fastla.kernels.product import workspace_size

Shape = tuple[int, ...]

_CHUNKS, _TURNED = -1, -2  # methods beside the kernels': the sums in pieces, and by way of a transposed copy of C
_NONE = np.empty(0)
_NO_ROWS, _NO_COLUMNS = np.empty(0, np.int64), np.empty((0, 0))
_CHUNK = 4096  # terms summed in the input's precision; such sums are added in float64
_SPLIT_CELLS = 1 << 14  # an output this small is too little to share among threads, so the sums are split
_PARTIAL_BYTES = 4 << 20
_SMALL_BYTES = 12 << 10  # a narrow B of this size has a routine of its own,
_MANY, _TALL = 16, 2048  # for a batch of this many items or an A of this many rows
_STREAMS = 32  # columns of a tall A that the prefetcher follows at once


def multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    """Set `c` to ``a @ b``. The three have one dtype and batch shape, and no empty axis.

    `c` shares no memory with the others, and is contiguous along one of its last two axes.
    """
    method, turn, cycles, space, axes = _plan(c.shape, a.shape[-1], a.strides, b.strides, c.strides, c.itemsize)
    if method == _CHUNKS:
        return _multiply_in_chunks(a, b, c)
    if method == _TURNED:
        narrow = np.empty(c.mT.shape, c.dtype).mT
        multiply(a, b, narrow)
        return np.copyto(c, narrow)
    if turn:
        a, b, c = b.mT, a.mT, c.mT
    if c.ndim > 2:
        first = (0,) * (c.ndim - 2)
        a, b, c = a[first], b[first], c[first]
    elif method == DOTS:
        b = np.asfortranarray(b)
    elif method == SMALL:
        b = np.ascontiguousarray(b)
    threads = threads_for(cycles)
    if method == SMALL:
        return launch(multiply_small, threads, a, b, c, axes)
    launch(multiply_batch, threads, method, a, b, c, axes, np.empty((threads, space), c.dtype))


@functools.lru_cache(maxsize=256)
def _plan(shape: Shape, k: int, a: Shape, b: Shape, c: Shape, size: int) -> tuple[int, bool, float, int, np.ndarray]:
    """From the shape of C, the depth and the strides: what `_choose` says, the cycles, the scratch and the batch."""
    *batch, m, n = shape
    method, turn = _choose(batch, m, n, k, a, b, c, size)
    if not batch and k > 2 * _CHUNK and m * n <= _SPLIT_CELLS:
        method = _CHUNKS
    elif turn and method != DOTS and c[-2] != size and m > 1:
        method = _TURNED
    if turn:
        a, b, m, n = b, a, n, m
    axes = [[length, a[i] // size, b[i] // size, c[i] // size] for i, length in enumerate(batch)] or [[1, 0, 0, 0]]
    vectors = n * size / VECTOR_BYTES if method == DOTS else math.ceil(n * size / VECTOR_BYTES)
    cycles = math.prod(batch) * (100 + m * k * vectors / 2 + (m * k + k * n + 2 * m * n) * size / 16)
    return method, turn, cycles, workspace_size(n, k, size) if method == TILES else 0, np.array(axes[::-1], np.int64)


def _choose(batch: list[int], m: int, n: int, k: int, a: Shape, b: Shape, c: Shape, size: int) -> tuple[int, bool]:
    """The routine for these shapes and strides, and whether it computes the transposed product."""
    (a_down, a_along), (b_down, b_along), (c_down, c_along) = a[-2:], b[-2:], c[-2:]
    few = 1 if k < 64 or batch else min(k // 16, VECTOR_BYTES // size, 8)
    if n <= few and n <= m and a_along == size and (b_down == size or not batch):
        return DOTS, False
    if m <= few and b_down == size and (a_along == size or not batch):
        return DOTS, True
    by_rows, by_columns = c_along == size or n == 1, c_down == size or m == 1
    narrow = n * size <= 3 * VECTOR_BYTES and by_rows
    if narrow and n * k * size <= _SMALL_BYTES and (a_along == size or k <= _STREAMS or m * k * size <= _SMALL_BYTES):
        many = math.prod(batch) >= _MANY and b_along == size
        if many or (not batch and m >= _TALL and n > 1):
            return SMALL, False
    if m <= 2 * MR and m <= n and b_along == size and by_rows:
        return ROWS, False
    if n <= 2 * MR and a_down == size and (by_columns or (k > 8 * n and m > 8 * n)):
        return ROWS, True
    if n * size <= NV * VECTOR_BYTES and a_down == size and k > 8 * n and m > 8 * n:
        return TILES, True
    return TILES, not by_rows or (by_columns and m > n)


def _multiply_in_chunks(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    """A small product of long sums, as a batch of shorter ones."""
    (m, n), k = c.shape, a.shape[1]
    chunk = max(_CHUNK // 2, k // max(64, _PARTIAL_BYTES // c.nbytes))
    count, rest = divmod(k, chunk)
    partials = np.empty((count + bool(rest), m, n), c.dtype)
    left = a[:, : k - rest].reshape(m, count, chunk).swapaxes(0, 1)
    multiply(left, b[: k - rest].reshape(count, chunk, n), partials[:count])
    if rest:
        multiply(a[None, :, k - rest :], b[None, k - rest :], partials[count:])
    with np.errstate(all="ignore"):
        c[...] = partials.sum(axis=0, dtype=np.float64)


def column_moments(x: np.ndarray, weights: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's weighted mean, as an origin plus a small offset, and its variance, all in float64.

    The origin is the heaviest row, so columns far from zero keep their digits. NaN and infinity in X propagate.
    """
    n, p = x.shape
    origin = x[0 if weights is None else weights.argmax()].astype(np.float64)
    chunk = max(KC, -(-n // 64))
    sums = np.zeros((-(-n // chunk), 2, p))
    threads = threads_for(x.size)
    weighted = weights is not None
    launch(column_sums, threads, x, chunk, origin, weights if weighted else _NONE, weighted, sums.reshape(-1, p))
    with np.errstate(all="ignore"):
        offset, square = sums.sum(axis=0) / (n if weights is None else weights.sum())
        return origin, offset, np.maximum(square - offset * offset, 0)


def gram_matrix(
    x: np.ndarray,
    out: np.ndarray,
    shift: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    *,
    y: np.ndarray | None = None,
    rows: np.ndarray | None = None,
    dtype: np.dtype | None = None,
) -> None:
    """Set the C-ordered `out` to Z'WZ, where Z is ``[x, y] - shift`` and W has `weights` on its diagonal.

    If `out` has one more row and column than that, Z ends in a column of ones. `y` is a float64 matrix. Given the
    int64 `rows`, only those rows of x, y and `weights` count. Products are in `dtype`, by default that of `x`; sums
    over chunks of rows are added in float64, in order.
    """
    n, p, dtype = len(x if rows is None else rows), len(out), dtype or x.dtype
    z = Rows(
        x,
        _NO_COLUMNS if y is None else y,
        np.zeros(p) if shift is None else shift.astype(np.float64, copy=False),
        _NO_ROWS if rows is None else rows,
        _NONE if weights is None else np.sqrt(weights),
        rows is not None,
        weights is not None,
    )
    size = dtype.itemsize
    threads = threads_for(n * p * (p / (4 * VECTOR_BYTES) + 1 / 8) * size)
    scratch = np.zeros((threads, gram_workspace_size(n, p, size)), dtype)
    chunk = _CHUNK if p * p > _SPLIT_CELLS else min(_CHUNK, max(KC, n // 16))
    if out.dtype == dtype and (n <= chunk or (size == 8 and out.nbytes > 2 * _PARTIAL_BYTES)):
        launch(partial_grams, threads, z, 0, n, n, out, scratch)
    else:
        slots = math.ceil(threads * KC / p)
        slots = min(math.ceil(n / chunk), max(_PARTIAL_BYTES // (p * p * size * threads) * threads, slots))
        partials, total = np.empty((slots * p, p), dtype), np.zeros((p, p))
        for start in range(0, n, slots * chunk):
            stop = min(start + slots * chunk, n)
            filled = partials[: math.ceil((stop - start) / chunk) * p]
            launch(partial_grams, threads, z, start, stop, chunk, filled, scratch)
            launch(add_partials, threads_for(filled.size), filled, total)
        with np.errstate(over="ignore"):
            out[...] = total
    launch(mirror, threads_for(p * p), out)
