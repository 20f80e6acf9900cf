"""Batches of matrix products, shared out among threads."""

import numpy as np

from fastla._runtime.jit import njit
from fastla._runtime.machine import BLOCK_BYTES, LINE_BYTES, MC, MR, NV, VECTOR_BYTES
from fastla._runtime.team import parallel, team_size
from fastla._runtime.views import Mat, Ptr, aligned, block, mat, stack
from fastla.kernels.gram import mirror_block
from fastla.kernels.pack import ceil_div, moved, round_up
from fastla.kernels.product import block_width, multiply_dots, multiply_rows, multiply_tiles
from fastla.kernels.simd import convert, lanes, maximum, minimum, row_pointers, splat, store
from fastla.kernels.spans import load_upto
from fastla.kernels.tile import product_tile, store_tile

TILES, ROWS, DOTS, SMALL = range(4)
_PIECE_BYTES = BLOCK_BYTES // 4
_TURNED = 64  # the most vectors in a row of a piece of C that is to be transposed
_TALL, _LOW = 8, 4  # rows of a tile that is one vector wide: 8 sums keep the multipliers busy


@njit(inline=True)
def _count(axes: Mat) -> int:
    items = 1
    for axis in range(axes.rows):
        items *= axes[axis, 0]
    return items


@njit
def _item(a: Mat, b: Mat, c: Mat, axes: Mat, item: int) -> tuple[Mat, Mat, Mat]:
    for axis in range(axes.rows):
        place = item
        if axis + 1 < axes.rows:
            place, item = item % axes[axis, 0], item // axes[axis, 0]
        a, b, c = moved(a, place * axes[axis, 1]), moved(b, place * axes[axis, 2]), moved(c, place * axes[axis, 3])
    return a, b, c


