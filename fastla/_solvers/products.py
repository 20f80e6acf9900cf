"""Plans for matrix products and Gram matrices of checked float32 or float64 arrays."""

import functools
import math
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastla._runtime.machine import KC, LINE_BYTES, MACHINE, MR, NV, VECTOR_BYTES
from fastla._runtime.team import launch, threads_for
from fastla.kernels.centring import MEAN, OFFSET, ORIGIN, VARIANCE, column_statistics, remove_rounding
from fastla.kernels.gram import Rows, add_partials, gram_workspace_size, mirror, partial_grams
from fastla.kernels.matmul import (
    DOTS,
    ROWS,
    SMALL,
    TILES,
    add_chunks,
    multiply_batch,
    multiply_small,
    rows_workspace_size,
)
from fastla.kernels.product import FAR_BYTES, NEAR_BYTES, PANEL_DEPTH, SHORT, STREAMS, workspace_size
from fastla.kernels.thin import SPAN, THIN, multiply_thin

Shape = tuple[int, ...]

_NONE = np.empty(0)
_NO_ROWS, _NO_COLUMNS = np.empty(0, np.int64), np.empty((0, 0))
_CHUNK = 4096  # terms summed in the input's precision; such sums are added in float64
LONG_SUM = 1 << 18  # terms beyond which a product keeps its digits by such chunks, even at the cost of more launches
_SPLIT_CELLS = 1 << 14  # an output this small is too little to share among threads, so the sums are split
_PARTIAL_BYTES = 4 << 20
_TASK_CYCLES = 40_000  # the least work that repays a chunk of its own
_MANY, _TALL = 16, 2048  # items of a batch, or rows of A, that repay compiling the routine for a small B
_EAGER = 1.5  # a second core also brings a second cache, so it pays sooner than the cycles say
_FEW = 256  # the most rows of A that meet an unpacked B
_LARGE, _MOST_KEPT = 1 << 13, 4 << 20  # elements from which scratch is kept between calls, and its most bytes
_ACROSS, _DOWN = -1, -2  # the methods of `multiply_thin`
_kept = threading.local()


