"""Building and searching a k-d tree."""

from collections.abc import Callable

import numpy as np

from fastla._runtime.team import launch, threads_for
from fastla._solvers.shortlist import Pairs, Pass, best, count_within, within
from fastla.kernels.kd_tree import FAN, QUERIES, Tree, search_tree, split_level

_BATCH_CYCLES, _BATCH_SIZES = 1 << 31, (16, 8192)  # of a launch, which Ctrl-C waits for, were nothing ruled out
_POWER_CYCLES = 20  # for a coordinate, unless p is 1, 2 or infinity
_FEW_FEATURES, _QUICK_BATCH = 8, 256  # with so few, and p of 1 or more, a tree rules out nearly everything
_SCATTERED, _ORDER_LEVELS = 30_000, 9  # queries and rows that repay grouping the queries, by a tree this deep


class KDTree:
    """A float64 copy of the rows of `x`, for Minkowski distances of power `p`."""

    def __init__(self, x: np.ndarray, p: float, leaf_size: int) -> None:
        (n, d), levels = x.shape, ((len(x) - 1) // max(int(leaf_size), FAN)).bit_length()
        points, spare, places = np.zeros((d + 1, n + FAN)), np.zeros((d + 1, n + FAN)), np.empty(n, np.int64)
        points[:d, :n], points[d, :n] = x.T, np.arange(n)
        lows, highs = np.zeros((2, d + 1, (2 << levels) + FAN))
        spans = np.empty((2 << levels, 2), np.int64)
        spans[1] = 0, n
        for level in range(levels + 1):
            self._tree = Tree(points, lows, highs, spans, levels)
            launch(split_level, threads_for(3 * points.size), self._tree, level, places, spare)
            points, spare = spare, points
        self.p, self.size = float(p), n
        cycles = n * d * (1 if p in (1, 2, np.inf) else _POWER_CYCLES)
        least = _QUICK_BATCH if d <= _FEW_FEATURES and p >= 1 else _BATCH_SIZES[0]
        self._batch = min(max(_BATCH_CYCLES // cycles, least), _BATCH_SIZES[1])

    def _plan(self, queries: np.ndarray, k: int, visits: np.ndarray) -> Callable[[slice], Pass]:
        def plan(rows: slice) -> Pass:
            part = np.ascontiguousarray(queries[rows], float)
            threads = threads_for(len(part) * (100 * k + min(self.size, 30 << part.shape[1]) * part.shape[1]))
            return Pass(1, threads, lambda lists: launch(search_tree, threads, self._tree, part, self.p, lists, visits))

        return plan

    def _visits(self, queries: np.ndarray) -> np.ndarray:
        return np.zeros(-(-min(len(queries), self._batch) // QUERIES), np.int64)

    def nearest(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Each query's `k` least distances and their rows."""
        order = None
        if min(len(queries), self.size) > _SCATTERED:  # near queries in a row find their leaves in cache
            order = KDTree(queries, self.p, len(queries) >> _ORDER_LEVELS)._tree.points[-1, :-FAN].astype(np.int64)
            queries = queries.take(order, axis=0)
        scores, indices = best(self._plan(queries, k, self._visits(queries)), len(queries), self.size, k, self._batch)
        if order is not None:
            order[order.copy()] = np.arange(len(order))
            scores, indices = scores.take(order, axis=0), indices.take(order, axis=0)
        return np.negative(scores, out=scores), indices

    def within(self, queries: np.ndarray, radii: np.ndarray, ordered: bool) -> Pairs:
        """See `shortlist.within`."""
        return within(self._plan(queries, 1, self._visits(queries)), radii, ordered, self._batch)

    def points_seen(self, queries: np.ndarray, wanted: int | np.ndarray) -> float:
        """The mean work, in points, of finding this many neighbours or those within these radii, for a few queries."""
        plan = self._plan(queries, 1, visits := self._visits(queries))
        if isinstance(wanted, np.ndarray):
            count_within(plan(slice(None)), wanted)
        else:
            best(plan, len(queries), self.size, wanted, self._batch)
        return FAN * int(visits.sum()) / len(queries)
