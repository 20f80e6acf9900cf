"""Least-squares residuals and gradients in double-double arithmetic, with a row of X in each lane."""

import numpy as np

from fastla._runtime.jit import njit
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.pack import ceil_div
from fastla.kernels.simd import Vec, convert, gather, lanes, load, load_first, minimum, splat, store
from fastla.kernels.simd.exact import product_error


@njit(inline=True)
def _two_sum(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """``a + b`` rounded, and what the rounding took."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


@njit(inline=True)
def _add_product(high: Vec, low: Vec, a: Vec, b: Vec) -> tuple[Vec, Vec]:
    high, error = _two_sum(high, a * b)
    return high, low + (error + product_error(a, b))


@parallel
def _gradient(task: int, worker: int, x: Mat, chunk: int, shift: Ptr, coef: Ptr, y: Ptr, w: Ptr, out: Mat) -> None:
    step, p = lanes(coef), x.cols
    highs, lows = out[2 * task], out[2 * task + 1]
    for i in range(task * chunk, minimum((task + 1) * chunk, x.rows), step):
        used = x.rows - i
        high, low = _two_sum(load_first(y + i, used, 1), splat(coef, -coef[p], 1))
        for j in range(p):
            column = convert(gather(x[i] + j * x.cs, x.rs, used, coef), np.float64)
            high, low = _add_product(high, low, column, splat(coef, -coef[j], 1))
        residual, low = _two_sum(high, low)
        weight = load_first(w + i, used, 1)
        high, low = weight * residual, weight * low + product_error(weight, residual)
        for j in range(p + 2):
            column, rest = residual if j > p else splat(coef, 1, 1), splat(coef, 0, 1)
            if j < p:
                column = convert(gather(x[i] + j * x.cs, x.rs, used, coef), np.float64)
                column, rest = _two_sum(column, splat(coef, -shift[j], 1))
            total, error = _add_product(load(highs + j * step, 1), load(lows + j * step, 1), column, high)
            store(highs + j * step, total)
            store(lows + j * step, error + (column * low + rest * high))


@njit
def compensated_gradient(team: Ptr, x: Mat, chunk: int, shift: Ptr, coef: Ptr, y: Ptr, w: Ptr, out: Mat) -> None:
    """Add ``[X - shift, 1, r]' W r`` to `out`, where ``r = y - [X, 1] coef``.

    Each `chunk` rows, a multiple of the lanes, have a high and a low row of `out`, with one vector for each sum.
    """
    _gradient(team, ceil_div(x.rows, chunk), x, chunk, shift, coef, y, w, out)
