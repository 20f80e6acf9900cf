"""The `NearestNeighbors` estimator."""

from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted, check_non_negative

from fastla._checks import as_count, as_floats, require_finite, require_memory
from fastla._estimator import check_features, fit_method
from fastla._runtime.threads import num_threads, threads_for_jobs
from fastla._solvers.entries import row_numbers
from fastla._solvers.shortlist import Pairs
from fastla.neighbors._index import Index, kept
from fastla.neighbors._metrics import NAMES, resolve
from fastla.pairwise._evaluate import values_of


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
        self._trees: list[Index] = []  # made by the first query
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

    def _index(self) -> Index:
        if self._fit_X.shape != (self.n_samples_fit_, self.n_features_in_):
            raise ValueError(f"n_samples_fit_ and n_features_in_ must be the shape of the fit, {self._fit_X.shape}.")
        if not self._trees:
            leaf_size = 0 if self.algorithm == "brute" else self.leaf_size
            self._trees.append(Index(self._fit_X, self.effective_metric_, self.effective_metric_params_, leaf_size))
        return self._trees[0]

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
            found, indices = self._index().nearest(queries, k + own)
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
            pairs = self._index().within(queries, np.full(queries.shape[0], radii, float), ordered)
        return pairs if X is not None else kept(pairs, row_numbers(pairs.indptr) != pairs.indices)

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
