"""Copying operands into the order in which the tile reads them."""

from fastla._runtime.jit import njit
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.simd import gather, lanes, load, minimum, row_pointers, store, transpose


@njit(inline=True)
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@njit(inline=True)
def round_up(a: int, b: int) -> int:
    return (a + b - 1) // b * b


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
        for k0 in range(0, depth, 4):
            panel = target
            for first in range(0, source.rows, width):
                count = minimum(width, source.rows - first)
                for k in range(k0, minimum(k0 + 4, depth)):
                    line = source.ptr + (k * source.cs + first)
                    for j in range(0, count, step):
                        if first + j + step <= source.rows:
                            store(panel + (k * width + j), load(line + j, target))
                        else:
                            store(panel + (k * width + j), gather(line + j, 1, count - j, target))
                panel += size
        return
    turned = depth - depth % step if source.cs == 1 and width % step == 0 else 0
    for first in range(0, source.rows, width):
        for j in range(0, minimum(width, source.rows - first), step):
            count = minimum(minimum(step, width - j), source.rows - first - j)
            if index is None:
                rows = row_pointers(source[first + j], source.rs, None, count, target)
            else:
                rows = row_pointers(source.ptr, source.rs, index + (first + j), count, target)
            for k in range(0, turned, step):
                transpose(rows, k, row_pointers(target + k * width, width, None, step, target), j)
            for lane in range(count):
                row = rows[lane]
                for k in range(turned, depth):
                    target[k * width + j + lane] = row[k * source.cs]
        target += size


@njit(inline=True)
def panel_size(depth: int, width: int, like: Ptr) -> int:
    """The distance between the panels that `pack` writes."""
    return depth * width + (lanes(like) if width % lanes(like) else 0)
