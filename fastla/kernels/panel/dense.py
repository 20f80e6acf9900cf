"""Kernel values of dense rows, by the register tile."""

from typing import Any, NamedTuple

from fastla._runtime.jit import njit
from fastla._runtime.machine import KC, MR, NV
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.panel.formula import COSINE, DOT, SQUARED, Formula, Panel, finish, panel_width, use_norms
from fastla.kernels.simd import fma, lanes, load_first, minimum, reduce_sum, row_pointers, splat, store, transpose
from fastla.kernels.tile import absolute_tile, product_tile, squared_tile, store_tile


class Dense(NamedTuple):
    x: Mat  # with contiguous rows
    norms: Ptr  # each row's sum with itself


@njit
def load_dense(b: Dense, index: Ptr, count: int, panel: Panel) -> None:
    """Lanes up to the next multiple of NR repeat the last row."""
    step, nr, depth = lanes(b.x), NV * lanes(b.x), b.x.cols
    turned = depth - depth % step
    for j in range(0, (count + nr - 1) // nr * nr, step):
        target = panel.values + (j // nr * nr * depth + j % nr)
        for lane in range(step):
            row = panel.index[j + lane] = index[minimum(j + lane, count - 1)]
            panel.norms[j + lane] = b.norms[row]
            for k in range(turned, depth):
                target[k * nr + lane] = b.x[row][k]
        rows = row_pointers(b.x.ptr, b.x.rs, panel.index + j, step, target)
        for k in range(0, turned, step):
            transpose(rows, k, row_pointers(target + k * nr, nr, None, step, target), 0)


@njit
def _pair(measure: int, x: Ptr, y: Ptr, depth: int) -> Any:
    total = splat(x, 0, 2)
    for k in range(0, depth, lanes(total)):
        u, v = load_first(x + k, depth - k, 2), load_first(y + k, depth - k, 2)
        if measure == DOT:
            total = fma(u, v, total)
        else:
            total += (u - v) * (u - v) if measure == SQUARED else abs(u - v)
    return reduce_sum(total)


@njit
def dense_values(
    a: Dense, rows: Ptr, m: int, b: Dense, panel: Panel, count: int, f: Formula, thin: bool, block: Ptr
) -> None:
    """With `thin`, a panel of one or two rows may be summed in another order than a wider one."""
    nr, width, depth = NV * lanes(block), panel_width(block), a.x.cols
    if thin and count <= 2 and f.finish != COSINE:
        # Sum along the rows, and finish the few values side by side before spreading them out.
        for at in range(m * count):
            block[at] = _pair(f.measure, a.x[rows[at >> (count - 1)]], b.x[panel.index[at & (count - 1)]], depth)
        finish(f, block, (m * count + width - 1) // width, width)
        for i in range(m - 1, -1, -1):
            store(block + i * width, load_first(block + i * count, count, NV))
        return
    for k in range(0, depth, KC):
        kc = minimum(KC, depth - k)
        for i in range(0, m, MR):
            left = row_pointers(a.x.ptr + k, a.x.rs, rows + i, m - i, MR)
            out = row_pointers(block + i * width, width, None, MR, MR)
            for j in range(0, count, nr):
                right = panel.values + (j * depth + k * nr)
                if not f.direct:
                    sums = product_tile(kc, left, 1, right, nr, None, NV)
                elif f.measure == SQUARED:
                    sums = squared_tile(kc, left, 1, right, nr, None, NV)
                else:
                    sums = absolute_tile(kc, left, 1, right, nr, None, NV)
                store_tile(out, j, sums, None, k > 0)
    for i in range(0 if f.direct else m):
        line = block + i * width
        if use_norms(f, a.norms[rows[i]], panel.norms, count, line):
            for j in range(count):
                if line[j] < 0:
                    line[j] = _pair(f.measure, a.x[rows[i]], b.x[panel.index[j]], depth)
    finish(f, block, m, count)
