"""What the attention kernels share: the problem, and the scores of a panel of queries against a block of keys.

An *item* is one head of keys and values with the `group` heads of queries that share it. Its *rows* are those queries,
position by position: row t is query ``t // group`` of head ``t % group``. A *panel* is NR rows laid across the lanes,
so a softmax runs down the keys and needs no reduction within a vector. Scores are in base 2.
"""

import math
from typing import NamedTuple

from fastla._runtime.jit import njit
from fastla._runtime.machine import LINE_BYTES, MC, MR, NV, VECTOR_BYTES
from fastla._runtime.views import Mat, Ptr, block, mat, stack
from fastla.kernels.pack import moved, round_up
from fastla.kernels.simd import (
    Vec,
    any_lane,
    fma,
    gather,
    iota,
    lanes,
    load,
    load_first,
    maximum,
    minimum,
    prefetch,
    row_pointers,
    splat,
    store,
    store_first,
    transpose,
    where,
)
from fastla.kernels.simd.neural import decay2, load_flags
from fastla.kernels.spans import copy_row
from fastla.kernels.tile import product_tile, store_tile

KEYS = 96  # keys in a block: a multiple of MR and of every lane count
UNMASKED, BOOLEAN, ADDITIVE = range(3)
VISIBLE, BIASED = 1, 2  # bits: some key is seen; some key is hidden or has a bias
LOG2E = 1 / math.log(2)
_LOW = 4  # rows of a lower tile for the edge: head sizes are seldom multiples of MR
_ASIDE_BYTES = MC * NV * VECTOR_BYTES


class Problem(NamedTuple):
    """The matrices are those of the first item. Query i sees key j if ``low <= j - i <= high`` and the mask allows."""

    q: Mat
    k: Mat
    v: Mat
    flags: Mat  # a boolean mask, as bytes
    bias: Mat  # an additive mask
    masking: int
    axes: Mat  # for each batch axis, the fastest first: its length, then the strides of q, k, v and the mask
    group: int
    q_head: int  # stride between the heads of a group
    mask_head: int
    low: int
    high: int
    factor: float  # the scale, times log2(e)
    lowest: float  # the least finite number of the dtype


@njit
def select(p: Problem, item: int) -> Problem:
    """The problem with the matrices of one item."""
    q = k = v = mask = 0
    for axis in range(p.axes.rows):
        place, item = item % p.axes[axis, 0], item // p.axes[axis, 0]
        q, k = q + place * p.axes[axis, 1], k + place * p.axes[axis, 2]
        v, mask = v + place * p.axes[axis, 3], mask + place * p.axes[axis, 4]
    shifted = moved(p.q, q), moved(p.k, k), moved(p.v, v), moved(p.flags, mask), moved(p.bias, mask)
    return Problem(*(shifted + p[5:]))


@njit(inline=True)
def result_row(p: Problem, item: int, t: int) -> int:
    """Where row t of an item lies in an array of shape (items, group, queries, ...)."""
    return (item * p.group + t % p.group) * p.q.rows + t // p.group


