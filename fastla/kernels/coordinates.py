"""The elastic net, a coordinate at a time.

With Z and y centred and weighted, its objective is |y - Z b|^2 / 2 + sum of penalty[j] (l1 |b[j]| + l2 b[j]^2 / 2).
"""

import math
from typing import NamedTuple

from fastla._runtime.jit import njit
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.simd import fma, maximum, minimum
from fastla.kernels.updates import add_multiple

# The rows of a table with a column for each feature. SLOPE is Z'(y - Z b), and SQUARE the diagonal of Z'Z.
COEF, SLOPE, SQUARE, PENALTY, ROWS = range(5)
ROUNDING = 2e-15  # of a slope, relative to |z| |y|


class Terms(NamedTuple):
    l1: float
    l2: float
    positive: bool
    total: float  # |y|^2


@njit
def duality_gap(table: Mat, terms: Terms, squared_error: float) -> float:
    """The smaller gap of two dual points: the residual scaled until it is feasible, and with l2 the residual itself.

    The bound is strict once the unpenalised coefficients are optimal; until then each adds what it alone could gain.
    """
    scale, linear, inner, conjugate, free = 1.0, 0.0, 0.0, 0.0, 0.0
    for j in range(table.cols):
        b, c, a1, a2 = table[COEF, j], table[SLOPE, j], terms.l1 * table[PENALTY, j], terms.l2 * table[PENALTY, j]
        pull = c if terms.positive else abs(c)
        if (b == 0 and pull <= a1) or table[SQUARE, j] == 0:
            continue
        if a1 == 0 and a2 == 0:
            free += c / table[SQUARE, j] * c / 2
            continue
        noise = ROUNDING * math.sqrt(table[SQUARE, j]) * math.sqrt(terms.total)
        if a2 > 0:
            excess = maximum(pull - a1, 0.0)
            conjugate += a1 * abs(b) + (a2 * b / 2 - c) * b + excess / a2 * excess / 2
        c -= a2 * b
        pull = (c if terms.positive else abs(c)) - noise
        if pull * scale > a1:
            scale = a1 / pull
        linear, inner, squared_error = linear + (a1 - noise) * abs(b), inner + c * b, squared_error + a2 * b * b
    gap = (1 - scale) * (1 - scale) * squared_error / 2 + linear - scale * inner
    return free + maximum(0.0, minimum(conjugate, gap) if terms.l2 > 0 else gap)


@njit
def best_coefficient(table: Mat, terms: Terms, j: int, slope: float) -> float:
    """The value of coefficient j that minimises the objective while the others stay."""
    pull, penalty = fma(table[SQUARE, j], table[COEF, j], slope), table[PENALTY, j]
    excess = (pull if terms.positive else abs(pull)) - terms.l1 * penalty
    if excess <= 0 or table[SQUARE, j] == 0:
        return 0.0
    return (excess if pull > 0 else -excess) / (table[SQUARE, j] + terms.l2 * penalty)


@njit
def set_coefficient(gram: Mat, table: Mat, j: int, value: float, error: Ptr) -> None:
    """Change coefficient j, and with it the slopes and the squared error."""
    change = value - table[COEF, j]
    error[0] += change * (change * table[SQUARE, j] - 2 * table[SLOPE, j])
    table[COEF, j] = value
    add_multiple(table[SLOPE], -change, gram[j], 0, table.cols)
