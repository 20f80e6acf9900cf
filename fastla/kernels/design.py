"""Passes over a design matrix for linear models, in float64 whatever its dtype.

A pass takes a block of rows, gets their scores z = (X - shift) coef + constant, turns these into residuals r, and adds
(X - shift)' r to the gradient while the block is still in cache. Every matrix but X has one row for each target.
"""

from typing import NamedTuple

import numpy as np

from fastla._runtime.jit import njit
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, block, stack
from fastla.kernels.pack import ceil_div
from fastla.kernels.simd import (
    Vec,
    convert,
    exp,
    fma,
    gather,
    iota,
    lanes,
    load,
    load_first,
    maximum,
    minimum,
    prefetch,
    reduce_sum,
    row_pointers,
    splat,
    store,
    store_first,
    where,
)
from fastla.kernels.softmax import log1p_unit
from fastla.kernels.sparse import Csr

# FORWARD: out = z, and no gradient.
# BACKWARD: r = y.
# RESIDUAL: r = w (y - z), with the loss w (y - z)^2.
# LOGISTIC: for y of -1 or 1, the loss is w log(1 + exp(-y z)), r is minus its slope and `out` its curvature.
FORWARD, BACKWARD, RESIDUAL, LOGISTIC = range(4)
MAX_HEIGHT = 512  # rows in a block
_SCORE_BYTES = 8 * MAX_HEIGHT


class Pass(NamedTuple):
    mode: int
    coef: Mat
    constant: Ptr
    y: Mat
    w: Ptr
    weighted: bool
    out: Mat
    sums: Mat  # zeroed, a row for each chunk and target: the loss, the sum of r, the gradient, then slack


@njit
def _link(job: Pass, target: int, first: int, count: int, z: Ptr, sums: Ptr) -> None:
    """Turn the products in `z`, those of `count` rows from `first` on, into residuals."""
    loss = total = zero = splat(z, 0, 1)
    for i in range(0, count, lanes(z)):
        at, used = first + i, count - i
        score = where(iota(zero) < used, load(z + i, 1) + job.constant[target], 0)
        if job.mode == FORWARD:
            store_first(job.out[target] + at, score, used)
            continue
        r = y = load_first(job.y[target] + at, used, 1)
        w = load_first(job.w + at, used, 1) if job.weighted else where(iota(zero) < used, zero + 1, 0)
        if job.mode == RESIDUAL:
            r = w * (y - score)
            loss = fma(r, y - score, loss)
        elif job.mode == LOGISTIC:
            margin = y * score
            e = exp(-abs(margin))
            likelier = 1 / (1 + e)
            r = w * y * where(margin > 0, e * likelier, likelier)
            loss = fma(w, maximum(0, -margin) + log1p_unit(e), loss)
            store_first(job.out[target] + at, w * e * likelier * likelier, used)
        total += r
        store(z + i, r)
    sums[0] += reduce_sum(loss)
    sums[1] += reduce_sum(total)


@njit(inline=True)
def _wide(source: Ptr, like: Ptr) -> Vec:
    return convert(load(source, like), np.float64)


@njit
def _edge(row: Ptr, stride: int, used: int, like: Ptr) -> Vec:
    return convert(gather(row, stride, used, like), np.float64)


@njit
def _dots(m: Mat, shift: Ptr, turned: bool, v: Ptr, out: Ptr) -> None:
    """``out += (m - shift) v``. The shift is one a column, or if `turned` one a row. `out` needs 3 of slack."""
    step = lanes(v)
    whole = m.cols - m.cols % step if m.cs == 1 else 0
    for i in range(0, m.rows, 4):
        count = minimum(4, m.rows - i)
        rows, own = row_pointers(m[i], m.rs, None, count, 4), row_pointers(shift + i, 1, None, count, 4)
        s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = splat(v, 0, 1)
        if turned:
            t0, t1, t2, t3 = t0 + own[0][0], t0 + own[1][0], t0 + own[2][0], t0 + own[3][0]
        for j in range(0, m.cols, step):
            if j < whole:
                a0, a1, a2, a3 = (
                    _wide(rows[0] + j, v),
                    _wide(rows[1] + j, v),
                    _wide(rows[2] + j, v),
                    _wide(rows[3] + j, v),
                )
                factor = load(v + j, 1)
            else:
                at, used = j * m.cs, m.cols - j
                a0, a1 = _edge(rows[0] + at, m.cs, used, v), _edge(rows[1] + at, m.cs, used, v)
                a2, a3 = _edge(rows[2] + at, m.cs, used, v), _edge(rows[3] + at, m.cs, used, v)
                factor = load_first(v + j, used, 1)
            if not turned:
                t0 = t1 = t2 = t3 = load(shift + j, 1)
            s0, s1 = fma(a0 - t0, factor, s0), fma(a1 - t1, factor, s1)
            s2, s3 = fma(a2 - t2, factor, s2), fma(a3 - t3, factor, s3)
        out[i] += reduce_sum(s0)
        out[i + 1] += reduce_sum(s1) if count > 1 else 0.0
        out[i + 2] += reduce_sum(s2) if count > 2 else 0.0
        out[i + 3] += reduce_sum(s3) if count > 3 else 0.0


