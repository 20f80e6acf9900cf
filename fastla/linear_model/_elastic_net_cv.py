"""The lasso and the elastic net with their penalties chosen by cross-validation."""

import contextlib
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping

from fastla._checks import require_squares
from fastla._estimator import fit_method
from fastla._runtime.blas import single_blas_thread
from fastla._runtime.threads import num_threads, threads_for_jobs
from fastla._solvers.elastic_net import Descent, source_of
from fastla._solvers.path_errors import Paths, fold_errors
from fastla._solvers.progress import progress
from fastla.linear_model._base import as_penalties, folds_of, routed
from fastla.linear_model._elastic_net import DescentRegressor
from fastla.linear_model._paths import (
    DESCENT_CONSTRAINTS,
    GRID_CONSTRAINTS,
    RATIO,
    alpha_grid,
    enet_path,
    lasso_path,
    penalty_weights_of,
    wants_products,
    warn_if_unconverged,
)


class _DescentCV(DescentRegressor):
    _parameter_constraints: ClassVar[dict[str, Any]] = (
        DESCENT_CONSTRAINTS
        | GRID_CONSTRAINTS
        | {"fit_intercept": ["boolean"], "cv": ["cv_object"], "n_jobs": [Integral, None]}
    )

    def __init__(
        self,
        *,
        eps: float = 1e-3,
        alphas: Any = 100,
        fit_intercept: bool = True,
        precompute: Any = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        copy_X: bool = True,
        cv: Any = None,
        verbose: bool | int = False,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        penalty_weights: Any = None,
    ) -> None:
        self.eps = eps
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.tol = tol
        self.copy_X = copy_X
        self.cv = cv
        self.verbose = verbose
        self.n_jobs = n_jobs
        self.positive = positive
        self.random_state = random_state
        self.selection = selection
        self.penalty_weights = penalty_weights

    @fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Follow the path on every training fold, and fit all the rows with the penalty of least test error.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
        sample_weight : array-like of shape (n_samples,), optional
        **params
            Metadata for the splitter, if scikit-learn's routing is enabled.
        """
        ratios = as_penalties(getattr(self, "l1_ratio", 1), "l1_ratio")
        if ratios.max() > 1:
            raise ValueError(f"l1_ratio must be at most 1; got {ratios.max()}.")
        route = routed(self, sample_weight, params)
        data, _ = self._data(X, y, sample_weight)
        folds = folds_of(self.cv, data, route("splitter", "split"))
        penalty, positive = penalty_weights_of(self.penalty_weights, data.n_features), bool(self.positive)
        counted = isinstance(self.alphas, Integral)
        whole = wants_products(data, self.precompute, self.alphas if counted else np.size(self.alphas))
        errors, certificates = [], []
        with num_threads(threads_for_jobs(self.n_jobs)), single_blas_thread():
            summaries = data.moments_of([rows for fold in folds for rows in fold]) if whole else None
            source = source_of(data, 0, whole)
            require_squares(source.total, data.y_peaks, "y")
            largest = Descent(source, penalty, positive).largest_l1()
            del source
            alphas = np.array([alpha_grid(self.alphas, self.eps, ratio, largest) for ratio in ratios])
            l1, l2 = alphas * ratios[:, None], alphas * (1 - ratios[:, None])
            results = fold_errors(data, folds, Paths(l1, l2, penalty, positive, self.tol, self.max_iter), summaries)
            with contextlib.closing(results), progress(self.verbose, "Paths", len(folds), "folds") as report:
                for error, proofs in results:
                    errors.append(error)
                    certificates += proofs
                    report(len(errors))
            path, point = np.unravel_index(np.mean(errors, axis=0).argmin(), alphas.shape)
            self.alpha_, self.mse_path_ = float(alphas[path, point]), np.squeeze(np.stack(errors, axis=-1))
            self.alphas_ = alphas if counted and len(ratios) > 1 else alphas[0]
            if hasattr(self, "l1_ratio"):
                self.l1_ratio_ = float(ratios[path])
            self._descend(data, True, self.alpha_, float(ratios[path]))
        warn_if_unconverged(certificates, 3)
        return self

    def get_metadata_routing(self) -> Any:
        """Describe how `fit` passes metadata on to the splitter."""
        router = MetadataRouter(owner=self).add_self_request(self)
        return router.add(splitter=check_cv(self.cv), method_mapping=MethodMapping().add(caller="fit", callee="split"))


class LassoCV(_DescentCV):
    """The lasso with its penalty chosen by cross-validation: `ElasticNetCV` with ``l1_ratio=1``."""

    path = staticmethod(lasso_path)


class ElasticNetCV(_DescentCV):
    """The elastic net with its penalties chosen by cross-validation.

    Parameters
    ----------
    l1_ratio : float or array-like, default=0.5
        The values to try.
    eps : float, default=1e-3
        The smallest alpha over the largest, if `alphas` is a count.
    alphas : int or array-like, default=100
    cv : int, splitter or iterable of splits, optional
        By default 5 folds. Each training fold is fitted as if it were alone.
    verbose : bool or int, default=False
        Show a progress bar.
    n_jobs : int, optional
        The number of threads; by default fastla's.
    fit_intercept, precompute, max_iter, tol, copy_X, positive, random_state, selection, penalty_weights
        As for `ElasticNet`. A Gram matrix that is given serves the last fit only.

    Attributes
    ----------
    alpha_, l1_ratio_ : float
    alphas_ : ndarray of shape (n_alphas,) or (n_l1_ratios, n_alphas)
    mse_path_ : ndarray of shape (n_l1_ratios, n_alphas, n_folds)
        Without any axis of length 1.
    coef_, intercept_, dual_gap_, n_iter_, n_features_in_, feature_names_in_
        As for `ElasticNet`.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = _DescentCV._parameter_constraints | {
        "l1_ratio": [RATIO, "array-like"]
    }
    path = staticmethod(enet_path)

    def __init__(
        self,
        *,
        l1_ratio: Any = 0.5,
        eps: float = 1e-3,
        alphas: Any = 100,
        fit_intercept: bool = True,
        precompute: Any = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        copy_X: bool = True,
        cv: Any = None,
        verbose: bool | int = False,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        penalty_weights: Any = None,
    ) -> None:
        self.l1_ratio = l1_ratio
        super().__init__(
            eps=eps,
            alphas=alphas,
            fit_intercept=fit_intercept,
            precompute=precompute,
            max_iter=max_iter,
            tol=tol,
            copy_X=copy_X,
            cv=cv,
            verbose=verbose,
            n_jobs=n_jobs,
            positive=positive,
            random_state=random_state,
            selection=selection,
            penalty_weights=penalty_weights,
        )
