"""The estimate of `top_k` for many queries: a register tile over rounded copies of the rows.

Rows are measured from a centre, since a copy's error grows with its length. With q and c less the centre, a distance
under T is ``q.c - |c|^2 / 2 > (|q|^2 - T^2) / 2``, and between rows of length 1 a cosine of w is T^2 = 2 - 2 w. For DOT
only c is centred, and the test is on q.c / |q|. The left side is estimated from above, and the right is the *bar*.
"""

from typing import NamedTuple

import numpy as np

from fastla._runtime.jit import njit
from fastla._runtime.machine import LINE_BYTES, MR, NV, VECTOR_BYTES
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, aligned, block, mat, stack
from fastla.kernels.pack import ceil_div, pack
from fastla.kernels.shortlist import BAR, settle
from fastla.kernels.simd import (
    any_lane,
    first_lane,
    fma,
    iota,
    lanes,
    load,
    maximum,
    minimum,
    prefetch,
    reduce_max,
    reduce_sum,
    row_pointers,
    splat,
    sqrt,
    store,
    where,
)
from fastla.kernels.simd.coarse import LENGTH, coarse_tile, store_bytes, store_coarse
from fastla.kernels.top_k import (
    COSINE,
    DOT,
    EUCLIDEAN,
    HALVINGS,
    PAD,
    ROWS,
    Search,
    load_row,
    normalise,
    offer,
    row_dot,
)

PANEL = NV * VECTOR_BYTES // 4  # queries across a tile
STEP, SLACK, OFFSET, SIZE = range(4)  # the columns of `Coarse.terms`
_TILE_BYTES, _QUERY_BYTES = 4 * PANEL * (MR + 3), 8 * PANEL * 3
SAMPLE = 32  # rows that give the centre
_SAMPLE_BYTES = SAMPLE * VECTOR_BYTES
_WAIT = 8  # pairs that are scored together
_QUEUE_BYTES = 8 * (_WAIT + MR * PANEL)
_HUGE = 1e9  # a row this many units long is not estimated


class Coarse(NamedTuple):
    """Rounded copies of rows.

    A row's terms, in units, are the STEP that a 1 in its copy stands for; its SLACK, which is
    ``errors[0] * its length + errors[1] * the length of its rounding error``; the OFFSET ``-|c|^2 / 2``; and its SIZE.
    """

    words: Mat
    terms: Mat
    depth: int  # words in use
    in_bytes: bool
    errors: tuple[float, float]
    centre: Ptr  # padded, then a bound on its length
    unit: float  # a typical distance from the centre, which keeps the terms inside float32's range


@njit
def find_centre(team: Ptr, sample: Mat, centre: Ptr) -> float:
    """Set `Coarse.centre` from the middle half of each column of up to SAMPLE padded rows. Returns `Coarse.unit`."""
    count, quarter, step, held = sample.rows, sample.rows // 4, lanes(centre), stack(centre, _SAMPLE_BYTES)
    length = inner = outer = splat(centre, 0, 1)
    for d in range(0, sample.cols, step):
        for i in range(count):  # an insertion sort in each lane
            value = load(sample[i] + d, 1)
            for at in range(0, i * step, step):
                other = load(held + at, 1)
                store(held + at, minimum(value, other))
                value = maximum(value, other)
            store(held + i * step, value)
        mean = splat(centre, 0, 1)
        for i in range(quarter, count - quarter):
            mean = fma(load(held + i * step, 1), 1 / (count - 2 * quarter), mean)
        store(centre + d, mean)
        length += abs(mean)
        inner = maximum(load(held + (count - 1 - quarter) * step, 1) - load(held + quarter * step, 1), inner)
        outer = maximum(load(held + (count - 1) * step, 1) - load(held, 1), outer)
    centre[sample.cols] = reduce_sum(length)
    return where(reduce_max(inner) > 0, reduce_max(inner), where(reduce_max(outer) > 0, reduce_max(outer), 1.0))


