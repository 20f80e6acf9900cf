"""Newton steps on the free members of the working set.

Pair steps crawl when the block is ill-conditioned, as with a large C or a kernel of low rank. Here the free variables
move together along d, where (K + ridge) d = slope - nu and sum(d) = 0. A variable that meets its bound leaves the
Cholesky factor, and the rest go on.
"""

import math

from fastla._runtime.jit import njit
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.simd import fma, lanes, load, load_first, maximum, reduce_sum, splat, store
from fastla.kernels.smo.block import place, reach
from fastla.kernels.smo.state import INF, LOCAL_BETA, LOCAL_LOWER, LOCAL_RESIDUAL, LOCAL_RISE, LOCAL_UPPER, is_free

NEWTON_ROWS = 4  # of scratch after the factor
_MOST_STEPS = 150  # bounds the time between two chances to obey Ctrl-C


@njit
def _axpy(y: Ptr, a: float, x: Ptr, count: int) -> None:
    """``y += a * x``; up to a vector beyond the end of `y` is read and written back."""
    for t in range(0, count, lanes(y)):
        store(y + t, fma(load_first(x + t, count - t, 1), a, load(y + t, 1)))


@njit
def _dot(x: Ptr, y: Ptr, count: int) -> float:
    total = splat(x, 0, 2)
    for t in range(0, count, lanes(total)):
        total = fma(load_first(x + t, count - t, 2), load_first(y + t, count - t, 2), total)
    return reduce_sum(total)


@njit
def _remove(r: Mat, n: int, gone: int) -> None:
    """Turn R into the factor without one variable, whose row and column become those of the identity."""
    tail = r[gone]
    for a in range(gone + 1, n):
        row = r[a]
        length = math.sqrt(row[a] * row[a] + tail[a] * tail[a])
        cosine, sine = row[a] / length, tail[a] / length
        for b in range(a, n):
            row[b], tail[b] = cosine * row[b] + sine * tail[b], cosine * tail[b] - sine * row[b]
    for a in range(n):
        r[a][gone] = tail[a] = 0
    tail[gone] = 1


@njit
def take_newton_steps(k: Mat, local: Mat, floats: Mat, epsilon: float, free: Ptr, r: Mat) -> None:
    """`r` is float64 scratch with NEWTON_ROWS more rows than `k`, each a vector longer."""
    beta, residual, n, trace = floats[LOCAL_BETA], local[LOCAL_RESIDUAL], 0, 0.0
    for i in range(k.rows):
        if is_free(beta[i], floats[LOCAL_LOWER][i], floats[LOCAL_UPPER][i]):
            free[n], n, trace = i, n + 1, trace + k[i][i]
    for a in range(n):  # R'R = K + ridge
        row = r[a]
        for b in range(a, n):
            row[b] = k[free[a]][free[b]]
        row[a] += 4e-15 * trace
        for c in range(a):
            _axpy(row + a, -r[c][a], r[c] + a, n - a)
        if not row[a] > 0:
            return
        scale = 1 / math.sqrt(row[a])
        for b in range(a, n):
            row[b] *= scale
    d, ones, slope, image = r[k.rows], r[k.rows + 1], r[k.rows + 2], r[k.rows + 3]
    for left in range(n, maximum(1, n - _MOST_STEPS), -1):
        for a in range(n):
            ones[a] = free[a] >= 0
            d[a] = slope[a] = residual[free[a]] + local[LOCAL_RISE][free[a]] if ones[a] else 0.0
        for a in range(n):
            d[a], ones[a] = d[a] / r[a][a], ones[a] / r[a][a]
            _axpy(d + a + 1, -d[a], r[a] + a + 1, n - a - 1)
            _axpy(ones + a + 1, -ones[a], r[a] + a + 1, n - a - 1)
        nu, total = _dot(ones, d, n) / _dot(ones, ones, n), 0.0
        for a in range(n - 1, -1, -1):
            d[a] = (d[a] - nu * ones[a] - _dot(r[a] + a + 1, d + a + 1, n - a - 1)) / r[a][a]
            total += d[a]
        for i in range(k.rows):
            image[i] = 0
        # Rounding may have spoilt d, so restore its zero sum and search along it exactly.
        step, stopper, gain, curvature = INF, -1, 0.0, 0.0
        for a in range(n):
            if free[a] >= 0:
                d[a] -= total / left
                _axpy(image, d[a], k[free[a]], k.rows)
                room = abs((reach(floats, free[a], d[a] > 0, epsilon) - beta[free[a]]) / d[a])
                if room < step:
                    step, stopper = room, a
        for a in range(n):
            if free[a] >= 0:
                gain, curvature = gain + d[a] * (slope[a] - nu), curvature + d[a] * image[free[a]]
        if curvature * step > gain:
            step, stopper = gain / curvature, -1
        if not (gain > 0 and step < INF):
            return
        for a in range(n):
            if free[a] >= 0:
                end = reach(floats, free[a], d[a] > 0, epsilon) if a == stopper else beta[free[a]] + step * d[a]
                place(local, floats, free[a], end, epsilon)
        _axpy(residual, -step, image, k.rows)
        if stopper < 0:
            return
        free[stopper] = -1
        _remove(r, n, stopper)
