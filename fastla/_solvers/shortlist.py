"""Gathering what a search finds: the best k candidates of each query, or all within a radius."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastla._checks import require_memory
from fastla._runtime.machine import VECTOR_BYTES
from fastla._runtime.team import launch, threads_for
from fastla.kernels.shortlist import (
    BAR,
    BAR_RANK,
    COUNT,
    SHORT,
    Shortlists,
    collect,
    offer_distances,
    scratch_size,
    sort_spans,
)

_LANES = VECTOR_BYTES // 8
_BATCH_BYTES = 64 << 20  # of lists
_LEAST_BATCH = 64
_PAIR_CELLS = 7  # of memory for a pair within a radius, while the result is put together
_SORT_CYCLES = 40  # for an entry
_NO_ENTRIES, _NO_SCRATCH = np.empty(0), (np.empty((0, 0)), np.empty((0, 0), np.int64))
_OPEN = np.array([-math.inf, math.inf, 0])  # the state of an empty list


class Pass(NamedTuple):
    """A search for a batch of queries. Part p of the candidates of query i goes to list ``p * queries + i``."""

    parts: int
    threads: int
    run: Callable[[Shortlists], object]


class Pairs(NamedTuple):
    """Each query's neighbours, as the arrays of a CSR matrix."""

    distances: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray


def _scratch(threads: int, entries: int) -> tuple[np.ndarray, np.ndarray]:
    return np.empty(shape := (threads, scratch_size(entries))), np.empty(shape, np.int64)


def best(
    plan: Callable[[slice], Pass], count: int, candidates: int, k: int, batch: int
) -> tuple[np.ndarray, np.ndarray]:
    """The best `k` scores of `count` queries and their indices, padded with -inf and -1. `plan` gets each batch."""
    scores, indices, kept = np.empty((count, k)), np.empty((count, k), np.int64), max(1, min(k, candidates))
    width = 1 + (-(-kept // _LANES) * _LANES if kept <= SHORT else min(2 * kept, candidates + 1))
    batch = min(batch, max(_LEAST_BATCH, _BATCH_BYTES // (16 * width)))
    for at in range(0, count, batch):
        rows = slice(at, min(at + batch, count))
        parts, threads, run = plan(rows)
        size = parts * (rows.stop - at)
        state, entries = np.empty((size, 3)), np.empty((2, size * width))
        state[:] = _OPEN
        if kept <= SHORT:
            entries.fill(-math.inf)
            entries[0, ::width] = math.inf
        scratch = _NO_SCRATCH if kept <= SHORT else _scratch(threads, width)
        lists = Shortlists(kept, width, state, entries[0], entries[1], *scratch)
        run(lists)
        cycles = size * kept * (4 if kept <= SHORT else _SORT_CYCLES)
        launch(collect, min(threads, threads_for(cycles)), lists, scores[rows], indices[rows])
    return scores, indices


def smallest(values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The `k` smallest finite values in each row, in order, and their columns."""

    def plan(rows: slice) -> Pass:
        threads = threads_for(len(values) * (values.shape[1] + 200 * k))
        return Pass(1, threads, lambda lists: launch(offer_distances, threads, lists, values[rows]))

    scores, indices = best(plan, len(values), values.shape[1], k, len(values))
    return -scores, indices


def require_pairs(count: int) -> None:
    require_memory(_PAIR_CELLS * count, f"The result, with {count:,} pairs or more within this radius,")


def count_within(search: Pass, radii: np.ndarray) -> np.ndarray:
    """How many candidates lie within each radius, with a row for each part."""
    counts = np.zeros((search.parts, len(radii)), np.int64)
    return _run_within(search, radii, counts, _NO_ENTRIES, _NO_ENTRIES)


def _run_within(
    search: Pass, radii: np.ndarray, starts: np.ndarray, scores: np.ndarray, ranks: np.ndarray
) -> np.ndarray:
    state = np.empty((*starts.shape, 3))
    state[..., BAR], state[..., BAR_RANK], state[..., COUNT] = -radii, -math.inf, starts
    search.run(Shortlists(0, len(scores), state.reshape(-1, 3), scores, ranks, *_NO_SCRATCH))
    return state[..., COUNT].astype(np.int64)


def within(plan: Callable[[slice], Pass], radii: np.ndarray, ordered: bool, batch: int) -> Pairs:
    """The candidates whose negated score is at most each query's radius, by distance if `ordered` and else by index.

    One search counts them, so that a result too large for memory is refused before any of it is made.
    """
    batches = [slice(at, min(at + batch, len(radii))) for at in range(0, len(radii), batch)]
    counts, total = [], 0
    for rows in batches:
        counts.append(count_within(plan(rows), radii[rows]))
        require_pairs(total := total + int(counts[-1].sum()))
    sizes = np.concatenate([[0], *(count.sum(axis=0) for count in counts)])
    indptr, scores, ranks = sizes.cumsum(), np.empty(total), np.empty(total)
    for rows, count in zip(batches, counts, strict=True):
        if count.any():
            _run_within(plan(rows), radii[rows], indptr[rows] + count.cumsum(axis=0) - count, scores, ranks)
    threads = threads_for(_SORT_CYCLES * total)
    cuts = indptr.searchsorted(np.arange(8 * threads + 1) * total // (8 * threads))
    keys = (scores, ranks) if ordered else (ranks, scores)
    lists = Shortlists(0, total, np.empty((0, 3)), *keys, *_scratch(threads, sizes.max()))
    launch(sort_spans, threads, lists, 8 * threads, cuts, indptr)
    return Pairs(np.negative(scores, out=scores), np.negative(ranks, out=ranks).astype(np.int64), indptr)
