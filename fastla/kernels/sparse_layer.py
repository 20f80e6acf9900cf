"""The product of a layer whose input is mostly zeros, and the transpose that its gradient needs."""

from fastla._runtime.jit import njit
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, block
from fastla.kernels.activation import Epilogue, finish
from fastla.kernels.pack import ceil_div
from fastla.kernels.simd import fma, lanes, load, load_first, minimum, splat, store, store_first
from fastla.kernels.sparse import Csr

_HEIGHT = 16  # rows in a task
WIDE = 8  # vectors of a row of C that are summed in registers


@njit
def sparse_rows(x: Csr, index: Ptr | None, top: int, b: Mat, c: Mat, add: bool) -> None:
    """C = X B or C += X B for the rows of X from `top` on, or given `index`, for rows ``index[top:]``."""
    j = 0
    while j < c.cols:
        used = c.cols - j
        for i in range(c.rows):
            row = top + i if index is None else index[top + i]
            start, stop, out = x.indptr[row], x.indptr[row + 1], c[i] + j
            if used >= WIDE * lanes(c):
                wide = load(out, WIDE) if add else splat(c, 0, WIDE)
                for at in range(start, stop):
                    wide = fma(load(b[x.indices[at]] + j, WIDE), x.data[at], wide)
                store(out, wide)
            else:
                edge = load_first(out, used if add else 0, 4)
                for at in range(start, stop):
                    edge = fma(load_first(b[x.indices[at]] + j, used, 4), x.data[at], edge)
                store_first(out, edge, used)
        j += (WIDE if used >= WIDE * lanes(c) else 4) * lanes(c)


@parallel
def _sparse_block(task: int, worker: int, x: Csr, b: Mat, c: Mat, height: int, add: bool, e: Epilogue) -> None:
    out = block(c, task * height, 0, height, c.cols)
    sparse_rows(x, None, task * height, b, out, add)
    finish(out, task * height, 0, e)


@njit
def sparse_layer_product(team: Ptr, x: Csr, b: Mat, c: Mat, add: bool, e: Epilogue) -> None:
    """C = X B or C += X B, and then the epilogue. Rows of B and C are contiguous."""
    height = _HEIGHT * minimum(ceil_div(c.rows, 16 * _HEIGHT), 8)
    _sparse_block(team, ceil_div(c.rows, height), x, b, c, height, add, e)


@njit
def transpose_rows(x: Csr, index: Ptr, count: int, out: Csr) -> None:
    """Write the transpose of rows ``index[:count]``, by a counting sort. `out` has one spare place in `indptr`."""
    for j in range(x.cols + 2):
        out.indptr[j] = 0
    for i in range(count):
        for at in range(x.indptr[index[i]], x.indptr[index[i] + 1]):
            out.indptr[x.indices[at] + 2] += 1
    for j in range(x.cols):
        out.indptr[j + 2] += out.indptr[j + 1]
    for i in range(count):
        for at in range(x.indptr[index[i]], x.indptr[index[i] + 1]):
            end = out.indptr + (x.indices[at] + 1)
            place = end[0]
            out.data[place], out.indices[place], end[0] = x.data[at], i, place + 1
