"""Gram-Schmidt for a basis so small that calls of matrix products would cost more than their work."""

import math

from fastla._runtime.jit import njit
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.simd import fma, lanes, load, load_first, reduce_sum, splat, store, store_first

_VECTORS = 4  # enough sums to hide the latency of each


@njit
def _take_out(unit: Ptr, v: Ptr, size: int, subtract: bool) -> float:
    """The product of the two. With `subtract`, `v` loses that multiple of `unit`."""
    whole = size - size % (_VECTORS * lanes(v))
    last, rest = load_first(unit + whole, size - whole, _VECTORS), load_first(v + whole, size - whole, _VECTORS)
    total = last * rest
    for j in range(0, whole, _VECTORS * lanes(v)):
        total = fma(load(unit + j, _VECTORS), load(v + j, _VECTORS), total)
    along = reduce_sum(total)
    if subtract:
        factor = splat(v, -along, _VECTORS)
        for j in range(0, whole, _VECTORS * lanes(v)):
            store(v + j, fma(load(unit + j, _VECTORS), factor, load(v + j, _VECTORS)))
        store_first(v + whole, fma(last, factor, rest), size - whole)
    return along + 0.0


@njit
def extend_basis(basis: Mat, recent: int, new: Mat, least: float, out: Mat) -> bool:
    """Make the rows of `new` orthonormal to `basis` and each other, and add the coefficients to the columns of `out`.

    The rows of `basis` from `recent` on are taken out first. It gives up, and returns False, if a row keeps under
    the share `least` of its square, if the pass over all rows takes much of it, or if it is of an extreme size.
    """
    for j in range(new.rows):
        v, count = new[j], basis.rows + j
        first = square = before = _take_out(v, v, new.cols, False)
        for start in (recent, 0 * recent):
            for i in range(start, count):
                out[i, j] += _take_out(basis[i] if i < basis.rows else new[i - basis.rows], v, new.cols, True)
            before, square = square, _take_out(v, v, new.cols, False)
        if not (square > before / 2 and square > least * first and 1e-25 < square < 1e30):
            return False
        out[count, j] = length = math.sqrt(square)
        for at in range(0, new.cols, lanes(v)):
            store_first(v + at, load_first(v + at, new.cols - at, 1) * (1 / length), new.cols - at)
    return True
