"""The product of a sparse matrix and a dense one of few columns."""

from fastla._runtime.jit import njit
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, block
from fastla.kernels.simd import Vec, fma, lanes, load, splat, store_first
from fastla.kernels.sparse import Csr


@njit
def _strip(x: Csr, first: int, last: int, b: Mat, c: Mat, zero: Vec) -> None:
    """As many columns of C as `zero` has lanes. Two sums a row hide the latency of the additions."""
    data, indices = x.data, x.indices
    for i in range(first, last):
        even = odd = zero
        at, end = x.indptr[i], x.indptr[i + 1]
        while at + 1 < end:
            even = fma(load(b[indices[at]], zero), data[at], even)
            odd = fma(load(b[indices[at + 1]], zero), data[at + 1], odd)
            at += 2
        if at < end:
            even = fma(load(b[indices[at]], zero), data[at], even)
        store_first(c[i], even + odd, c.cols)


@parallel
def _rows(task: int, worker: int, x: Csr, bounds: Ptr, b: Mat, c: Mat) -> None:
    first, last, step = bounds[task], bounds[task + 1], lanes(b)
    j = 0
    while j < c.cols:
        right, out, left = block(b, 0, j, b.rows, b.cols), block(c, 0, j, c.rows, c.cols), c.cols - j
        if left <= step:
            _strip(x, first, last, right, out, splat(b, 0, 1))
        elif left <= 2 * step:
            _strip(x, first, last, right, out, splat(b, 0, 2))
        elif left <= 3 * step:
            _strip(x, first, last, right, out, splat(b, 0, 3))
        elif 4 * step < left <= 5 * step:
            _strip(x, first, last, right, out, splat(b, 0, 5))
            j += step
        else:
            _strip(x, first, last, right, out, splat(b, 0, 4))
        j += 4 * step


@njit
def sparse_product(team: Ptr, x: Csr, tasks: int, bounds: Ptr, b: Mat, c: Mat) -> None:
    """C = X B. Task t takes rows ``bounds[t]:bounds[t + 1]``. Rows of B and C are contiguous, and B's whole vectors."""
    _rows(team, tasks, x, bounds, b, c)
