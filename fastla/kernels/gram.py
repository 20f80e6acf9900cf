"""Gram matrices of shifted, weighted rows.

A block of rows is shifted, scaled and packed once, into panels NR wide that serve as both operands of the tile.
"""

from typing import NamedTuple

import numpy as np

from fastla._runtime.jit import njit
from fastla._runtime.machine import BLOCK_BYTES, KC, LINE_BYTES, MC, MR, NV, VECTOR_BYTES
from fastla._runtime.team import parallel, team_size
from fastla._runtime.views import Mat, Ptr, aligned, block, stack
from fastla.kernels.pack import ceil_div, round_up
from fastla.kernels.simd import (
    convert,
    gather,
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
)
from fastla.kernels.sparse import Csr
from fastla.kernels.tile import fetching_tile, store_tile

DEPTH = KC // 2  # rows in a packed block
_PANELS = BLOCK_BYTES // (2 * DEPTH * NV * VECTOR_BYTES)  # those that stay in L2 while slivers run along them
_PLACES_BYTES, _SQUARE_BYTES = 8 * MR, VECTOR_BYTES**2 // 4


class Rows(NamedTuple):
    """The matrix Z whose row k is ``([x[i], y[i], 1] - shift) * scale[i]``, with i = ``index[k]``."""

    x: Mat
    y: Mat  # float64; it may have no columns
    shift: Ptr  # float64, for the columns of x and y
    index: Ptr  # int64
    scale: Ptr  # float64
    indexed: bool  # if not, i = k
    scaled: bool  # if not, the scale is 1


