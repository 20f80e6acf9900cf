"""The `NearestNeighbors` estimator."""

import contextlib
import math
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted, check_non_negative

from fastla._checks import as_count, as_floats, is_sparse, require_finite, require_memory
from fastla._estimator import check_features, fit_method
from fastla._runtime.threads import num_threads, threads_for_jobs
from fastla._solvers.entries import row_numbers
from fastla._solvers.kd_tree import KDTree
from fastla._solvers.shortlist import Pairs, require_pairs, smallest
from fastla._solvers.top_k import NotFiniteError, search_within, share_within
from fastla.neighbors._metrics import NAMES, POWERS, arcs, distances, nearest_stored, on_sphere, resolve, stored_entries
from fastla.pairwise._evaluate import values_of
from fastla.pairwise._top_k import top_k

_BLOCK_CELLS = 1 << 23  # distances held at once
_TREE_FEATURES, _SLOW_TREE_FEATURES = 16, 64  # the most, and the most where the other way is SciPy's `cdist`
_TREE_RANGE = 1e-100, 1e100  # of the largest coordinate, so that a tree's squares of differences stay in range
_TREE_SHARE = 1 / 16  # of the rows: a tree that looks at more for each query loses to the fused Euclidean search
_DENSE_SHARE = 1 / 50  # of the pairs: if more lie within a radius, blocks of distances are quicker than that search
_PROBES = 16  # queries that choose the method
_CHORD_ERROR = 1e-12  # far above what rounding puts between a chord and its arc


