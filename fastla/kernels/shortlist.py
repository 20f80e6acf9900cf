"""Lists that keep the best k candidates that they are offered, or all that pass a bar.

An entry is a score and a *rank*, which is minus its index. The higher score is better, and of equal scores the higher
rank, so the order of the offers changes nothing. A short list stays sorted. A long one piles its entries up, and when
it is full sorts them and drops all but k.
"""

from typing import NamedTuple

import numpy as np

from fastla._runtime.jit import njit
from fastla._runtime.machine import VECTOR_BYTES
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.pack import ceil_div
from fastla.kernels.simd import lanes, load, maximum, minimum, reduce_sum, splat, store, where

SHORT = 64  # the largest k of a short list
BAR, BAR_RANK, COUNT = range(3)  # the columns of `Shortlists.state`: the entry to beat, and how many are held
_RUN = 48  # entries that fill a bucket
_WINDOW = 8  # entries that are compared at once
_WIDTH = 8 * _WINDOW // VECTOR_BYTES


class Shortlists(NamedTuple):
    """With `k` of 0 the bars stay as they are, and a list's COUNT is where in all the entries its next one goes."""

    k: int
    width: int  # places for each list, or with `k` of 0 for all
    state: Mat  # a row a list
    scores: Ptr
    ranks: Ptr
    spare: Mat  # a row for each worker, of `scratch_size`
    tallies: Mat  # the same, of integers


