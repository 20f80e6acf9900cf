"""A Cholesky factor R that gains and loses columns, at the cost of a triangular solve each.

The diagonal is kept apart and the lower triangle is zero, so every loop runs over whole vectors. Rows and vectors are
padded accordingly. A removed column leaves a hole, which behaves like a row and column of the identity.
"""

import math

from fastla._runtime.jit import njit
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.simd import fma, lanes, load, reduce_sum, splat, store

PAD = 16  # elements in the widest step of these loops, for float64


@njit
def add_multiple(target: Ptr, factor: float, source: Ptr, start: int, stop: int) -> None:
    """``target += factor * source`` on the pairs of vectors that hold the elements from `start` to `stop`."""
    step = 2 * lanes(target)
    for j in range(start // step * step, stop, step):
        store(target + j, fma(load(source + j, 2), factor, load(target + j, 2)))


@njit
def dot(a: Ptr, b: Ptr, start: int, stop: int) -> float:
    """Over the same elements as `add_multiple`."""
    step, total = 2 * lanes(a), splat(a, 0, 2)
    for j in range(start // step * step, stop, step):
        total = fma(load(a + j, 2), load(b + j, 2), total)
    return reduce_sum(total)


@njit
def solve_lower(r: Mat, diagonal: Ptr, size: int, v: Ptr) -> None:
    """Solve R'x = v in place, and leave zeros after it."""
    for i in range(size):
        v[i] /= diagonal[i]
        add_multiple(v, -v[i], r[i], i + 1, size)
    store(v + size, splat(v, 0, 2))


@njit
def solve_upper(r: Mat, diagonal: Ptr, size: int, v: Ptr) -> None:
    """Solve R x = v in place, for a `v` with zeros after it."""
    for i in range(size - 1, -1, -1):
        v[i] = (v[i] - dot(r[i], v, i + 1, size)) / diagonal[i]


@njit
def append(r: Mat, diagonal: Ptr, size: int, column: Ptr, pivot: float) -> None:
    for i in range(size):
        r[i, size] = column[i]
    diagonal[size] = math.sqrt(pivot)


@njit
def remove(r: Mat, diagonal: Ptr, size: int, k: int, v: Ptr) -> None:
    """Make a hole of column k, by rotating its row into those below. `v` is scratch."""
    step = lanes(v)
    for j in range(0, size, step):
        store(v + j, load(r[k] + j, 1))
        store(r[k] + j, splat(v, 0, 1))
    for i in range(k):
        r[i, k] = 0
    diagonal[k] = 1
    for i in range(k + 1, size):
        length = math.sqrt(diagonal[i] * diagonal[i] + v[i] * v[i])
        cosine, sine = diagonal[i] / length, v[i] / length
        diagonal[i], v[i] = length, 0
        for j in range(i // step * step, size, step):
            row, rest = load(r[i] + j, 1), load(v + j, 1)
            store(r[i] + j, fma(row, cosine, rest * sine))
            store(v + j, fma(rest, cosine, row * -sine))
