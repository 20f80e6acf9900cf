"""Weighted sums of kernel values against a fixed basis, which never store the kernel matrix."""

from typing import NamedTuple

import numpy as np

from fastla._runtime.jit import njit
from fastla._runtime.machine import MC, PANEL_BYTES, PANEL_VECTORS
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, stack
from fastla.kernels.panel import BLOCK_BYTES, Formula, Panels, Source, load_panel, panel_of, panel_values, panel_width
from fastla.kernels.simd import convert, fma, lanes, load, minimum, splat, store

_LIST_BYTES = 8 * max(MC, PANEL_BYTES // 4)
_WIDE = min(8, PANEL_VECTORS)  # float64 vectors summed at once


class Terms(NamedTuple):
    """Group g is ``rows[bounds[g]:bounds[g + 1]]`` of the basis. Its sum with ``coef[r]`` goes to ``columns[g, r]``."""

    rows: Ptr
    bounds: Ptr
    coef: Mat  # float64, with contiguous rows
    columns: Mat
    intercept: Ptr


@njit
def _add_weighted(values: Ptr, m: int, count: int, coef: Ptr, sums: Ptr) -> None:
    """``sums += coef @ values`` in float64, passing over the zeros that fill a multiclass model."""
    live, used = stack(np.int64, _LIST_BYTES), 0
    for i in range(m):
        live[used] = i
        used += coef[i] != 0
    width, narrow = panel_width(values), count <= 2 * lanes(sums)
    for j in range(0, count, _WIDE * lanes(sums)):
        if narrow:
            few = load(sums, 2)
            for at in range(used):
                few = fma(convert(load(values + live[at] * width, few), sums), coef[live[at]], few)
            store(sums, few)
        else:
            total = load(sums + j, _WIDE)
            for at in range(used):
                total = fma(convert(load(values + (live[at] * width + j), total), sums), coef[live[at]], total)
            store(sums + j, total)


@parallel
def _expand(
    task: int, worker: int, f: Formula, x: Source, basis: Source, terms: Terms, out: Mat, panels: Panels, scratch: Mat
) -> None:
    values, index, panel = stack(panels.floats, BLOCK_BYTES), stack(np.int64, _LIST_BYTES), panel_of(panels, worker)
    width, sums, coef = panel_width(values), scratch[worker], terms.coef
    top = task * width
    count = minimum(width, out.rows - top)
    for j in range(count):
        index[j] = top + j
        for column in range(out.cols):
            out[top + j, column] = terms.intercept[column]
    load_panel(x, index, count, panel)
    for at in range(0, MC * width if count < width else 0, lanes(values)):
        store(values + at, splat(values, 0, 1))  # stale lanes could be subnormal, which is slow
    for group in range(terms.columns.rows):
        for at in range(coef.rows * width):
            sums[at] = 0
        for first in range(terms.bounds[group], terms.bounds[group + 1], MC):
            m = minimum(MC, terms.bounds[group + 1] - first)
            panel_values(basis, terms.rows + first, m, x, panel, count, f, True, values)
            for r in range(coef.rows):
                _add_weighted(values, m, count, coef[r] + first, sums + r * width)
        for r in range(coef.rows):
            for j in range(count):
                out[top + j, terms.columns[group, r]] += sums[r * width + j]


@njit
def expand(
    team: Ptr, f: Formula, x: Source, basis: Source, terms: Terms, out: Mat, panels: Panels, scratch: Mat
) -> None:
    """Row i of `out` is the intercepts plus the terms' sums of ``coef * k(x[i], basis row)``.

    A worker's scratch holds a panel's width of float64 for each row of `coef`.
    """
    width = panel_width(panels.floats)
    _expand(team, (out.rows + width - 1) // width, f, x, basis, terms, out, panels, scratch)


@njit
def vote(decisions: Mat, soft: bool, out: Mat) -> None:
    """Add each class's wins over the pairs (0, 1), (0, 2), ..., where a positive decision is a win for the first.

    With `soft`, the sum of a class's margins is added too, squeezed into (-1/3, 1/3) so that it only breaks ties.
    """
    for i in range(decisions.rows):
        for own in range(out.cols):
            wins, margin = 0, 0.0
            for other in range(out.cols):
                a, b = minimum(own, other), own + other - minimum(own, other)
                if a != b:
                    value = decisions[i, a * (2 * out.cols - a - 1) // 2 + b - a - 1]
                    wins += (value > 0) == (own == a)
                    margin += value if own == a else -value
            out[i, own] = wins + (margin / (3 * (abs(margin) + 1)) if soft else 0.0)
