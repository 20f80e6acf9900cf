"""Statistics of the columns of a matrix."""

import numpy as np

from fastla._runtime.jit import njit
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.pack import ceil_div
from fastla.kernels.simd import convert, fma, gather, lanes, load_first, minimum, prefetch, store_first
from fastla.kernels.sparse import Csr

_HEIGHT = 16  # rows summed in registers, if they are contiguous
_WIDTH = 1024  # columns in a task


@parallel
def _sums(task: int, worker: int, x: Mat, chunk: int, origin: Ptr, weights: Ptr, weighted: bool, out: Mat) -> None:
    slot, left = task // ceil_div(x.cols, _WIDTH), task % ceil_div(x.cols, _WIDTH) * _WIDTH
    first, second, height = out[2 * slot], out[2 * slot + 1], _HEIGHT if x.cs == 1 else chunk
    last, ahead = minimum((slot + 1) * chunk, x.rows), _HEIGHT * x.rs
    for top in range(slot * chunk, last, height):
        for j in range(left, minimum(left + _WIDTH, x.cols), lanes(x)):
            used = x.cols - j
            zero = load_first(origin + j, used, x)
            sums, squares = load_first(first + j, used, x), load_first(second + j, used, x)
            for i in range(top, minimum(top + height, last)):
                prefetch(x[i] + (j * x.cs + ahead))
                value = convert(gather(x[i] + j * x.cs, x.cs, used, 1), np.float64) - zero
                scaled = value * weights[i] if weighted else value
                sums, squares = sums + scaled, fma(scaled, value, squares)
            store_first(first + j, sums, used)
            store_first(second + j, squares, used)


@njit
def column_sums(team: Ptr, x: Mat, chunk: int, origin: Ptr, weights: Ptr, weighted: bool, out: Mat) -> None:
    """For each `chunk` rows, add the weighted sums of ``x - origin`` and of its square to two float64 rows of `out`."""
    _sums(team, ceil_div(x.rows, chunk) * ceil_div(x.cols, _WIDTH), x, chunk, origin, weights, weighted, out)


@njit
def sparse_sums(x: Csr, by_rows: bool, weights: Ptr, out: Mat) -> None:
    """Add the weighted sum of each column, and of its squares, to its row of `out`. Unless `by_rows`, x is X'."""
    for line in range(x.rows):
        for at in range(x.indptr[line], x.indptr[line + 1]):
            value, other = convert(x.data[at], np.float64), x.indices[at]
            sums, scaled = out[other if by_rows else line], value * weights[line if by_rows else other]
            sums[0] += scaled
            sums[1] += scaled * value
