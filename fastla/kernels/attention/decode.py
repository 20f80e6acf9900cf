"""Attention for a few queries, where the keys are split among tasks, and the merging of such shares."""

import math

from fastla._runtime.jit import njit
from fastla._runtime.machine import LINE_BYTES
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, aligned, block, mat
from fastla.kernels.attention.blocks import (
    UNMASKED,
    VISIBLE,
    Problem,
    add_nonzero_terms,
    band,
    biased,
    mask_rows,
    result_row,
    select,
)
from fastla.kernels.pack import ceil_div, fetch
from fastla.kernels.product import multiply_dots, multiply_rows
from fastla.kernels.simd import iota, lanes, load, maximum, minimum, reduce_max, reduce_sum, splat, store, where
from fastla.kernels.simd.neural import decay2
from fastla.kernels.spans import add_row, clear_row, copy_row

SHARE = 512  # keys in a task
_LD = SHARE + 16
_EARLY = 32  # values that are fetched during the softmax
_MERGED = 16  # rows in a task of merging


def decode_workspace_size(rows: int, ld: int) -> int:
    return 2 * rows * (ld + _LD) + LINE_BYTES


@njit
def _soften_row(s: Ptr, bias: Ptr, masked: bool, n: int, reach: tuple[int, int], lowest: float, stats: Ptr) -> None:
    """Turn n scores into weights 2^(s - m), and write (m, l). Keys outside `reach` are hidden."""
    peaks = splat(s, lowest, 1)
    for j in range(0, n, lanes(s)):
        score = load(s + j, 1)
        if masked:
            score = biased(score, load(bias + j, 1), lowest)
        score = where((iota(score) >= reach[0] - j) & (iota(score) < reach[1] - j), score, -math.inf)
        store(s + j, score)
        peaks = maximum(score, peaks)
    peak, totals = reduce_max(peaks), splat(s, 0, 1)
    for j in range(0, n, lanes(s)):
        weight = decay2(load(s + j, 1) - peak)
        store(s + j, weight)
        totals += weight
    stats[0], stats[1] = peak, reduce_sum(totals)


@njit
def _multiply(a: Mat, b: Mat, c: Mat) -> None:
    if b.rs == 1:
        multiply_dots(b.T, a.T, c.T)
    else:
        multiply_rows(a, b, c, a.rows == 1)


@parallel
def _decode(task: int, worker: int, whole: Problem, cut: tuple[int, ...], out: Mat, stats: Mat, scratch: Mat) -> None:
    first_task, items, rows, splits, ld = cut
    item, split = (first_task + task) // splits, (first_task + task) % splits
    p, width, masked = select(whole, item), out.cols, whole.masking != UNMASKED
    queries = aligned(scratch[worker])
    sums, s = mat(queries + rows * ld, rows, width, ld, 1), queries + 2 * rows * ld
    bias = s + rows * _LD
    start, stop = band(p, 0, rows, 0, p.k.rows)
    start += split * SHARE
    n = minimum(SHARE, stop - start)
    state = mask_rows(p, 0, start, mat(bias, rows, n, _LD, 1)) if masked else VISIBLE
    for r in range(rows):
        copy_row(p.q[r // p.group] + r % p.group * p.q_head, p.q.cs, p.q.cols, p.factor, queries + r * ld)
    n = n if state & VISIBLE else 0
    weights, values = mat(s, rows, n, _LD, 1), block(p.v, start, 0, n, width)
    _multiply(mat(queries, rows, p.q.cols, ld, 1), block(p.k, start, 0, n, p.k.cols).T, weights)
    fetch(block(values, 0, 0, _EARLY if values.cs == 1 else 0, width))
    for r in range(rows):
        first, last = band(p, r, 1, start, start + n)
        row = result_row(p, split * items + item, r)
        _soften_row(weights[r], bias + r * _LD, masked, n, (first - start, last - start), p.lowest, stats[row])
    _multiply(weights, values, sums)
    for r in range(rows):
        row, spoilt = result_row(p, split * items + item, r), n == 0
        for d in range(width):
            spoilt |= sums[r, d] != sums[r, d]
        if spoilt:
            clear_row(sums[r], width)
            add_nonzero_terms(block(weights, r, 0, 1, n), values, block(sums, r, 0, 1, width))
        add_row(sums[r], width, 1 / stats[row, 1] if stats[row, 1] != 0 else 0.0, False, out[row])


@njit
def decode(team: Ptr, tasks: int, p: Problem, cut: tuple[int, ...], out: Mat, stats: Mat, scratch: Mat) -> None:
    """Like `attend`, with all the rows of an item and `SHARE` keys in a task. Keys and values have a stride of 1."""
    _decode(team, tasks, p, cut, out, stats, scratch)


@parallel
def _merge(task: int, worker: int, parts: Mat, part_stats: Mat, out: Mat, stats: Mat) -> None:
    for row in range(task * _MERGED, minimum((task + 1) * _MERGED, out.rows)):
        peak, total = part_stats[row, 0], 0.0
        for part in range(row, parts.rows, out.rows):
            peak = maximum(part_stats[part, 0], peak)
        for part in range(row, parts.rows, out.rows):
            part_stats[part, 1] *= reduce_max(decay2(splat(out, part_stats[part, 0] - peak, 1)))
            total += part_stats[part, 1]
        for part in range(row, parts.rows, out.rows):
            add_row(parts[part], out.cols, part_stats[part, 1] / total if total != 0 else 0.0, part > row, out[row])
        stats[row, 0], stats[row, 1] = peak, total


@njit
def merge(team: Ptr, parts: Mat, part_stats: Mat, out: Mat, stats: Mat) -> None:
    """Average the results of the shares of the keys, each with the weight l 2^m."""
    _merge(team, ceil_div(out.rows, _MERGED), parts, part_stats, out, stats)
