"""The row solvers of alternating least squares.

With the other side's factors Y fixed, each row x minimises

    sum_j c_j (t_j - x.y_j)^2 - i (x.y_j)^2  +  x'Gx  +  sum_d l_d (x_d - m_d)^2

over the row's entries j. For ratings, t is the rating, c its weight, and i and G are 0. For implicit feedback, c is the
size of the entry and t is 1 if it is positive; G = Y'Y counts every column with confidence 1 and target 0, and i = 1
takes that back where there is an entry. The penalty l pulls x towards m, which is 0 without side features.

Rows of X and Y are contiguous and padded with zeros to whole registers. Rows without entries are left alone.
"""

from typing import NamedTuple

import numpy as np

from fastla._runtime.jit import njit
from fastla._runtime.machine import LINE_BYTES, MR, NV, VECTOR_BYTES
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, aligned, mat, stack
from fastla.kernels.pack import ceil_div, moved, round_up
from fastla.kernels.simd import (
    convert,
    fma,
    iota,
    lanes,
    load,
    load_first,
    maximum,
    minimum,
    reduce_sum,
    row_pointers,
    splat,
    store,
    where,
)
from fastla.kernels.simd.rows import add_rows, partial_dots, register_sums
from fastla.kernels.tile import product_tile, store_tile

UNWEIGHTED, WEIGHTED, IMPLICIT = range(3)
_RESIDUAL, _PRODUCT, _CURVATURE = range(3)
_BATCH = 32  # entries whose y's stay in L1 between their two uses in a pass
_PARTIAL_BYTES, _FACTOR_BYTES = _BATCH * VECTOR_BYTES, _BATCH * 8
_AHEAD = 16  # entries between a prefetch and its use
_FAR = 1 << 16  # a row whose y's have more elements than this does not stay in L2 between passes
_ENOUGH = 0.05  # of a well-conditioned row's squared residual, the share that may be left for the next sweep
_STAGE = 64  # entries gathered for one update of the normal matrix
_NEGLIGIBLE = 1e-12  # a penalty under this share of the normal matrix's diagonal counts as none
_PASSES, _ROUNDS = 6, 50  # of coordinate descent before each exact step, and the most such steps
_PAIRS = 2048  # in a task


class Entries(NamedTuple):
    """A sparse matrix by rows, in which a column may occur twice."""

    indptr: Ptr  # int64
    indices: Ptr  # int32
    values: Ptr
    weights: Ptr  # empty unless `kind` is WEIGHTED
    kind: int


class Terms(NamedTuple):
    """The rest of a row's problem. Vectors have an element for each column of X."""

    penalty: Ptr  # l is ``penalty + per_weight * sum(c - i)``
    per_weight: Ptr
    free: Ptr  # 1 for an unknown, 0 for a constant
    prior: Mat  # m, with a row stride of 0 if it is the same for all
    factors: int  # columns before the biases
    ridge: float  # the share of the diagonal that stands in for no penalty, to pick the shortest of many answers


def gradient_workspace_size(width: int) -> int:
    """Elements of scratch that a worker of `solve_by_gradients` needs."""
    return 5 * width + LINE_BYTES


def exact_workspace_size(width: int) -> int:
    """float64 elements of scratch that a worker of `solve_exactly` needs."""
    ld = width + NV * VECTOR_BYTES // 8
    return (2 * width + 2 * _STAGE + 5) * ld + LINE_BYTES


@njit
def _visit(e: Entries, first: int, last: int, end: int, y: Mat, v: Ptr, out: Ptr, job: int) -> tuple[float, float]:
    """One pass over a row's entries; those before `end` may be prefetched. With w = c - i and s = v.y:

    _RESIDUAL adds ``sum (c t - w s) y`` to `out` and returns the entries' loss and ``sum w``.
    _PRODUCT adds ``sum w s y`` to `out`; it and _CURVATURE return ``sum w s^2``.
    """
    step, partials, factors = lanes(y), stack(y, _PARTIAL_BYTES), stack(y, _FACTOR_BYTES)
    total = weight = splat(v, 0, 1)
    lead = _AHEAD if job == _RESIDUAL or (last - first) * y.cols > _FAR else maximum(last - first, _AHEAD)
    for j in range(first, last, _BATCH):
        count = minimum(_BATCH, last - j)
        partial_dots(y, e.indices + j, count, e.indices + minimum(j + lead, end - count), v, partials)
        for at in range(0, count, step):
            used = count - at
            live, t = iota(total) < used, load_first(e.values + (j + at), used, 1)
            s, c = where(live, register_sums(partials + at * step), 0), where(live, splat(v, 1, 1), 0)
            w = c
            if e.kind == IMPLICIT:
                c, w, t = abs(t), abs(t) - w, where(t > 0, w, 0)
            elif e.kind == WEIGHTED:
                c = w = load_first(e.weights + (j + at), used, 1)
            if job == _RESIDUAL:
                error, extra = t - s, (c - w) * s
                total, weight = total + (c * error * error - extra * s), weight + w
                store(factors + at, fma(c, error, extra))
            else:
                total = fma(w * s, s, total)
                store(factors + at, w * s)
        if job != _CURVATURE:
            add_rows(y, e.indices + j, count, factors, out)
    return np.float64(reduce_sum(total)), np.float64(reduce_sum(weight))


