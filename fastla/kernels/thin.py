"""Products of a vector with a tall, C-ordered matrix of two to four columns.

With the number of columns a constant, LLVM vectorises these plain loops across the rows, by shuffles.
"""

from fastla._runtime.jit import njit
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, stack
from fastla.kernels.pack import ceil_div
from fastla.kernels.simd import fma, minimum

THIN = 4  # the most columns
SPAN = 1 << 14  # rows in a task
_SUMS = 128  # that each column has side by side
_SUMS_BYTES = 8 * THIN * _SUMS


@njit(inline=True)
def _span(columns: int, a: Ptr, rows: int, v: Ptr, out: Ptr, down: bool) -> None:
    if not down:
        v0, v1, v2, v3 = v[0], v[1], v[minimum(2, columns - 1)], v[columns - 1]
        for i in range(rows):
            total = fma(a[i * columns + 1], v1, a[i * columns] * v0)
            total = fma(a[i * columns + 2], v2, total) if columns > 2 else total
            out[i] = fma(a[i * columns + 3], v3, total) if columns > 3 else total
        return
    sums = stack(a, _SUMS_BYTES)
    for i in range(columns * _SUMS):
        sums[i] = 0
    for top in range(0, rows, _SUMS):
        part, weights = a + top * columns, v + top
        for i in range(minimum(_SUMS, rows - top)):
            for j in range(columns):
                sums[j * _SUMS + i] = fma(part[i * columns + j], weights[i], sums[j * _SUMS + i])
    for j in range(columns):
        whole = 0.0
        for i in range(_SUMS):
            whole += sums[j * _SUMS + i]
        out[j] = whole


@parallel
def _multiply(task: int, worker: int, a: Mat, v: Mat, c: Mat, down: bool) -> None:
    top = task * SPAN
    rows, vector, out = minimum(SPAN, a.rows - top), v.ptr + top * down, c[task if down else top]
    if a.cols == 2:
        _span(2, a[top], rows, vector, out, down)
    elif a.cols == 3:
        _span(3, a[top], rows, vector, out, down)
    else:
        _span(4, a[top], rows, vector, out, down)


@njit
def multiply_thin(team: Ptr, a: Mat, v: Mat, c: Mat, down: bool) -> None:
    """``c = A v``; or if `down`, a row of `c` for the share of ``v A`` in each SPAN rows. All are contiguous."""
    _multiply(team, ceil_div(a.rows, SPAN), a, v, c, down)