@njit
def _round_to_bytes(row: Ptr, size: int, scale: float, signed: bool, words: Ptr, depth: int) -> tuple[float, float]:
    """Store as large a multiple of `row` as `coarse_tile` allows; return the factor and the length of the error.

    ``row * scale`` has length 1 or 0.
    """
    zero = splat(row, 0, 2)
    lane = iota(zero)
    low = (lane < 2) | (abs(lane - 4.5) < 1) | (abs(lane - 8.5) < 1) | (abs(lane - 12.5) < 1)
    squares = peaks = errors = sums = zero
    for d in range(0, size, PAD):
        value = load(row + d, 2) * scale
        squares = fma(value, value, squares)
        peaks = maximum(abs(value) + abs(load(row + d + 1, 2) * scale) if signed else abs(value), peaks)
    half = reduce_sum(where(low, squares, 0))
    room = 181 - sqrt((size + 2) / 8)  # 181^2 fits in int16, and rounding may lengthen a half by this much
    scale *= minimum(room / sqrt(maximum(half, 1 - half)), 126.9 / reduce_max(peaks))
    shift = 0.0 if signed else 128.0
    for d in range(0, size, PAD):
        value = fma(load(row + d, 2), scale, shift)
        whole = store_bytes(words, d, value)
        errors, sums = fma(whole - value, whole - value, errors), sums + whole
    if signed:  # take back the other operand's 128
        first, second = reduce_sum(where(low, sums, 0)), reduce_sum(where(low, 0, sums))
        store_coarse(words, 2 * depth, -128 * where(lane == 0, splat(row, first, 2), second))
    return scale, sqrt(reduce_sum(errors))


@parallel
def _round(task: int, worker: int, s: Search, x: Mat, queries: bool, out: Coarse) -> None:
    row, centre = s.work[worker], s.zeros if queries and s.metric == DOT else out.centre
    line = LINE_BYTES * lanes(x) // VECTOR_BYTES
    for i in range(task * ROWS, minimum(task * ROWS + ROWS, x.rows)):
        for at in range(0, minimum(x.cols, 8 * line), line):
            prefetch(x[i + 8] + at)
        length = load_row(x[i], x.cs, x.cols, s.zeros if s.metric == COSINE else centre, row)
        if length - length != 0:
            s.failed[0] = 1
        # A zero row's cosine is 0, as if it lay a step of 1 away in a direction of its own.
        aside = where(s.metric == COSINE and length == 0, 1 / out.unit, 0.0)
        if s.metric == COSINE:
            length = normalise(row, x.cols, length, centre)
        unit = length if queries and s.metric == DOT and length > 0 else out.unit
        known = length / unit + aside < _HUGE and (length == 0 or length > 1e-300)
        n, scale, error = where(known, length / unit, 0.0), where(known and length > 0, 1 / length, 0.0), 0.0
        if out.in_bytes:
            scale, error = _round_to_bytes(row, x.cols, scale, queries, out.words[i], out.depth)
        else:
            scale *= LENGTH
            for d in range(0, x.cols, PAD):
                store_coarse(out.words[i], d, load(row + d, 2) * scale)
        step, terms = where(scale > 0, 1 / (scale * unit), 0.0), out.terms[i]
        terms[STEP], terms[SIZE] = step, where(known, n, np.inf)
        terms[SLACK] = error if queries else out.errors[0] * n + out.errors[1] * error * step
        terms[OFFSET] = where(known, where(s.metric == DOT, 0.0, -0.499999 * (n * n + aside * aside)), np.inf)


@njit
def round_rows(team: Ptr, s: Search, x: Mat, queries: bool, out: Coarse) -> None:
    """Fill the first rows of `out` from `x`. The SLACK of `queries` in bytes is the length of their error, in steps."""
    _round(team, ceil_div(x.rows, ROWS), s, x, queries, out)


