"""The product of a layer whose input is mostly zeros, and the transpose that its gradient needs."""

from fastla._runtime.jit import njit
from fastla._runtime.team import parallel, team_size
from fastla._runtime.views import Mat, Ptr, block
from fastla.kernels.activation import Epilogue, finish
from fastla.kernels.pack import ceil_div
from fastla.kernels.simd import fma, lanes, load, load_first, splat, store, store_first
from fastla.kernels.sparse import Csr

_HEIGHT = 64  # rows in a task
_WIDE = 8  # vectors of a row of C that are summed in registers


@njit
def sparse_rows(x: Csr, index: Ptr | None, top: int, b: Mat, c: Mat, add: bool) -> None:
    """C = X B or C += X B for the rows of X from `top` on, or given `index`, for rows ``index[top:]``."""
    j = 0
    while j < c.cols:
        used = c.cols - j
        for i in range(c.rows):
            row = top + i if index is None else index[top + i]
            start, stop, out = x.indptr[row], x.indptr[row + 1], c[i] + j
            if used >= _WIDE * lanes(c):
                wide = load(out, _WIDE) if add else splat(c, 0, _WIDE)
                for at in range(start, stop):
                    wide = fma(load(b[x.indices[at]] + j, _WIDE), x.data[at], wide)
                store(out, wide)
            else:
                edge = load_first(out, used if add else 0, 4)
                for at in range(start, stop):
                    edge = fma(load_first(b[x.indices[at]] + j, used, 4), x.data[at], edge)
                store_first(out, edge, used)
        j += (_WIDE if used >= _WIDE * lanes(c) else 4) * lanes(c)


@parallel
def _sparse_block(task: int, worker: int, x: Csr, b: Mat, c: Mat, e: Epilogue) -> None:
    out = block(c, task * _HEIGHT, 0, _HEIGHT, c.cols)
    sparse_rows(x, None, task * _HEIGHT, b, out, False)
    finish(out, task * _HEIGHT, 0, e)


@njit
def sparse_layer_product(team: Ptr, x: Csr, b: Mat, c: Mat, e: Epilogue) -> None:
    """C = X B, and then the epilogue. Rows of B and C are contiguous."""
    _sparse_block(team, ceil_div(c.rows, _HEIGHT), x, b, c, e)


@parallel
def _batch_part(task: int, worker: int, tasks: int, x: Csr, index: Ptr, b: Mat, c: Mat, e: Epilogue) -> None:
    """An equal run of the rows of C's slices, which are taken one after another."""
    width = _WIDE * lanes(c)
    total = c.rows * ceil_div(c.cols, width)
    at, stop = task * total // tasks, (task + 1) * total // tasks
    while at < stop:
        top, left = at % c.rows, at // c.rows * width
        out = block(c, top, left, stop - at, width)
        sparse_rows(x, index, top, block(b, 0, left, b.rows, width), out, False)
        finish(out, top, left, e)
        at += out.rows


@njit
def batch_product(team: Ptr, x: Csr, index: Ptr, b: Mat, c: Mat, e: Epilogue) -> None:
    """C = X[index] B, and then the epilogue. Each worker reads its own columns of B."""
    _batch_part(team, team_size(team), team_size(team), x, index, b, c, e)


@njit
def _transpose(x: Csr, index: Ptr, count: int, first: int, out: Csr) -> None:
    """Write ``out.rows`` columns of ``X[index[:count]]``, from `first` on, as rows, by a counting sort.

    The entries go where they would in the whole transpose. `out` has one spare place in `indptr`.
    """
    last, before = first + out.rows, 0
    for j in range(out.rows + 2):
        out.indptr[j] = 0
    for i in range(count):
        for at in range(x.indptr[index[i]], x.indptr[index[i] + 1]):
            if x.indices[at] >= last:
                break
            if x.indices[at] < first:
                before += 1
            else:
                out.indptr[x.indices[at] - first + 2] += 1
    out.indptr[0] = out.indptr[1] = before
    for j in range(out.rows):
        out.indptr[j + 2] += out.indptr[j + 1]
    for i in range(count):
        for at in range(x.indptr[index[i]], x.indptr[index[i] + 1]):
            if x.indices[at] >= last:
                break
            if x.indices[at] >= first:
                end = out.indptr + (x.indices[at] - first + 1)
                place = end[0]
                out.data[place], out.indices[place], end[0] = x.data[at], i, place + 1


@parallel
def _transposed_part(
    task: int, worker: int, tasks: int, x: Csr, room: Csr, index: Ptr, b: Mat, c: Mat, add: bool
) -> None:
    first, last = task * x.cols // tasks, (task + 1) * x.cols // tasks
    own = Csr(room.data, room.indices, room.indptr + (first + 2 * task), last - first, b.rows)
    _transpose(x, index, b.rows, first, own)
    sparse_rows(own, None, 0, b, block(c, first, 0, last - first, c.cols), add)


@njit
def transposed_batch_product(team: Ptr, x: Csr, room: Csr, index: Ptr, b: Mat, c: Mat, add: bool) -> None:
    """C = X[index]' B, or C += that. Each worker writes a run of rows of C, the same from one call to the next.

    `room` holds the batch's entries, and in `indptr` a place for each column of X and two for each worker.
    """
    _transposed_part(team, team_size(team), team_size(team), x, room, index, b, c, add)
