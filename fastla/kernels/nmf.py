"""Updates of one factor W of ``X ~ W H``, with the other fixed. The same kernels update H' from X'.

Every matrix here has contiguous rows of whole vectors, whose spare columns are zero.
"""

import math
from typing import NamedTuple

from fastla._runtime.jit import njit
from fastla._runtime.machine import MR, VECTOR_BYTES
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, aligned
from fastla.kernels.simd import (
    any_lane,
    convert,
    fma,
    lanes,
    load,
    maximum,
    minimum,
    reduce_sum,
    row_pointers,
    splat,
    sqrt,
    store,
    transpose,
    where,
)
from fastla.kernels.sparse import Csr
from fastla.kernels.tile import product_tile, store_tile

_VECTORS = 8  # of rows in a tile: enough independent sums to keep the multipliers busy
TILE_BYTES = _VECTORS * VECTOR_BYTES


class Sweeps(NamedTuple):
    """For each row w, the problem of minimising ``w'Gw / 2 - (b - l1)'w`` over w >= 0."""

    g: Mat
    inverse: Ptr  # of G's diagonal, and 0 where that is 0
    order: Ptr  # of the coordinates
    l1: float
    most: int  # sweeps
    tol: float  # a row rests once a sweep moves it by this share of its size, both in squares weighted by G's diagonal
    shrink: float  # or by this share of what its first sweep did
    beta: float  # of the extrapolation


@njit
def _turn(source: Ptr, source_step: int, target: Ptr, target_step: int, rows: int, cols: int) -> None:
    step = lanes(source)
    for i in range(0, rows, step):
        lines = row_pointers(source + i * source_step, source_step, None, step, source)
        for j in range(0, cols, step):
            transpose(lines, j, row_pointers(target + j * target_step, target_step, None, step, source), i)


@njit
def _sweep_tile(s: Sweeps, w: Ptr, b: Ptr, restless: Ptr, sums: Ptr) -> None:
    """Coordinate descent with one row in each lane. Adds the first sweep's movement and the objective to `sums`."""
    k, height = s.g.rows, _VECTORS * lanes(w)
    zero = splat(w, 0, _VECTORS)
    active, limit = zero + 1, zero
    for sweep in range(s.most):
        moved = size = zero
        for at in range(k):
            j = s.order[at]
            slope = product_tile(k, row_pointers(s.g[j], 0, None, 1, 1), 1, w, height, None, _VECTORS)[0]
            old = load(w + j * height, zero)
            new = maximum(0, fma((load(b + j * height, zero) - s.l1 - slope) * s.inverse[j], active, old))
            store(w + j * height, new)
            moved, size = fma((new - old) * s.g[j, j], new - old, moved), fma(new * s.g[j, j], new, size)
        if sweep == 0:
            sums[0] += reduce_sum(moved)
            limit = moved * s.shrink
        going = moved > fma(size, s.tol, limit)
        active = where(going, active, zero)
        if not any_lane(going):
            break
    store(restless, active)
    objective = zero
    for j in range(k):
        slope = product_tile(k, row_pointers(s.g[j], 0, None, 1, 1), 1, w, height, None, _VECTORS)[0]
        objective = fma(fma(slope, 0.5, s.l1 - load(b + j * height, zero)), load(w + j * height, zero), objective)
    sums[1] += reduce_sum(objective)


@parallel
def _hals(
    task: int, worker: int, s: Sweeps, b: Mat, w: Mat, y: Mat, chunk: int, restless: Ptr, out: Mat, scratch: Mat
) -> None:
    step, width, k = lanes(w), w.cols, s.g.rows
    height, sums = _VECTORS * step, out[task]
    tile = aligned(scratch[worker])
    right, gram = tile + height * width, tile + 2 * height * width
    first = task * chunk
    for top in range(first, minimum(first + chunk, w.rows), height):
        _turn(y[top], width, tile, height, height, width)
        _turn(b[top], width, right, height, height, width)
        _sweep_tile(s, tile, right, restless + top, sums)
        _turn(tile, height, right, width, width, height)
        plain, ahead = w[top], y[top]
        for at in range(0, height * width, step):
            new = load(right + at, 1)
            store(ahead + at, maximum(0, fma(new - load(plain + at, 1), s.beta, new)))
            store(plain + at, new)
        for i in range(0, k, MR):
            left = row_pointers(ahead + i, 1, None, k - i, MR)
            rows = row_pointers(gram + i * width, width, None, k - i, MR)
            for j in range(0, minimum(i + MR, k), step):
                store_tile(rows, j, product_tile(height, left, width, ahead + j, width, None, 1), None, top > first)
    for i in range(k):
        for j in range(i + 1):
            sums[2 + i * k + j] = sums[2 + j * k + i] = gram[i * width + j]


