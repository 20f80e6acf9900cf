"""A k-d tree of a fixed depth, searched eight boxes or eight points at a time.

Node 1 is the root, and node i has the children 2 i and 2 i + 1. Points and boxes are columns, and the last row of each
is the points' indices, so a box also knows its least index.
"""

from typing import NamedTuple

import numpy as np

from fastla._runtime.jit import njit
from fastla._runtime.machine import VECTOR_BYTES
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, stack
from fastla.kernels.pack import ceil_div
from fastla.kernels.shortlist import BAR, BAR_RANK, Shortlists, beats, enter
from fastla.kernels.simd import (
    Vec,
    any_lane,
    first_lane,
    fma,
    iota,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    splat,
    sqrt,
    store,
    where,
)

_JUMP = 3  # levels that a search descends at once
FAN = 1 << _JUMP  # every row has this many elements to spare
_WIDTH = 8 * FAN // VECTOR_BYTES
_FEW_BITS, _MANY_BITS, _LARGE = 5, 8, 4000  # log2 of the sample whose median splits a node, or a large node
_SAMPLE_BYTES, _LANE_BYTES, _STACK_BYTES = 8 << _MANY_BITS, 8 * FAN, 8 * FAN * 24
_POINTS, QUERIES = 4096, 8  # in a task


class Tree(NamedTuple):
    points: Mat  # in the order of the leaves
    lows: Mat  # a column a node
    highs: Mat
    spans: Mat  # a row a node: its first point, and the one after its last
    levels: int  # below the root


@njit
def _bound(t: Tree, node: int) -> int:
    """Set a node's box, and return the feature along which it is longest."""
    start, stop, widest, most = t.spans[node, 0], t.spans[node, 1], 0, 0.0
    for d in range(t.points.rows):
        low, high = splat(t.points, np.inf, _WIDTH), splat(t.points, -np.inf, _WIDTH)
        for i in range(start, stop, FAN):
            value, live = load(t.points[d] + i, _WIDTH), iota(low) < stop - i
            low, high = minimum(where(live, value, low), low), maximum(where(live, value, high), high)
        t.lows[d, node], t.highs[d, node] = reduce_min(low), reduce_max(high)
        if d + 1 < t.points.rows and t.highs[d, node] - t.lows[d, node] > most:
            widest, most = d, t.highs[d, node] - t.lows[d, node]
    return widest


@njit
def _pivot(values: Ptr, count: int) -> int:
    """The place of the median of a sample; of equal values the earlier is less."""
    bits = where(count > _LARGE, _MANY_BITS, _FEW_BITS)
    sample, places = stack(values, _SAMPLE_BYTES), stack(np.int64, _SAMPLE_BYTES)
    for j in range(1 << bits):
        places[j] = (j * count + (((j * j * 40503) & 65535) * count >> 16)) >> bits
        sample[j] = values[places[j]]
    for j in range(1 << bits):
        below, value = 0, sample[j]
        for i in range(1 << bits):
            below += (sample[i] < value) | ((sample[i] == value) & (i < j))
        if below == 1 << (bits - 1):
            return places[j]
    return 0


@parallel
def _split(task: int, worker: int, t: Tree, level: int, group: int, places: Ptr, out: Mat) -> None:
    for node in range((1 << level) + task * group, (1 << level) + minimum(task * group + group, 1 << level)):
        start, stop, values = t.spans[node, 0], t.spans[node, 1], t.points[_bound(t, node)]
        if level == t.levels:
            continue
        pivot = start + (_pivot(values + start, stop - start) if start < stop else 0)
        left, middle, value = start, start, values[pivot]
        for i in range(start, stop):
            places[i] = (values[i] < value) | ((values[i] == value) & (i < pivot))
            middle += places[i]
        for i in range(start, stop):
            places[i], left = where(places[i] != 0, left, middle + i - left), left + places[i]
        for d in range(out.rows):
            source, target = t.points[d], out[d]
            for i in range(start, stop):
                target[places[i]] = source[i]
        t.spans[2 * node, 0], t.spans[2 * node, 1] = start, middle
        t.spans[2 * node + 1, 0], t.spans[2 * node + 1, 1] = middle, stop