def workspace(workers: int, space: int, dtype: np.dtype) -> np.ndarray:
    """Unset scratch with a row for each worker, which is this thread's until its next call.

    If it were freed along with a result of like size, the C library would return both to the system, and faulting
    their pages in again can take longer than the product.
    """
    size = workers * space * dtype.itemsize
    if space < _LARGE or size > _MOST_KEPT:
        return np.empty((workers, space), dtype)
    if len(getattr(_kept, "bytes", ())) < size:
        _kept.bytes = np.empty(-(-size // 8) * 8, np.uint8)
    return np.ndarray((workers, space), dtype, _kept.bytes, len(_kept.bytes) - size)


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that start on a cache line."""
    size = math.prod(shape)
    space = np.zeros(size + LINE_BYTES, dtype)
    return space[-space.ctypes.data % LINE_BYTES // dtype.itemsize :][:size].reshape(shape)


class Plan(NamedTuple):
    """How to compute a product. It depends on shapes and strides alone, so the thread count changes no bit."""

    method: int
    turn: bool  # whether to compute C' = B' A'
    cycles: float
    space: int  # elements of scratch for each worker
    axes: np.ndarray  # as `multiply_batch` takes them
    chunk: int  # if not 0, the sums are taken in pieces of this length, as a batch


def multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    """Set `c` to ``a @ b``. The three have one dtype and batch shape, and no empty axis.

    `c` shares no memory with the others, and is contiguous along one of its last two axes.
    """
    if c.ndim > 2 and a.shape[-1] > LONG_SUM:
        for operands in zip(a, b, c, strict=True):
            multiply(*operands)
        return None
    method, turn, cycles, space, axes, chunk = _plan(c.shape, a.shape[-1], a.strides, b.strides, c.strides, c.itemsize)
    if batched := c.ndim > 2:
        first = (0,) * (c.ndim - 2)
        a, b, c = a[first], b[first], c[first]
    if turn:
        a, b, c = b.T, a.T, c.T
    threads = threads_for(cycles)
    if method == _ACROSS:
        return launch(multiply_thin, threads, a, np.ascontiguousarray(b), c, False)
    if method == _DOWN:
        partials = np.empty((-(-len(b) // SPAN), b.shape[1]), c.dtype)
        launch(multiply_thin, threads, b, a, partials, True)
        return add_chunks(partials, c)
    if method == SMALL:
        return launch(multiply_small, threads, a, b if batched else np.ascontiguousarray(b), c, axes)
    if method == DOTS and b.strides[0] != b.itemsize and not batched:
        b = b.copy("F")
    scratch = workspace(threads, space, c.dtype)
    if not chunk:
        return launch(multiply_batch, threads, method, a, b, c, axes, 0, scratch)
    partials = np.empty((axes[0, 0] * len(c), c.shape[1]), c.dtype)
    launch(multiply_batch, threads, method, a, b, partials[: len(c)], axes, chunk, scratch)
    add_chunks(partials, c)


def is_tiled(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> bool:
    """Whether `multiply` would take these by `multiply_tiles`, in one pass over the depth."""
    way = _plan(c.shape, a.shape[-1], a.strides, b.strides, c.strides, c.itemsize)
    return way.method == TILES and not way.chunk


@functools.lru_cache(maxsize=256)
def _plan(shape: Shape, k: int, a: Shape, b: Shape, c: Shape, size: int) -> Plan:
    """The quickest way to a product, from the shape of C, the depth, the three sets of strides and the item size."""
    *batch, m, n = shape
    for turn, view in enumerate([] if batch else [(m, n, a, b, c), (n, m, b[::-1], a[::-1], c[::-1])]):
        if (thin := _thin_method(*view, k, size)) is not None:
            return Plan(thin, bool(turn), max(m, n, k) * size / 4, 0, _NO_ROWS, 0)
    # Whether each matrix is contiguous down its columns, and along its rows.
    left, right, out = (
        (x[-2] == size or rows == 1, x[-1] == size or columns == 1)
        for x, rows, columns in ((a, m, k), (b, k, n), (c, m, n))
    )
    items, chunk = math.prod(batch), 0
    if not batch and k > 2 * _CHUNK and m * n <= _SPLIT_CELLS:
        chunk = max(_CHUNK // 2, k // max(64, _PARTIAL_BYTES // (m * n * size)))
        items, k, out = -(-k // chunk), chunk, (True, True)
    ways = [
        (cycles, turn, method)
        for turn, view in enumerate([(m, n, left, right, out), (n, m, right[::-1], left[::-1], out[::-1])])
        for method, cycles in _costs(*view, k, size, 0 if chunk or not batch else items)
    ]
    cycles, turn, method = min(ways)
    if turn:
        m, n, a, b = n, m, b, a
    axes = [[length, a[i] // size, b[i] // size, c[i] // size] for i, length in enumerate(batch)]
    axes = axes or [[items, 0, 0, m * n]]
    space = workspace_size(n, k, size) if method == TILES else rows_workspace_size(m, n, size) if method == ROWS else 0
    return Plan(method, bool(turn), _EAGER * items * cycles, space, np.array(axes[::-1], np.int64), chunk)


def _thin_method(m: int, n: int, a: Shape, b: Shape, c: Shape, k: int, size: int) -> int | None:
    """Which product of `multiply_thin` this is, if any."""
    if n == 1 and m >= _TALL and 2 <= k <= THIN and a == (k * size, size) and c[0] == size:
        return _ACROSS
    return _DOWN if m == 1 and k >= _TALL and 2 <= n <= THIN and b == (n * size, size) and a[1] == size else None


def _costs(m: int, n: int, a: Shape, b: Shape, c: Shape, k: int, size: int, items: int) -> Iterator[tuple[int, float]]:
    """Each routine that can take one product, with roughly its cycles. `items` is 0 unless there is a batch.

    A core does two vector multiply-adds a cycle. The other terms are measured costs of stores, packing and memory.
    """
    step = VECTOR_BYTES // size
    vectors, strips, moving = -(-n // step), -(-m // MR), (m * k + k * n + m * n) * size / 40
    sums = k * strips * (MR * vectors / 2 + vectors % 2)  # a tile that is one vector wide waits for its own sums
    edge = 0 if n % step == 0 else 1 if MACHINE.masked_store else 3 + n % step
    if c[1]:
        packing = 3 * k * vectors if b[1] else 5 * n * -(-k // step) if b[0] else 2.5 * n * k
        packing += 0 if a[1] else m * k * (0.75 if m * min(k, KC) * size > FAR_BYTES else 0.25)
        yield TILES, 250 + moving + packing + sums + -(-k // KC) * (32 * strips + m * (vectors + edge))
    if b[1] and m <= _FEW:
        if m <= 2 or vectors >= NV:  # these have lower tiles
            sums = (m + m % 2) * k * (vectors + -vectors % 4 if m <= 2 else vectors + vectors % 2) / 2
        blocks = -(-k // max(PANEL_DEPTH, NEAR_BYTES // (4 * n * size)))
        turning = 0 if c[1] else n * min(m, 3 * -(-m // step))
        yield ROWS, 250 + moving + 1.05 * sums + blocks * m * (2 * vectors + edge) + turning
    if a[1] and (b[0] or not items) and n <= m:
        near = (n + 4) * k * size <= NEAR_BYTES * 4 // 3
        each = 4 * k if k < SHORT else (2 if near else 3) * -(-k // step) + 12  # for four dot products
        yield DOTS, 100 + moving + -(-m // 4) * n * each + (0 if b[0] else 2 * k * n)
    narrow = n * k * size <= NEAR_BYTES // 2 and vectors <= 3 and c[1]
    streams = k <= 2 * STREAMS or m * k * size <= NEAR_BYTES // 2 or (items and a[1])
    if narrow and streams and ((items >= _MANY and b[1]) if items else m >= _TALL):
        yield SMALL, 20 + moving + -(-m // 4) * vectors * (2.25 * k + (14 if edge else 3))


def column_moments(x: np.ndarray, weights: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's weighted mean, as an origin plus a small offset, and its variance, all in float64.

    The origin is the heaviest row, so columns far from zero keep their digits. NaN and infinity in X propagate.
    """
    statistics = _column_statistics(x, weights)[0]
    return statistics[ORIGIN], statistics[OFFSET], statistics[VARIANCE]


def _column_statistics(x: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, float]:
    (n, p), weighted = x.shape, weights is not None
    chunk = max(KC, -(-n // 64))
    sums, out = np.zeros((-(-n // chunk) * 2, p)), np.zeros((4, p))
    return out, launch(
        column_statistics, threads_for(x.size), x, chunk, weights if weighted else _NONE, weighted, sums, out
    )


def centred_gram(x: np.ndarray, out: np.ndarray, weights: np.ndarray | None) -> bool:
    """`gram_matrix` about the weighted mean of each column."""
    statistics, total = _column_statistics(x, weights)
    finite = gram_matrix(x, out, statistics[MEAN], weights)
    remove_rounding(out, statistics, math.sqrt(total))
    return finite


def gram_matrix(
    x: np.ndarray,
    out: np.ndarray,
    shift: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    *,
    y: np.ndarray | None = None,
    rows: np.ndarray | None = None,
    dtype: np.dtype | None = None,
) -> bool:
    """Set the C-ordered `out` to Z'WZ, where Z is ``[x, y] - shift`` and W has `weights` on its diagonal.

    If `out` has one more row and column than that, Z ends in a column of ones. `y` is a float64 matrix. Given the
    int64 `rows`, only those rows of x, y and `weights` count. Products are in `dtype`, by default that of `x`; sums
    over chunks of rows are added in float64, in order. Returns whether the diagonal is finite.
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
    row_cycles = 16 + p * (p / (4 * VECTOR_BYTES) + 1 / 4) * size
    threads = threads_for(_EAGER * n * row_cycles)
    scratch = workspace(threads, gram_workspace_size(n, p, size), dtype)
    longest = _CHUNK if p * p > _SPLIT_CELLS else min(_CHUNK, max(KC, n // 16, int(_TASK_CYCLES / row_cycles)))
    if out.dtype == dtype and (n <= longest or (size == 8 and out.nbytes > 2 * _PARTIAL_BYTES)):
        launch(partial_grams, threads, z, 0, n, n, out, scratch)
        return launch(mirror, threads_for(p * p), out)
    # An even number of equal chunks. A worker with a chunk to itself packs each row once, not once for every strip.
    chunk = n if n <= longest else -(-n // (2 * -(-n // (2 * longest))))
    each = max(_PARTIAL_BYTES // (p * p * size * threads), p * p * size <= 2 * _PARTIAL_BYTES)
    slots = min(-(-n // chunk), max(each * threads, -(-threads * KC // p)))
    partials, total = np.empty((slots * p, p), dtype), out if out.dtype == np.float64 else np.empty((p, p))
    for start in range(0, n, slots * chunk):
        stop = min(start + slots * chunk, n)
        filled = partials[: -(-(stop - start) // chunk) * p]
        launch(partial_grams, threads, z, start, stop, chunk, filled, scratch)
        launch(add_partials, threads_for(filled.size), filled, total, start > 0)
    if total is not out:
        with np.errstate(all="ignore"):
            out[...] = total
    return launch(mirror, threads_for(p * p), out)