@njit
def _penalty(x: Ptr, terms: Terms, row: int, weight: float, width: int) -> float:
    total = splat(x, 0, 1)
    for d in range(0, width, lanes(x)):
        gap = load(x + d, 1) - load(terms.prior[row] + d, 1)
        total = fma(fma(load(terms.per_weight + d, 1), weight, load(terms.penalty + d, 1)) * gap, gap, total)
    return np.float64(reduce_sum(total))


@parallel
def _descend(
    task: int, worker: int, cuts: Ptr, e: Entries, terms: Terms, x: Mat, y: Mat, g: Mat, steps: int, out: Mat, work: Mat
) -> None:
    width, step, zero = x.cols, lanes(x), splat(x, 0, 1)
    r = aligned(work[worker])
    p, q, diagonal, scaling = r + width, r + 2 * width, r + 3 * width, r + 4 * width
    end, losses, penalties = e.indptr[cuts[task + 1]], 0.0, 0.0
    for row in range(cuts[task], cuts[task + 1]):
        first, last, v = e.indptr[row], e.indptr[row + 1], x[row]
        if first == last:
            continue
        for d in range(0, width, step):
            store(r + d, zero)
        loss, weight = _visit(e, first, last, end, y, v, r, _RESIDUAL)
        dense = norm = zero
        for d in range(0, width, step):
            here, gram = load(v + d, 1), load(g[0] + d, 1)
            pull = fma(load(terms.per_weight + d, 1), weight, load(terms.penalty + d, 1))
            residual = load(r + d, 1) - gram * here - pull * (here - load(terms.prior[row] + d, 1))
            guess = fma(load(g[1] + d, 1), maximum(weight, 0.0), gram + pull)
            inverse = where(guess > 1e-30, load(terms.free + d, 1) / guess, 0)
            dense, norm = fma(gram * here, here, dense), fma(inverse * residual, residual, norm)
            store(r + d, residual)
            store(p + d, inverse * residual)
            store(diagonal + d, gram + pull)
            store(scaling + d, inverse)
        loss += reduce_sum(dense) + _penalty(v, terms, row, weight, width)
        rho = np.float64(reduce_sum(norm))
        small = where(steps > 2, 1e-10, _ENOUGH) * rho
        for turn in range(steps):
            if not rho > small:
                break
            dense = zero
            for d in range(0, width, step):
                product = load(diagonal + d, 1) * load(p + d, 1)
                dense = fma(product, load(p + d, 1), dense)
                store(q + d, product)
            job = _PRODUCT if turn + 1 < steps else _CURVATURE  # the last step needs no new residual
            curvature = _visit(e, first, last, end, y, p, q, job)[0] + reduce_sum(dense)
            if not curvature > 0:
                break
            alpha, norm = rho / curvature, zero
            loss -= alpha * rho
            for d in range(0, width, step):
                residual = fma(load(q + d, 1), -alpha, load(r + d, 1))
                norm = fma(load(scaling + d, 1) * residual, residual, norm)
                store(v + d, fma(load(p + d, 1), alpha, load(v + d, 1)))
                store(r + d, residual)
            beta, rho = reduce_sum(norm) / rho, np.float64(reduce_sum(norm))
            for d in range(0, width, step):
                store(p + d, fma(load(p + d, 1), beta, load(scaling + d, 1) * load(r + d, 1)))
        losses, penalties = losses + loss, penalties + _penalty(v, terms, row, weight, width)
    out[task, 0], out[task, 1] = losses, penalties


