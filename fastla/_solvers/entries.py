"""Grouping, merging and counting the entries of a matrix of ratings."""

import numpy as np

from fastla._runtime.team import launch, threads_for
from fastla.kernels.als import IMPLICIT, UNWEIGHTED, WEIGHTED, Entries
from fastla.kernels.regroup import regroup, splice

Pattern = tuple[np.ndarray, np.ndarray]  # int64 CSR pointers, and int32 indices that are sorted in each row


def group(
    keys: np.ndarray, count: int, labels: np.ndarray, values: np.ndarray, weights: np.ndarray | None, implicit: bool
) -> Entries:
    """Entries by key, in their given order within each of `count` keys. Keys and labels are int32."""
    threads = min(threads_for(10 * len(keys)), 1 + len(keys) // (4 * count))
    cuts, indptr = np.arange(threads + 1) * len(keys) // threads, np.empty(count + 1, np.int64)
    indices = np.empty_like(labels)

    def moved(source: np.ndarray) -> np.ndarray:
        target, counts = np.empty_like(source), np.zeros((threads, count), np.int64)
        launch(regroup, threads, keys, cuts, counts, indptr, labels, source, (indices, target))
        return target

    if weights is None:
        return Entries(indptr, indices, moved(values), np.empty(0, values.dtype), IMPLICIT if implicit else UNWEIGHTED)
    return Entries(indptr, indices, moved(values), moved(weights), WEIGHTED)


def spliced(old: Pattern, sources: np.ndarray, places: np.ndarray, added: Pattern) -> Pattern:
    """The rows `sources` of `old`, with columns moved to `places` (both int32, -1 for none), merged with `added`."""
    indptr, indices = np.empty_like(added[0]), np.empty(len(old[1]) + len(added[1]) + 1, np.int32)
    launch(splice, 1, len(sources), sources, places, old, added, (indptr, indices))
    return indptr, indices[: indptr[-1]]


def row_numbers(indptr: np.ndarray) -> np.ndarray:
    """The row of each entry."""
    return np.repeat(np.arange(len(indptr) - 1, dtype=np.int32), np.diff(indptr))


def transposed(e: Entries, columns: int) -> Entries:
    weights = e.weights if e.kind == WEIGHTED else None
    return group(e.indices, columns, row_numbers(e.indptr), e.values, weights, e.kind == IMPLICIT)


def row_weights(e: Entries) -> np.ndarray:
    return 1.0 * np.bincount(row_numbers(e.indptr), e.weights if e.kind == WEIGHTED else None, len(e.indptr) - 1)


def positive_counts(e: Entries) -> np.ndarray:
    others = e.indptr.searchsorted(np.flatnonzero(e.values <= 0), "right") - 1
    return np.diff(e.indptr) - np.bincount(others, minlength=len(e.indptr) - 1)
