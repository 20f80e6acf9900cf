"""Reading, copying and adding rows of any length."""

from fastla._runtime.jit import njit
from fastla._runtime.views import Ptr
from fastla.kernels.simd import Vec, gather, lanes, load, load_first, store, store_first


@njit(inline=True)
def load_upto(source: Ptr, left: int) -> Vec:
    """One vector of at most `left` elements. Only the last of a row pays for a masked load, which NEON lacks."""
    return load(source, 1) if left >= lanes(source) else load_first(source, left, 1)


@njit
def copy_row(source: Ptr, stride: int, n: int, factor: float, target: Ptr) -> None:
    """Write `factor` times n elements, and zeros up to a whole vector."""
    whole = n - n % lanes(target) if stride == 1 else 0
    for j in range(0, whole, lanes(target)):
        store(target + j, load(source + j, 1) * factor)
    for j in range(whole, n, lanes(target)):
        store(target + j, gather(source + j * stride, stride, n - j, 1) * factor)


@njit
def add_row(source: Ptr, n: int, factor: float, add: bool, target: Ptr) -> None:
    """Write or add `factor` times exactly n elements."""
    for j in range(0, n, lanes(target)):
        value = load_upto(source + j, n - j) * factor
        store_first(target + j, value + load_upto(target + j, n - j) if add else value, n - j)


@njit
def clear_row(target: Ptr, n: int) -> None:
    for j in range(n):
        target[j] = 0