@njit(inline=True)
def _bar(metric: int, worst: float, terms: Ptr, fuzz: float) -> float:
    """What an estimate must pass to beat `worst`, a little too low so that float32 may hold it."""
    scale, shift, margin = terms[0], terms[1], terms[2]
    if metric == DOT:
        bar = (worst - shift - fuzz * abs(worst)) * scale
        bar -= 1e-6 * abs(bar)
    else:
        reach = (worst * scale) ** 2 if metric == EUCLIDEAN else (2 - 2 * worst + fuzz) * scale * scale
        bar = shift - 0.500001 * reach
    bar = minimum(1e30, bar) - margin
    return where(bar == bar, bar, -np.inf)


@njit
def _floors(c: Coarse, first: int, last: int, panel: Ptr, steps: Ptr, peaks: Mat, floors: Ptr) -> None:
    """Replace each lane's count in `floors` by a value that so many of these rows reach, which an empty list lacks.

    The rows are dealt into groups, a row of `peaks` each, and the value is found by bisection on the groups' best.
    """
    nothing, step, group = splat(panel, -np.inf, NV), load(steps, NV), 0
    for g in range(peaks.rows):
        store(peaks[g], nothing)
    for i in range(first, last - MR + 1, MR):
        tile = coarse_tile(c.depth, row_pointers(c.words[i], c.words.rs, None, MR, MR), panel, c.in_bytes, NV)
        for r in range(MR):
            terms, peak = c.terms[i + r], peaks[group + r]
            offset = where(terms[OFFSET] > 0, -np.inf, 1.00001 * terms[OFFSET])
            store(peak, maximum(fma(fma(tile[r], terms[STEP], -terms[SLACK]), step, offset), load(peak, NV)))
        group = where(group + 2 * MR > peaks.rows, 0, group + MR)
    low, high, wanted, floor = -nothing, nothing, load(floors, NV), nothing
    for g in range(peaks.rows):
        value = load(peaks[g], NV)
        low, high = minimum(where(value > nothing, value, low), low), maximum(value, high)
    for _ in range(HALVINGS):
        middle, count = 0.5 * (low + high), splat(panel, 0, NV)
        for g in range(peaks.rows):
            count = where(load(peaks[g], NV) > middle, count + 1, count)
        enough = count >= wanted
        low, high, floor = where(enough, middle, low), where(enough, high, middle), where(enough, middle, floor)
    store(floors, floor)


