"""Statistics of the columns of a matrix."""

import numpy as np

from fastla._runtime.jit import njit
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.pack import ceil_div
from fastla.kernels.simd import convert, fma, gather, lanes, load_first, minimum, store_first

_HEIGHT = 16  # rows summed in registers


@parallel
def _sums(task: int, worker: int, x: Mat, chunk: int, origin: Ptr, weights: Ptr, weighted: bool, out: Mat) -> None:
    first, second = out[2 * task], out[2 * task + 1]
    last = minimum((task + 1) * chunk, x.rows)
    for top in range(task * chunk, last, _HEIGHT):
        for j in range(0, x.cols, lanes(x)):
            used = x.cols - j
            zero = load_first(origin + j, used, x)
            sums, squares = load_first(first + j, used, x), load_first(second + j, used, x)
            for i in range(top, minimum(top + _HEIGHT, last)):
                value = convert(gather(x[i] + j * x.cs, x.cs, used, 1), np.float64) - zero
                scaled = value * weights[i] if weighted else value
                sums, squares = sums + scaled, fma(scaled, value, squares)
            store_first(first + j, sums, used)
            store_first(second + j, squares, used)


@njit
def column_sums(team: Ptr, x: Mat, chunk: int, origin: Ptr, weights: Ptr, weighted: bool, out: Mat) -> None:
    """For each `chunk` rows, add the weighted sums of ``x - origin`` and of its square to two float64 rows of `out`."""
    _sums(team, ceil_div(x.rows, chunk), x, chunk, origin, weights, weighted, out)