def gram_workspace_size(rows: int, columns: int, itemsize: int) -> int:
    """Elements of scratch that a worker of `partial_grams` needs."""
    return min(rows, DEPTH) * (columns + NV * VECTOR_BYTES // itemsize) + LINE_BYTES


@njit
def _stage(z: Rows, first: int, depth: int, end: int, target: Ptr) -> None:
    """Pack `depth` rows of Z from `first` on, up to column `end`. The shift keeps the digits that it has in float64."""
    x, y, step = z.x, z.y, lanes(target)
    nr, own, plain = NV * step, minimum(end, x.cols), not z.scaled and step <= lanes(x)
    height = 8 if x.cs == 1 else depth  # the rows read side by side
    ahead = maximum(8, 1024 // x.cols) * x.rs if x.cs == 1 else step * x.cs
    for top in range(0, depth, height):
        for j in range(0, own, step):
            used, out = x.cols - j, target + (j // nr * depth * nr + j % nr)
            shift = load_first(z.shift + j, used, target)
            high = convert(shift, target)
            low = convert(shift - convert(high, np.float64), target)
            for k in range(top, minimum(top + height, depth)):
                i = z.index[first + k] if z.indexed else first + k
                source = x[i] + j * x.cs
                prefetch(source + ahead)
                value = load(source, target) if x.cs == 1 and used >= step else gather(source, x.cs, used, target)
                if plain:
                    store(out + k * nr, convert(value, target) - high - low)
                else:
                    store(out + k * nr, (convert(value, np.float64) - shift) * (z.scale[i] if z.scaled else 1.0))
    for j in range(own, end):
        out = target + (j // nr * depth * nr + j % nr)
        for k in range(depth):
            if j % step == 0:  # no lane that the tile reads may hold a subnormal number, which is slow
                store(out + k * nr, splat(target, 0, 1))
            i = z.index[first + k] if z.indexed else first + k
            entry = y[i, j - own] - z.shift[j] if j - own < y.cols else 1.0
            out[k * nr] = entry * z.scale[i] if z.scaled else entry


@njit
def _update(panels: Ptr, depth: int, c: Mat, top: int, end: int, add: bool, coming: Mat) -> None:
    """Rows `top` to `end` of the lower triangle of Z'Z, from a packed block of Z. `coming` is fetched meanwhile."""
    step, places = lanes(panels), stack(np.int64, _PLACES_BYTES)
    nr, line = NV * step, LINE_BYTES * step // VECTOR_BYTES
    span = coming.rows * coming.rs if 0 < coming.rs <= 2 * coming.cols else 0
    tiles = ceil_div((end - top) * (end + top + nr), 2 * MR * nr)
    ahead, pace, fetched = coming.ptr, ceil_div(span, depth * tiles), 0
    for left in range(0, end, _PANELS * nr):
        for i in range(top, end, MR):
            count = minimum(MR, end - i)
            for r in range(MR):
                places[r] = (i + r) // nr * depth * nr + (i + r) % nr
            sliver, out = row_pointers(panels, 1, places, count, MR), row_pointers(c[i], c.rs, None, count, MR)
            for j in range(left, minimum(left + _PANELS * nr, i + count), nr):
                for r in range(MR):
                    for offset in range(0, NV * step, line):
                        prefetch(out[r] + (j + offset + line - 1))
                at, b, here = j, panels + j * depth, ahead + minimum(fetched, span - pace * depth)
                fetched += pace * depth
                if i + count - j > nr - step:
                    store_tile(out, j, fetching_tile(depth, sliver, nr, b, nr, None, NV, here, pace), end - j, add)
                    continue
                if NV > 2 and i + count - j > step:
                    store_tile(out, j, fetching_tile(depth, sliver, nr, b, nr, None, 2, here, pace), end - j, add)
                    at, b = j + 2 * step, b + 2 * step
                if at < i + count:
                    store_tile(out, at, fetching_tile(depth, sliver, nr, b, nr, None, 1, here, pace), end - at, add)


@parallel
def _partial(task: int, worker: int, z: Rows, span: tuple[int, ...], out: Mat, scratch: Mat) -> None:
    start, stop, chunk, height = span
    down = ceil_div(out.cols, height)
    slot, top = task // down, (down - 1 - task % down) * height  # the widest strips first
    first, end = start + slot * chunk, minimum(top + height, out.cols)
    last, panels = minimum(first + chunk, stop), aligned(scratch[worker])
    for k in range(first, last, DEPTH):
        depth = minimum(DEPTH, last - k)
        _stage(z, k, depth, end, panels)
        coming = block(z.x, minimum(k + depth, z.x.rows - 1), 0, 0 if z.indexed or z.x.cs != 1 else DEPTH, end)
        _update(panels, depth, block(out, slot * out.cols, 0, out.cols, out.cols), top, end, k > first, coming)


@parallel
def _add(task: int, worker: int, partials: Mat, total: Mat, add: bool) -> None:
    for i in range(task * MR, minimum(task * MR + MR, total.rows)):
        for row in range(i, partials.rows, total.rows):
            source, target = partials[row], total[i]
            for j in range(i + 1):
                target[j] = source[j] + (target[j] if add or row > i else 0.0)


@njit
def partial_grams(team: Ptr, z: Rows, start: int, stop: int, chunk: int, out: Mat, scratch: Mat) -> None:
    """The lower triangle of Z'Z for each `chunk` of the rows from `start` to `stop`, one under another in `out`.

    The width of `out` says whether Z has its column of ones.
    """
    slots, height, workers = ceil_div(stop - start, chunk), out.cols, team_size(team)
    if slots % workers and slots < 4 * workers:
        height = round_up(ceil_div(out.cols * slots, 4 * workers), MC)
    _partial(team, slots * ceil_div(out.cols, height), z, (start, stop, chunk, height), out, scratch)


@njit
def add_partials(team: Ptr, partials: Mat, total: Mat, add: bool) -> None:
    """Sum, in order, the lower triangles that lie one under another in `partials`, into `total` or on to it."""
    _add(team, ceil_div(total.rows, MR), partials, total, add)


@njit
def mirror_block(source: Mat, target: Mat) -> None:
    """``target = source.T`` for matrices with contiguous rows."""
    step, spare, (rows, cols) = lanes(source), stack(source, _SQUARE_BYTES), (source.rows, source.cols)
    if cols < step or 4 * rows <= step:
        for i in range(rows):
            for j in range(cols):
                target[j, i] = source[i, j]
        return
    for first in range(0, cols, step):  # the last square each way overlaps the one before
        j = minimum(first, cols - step)
        lines = row_pointers(
            spare if rows < step else target[j], step if rows < step else target.rs, None, step, source
        )
        for top in range(0, rows, step):
            i = maximum(minimum(top, rows - step), 0)
            transpose(row_pointers(source[i], source.rs, None, rows, source), j, lines, i)
        for line in range(step if rows < step else 0):
            store_first(target[j + line], load(spare + line * step, 1), rows)


@parallel
def _mirror(task: int, worker: int, c: Mat) -> None:
    first = (ceil_div(c.rows, MC) - 1 - task) * MC
    for j in range(0, first, MC):
        mirror_block(block(c, first, j, MC, MC), block(c, j, first, MC, MC))
    for i in range(first, minimum(first + MC, c.rows)):
        for j in range(first, i):
            c[j, i] = c[i, j]


@njit
def mirror(team: Ptr, c: Mat) -> bool:
    """Copy the lower triangle of a square matrix over the upper, and say whether the diagonal is finite."""
    _mirror(team, ceil_div(c.rows, MC), c)
    finite = True
    for i in range(c.rows):
        finite &= c[i, i] * 0 == 0
    return finite


@parallel
def _sparse_partial(task: int, worker: int, x: Csr, w: Ptr, chunk: int, bands: int, out: Mat) -> None:
    slot, band, p = task // bands, task % bands, x.cols
    low, high, ones = p * band // bands, p * (band + 1) // bands, out[slot * (p + 1) + p]
    for i in range(slot * chunk, minimum((slot + 1) * chunk, x.rows)):
        first = x.indptr[i]
        for a in range(first, x.indptr[i + 1]):
            j = x.indices[a]
            if j >= high:
                break
            if j >= low:
                line, value = out[slot * (p + 1) + j], w[i] * x.data[a]
                ones[j] += value
                for b in range(first, a + 1):
                    line[x.indices[b]] += value * x.data[b]


@njit
def sparse_partial_grams(team: Ptr, x: Csr, w: Ptr, chunk: int, out: Mat) -> None:
    """Add to the float64 `out` what `partial_grams` gives for [X, 1] and weights `w`, but for the last corner."""
    slots = ceil_div(x.rows, chunk)
    bands = 1 if slots >= team_size(team) else ceil_div(3 * team_size(team), slots)
    _sparse_partial(team, slots * bands, x, w, chunk, bands, out)
