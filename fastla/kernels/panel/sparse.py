"""Kernel values of sparse rows: each non-zero of a streamed row meets a dense line of the panel."""

from typing import NamedTuple

from fastla._runtime.jit import njit
from fastla._runtime.views import Ptr
from fastla.kernels.panel.formula import ABSOLUTE, Formula, Panel, finish, panel_width, use_norms
from fastla.kernels.simd import fma, lanes, load, minimum, splat, store
from fastla.kernels.sparse import Csr

_GROUP = 4  # vectors summed at once


class Sparse(NamedTuple):
    x: Csr
    norms: Ptr  # each row's sum of squares, or of absolute values for that measure
    lines: int  # one more than the most features that the rows of a panel can use between them


@njit
def load_sparse(b: Sparse, index: Ptr, count: int, panel: Panel) -> None:
    """Only the features that these rows use get a line; `slots` sends all others to line 0, which is zero.

    After the features, `slots` holds the number of lines in use and then each line's feature. Spare lanes are zero.
    """
    x, slots, group = b.x, panel.slots, _GROUP * lanes(panel.values)
    features = slots + x.cols
    for line in range(features[0]):
        slots[features[line + 1]] = 0
    used = 0
    for j in range(count):
        row = panel.index[j] = index[j]
        for at in range(x.indptr[row], x.indptr[row + 1]):
            feature = features[used + 1] = x.indices[at]
            new = slots[feature] == 0
            used += new
            slots[feature] += used * new
    features[0] = used
    for first in range(0, count, group):
        values = panel.values + first * b.lines
        store(panel.norms + first, splat(values, 0, _GROUP))
        for line in range(used + 1):
            store(values + line * group, splat(values, 0, _GROUP))
        for j in range(minimum(group, count - first)):
            row = index[first + j]
            panel.norms[first + j] = b.norms[row]
            for at in range(x.indptr[row], x.indptr[row + 1]):
                values[slots[x.indices[at]] * group + j] = x.data[at]


@njit
def _distance(measure: int, a: Csr, i: int, b: Csr, j: int) -> float:
    p, q, total = a.indptr[i], b.indptr[j], 0.0
    while p < a.indptr[i + 1] or q < b.indptr[j + 1]:
        left = a.indices[p] if p < a.indptr[i + 1] else a.cols
        right = b.indices[q] if q < b.indptr[j + 1] else a.cols
        difference = (a.data[p] if left <= right else 0.0) - (b.data[q] if right <= left else 0.0)
        total += abs(difference) if measure == ABSOLUTE else difference * difference
        p, q = p + (left <= right), q + (right <= left)
    return total


@njit
def sparse_values(
    a: Sparse, rows: Ptr, m: int, b: Sparse, panel: Panel, count: int, f: Formula, thin: bool, block: Ptr
) -> None:
    data, indices, slots = a.x.data, a.x.indices, panel.slots
    width, group = panel_width(block), _GROUP * lanes(block)
    for first in range(0, count, group):
        values = panel.values + first * b.lines
        for i in range(m):
            total = splat(block, 0, _GROUP)
            start, end = a.x.indptr[rows[i]], a.x.indptr[rows[i] + 1]
            if f.measure == ABSOLUTE:
                for at in range(start, end):
                    line = load(values + slots[indices[at]] * group, _GROUP)
                    total = fma(abs(line) + abs(data[at]) - abs(line - data[at]), 0.5, total)
            else:
                for at in range(start, end):
                    total = fma(load(values + slots[indices[at]] * group, _GROUP), data[at], total)
            store(block + (i * width + first), total)
    for i in range(m):
        sums = block + i * width
        if use_norms(f, a.norms[rows[i]], panel.norms, count, sums):
            for j in range(count):
                if sums[j] < 0:
                    sums[j] = _distance(f.measure, a.x, rows[i], b.x, panel.index[j])
    finish(f, block, m, count)
