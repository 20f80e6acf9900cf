"""Kernel values that were computed beforehand."""

from typing import Any, NamedTuple

from fastla._runtime.jit import njit
from fastla._runtime.machine import PANEL_VECTORS
from fastla._runtime.views import Mat, Ptr, mat
from fastla.kernels.panel.formula import Formula, Panel, panel_width
from fastla.kernels.simd import splat, store


class Stored(NamedTuple):
    x: Mat  # the value of lane j against row i is x[j, i]
    norms: Ptr  # empty; it gives the dtype to compute in


@njit(inline=True)
def stored_lines(b: Stored) -> Mat:
    return mat(b.x.ptr, b.x.rows * (b.x.cs == 1), b.x.cols, b.x.rs, 1)


@njit(inline=True)
def no_lines(b: Any) -> Mat:
    return mat(b.norms, 0, 0, 0, 1)


@njit
def load_stored(b: Stored, index: Ptr, count: int, panel: Panel) -> None:
    for j in range(count):
        panel.index[j] = index[j]


@njit
def stored_values(
    a: Stored, rows: Ptr, m: int, b: Stored, panel: Panel, count: int, f: Formula, thin: bool, block: Ptr
) -> None:
    width = panel_width(block)
    for i in range(m if count < width else 0):
        store(block + i * width, splat(block, 0, PANEL_VECTORS))
    for j in range(count):
        line = b.x[panel.index[j]]
        for i in range(m):
            block[i * width + j] = line[rows[i] * b.x.cs]
