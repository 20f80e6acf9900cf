"""One pass over the rows of a matrix: norms, and copies in row order or in sparse form."""

import numpy as np

from fastla._runtime.jit import njit
from fastla._runtime.machine import MC
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, block
from fastla.kernels.gram import mirror_block
from fastla.kernels.simd import convert, fma, lanes, load_first, minimum, reduce_sum, splat
from fastla.kernels.sparse import Csr

_ROWS = 256  # a task


@njit(inline=True)
def _norm(values: Ptr, count: int, absolute: bool) -> float:
    total = convert(splat(values, 0, 2), np.float64)
    for k in range(0, count, lanes(total)):
        v = convert(load_first(values + k, count - k, 2), np.float64)
        total = total + abs(v) if absolute else fma(v, v, total)
    return reduce_sum(total)


@parallel
def _dense_norms(task: int, worker: int, x: Mat, out: Ptr) -> None:
    for i in range(task * _ROWS, minimum(task * _ROWS + _ROWS, x.rows)):
        out[i] = _norm(x[i], x.cols, False)


@njit
def dense_norms(team: Ptr, x: Mat, out: Ptr) -> float:
    """Each contiguous row's sum of squares in float64. Returns the largest, or NaN if there is one."""
    _dense_norms(team, (x.rows + _ROWS - 1) // _ROWS, x, out)
    return _largest(out, x.rows)


@njit
def sparse_norms(x: Csr, absolute: bool, out: Ptr) -> float:
    """Like `dense_norms`; with `absolute`, sums of absolute values."""
    for i in range(x.rows):
        out[i] = _norm(x.data + x.indptr[i], x.indptr[i + 1] - x.indptr[i], absolute)
    return _largest(out, x.rows)


@njit(inline=True)
def _largest(values: Ptr, count: int) -> float:
    largest = 0.0
    for i in range(count):
        if values[i] > largest or values[i] != values[i]:
            largest = values[i]
    return largest


@parallel
def _turn(task: int, worker: int, x: Mat, out: Mat) -> None:
    for j in range(0, x.cols, MC):
        mirror_block(block(x, task * MC, j, MC, MC).T, block(out, task * MC, j, MC, MC))


@njit
def copy_to_rows(team: Ptr, x: Mat, out: Mat) -> None:
    """Copy a matrix with contiguous columns to one with contiguous rows."""
    _turn(team, (x.rows + MC - 1) // MC, x, out)


@parallel
def _count(task: int, worker: int, x: Mat, shift: Ptr, out: Ptr) -> None:
    for i in range(task * _ROWS, minimum(task * _ROWS + _ROWS, x.rows)):
        row, count = x[i], 0
        for k in range(x.cols):
            count += row[k] != shift[k]
        out[i] = count


@njit
def count_departures(team: Ptr, x: Mat, shift: Ptr, out: Ptr) -> None:
    """How many entries of each contiguous row differ from `shift`."""
    _count(team, (x.rows + _ROWS - 1) // _ROWS, x, shift, out)


@parallel
def _compress(task: int, worker: int, x: Mat, shift: Ptr, out: Csr) -> None:
    for i in range(task * _ROWS, minimum(task * _ROWS + _ROWS, x.rows)):
        row, at, end = x[i], out.indptr[i], out.indptr[i + 1]
        for k in range(x.cols):
            if at == end:
                break
            out.data[at], out.indices[at] = convert(row[k], np.float64) - shift[k], k
            at += row[k] != shift[k]


@njit
def compress(team: Ptr, x: Mat, shift: Ptr, out: Csr) -> None:
    """Fill `out`, whose `indptr` comes from `count_departures`, with ``x - shift``."""
    _compress(team, (x.rows + _ROWS - 1) // _ROWS, x, shift, out)
