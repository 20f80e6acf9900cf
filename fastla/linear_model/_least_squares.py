"""Ordinary least squares and ridge regression."""

from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.utils._param_validation import Interval, StrOptions

from fastla._checks import FLOAT32, FLOAT64
from fastla._estimator import fit_method, is_dask
from fastla._runtime.threads import num_threads, threads_for_jobs
from fastla._solvers.factored import (
    as_factor,
    diagnose,
    singular_values,
    solve_positive,
    solve_positive_data,
    solve_truncated,
    solve_wide_factor,
    solve_with_errors,
)
from fastla._solvers.least_squares import (
    ITERATIVE_TOL,
    LeastSquares,
    Solution,
    by_penalty,
    drops_real_columns,
    solve_factor,
    with_freedom,
)
from fastla._solvers.moments import EPSILON, Factor, Moments, merge_factors
from fastla._solvers.regression import Regression
from fastla.linear_model._base import LinearRegressor, as_penalties

_MOMENTS_NOISE = 1e-10  # of the dependences in a factor that was made from moments
_LARGEST_SUMMARY = 1000  # features, up to which `fit` leaves a square matrix in the model
_WITNESSES = 9
_DIAGNOSTICS = "residual_std_", "coef_stderr_", "intercept_stderr_", "leverages_"


def _keeps_summary(data: Regression) -> bool:
    return data.tall and data.n_features <= _LARGEST_SUMMARY


class _Streaming(MultiOutputMixin, LinearRegressor):
    """Keeps a summary of the rows seen, as a dict of its fields and of `epsilon` and `floor` for `solve_factor`."""

    _seen: dict[str, Any] | None

    def _remember(self, summary: Moments | Factor | None, data: Regression, floor: float = 0.0) -> None:
        self._seen = summary and {
            "moments" if isinstance(summary, Moments) else "factor": tuple(summary),
            "epsilon": float(np.finfo(data.dtype).eps),
            "floor": _MOMENTS_NOISE if isinstance(summary, Moments) else floor,
            "intercept": data.intercept,
        }

    def _recall(self) -> Factor:
        if self._seen is None:
            raise ValueError(
                "partial_fit cannot continue this fit: fit keeps no summary of wide data or of very many features. "
                "Use partial_fit from the first chunk on."
            )
        return Factor(*self._seen["factor"]) if "factor" in self._seen else as_factor(Moments(*self._seen["moments"]))

    def _absorb(self, X: Any, y: Any, weights: Any) -> tuple[Regression, bool, Factor, np.dtype]:
        """Add a chunk to the summary. Returns it, whether y was a vector, the summary, and the fit's dtype."""
        first = "_seen" not in vars(self)
        # Alone, weights that are all zero are refused.
        empty = not first and weights is not None and not is_dask(X) and not np.any(weights)
        data, vector = self._data(X, y, np.ones(np.shape(weights)) if empty else weights, reset=first)
        if empty:
            data.weights = np.zeros(len(data.y))
        before, dtype = None if first else self._seen, data.dtype
        parts = [] if first else [self._recall()]
        if parts and (targets := len(parts[0].origin) - data.n_features) != data.n_targets:
            raise ValueError(f"y has {data.n_targets} targets, but the earlier chunks had {targets}.")
        parts.append(data.quick_factor())
        summary = parts[0] if first else merge_factors(parts)
        self._remember(summary, data, before["floor"] if before else 0.0)
        if before and self._seen:
            self._seen["epsilon"] = before["epsilon"] and max(self._seen["epsilon"], before["epsilon"])
            self._seen["recent"] = before.get("recent")
            dtype = FLOAT32 if dtype == self.coef_.dtype == FLOAT32 else FLOAT64
        return data, vector, summary, dtype

    def _witnesses(self, chunk: Regression) -> Regression:
        """The rows on which to check a dependence. A tiny chunk is joined by the last few rows, which are kept."""
        assert self._seen is not None
        if not chunk.in_memory or chunk.n_rows >= _WITNESSES or self._seen["epsilon"] <= EPSILON:
            return chunk
        recent = self._seen.get("recent")
        rows = chunk.sample() if recent is None else np.vstack([recent, chunk.sample()])[-_WITNESSES:]
        self._seen["recent"] = rows
        return Regression(rows, np.empty((len(rows), 0)), None, chunk.intercept)

    def _from_summary(self, summary: Factor, chunk: Regression, alpha: float, which: Any) -> Solution:
        assert self._seen is not None
        problem = summary, self.n_features_in_, bool(self.fit_intercept), alpha, which
        if self.positive:
            return solve_positive(*problem)
        if not getattr(self, "diagnostics", False) and (wide := solve_wide_factor(*problem)):
            return wide
        fit = solve_factor(*problem, self._seen["epsilon"], self._seen["floor"])
        if not alpha and drops_real_columns(fit, self._witnesses(chunk), self._seen["epsilon"]):
            self._seen["epsilon"] = 0.0  # the entries count as exact from now on
            return solve_factor(*problem, 0.0, self._seen["floor"])
        return fit