@njit
def split_level(team: Ptr, t: Tree, level: int, places: Ptr, out: Mat) -> None:
    """Set the boxes of a level, and unless it is the last, write its points to `out` in the order of the next."""
    group = ceil_div(_POINTS << level, t.points.cols)
    _split(team, ceil_div(1 << level, group), t, level, group, places, out)


@njit(inline=True)
def _reach(q: Ptr, lows: Mat, highs: Mat, at: int, squared: bool, share: float) -> Vec:
    """For the boxes from `at` on, minus the greater of the Chebyshev distance and a share of that of power 1 or 2.

    A point is a box too, so rounding cannot put it nearer than a box that holds it.
    """
    total = peak = splat(q, 0, _WIDTH)
    for d in range(lows.rows - 1):
        gap = maximum(maximum(load(lows[d] + at, _WIDTH) - q[d], q[d] - load(highs[d] + at, _WIDTH)), 0)
        total, peak = fma(gap, gap, total) if squared else total + gap, maximum(gap, peak)
    return -maximum((sqrt(total) if squared else total) * share, peak)


@njit
def _minkowski(q: Ptr, points: Mat, at: int, p: float) -> float:
    """The distance to a point other than `q`, whose powers stay in range as shares of the largest difference."""
    total = peak = 0.0
    for d in range(points.rows - 1):
        peak = maximum(abs(points[d, at] - q[d]), peak)
    for d in range(points.rows - 1):
        total += (abs(points[d, at] - q[d]) / peak) ** p
    return peak * total ** (1 / p)


@parallel
def _search(task: int, worker: int, t: Tree, queries: Mat, p: float, lists: Shortlists, visits: Ptr) -> None:
    nodes, bounds, found = stack(np.int64, _STACK_BYTES), stack(queries, _STACK_BYTES), stack(queries, _LANE_BYTES)
    last, steps, other = t.points.rows - 1, 0, p != 1 and p != 2 and p < np.inf
    # `_reach` is the distance for p of 1, 2 or infinity, and by Hoelder's inequality a bound on it for any other.
    squared = p >= 2
    share = minimum(1.0, np.float64(last) ** (1 / p - where(squared, 0.5, 1.0)))
    share *= where(p == 1 or p == 2, 1.0, 1 - 1e-12)
    for query in range(task * QUERIES, minimum(task * QUERIES + QUERIES, queries.rows)):
        q, state = queries[query], lists.state[query]
        nodes[0], bounds[0], depth = 1, 0, 1
        while depth:
            depth -= 1
            node, base = nodes[depth], depth
            if not beats(bounds[depth], -t.lows[last, node], state[BAR], state[BAR_RANK]):
                continue
            if node >> t.levels:
                stop = t.spans[node, 1]
                for i in range(t.spans[node, 0], stop, FAN):
                    scores, steps = _reach(q, t.points, t.points, i, squared, share), steps + 1
                    store(found, scores)
                    near = (scores >= state[BAR]) & (iota(scores) < stop - i)
                    while any_lane(near):
                        lane = first_lane(near)
                        near, score = near & (iota(scores) > lane), found[lane]
                        if other and score < 0:
                            score = -_minkowski(q, t.points, i + lane, p)
                        enter(lists, query, score, -t.points[last, i + lane], worker)
                continue
            jump = where(node == 1, (t.levels - 1) % _JUMP + 1, _JUMP)
            scores, steps = _reach(q, t.lows, t.highs, node << jump, squared, share), steps + 2
            store(found, scores)
            near = (scores >= state[BAR]) & (iota(scores) < 1 << jump)
            while any_lane(near):
                lane = first_lane(near)
                near, at, depth = near & (iota(scores) > lane), depth, depth + 1
                while at > base and bounds[at - 1] >= found[lane]:  # the nearest goes on top
                    nodes[at], bounds[at], at = nodes[at - 1], bounds[at - 1], at - 1
                nodes[at], bounds[at] = (node << jump) + lane, found[lane]
    visits[task] = steps


@njit
def search_tree(team: Ptr, t: Tree, queries: Mat, p: float, lists: Shortlists, visits: Ptr) -> None:
    """Offer to each contiguous query's list the points that might enter it, with Minkowski distances negated.

    Each task of `QUERIES` queries writes to `visits` how many vectors of points its work amounted to.
    """
    _search(team, ceil_div(queries.rows, QUERIES), t, queries, p, lists, visits)
