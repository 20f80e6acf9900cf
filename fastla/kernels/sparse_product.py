"""The product of a sparse matrix and a dense one of few columns."""

from fastla._runtime.jit import njit
from fastla._runtime.machine import BLOCK_BYTES, LINE_BYTES, VECTOR_BYTES
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, block
from fastla.kernels.simd import Vec, fma, lanes, load, prefetch, splat, store_first
from fastla.kernels.sparse import Csr

_AHEAD = 24  # entries between the prefetch of a row of B and its use
_NEAR_LINES = BLOCK_BYTES // LINE_BYTES  # a B this small needs none


@njit
def _strip(x: Csr, first: int, last: int, b: Mat, c: Mat, zero: Vec, more: bool) -> None:
    """As many columns of C as `zero` has lanes, and with `more` one register more. Two sums a row hide latency."""
    data, indices, width, line = x.data, x.indices, lanes(zero), LINE_BYTES * lanes(b) // VECTOR_BYTES
    limit = x.indptr[x.rows] - _AHEAD - 1 if b.rows * b.rs > _NEAR_LINES * line else 0
    for i in range(first, last):
        even, odd, extra = zero, zero, splat(b, 0, 1)
        at, end = x.indptr[i], x.indptr[i + 1]
        while at + 1 < end:
            if at < limit:
                for offset in range(0, width + more, line):
                    prefetch(b[indices[at + _AHEAD]] + offset)
                    prefetch(b[indices[at + _AHEAD + 1]] + offset)
            one, two = b[indices[at]], b[indices[at + 1]]
            even, odd = fma(load(one, zero), data[at], even), fma(load(two, zero), data[at + 1], odd)
            if more:
                extra += fma(load(one + width, 1), data[at], load(two + width, 1) * data[at + 1])
            at += 2
        if at < end:
            even = fma(load(b[indices[at]], zero), data[at], even)
            extra = fma(load(b[indices[at]] + width, 1), data[at], extra) if more else extra
        store_first(c[i], even + odd, c.cols)
        if more:
            store_first(c[i] + width, extra, c.cols - width)


@parallel
def _rows(task: int, worker: int, x: Csr, bounds: Ptr, b: Mat, c: Mat) -> None:
    first, last, step = bounds[task], bounds[task + 1], lanes(b)
    j = 0
    while j < c.cols:
        right, out = block(b, 0, j, b.rows, b.cols), block(c, 0, j, c.rows, c.cols)
        left = (out.cols + step - 1) // step  # registers
        if left == 1:
            _strip(x, first, last, right, out, splat(b, 0, 1), False)
        elif left <= 3:
            _strip(x, first, last, right, out, splat(b, 0, 2), left == 3)
        else:
            _strip(x, first, last, right, out, splat(b, 0, 4), left == 5)
        j += (5 if left == 5 else 4) * step


@njit
def sparse_product(team: Ptr, x: Csr, tasks: int, bounds: Ptr, b: Mat, c: Mat) -> None:
    """C = X B. Task t takes rows ``bounds[t]:bounds[t + 1]``. Rows of B and C are contiguous, and B's whole vectors."""
    _rows(team, tasks, x, bounds, b, c)
