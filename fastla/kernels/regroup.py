"""Moving the entries of a sparse matrix: a stable counting sort, which transposes it, and a merge of two."""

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


@njit
def splice(team: Ptr, count: int, sources: Ptr, places: Ptr, old: tuple, added: tuple, out: tuple) -> None:
    """Merge two patterns, each a pair of CSR pointers and sorted indices, into `out`, which needs one index to spare.

    Row i of `count` is row i of `added` with row ``sources[i]`` of `old`, whose column j becomes ``places[j]``. A
    source or a place of -1 is left out.
    """
    at = 0
    for row in range(count):
        out[0][row], source, j, last = at, sources[row], added[0][row], added[0][row + 1]
        if source >= 0:
            for i in range(old[0][source], old[0][source + 1]):
                column = places[old[1][i]]
                while j < last and added[1][j] < column:
                    out[1][at], at, j = added[1][j], at + 1, j + 1
                out[1][at] = column
                at += column >= 0
        for i in range(j, last):
            out[1][at], at = added[1][i], at + 1
    out[0][count] = at
