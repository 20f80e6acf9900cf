"""Coordinate descent for the elastic net.

With Z and y centred and weighted, it minimises |y - Z b|^2 / 2 + sum of penalty[j] (l1 |b[j]| + l2 b[j]^2 / 2).
"""

import math
from typing import NamedTuple

from fastla._runtime.jit import njit
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.simd import fma, maximum, minimum
from fastla.kernels.sparse import Csr
from fastla.kernels.updates import add_multiple, append, dot, remove, solve_lower, solve_upper

# The rows of a table with a column for each feature. SLOPE is Z'(y - Z b), and SQUARE the diagonal of Z'Z.
COEF, SLOPE, SQUARE, PENALTY, ROWS = range(5)
_ROUNDING = 2e-15  # of a slope, relative to |z| |y|
_DEPENDENT = 1e-12  # a smaller share of a column outside the others makes no pivot


class Terms(NamedTuple):
    l1: float
    l2: float
    positive: bool
    total: float  # |y|^2


class ActiveSet(NamedTuple):
    """The Cholesky factor of Z'Z + l2 on the non-zero coefficients, which is updated as they come and go."""

    r: Mat  # as in `updates`, followed by a row for the diagonal and one of scratch
    feature: Ptr  # int64: that of each slot, or -1 for a hole
    slot: Ptr  # int64: that of each feature, or -1
    used: Ptr  # int64: one number, the slots in use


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
        noise = _ROUNDING * math.sqrt(table[SQUARE, j]) * math.sqrt(terms.total)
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
def _best(table: Mat, terms: Terms, j: int, slope: float) -> float:
    """The value of coefficient j that minimises the objective while the others stay."""
    pull, penalty = fma(table[SQUARE, j], table[COEF, j], slope), table[PENALTY, j]
    excess = (pull if terms.positive else abs(pull)) - terms.l1 * penalty
    if excess <= 0 or table[SQUARE, j] == 0:
        return 0.0
    return (excess if pull > 0 else -excess) / (table[SQUARE, j] + terms.l2 * penalty)


@njit
def _set(gram: Mat, table: Mat, j: int, value: float, error: Ptr) -> None:
    change = value - table[COEF, j]
    error[0] += change * (change * table[SQUARE, j] - 2 * table[SLOPE, j])
    table[COEF, j] = value
    add_multiple(table[SLOPE], -change, gram[j], 0, table.cols)


@njit
def _force(table: Mat, terms: Terms, j: int) -> float:
    """Minus the objective's derivative in a non-zero coefficient."""
    b = table[COEF, j]
    return table[SLOPE, j] - table[PENALTY, j] * (terms.l2 * b + (terms.l1 if b > 0 else -terms.l1))


@njit
def _advance(gram: Mat, table: Mat, terms: Terms, active: ActiveSet, count: int, length: float, error: Ptr) -> bool:
    """Move the first `count` slots along the scratch row, by `length` or until one is zero; say if one stopped it."""
    direction, stop = active.r[active.r.rows - 1], -1
    for k in range(count):
        j = active.feature[k]
        if j >= 0 and (terms.positive or terms.l1 * table[PENALTY, j] > 0):
            reach = -table[COEF, j] / direction[k] / length
            if 0 < reach < 1:
                length, stop = length * reach, k
    for k in range(count):
        j = active.feature[k]
        if j >= 0:
            value = 0.0 if k == stop else fma(length, direction[k], table[COEF, j])
            _set(gram, table, j, maximum(value, 0.0) if terms.positive else value, error)
    return stop >= 0


