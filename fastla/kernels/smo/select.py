"""Choosing the working set, and setting aside rows that cannot enter it."""

from fastla._runtime.jit import njit
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.simd import maximum, minimum
from fastla.kernels.smo.state import (
    ACTIVE,
    APPLIED,
    BETA,
    BINS,
    CHANGE,
    CHANGED,
    DEPTH,
    DROP,
    FIRST,
    INF,
    LAST,
    LEVEL_END,
    LEVEL_GAP,
    LIST,
    LOWER,
    MEMBER,
    MEMBERS,
    ORDER,
    OTHER_LIST,
    PENDING,
    RESIDUAL,
    RISE,
    SAVED,
    SAVED_AT,
    SAVED_COUNT,
    SOURCE,
    STATE,
    UPPER,
    is_free,
    offsets,
)

_RECHECK = 0.01  # rows set aside are looked at again once the gap has fallen by this factor


@njit
def score(v: Mat, epsilon: float, ints: Mat, floats: Mat) -> tuple[float, float, int]:
    """Fill RISE and DROP for the active rows. Return the largest of each, whose sum is the gap, and the free count."""
    order, rise, drop = ints[ORDER], floats[RISE], floats[DROP]
    beta, lower, upper, residual = v[BETA], v[LOWER], v[UPPER], v[RESIDUAL]
    top, bottom, free = -INF, -INF, 0
    for a in range(ints[STATE][ACTIVE]):
        p = order[a]
        up, down = offsets(beta[p], lower[p], upper[p], epsilon)
        free += up == down
        up, down = residual[p] + up, -(residual[p] + down)
        rise[p], drop[p], top, bottom = up, down, maximum(up, top), maximum(down, bottom)
    return top, bottom, free


@njit
def shrink(v: Mat, rows: Ptr, top: float, bottom: float, ints: Mat, floats: Mat) -> None:
    """Set aside the rows that are in no violating pair, if they are at least a third of the active ones."""
    state, order, keep, aside = ints[STATE], ints[ORDER], ints[LIST], ints[OTHER_LIST]
    rise, drop, active, kept = floats[RISE], floats[DROP], state[ACTIVE], 0
    for a in range(active):
        p = keep[kept] = aside[a - kept] = order[a]
        kept += (rise[p] >= -bottom) | (drop[p] >= -top)
    if 3 * kept > 2 * active:
        return
    for a in range(active):
        p = order[a] = keep[a] if a < kept else aside[a - kept]
        ints[SOURCE][a] = rows[p]
        if a < kept:
            ints[SAVED_AT][state[SAVED_COUNT] + a], floats[SAVED][state[SAVED_COUNT] + a] = p, v[BETA][p]
    ints[LEVEL_END][state[DEPTH]], floats[LEVEL_GAP][state[DEPTH]] = active, _RECHECK * (top + bottom)
    state[ACTIVE], state[DEPTH], state[SAVED_COUNT] = kept, state[DEPTH] + 1, state[SAVED_COUNT] + kept


@njit
def unshrink(v: Mat, ints: Mat, floats: Mat) -> None:
    """Take back the rows last set aside, and queue for them the net changes since then."""
    state, count = ints[STATE], 0
    base = state[SAVED_COUNT] - state[ACTIVE]
    for at in range(base, state[SAVED_COUNT]):
        p = ints[CHANGED][count] = ints[SAVED_AT][at]
        change = floats[CHANGE][count] = v[BETA][p] - floats[SAVED][at]
        count += change != 0
    state[DEPTH], state[SAVED_COUNT], state[APPLIED], state[PENDING] = state[DEPTH] - 1, base, 0, count
    state[FIRST] = state[ACTIVE]
    state[LAST] = state[ACTIVE] = ints[LEVEL_END][state[DEPTH]]


@njit
def choose(v: Mat, size: int, top: float, bottom: float, ints: Mat, floats: Mat) -> int:
    """Fill MEMBER: up to two thirds with the newest free members, the rest with the worst violators on each side."""
    state, order, member, kept_list, histogram = ints[STATE], ints[ORDER], ints[MEMBER], ints[LIST], ints[OTHER_LIST]
    listed, active, kept, count = ints[CHANGED], state[ACTIVE], 0, 0
    if active <= size:
        for a in range(active):
            member[a] = order[a]
        state[MEMBERS] = active
        return active
    for a in range(state[MEMBERS]):
        p = member[a]
        if kept < 2 * size // 3 and is_free(v[BETA][p], v[LOWER][p], v[UPPER][p]):
            kept_list[kept], kept = p, kept + 1
            floats[RISE][p] = floats[DROP][p] = -INF
    scale = (BINS - 2) / (top + bottom)
    for side in range(2):
        scores, other = floats[RISE + side], top if side else bottom
        # Few rows can be chosen, so list those in the upper bins, and look lower only if they are too few.
        room, cut, floor, found = (size - kept - count) // (2 - side), BINS - 1, BINS + 1, 0
        while floor > 1 and found < room:
            floor, found = floor // 2 if floor > BINS else 1, 0
            least = (floor - 1) / scale - other
            for a in range(active):
                p = listed[found] = order[a]
                found += scores[p] >= least
        for level in range(BINS):
            histogram[level] = 0
        for a in range(found):
            histogram[int(minimum(maximum((scores[listed[a]] + other) * scale + 1, 0), BINS - 1))] += 1
        # Take every bin above `cut`, and `room` rows of that bin.
        while cut > 1 and histogram[cut] < room:
            room, cut = room - histogram[cut], cut - 1
        for a in range(found):
            p = listed[a]
            height = (scores[p] + other) * scale + 1
            if height >= cut and count + kept < size and (height >= cut + 1 or room > 0):
                member[count], count, room = p, count + 1, room - (height < cut + 1)
                floats[RISE][p] = floats[DROP][p] = -INF
    for a in range(kept):
        member[count + a] = kept_list[a]
    state[MEMBERS] = count + kept
    return count + kept
