"""What the decompositions share."""

import warnings
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils._param_validation import Interval, RealNotInt, StrOptions
from sklearn.utils.validation import check_is_fitted

from fastla._checks import FLOAT64, as_floats, as_sparse, is_sparse
from fastla._estimator import LazyOnDask
from fastla._solvers.moments import EPSILON
from fastla._solvers.svd import Triplets

FRACTION = Interval(RealNotInt, 0, 1, closed="neither")
NOT_NEGATIVE = Interval(Real, 0, None, closed="left")
POWER_STEPS = [StrOptions({"auto"}), Interval(Integral, 0, None, closed="left")]
SOLVER_CONSTRAINTS: dict[str, list[Any]] = {
    "tol": [NOT_NEGATIVE],
    "n_oversamples": [Interval(Integral, 1, None, closed="left")],
    "power_iteration_normalizer": [StrOptions({"auto", "QR", "LU", "none"})],
    "random_state": ["random_state"],
}


class Decomposition(LazyOnDask, ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A transformer of dense or sparse rows that keeps float32."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _seed(self) -> Any:
        return 0 if self.random_state is None else self.random_state

    def _generator(self) -> np.random.Generator:
        return np.random.default_rng(self._seed())

    def _coordinates(self, X: Any) -> Any:
        """The checked argument of `inverse_transform`, but for NaN and infinity."""
        if "n_features_in_" not in vars(self):
            check_is_fitted(self)
        z = as_sparse(X, "X") if is_sparse(X) else as_floats(X, "X")
        if z.ndim != 2 or z.shape[0] == 0 or z.shape[1] != self._n_features_out:
            raise ValueError(f"X must have shape (n_samples, {self._n_features_out}); got shape {z.shape}.")
        return z

    def _warn_unless(self, converged: bool, advice: str = "Raise tol.") -> None:
        if not converged:
            message = f"{type(self).__name__} stopped before its residual reached the tolerance. {advice}"
            warnings.warn(message, ConvergenceWarning, stacklevel=4)


def count_for_share(ratios: np.ndarray, share: float) -> int:
    """The fewest components whose ratios add up to more than `share`; one if there is no variance at all."""
    return min(int(np.searchsorted(np.cumsum(ratios), share, "right")) + 1, int(np.count_nonzero(ratios)) or 1)


def narrowed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`values` in `dtype`, unless they need the range of float64."""
    peak, limits = float(np.abs(values).max(initial=0)), np.finfo(dtype)
    if not np.isfinite(peak):
        raise ValueError("X is too large: its variance overflows float64. Scale it down.")
    fits = peak == 0 or float(limits.tiny) / float(limits.eps) ** 2 < peak < float(limits.max)
    return values.astype(dtype) if fits else values


def rounding_deviations(found: Triplets, mean: np.ndarray, root: float, dtype: np.dtype) -> np.ndarray:
    """For each component, the deviation that rounding alone could give it: that of the data, and of the solver."""
    eps, top = float(np.finfo(dtype).eps), float(found.values.max(initial=0)) / root
    if top == 0:
        return np.zeros(len(found.values))
    squares = np.square(found.right, dtype=FLOAT64)
    variances = np.einsum("k,kp", np.square(found.values / root / top), squares)
    sizes = np.sqrt(np.einsum("kp,p", squares, 64 * variances + np.square(np.minimum(np.abs(mean) / top, 1e100)) / 4))
    # Only the covariance route is as accurate in a small column as in a large one.
    return top * np.maximum(eps * sizes, 4 * (eps if found.summary is None else EPSILON))
