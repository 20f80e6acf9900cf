"""The ways to search checked rows under a metric, and the choice among them."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from fastla._checks import is_sparse
from fastla._solvers.entries import row_numbers
from fastla._solvers.kd_tree import KDTree
from fastla._solvers.shortlist import Pairs, require_pairs, smallest
from fastla._solvers.top_k import NotFiniteError, search_within, share_within
from fastla.neighbors._embedding import Embedding, embedding
from fastla.neighbors._metrics import POWERS, distances, nearest_stored, resolve, squared_gaps, stored_entries
from fastla.pairwise._top_k import top_k

_BLOCK_CELLS = 1 << 23  # distances held at once
_TREE_FEATURES, _SLOW_TREE_FEATURES = 16, 64  # the most, and the most where the other way is SciPy's `cdist`
_RANGE = 1e-100, 1e100  # of the largest coordinate, so that squares of differences stay inside float64
_TREE_SHARE = 1 / 16  # of the rows: a tree that looks at more for each query loses to the fused Euclidean search
_DENSE_SHARE = 1 / 50  # of the pairs: if more lie within a radius, blocks of distances are quicker than that search
_PROBES = 16  # queries that choose the method
_SLACK = 1e-12  # of an image's size: far more than rounding moves it by
_NEAR = 1e-7  # of an image's size: rounding may reorder neighbours that are nearer than this
_FUZZ = 3e-5  # of a Euclidean distance in float32: more than its error
_LEAST_POWER = 0.1  # for a tree, whose distances must not overflow


def kept(pairs: Pairs, keep: np.ndarray) -> Pairs:
    return Pairs(pairs.distances[keep], pairs.indices[keep], np.append(0, keep.cumsum())[pairs.indptr])


def _by_distance(pairs: Pairs) -> Pairs:
    order = np.lexsort((pairs.distances, row_numbers(pairs.indptr)))
    return Pairs(pairs.distances[order], pairs.indices[order], pairs.indptr)


def _probes(queries: np.ndarray) -> slice:
    return slice(None, None, -(-len(queries) // _PROBES))


def _extent(x: np.ndarray) -> float:
    return float(np.maximum(x.max(), -x.min()))


class Index:
    """The rows `x`, under a metric from `resolve`. With a `leaf_size` of 0 there is no tree."""

    def __init__(self, x: Any, metric: Any, params: dict[str, Any], leaf_size: int) -> None:
        self.x, self.metric, self.params, self.leaf_size = x, metric, params, leaf_size
        self.power = 0 if params or callable(metric) else POWERS.get(metric, 0)  # of an unweighted Minkowski metric
        if metric == "minkowski" and list(params) == ["p"]:
            self.power = params["p"]

    @cached_property
    def tree(self) -> KDTree | None:
        most = _TREE_FEATURES if self.power in (1, 2) else _SLOW_TREE_FEATURES
        if not self.leaf_size or self.power < _LEAST_POWER or is_sparse(self.x) or self.x.shape[1] > most:
            return None
        return KDTree(self.x, self.power, self.leaf_size) if _RANGE[0] < _extent(self.x) < _RANGE[1] else None

    @cached_property
    def _embedded(self) -> "tuple[Embedding, Index] | None":
        if is_sparse(self.x) or (way := embedding(self.metric, self.params, self.x)) is None:
            return None
        with np.errstate(all="ignore"):
            images = way.image(self.x)
        if not _extent(images) < _RANGE[1]:
            return None
        return way, Index(images, *resolve("minkowski", way.p, None, images), self.leaf_size)

    def _images(self, queries: Any) -> "tuple[Embedding, Index, np.ndarray] | None":
        """If the metric has an embedding: that, the index of the rows' images, and the queries' images."""
        if is_sparse(queries) or self._embedded is None:
            return None
        with np.errstate(all="ignore"):
            images = self._embedded[0].image(queries.astype(float, copy=False))
        return (*self._embedded, images) if _extent(images) < _RANGE[1] else None

    def _tree_for(self, queries: Any, wanted: int | np.ndarray) -> KDTree | None:
        """The tree, if it is likely to be quicker for this many neighbours or these radii."""
        if is_sparse(queries) or self.tree is None or _extent(queries) > _RANGE[1]:
            return None
        if self.power != 2 or len(queries) <= 8 * _PROBES:
            return self.tree
        some = _probes(queries)
        seen = self.tree.points_seen(queries[some], wanted[some] if isinstance(wanted, np.ndarray) else wanted)
        return self.tree if seen < 500 + _TREE_SHARE * len(self.x) else None

    def _blocks(self, queries: Any) -> Iterator[np.ndarray]:
        # A block stays in cache if it can, but each reads all of the rows, so it should not be thin.
        x, most = self.x, max(1, _BLOCK_CELLS // self.x.shape[0])
        height = min(most, max(most // 8, 4 * x.shape[1]))
        if self.metric in ("cosine", "sqeuclidean"):  # in float32, 1 - cosine cancels and squares leave the range
            x = x.astype(float, copy=False)
        for at in range(0, queries.shape[0], height):
            yield distances(self.metric, self.params, queries[at : at + height], x)

    def _paired(self, measure: Callable[..., Any], queries: Any, rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
        width = 1 + self.x.size // self.x.shape[0]  # of a sparse matrix, `size` counts what is stored
        found, step = np.empty(len(rows)), 1 + _BLOCK_CELLS // 64 // width
        for at in range(0, len(rows), step):
            found[at : at + step] = measure(queries[rows[at : at + step]], self.x[indices[at : at + step]])
        return found

    def _nearest_images(
        self, queries: np.ndarray, k: int, way: Embedding, index: "Index", images: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        indices = index.nearest(images, k)[1]
        found = self._paired(way.paired, queries, np.arange(indices.size) // k, indices.ravel()).reshape(-1, k)
        order = found.argsort(kind="stable")
        found, indices = np.take_along_axis(found, order, 1), np.take_along_axis(indices, order, 1)
        # Where the images are too coarse, the farthest of these rows still bounds a search by radius.
        reach, step = way.reach(found[:, -1]), 1 + _BLOCK_CELLS // len(self.x)
        doubtful = np.flatnonzero((reach > 0) & (reach < _NEAR * np.abs(images).sum(axis=1)))
        for at in range(0, len(doubtful), step):
            rows = doubtful[at : at + step]
            pairs = self.within(queries[rows], found[rows, -1] * (1 + 1e-9), True)
            places = pairs.indptr[:-1, None] + np.arange(k)
            found[rows], indices[rows] = pairs.distances[places], pairs.indices[places]
        return found, indices

    def nearest(self, queries: Any, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Each query's `k` least distances and their rows."""
        metric, dense = self.metric, not (is_sparse(self.x) or is_sparse(queries))
        if metric == "precomputed" and is_sparse(queries):
            return nearest_stored(queries, k)
        if embedded := self._images(queries):
            return self._nearest_images(queries, k, *embedded)
        if tree := self._tree_for(queries, k):
            return tree.nearest(queries, k)
        if dense and metric in ("euclidean", "cosine") and not self.params:
            # Queries in float64 get their scores in float64.
            found, indices = top_k(queries.astype(float, copy=False), self.x, k, metric=metric)
            return 1 - found if metric == "cosine" else found, indices
        parts = [smallest(block, k) for block in self._blocks(queries)]
        return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])

    def within(self, queries: Any, radii: np.ndarray, ordered: bool) -> Pairs:
        """The rows within each query's radius, by distance if `ordered` and else by index."""
        if self.metric == "precomputed" and is_sparse(queries):
            rows, indices, found = stored_entries(queries)
            pairs = kept(Pairs(found, indices, queries.indptr), found <= radii[rows])
        elif embedded := self._images(queries):
            way, index, images = embedded
            reach = way.reach(radii)
            _, indices, indptr = index.within(images, reach + _SLACK * (reach + np.abs(images).sum(axis=1)), False)
            found = self._paired(way.paired, queries, rows := row_numbers(indptr), indices)
            pairs = kept(Pairs(found, indices, indptr), found <= radii[rows])
        elif tree := self._tree_for(queries, radii):
            return tree.within(queries, radii, ordered)
        else:
            if self.power == 2 and not (is_sparse(self.x) or is_sparse(queries)) and len(queries) > _PROBES:
                with contextlib.suppress(NotFiniteError):  # in blocks, a distance that overflows is infinite
                    if share_within(queries[some := _probes(queries)], self.x, radii[some]) < _DENSE_SHARE:
                        return search_within(queries, self.x, radii, ordered)
            rough = self.power == 2 and queries.dtype == self.x.dtype == np.float32
            pairs = self._within_rough_blocks(queries, radii) if rough else self._within_blocks(queries, radii)
        return _by_distance(pairs) if ordered else pairs

    def _within_rough_blocks(self, queries: Any, radii: np.ndarray) -> Pairs:
        """For Euclidean distances in float32: the pairs near the boundary are judged in float64."""
        found, indices, indptr = pairs = self._within_blocks(queries, radii + _FUZZ * np.minimum(radii, _RANGE[1]))
        edge = np.flatnonzero(found > (radii * (1 - _FUZZ)).repeat(np.diff(indptr)))
        if not len(edge):
            return pairs
        rows = indptr.searchsorted(edge, "right") - 1
        exact = np.sqrt(self._paired(squared_gaps, queries, rows, indices[edge]))
        # `nearest` reports float32 distances for sparse rows, and a radius taken from it must find them again.
        found[edge] = np.minimum(exact, found[edge]) if is_sparse(queries) or is_sparse(self.x) else exact
        beyond = edge[found[edge] > radii[rows]]
        return Pairs(np.delete(found, beyond), np.delete(indices, beyond), indptr - beyond.searchsorted(indptr))

    def _within_blocks(self, queries: Any, radii: np.ndarray) -> Pairs:
        parts, done, count = [], 0, 0
        for block in self._blocks(queries):
            near = np.flatnonzero(block <= radii[done : done + len(block), None])
            require_pairs(count := count + len(near))
            starts = np.arange(len(block) + 1) * block.shape[1]
            sizes = np.diff(near.searchsorted(starts))
            parts.append((block.ravel()[near].astype(float, copy=False), near - starts[:-1].repeat(sizes), sizes))
            done += len(block)
        found, indices, sizes = map(np.concatenate, zip(*parts, strict=True))
        return Pairs(found, indices, np.append(0, sizes.cumsum()))
