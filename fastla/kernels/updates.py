"""A Cholesky factor R that gains and loses columns, at the cost of a triangular solve each.

The diagonal is kept apart and the lower triangle is zero, so every loop runs over whole vectors. Rows and vectors are
padded accordingly. A removed column leaves a hole, which behaves like a row and column of the identity.
"""

import math

from fastla._runtime.jit import njit
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.simd import fma, lanes, load, maximum, reduce_sum, splat, store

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
    """Solve R x = v in place, and leave zeros after it."""
    store(v + size, splat(v, 0, 2))
    for i in range(size - 1, -1, -1):
        v[i] = (v[i] - dot(r[i], v, i + 1, size)) / diagonal[i]


@njit
def extend(r: Mat, diagonal: Ptr, size: int, columns: Mat, cut: float) -> int:
    """Append the rows of `columns`, each the upper part of a new column of R'R, and return how many were taken.

    It stops at one whose pivot is at most `cut` times its diagonal, and leaves that one's part of R in the first row.
    """
    count = columns.rows
    for t in range(count):
        diagonal[size + t] = cut * columns[t, size + t]
    for i in range(size + count if count else 0):
        if i >= size:
            if not columns[i - size, i] > diagonal[i]:
                for k in range(i):
                    columns[0, k] = r[k, i]
                return i - size
            diagonal[i] = math.sqrt(columns[i - size, i])
        first, inverse = maximum(0, i + 1 - size), 1 / diagonal[i]
        for t in range(first, count):
            r[i, size + t] = columns[t, i] * inverse
        for t in range(first, count):
            add_multiple(columns[t], -r[i, size + t], r[i], i + 1, size + t + 1)
    return count


@njit
def close_holes(r: Mat, diagonal: Ptr, size: int, labels: Ptr) -> int:
    """Move up the columns whose `labels` are not negative, with their labels, and return their number."""
    row = 0
    for i in range(size):
        if labels[i] >= 0:
            column = row + 1
            for j in range(i + 1, size):
                r[row, column] = r[i, j]
                column += labels[j] >= 0
            diagonal[row], labels[row], row = diagonal[i], labels[i], row + 1
    return row


@njit
def remove(r: Mat, diagonal: Ptr, size: int, k: int, x: Ptr, v: Ptr) -> None:
    """Make a hole of column k, by rotating its row into those below, and `x` so that R'x stays. `v` is scratch."""
    step, spare, x[k] = lanes(v), x[k], 0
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
        x[i], spare = cosine * x[i] + sine * spare, cosine * spare - sine * x[i]
        for j in range(i // step * step, size, step):
            row, rest = load(r[i] + j, 1), load(v + j, 1)
            store(r[i] + j, fma(row, cosine, rest * sine))
            store(v + j, fma(rest, cosine, row * -sine))