def rows_workspace_size(rows: int, columns: int, itemsize: int) -> int:
    """Elements of scratch that `ROWS` needs for a C of this shape."""
    step = VECTOR_BYTES // itemsize
    return min(rows * min(columns, _TURNED * step), _PIECE_BYTES // itemsize) + 5 * step * rows + LINE_BYTES


@njit
def _multiply_rows(a: Mat, b: Mat, c: Mat, single: bool, spare: Ptr) -> None:
    """`multiply_rows` on a piece of C that stays in cache, which is turned afterwards if the columns are contiguous."""
    turned, step = c.cs != 1 and c.cols > 1, 4 * lanes(c)
    width = maximum(_PIECE_BYTES // (4 * VECTOR_BYTES * c.rows), 1) * step
    width = minimum(width, _TURNED * lanes(c)) if turned else width
    for j in range(0, c.cols, width):
        out = block(c, 0, j, c.rows, width)
        piece = mat(spare, out.rows, out.cols, round_up(out.cols, step) + lanes(c), 1) if turned else out
        multiply_rows(a, block(b, 0, j, b.rows, width), piece, single)
        if turned:
            mirror_block(piece, out.T)


@parallel
def _multiply(
    task: int, worker: int, method: int, a: Mat, b: Mat, c: Mat, axes: Mat, cut: tuple[int, ...], scratch: Mat
) -> None:
    items, group, height, width, chunk = cut
    down, across = ceil_div(c.rows, height), ceil_div(c.cols, width)
    single = c.rows == 1
    first, i, j = task // (down * across) * group, task % down * height, task // down % across * width
    a, b, c = block(a, i, 0, height, a.cols), block(b, 0, j, b.rows, width), block(c, i, j, height, width)
    for item in range(first, minimum(first + group, items)):
        left, right, out = _item(a, b, c, axes, item)
        if chunk:
            left, right = block(a, 0, item * chunk, a.rows, chunk), block(b, item * chunk, 0, chunk, b.cols)
        if method == TILES:
            multiply_tiles(left, right, False, out, False, scratch[worker], None, (0, 0))
        elif method == ROWS:
            _multiply_rows(left, right, out, single, aligned(scratch[worker]))
        else:
            multiply_dots(left, right, out)


@njit
def multiply_batch(team: Ptr, method: int, a: Mat, b: Mat, c: Mat, axes: Mat, chunk: int, scratch: Mat) -> None:
    """C = A B for every item of a batch, of which `a`, `b` and `c` are the first.

    Each row of `axes` is a batch axis: its length, then the strides of A, B and C along it. Unless `chunk` is 0,
    the items are pieces of that length of the sums.
    """
    items, workers, height, width = _count(axes), team_size(team), c.rows, c.cols
    if workers > 1 and items < 8 * workers:
        if method == TILES:
            # Each task packs its own B, so cut columns first, and rows only into pieces that repay the packing.
            across = round_up(ceil_div(c.cols, block_width(a.cols, c.ptr)), workers if c.rows < c.cols else 1)
            width = round_up(ceil_div(c.cols, across), NV * lanes(c))
            columns = items * ceil_div(c.cols, width)
            down = maximum(ceil_div(workers, columns), minimum(ceil_div(6 * workers, columns), c.rows // (16 * MC)))
            if columns * down % workers and columns * down < 8 * workers:
                down = round_up(down, workers) if workers <= 4 else down
            height = round_up(ceil_div(c.rows, down), MC // 4)
        elif method == ROWS:
            width = round_up(ceil_div(c.cols, workers), 4 * lanes(c))
            height = round_up(ceil_div(c.rows, ceil_div(workers, items * ceil_div(c.cols, width))), MR)
        else:
            height = round_up(ceil_div(c.rows, 8 * workers), 4)
    group = ceil_div(items, 16 * workers)
    tasks = ceil_div(items, group) * ceil_div(c.rows, height) * ceil_div(c.cols, width)
    _multiply(team, tasks, method, a, b, c, axes, (items, group, height, width, chunk), scratch)


@njit
def add_chunks(partials: Mat, c: Mat) -> None:
    """Set C to the sum, in float64, of the matrices that lie one under another in the C-ordered `partials`."""
    for i in range(c.rows):
        for j in range(0, c.cols, lanes(c)):
            total, sums = convert(splat(c, 0, 1), np.float64), stack(c, VECTOR_BYTES)
            for row in range(i, partials.rows, c.rows):
                total += convert(load_upto(partials[row] + j, c.cols - j), np.float64)
            store(sums, total)
            for lane in range(minimum(lanes(c), c.cols - j)):
                c[i, j + lane] = sums[lane]


@njit
def _multiply_run(a: Mat, b: Mat, c: Mat, count: int, strides: Ptr) -> None:
    """`count` items that lie `strides` apart."""
    step, sa, sb, sc = lanes(c), strides[0], strides[1], strides[2]
    whole, rest = c.cols - c.cols % step, c.cols % step
    for item in range(count):
        left, right, out = a.ptr + item * sa, b.ptr + item * sb, c.ptr + item * sc
        i = 0
        while c.cols == 2 * step and c.rows - i >= _LOW:  # half the broadcasts of two narrow tiles
            pair = product_tile(
                a.cols, row_pointers(left + i * a.rs, a.rs, None, _LOW, _LOW), a.cs, right, b.rs, None, 2
            )
            store_tile(row_pointers(out + i * c.rs, c.rs, None, _LOW, _LOW), 0, pair, None, False)
            i += _LOW
        while c.rows - i > _LOW:
            rows = row_pointers(left + i * a.rs, a.rs, None, c.rows - i, _TALL)
            targets = row_pointers(out + i * c.rs, c.rs, None, c.rows - i, _TALL)
            if rest:  # a whole store is quicker, and what it spills on later rows is overwritten
                used = step if c.rs == c.cols and (c.rows - i - _TALL) * c.cols >= step else rest
                store_tile(targets, whole, product_tile(a.cols, rows, a.cs, right + whole, b.rs, rest, 1), used, False)
            for j in range(0, whole, step):  # apart, since a masked load is slow when it misses the cache
                store_tile(targets, j, product_tile(a.cols, rows, a.cs, right + j, b.rs, None, 1), None, False)
            i += _TALL
        for j in range(0, c.cols if i < c.rows else 0, step):
            few = row_pointers(left + i * a.rs, a.rs, None, c.rows - i, _LOW)
            low = product_tile(a.cols, few, a.cs, right + j, b.rs, c.cols - j, 1)
            store_tile(row_pointers(out + i * c.rs, c.rs, None, c.rows - i, _LOW), j, low, c.cols - j, False)


@parallel
def _multiply_small(task: int, worker: int, a: Mat, b: Mat, c: Mat, axes: Mat, cut: tuple[int, ...]) -> None:
    items, group, height = cut
    down = ceil_div(c.rows, height)
    item, i = task // down * group, task % down * height
    a, c, last = block(a, i, 0, height, a.cols), block(c, i, 0, height, c.cols), minimum(item + group, items)
    while item < last:
        count = minimum(last - item, axes[0, 0] - item % axes[0, 0])
        left, right, out = _item(a, b, c, axes, item)
        _multiply_run(left, right, out, count, axes[0] + 1)
        item += count


@njit
def multiply_small(team: Ptr, a: Mat, b: Mat, c: Mat, axes: Mat) -> None:
    """`multiply_batch` where B stays in L1 and is narrower than the tile. B, C and `axes` have contiguous rows."""
    items = _count(axes)
    group = ceil_div(items, 16 * team_size(team))
    height = round_up(ceil_div(c.rows, ceil_div(2 * team_size(team), items)), _TALL)
    _multiply_small(team, ceil_div(items, group) * ceil_div(c.rows, height), a, b, c, axes, (items, group, height))
