"""Gram matrices of shifted, weighted rows."""

from fastla._runtime.jit import njit
from fastla._runtime.machine import KC, LINE_BYTES, MC, NV, VECTOR_BYTES
from fastla._runtime.team import parallel, team_size
from fastla._runtime.views import Mat, Ptr, aligned, block, mat
from fastla.kernels.pack import ceil_div, pack, round_up
from fastla.kernels.product import BLOCK_VECTORS, multiply_tiles, workspace_size
from fastla.kernels.simd import convert, lanes, load, load_first, minimum, row_pointers, store, transpose


def gram_workspace_size(rows: int, columns: int, itemsize: int, adjusted: bool) -> int:
    """Elements of scratch that a worker of `partial_grams` needs."""
    staged = min(rows, KC) * (columns + 3 * VECTOR_BYTES // itemsize) + LINE_BYTES
    return workspace_size(columns, rows, itemsize) + adjusted * staged


@njit
def _stage(rows: Mat, shift: Ptr, scale: Ptr, scaled: bool, target: Ptr) -> Mat:
    """Copy ``(rows - shift) * scale[:, None]`` to `target`, in the dtype of `target`."""
    step = lanes(target)
    ld = (ceil_div(rows.cols, step) | 1) * step  # an odd number of vectors spreads a column over the cache's sets
    pack(rows.T, None, ld, target)
    for k in range(rows.rows):
        line, factor = target + k * ld, convert(scale[k] if scaled else 1.0, target)
        for j in range(0, rows.cols, step):
            store(line + j, (load(line + j, 1) - load_first(shift + j, rows.cols - j, 1)) * factor)
    return mat(target, rows.rows, rows.cols, ld, 1)


@parallel
def _partial(
    task: int, worker: int, x: Mat, chunk: int, width: int, shift: Ptr, scale: Ptr, flags: int, out: Mat, scratch: Mat
) -> None:
    across = ceil_div(x.cols, width)
    slot, j = task // across, (across - 1 - task % across) * width  # the tallest strips first
    end = minimum(j + width, x.cols)
    c, last = block(out, slot * x.cols, j, end, width), minimum((slot + 1) * chunk, x.rows)
    staging = aligned(scratch[worker])
    for k in range(slot * chunk, last, KC):
        rows, space = block(x, k, 0, minimum(KC, last - k), end), staging
        if flags:
            rows = _stage(rows, shift, scale + k, flags > 1, staging)
            space = rows[rows.rows]
        multiply_tiles(rows.T, block(rows, 0, j, KC, width), c, k > slot * chunk, -j, space)


@njit
def partial_grams(team: Ptr, x: Mat, chunk: int, shift: Ptr, scale: Ptr, flags: int, out: Mat, scratch: Mat) -> None:
    """The upper triangle of Z'Z for each `chunk` rows of X, one p x p matrix under another in `out`.

    Z is X if `flags` is 0, ``X - shift`` if it is 1, and ``(X - shift) * scale[:, None]`` if it is 2.
    """
    slots, width = ceil_div(x.rows, chunk), BLOCK_VECTORS * lanes(out)
    if team_size(team) > 1:
        width = minimum(width, round_up(ceil_div(x.cols * slots, 3 * team_size(team)), 2 * NV * lanes(out)))
    _partial(team, slots * ceil_div(x.cols, width), x, chunk, width, shift, scale, flags, out, scratch)


@parallel
def _add(task: int, worker: int, partials: Mat, total: Mat, upper: bool) -> None:
    for i in range(task * MC, minimum(task * MC + MC, total.rows)):
        for row in range(i, partials.rows, total.rows):
            source, target = partials[row], total[i]
            for j in range(i if upper else 0, total.cols):
                target[j] += source[j]


@njit
def add_partials(team: Ptr, partials: Mat, total: Mat, upper: bool) -> None:
    """Add to `total`, in order, the matrices of its shape that lie one under another in `partials`."""
    _add(team, ceil_div(total.rows, MC), partials, total, upper)


@njit
def mirror_block(source: Mat, target: Mat) -> None:
    """``target = source.T`` for matrices with contiguous rows."""
    step = lanes(source)
    rows, cols = source.rows - source.rows % step, source.cols - source.cols % step
    for j in range(0, cols, step):
        lines = row_pointers(target[j], target.rs, None, step, source)
        for i in range(0, rows, step):
            transpose(row_pointers(source[i], source.rs, None, step, source), j, lines, i)
    for i in range(source.rows):
        for j in range(cols if i < rows else 0, source.cols):
            target[j, i] = source[i, j]


@parallel
def _mirror(task: int, worker: int, c: Mat) -> None:
    first = (ceil_div(c.rows, MC) - 1 - task) * MC
    for j in range(0, first, MC):
        mirror_block(block(c, j, first, MC, MC), block(c, first, j, MC, MC))
    for i in range(first, minimum(first + MC, c.rows)):
        for j in range(first, i):
            c[i, j] = c[j, i]


@njit
def mirror(team: Ptr, c: Mat) -> None:
    """Copy the upper triangle of a square matrix over the lower."""
    _mirror(team, ceil_div(c.rows, MC), c)
