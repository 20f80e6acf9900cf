"""Principal component analysis."""

import math
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import gammaln
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from fastla._checks import FLOAT64, as_weights
from fastla._estimator import check_features, fit_method, is_dask, spread_rows
from fastla._solvers.lanczos import dense_eigenpairs
from fastla._solvers.moments import Factor, count_rows, merge_factors
from fastla._solvers.operators import Operator, far_columns, product, project
from fastla._solvers.regression import Regression
from fastla._solvers.svd import Triplets, factor_triplets, summary_triplets, top_triplets
from fastla.decomposition._base import (
    FRACTION,
    POWER_STEPS,
    SOLVER_CONSTRAINTS,
    Decomposition,
    count_for_share,
    narrowed,
    rounding_deviations,
)

_MOST_KEPT = 1024  # the most features for which `fit` keeps its scatter matrix, for a later `partial_fit`


class PCA(Decomposition):
    """Principal component analysis of dense or sparse data.

    Parameters
    ----------
    n_components : int, float or "mle", optional
        A count, the fraction of the variance to keep, or Minka's estimate. By default ``min(n_samples, n_features)``.
    copy : bool, default=True
        X is never changed, whichever this is.
    whiten : bool, default=False
        Give each output unit variance. A component that is only rounding noise gives zeros.
    svd_solver : {"auto", "full", "covariance_eigh", "arpack", "randomized"}, default="auto"
        The route is chosen by cost and checked for accuracy. All but "auto" and "randomized" ask for working precision.
    tol : float, default=0.0
        If positive, the relative residual at which an iteration may stop.
    iterated_power, n_oversamples, power_iteration_normalizer
        These tune scikit-learn's solver. The one here stops on its residual, and gives the same answer for any.
    random_state : int or RandomState, optional
        For the start of an iteration. The default is a fixed seed.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, n_features)
    explained_variance_, explained_variance_ratio_, singular_values_ : ndarray of shape (n_components_,)
    mean_ : ndarray of shape (n_features,)
    noise_variance_ : float
        The mean of the ``min(n_samples, n_features) - n_components_`` variances that were left out.
    n_components_, n_samples_, n_features_in_ : int
    feature_names_in_ : ndarray
    """

    _fits_on_dask = True
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = SOLVER_CONSTRAINTS | {
        "n_components": [Interval(Integral, 0, None, closed="left"), FRACTION, StrOptions({"mle"}), None],
        "copy": ["boolean"],
        "whiten": ["boolean"],
        "svd_solver": [StrOptions({"auto", "full", "covariance_eigh", "arpack", "randomized"})],
        "iterated_power": POWER_STEPS,
    }

    def __init__(
        self,
        n_components: Any = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the components of X. A row of integer weight counts as that many rows."""
        self._fit(X, sample_weight)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Fit, and return ``transform(X)``."""
        return self._project(self._fit(X, sample_weight), self.whiten)

    @fit_method
    def _fit(self, X: Any, sample_weight: Any) -> Any:
        if is_dask(X):
            data = spread_rows(self, X, None, sample_weight)
            self._require_at_most(data.n_features, "n_features")
            self._require_shape(data.length, data.n_features)
            seen, found = summary_triplets(data, True, lambda seen, found: self._count(found, *seen[:2]), self._tol())
            self._adopt_factor(seen, found, data.dtype)
            return X
        x = check_features(self, X, reset=True, sparse="csr")
        (n, p), weights = x.shape, as_weights(sample_weight, x.shape[0])
        self._require_shape(n, p)
        rows, weight = count_rows(x, weights, None)
        found = self._decompose(x, weights)
        self._adopt(found, found.mean, rows, weight, x.dtype)
        self._moments: Any = None
        self._factor: Any = None
        if len(found.values) == min(n, p) and (self.n_components_ == min(n, p) or p <= _MOST_KEPT):
            self._factor = rows, weight, found.mean, np.zeros(p), found.values, found.right
        elif found.summary is not None and p <= _MOST_KEPT:
            self._moments = tuple(found.summary)
        return x

    @fit_method
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add rows. The result is that of `fit` on all rows so far, with no more components than rows.

        It keeps a triangular matrix of the order of the number of features.
        """
        first = not hasattr(self, "components_")
        if is_dask(X):
            data: Regression = spread_rows(self, X, None, sample_weight, reset=first)
        else:
            x = check_features(self, X, reset=first, sparse="csr")
            data = Regression(x, np.empty((x.shape[0], 0)), as_weights(sample_weight, x.shape[0]), True)
        self._require_at_most(data.n_features, "n_features")
        earlier = [] if first else [self._seen()]
        seen = merge_factors([*earlier, data.quick_factor()]) if earlier else data.quick_factor()
        dtype = data.dtype if first else np.promote_types(data.dtype, self.components_.dtype)
        wanted = int(self.n_components) if isinstance(self.n_components, Integral) else None
        self._adopt_factor(seen, factor_triplets(seen, True, wanted), dtype)
        return self

    def _adopt_factor(self, seen: Factor, found: Triplets, dtype: np.dtype) -> None:
        self._adopt(found, seen.mean, seen.n_rows, seen.weight, dtype)
        self._moments, self._factor = None, (*seen[:4], np.ones(len(seen.r)), seen.r)

    def _seen(self) -> Factor:
        if self._factor is not None:
            rows, weight, origin, offset, lengths, directions = self._factor
        elif self._moments is not None:
            rows, weight, origin, offset, scatter, _ = self._moments
            scale = np.sqrt(np.maximum(scatter.diagonal(), 0))
            divisor = np.where(scale > 0, scale, 1)
            squares, vectors, _ = dense_eigenpairs(scatter / divisor / divisor[:, None], len(scale))
            lengths, directions = np.sqrt(np.maximum(squares, 0)), vectors.T * scale
        else:
            raise ValueError(
                "partial_fit cannot go on from this fit, which kept only the leading components of wide data. "
                "Use partial_fit from the first batch on."
            )
        return Factor(rows, weight, origin, offset, lengths[:, None] * directions)

    def _require_shape(self, n: int, p: int) -> None:
        if self.n_components == "mle" and n < p:
            raise ValueError("n_components='mle' is only supported if n_samples >= n_features.")
        self._require_at_most(min(n, p), "min(n_samples, n_features)")

    def _require_at_most(self, most: int, name: str) -> None:
        if isinstance(self.n_components, Integral) and int(self.n_components) > most:
            raise ValueError(f"n_components={self.n_components} must be between 0 and {name}={most}.")

    def _decompose(self, x: Any, weights: np.ndarray | None) -> Triplets:
        wanted, k, share = self.n_components, min(x.shape), None
        if isinstance(wanted, Integral):
            k = int(wanted)
        elif wanted not in (None, "mle"):
            share = float(wanted)
        return top_triplets(x, k, share=share, center=True, weights=weights, tol=self._tol(), seed=self._seed())

    def _tol(self) -> float | None:
        return self.tol or (0.0 if self.svd_solver in ("full", "covariance_eigh", "arpack") else None)

    def _count(self, found: Triplets, rows: int, weight: float) -> int:
        """How many of the triplets to keep."""
        wanted, count = self.n_components, len(found.values)
        if wanted is None or isinstance(wanted, Integral):
            return count if wanted is None else min(int(wanted), count)
        ratios = np.square(found.values / (math.hypot(*found.values, found.rest) or 1))
        if wanted == "mle":
            samples = max(rows, round(weight))
            return _minka_rank(ratios, samples) if samples >= found.right.shape[1] == count else count
        return count_for_share(ratios, wanted)

    def _adopt(self, found: Triplets, mean: np.ndarray, rows: int, weight: float, dtype: np.dtype) -> None:
        """Set the fitted attributes from triplets of the centred rows, of which there may be more than are wanted."""
        self._warn_unless(found.converged)
        # Weights count rows, unless they average below 1, when they are relative.
        root = math.sqrt(weight - min(1, weight / rows)) or 1.0
        deviations, total = found.values / root, math.hypot(*found.values, found.rest)
        ratios, k = np.square(found.values / (total or 1)), self._count(found, rows, weight)
        left_out = min(max(rows, round(weight)), len(mean)) - k
        rest = math.hypot(*found.values[k:], found.rest) / root
        self.components_ = found.right[:k].astype(dtype, order="C", copy=k < len(ratios))
        with np.errstate(over="ignore"):
            self.explained_variance_ = narrowed(np.square(deviations[:k]), dtype)
            self.noise_variance_ = float(narrowed(np.square([rest]), FLOAT64)[0] / left_out) if left_out > 0 else 0.0
        self.explained_variance_ratio_ = ratios[:k].astype(dtype)
        self.singular_values_ = narrowed(found.values[:k], dtype)
        self.mean_, self._mean = mean.astype(dtype), mean
        self.n_components_, self.n_samples_ = k, rows
        noise = rounding_deviations(found, mean, root, dtype)[:k]
        self._deviations = np.where(deviations[:k] > noise, deviations[:k], 0)
        spread = np.where(self._deviations > 0, self._deviations, total / root)
        self._far = far_columns(mean, self.components_.T, spread)

    def _center(self) -> np.ndarray:
        """`mean_` with the digits that float32 drops, unless the attribute was replaced."""
        return self._mean if np.array_equal(self._mean.astype(self.mean_.dtype), self.mean_) else np.asarray(self.mean_)

    def _project(self, x: Any, whiten: bool) -> np.ndarray:
        z = project(x, self._center(), self.components_.T, self._far)
        if whiten:
            z /= np.where(self._deviations > 0, self._deviations, np.inf).astype(z.dtype)
        return z

    def transform(self, X: Any) -> np.ndarray:
        """Return the coordinates of the dense or sparse X along the components."""
        return self._project(check_features(self, X, reset=False, sparse="csr"), self.whiten)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Return the points whose coordinates are X."""
        z, axes = self._coordinates(X), self.components_
        if len(axes) == 0:
            return np.tile(self.mean_, (len(z), 1))
        points = project(z, None, axes * self._deviations[:, None].astype(axes.dtype) if self.whiten else axes)
        points += self.mean_
        return points

    def _spectrum(self) -> tuple[np.ndarray, float]:
        """The model's variances along the components and across them, kept above rounding so that it has a density."""
        check_is_fitted(self)
        along = np.maximum(self.explained_variance_.astype(FLOAT64), self.noise_variance_)
        floor = max(float(np.finfo(self.components_.dtype).eps) ** 2 * along.max(initial=0), 1e-300)
        return np.maximum(along, floor), max(self.noise_variance_, floor)

    def _matrix(self, along: np.ndarray, across: float) -> np.ndarray:
        axes = self.components_.astype(FLOAT64)
        across = across if len(axes) < axes.shape[1] else 0.0
        matrix = product(axes.T * (along - across), axes)
        matrix.flat[:: len(matrix) + 1] += across
        return narrowed(matrix, self.components_.dtype)

    def get_covariance(self) -> np.ndarray:
        """Return the covariance matrix of the probabilistic model, which does not depend on `whiten`."""
        return self._matrix(*self._spectrum())

    def get_precision(self) -> np.ndarray:
        """Return the inverse of `get_covariance`."""
        along, across = self._spectrum()
        return self._matrix(1 / along, 1 / across)

    def score_samples(self, X: Any) -> np.ndarray:
        """Return each row's log-likelihood under probabilistic PCA."""
        x = check_features(self, X, reset=False, sparse="csr")
        (along, across), (k, p) = self._spectrum(), self.components_.shape
        z = self._project(x, False)
        # -2 log p = z' diag(1 / along) z + |residual|^2 / across + log det(2 pi covariance)
        total = np.einsum("nk,nk,k->n", z, z, 1 / along, dtype=FLOAT64)
        if k < p:
            for span, rows in Operator(x.astype(z.dtype, copy=False), self._center(), None, self._far).blocks():
                rows = rows - product(z[span], self.components_)
                total[span] += np.einsum("np,np->n", rows, rows, dtype=FLOAT64) / across
        total += np.log(along).sum() + (p - k) * math.log(across) + p * math.log(2 * math.pi)
        return narrowed(-total / 2, z.dtype) if np.isfinite(total).all() else -total / 2

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `score_samples`."""
        return float(self.score_samples(X).mean(dtype=FLOAT64))


def _minka_rank(spectrum: np.ndarray, n: int) -> int:
    """The rank from 1 to p - 1 of greatest evidence, by the Laplace approximation of Minka (2000).

    The `spectrum` sums to 1. The pairs of the Hessian's determinant are accumulated, so all ranks cost O(p^2).
    """
    p, tiny = len(spectrum), 1e-15 * spectrum[0]
    best, most, settled, tails = 1, -math.inf, 0.0, np.cumsum(spectrum[::-1])[::-1]
    prior = 0.0
    for k in range(1, min(p, int((spectrum > tiny).sum()) + 1)):
        kept, last = spectrum[:k], spectrum[k - 1]
        noise, pairs = max(tails[k] / (p - k), tiny), p * k - k * (k + 1) / 2
        prior += gammaln((p - k + 1) / 2) - (p - k + 1) / 2 * math.log(math.pi) - math.log(2)
        # log |A| = sum over i < k, j > i of log(n (l_i - l_j) (1 / m_j - 1 / l_i)), with m_j = l_j if kept, else noise
        settled += _log_sum(last - spectrum[k:], tiny) + _log_sum(1 / last - 1 / kept[:-1], 1e-15)
        hessian = settled + (p - k) * _log_sum(1 / noise - 1 / kept, 1e-15) + pairs * math.log(n)
        fit = -n / 2 * (np.log(kept).sum() + (p - k) * math.log(noise))
        evidence = prior + fit + (pairs + k) / 2 * math.log(2 * math.pi) - hessian / 2 - k / 2 * math.log(n)
        if evidence > most:
            best, most = k, evidence
    return best


def _log_sum(values: np.ndarray, floor: float) -> float:
    return float(np.log(np.maximum(values, floor)).sum())