@njit
def solve_by_gradients(
    team: Ptr, cuts: Ptr, e: Entries, terms: Terms, x: Mat, y: Mat, g: Mat, steps: int, out: Mat, work: Mat
) -> None:
    """Improve each row by `steps` preconditioned conjugate gradients.

    G is diagonal and is row 0 of `g`; row 1 is a typical y squared, for the preconditioner. Task n takes rows
    ``cuts[n]:cuts[n + 1]`` and writes their objective, and the penalty's part of it, to row n of `out`.
    """
    _descend(team, out.rows, cuts, e, terms, x, y, g, steps, out, work)


@njit
def _add_multiple(target: Ptr, source: Ptr, factor: float, start: int, stop: int) -> None:
    """``target += factor * source``, on the whole registers that cover `start` to `stop`."""
    for d in range(start - start % lanes(target), stop, lanes(target)):
        store(target + d, fma(load(source + d, 1), factor, load(target + d, 1)))


@njit
def _normal_equations(e: Entries, row: int, y: Mat, a: Mat, b: Ptr, stage: Ptr) -> tuple[float, float]:
    """Add ``sum w y y'`` to the upper triangle of `a` and ``sum c t y`` to `b`; return ``sum c t^2`` and ``sum w``."""
    ld, nr, last = a.rs, NV * lanes(a), e.indptr[row + 1]
    weighted, squares, weight = stage + _STAGE * ld, 0.0, 0.0
    for first in range(e.indptr[row], last, _STAGE):
        count = minimum(_STAGE, last - first)
        for j in range(count):
            t = np.float64(e.values[first + j])
            c = w = np.float64(e.weights[first + j]) if e.kind == WEIGHTED else 1.0
            if e.kind == IMPLICIT:
                c, w, t = abs(t), abs(t) - 1, where(t > 0, 1.0, 0.0)
            squares, weight, source = squares + c * t * t, weight + w, y[e.indices[first + j]]
            for d in range(0, y.cols, lanes(a)):
                value = convert(load(source + d, a), a)
                store(stage + (j * ld + d), value)
                store(weighted + (j * ld + d), value * w)
                store(b + d, fma(value, c * t, load(b + d, 1)))
        for i in range(0, a.rows, MR):
            left, out = (
                row_pointers(weighted + i, 1, None, a.rows - i, MR),
                row_pointers(a[i], ld, None, a.rows - i, MR),
            )
            for d in range(i - i % nr, a.rows, nr):
                store_tile(out, d, product_tile(count, left, ld, stage + d, ld, None, NV), None, True)
    return squares, weight


@njit
def _eliminate(a: Mat, r: Ptr, z: Ptr) -> float:
    """Set `z` to the step that solves A z = r in the unknowns where it is not 0; return the fall in the objective.

    `a` becomes its factors U'DU, and `r` is overwritten.
    """
    n, gain = a.rows, 0.0
    for i in range(n):
        z[i] = 1 / a[i, i] if z[i] and a[i, i] > 0 else 0.0
        for j in range(i + 1, n if z[i] else 0):
            factor = -a[i, j] * z[i]
            _add_multiple(a[j], a[i], factor, j, n)
            r[j] += factor * r[i]
        gain += r[i] * r[i] * z[i]
    for i in range(n - 1, -1, -1):
        z[i] *= r[i]
        for j in range(i):
            r[j] -= a[j, i] * z[i]
    return gain


@njit
def _solve_bounded(a: Mat, r: Ptr, free: Ptr, z: Ptr, x: Ptr, bounded: int) -> float:
    """Like `_eliminate` from a `z` of 0, keeping the first `bounded` elements of ``x + z`` non-negative.

    Coordinate descent finds which elements are positive, but crawls if A is ill-conditioned. So it takes turns with an
    exact step in those, which is taken again from any bound that stops it. That works in the rows after A.
    """
    n, gain, solved = a.rows, 0.0, False
    copy, residual, step = moved(a, n * a.rs), a[2 * n], a[2 * n + 1]
    for _ in range(_ROUNDS):
        for _ in range(_PASSES):
            same = True
            for i in range(n):
                if free[i] and a[i, i] > 0:
                    new = z[i] + r[i] / a[i, i]
                    new = maximum(new, -x[i]) if i < bounded else new
                    change = new - z[i]
                    if change:
                        same &= (i >= bounded) | ((new > -x[i]) & (z[i] > -x[i]))
                        z[i], gain = new, gain + change * (2 * r[i] - change * a[i, i])
                        _add_multiple(r, a[i], -change, 0, n)
            if same:
                break
            solved = False
        if solved:
            break
        while not solved:
            for i in range(n):
                residual[i], step[i] = r[i], free[i] * (i >= bounded or z[i] > -x[i])
                for d in range(i & -lanes(a), n, lanes(a)):
                    store(copy[i] + d, load(a[i] + d, 1))
            fall, share, blocked = _eliminate(copy, residual, step), 1.0, -1
            for i in range(bounded):
                if x[i] + z[i] + share * step[i] < 0:
                    share, blocked = -(x[i] + z[i]) / step[i], i
            for i in range(n):
                z[i] = -x[i] if i == blocked else z[i] + share * step[i]
                z[i] = maximum(z[i], -x[i]) if i < bounded else z[i]
                _add_multiple(r, a[i], -share * step[i], 0, n)
            gain, solved = gain + fall * share * (2 - share), blocked < 0
    return gain


