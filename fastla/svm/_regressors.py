"""The SVMs with one decision function over all rows: regression and novelty detection."""

from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import OutlierMixin, RegressorMixin
from sklearn.utils._param_validation import Interval

from fastla._checks import FLOAT64, as_floats, require_finite
from fastla._estimator import fit_method, target_vector
from fastla._solvers.sources import make_source
from fastla._solvers.svm.duals import enclose, regress
from fastla.svm._base import POSITIVE_C, BaseSVM, documented
from fastla.svm._kernel import KernelSpec, kernel_data, kernel_spec


def _weighted_rows(n: int, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    return (np.arange(n), np.ones(n)) if weights is None else (np.flatnonzero(weights), weights[weights > 0])


@documented
class SVR(RegressorMixin, BaseSVM):
    """Epsilon-support vector regression.

    Where y's median absolute deviation is below 1, `tol` is relative to it; above a billion, to a billionth of it.

    Parameters
    ----------
    C : float, default=1.0
        The cost of an error beyond `epsilon`, times the row's weight.
    epsilon : float, default=0.1
        Errors up to this size cost nothing.
    {kernel_parameters}
    {gamma}
    {solver_parameters}

    Attributes
    ----------
    {attributes}
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = BaseSVM._parameter_constraints | {
        "C": POSITIVE_C,
        "epsilon": [Interval(Real, 0, None, closed="left")],
    }

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        C: float = 1.0,
        epsilon: float = 0.1,
        shrinking: bool = True,
        cache_size: float = 200,
        verbose: bool | int = False,
        max_iter: int = -1,
    ) -> None:
        self._keep_parameters(locals())

    @fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X, or to its kernel matrix if that is "precomputed". Rows of weight zero are left out."""
        x, weights = self._training_input(X, sample_weight)
        target = as_floats(target_vector(self, y, x.shape[0]), "y").astype(FLOAT64, copy=False)
        require_finite(target, "y")
        spec = kernel_spec(self, self.gamma, x, weights)
        data, (rows, weights) = kernel_data(spec, x, weights, True), _weighted_rows(x.shape[0], weights)
        options = self._options()._replace(epsilon=float(self.epsilon))
        self._adopt(X, data, spec, regress(data, rows, target[rows], self.C * weights, options, self.verbose))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the fitted function's value for each row of X."""
        return self._values(X)


@documented
class OneClassSVM(OutlierMixin, BaseSVM):
    """Novelty detection: a boundary around most of the training rows.

    Where the median of weight times ``k(x, x)`` is below 1, `tol` is relative to it; above a billion, to a billionth.

    Parameters
    ----------
    nu : float, default=0.5
        At most this share of the training weight falls outside, and at least this share is on support vectors.
    {kernel_parameters}
    {gamma}
    {solver_parameters}

    Attributes
    ----------
    offset_ : ndarray of shape (1,)
        ``decision_function = score_samples - offset_``.
    {attributes}
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = BaseSVM._parameter_constraints | {
        "nu": [Interval(Real, 0, 1, closed="right")]
    }

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        nu: float = 0.5,
        shrinking: bool = True,
        cache_size: float = 200,
        verbose: bool | int = False,
        max_iter: int = -1,
    ) -> None:
        self._keep_parameters(locals())

    @fit_method
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to X, or to its kernel matrix if that is "precomputed". `y` is not used."""
        x, weights = self._training_input(X, sample_weight)
        spec = kernel_spec(self, self.gamma, x, weights)
        data, (rows, weights) = kernel_data(spec, x, weights, False), _weighted_rows(x.shape[0], weights)
        options = self._options().in_units(weights * _diagonal(spec, x)[rows] * min(self.nu * len(rows), 1))
        self._adopt(X, data, spec, enclose(data, rows, weights, float(self.nu), options, self.verbose))
        self.offset_ = -self.intercept_
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the signed distance to the boundary: positive inside it."""
        return self._values(X)

    def score_samples(self, X: Any) -> np.ndarray:
        """Return the decision function before its offset."""
        return self._values(X) + self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """Return 1 for inliers and -1 for outliers."""
        return np.where(self._values(X) > 0, 1, -1)


def _diagonal(spec: KernelSpec, x: Any) -> np.ndarray:
    """Roughly ``|k(x, x)|`` for each row."""
    name, gamma, coef0, degree = spec
    if name == "rbf":
        return np.ones(x.shape[0])
    if name == "precomputed":
        return np.abs(x.diagonal())
    norms = make_source(x, "X")[0].norms.astype(FLOAT64)
    with np.errstate(over="ignore"):
        return np.minimum((gamma * norms + abs(coef0)) ** degree, 1 if name == "sigmoid" else 1e200)