@njit
def _combine(m: Mat, shift: Ptr, turned: bool, v: Ptr, out: Ptr, ahead: int) -> None:
    """``out += (m - shift)' v``, in whole vectors, while memory `ahead` of `m` is fetched."""
    step = lanes(v)
    whole = m.cols - m.cols % step if m.cs == 1 else 0
    for i in range(0, m.rows, 4):
        count = minimum(4, m.rows - i)
        rows, own = row_pointers(m[i], m.rs, None, count, 4), row_pointers(shift + i, 1, None, count, 4)
        v0, v1 = v[i], v[i + 1] if count > 1 else 0.0
        v2, v3 = v[i + 2] if count > 2 else 0.0, v[i + 3] if count > 3 else 0.0
        t0 = t1 = t2 = t3 = splat(v, 0, 1)
        if turned:
            t0, t1, t2, t3 = t0 + own[0][0], t0 + own[1][0], t0 + own[2][0], t0 + own[3][0]
        for j in range(0, m.cols, step):
            if j < whole:
                a0, a1, a2, a3 = (
                    _wide(rows[0] + j, v),
                    _wide(rows[1] + j, v),
                    _wide(rows[2] + j, v),
                    _wide(rows[3] + j, v),
                )
                for r in range(4):
                    prefetch(rows[r] + (j + ahead))
            else:
                at, used = j * m.cs, m.cols - j
                a0, a1 = _edge(rows[0] + at, m.cs, used, v), _edge(rows[1] + at, m.cs, used, v)
                a2, a3 = _edge(rows[2] + at, m.cs, used, v), _edge(rows[3] + at, m.cs, used, v)
            if not turned:
                t0 = t1 = t2 = t3 = load(shift + j, 1)
            store(out + j, fma(a0 - t0, v0, fma(a1 - t1, v1, fma(a2 - t2, v2, (a3 - t3) * v3))) + load(out + j, 1))


@parallel
def _dense(task: int, worker: int, x: Mat, shift: Ptr, cut: tuple[int, int, int], job: Pass) -> None:
    chunk, height, width = cut
    across, targets, z = ceil_div(x.cols, width), job.y.rows, stack(np.float64, _SCORE_BYTES)
    slot, left = task // across, task % across * width
    last, turned = minimum((slot + 1) * chunk, x.rows), x.cs != 1 and x.rs == 1
    spare = stack(np.float64, 16)  # takes the totals from all strips but the first
    for first in range(slot * chunk, last, height):
        rows = block(x, first, left, minimum(height, last - first), width)
        for target in range(targets):
            sums = job.sums[slot * targets + target]
            for i in range(0, rows.rows, lanes(z)):
                store(z + i, splat(z, 0, 1))
            if job.mode != BACKWARD:
                if turned:
                    _combine(rows.T, shift, True, job.coef[target], z, 4 * x.cs)
                else:
                    _dots(rows, shift, False, job.coef[target], z)
            _link(job, target, first, rows.rows, z, spare if left else sums)
            if job.mode != FORWARD:
                if turned:
                    _dots(rows.T, shift + left, True, z, sums + (2 + left))
                else:
                    ahead = (4 if job.mode == BACKWARD else height) * x.rs
                    _combine(rows, shift + left, False, z, sums + (2 + left), ahead)


@njit
def dense_pass(team: Ptr, x: Mat, shift: Ptr, cut: tuple[int, int, int], job: Pass) -> None:
    """`shift` ends in a vector of zeros. `cut` is the rows of a chunk and of a block, and the columns of a task.

    Only a BACKWARD pass may divide the columns, at a multiple of 16.
    """
    _dense(team, ceil_div(x.rows, cut[0]) * ceil_div(x.cols, cut[2]), x, shift, cut, job)


@parallel
def _sparse(task: int, worker: int, x: Csr, bounds: Ptr, job: Pass) -> None:
    targets, z, data, indices = job.y.rows, stack(np.float64, _SCORE_BYTES), x.data, x.indices
    slot, target = task // targets, task % targets
    coef, sums = job.coef[target], job.sums[task]
    for first in range(bounds[slot], bounds[slot + 1], MAX_HEIGHT // 4):
        count, starts = minimum(MAX_HEIGHT // 4, bounds[slot + 1] - first), x.indptr + first
        for i in range(count if job.mode != BACKWARD else 0):
            even = odd = 0.0
            k, end = starts[i], starts[i + 1]
            while k + 1 < end:
                even, odd = fma(data[k], coef[indices[k]], even), fma(data[k + 1], coef[indices[k + 1]], odd)
                k += 2
            z[i] = (fma(data[k], coef[indices[k]], even) if k < end else even) + odd
        _link(job, target, first, count, z, sums)
        for i in range(count if job.mode != FORWARD else 0):
            r = z[i]
            for k in range(starts[i], starts[i + 1]):
                sums[indices[k] + 2] += r * data[k]


@njit
def sparse_pass(team: Ptr, x: Csr, chunks: int, bounds: Ptr, job: Pass) -> None:
    """A pass without a shift, in which chunk c is the rows from ``bounds[c]`` to ``bounds[c + 1]``."""
    _sparse(team, chunks * job.y.rows, x, bounds, job)