@parallel
def _solve(
    task: int, worker: int, cuts: Ptr, e: Entries, terms: Terms, x: Mat, y: Mat, g: Mat, bound: int, out: Mat, work: Mat
) -> None:
    n, ld = g.rows, round_up(x.cols, NV * lanes(work))
    r = aligned(work[worker])
    z, b, stage = r + ld, r + 2 * ld, r + 3 * ld
    a = mat(stage + 2 * _STAGE * ld, n, n, ld, 1)
    losses = penalties = 0.0
    for row in range(cuts[task], cuts[task + 1]):
        if e.indptr[row] == e.indptr[row + 1]:
            continue
        v, prior = x[row], terms.prior[row]
        for d in range(0, ld, lanes(a)):
            store(b + d, splat(a, 0, 1))
            for i in range(n):
                store(a[i] + d, load_first(g[i] + d, n - d, 1))
        loss, weight = _normal_equations(e, row, y, a, b, stage)
        trace = 0.0
        for i in range(n):
            r[i], z[i], trace = b[i], terms.free[i] * (bound == 0), trace + a[i, i] * (i < terms.factors)
            for j in range(i):
                a[i, j] = a[j, i]
        for i in range(n):
            _add_multiple(r, a[i], -np.float64(v[i]), 0, n)
        # The objective is t'Ct - 2 b.x + x'Ax = t'Ct - (b + r).x, plus the penalty.
        for i in range(n):
            pull, gap = terms.penalty[i] + terms.per_weight[i] * weight, np.float64(v[i]) - prior[i]
            loss += pull * gap * gap - (b[i] + r[i]) * v[i]
            size = where(i < terms.factors, trace / terms.factors, a[i, i])
            pull = where(pull > _NEGLIGIBLE * size, pull, terms.ridge * size)
            r[i] -= pull * gap
            a[i, i] += pull
        loss -= _solve_bounded(a, r, terms.free, z, v, bound) if bound else _eliminate(a, r, z)
        for i in range(n):
            v[i] += z[i]
        losses, penalties = losses + loss, penalties + _penalty(v, terms, row, weight, x.cols)
    out[task, 0], out[task, 1] = losses, penalties


@njit
def solve_exactly(
    team: Ptr, cuts: Ptr, e: Entries, terms: Terms, x: Mat, y: Mat, g: Mat, bound: int, out: Mat, work: Mat
) -> None:
    """Solve each row's normal equations in float64, keeping its first `bound` elements non-negative.

    `g` is G without the padding, and `work` starts as zeros. The rest is as in `solve_by_gradients`.
    """
    _solve(team, out.rows, cuts, e, terms, x, y, g, bound, out, work)


@parallel
def _dots(task: int, worker: int, x: Mat, y: Mat, rows: Ptr, columns: Ptr, count: int, out: Ptr) -> None:
    for j in range(task * _PAIRS, minimum(task * _PAIRS + _PAIRS, count)):
        left, right, total = x[rows[j]], y[columns[j]], splat(out, 0, 2)
        for d in range(0, x.cols, lanes(total)):
            a, b = load_first(left + d, x.cols - d, total), load_first(right + d, x.cols - d, total)
            total = fma(convert(a, out), convert(b, out), total)
        out[j] = reduce_sum(total)


@njit
def paired_dots(team: Ptr, x: Mat, y: Mat, rows: Ptr, columns: Ptr, count: int, out: Ptr) -> None:
    """``out[j] = x[rows[j]] . y[columns[j]]`` in float64, for contiguous rows of any length."""
    _dots(team, ceil_div(count, _PAIRS), x, y, rows, columns, count, out)
