"""A kernel as a sum over the features followed by a function of that sum."""

from typing import Any, NamedTuple

from fastla._runtime.jit import njit
from fastla._runtime.machine import MC, NV, PANEL_BYTES, PANEL_VECTORS
from fastla._runtime.views import Mat, Ptr, aligned
from fastla.kernels.simd import any_lane, convert, exp, fma, lanes, load, maximum, minimum, splat, sqrt, store, tanh

BLOCK_BYTES = MC * PANEL_BYTES
DOT, SQUARED, ABSOLUTE = range(3)  # the sum s: of x y, (x - y)^2 or |x - y|
# The function: s, (gamma s + coef0)^degree, tanh(gamma s + coef0), exp(-gamma s), sqrt(s), or s over both lengths.
PLAIN, POWER, TANH, EXP, ROOT, COSINE = range(6)


class Formula(NamedTuple):
    """A distance is either summed from differences (`direct`) or expanded as ``|x| + |y| - 2 overlap(x, y)``.

    The expansion is quicker but cancels. Wherever ``s + floor < trust * (|x| + |y|)`` the entry is summed again from
    differences, which bounds the relative error of ``s + floor`` however far the rows are from the origin.
    """

    measure: int
    finish: int
    gamma: float = 1.0
    coef0: float = 0.0
    degree: int = 1
    direct: bool = False
    trust: float = 0.0
    floor: float = 0.0


class Panels(NamedTuple):
    """Scratch for panels, a row for each worker. `slots` starts as zero."""

    floats: Mat
    index: Mat
    slots: Mat


class Panel(NamedTuple):
    norms: Ptr  # of each lane's row
    values: Ptr
    index: Ptr  # each lane's row
    slots: Ptr


@njit(inline=True)
def panel_width(like: Ptr) -> int:
    return PANEL_VECTORS * lanes(like)


@njit(inline=True)
def panel_of(panels: Panels, worker: int) -> Panel:
    norms = aligned(panels.floats[worker])
    return Panel(norms, norms + panel_width(norms), panels.index[worker], panels.slots[worker])


@njit(inline=True)
def use_norms(f: Formula, norm: Any, norms: Ptr, count: int, line: Ptr) -> bool:
    """Turn one row's overlaps into cosines or distances, and say whether any is in doubt; those are left negative.

    For cosines, the sources' `norms` hold one over each row's length.
    """
    if f.measure == DOT:
        for j in range(0, count if f.finish == COSINE else 0, NV * lanes(line)):
            store(line + j, load(line + j, NV) * (load(norms + j, NV) * norm))
        return False
    least = splat(line, 1, NV)
    for j in range(0, count, NV * lanes(line)):
        total = load(norms + j, NV) + norm
        distance = maximum(0, fma(-2, load(line + j, NV), total))
        store(line + j, distance)
        least = minimum(fma(-f.trust, total, distance), least)
    if not any_lane(least < -f.floor):
        return False
    for j in range(count):
        if fma(convert(-f.trust, line), norms[j] + norm, line[j]) < convert(-f.floor, line):
            line[j] = -1
    return True


@njit
def finish(f: Formula, block: Ptr, rows: int, count: int) -> None:
    """Apply the function to the first `count` sums in each row of a block."""
    step, width = NV * lanes(block), panel_width(block)
    # Full rows run together into one loop.
    rows, count = (1, rows * width) if count > width - step else (rows, count)
    for i in range(0 if f.finish == PLAIN else rows):
        line = block + i * width
        for j in range(0, count, step):
            s = load(line + j, NV)
            if f.finish == EXP:
                s = exp(s * -f.gamma)
            elif f.finish == ROOT:
                s = sqrt(s)
            elif f.finish == COSINE:
                s = maximum(-1, minimum(1, s))
            elif f.finish == TANH:
                s = tanh(fma(s, f.gamma, f.coef0))
            else:
                base, s, power = fma(s, f.gamma, f.coef0), splat(s, 1, s), f.degree
                while power:
                    if power & 1:
                        s *= base
                    base, power = base * base, power >> 1
            store(line + j, s)
