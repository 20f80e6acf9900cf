"""Kernel rows: the working set's block, the row cache, and the update of the residuals."""

import numpy as np

from fastla._runtime.jit import njit
from fastla._runtime.machine import MC, NV, PANEL_VECTORS
from fastla._runtime.team import parallel, team_size
from fastla._runtime.views import Mat, Ptr, block, mat, stack
from fastla.kernels.gram import mirror_block
from fastla.kernels.pack import ceil_div, round_up
from fastla.kernels.panel import (
    BLOCK_BYTES,
    Formula,
    Panels,
    Source,
    load_panel,
    panel_of,
    panel_values,
    panel_width,
    whole_lines,
)
from fastla.kernels.simd import (
    convert,
    fma,
    lanes,
    load,
    load_first,
    maximum,
    minimum,
    reduce_sum,
    row_pointers,
    splat,
    store,
)
from fastla.kernels.smo.state import (
    ACTIVE,
    APPLIED,
    BETA,
    CACHE_USED,
    CACHED_AT,
    CHANGE,
    CHANGED,
    FIRST,
    LAST,
    LIST,
    LOWER,
    ORDER,
    OTHER_LIST,
    OTHER_WEIGHTS,
    OWNER,
    PENDING,
    RESIDUAL,
    SOURCE,
    STATE,
    SUMS,
    UPPER,
    WEIGHTS,
    Settings,
    is_free,
)

READ_CYCLES = 0.4  # for a cached kernel value
_SPAN = 2048  # columns of the cache in one task
_TASK_ROWS = 16 * MC  # rows that repay loading a panel


@parallel
def _sweep(
    task: int,
    worker: int,
    f: Formula,
    x: Source,
    few: Ptr,
    many: Ptr,
    group: int,
    span: int,
    half: bool,
    weights: Ptr,
    sums: Ptr,
    out: Mat,
    panels: Panels,
) -> None:
    values, panel, groups = stack(out, BLOCK_BYTES), panel_of(panels, worker), ceil_div(out.rows, group)
    width, top, start = panel_width(values), task % groups * group, task // groups * span
    start, end = maximum(start, top * half), minimum(start + span, out.cols)
    for first in range(top, minimum(top + group, out.rows) if start < end else 0, width):
        count = minimum(width, out.rows - first)
        load_panel(x, few + first, count, panel)
        for t in range(start, end, MC):
            m = minimum(MC, end - t)
            panel_values(x, many + t, m, x, panel, count, f, True, values)
            if out.cs:
                mirror_block(mat(values, m, count, width, 1), block(out, first, t, count, m))
                for i in range(maximum(first + width - t, 0), minimum(m, out.rows - t) * half):
                    store(out[t + i] + first, load(values + i * width, PANEL_VECTORS))
                continue
            for i in range(m):
                total = convert(splat(values, 0, NV), np.float64)
                for j in range(0, count, lanes(total)):
                    line = convert(load(values + (i * width + j), NV), np.float64)
                    total = fma(line, load(weights + (first + j), total), total)
                sums[t + i] = reduce_sum(total) + (sums[t + i] if first else 0.0)


