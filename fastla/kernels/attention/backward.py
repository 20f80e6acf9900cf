"""The gradients of attention, from weights that are computed again block by block.

With P the weights, O the output and G its gradient:

    dV = P' G        dS = P * (G V' - rowsum(G * O))        dQ = scale dS K        dK = scale dS' Q

Rows and keys are each cut into `side` chunks. In round r the rows of chunk a meet the keys of chunk (a - r) mod `side`,
so no two tasks of a round add to the same gradient and every sum has a fixed order. Where one side is much longer,
or there would be too few tasks, it has several such sets of chunks. Each adds to a copy of the other side's gradients.
"""

import math

from fastla._runtime.jit import njit
from fastla._runtime.machine import LINE_BYTES, NV, PANEL_BYTES
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, aligned, block, mat, stack
from fastla.kernels.attention.blocks import (
    BIASED,
    KEYS,
    Problem,
    accumulate,
    band,
    exponentiate,
    fill,
    load_queries,
    multiply_panel,
    result_row,
    scores,
    select,
    turn,
)
from fastla.kernels.pack import ceil_div, round_up
from fastla.kernels.simd import fma, lanes, load, load_first, minimum, reduce_sum, splat, store, where
from fastla.kernels.spans import add_row, clear_row, copy_row

HEIGHT = 128  # rows in a block
_LD = HEIGHT + 16
_LN2 = math.log(2)