def scratch_size(entries: int) -> int:
    """The elements that a worker needs to sort so many entries."""
    return 2 * (entries + _WINDOW) + 2 * (entries // _RUN)


@njit(inline=True)
def beats(score: float, rank: float, other: float, other_rank: float) -> bool:
    """Also for vectors."""
    return (score > other) | ((score == other) & (rank > other_rank))


@njit
def _sort(first: Ptr, second: Ptr, size: int, spare: Ptr, tallies: Ptr) -> None:
    """Sort distinct pairs from best to worst, by dealing a run of them into as many buckets as it has pairs.

    A full bucket becomes a run. In any other, a pair's place is the number of pairs that beat it.
    """
    buckets, runs, dealt, paired = tallies + (size + 1), tallies + (2 * size + 1), spare, spare + (size + _WINDOW)
    depth = 2 * (size > 1)
    if depth:
        runs[0], runs[1] = 0, size
    while depth:
        depth -= 2
        start, count = runs[depth], runs[depth + 1]
        keys, others = first + start, second + start
        for _ in range(2):  # if the first elements are all equal, the second ones take their place
            low = high = keys[0]
            for i in range(count):
                low, high, tallies[i] = minimum(keys[i], low), maximum(keys[i], high), 0
            if low < high:
                break
            keys, others = others, keys
        if not low < high:
            continue
        unit = where(maximum(high, -low) < 1e-200, 2.0**500, 0.5)
        scale = (count - 0.5) / (high * unit - low * unit)
        for i in range(count):
            buckets[i] = np.int64((high * unit - keys[i] * unit) * scale)
            tallies[buckets[i]] += 1
        at = 0
        for i in range(count):
            if tallies[i] > _RUN:
                runs[depth], runs[depth + 1], depth = start + at, tallies[i], depth + 2
            tallies[i] = at = at + tallies[i]
        tallies[count] = count
        for i in range(count):
            tallies[buckets[i]] = at = tallies[buckets[i]] - 1
            dealt[at], paired[at] = keys[i], others[i]
        store(dealt + count, splat(dealt, -np.inf, _WIDTH))
        for i in range(count):
            key, other, bucket = dealt[i], paired[i], np.int64((high * unit - dealt[i] * unit) * scale)
            at, stop, ahead = tallies[bucket], tallies[bucket + 1], splat(dealt, 0, _WIDTH)
            place = i if stop - at > _RUN else at
            while at < stop <= tallies[bucket] + _RUN:
                ahead = where(beats(load(dealt + at, _WIDTH), load(paired + at, _WIDTH), key, other), ahead + 1, ahead)
                at += _WINDOW
            place += np.int64(reduce_sum(ahead))
            keys[place], others[place] = key, other


@njit
def settle(lists: Shortlists, row: int, worker: int) -> None:
    """Sort a long list, cut it to k entries and raise its bar."""
    state, k, start = lists.state[row], lists.k, row * lists.width
    if k > SHORT:
        scores, ranks = lists.scores + (start + 1), lists.ranks + (start + 1)
        _sort(scores, ranks, np.int64(state[COUNT]), lists.spare[worker], lists.tallies[worker])
        if state[COUNT] >= k:
            state[BAR], state[BAR_RANK], state[COUNT] = scores[k - 1], ranks[k - 1], k


@njit(inline=True)
def enter(lists: Shortlists, row: int, score: float, rank: float, worker: int) -> bool:
    """Offer an entry to a list, and say whether it was taken."""
    state, k, start = lists.state[row], lists.k, row * lists.width + 1
    if not beats(score, rank, state[BAR], state[BAR_RANK]):
        return False
    count, scores, ranks = np.int64(state[COUNT]), lists.scores + start, lists.ranks + start
    state[COUNT] = count + 1
    if k == 0:
        if count < lists.width:
            lists.scores[count], lists.ranks[count] = score, rank
    elif k > SHORT:
        scores[count], ranks[count] = score, rank
        if count + 2 == lists.width:
            settle(lists, row, worker)
    else:
        j = (k - 1) & -lanes(scores)
        while j >= 0:  # the place before the first holds infinity
            here, own = load(scores + j, 1), load(ranks + j, 1)
            before, earlier = load(scores + (j - 1), 1), load(ranks + (j - 1), 1)
            moves, shifts = beats(score, rank, here, own), beats(score, rank, before, earlier)
            store(scores + j, where(shifts, before, where(moves, score, here)))
            store(ranks + j, where(shifts, earlier, where(moves, rank, own)))
            j -= lanes(scores)
        state[BAR], state[BAR_RANK], state[COUNT] = scores[k - 1], ranks[k - 1], minimum(count + 1, k)
    return True


@parallel
def _collect(task: int, worker: int, lists: Shortlists, group: int, scores: Mat, indices: Mat) -> None:
    for i in range(task * group, minimum(task * group + group, scores.rows)):
        for row in range(i + scores.rows, lists.state.rows, scores.rows):
            for at in range(row * lists.width + 1, row * lists.width + 1 + np.int64(lists.state[row, COUNT])):
                enter(lists, i, lists.scores[at], lists.ranks[at], worker)
        settle(lists, i, worker)
        start, count = i * lists.width + 1, np.int64(lists.state[i, COUNT])
        for j in range(count):
            scores[i][j], indices[i][j] = lists.scores[start + j], -lists.ranks[start + j]
        for j in range(count, scores.cols):
            scores[i][j], indices[i][j] = -np.inf, -1


@njit
def collect(team: Ptr, lists: Shortlists, scores: Mat, indices: Mat) -> None:
    """Merge the lists i, ``i + scores.rows``, ... and write them to row i, best first and padded with -inf and -1."""
    group = ceil_div(1024, scores.cols)
    _collect(team, ceil_div(scores.rows, group), lists, group, scores, indices)


@parallel
def _order(task: int, worker: int, lists: Shortlists, cuts: Ptr, indptr: Ptr) -> None:
    for i in range(cuts[task], cuts[task + 1]):
        at = indptr[i]
        _sort(lists.scores + at, lists.ranks + at, indptr[i + 1] - at, lists.spare[worker], lists.tallies[worker])


@njit
def sort_spans(team: Ptr, lists: Shortlists, tasks: int, cuts: Ptr, indptr: Ptr) -> None:
    """Sort the entries of each span of `indptr`. Task n takes the spans ``cuts[n]:cuts[n + 1]``."""
    _order(team, tasks, lists, cuts, indptr)


@parallel
def _offer_row(task: int, worker: int, lists: Shortlists, values: Mat) -> None:
    for j in range(values.cols):
        enter(lists, task, -np.float64(values[task, j]), -np.float64(j), worker)


@njit
def offer_distances(team: Ptr, lists: Shortlists, values: Mat) -> None:
    """Offer each row of `values`, negated, to its list."""
    _offer_row(team, values.rows, lists, values)
