"""Activation functions and their derivatives, applied to a piece of a product while it is in cache."""

import math
from typing import NamedTuple

from fastla._runtime.jit import njit
from fastla._runtime.machine import MR
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, block
from fastla.kernels.pack import ceil_div
from fastla.kernels.simd import Vec, convert, exp, lanes, load, maximum, minimum, store, store_first, tanh, where
from fastla.kernels.simd.neural import scaled_tail
from fastla.kernels.spans import load_upto

IDENTITY, RELU, GELU, TANH, LOGISTIC = range(5)
NOTHING, ACTIVATE, ACTIVATE_AND_SAVE, DIFFERENTIATE = range(4)
_FAR = 40  # the normal density is zero from here on, even in float64
_DENSITY = 1 / math.sqrt(2 * math.pi)
_CELLS = 1 << 13  # elements in a task


class Epilogue(NamedTuple):
    """What to do to a product C, for an activation f.

    `ACTIVATE` sets C to f(C + bias), and `ACTIVATE_AND_SAVE` also writes C + bias to `saved`. `DIFFERENTIATE`
    multiplies C by f', where `saved` is the output of f, or for GELU its input.
    """

    action: int
    activation: int
    bias: Ptr
    saved: Mat


@njit(inline=True)
def _gelu(x: Vec, derivative: bool) -> Vec:
    """x Phi(x), or its derivative Phi(x) + x phi(x)."""
    near = minimum(_FAR, maximum(-_FAR, x))
    bell = exp(near * near * -0.5)
    tail = bell * scaled_tail(near)
    below = where(x < 0, tail, 1 - tail)
    return below + near * bell * _DENSITY if derivative else maximum(-_FAR, x) * below


@njit
def finish(c: Mat, top: int, left: int, e: Epilogue) -> None:
    """Apply the epilogue to the block `c` of C, whose first element is C[top, left]. Rows are contiguous."""
    kind, bias, differentiate = e.activation, e.bias + left, e.action == DIFFERENTIATE
    # The commonest cases have loops of their own: ReLU is cheaper than the choices in the general loop, and GELU's long
    # chain of operations needs several vectors in flight.
    if kind <= RELU and e.action == ACTIVATE:
        floor = convert(0.0 if kind == RELU else -math.inf, c)
        for first in range(0, c.rows, MR):
            for j in range(0, c.cols, lanes(c)):
                shift = load_upto(bias + j, c.cols - j)
                for i in range(first, minimum(first + MR, c.rows)):
                    store_first(c[i] + j, maximum(floor, load_upto(c[i] + j, c.cols - j) + shift), c.cols - j)
        return
    whole = c.cols - c.cols % lanes(c) if kind == RELU and differentiate else 0
    wide = c.cols - c.cols % (4 * lanes(c)) if kind == GELU and e.action == ACTIVATE else 0
    for i in range(c.rows if e.action != NOTHING else 0):
        row, saved = c[i], e.saved[top + i] + left
        for j in range(0, whole, lanes(c)):
            store(row + j, where(load(saved + j, 1) <= 0, 0, load(row + j, 1)))
        for j in range(0, wide, 4 * lanes(c)):
            store(row + j, _gelu(load(row + j, 4) + load(bias + j, 4), False))
        for j in range(whole + wide, c.cols, lanes(c)):
            used = c.cols - j
            x = load_upto(row + j, used)
            y = load_upto((saved if differentiate else bias) + j, used)
            if not differentiate:
                x = y = x + y
            if e.action == ACTIVATE_AND_SAVE:
                store_first(saved + j, x, used)
            if kind == RELU:
                x = where(y <= 0, 0, x)
            elif kind == GELU:
                y = _gelu(y, differentiate)
                x = x * y if differentiate else y
            elif kind == TANH:
                x = x * (1 - y * y) if differentiate else tanh(x)
            elif kind == LOGISTIC:
                x = x * y * (1 - y) if differentiate else 1 / (1 + exp(-x))
            store_first(row + j, x, used)


@parallel
def _finish_rows(task: int, worker: int, c: Mat, height: int, e: Epilogue) -> None:
    finish(block(c, task * height, 0, height, c.cols), task * height, 0, e)


@njit
def finish_all(team: Ptr, c: Mat, e: Epilogue) -> None:
    """Apply the epilogue to the whole of C."""
    height = ceil_div(_CELLS, c.cols)
    _finish_rows(team, ceil_div(c.rows, height), c, height, e)
