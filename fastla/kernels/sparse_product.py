"""The product of a sparse matrix and a dense one of few columns."""

from fastla._runtime.jit import njit
from fastla._runtime.machine import BLOCK_BYTES, LINE_BYTES, VECTOR_BYTES
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, block
from fastla.kernels.simd import Vec, fma, lanes, load, load_first, prefetch, splat, store_first
from fastla.kernels.sparse import Csr

WIDE = 8  # the most vectors of a row of C that are summed in registers
_AHEAD = 24  # entries between the prefetch of a row of B and its use
_NEAR_LINES = BLOCK_BYTES // LINE_BYTES  # a strip of B this small needs none


@njit(inline=True)
def _load(source: Ptr, used: int, like: Vec, exact: bool | None) -> Vec:
    return load(source, like) if exact is None or used >= lanes(like) else load_first(source, used, like)


@njit
def _strip(
    x: Csr, rows: tuple[Ptr, bool, int], b: Mat, c: Mat, add: bool, exact: bool | None, zero: Vec, more: bool
) -> None:
    """As many columns of C as `zero` has lanes, and with `more` one register more. Two sums a row hide latency."""
    data, indices, width, line = x.data, x.indices, lanes(zero), LINE_BYTES * lanes(b) // VECTOR_BYTES
    (index, indexed, top), single, rest = rows, splat(b, 0, 1), c.cols - width
    limit = x.indptr[x.rows] - _AHEAD - 1 if b.rows * (width + more * lanes(b)) > _NEAR_LINES * line else 0
    for i in range(c.rows):
        even, odd, extra = _load(c[i], c.cols, zero, True) if add else zero, zero, single
        row = index[top + i] if indexed else top + i
        at, end = x.indptr[row], x.indptr[row + 1]
        while at + 1 < end:
            if at < limit:
                for offset in range(0, width + more, line):
                    prefetch(b[indices[at + _AHEAD]] + offset)
                    prefetch(b[indices[at + _AHEAD + 1]] + offset)
            one, two = b[indices[at]], b[indices[at + 1]]
            even = fma(_load(one, c.cols, zero, exact), data[at], even)
            if width < WIDE * lanes(b):
                odd = fma(_load(two, c.cols, zero, exact), data[at + 1], odd)
            else:
                even = fma(_load(two, c.cols, zero, exact), data[at + 1], even)
            if more:
                extra += fma(
                    _load(one + width, rest, single, exact),
                    data[at],
                    _load(two + width, rest, single, exact) * data[at + 1],
                )
            at += 2
        if at < end:
            even = fma(_load(b[indices[at]], c.cols, zero, exact), data[at], even)
            extra = fma(_load(b[indices[at]] + width, rest, single, exact), data[at], extra) if more else extra
        store_first(c[i], even + odd, c.cols)
        if more:
            store_first(c[i] + width, extra + load_first(c[i] + width, rest, 1) if add else extra, rest)


@njit
def sparse_rows(
    x: Csr, rows: tuple[Ptr, bool, int], b: Mat, c: Mat, add: bool, exact: bool | None, wide: bool | None
) -> None:
    """C = X B or C += X B for some rows of X. Rows of B and C are contiguous.

    `rows` is an int64 index, whether to use it, and the first place in it or else the first row of X. If `exact` is
    None, the rows of B may be read up to a whole vector. If `wide` is None, no code is compiled for the widest strips,
    which pay where B stays in L2.
    """
    j, step = 0, lanes(b)
    while j < c.cols:
        right, out = block(b, 0, j, b.rows, b.cols), block(c, 0, j, c.rows, c.cols)
        left = (out.cols + step - 1) // step  # registers
        if wide is not None and left >= WIDE:
            _strip(x, rows, right, out, add, exact, splat(b, 0, WIDE), False)
            j += WIDE * step
            continue
        if left == 1:
            _strip(x, rows, right, out, add, exact, splat(b, 0, 1), False)
        elif left <= 3:
            _strip(x, rows, right, out, add, exact, splat(b, 0, 2), left == 3)
        else:
            _strip(x, rows, right, out, add, exact, splat(b, 0, 4), left == 5)
        j += (5 if left == 5 else 4) * step


@parallel
def _rows(task: int, worker: int, x: Csr, bounds: Ptr, b: Mat, c: Mat) -> None:
    first = bounds[task]
    sparse_rows(x, (bounds, False, first), b, block(c, first, 0, bounds[task + 1] - first, c.cols), False, None, None)


@njit
def sparse_product(team: Ptr, x: Csr, tasks: int, bounds: Ptr, b: Mat, c: Mat) -> None:
    """C = X B. Task t takes rows ``bounds[t]:bounds[t + 1]``. Rows of B and C are contiguous, and B's whole vectors."""
    _rows(team, tasks, x, bounds, b, c)