def _probes(queries: np.ndarray) -> slice:
    return slice(None, None, -(-len(queries) // _PROBES))


def _kept(pairs: Pairs, keep: np.ndarray) -> Pairs:
    return Pairs(pairs.distances[keep], pairs.indices[keep], np.append(0, keep.cumsum())[pairs.indptr])


def _by_distance(pairs: Pairs) -> Pairs:
    order = np.lexsort((pairs.distances, row_numbers(pairs.indptr)))
    return Pairs(pairs.distances[order], pairs.indices[order], pairs.indptr)


class NearestNeighbors(BaseEstimator):
    """Exact nearest neighbours, with scikit-learn's interface.

    Parameters
    ----------
    n_neighbors : int, default=5
    radius : float, default=1.0
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        All give the same distances. "brute" never uses a tree; the others use a k-d tree where that is quicker.
    leaf_size : int, default=30
        Of that tree.
    metric : str or callable, default="minkowski"
        As in scikit-learn, except "sokalmichener". In a sparse "precomputed" X only stored entries are neighbours.
    p : float, default=2
        The power of "minkowski".
    metric_params : dict, optional
    n_jobs : int, optional
        None means fastla's thread count.

    Attributes
    ----------
    effective_metric_ : str or callable
    effective_metric_params_ : dict
    n_features_in_, n_samples_fit_ : int
    feature_names_in_ : ndarray
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "n_neighbors": [Interval(Integral, 1, None, closed="left"), None],
        "radius": [Interval(Real, 0, None, closed="both"), None],
        "algorithm": [StrOptions({"auto", "ball_tree", "kd_tree", "brute"})],
        "leaf_size": [Interval(Integral, 1, None, closed="left")],
        "metric": [StrOptions(NAMES), callable],
        "p": [Interval(Real, 0, None, closed="right"), None],
        "metric_params": [dict, None],
        "n_jobs": [Integral, None],
    }

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.radius = radius
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs

    @fit_method
    def fit(self, X: Any, y: Any = None) -> Self:
        """Keep the rows of X, which is dense or sparse and is not copied if it holds floats. `y` is not used."""
        x = check_features(self, X, reset=True, sparse="csr")
        self.effective_metric_, self.effective_metric_params_ = resolve(self.metric, self.p, self.metric_params, x)
        self._fit_X, self.n_samples_fit_ = self._valid(x), x.shape[0]
        self._trees: list[KDTree] = []  # built by the first query that wants one
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {"_trees": []} if "_trees" in state else state

    def _valid(self, x: Any) -> Any:
        values = values_of(x)
        require_finite(values[~np.isnan(values)] if self.effective_metric_ == "nan_euclidean" else values, "X")
        if self.effective_metric_ == "precomputed":
            check_non_negative(x, "a precomputed distance matrix")
        return x

    def _queries(self, X: Any) -> Any:
        if X is None:
            check_is_fitted(self)
            return self._fit_X
        x = check_features(self, X, reset=False, sparse="csr")
        return self._valid(x)

    def _power(self) -> float:
        """The p of an unweighted Minkowski metric, and otherwise 0."""
        params = self.effective_metric_params_
        if self.effective_metric_ == "minkowski" and list(params) == ["p"]:
            return params["p"]
        return 0 if params else POWERS.get(self.effective_metric_, 0)

    def _tree(self, queries: Any, wanted: int | np.ndarray) -> KDTree | None:
        """The tree, if the metric has one and it is likely to be quicker for this many neighbours or these radii."""
        x, power = self._fit_X, self._power()
        if self.algorithm == "brute" or is_sparse(x) or is_sparse(queries):
            return None
        if spherical := self.effective_metric_ == "haversine":
            power = 2
        elif not power or x.shape[1] > (_TREE_FEATURES if power in (1, 2) else _SLOW_TREE_FEATURES):
            return None
        if not self._trees:
            self._trees.append(KDTree(on_sphere(x) if spherical else x, power, self.leaf_size))
        tree = self._trees[0]
        if spherical:
            return tree
        if not _TREE_RANGE[0] < tree.extent < _TREE_RANGE[1] or float(abs(queries).max()) > _TREE_RANGE[1]:
            return None
        if power != 2 or len(queries) <= 8 * _PROBES:
            return tree
        some = _probes(queries)
        seen = tree.points_seen(queries[some], wanted[some] if isinstance(wanted, np.ndarray) else wanted)
        return tree if seen < 500 + _TREE_SHARE * len(x) else None

    def _blocks(self, queries: Any) -> Iterator[np.ndarray]:
        # A block stays in cache if it can, but each reads the whole of the fitted data, so it should not be thin.
        most = max(1, _BLOCK_CELLS // self.n_samples_fit_)
        height = min(most, max(most // 8, 4 * self.n_features_in_))
        metric, x = self.effective_metric_, self._fit_X
        if metric in ("cosine", "sqeuclidean"):  # in float32, 1 - cosine cancels and squares leave the range
            x = x.astype(float, copy=False)
        for at in range(0, queries.shape[0], height):
            yield distances(metric, self.effective_metric_params_, queries[at : at + height], x)

    def _nearest(self, queries: Any, k: int) -> tuple[np.ndarray, np.ndarray]:
        metric, x = self.effective_metric_, self._fit_X
        if metric == "precomputed" and is_sparse(queries):
            return nearest_stored(queries, k)
        fused = metric in ("euclidean", "sqeuclidean", "cosine") and not (is_sparse(x) or self.effective_metric_params_)
        if (tree := self._tree(queries, k)) is not None:
            if metric != "haversine":
                return tree.nearest(queries, k)
            indices = tree.nearest(on_sphere(queries), k)[1]
            order = (found := arcs(queries[:, None], x[indices])).argsort(kind="stable")
            return np.take_along_axis(found, order, 1), np.take_along_axis(indices, order, 1)
        if fused and not is_sparse(queries):
            # Queries in float64 get their scores in float64.
            found, indices = top_k(queries.astype(float, copy=False), x, k, metric=metric.removeprefix("sq"))
            return 1 - found if metric == "cosine" else found**2 if metric == "sqeuclidean" else found, indices
        found, indices = zip(*(smallest(block, k) for block in self._blocks(queries)), strict=True)
        return np.concatenate(found), np.concatenate(indices)

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Find each query's nearest rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), optional
            By default the fitted rows, each of which is then not its own neighbour.
        n_neighbors : int, optional
        return_distance : bool

        Returns
        -------
        distances : float64 ndarray of shape (n_queries, n_neighbors)
            In ascending order; only if `return_distance`.
        indices : ndarray of the same shape
        """
        queries, own = self._queries(X), X is None
        k = as_count(self.n_neighbors if n_neighbors is None else n_neighbors, "n_neighbors")
        if k + own > self.n_samples_fit_:
            sizes = f"n_neighbors = {k}, n_samples_fit = {self.n_samples_fit_}, n_samples = {queries.shape[0]}"
            raise ValueError(f"Expected n_neighbors {'<' if own else '<='} n_samples_fit, but {sizes}.")
        require_memory((4 + own) * queries.shape[0] * k, f"The result for {queries.shape[0]} rows and n_neighbors={k}")
        with num_threads(threads_for_jobs(self.n_jobs)):
            found, indices = self._nearest(queries, k + own)
        if not np.isfinite(found).all():
            raise ValueError("Some distances between the rows of X are not defined, or overflow; scale X down.")
        if own:
            others = indices != np.arange(len(indices))[:, None]
            others[others.all(axis=1), -1] = False  # copies of a row may have crowded it out
            found, indices = found[others].reshape(-1, k), indices[others].reshape(-1, k)
        return (found, indices) if return_distance else indices

    def _within(self, X: Any, radius: float | None, ordered: bool) -> Pairs:
        queries = self._queries(X)
        radii = as_floats(self.radius if radius is None else radius, "radius")
        if radii.shape not in ((), queries.shape[:1]) or not (radii >= 0).all():
            raise ValueError(f"radius must be a number of at least 0, or one for each query; got {radii}.")
        with num_threads(threads_for_jobs(self.n_jobs)):
            pairs = self._pairs(queries, np.full(queries.shape[0], radii, float), ordered)
        return pairs if X is not None else _kept(pairs, row_numbers(pairs.indptr) != pairs.indices)

    def _pairs(self, queries: Any, radii: np.ndarray, ordered: bool) -> Pairs:
        metric, x = self.effective_metric_, self._fit_X
        if metric == "precomputed" and is_sparse(queries):
            rows, indices, found = stored_entries(queries)
            pairs = _kept(Pairs(found, indices, queries.indptr), found <= radii[rows])
        elif (tree := self._tree(queries, radii)) is None:
            if self._power() == 2 and not (is_sparse(x) or is_sparse(queries)):
                some = _probes(queries)
                with contextlib.suppress(NotFiniteError):  # in blocks, a distance that overflows is infinite
                    if len(queries) > _PROBES and share_within(queries[some], x, radii[some]) < _DENSE_SHARE:
                        return search_within(queries, x, radii, ordered)
            pairs = self._pairs_in_blocks(queries, radii)
        elif metric == "haversine":
            chords = 2 * np.sin(np.minimum(radii, math.pi) / 2) + _CHORD_ERROR
            _, indices, indptr = tree.within(on_sphere(queries), chords, False)
            found = arcs(queries[rows := row_numbers(indptr)], x[indices])
            pairs = _kept(Pairs(found, indices, indptr), found <= radii[rows])
        else:
            return tree.within(queries, radii, ordered)
        return _by_distance(pairs) if ordered else pairs

    def _pairs_in_blocks(self, queries: Any, radii: np.ndarray) -> Pairs:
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

    def radius_neighbors(
        self, X: Any = None, radius: float | None = None, return_distance: bool = True, sort_results: bool = False
    ) -> Any:
        """Find the rows within `radius` of each query, its boundary included.

        The parameters and results are as in `kneighbors`, but a result is an object array with an array for each query.
        That is in order of distance if `sort_results`, and otherwise of index. `radius` may have an entry a query.
        """
        *flat, indptr = self._within(X, radius, sort_results)
        spans = list(map(slice, indptr[:-1].tolist(), indptr[1:].tolist()))
        found, indices = (np.fromiter(map(a.__getitem__, spans), object, len(spans)) for a in flat)
        return (found, indices) if return_distance else indices

    def kneighbors_graph(self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity") -> Any:
        """Return `kneighbors` as a CSR matrix of ones, or of distances if `mode` is "distance"."""
        found, indices = self.kneighbors(X, n_neighbors)
        return self._graph(found.ravel(), indices.ravel(), np.arange(len(found) + 1) * found.shape[1], mode)

    def radius_neighbors_graph(
        self, X: Any = None, radius: float | None = None, mode: str = "connectivity", sort_results: bool = False
    ) -> Any:
        """Return `radius_neighbors` as a CSR matrix of ones, or of distances if `mode` is "distance"."""
        return self._graph(*self._within(X, radius, sort_results), mode)

    def _graph(self, found: np.ndarray, indices: np.ndarray, indptr: np.ndarray, mode: str) -> Any:
        if mode not in ("connectivity", "distance"):
            raise ValueError(f"mode must be 'connectivity' or 'distance'; got {mode!r}.")
        values = found if mode == "distance" else np.ones(len(found))
        graph = sparse.csr_matrix((values, indices, indptr), shape=(len(indptr) - 1, self.n_samples_fit_))
        return sparse.csr_array(graph) if get_config().get("sparse_interface") == "sparray" else graph

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.allow_nan = self.metric == "nan_euclidean"
        tags.input_tags.sparse = not tags.input_tags.allow_nan
        return tags