@parallel
def _screen(
    task: int,
    worker: int,
    s: Search,
    corpus: Mat,
    span: tuple[int, ...],
    q: Coarse,
    c: Coarse,
    panels: Mat,
    misses: Ptr,
) -> None:
    start, count, parts, preview, groups = span
    part, first, fuzz = task % parts, task // parts * PANEL, 1e-15 * s.queries.cols
    used, listed, panel = minimum(PANEL, s.queries.rows - first), part * s.queries.rows + first, aligned(panels[worker])
    pack(block(q.words, first, 0, used, q.depth + q.in_bytes), None, PANEL, panel)
    bars, constants = stack(panel, _TILE_BYTES), stack(np.float64, _QUERY_BYTES)
    steps, floors, spill = bars + PANEL, bars + 2 * PANEL, bars + 3 * PANEL
    top, last = part * count // parts, (part + 1) * count // parts
    for lane in range(PANEL):
        bars[lane], steps[lane], query, own = np.inf, 0, first + lane, constants + 3 * lane
        floors[lane] = s.lists.k if preview else -np.inf
        if lane >= used:
            continue
        for at in range(s.starts[query], s.stops[query] if preview else 0):
            floors[lane] += start + top <= s.excluded[at] < start + top + preview
        n, length, worst = np.float64(q.terms[query, SIZE]), s.lengths[query], s.lists.state[listed + lane, BAR]
        own[0], own[1], own[2] = 1 / q.unit, 0.499999 * n * n, where(n < np.inf, 1e-25, np.inf)
        if s.metric == DOT:
            own[0], own[1] = 1 / length / q.unit, row_dot(s.queries[query], q.centre, corpus.cols)
            own[2] += fuzz * q.centre[s.queries.cols] / q.unit + where(own[0] < np.inf, 0.0, np.inf)
        if s.metric == EUCLIDEAN or length > 0 or worst < 0:  # otherwise every score is 0, and the list is full
            bars[lane], steps[lane] = _bar(s.metric, worst, own, fuzz), q.terms[query, STEP]
    if preview:
        peaks = mat(panel + (q.depth + 1) * PANEL, groups, PANEL, PANEL, 1)
        _floors(c, top, minimum(top + preview, last), panel, steps, peaks, floors)
        for lane in range(used):
            margin = constants[3 * lane + 2] + where(s.metric == COSINE, fuzz / q.unit / q.unit, 0.0)
            tied = s.metric != EUCLIDEAN and s.lengths[first + lane] == 0
            floors[lane] = where(tied, -np.inf, floors[lane] - margin)
            bars[lane] = maximum(floors[lane], bars[lane])
    queue, estimates, waiting = stack(np.int64, _QUEUE_BYTES), stack(panel, _QUEUE_BYTES), 0
    missed, line = 0, LINE_BYTES * lanes(corpus) // VECTOR_BYTES
    for i in range(top, last, MR):
        tile = coarse_tile(c.depth, row_pointers(c.words[i], c.words.rs, None, MR, MR), panel, c.in_bytes, NV)
        terms, step, best = c.terms[i], load(steps, NV), splat(panel, -np.inf, NV)
        for r in range(MR):
            estimate = fma(fma(tile[r], terms[4 * r + STEP], terms[4 * r + SLACK]), step, terms[4 * r + OFFSET])
            best = maximum(estimate, best)
            store(spill + r * PANEL, estimate)
        hits = best > load(bars, NV)
        # Pairs that pass wait in a queue while their rows are fetched.
        while any_lane(hits):
            lane = first_lane(hits)
            hits = hits & (iota(best) > lane)
            for r in range(MR):
                estimate = spill[r * PANEL + lane]
                queue[waiting], estimates[waiting] = (i + r) * PANEL + lane, estimate
                waiting += (estimate > bars[lane]) & (i + r < last)
            for at in range(0, minimum(corpus.cols, 4 * line), line):
                prefetch(corpus[start + queue[maximum(waiting - 1, 0)] // PANEL] + at)
        if waiting < _WAIT and i + MR < last:
            continue
        for at in range(waiting):
            index, lane = start + queue[at] // PANEL, queue[at] % PANEL
            if estimates[at] > bars[lane]:
                missed += not offer(s, first + lane, listed + lane, corpus, index, worker)
                worst = s.lists.state[listed + lane, BAR]
                bars[lane] = maximum(floors[lane], _bar(s.metric, worst, constants + 3 * lane, fuzz))
                if worst == 0 and s.metric != EUCLIDEAN and s.lengths[first + lane] == 0:
                    bars[lane] = np.inf
        waiting = 0
    for lane in range(used if preview else 0):  # the next slab has no floors
        settle(s.lists, listed + lane, worker)
    misses[task] = missed


@njit
def screen(
    team: Ptr, s: Search, corpus: Mat, span: tuple[int, ...], q: Coarse, c: Coarse, panels: Mat, misses: Ptr
) -> None:
    """Search a slab of the corpus for many queries, whose copies are `q`.

    `span` is the slab's first row, its rows and its parts, then the rows (or 0) and groups for `_floors`. `c` holds the
    slab's copies, and MR rows more. `panels` has room for each worker's packed panel and groups.
    Each task writes to `misses` how many pairs it scored in vain.
    """
    _screen(team, span[2] * ceil_div(s.queries.rows, PANEL), s, corpus, span, q, c, panels, misses)
