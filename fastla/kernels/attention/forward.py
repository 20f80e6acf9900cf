"""Attention for many queries, by the online softmax.

Each row keeps m, its largest score so far, l = sum of 2^(s - m), and o = sum of 2^(s - m) v. When m grows, l and o
shrink to match. The result is o / l, with the *statistics* (m, l) beside it.
"""

from fastla._runtime.jit import njit
from fastla._runtime.machine import LINE_BYTES, NV, PANEL_BYTES
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, aligned, block, mat
from fastla.kernels.attention.blocks import (
    BIASED,
    KEYS,
    Problem,
    accumulate,
    band,
    exponentiate,
    fill,
    load_queries,
    result_row,
    scores,
    select,
    turn,
)
from fastla.kernels.pack import ceil_div
from fastla.kernels.simd import any_lane, lanes, load, maximum, minimum, store
from fastla.kernels.simd.neural import decay2
from fastla.kernels.spans import add_row, copy_row


def padded_width(columns: int, itemsize: int) -> int:
    """A row length that holds whole tiles and is an odd number of cache lines, so that rows spread over the cache."""
    return (-(-columns * itemsize // PANEL_BYTES) * PANEL_BYTES + LINE_BYTES) // itemsize


def forward_workspace_size(height: int, ld: int, itemsize: int) -> int:
    """Elements of scratch for tasks of `height` rows, where `ld` is the padded width of the wider head."""
    nr = PANEL_BYTES // itemsize
    return (2 * height + max(nr, KEYS)) * ld + 2 * height + 3 * nr * KEYS + LINE_BYTES


@njit
def _soften(s: Ptr, n: int, peaks: Ptr, totals: Ptr, o: Ptr, width: int) -> None:
    """Turn n rows of scores into weights, and bring l and o to the new m."""
    nr = NV * lanes(s)
    before = even = odd = load(peaks, NV)
    for j in range(0, n - 1, 2):
        even, odd = maximum(load(s + j * nr, NV), even), maximum(load(s + (j + 1) * nr, NV), odd)
    peak = maximum(load(s + (n - 1) * nr, NV), maximum(even, odd))
    shrink = decay2(before - peak)
    store(peaks, peak)
    store(totals, load(totals, NV) * shrink)
    for d in range(width if any_lane(before != peak) else 0):
        store(o + d * nr, load(o + d * nr, NV) * shrink)
    exponentiate(s, nr, n, peaks, totals)


@parallel
def _attend(task: int, worker: int, whole: Problem, cut: tuple[int, ...], out: Mat, stats: Mat, scratch: Mat) -> None:
    first_task, items, height, splits, ld = cut
    rows, task = whole.group * whole.q.rows, first_task + task
    blocks = ceil_div(rows, height)
    # Later rows come first: under a causal mask they are the longest tasks.
    item, split, top = task // (splits * blocks), task % splits, (blocks - 1 - task // splits % blocks) * height
    p, count, nr, width = select(whole, item), minimum(height, rows - top), NV * lanes(out), out.cols
    queries = aligned(scratch[worker])
    sums, peaks = queries + height * ld, queries + 2 * height * ld
    totals, s = peaks + height, peaks + 2 * height
    work, lines = s + nr * KEYS, s + 3 * nr * KEYS
    for r in range(0, count, nr):
        load_queries(p, top + r, count - r, lines, ld, queries + r * ld)
        fill(sums + r * ld, nr, width, 0.0)
        fill(peaks + r, 0, 1, p.lowest)
        fill(totals + r, 0, 1, 0.0)

    start, stop = band(p, top, count, 0, p.k.rows)
    share = ceil_div(maximum(stop - start, 0), splits * KEYS) * KEYS
    start, stop = start + split * share, minimum(stop, start + (split + 1) * share)
    for key in range(start, stop, KEYS):
        values, scattered = block(p.v, key, 0, minimum(KEYS, stop - key), width), count > nr and abs(p.v.rs) > ld
        for r in range(0, count, nr):
            used = minimum(nr, count - r)
            first, last = band(p, top + r, used, key, key + values.rows)
            state = scores(p, top + r, used, first, last - first, queries + r * ld, s, nr, work) if first < last else 0
            if not state:
                continue
            if scattered:  # rows far apart compete for a few sets of the cache
                for j in range(values.rows):
                    copy_row(values[j], values.cs, width, 1.0, lines + j * ld)
                values, scattered = mat(lines, values.rows, width, ld, 1), False
            _soften(s, last - first, peaks + r, totals + r, sums + r * ld, width)
            seen = block(values, first - key, 0, last - first, width)
            accumulate(seen.T, s, nr, mat(sums + r * ld, width, nr, nr, 1), state & BIASED != 0)

    for r in range(count):
        if r % nr == 0:
            turn(sums + r * ld, nr, width, nr, lines, ld)
        row, total = result_row(p, split * items + item, top + r), totals[r]
        add_row(lines + r % nr * ld, width, 1 / total if total != 0 else 0.0, False, out[row])
        stats[row, 0], stats[row, 1] = peaks[r], total


@njit
def attend(team: Ptr, tasks: int, p: Problem, cut: tuple[int, ...], out: Mat, stats: Mat, scratch: Mat) -> None:
    """Run `tasks` tasks, each a block of rows against a share of the keys. Each share has its own rows of results.

    `cut` is the first task, the number of items, the rows in a block, the number of shares and the padded width.
    """
    _attend(team, tasks, p, cut, out, stats, scratch)


@parallel
def _weigh(task: int, worker: int, whole: Problem, ld: int, stats: Mat, out: Mat, scratch: Mat) -> None:
    nr, rows = NV * lanes(out), whole.group * whole.q.rows
    item, top = task // ceil_div(rows, nr), task % ceil_div(rows, nr) * nr
    p, count = select(whole, item), minimum(nr, rows - top)
    queries = aligned(scratch[worker])
    peaks = queries + nr * ld
    s = peaks + nr
    work = s + nr * KEYS
    load_queries(p, top, count, work, ld, queries)
    for r in range(nr):
        peaks[r] = stats[result_row(p, item, top + minimum(r, count - 1)), 0]
    start, stop = band(p, top, count, 0, p.k.rows)
    for key in range(start, stop, KEYS):
        n = minimum(KEYS, stop - key)
        if scores(p, top, count, key, n, queries, s, nr, work):
            exponentiate(s, nr, n, peaks, work)
            turn(s, nr, n, nr, work, KEYS)
            for r in range(count):
                row = result_row(p, item, top + r)
                if stats[row, 1] != 0:
                    add_row(work + r * KEYS, n, 1 / stats[row, 1], False, out[row] + key)


@njit
def weigh(team: Ptr, items: int, p: Problem, ld: int, stats: Mat, out: Mat, scratch: Mat) -> None:
    """Write the weights 2^(s - m) / l into `out`, which starts as zeros."""
    _weigh(team, items * ceil_div(p.group * p.q.rows, NV * lanes(out)), p, ld, stats, out, scratch)