@njit
def sweep(
    team: Ptr, f: Formula, x: Source, few: Ptr, many: Ptr, half: bool, weights: Ptr, sums: Ptr, out: Mat, panels: Panels
) -> None:
    """``out[i, j] = k(few[i], many[j])``. If ``out.cs`` is 0, nothing is stored, and ``sums = weights @ out``.

    With `half`, `many` begins with `few`, and one triangle of that square is computed.
    """
    workers, group = team_size(team), panel_width(out) if out.cs else out.rows
    if out.rows:
        pieces = minimum(4 * workers, round_up(out.cols // _TASK_ROWS + 1, 1 if out.cs else workers))
        span = round_up(ceil_div(out.cols, pieces if workers > 1 else 1), MC)
        tasks = ceil_div(out.rows, group) * ceil_div(out.cols, span)
        _sweep(team, tasks, f, x, few, many, group, span, half, weights, sums, out, panels)


@parallel
def _combine(task: int, worker: int, cache: Mat, which: Ptr, weights: Ptr, count: int, sums: Ptr) -> None:
    start, end = task * _SPAN, minimum(task * _SPAN + _SPAN, cache.cols)
    for c in range(0, count, 8):
        rows = row_pointers(cache.ptr, cache.rs, which + c, count - c, 8)
        for t in range(start, end, lanes(cache)):
            total = load(sums + t, cache) if c else splat(sums, 0, cache)
            for r in range(8):
                line = load(rows[r] + t, 1) if t + lanes(cache) <= end else load_first(rows[r] + t, end - t, 1)
                total = fma(convert(line, sums), weights[c + r], total)
            store(sums + t, total)


@njit
def _evict(v: Mat, cache: Mat, ints: Mat) -> None:
    """Drop the cached rows of variables that are not free, and move the last rows into the holes."""
    owner, used = ints[OWNER], ints[STATE][CACHE_USED]
    for row in range(used - 1, -1, -1):
        p = owner[row]
        if not is_free(v[BETA][p], v[LOWER][p], v[UPPER][p]):
            used -= 1
            owner[row], ints[CACHED_AT][owner[used]] = owner[used], row
            ints[CACHED_AT][p], target, last = -1, cache[row], cache[used]
            for at in range(cache.cols):
                target[at] = last[at]
    ints[STATE][CACHE_USED] = used


@njit
def apply_changes(
    team: Ptr, f: Formula, x: Source, s: Settings, v: Mat, rows: Ptr, ints: Mat, floats: Mat, cache: Mat, panels: Panels
) -> float:
    """Subtract K times the next chunk of pending changes from the residuals that await them. Returns its cycles."""
    state, cached_at, computed, stored = ints[STATE], ints[CACHED_AT], ints[LIST], ints[OTHER_LIST]
    weights, stored_weights, sums = floats[WEIGHTS], floats[OTHER_WEIGHTS], floats[SUMS]
    begin, end = state[APPLIED], minimum(state[APPLIED] + s.chunk, state[PENDING])
    order, targets = ints[ORDER] + state[FIRST], state[LAST] - state[FIRST]
    use_cache, fresh = cache.rows > 0 and READ_CYCLES * v.cols < s.cycles * targets, 0
    if use_cache and targets == state[ACTIVE]:
        # A free variable will move again, and every row needs its kernel value in the end: store its whole row.
        if cache.rows < minimum(v.cols, state[CACHE_USED] + end - begin):
            _evict(v, cache, ints)
        used = state[CACHE_USED]
        for c in range(begin, end):
            p = ints[CHANGED][c]
            wanted = cache.rows >= v.cols or is_free(v[BETA][p], v[LOWER][p], v[UPPER][p])
            if cached_at[p] < 0 and wanted and used + fresh < cache.rows:
                cached_at[p], ints[OWNER][used + fresh], computed[fresh], fresh = used + fresh, p, rows[p], fresh + 1
        sweep(team, f, x, computed, rows, False, weights, sums, block(cache, used, 0, fresh, v.cols), panels)
        state[CACHE_USED] = used + fresh
    hits = misses = 0
    for c in range(begin, end):
        p, change = ints[CHANGED][c], floats[CHANGE][c]
        if use_cache and cached_at[p] >= 0:
            stored[hits], stored_weights[hits], hits = cached_at[p], change, hits + 1
        else:
            computed[misses], weights[misses], misses = rows[p], change, misses + 1
    for c in range(panel_width(cache)):
        weights[misses + c] = stored_weights[hits + c] = 0
    residual = v[RESIDUAL]
    if hits:
        _combine(team, ceil_div(v.cols, _SPAN), cache, stored, stored_weights, hits, sums)
        for a in range(targets):
            residual[order[a]] -= sums[order[a]]
    many, lines = ints[SOURCE] + state[FIRST], whole_lines(x)
    if misses and lines.rows and READ_CYCLES * lines.cols < s.cycles * targets:
        _combine(team, ceil_div(lines.cols, _SPAN), lines, computed, weights, misses, sums)
        for a in range(targets):
            residual[order[a]] -= sums[many[a]]
    elif misses and targets:
        sweep(team, f, x, computed, many, False, weights, sums, mat(cache.ptr, misses, targets, 0, 0), panels)
        for a in range(targets):
            residual[order[a]] -= sums[a]
    state[APPLIED] = end
    return (fresh * v.cols + misses * targets) * s.cycles + hits * v.cols * READ_CYCLES
