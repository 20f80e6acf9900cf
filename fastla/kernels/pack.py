"""Copying operands into the order in which the tile reads them."""

from fastla._runtime.jit import njit
from fastla._runtime.machine import LINE_BYTES, VECTOR_BYTES
from fastla._runtime.views import Mat, Ptr, mat
from fastla.kernels.simd import lanes, load, load_first, maximum, minimum, prefetch, row_pointers, store, transpose


@njit(inline=True)
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@njit(inline=True)
def round_up(a: int, b: int) -> int:
    return (a + b - 1) // b * b


@njit(inline=True)
def moved(m: Mat, offset: int) -> Mat:
    return mat(m.ptr + offset, m.rows, m.cols, m.rs, m.cs)


@njit(inline=True)
def fetch(m: Mat) -> None:
    """Start to fetch a matrix whose rows are contiguous."""
    for i in range(m.rows):
        for j in range(0, m.cols, LINE_BYTES * lanes(m) // VECTOR_BYTES):
            prefetch(m[i] + j)


@njit
def pack(source: Mat, index: Ptr | None, width: int, target: Ptr) -> None:
    """Lay the rows of `source` (or, given `index`, rows ``index[:source.rows]``) across the lanes of panels.

    Element k of row ``p * width + j`` goes to ``target[(p * source.cols + k) * width + j]``. The unused lanes of the
    last panel are left with any values. If `width` is no multiple of the lanes, each panel is followed by one
    vector of slack; `panel_size` gives the distance between panels. The dtypes may differ.
    """
    step, depth, size = lanes(target), source.cols, panel_size(source.cols, width, target)
    if index is None and source.rs == 1:
        # Four lines of the source at a time, each read from end to end, suit both the prefetcher and the cache's sets.
        for k in range(0, depth, 4):
            lines = row_pointers(source.ptr + k * source.cs, source.cs, None, depth - k, 4)
            out = row_pointers(target + k * width, width, None, depth - k, 4)
            first = panel = 0
            while first < source.rows:
                # Backwards, so that a vector which overhangs its line is overwritten by the start of the next.
                j = (minimum(width, source.rows - first) - 1) // step * step
                while j >= 0:
                    at, left = first + j, source.rows - first - j
                    for r in range(4):
                        prefetch(lines[r] + (at + 8 * source.cs))
                        line = load(lines[r] + at, target) if left >= step else load_first(lines[r] + at, left, target)
                        store(out[r] + (panel + j), line)
                    j -= step
                first, panel = first + width, panel + size
        return
    square = source.cs == 1 and width % step == 0
    for first in range(0, source.rows, width):
        for j in range(0, minimum(width, source.rows - first), step):
            count = minimum(minimum(step, width - j), source.rows - first - j)
            if index is None:
                rows = row_pointers(source[first + j], source.rs, None, count, target)
                room = depth + maximum((source.rows - first - j - count) * source.rs, 0)  # a short row reads on
            else:
                rows, room = row_pointers(source.ptr, source.rs, index + (first + j), count, target), depth
            if square and room >= step:
                for start in range(0, depth, step):
                    k = maximum(minimum(start, depth - step), 0)  # the last square overlaps the one before
                    transpose(rows, k, row_pointers(target + k * width, width, None, depth, target), j)
                continue
            for lane in range(count):
                row = rows[lane]
                for k in range(depth):
                    target[k * width + j + lane] = row[k * source.cs]
        target += size


@njit(inline=True)
def panel_size(depth: int, width: int, like: Ptr) -> int:
    """The distance between the panels that `pack` writes."""
    return depth * width + (lanes(like) if width % lanes(like) else 0)
