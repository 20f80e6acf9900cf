"""The elastic net and the lasso."""

from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import MultiOutputMixin
from sklearn.utils._param_validation import Interval
from sklearn.utils.metadata_routing import UNUSED

from fastla._estimator import fit_method
from fastla._runtime.blas import single_blas_thread
from fastla._solvers.elastic_net import Descent
from fastla._solvers.regression import Regression
from fastla.linear_model._base import LinearRegressor
from fastla.linear_model._paths import (
    DESCENT_CONSTRAINTS,
    RATIO,
    as_vector,
    enet_path,
    lasso_path,
    penalty_weights_of,
    source_for,
    warn_if_unconverged,
)


class DescentRegressor(LinearRegressor):
    dual_gap_: Any
    n_iter_: Any

    def _descend(self, data: Regression, vector: bool, alpha: float, l1_ratio: float, starts: Any = None) -> None:
        """Fit each target, from the rows of `starts` if given, and set the fitted attributes."""
        penalty, targets = penalty_weights_of(self.penalty_weights, data.n_features), data.n_targets
        coef, certificates = np.empty((targets, data.n_features)), []
        with single_blas_thread():
            for target in range(targets):
                source = source_for(data, target, self.precompute, targets)
                start = None if starts is None else as_vector(starts[target], data.n_features, "coef_")
                descent = Descent(source, penalty * (alpha > 0), bool(self.positive), start)
                certificates.append(descent.solve(alpha * l1_ratio, alpha * (1 - l1_ratio), self.tol, self.max_iter))
                coef[target] = descent.coef
        self._set_fit(coef, data.intercepts(coef), data.dtype, targets == 1, vector)
        gaps, _, epochs = zip(*certificates, strict=True)
        self.dual_gap_, self.n_iter_ = (gaps[0], epochs[0]) if targets == 1 else (np.array(gaps), list(epochs))
        warn_if_unconverged(certificates, 4)


class ElasticNet(MultiOutputMixin, DescentRegressor):
    """Least squares with L1 and L2 penalties.

    It minimises ``mean((y - X coef - intercept)^2) / 2 + alpha * sum(penalty_weights * f(coef))``, where
    ``f(b) = l1_ratio * |b| + (1 - l1_ratio) * b^2 / 2``.

    Parameters
    ----------
    alpha : float, default=1.0
    l1_ratio : float, default=0.5
    fit_intercept : bool, default=True
    precompute : bool, "auto" or array-like of shape (n_features, n_features), default=False
        The Gram matrix of the centred X, or True to compute it for a dense X. Otherwise that is decided by cost.
    max_iter : int, default=1000
        The most epochs over the working set.
    copy_X : bool, default=True
        X is never changed, whatever this says.
    tol : float, default=1e-4
        The fit ends when the duality gap is at most `tol` times the mean square of the centred y, and at most
        ``100 * tol`` times the objective.
    warm_start : bool, default=False
        Start from `coef_`.
    positive : bool, default=False
        Allow no negative coefficient.
    random_state : int or RandomState, optional
    selection : {"cyclic", "random"}, default="cyclic"
        These two only pick among scikit-learn's methods, so every value gives the same fit.
    penalty_weights : array-like of shape (n_features,), optional
        A factor on each feature's penalty. Zero leaves it unpenalised.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
    sparse_coef_ : sparse matrix of shape (n_targets, n_features)
    intercept_ : float or ndarray of shape (n_targets,)
    dual_gap_ : float or ndarray of shape (n_targets,)
        A bound on how far the objective is above its minimum.
    n_iter_ : int or list of int
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
    """

    __metadata_request__fit: ClassVar[dict[str, str]] = {"check_input": UNUSED}
    _parameter_constraints: ClassVar[dict[str, Any]] = DESCENT_CONSTRAINTS | {
        "alpha": [Interval(Real, 0, None, closed="left")],
        "l1_ratio": [RATIO],
        "fit_intercept": ["boolean"],
        "warm_start": ["boolean"],
    }
    path: Any = staticmethod(enet_path)

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        precompute: Any = False,
        max_iter: int = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        penalty_weights: Any = None,
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.copy_X = copy_X
        self.tol = tol
        self.warm_start = warm_start
        self.positive = positive
        self.random_state = random_state
        self.selection = selection
        self.penalty_weights = penalty_weights

    @fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        """Fit the model, to each target on its own.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
        sample_weight : array-like of shape (n_samples,), optional
        check_input : bool, default=True
            The input is checked either way.
        """
        data, vector = self._data(X, y, sample_weight)
        starts = np.atleast_2d(self.coef_) if self.warm_start and hasattr(self, "coef_") else None
        if starts is not None and starts.shape != (shape := (data.n_targets, data.n_features)):
            raise ValueError(f"warm_start needs the same targets and features: coef_ is {starts.shape}, not {shape}.")
        self._descend(data, vector, float(self.alpha), float(self.l1_ratio), starts)
        return self

    @property
    def sparse_coef_(self) -> Any:
        as_array = get_config()["sparse_interface"] == "sparray"
        return (sparse.csr_array if as_array else sparse.csr_matrix)(np.atleast_2d(self.coef_))


class Lasso(ElasticNet):
    """Least squares with an L1 penalty: `ElasticNet` with ``l1_ratio=1``, and its other parameters and attributes."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        name: rule for name, rule in ElasticNet._parameter_constraints.items() if name != "l1_ratio"
    }
    path = staticmethod(lasso_path)

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        precompute: Any = False,
        copy_X: bool = True,
        max_iter: int = 1000,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        penalty_weights: Any = None,
    ) -> None:
        super().__init__(
            alpha,
            l1_ratio=1.0,
            fit_intercept=fit_intercept,
            precompute=precompute,
            copy_X=copy_X,
            max_iter=max_iter,
            tol=tol,
            warm_start=warm_start,
            positive=positive,
            random_state=random_state,
            selection=selection,
            penalty_weights=penalty_weights,
        )