@njit(inline=True)
def band(p: Problem, t: int, count: int, start: int, stop: int) -> tuple[int, int]:
    """The keys from `start` to `stop` that are within reach of any of `count` rows from t on."""
    return maximum(start, t // p.group + p.low), minimum(stop, (t + count - 1) // p.group + p.high + 1)


@njit
def turn(source: Ptr, lds: int, rows: int, cols: int, target: Ptr, ldt: int) -> None:
    """Transpose between buffers that are padded to whole vectors both ways."""
    step = lanes(source)
    for i in range(0, rows, step):
        lines = row_pointers(source + i * lds, lds, None, step, source)
        for j in range(0, cols, step):
            transpose(lines, j, row_pointers(target + j * ldt, ldt, None, step, source), i)


@njit
def fill(target: Ptr, ld: int, rows: int, value: float) -> None:
    """Set rows of a panel."""
    for i in range(rows):
        store(target + i * ld, splat(target, value, NV))


@njit
def load_queries(p: Problem, t: int, count: int, rows: Ptr, ld: int, panel: Ptr) -> None:
    """The scaled queries from row t on, as NR `rows` and as a `panel`. The last of `count` fills the spare lanes."""
    nr = NV * lanes(rows)
    for r in range(nr):
        row = t + minimum(r, count - 1)
        copy_row(p.q[row // p.group] + row % p.group * p.q_head, p.q.cs, p.q.cols, p.factor, rows + r * ld)
    turn(rows, ld, nr, p.q.cols, panel, nr)


@njit
def add_nonzero_terms(a: Mat, b: Mat, c: Mat) -> None:
    """C += A B without the terms that have a zero factor, so that a hidden NaN or infinity has no effect."""
    for i in range(c.rows):
        for j in range(0, c.cols, lanes(c)):
            total = splat(c, 0, 1)
            for k in range(a.cols):
                if a[i, k] != 0:
                    x = gather(b[k] + j * b.cs, b.cs, c.cols - j, 1)
                    total = where(x == 0, total, fma(x, a[i, k], total))
            store_first(c[i] + j, load_first(c[i] + j, c.cols - j, 1) + total, c.cols - j)


@njit
def multiply_panel(a: Mat, b: Ptr, ldb: int, c: Ptr, ldc: int, add: bool) -> None:
    """C = A B or C += A B, where B and C are NR wide. Anything more in this loop makes LLVM spill the tile."""
    i = 0
    while a.rows - i > _LOW:
        tile = product_tile(a.cols, row_pointers(a[i], a.rs, None, a.rows - i, MR), a.cs, b, ldb, None, NV)
        store_tile(row_pointers(c + i * ldc, ldc, None, a.rows - i, MR), 0, tile, None, add)
        i += MR
    if i < a.rows:
        low = product_tile(a.cols, row_pointers(a[i], a.rs, None, a.rows - i, _LOW), a.cs, b, ldb, None, NV)
        store_tile(row_pointers(c + i * ldc, ldc, None, a.rows - i, _LOW), 0, low, None, add)


@njit
def _multiply_narrow(a: Mat, b: Ptr, ldb: int, c: Mat) -> None:
    """C = A B, where B and C are narrower than the tile and padded to whole vectors."""
    for i in range(0, a.rows, MR):
        rows, out = row_pointers(a[i], a.rs, None, a.rows - i, MR), row_pointers(c[i], c.rs, None, a.rows - i, MR)
        paired = 2 * lanes(c) if NV > 2 and c.cols > lanes(c) else 0
        if paired:
            store_tile(out, 0, product_tile(a.cols, rows, a.cs, b, ldb, None, 2), None, False)
        if paired < c.cols:
            store_tile(out, paired, product_tile(a.cols, rows, a.cs, b + paired, ldb, None, 1), None, False)


@njit
def accumulate(a: Mat, b: Ptr, ldb: int, c: Mat, masked: bool) -> None:
    """C += A B, where the rows of B are padded to whole tiles. If `masked`, zero times NaN adds nothing."""
    nr, aside = NV * lanes(c), stack(c, _ASIDE_BYTES)
    for j in range(0, c.cols, nr):
        if not masked and j + nr <= c.cols:
            multiply_panel(a, b + j, ldb, c.ptr + j, c.rs, True)
            continue
        for i in range(0, c.rows, MC):
            left, out = block(a, i, 0, MC, a.cols), block(c, i, j, MC, nr)
            if out.cols > nr - lanes(c):
                multiply_panel(left, b + j, ldb, aside, nr, False)
            else:
                _multiply_narrow(left, b + j, ldb, mat(aside, out.rows, out.cols, nr, 1))
            total = splat(c, 0, NV)
            for r in range(out.rows):
                total += load(aside + r * nr, NV)
            if masked and any_lane((total != total) & (iota(total) < out.cols)):
                add_nonzero_terms(left, mat(b + j, a.cols, nr, ldb, 1), out)
                continue
            for r in range(out.rows):
                store_first(out[r], load_first(out[r], out.cols, NV) + load(aside + r * nr, NV), out.cols)


@njit
def exponentiate(s: Ptr, ld: int, n: int, peaks: Ptr, totals: Ptr) -> None:
    """Turn n rows of a panel's scores into 2^(s - m), and add them to `totals`.

    One vector at a time, since the constants take most of 16 registers.
    """
    for lane in range(0, NV * lanes(s), lanes(s)):
        peak, total, at = load(peaks + lane, 1), splat(s, 0, 1), s + lane
        for _ in range(n):
            weight = decay2(load(at, 1) - peak)
            store(at, weight)
            total, at = total + weight, at + ld
        store(totals + lane, load(totals + lane, 1) + total)


@njit(inline=True)
def _flags_to_bias(flags: Ptr, stride: int, n: int, out: Ptr) -> None:
    whole = n - n % lanes(out) if stride == 1 else 0
    for j in range(0, whole, lanes(out)):
        store(out + j, where(load_flags(flags + j, out), splat(out, 0, 1), -math.inf))
    for j in range(whole, n):
        out[j] = where(flags[j * stride] != 0, 0.0, -math.inf)


@njit
def mask_rows(p: Problem, t: int, first: int, out: Mat) -> int:
    """Copy the mask from row t and key `first` on into `out`, as a bias, and return its `VISIBLE` and `BIASED` bits."""
    step, n, query, head = lanes(out), out.cols, t // p.group, t % p.group
    visible = changed = splat(out, 0, 1)
    for r in range(out.rows):
        row, at = out[r], head * p.mask_head
        if p.masking == ADDITIVE:
            given = p.bias[query] + (at + first * p.bias.cs)
            for j in range(0, n, LINE_BYTES * step // VECTOR_BYTES):
                prefetch(given + (KEYS + j))
            copy_row(given, p.bias.cs, n, 1.0, row)
        else:
            flags = p.flags[query] + (at + first * p.flags.cs)
            prefetch(flags + KEYS)
            prefetch(flags + (KEYS + LINE_BYTES))
            _flags_to_bias(flags, p.flags.cs, n, row)
        for j in range(n, round_up(n, step)):
            row[j] = row[0]
        for j in range(0, n, step):
            bias = load(row + j, 1)
            visible, changed = where(bias != -math.inf, 1, visible), where(bias != 0, 1, changed)
        query, head = (query + 1, 0) if head + 1 == p.group else (query, head + 1)
    return VISIBLE * any_lane(visible != 0) + BIASED * any_lane(changed != 0)


@njit(inline=True)
def biased(score: Vec, bias: Vec, lowest: float) -> Vec:
    """A base-2 score plus a natural bias. Only minus infinity hides a key, and it does so whatever the score."""
    return where(bias == -math.inf, bias, score + maximum(lowest, bias * LOG2E))


@njit
def scores(p: Problem, t: int, count: int, first: int, n: int, panel: Ptr, s: Ptr, ld: int, work: Ptr) -> int:
    """Score a panel against n keys from `first` on, a key to a row of `s`, with minus infinity where one is hidden.

    Returns the `VISIBLE` and `BIASED` bits, or 0 with nothing computed if the mask hides every key. `work` holds two
    blocks of scores.
    """
    nr, state = NV * lanes(s), VISIBLE
    if p.masking != UNMASKED:
        down = p.flags.rs + p.bias.rs  # the mask that is not in use has no strides
        if down == 1 and p.group == 1:  # stored a key to a row already
            turned = Problem(p.q, p.k, p.v, p.flags.T, p.bias.T, *p[5:])
            state = mask_rows(turned, first, t, mat(work + nr * KEYS, n, count, nr, 1))
        else:
            shared = down == 0 and p.mask_head == 0
            state = mask_rows(p, t, first, mat(work, 1 if shared else count, n, KEYS, 1))
            if state == VISIBLE | BIASED:
                turn(work, 0 if shared else KEYS, nr, n, work + nr * KEYS, nr)
        if not state & VISIBLE:
            return 0
    multiply_panel(block(p.k, first, 0, n, p.k.cols), panel, nr, s, ld, False)
    for j in range(n if state & BIASED else 0):
        bias = load(work + nr * (KEYS + j), NV)
        store(s + j * ld, biased(load(s + j * ld, NV), where(iota(bias) < count, bias, -math.inf), p.lowest))
    if first < (t + count - 1) // p.group + p.low or first + n - 1 > t // p.group + p.high:
        state |= BIASED
        for j in range(n):
            row = load(s + j * ld, NV)
            start, stop = (first + j - p.high) * p.group - t, (first + j - p.low + 1) * p.group - t
            store(s + j * ld, where((iota(row) >= start) & (iota(row) < stop), row, -math.inf))
    return state
