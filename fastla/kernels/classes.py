"""Passes over a matrix whose rows belong to classes, in float64 whatever its dtype and layout."""

from fastla._runtime.jit import njit
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.pack import ceil_div
from fastla.kernels.simd import convert, fma, gather, lanes, load_first, minimum, prefetch, store_first

_ROWS = 256  # a task of `class_residuals`


@parallel
def _sums(task: int, worker: int, x: Mat, codes: Ptr, w: Ptr, origins: Mat, cut: tuple[int, int], out: Mat) -> None:
    (chunk, width), classes = cut, origins.rows
    slot, left = task // ceil_div(x.cols, width), task % ceil_div(x.cols, width) * width
    right, base = minimum(left + width, x.cols), 2 * slot * classes
    top, last = slot * chunk, minimum(slot * chunk + chunk, x.rows)
    for i in range(top, last if x.cs == 1 else top):
        origin, first, second = origins[codes[i]], out[base + codes[i]], out[base + classes + codes[i]]
        for j in range(left, right, lanes(origin)):
            prefetch(x[i + 2] + j)
            gap = convert(load_first(x[i] + j, right - j, origin), origin) - load_first(origin + j, right - j, 1)
            store_first(first + j, fma(gap, w[i], load_first(first + j, right - j, 1)), right - j)
            store_first(second + j, fma(abs(gap), w[i], load_first(second + j, right - j, 1)), right - j)
    for j in range(left, left if x.cs == 1 else right, lanes(w)):  # a column-major X is read along its cache lines
        origin, first, second, used = origins.ptr + j, out[base] + j, out[base + classes] + j, right - j
        for i in range(top, last):
            at, entries = codes[i] * out.rs, convert(gather(x[i] + j * x.cs, x.cs, used, w), w)
            gap = entries - load_first(origin + codes[i] * origins.rs, used, 1)
            store_first(first + at, fma(gap, w[i], load_first(first + at, used, 1)), used)
            store_first(second + at, fma(abs(gap), w[i], load_first(second + at, used, 1)), used)


@njit
def class_sums(team: Ptr, x: Mat, codes: Ptr, w: Ptr, origins: Mat, cut: tuple[int, int], out: Mat) -> None:
    """Add to `out`, for each chunk of rows, each class's weighted sums of ``x - origin``, then of its size.

    `cut` is the rows and columns of a task.
    """
    _sums(team, ceil_div(x.rows, cut[0]) * ceil_div(x.cols, cut[1]), x, codes, w, origins, cut, out)


@parallel
def _residuals(task: int, worker: int, x: Mat, rows: Ptr, columns: Ptr, codes: Ptr, centres: Mat, out: Mat) -> None:
    width = out.cols if x.cs == 1 else 8  # so that a column-major X is read along its cache lines
    for left in range(0, out.cols, width):
        for at in range(task * _ROWS, minimum(task * _ROWS + _ROWS, out.rows)):
            row, centre, target = x[rows[at]], centres[codes[at]], out[at]
            for j in range(0, x.cols if x.cs == 1 and at + 1 < out.rows else 0, 8):
                prefetch(x[rows[at + 1]] + j)
            for j in range(left, minimum(left + width, out.cols)):
                target[j] = row[columns[j] * x.cs] - centre[j]


@njit
def class_residuals(team: Ptr, x: Mat, rows: Ptr, columns: Ptr, codes: Ptr, centres: Mat, out: Mat) -> None:
    """``out[a, j] = x[rows[a], columns[j]] - centres[codes[a], j]``."""
    _residuals(team, ceil_div(out.rows, _ROWS), x, rows, columns, codes, centres, out)


@njit
def add_among(total: Mat, places: Ptr, part: Mat) -> None:
    """``total[places[i], places[j]] += part[i, j]``, for contiguous rows."""
    for i in range(part.rows):
        target, source = total[places[i]], part[i]
        for j in range(part.cols):
            target[places[j]] += source[j]
