"""Starting a problem, afresh or from the answer to the one before it."""

from fastla._runtime.jit import njit
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.simd import maximum, minimum
from fastla.kernels.smo.state import (
    ABSOLUTES,
    ACTIVE,
    APPLIED,
    BETA,
    CACHE_USED,
    CACHED_AT,
    CHANGE,
    CHANGED,
    DEPTH,
    FIRST,
    INF,
    LAST,
    LOWER,
    MEMBERS,
    ORDER,
    PENDING,
    RECORD_GAP,
    RESIDUAL,
    SAVED_COUNT,
    SOURCE,
    SQUARES,
    STATE,
    STUCK,
    TALLY,
    TARGET,
    UPPER,
    is_free,
)


@njit
def _carry_over(v: Mat, growth: float, change: Ptr) -> None:
    """Guess b from the problem before, whose values lie just left of `v` and whose bounds were `growth` times smaller.

    Variables at a bound follow it. A few free ones grow too, but many are nearer their answer if they stay; then the
    heavier sign shrinks until b sums to zero. Kb grows as most of b does, and `change` gets the rest.
    """
    beta, lower, upper, n, free, held = v[BETA], v[LOWER], v[UPPER], v.cols, 0, 0
    for p in range(-n, 0):
        inner = is_free(beta[p], lower[p], upper[p])
        free, held = free + inner, held + (beta[p] != 0 and not inner)
    whole, scale, excess = held > 4 * free, growth if held > free else 1.0, 0.0
    for p in range(n):
        old, target = beta[p - n], v[TARGET][p]
        inside = minimum(maximum(growth * old, lower[p]), upper[p]) if whole else old
        beta[p] = upper[p] if old == upper[p - n] else lower[p] if old == lower[p - n] else inside
        v[RESIDUAL][p], change[p], excess = target - scale * (target - v[RESIDUAL][p - n]), 0, excess + beta[p]
    if whole:
        return
    sign, loose, every = 1 if excess > 0 else -1, 0.0, 0.0
    for p in range(n):
        if beta[p] * sign > 0:
            loose, every = loose + beta[p] * is_free(beta[p], lower[p], upper[p]), every + beta[p]
    enough = abs(loose) > 2 * abs(excess)
    for p in range(n):
        if beta[p] * sign > 0 and (is_free(beta[p], lower[p], upper[p]) or not enough):
            beta[p] *= 1 - excess / (loose if enough else every)
        if held <= free or is_free(beta[p], lower[p], upper[p]):
            change[p] = beta[p] - scale * beta[p - n]


@njit
def begin(v: Mat, rows: Ptr, stale: Ptr, growth: float, ints: Mat, floats: Mat) -> None:
    """Make every row active, and queue what the residuals lack: for the stale ones, the whole of b."""
    state, beta, change, front, count, l1, l2 = ints[STATE], v[BETA], floats[CHANGE], 0, 0, 0.0, 0.0
    if growth:
        _carry_over(v, growth, change)
    for p in range(v.cols):
        if not growth:
            ints[CACHED_AT][p], change[p] = -1, beta[p]
        if stale[p]:
            front, v[RESIDUAL][p] = front + 1, v[TARGET][p]
        ints[CHANGED][count], change[count] = p, change[p]
        count, l1, l2 = count + (change[p] != 0), l1 + abs(beta[p]), l2 + beta[p] * beta[p]
    at, back = 0, front
    for p in range(v.cols):
        a = at if stale[p] else back
        ints[ORDER][a], ints[SOURCE][a], at, back = p, rows[p], at + (stale[p] != 0), back + (stale[p] == 0)
    state[DEPTH] = state[SAVED_COUNT] = state[MEMBERS] = state[APPLIED] = state[FIRST] = state[STUCK] = 0
    state[ACTIVE], state[LAST] = v.cols, v.cols if growth else front
    state[PENDING], state[CACHE_USED] = count if state[LAST] else 0, state[CACHE_USED] if growth else 0
    tally = floats[TALLY]
    tally[ABSOLUTES], tally[SQUARES], tally[RECORD_GAP] = l1, l2, INF
