"""One step of an optimiser, in a single pass over the parameters, their gradient and its running moments."""

import math
from typing import NamedTuple

from fastla._runtime.jit import njit
from fastla._runtime.team import parallel
from fastla._runtime.views import Ptr
from fastla.kernels.pack import ceil_div
from fastla.kernels.simd import fma, lanes, minimum, reduce_sum, splat, sqrt, store_first
from fastla.kernels.simd.neural import flush_subnormals, restore_subnormals
from fastla.kernels.spans import load_upto

PLAIN, MOMENTUM, ADAM = range(3)  # each is also the number of moments that it keeps
SPAN = 4096  # parameters in a task


class Rule(NamedTuple):
    """With g the gradient plus `decay` times w, and m and v its moments, a step is

    PLAIN      w = w - direct g
    MOMENTUM   m = beta1 m + gain g;  w = w - rate m - direct g
    ADAM       m = beta1 m + gain g;  v = beta2 v + (1 - beta2) g^2;  w = shrink w - rate m / (sqrt(v) + eps)
    """

    method: int
    rate: float = 0.0
    direct: float = 0.0
    beta1: float = 0.0
    gain: float = 1.0
    beta2: float = 0.0
    eps: float = 0.0
    shrink: float = 1.0


@njit
def update_span(w: Ptr, g: Ptr, m: Ptr, v: Ptr, n: int, rule: Rule, decay: float, step: int) -> float:
    """Take step number `step`, counted from 1, on n parameters, and return their sum of squares before it."""
    rate = rule.rate
    if rule.method == ADAM:  # moments that start at zero are too small at first
        rate *= math.sqrt(1 - math.pow(rule.beta2, float(step))) / (1 - math.pow(rule.beta1, float(step)))
    squares = splat(w, 0, 1)
    # The moments of a parameter without a gradient decay into the subnormal range, and would stay there.
    before = flush_subnormals()
    for j in range(0, n, lanes(w)):
        weight, grad = load_upto(w + j, n - j), load_upto(g + j, n - j)
        squares = fma(weight, weight, squares)
        if decay != 0:
            grad = fma(weight, decay, grad)
        change = grad * rule.direct
        if rule.method != PLAIN:
            mean = fma(load_upto(m + j, n - j), rule.beta1, grad * rule.gain)
            store_first(m + j, mean, n - j)
            if rule.method == ADAM:
                square = fma(load_upto(v + j, n - j), rule.beta2, grad * (1 - rule.beta2) * grad)
                store_first(v + j, square, n - j)
                weight, change = weight * rule.shrink, mean * rate / (sqrt(square) + rule.eps)
            else:
                change = fma(mean, rate, change)
        store_first(w + j, weight - change, n - j)
    restore_subnormals(before)
    return reduce_sum(squares)


@parallel
def _update(task: int, worker: int, arrays: tuple[Ptr, ...], n: int, rule: Rule, decay: float, step: int) -> None:
    (w, g, m, v), at = arrays, task * SPAN
    update_span(w + at, g + at, m + at, v + at, minimum(SPAN, n - at), rule, decay, step)


@njit
def update(team: Ptr, arrays: tuple[Ptr, ...], n: int, rule: Rule, decay: float, step: int) -> None:
    """Take a step on `arrays`, which are w, g, m and v. Moments that the rule does not use are not touched."""
    _update(team, ceil_div(n, SPAN), arrays, n, rule, decay, step)