@njit
def _newton(gram: Mat, table: Mat, terms: Terms, active: ActiveSet, error: Ptr) -> int:
    """Minimise exactly over the non-zero coefficients, dropping each that would change sign; count the solves."""
    r, feature = active.r, active.feature
    diagonal, v, j, solves = r[r.rows - 2], r[r.rows - 1], 0, 0
    while True:
        size = active.used[0]
        for k in range(size):
            if feature[k] >= 0 and table[COEF, feature[k]] == 0:
                remove(r, diagonal, size, k, v)
                active.slot[feature[k]], feature[k] = -1, -1
                solves += 1
        while j < table.cols and (table[COEF, j] == 0 or active.slot[j] >= 0):
            j += 1
        joining, solves = j < table.cols, solves + 1
        if joining and size == r.rows - 2:
            return solves
        for k in range(size):
            v[k] = 0.0 if feature[k] < 0 else gram[j, feature[k]] if joining else _force(table, terms, feature[k])
        solve_lower(r, diagonal, size, v)
        count, length, square, pivot = size, 1.0, 0.0, 0.0
        if joining:
            square = table[SQUARE, j] + terms.l2 * table[PENALTY, j]
            pivot, feature[size] = square - dot(v, v, 0, size), j
            if pivot > _DEPENDENT * square:
                append(r, diagonal, size, v, pivot)
                active.slot[j], active.used[0] = size, size + 1
                continue
        solve_upper(r, diagonal, size, v)
        if joining:
            # Column j is the combination v of the others, so trading it for them changes little but the penalty.
            v[size], count, length = -1.0, size + 1, 0.0
            for k in range(count):
                length += v[k] * _force(table, terms, feature[k]) if feature[k] >= 0 else 0.0
            length /= maximum(pivot, _DEPENDENT * square)
        solves += 4
        if not _advance(gram, table, terms, active, count, length, error):
            if not joining:
                return solves
            j += 1


@njit
def gram_descent(
    gram: Mat, table: Mat, terms: Terms, active: ActiveSet, error: Ptr, tol: float, max_epochs: int, budget: float
) -> tuple[int, float]:
    """Run epochs until the gap is at most `tol`, or about `budget` products are spent; return the epochs and the gap.

    ``error[0]`` is the squared error, and ``error[1]`` the products that a Newton step may cost, which epochs add to.
    The rows of `gram` and `table` are padded with zeros to whole vectors.
    """
    m, epochs = table.cols, 0
    while True:
        support = joining = 0
        for j in range(m):
            support += table[COEF, j] != 0
            joining += table[COEF, j] != 0 and active.slot[j] < 0
        size = active.used[0]
        restart = size + joining > minimum(active.r.rows - 3, support + support // 3 + 8)
        cost = support * support * (support / 6 if restart else (size + 2 * joining - support) / 2)
        if support > 0 and cost <= error[1] + 16 * support * m:
            for j in range(m if restart else 0):
                active.slot[j], active.used[0] = -1, 0
            spent = _newton(gram, table, terms, active, error) * support * support / 2
            error[1], budget = minimum(error[1], maximum(error[1] - spent, -spent)), budget - spent
        gap = duality_gap(table, terms, error[0])
        if epochs == max_epochs or (epochs > 0 and (budget < 0 or not gap > tol)):
            return epochs, gap
        for j in range(m):
            value = _best(table, terms, j, table[SLOPE, j])
            if value != table[COEF, j]:
                _set(gram, table, j, value, error)
        spent = (support + 20.0) * m
        epochs, error[1], budget = epochs + 1, error[1] + 2 * spent, budget - spent


@njit
def residual_descent(dense: Mat, sparse: Csr, features: Ptr, shift: Ptr, table: Mat, terms: Terms, past: Mat) -> None:
    """Run an epoch for each row of `past` but the first, on columns of Z instead of their Gram matrix.

    A row of `past` is a residual, padded to whole vectors, and then the coefficients. Only epoch 1 visits zeros.
    Column j is row j of `dense` or, if that is empty, row ``features[j]`` of `sparse` less `shift` times the roots of
    the weights. The residuals leave that last part out.
    """
    n, data, indices, offset = past.cols - table.cols, sparse.data, sparse.indices, 0.0
    for j in range(0 if dense.cols else table.cols):
        offset += shift[features[j]] * table[COEF, j]
    for epoch in range(1, past.rows):
        r = past[epoch]
        add_multiple(r, 1.0, past[epoch - 1], 0, n)
        for j in range(table.cols):
            if epoch > 1 and table[COEF, j] == 0:
                continue
            first = last = 0
            if dense.cols:
                slope, mean = dot(dense[j], r, 0, n), 0.0
            else:
                first, last, mean = sparse.indptr[features[j]], sparse.indptr[features[j] + 1], shift[features[j]]
                slope, odd, k = offset * mean, 0.0, first
                while k + 1 < last:
                    slope, odd = fma(data[k], r[indices[k]], slope), fma(data[k + 1], r[indices[k + 1]], odd)
                    k += 2
                slope += fma(data[k], r[indices[k]], odd) if k < last else odd
            value = _best(table, terms, j, slope)
            change, table[COEF, j], r[n + j] = value - table[COEF, j], value, value
            if change != 0:
                offset += change * mean
                add_multiple(r, -change, dense[j], 0, n if dense.cols else 0)
                for k in range(first, last):
                    r[indices[k]] -= change * data[k]