def backward_workspace_size(ld: int, itemsize: int) -> int:
    return (5 * HEIGHT + KEYS) * ld + 2 * HEIGHT + 2 * KEYS * (_LD + PANEL_BYTES // itemsize) + LINE_BYTES


@njit
def _load_gradient(g: Ptr, o: Ptr, width: int, total: float, target: Ptr) -> float:
    """Write a row of G / l, which leaves the weights to be 2^(s - m), and return its product with the row of O."""
    copy_row(g, 1, width, 1 / total if total != 0 else 0.0, target)
    dot = splat(o, 0, 1)
    for d in range(0, width, lanes(o)):
        dot = fma(load(target + d, 1), load_first(o + d, width - d, 1), dot)
    return reduce_sum(dot)


@njit
def _differentiate(s: Ptr, ds: Ptr, n: int, peaks: Ptr, dots: Ptr) -> None:
    """Turn a panel's scores into weights, and its G V' into the gradient of the base-2 scores."""
    exponentiate(s, _LD, n, peaks, stack(s, PANEL_BYTES))
    dot = load(dots, NV)
    for j in range(0, n * _LD, _LD):
        weight = load(s + j, NV)
        store(ds + j, where(weight == 0, weight, weight * (load(ds + j, NV) - dot) * _LN2))


@njit
def _row_block(
    p: Problem, item: int, span: tuple[int, ...], saved: tuple[Mat, ...], grads: tuple[Mat, ...], ld: int, space: Ptr
) -> None:
    """Add what `count` rows from `top` on and the keys from `start` to `stop` give to the gradients."""
    (top, count, start, stop), (grad, out, stats), (dq, dk, dv) = span, saved, grads
    nr, depth, width = NV * lanes(out), dk.cols, dv.cols
    q_rows, q_panels, g_rows = space, space + HEIGHT * ld, space + 2 * HEIGHT * ld
    g_panels, dq_panels, peaks = space + 3 * HEIGHT * ld, space + 4 * HEIGHT * ld, space + 5 * HEIGHT * ld
    dots, s = peaks + HEIGHT, peaks + 2 * HEIGHT
    ds, lines = s + KEYS * _LD, s + 2 * KEYS * _LD
    work = lines + KEYS * ld
    for r in range(0, count, nr):
        load_queries(p, top + r, count - r, q_rows + r * ld, ld, q_panels + r * ld)
        for lane in range(r, r + nr):
            row = result_row(p, item, top + minimum(lane, count - 1))
            peaks[lane] = stats[row, 0]
            dots[lane] = _load_gradient(grad[row], out[row], width, stats[row, 1], g_rows + lane * ld)
        turn(g_rows + r * ld, ld, nr, width, g_panels + r * ld, nr)
        fill(dq_panels + r * ld, nr, depth, 0.0)

    for key in range(start, stop, KEYS):
        keys = block(p.k, key, 0, minimum(KEYS, stop - key), depth)
        lead, end, masked, scattered = count, 0, False, abs(keys.rs) > ld
        for r in range(0, count, nr):
            used = minimum(nr, count - r)
            first, last = band(p, top + r, used, key, key + keys.rows)
            n, at = last - first, (first - key) * _LD + r
            state = scores(p, top + r, used, first, n, q_panels + r * ld, s + at, _LD, work) if n > 0 else 0
            if not state or n < keys.rows:
                masked = True
                for j in range(keys.rows):
                    if not (state and first <= key + j < last):
                        fill(s + (j * _LD + r), ds - s, 2, 0.0)
            if not state:
                continue
            if scattered:
                for j in range(keys.rows):
                    copy_row(keys[j], keys.cs, depth, 1.0, lines + j * ld)
                keys, scattered = mat(lines, keys.rows, depth, ld, 1), False
            lead, end, masked = minimum(lead, r), r + used, masked or state & BIASED != 0
            multiply_panel(block(p.v, first, 0, n, width), g_panels + r * ld, nr, ds + at, _LD, False)
            _differentiate(s + at, ds + at, n, peaks + r, dots + r)
            seen = block(keys, first - key, 0, n, depth)
            accumulate(seen.T, ds + at, _LD, mat(dq_panels + r * ld, depth, nr, nr, 1), masked)
        if lead < end:
            n, used = keys.rows, end - lead
            accumulate(mat(s + lead, n, used, _LD, 1), g_rows + lead * ld, ld, block(dv, key, 0, n, width), masked)
            accumulate(mat(ds + lead, n, used, _LD, 1), q_rows + lead * ld, ld, block(dk, key, 0, n, depth), masked)

    for r in range(count):
        if r % nr == 0:
            turn(dq_panels + r * ld, nr, depth, nr, lines, ld)
        add_row(lines + r % nr * ld, depth, p.factor, True, dq[result_row(p, item, top + r)])


@parallel
def _backward(
    task: int,
    worker: int,
    whole: Problem,
    cut: tuple[int, ...],
    saved: tuple[Mat, ...],
    grads: tuple[Mat, ...],
    scratch: Mat,
) -> None:
    first_task, items, side, row_sets, key_sets, ld, round_number = cut
    rows, keys, task = whole.group * whole.q.rows, whole.k.rows, first_task + task
    chunk, item, sets = task % side, task // side % items, task // (side * items)
    row_set, key_set = sets % row_sets, sets // row_sets
    height = round_up(ceil_div(rows, side * row_sets), NV * lanes(scratch))
    share = round_up(ceil_div(keys, side * key_sets), KEYS // 2)
    first, key = (row_set * side + chunk) * height, (key_set * side + (chunk - round_number) % side) * share
    p, (dq, dk, dv), at = select(whole, item), grads, (row_set * items + item) * keys
    dq = block(dq, key_set * items * rows, 0, items * rows, dq.cols)
    own = dq, block(dk, at, 0, keys, dk.cols), block(dv, at, 0, keys, dv.cols)
    if round_number == 0:
        for t in range(first, minimum(first + height, rows)):
            clear_row(dq[result_row(p, item, t)], dq.cols)
        clear_row(own[1][key], minimum(share, keys - key) * dk.cols)
        clear_row(own[2][key], minimum(share, keys - key) * dv.cols)
    for top in range(first, minimum(first + height, rows), HEIGHT):
        count = minimum(HEIGHT, minimum(first + height, rows) - top)
        start, stop = band(p, top, count, key, minimum(key + share, keys))
        if start < stop:
            _row_block(p, item, (top, count, start, stop), saved, own, ld, aligned(scratch[worker]))


@njit
def backward(
    team: Ptr,
    tasks: int,
    p: Problem,
    cut: tuple[int, ...],
    saved: tuple[Mat, ...],
    grads: tuple[Mat, ...],
    scratch: Mat,
) -> None:
    """Run `tasks` tasks of one round. `saved` is G, O and the statistics; `grads` is the copies of dQ, dK and dV.

    These are C-ordered, and round 0 clears them.
    `cut` is the first task, the number of items, `side`, the sets of rows and of keys, the padded width and the round.
    """
    _backward(team, tasks, p, cut, saved, grads, scratch)