@njit
def hals(team: Ptr, s: Sweeps, b: Mat, w: Mat, y: Mat, chunk: int, restless: Ptr, out: Mat, scratch: Mat) -> None:
    """Sweep from Y to a new W, and set Y to ``max(0, new + beta (new - W))``. The rows are whole tiles.

    Each `chunk` of rows fills a zeroed float64 row of `out`: its movement, its objective and its part of Y'Y.
    `restless` becomes 1 for the rows that ran out of sweeps.
    """
    _hals(team, out.rows, s, b, w, y, chunk, restless, out, scratch)


class Ratios(NamedTuple):
    """For each row w, the problem of minimising ``sums'w - x'log(H'w) + l2 |w|^2 / 2`` over w >= 0."""

    sums: Ptr  # of the rows of H, plus l1; 1 in place of 0
    floor: Ptr  # the least value of each coordinate, from which it can still grow back
    l2: float
    most: int  # updates; with none, only the loss is taken
    tol: float  # a row rests once an update moves this share of its fitted total
    tiny: float  # the least fitted value to divide by


@njit
def _ratio_sums(x: Csr, i: int, w: Ptr, h: Mat, tiny: float, logs: bool, out: Ptr) -> float:
    """``out = H (x / H'w)``, four entries of x at a time. With `logs`, returns ``x'log(x / H'w)`` instead."""
    zero, total, least, last = splat(w, 0, 1), 0.0, convert(tiny, w), x.indptr[i + 1]
    for j in range(0, h.cols, lanes(w)):
        store(out + j, zero)
    for at in range(x.indptr[i], last, 4):
        h0, h1, h2, h3 = row_pointers(h.ptr, h.rs, x.indices + at, last - at, 4)
        d0 = d1 = d2 = d3 = zero
        for j in range(0, h.cols, lanes(w)):
            v = load(w + j, 1)
            d0, d1 = fma(load(h0 + j, 1), v, d0), fma(load(h1 + j, 1), v, d1)
            d2, d3 = fma(load(h2 + j, 1), v, d2), fma(load(h3 + j, 1), v, d3)
        none = convert(0, w)
        x0, x1 = x.data[at], x.data[at + 1] if at + 1 < last else none
        x2, x3 = x.data[at + 2] if at + 2 < last else none, x.data[at + 3] if at + 3 < last else none
        r0, r1 = x0 / maximum(reduce_sum(d0), least), x1 / maximum(reduce_sum(d1), least)
        r2, r3 = x2 / maximum(reduce_sum(d2), least), x3 / maximum(reduce_sum(d3), least)
        if logs:
            for value, ratio in ((x0, r0), (x1, r1), (x2, r2), (x3, r3)):
                total += value * math.log(ratio) if ratio > 0 else 0.0
            continue
        for j in range(0, h.cols, lanes(w)):
            pairs = fma(load(h0 + j, 1), r0, load(h1 + j, 1) * r1) + fma(load(h2 + j, 1), r2, load(h3 + j, 1) * r3)
            store(out + j, load(out + j, 1) + pairs)
    return total


@parallel
def _multiplicative(
    task: int, worker: int, r: Ratios, x: Csr, bounds: Ptr, w: Mat, h: Mat, out: Ptr, scratch: Mat
) -> None:
    pull, total = aligned(scratch[worker]), 0.0
    for i in range(bounds[task], bounds[task + 1]):
        row = w[i]
        for _ in range(maximum(r.most, 1)):
            total += _ratio_sums(x, i, row, h, r.tiny, r.most == 0, pull)
            moved = size = splat(row, 0, 1)
            for j in range(0, w.cols if r.most else 0, lanes(row)):
                # The minimum of the majoriser: l2 new^2 + sums new = old pull.
                old, sums = load(row + j, 1), load(r.sums + j, 1)
                mass = old * load(pull + j, 1)
                new = mass / ((sums + sqrt(fma(mass, 4 * r.l2, sums * sums))) * 0.5 if r.l2 else sums)
                new = where(mass > 0, maximum(new, load(r.floor + j, 1)), new)
                store(row + j, new)
                moved, size = fma(abs(new - old), sums, moved), fma(new, sums, size)
            if reduce_sum(moved) <= r.tol * reduce_sum(size):
                break
    out[task] = total


@njit
def multiplicative(
    team: Ptr, r: Ratios, x: Csr, tasks: int, bounds: Ptr, w: Mat, h: Mat, out: Ptr, scratch: Mat
) -> None:
    """Updates of W for the Kullback-Leibler loss; `h` is H'. Task t takes rows ``bounds[t]:bounds[t + 1]``."""
    _multiplicative(team, tasks, r, x, bounds, w, h, out, scratch)
