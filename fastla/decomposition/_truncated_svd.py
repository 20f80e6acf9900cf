"""Truncated singular value decomposition, or latent semantic analysis."""

import math
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils._param_validation import Interval, StrOptions

from fastla._estimator import check_features, fit_method, is_dask, spread_rows
from fastla._solvers.design import column_statistics
from fastla._solvers.moments import Factor
from fastla._solvers.operators import product, project, rescaled
from fastla._solvers.roots import column_norms
from fastla._solvers.svd import Triplets, summary_triplets, top_triplets
from fastla.decomposition._base import FRACTION, SOLVER_CONSTRAINTS, Decomposition, count_for_share, narrowed


class TruncatedSVD(Decomposition):
    """Projection on the leading right singular vectors of X, which is not centred.

    Parameters
    ----------
    n_components : int or float, default=2
        A count, or the fraction of the variance to keep. There are never more components than rows.
    algorithm : {"randomized", "arpack"}, default="randomized"
        "randomized" captures the sum of the squared singular values to 1e-4 or better; "arpack" asks for `tol`.
    n_iter, n_oversamples, power_iteration_normalizer
        These tune scikit-learn's solver. The one here stops on its residual, and gives the same answer for any.
    random_state : int or RandomState, optional
        For the start of the iteration. The default is a fixed seed.
    tol : float, default=0.0
        If positive, the relative residual to reach. With "arpack", 0 means working precision.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
    explained_variance_, explained_variance_ratio_, singular_values_ : ndarray of shape (n_components,)
    n_features_in_ : int
    feature_names_in_ : ndarray
    """

    _fits_on_dask = True
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = SOLVER_CONSTRAINTS | {
        "n_components": [Interval(Integral, 1, None, closed="left"), FRACTION],
        "algorithm": [StrOptions({"arpack", "randomized"})],
        "n_iter": [Interval(Integral, 0, None, closed="left")],
    }

    def __init__(
        self,
        n_components: float = 2,
        *,
        algorithm: str = "randomized",
        n_iter: int = 5,
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
        tol: float = 0.0,
    ) -> None:
        self.n_components = n_components
        self.algorithm = algorithm
        self.n_iter = n_iter
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.tol = tol

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components of the dense or sparse X."""
        self._fit(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit, and return ``transform(X)``."""
        return self._fit(X)

    @fit_method
    def _fit(self, X: Any) -> Any:
        """Returns the coordinates of an X that is in memory."""
        tol = self.tol or (0.0 if self.algorithm == "arpack" else None)
        if is_dask(X):
            data = spread_rows(self, X)
            self._require_width()
            seen, found = summary_triplets(data, False, lambda *pair: self._count(_spreads(*pair)[1]), tol)
            self._adopt(found, *_spreads(seen, found), data.dtype)
            return None
        x = check_features(self, X, reset=True, sparse="csr")
        self._require_width()
        share = None if isinstance(self.n_components, Integral) else float(self.n_components)
        k = min(x.shape) if share else min(int(self.n_components), x.shape[0])
        found = top_triplets(x, k, share=share, tol=tol, seed=self._seed())
        self._warn_unless(found.converged)
        z = project(x, None, found.right.T)
        scaled, unit = rescaled(z)
        deviations = np.sqrt(column_statistics(scaled, None, True)[1]) * unit
        self._adopt(
            found, deviations, np.square(deviations * math.sqrt(len(z)) / (found.deviation or math.inf)), x.dtype
        )
        return np.ascontiguousarray(z[:, : len(self.components_)])

    def _require_width(self) -> None:
        if self.n_components > self.n_features_in_:
            raise ValueError(f"n_components={self.n_components} must be at most n_features={self.n_features_in_}.")

    def _count(self, ratios: np.ndarray) -> int:
        wanted = self.n_components
        return min(int(wanted), len(ratios)) if isinstance(wanted, Integral) else count_for_share(ratios, wanted)

    def _adopt(self, found: Triplets, deviations: np.ndarray, ratios: np.ndarray, dtype: np.dtype) -> None:
        k = self._count(ratios)
        self.components_ = found.right[:k].astype(dtype, copy=k < len(ratios))
        with np.errstate(over="ignore"):
            self.explained_variance_ = narrowed(np.square(deviations[:k]), dtype)
        self.explained_variance_ratio_ = ratios[:k].astype(dtype)
        self.singular_values_ = narrowed(found.values[:k], dtype)

    def transform(self, X: Any) -> np.ndarray:
        """Return ``X @ components_.T``."""
        return project(check_features(self, X, reset=False, sparse="csr"), None, self.components_.T)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Return ``X @ components_``, which is dense."""
        return project(self._coordinates(X), None, self.components_)


def _spreads(seen: Factor, found: Triplets) -> tuple[np.ndarray, np.ndarray]:
    """The standard deviation of the rows along each vector, and its share of their variance."""
    norms = column_norms(product(seen.r, found.right.T))
    return norms / math.sqrt(seen.weight), np.square(norms / (math.hypot(*column_norms(seen.r)) or math.inf))
