"""The problem restricted to the working set, whose kernel is a small dense matrix."""

from fastla._runtime.jit import njit
from fastla._runtime.views import Mat
from fastla.kernels.simd import fma, iota, lanes, load, maximum, minimum, reduce_max, reduce_min, splat, store, where
from fastla.kernels.smo.state import (
    INF,
    LOCAL_BETA,
    LOCAL_DIAGONAL,
    LOCAL_FALL,
    LOCAL_LOWER,
    LOCAL_RESIDUAL,
    LOCAL_RISE,
    LOCAL_UPPER,
    offsets,
)

PAD_VECTORS = 2  # rows of the block are padded to a multiple of this, with variables that cannot move
_SNAP = 1 + 1e-12  # a step that falls short of a bound only by rounding goes all the way


@njit(inline=True)
def reach(floats: Mat, i: int, up: bool, epsilon: float) -> float:
    """Where a move of member i ends: at its bound, or at zero if the slope of epsilon |b| changes there."""
    beta = floats[LOCAL_BETA][i]
    crosses = epsilon > 0 and (beta < 0 if up else beta > 0)
    return 0.0 if crosses else floats[LOCAL_UPPER if up else LOCAL_LOWER][i]


@njit(inline=True)
def place(local: Mat, floats: Mat, i: int, beta: float, epsilon: float) -> None:
    """Give member i a new value."""
    beta = floats[LOCAL_BETA][i] = minimum(maximum(beta, floats[LOCAL_LOWER][i]), floats[LOCAL_UPPER][i])
    local[LOCAL_RISE][i], local[LOCAL_FALL][i] = offsets(beta, floats[LOCAL_LOWER][i], floats[LOCAL_UPPER][i], epsilon)


@njit
def take_pair_steps(k: Mat, local: Mat, floats: Mat, epsilon: float, tol: float, limit: int) -> int:
    """SMO with second-order choice of the pair, until the gap is `tol` or for `limit` steps. Returns their number.

    i has the largest rise, and j maximises (rise[i] - fall[j])^2 / (K[i, i] + K[j, j] - 2 K[i, j]).
    """
    residual, rise, fall, diagonal = local[LOCAL_RESIDUAL], local[LOCAL_RISE], local[LOCAL_FALL], local[LOCAL_DIAGONAL]
    beta, lowest = floats[LOCAL_BETA], splat(residual, -INF, PAD_VECTORS)
    ki, kj, step, width = k.ptr, k.ptr, 0.0, lanes(lowest)
    for done in range(limit + 1):
        best, at, here = lowest, iota(lowest), iota(lowest)
        for t in range(0, k.cols, width):
            r = fma(load(kj + t, best) - load(ki + t, best), step, load(residual + t, best))
            store(residual + t, r)
            r += load(rise + t, best)
            best, at, here = maximum(r, best), where(r > best, here, at), here + width
        top = reduce_max(best)
        i = int(reduce_min(where(best == top, at, INF)))
        ki, own = k[i], diagonal[i]
        flat = 1e-14 * abs(own) + 1e-290  # stands in for a curvature that is zero or negative
        best, widest, at, here = lowest, lowest, iota(lowest), iota(lowest)
        for t in range(0, k.cols, width):
            gap = top - (load(residual + t, best) + load(fall + t, best))
            gain = gap * abs(gap) / maximum(fma(load(ki + t, best), -2, load(diagonal + t, best) + own), flat)
            best, at, here = maximum(gain, best), where(gain > best, here, at), here + width
            widest = maximum(gap, widest)
        j = int(reduce_min(where(best == reduce_max(best), at, INF)))
        slope = top - (residual[j] + fall[j])
        if done == limit or not (reduce_max(widest) > tol and slope > 0):
            return done
        kj, end_i, end_j = k[j], reach(floats, i, True, epsilon), reach(floats, j, False, epsilon)
        room_i, room_j = end_i - beta[i], beta[j] - end_j
        step = minimum(slope / maximum(own + diagonal[j] - 2.0 * ki[j], flat), minimum(room_i, room_j))
        place(local, floats, i, end_i if step * _SNAP >= room_i else beta[i] + step, epsilon)
        place(local, floats, j, end_j if step * _SNAP >= room_j else beta[j] - step, epsilon)
    return limit
