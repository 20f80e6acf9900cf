"""A stable counting sort of a sparse matrix's entries by column, which transposes it."""

from fastla._runtime.jit import njit
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.simd import prefetch


@parallel
def _count(task: int, worker: int, keys: Ptr, cuts: Ptr, counts: Mat) -> None:
    mine = counts[task]
    for j in range(cuts[task], cuts[task + 1]):
        mine[keys[j]] += 1


@parallel
def _scatter(
    task: int, worker: int, keys: Ptr, cuts: Ptr, places: Mat, labels: Ptr, values: Ptr, out: tuple[Ptr, Ptr]
) -> None:
    mine, last = places[task], cuts[task + 1]
    for j in range(cuts[task], last):
        if j + 16 < last:
            soon = mine[keys[j + 16]]
            prefetch(out[0] + soon)
            prefetch(out[1] + soon)
        at = mine[keys[j]]
        mine[keys[j]] = at + 1
        out[0][at], out[1][at] = labels[j], values[j]


@njit
def regroup(team: Ptr, keys: Ptr, cuts: Ptr, counts: Mat, indptr: Ptr, labels: Ptr, values: Ptr, out: tuple) -> None:
    """Write `labels` and `values` to `out` in the order of `keys`, and where each key starts to `indptr`.

    Task n takes entries ``cuts[n]:cuts[n + 1]``; `counts` is zeros, with a row a task and a column a key.
    """
    _count(team, counts.rows, keys, cuts, counts)
    at = 0
    for key in range(counts.cols):
        indptr[key] = at
        for task in range(counts.rows):
            counts[task, key], at = at, at + counts[task, key]
    indptr[counts.cols] = at
    _scatter(team, counts.rows, keys, cuts, counts, labels, values, out)
