"""Batches of matrix products, shared out among threads."""

from fastla._runtime.jit import njit
from fastla._runtime.machine import MC, NV
from fastla._runtime.team import parallel, team_size
from fastla._runtime.views import Mat, Ptr, block, mat
from fastla.kernels.pack import ceil_div, round_up
from fastla.kernels.product import BLOCK_VECTORS, FULL, multiply_dots, multiply_rows, multiply_tiles
from fastla.kernels.simd import lanes, maximum, minimum

TILES, ROWS, DOTS = range(3)


@njit(inline=True)
def _moved(m: Mat, offset: int) -> Mat:
    return mat(m.ptr + offset, m.rows, m.cols, m.rs, m.cs)


@parallel
def _multiply(
    task: int, worker: int, method: int, a: Mat, b: Mat, c: Mat, axes: Mat, cut: tuple[int, ...], scratch: Mat
) -> None:
    items, group, height, width = cut
    down, across = ceil_div(c.rows, height), ceil_div(c.cols, width)
    first, i, j = task // (down * across) * group, task % down * height, task // down % across * width
    a, b, c = block(a, i, 0, height, a.cols), block(b, 0, j, b.rows, width), block(c, i, j, height, width)
    for item in range(first, minimum(first + group, items)):
        left, right, out, rest = a, b, c, item
        for axis in range(axes.rows):
            place = rest
            if axis + 1 < axes.rows:
                place, rest = rest % axes[axis, 0], rest // axes[axis, 0]
            left, right = _moved(left, place * axes[axis, 1]), _moved(right, place * axes[axis, 2])
            out = _moved(out, place * axes[axis, 3])
        if method == TILES:
            multiply_tiles(left, right, out, False, FULL, scratch[worker])
        elif method == ROWS:
            multiply_rows(left, right, out)
        else:
            multiply_dots(left, right, out)


@njit
def multiply_batch(team: Ptr, method: int, a: Mat, b: Mat, c: Mat, axes: Mat, scratch: Mat) -> None:
    """C = A B for every item of a batch, of which `a`, `b` and `c` are the first.

    Each row of `axes` is a batch axis: its length, then the strides of A, B and C along it.
    """
    items = 1
    for axis in range(axes.rows):
        items *= axes[axis, 0]
    workers, height, width = team_size(team), c.rows, c.cols
    if workers > 1 and items < 8 * workers:
        if method == TILES:
            # Each task packs its own B, so cut columns first, and rows only into pieces that repay the packing.
            across = round_up(ceil_div(c.cols, BLOCK_VECTORS * lanes(c)), workers if c.rows < c.cols else 1)
            width = round_up(ceil_div(c.cols, across), NV * lanes(c))
            columns = items * ceil_div(c.cols, width)
            down = maximum(ceil_div(workers, columns), minimum(ceil_div(6 * workers, columns), c.rows // (16 * MC)))
            if columns * down % workers and columns * down < 8 * workers:
                down = round_up(down, workers) if workers <= 4 else down
            height = round_up(ceil_div(c.rows, down), MC // 4)
        elif method == ROWS:
            width = round_up(ceil_div(c.cols, workers), 4 * lanes(c))
        else:
            height = round_up(ceil_div(c.rows, 8 * workers), 4)
    group = ceil_div(items, 16 * workers)
    tasks = ceil_div(items, group) * ceil_div(c.rows, height) * ceil_div(c.cols, width)
    _multiply(team, tasks, method, a, b, c, axes, (items, group, height, width), scratch)