class LinearRegression(_Streaming):
    """Ordinary least squares, with the minimum-norm solution if the columns are dependent.

    Parameters
    ----------
    fit_intercept : bool, default=True
    copy_X : bool, default=True
        X is never changed, whatever this says.
    tol : float, optional
        By default a column is dropped only if it depends on the others to within rounding, whatever its scale. A number
        drops the singular values up to `tol` times the largest; for large sparse X it is the relative gradient at which
        conjugate gradient stops.
    n_jobs : int, optional
        The number of threads; by default fastla's.
    positive : bool, default=False
        Allow no negative coefficient.
    diagnostics : bool, default=False
        Also compute standard errors and leverages. Sample weights are then read as inverse variances.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
    intercept_ : float or ndarray of shape (n_targets,)
    rank_ : int
        The rank of the centred X. Not set if `positive`, or after conjugate gradient.
    singular_ : ndarray of shape (min(n_samples, n_features),)
        The singular values of the centred X, where `rank_` is set.
    residual_std_, coef_stderr_, intercept_stderr_ : ndarray or float
        With `diagnostics`. A standard error is NaN if the data does not determine the value.
    leverages_ : ndarray of shape (n_samples,)
        With `diagnostics`, the diagonal of the hat matrix; after `partial_fit`, for the rows of the last chunk.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "fit_intercept": ["boolean"],
        "copy_X": ["boolean"],
        "tol": [Interval(Real, 0, None, closed="left"), None],
        "n_jobs": [Integral, None],
        "positive": ["boolean"],
        "diagnostics": ["boolean"],
    }

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        tol: float | None = None,
        n_jobs: int | None = None,
        positive: bool = False,
        diagnostics: bool = False,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.tol = tol
        self.n_jobs = n_jobs
        self.positive = positive
        self.diagnostics = diagnostics

    @fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
        sample_weight : array-like of shape (n_samples,), optional
        """
        self._start()
        data, vector = self._data(X, y, sample_weight)
        solver, squares = LeastSquares(data), None
        with num_threads(threads_for_jobs(self.n_jobs)):
            if self.positive:
                solution = solve_positive_data(data, 0.0, slice(None), self.tol or ITERATIVE_TOL)
            elif self.diagnostics:
                solution, squares = solve_with_errors(solver)
            elif self.tol and not solver.may_iterate:
                solution = solve_truncated(data.factor, data.n_features, data.intercept, self.tol) or solver.solve(0.0)
            else:
                solution = solver.solve(0.0, tol=self.tol or ITERATIVE_TOL)
            self._remember(solution.summary if _keeps_summary(data) else None, data)
            if self._seen is None and not np.isnan(solution.freedom):
                summary = solution.summary and as_factor(solution.summary)
                p = data.n_features
                self._singular = (
                    singular_values(summary, p, data.intercept) if summary else solver.dual.singular_values()
                )
            self._finish(solution, data, vector, data.dtype, squares)
        self._warn_if_short(solution)
        return self

    @fit_method
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model to all the rows given so far, these included. The parameters are those of `fit`."""
        self._start()
        with num_threads(threads_for_jobs(self.n_jobs)):
            data, vector, summary, dtype = self._absorb(X, y, sample_weight)
            cut = self.tol and not self.positive and solve_truncated(summary, data.n_features, data.intercept, self.tol)
            self._finish(cut or self._from_summary(summary, data, 0.0, slice(None)), data, vector, dtype, None)
        return self

    @property
    def singular_(self) -> np.ndarray:
        if "rank_" not in vars(self):
            raise AttributeError("singular_ is set by a fit that factorises X.")
        if self._seen is None:
            return self._singular.astype(self.coef_.dtype)
        return singular_values(self._recall(), self.n_features_in_, self._seen["intercept"]).astype(self.coef_.dtype)

    def _start(self) -> None:
        if self.diagnostics and (self.positive or self.tol):
            raise ValueError("diagnostics=True needs the unconstrained fit: positive=False and tol=None.")
        for name in ("rank_", "_singular", *_DIAGNOSTICS):
            self.__dict__.pop(name, None)

    def _finish(self, solution: Solution, data: Regression, vector: bool, dtype: np.dtype, squares: Any) -> None:
        self._set_fit(solution.coef, solution.intercept, dtype, vector, vector)
        if not np.isnan(solution.freedom):
            self.rank_ = round(solution.freedom)
        if self.diagnostics:
            *by_target, self.leverages_ = diagnose(solution, data, squares)
            self.residual_std_, self.coef_stderr_, self.intercept_stderr_ = (v[0] if vector else v for v in by_target)


class Ridge(_Streaming):
    """Least squares with the penalty ``alpha * |coef|^2``.

    Parameters
    ----------
    alpha : float or array-like of shape (n_targets,), default=1.0
    fit_intercept : bool, default=True
    copy_X : bool, default=True
        X is never changed, whatever this says.
    max_iter : int, optional
    tol : float, default=1e-4
        These two apply only where the fit is iterative: on large sparse X, and with `positive` on very many features.
    solver : str, default="auto"
        Any of scikit-learn's names. "cholesky" and "svd" rule out conjugate gradient; the method is otherwise chosen
        by cost and conditioning.
    positive : bool, default=False
        Allow no negative coefficient.
    random_state : int or RandomState, optional
        No method here is random, so every value gives the same fit.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
    intercept_ : float or ndarray of shape (n_targets,)
    effective_dof_ : float, or ndarray of shape (n_targets,) if `alpha` is one a target
        The trace of the hat matrix, without the intercept. NaN if `positive`, or after conjugate gradient.
    n_iter_ : ndarray of shape (n_targets,)
        The passes over X.
    solver_ : {"cholesky", "qr", "cg", "cd"}
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "alpha": [Interval(Real, 0, None, closed="left"), "array-like"],
        "fit_intercept": ["boolean"],
        "copy_X": ["boolean"],
        "max_iter": [Interval(Integral, 1, None, closed="left"), None],
        "tol": [Interval(Real, 0, None, closed="left")],
        "solver": [StrOptions({"auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs"})],
        "positive": ["boolean"],
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: Any = None,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.max_iter = max_iter
        self.tol = tol
        self.solver = solver
        self.positive = positive
        self.random_state = random_state

    @fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
        sample_weight : array-like of shape (n_samples,), optional
        """
        data, vector = self._data(X, y, sample_weight)
        solver = LeastSquares(data, counts=not _keeps_summary(data))
        # The error is the gradient times the condition number, hence the margin.
        tol = 0.0 if self.solver in ("cholesky", "svd") else max(self.tol / 100, 1e-14)

        def solve(alpha: float, which: Any) -> Solution:
            if self.positive:
                return solve_positive_data(data, alpha, which, self.tol / 100, self.max_iter)
            return solver.solve(alpha, which, tol, self.max_iter)

        solution = self._finish(solve, data, vector, data.dtype)
        self._remember(solution.summary if _keeps_summary(data) else None, data)
        self._warn_if_short(solution)
        return self

    @fit_method
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model to all the rows given so far, these included. The parameters are those of `fit`."""
        data, vector, summary, dtype = self._absorb(X, y, sample_weight)
        self._finish(lambda alpha, which: self._from_summary(summary, data, alpha, which), data, vector, dtype)
        return self

    @property
    def effective_dof_(self) -> Any:
        if self.solver_ == "cg" or self.positive or not np.isnan(self._freedom).any() or self._seen is None:
            return self._freedom
        problem = self._recall(), self.n_features_in_, self._seen["intercept"]

        def solve(alpha: float, which: Any) -> Solution:
            return with_freedom(solve_factor(*problem, alpha, which, 0.0), alpha)

        return by_penalty(solve, self._alphas).freedom

    def _finish(self, solve: Any, data: Regression, vector: bool, dtype: np.dtype) -> Solution:
        alphas, targets = as_penalties(self.alpha, "alpha"), data.n_targets
        if len(alphas) not in (1, targets):
            raise ValueError(f"alpha must be one number, or one for each of the {targets} targets; got {len(alphas)}.")
        solution = by_penalty(solve, alphas)
        self._set_fit(solution.coef, solution.intercept, dtype, targets == 1, vector)
        self._alphas, self._freedom, self.solver_ = alphas, solution.freedom, solution.method
        self.n_iter_ = np.full(targets, solution.passes)
        return solution
