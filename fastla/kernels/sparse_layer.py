"""The product of a layer whose input is mostly zeros, and the transpose that its gradient needs."""

from fastla._runtime.jit import njit
from fastla._runtime.team import parallel, team_size
from fastla._runtime.views import Mat, Ptr, block
from fastla.kernels.activation import Epilogue, finish
from fastla.kernels.pack import ceil_div
from fastla.kernels.simd import lanes
from fastla.kernels.sparse import Csr
from fastla.kernels.sparse_product import WIDE, sparse_rows

_HEIGHT = 64  # rows in a task


@parallel
def _sparse_block(task: int, worker: int, x: Csr, b: Mat, c: Mat, e: Epilogue) -> None:
    out = block(c, task * _HEIGHT, 0, _HEIGHT, c.cols)
    sparse_rows(x, (x.indptr, False, task * _HEIGHT), b, out, False, True, True)
    finish(out, task * _HEIGHT, 0, e)


@njit
def sparse_layer_product(team: Ptr, x: Csr, b: Mat, c: Mat, e: Epilogue) -> None:
    """C = X B, and then the epilogue. Rows of B and C are contiguous."""
    _sparse_block(team, ceil_div(c.rows, _HEIGHT), x, b, c, e)


@parallel
def _batch_part(task: int, worker: int, tasks: int, x: Csr, index: Ptr, b: Mat, c: Mat, e: Epilogue) -> None:
    """An equal run of the rows of C's slices, which are taken one after another."""
    width = WIDE * lanes(c)
    total = c.rows * ceil_div(c.cols, width)
    at, stop = task * total // tasks, (task + 1) * total // tasks
    while at < stop:
        top, left = at % c.rows, at // c.rows * width
        out = block(c, top, left, stop - at, width)
        sparse_rows(x, (index, True, top), block(b, 0, left, b.rows, width), out, False, None, True)
        finish(out, top, left, e)
        at += out.rows


@njit
def batch_product(team: Ptr, x: Csr, index: Ptr, b: Mat, c: Mat, e: Epilogue) -> None:
    """C = X[index] B, and then the epilogue. Each worker reads its own columns of B, up to whole vectors."""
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
    sparse_rows(own, (index, False, 0), b, block(c, first, 0, last - first, c.cols), add, None, True)


@njit
def transposed_batch_product(team: Ptr, x: Csr, room: Csr, index: Ptr, b: Mat, c: Mat, add: bool) -> None:
    """C = X[index]' B, or C += that. Each worker writes a run of rows of C, the same from one call to the next.

    `room` holds the batch's entries, and in `indptr` a place for each column of X and two for each worker. The rows
    of B are read up to whole vectors.
    """
    _transposed_part(team, team_size(team), team_size(team), x, room, index, b, c, add)
