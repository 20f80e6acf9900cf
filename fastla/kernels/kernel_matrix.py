"""Whole matrices of kernel values."""

from fastla._runtime.jit import njit
from fastla._runtime.machine import MC
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, block, mat, stack
from fastla.kernels.gram import mirror_block
from fastla.kernels.pack import ceil_div
from fastla.kernels.panel import BLOCK_BYTES, Formula, Panels, Source, load_panel, panel_of, panel_values, panel_width
from fastla.kernels.simd import lanes, load, maximum, minimum, store_first
from fastla.kernels.sparse import Csr

_SPREAD = 16  # regions of the output that consecutive tasks take in turn


@parallel
def _fill(
    task: int,
    worker: int,
    f: Formula,
    x: Source,
    y: Source,
    index: Ptr,
    span: int,
    half: bool,
    out: Mat,
    panels: Panels,
) -> None:
    values, panel = stack(out, BLOCK_BYTES), panel_of(panels, worker)
    width = panel_width(values)
    # Tasks that run at once write far apart, or their threads would wait for each other's page faults.
    strips = ceil_div(out.rows, width)
    lane, step = task % strips % _SPREAD, task % strips // _SPREAD
    top, start = (lane * (strips // _SPREAD) + minimum(lane, strips % _SPREAD) + step) * width, task // strips * span
    count, end = minimum(width, out.rows - top), minimum(start + span, out.cols)
    start = maximum(start, top) if half else start
    if start < end:
        load_panel(x, index + top, count, panel)
    for j in range(start, end, MC):
        m = minimum(MC, end - j)
        panel_values(y, index + j, m, x, panel, count, f, out.rows <= 2, values)
        if out.cs == 1:
            mirror_block(mat(values, m, count, width, 1), block(out, top, j, count, m))
        if half or out.cs != 1:
            target = out if half else out.T
            for i in range(maximum(0, top + count - j) if half else 0, m):
                for lane in range(0, count, lanes(values)):
                    store_first(target[j + i] + (top + lane), load(values + (i * width + lane), 1), count - lane)


@njit
def fill_kernel_matrix(
    team: Ptr, f: Formula, x: Source, y: Source, index: Ptr, span: int, half: bool, out: Mat, panels: Panels
) -> None:
    """``out[i, j] = k(x[i], y[j])``, for `out` in either order. `index` counts from 0 to the longer side.

    A task is a panel of `x` against `span` rows of `y`. With `half`, `y` is `x` and one triangle is computed.
    """
    tasks = ceil_div(out.rows, panel_width(out)) * ceil_div(out.cols, span)
    _fill(team, tasks, f, x, y, index, span, half, out, panels)


@parallel
def _scatter(task: int, worker: int, x: Csr, by_column: Csr, out: Mat) -> None:
    for i in range(task * MC, minimum(task * MC + MC, out.rows)):
        line = out[i]
        for j in range(out.cols):
            line[j] = 0
        for at in range(x.indptr[i], x.indptr[i + 1]):
            value, column = x.data[at], x.indices[at]
            for other in range(by_column.indptr[column], by_column.indptr[column + 1]):
                line[by_column.indices[other]] += value * by_column.data[other]


@njit
def sparse_products(team: Ptr, x: Csr, by_column: Csr, out: Mat) -> None:
    """``out = x @ by_column``, at a cost that follows the number of overlaps instead of the number of pairs."""
    _scatter(team, ceil_div(out.rows, MC), x, by_column, out)
