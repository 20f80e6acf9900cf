"""Ridge regression with its penalty chosen by cross-validation."""

from collections.abc import Iterator
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.metrics import check_scoring, get_scorer_names
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping

from fastla._checks import FLOAT64, require_squares
from fastla._estimator import Predictions, fit_method
from fastla._solvers.design import linear_scores
from fastla._solvers.least_squares import LeastSquares, Solution, by_penalty
from fastla._solvers.leave_one_out import leave_one_out
from fastla._solvers.path_errors import errors_by_moments
from fastla._solvers.products import column_moments
from fastla._solvers.regression import Regression
from fastla.linear_model._base import LinearRegressor, as_penalties, folds_of, routed
from fastla.linear_model._least_squares import Ridge

_FOLD_ERROR, _FOLD_GRADIENT = 1e-7, 1e-5  # relative, in the fits that are only scored: direct, and iterative


class RidgeCV(MultiOutputMixin, LinearRegressor):
    """Ridge regression that picks its penalty by cross-validation, by default leave-one-out.

    Parameters
    ----------
    alphas : array-like of shape (n_alphas,), default=(0.1, 1.0, 10.0)
        The penalties to try. They must be positive for leave-one-out.
    fit_intercept : bool, default=True
    scoring : str or callable, optional
        By default minus the mean squared error for leave-one-out, and R^2 for other splits.
    cv : int, splitter or iterable of splits, optional
        By default leave-one-out, which costs one decomposition for all the alphas.
    gcv_mode : {"auto", "svd", "eigen"}, optional
        "svd" always decomposes the R factor; the others do so only if the Gram matrix has too few digits.
    store_cv_results : bool, default=False
        Keep `cv_results_`. Only for leave-one-out.
    alpha_per_target : bool, default=False
        Pick a penalty for each target. Only for leave-one-out.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
    intercept_ : float or ndarray of shape (n_targets,)
    alpha_, best_score_ : float or ndarray of shape (n_targets,)
    effective_dof_ : float or ndarray of shape (n_targets,)
        As for `Ridge`, at `alpha_`.
    cv_results_ : ndarray of shape (n_samples, n_alphas) or (n_samples, n_targets, n_alphas)
        The weighted squared leave-one-out errors or, if `scoring` is given, the leave-one-out predictions.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "alphas": ["array-like", Interval(Real, 0, None, closed="neither")],
        "fit_intercept": ["boolean"],
        "scoring": [StrOptions(set(get_scorer_names())), callable, None],
        "cv": ["cv_object"],
        "gcv_mode": [StrOptions({"auto", "svd", "eigen"}), None],
        "store_cv_results": ["boolean"],
        "alpha_per_target": ["boolean"],
    }

    def __init__(
        self,
        alphas: Any = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.scoring = scoring
        self.cv = cv
        self.gcv_mode = gcv_mode
        self.store_cv_results = store_cv_results
        self.alpha_per_target = alpha_per_target

    @fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Score every alpha, and fit all the rows with the best.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
        sample_weight : array-like of shape (n_samples,), optional
        **params
            Metadata for the splitter and the scorer, if scikit-learn's routing is enabled.
        """
        alphas, route = as_penalties(self.alphas, "alphas"), routed(self, sample_weight, params)
        data, vector = self._data(X, y, sample_weight)
        solver, score_params = (
            LeastSquares(data, counts=self.cv is not None),
            None if self.scoring is None else route("scorer", "score"),
        )
        if score_params is None:
            score_params = {} if self.scoring is None or data.weights is None else {"sample_weight": data.weights}
        self.__dict__.pop("cv_results_", None)
        if self.cv is None:
            scores, freedom = self._leave_one_out(solver, alphas, vector, score_params)
        elif self.store_cv_results or self.alpha_per_target:
            raise ValueError("store_cv_results and alpha_per_target are incompatible with cv; leave it None.")
        else:
            folds = folds_of(self.cv, data, route("splitter", "split"))
            scores = np.mean(list(self._fold_scores(data, folds, alphas, vector, score_params)), axis=0)[None]
        require_squares(0 if data.in_memory else np.abs(scores).max(), data.y_peaks, "y")
        best = np.where(np.isnan(scores), -np.inf, scores).argmax(axis=1)
        solution = by_penalty(partial(solver.solve, tol=0.0 if self.cv is None else _FOLD_GRADIENT / 10), alphas[best])
        self._set_fit(solution.coef, solution.intercept, data.dtype, data.n_targets == 1, vector)
        chosen = alphas[best], scores[np.arange(len(best)), best]
        self.alpha_, self.best_score_ = (values if len(values) > 1 else float(values[0]) for values in chosen)
        self.effective_dof_ = solution.freedom if self.cv is not None else freedom[best if len(best) > 1 else best[0]]
        self._warn_if_short(solution)
        return self

    def _leave_one_out(
        self, solver: LeastSquares, alphas: np.ndarray, vector: bool, params: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """The score of each alpha, in one row or one a target, and its degrees of freedom."""
        data = solver.data
        if alphas.min() == 0:
            raise ValueError("alphas must be positive for leave-one-out; got 0.")
        if data.n_rows < 2:
            raise ValueError("Leave-one-out needs at least 2 rows of positive weight; got 1 sample.")
        keep = self.store_cv_results or self.scoring is not None
        (length, sums, results, _), freedom = leave_one_out(solver, alphas, self.gcv_mode == "svd", keep)
        if self.scoring is not None:
            np.subtract(data.y[:, :, None], results, out=results)
        elif keep:
            results *= results if data.weights is None else results * data.weights[:, None, None]
        if self.store_cv_results:
            self.cv_results_ = (results[:, 0] if vector else results).astype(data.dtype)
        if self.scoring is None:
            return -(sums if self.alpha_per_target else sums.mean(axis=0, keepdims=True)) / length, freedom
        scorer, each = check_scoring(self, self.scoring), range(len(alphas))
        groups: Any = range(len(sums)) if self.alpha_per_target or vector else [slice(None)]
        scores = [[scorer(Predictions(), results[:, t, a], data.y[:, t], **params) for a in each] for t in groups]
        return np.array(scores), freedom

    def _fold_scores(self, data: Any, folds: Any, alphas: np.ndarray, vector: bool, params: Any) -> Iterator[Any]:
        scorer = None if self.scoring is None else check_scoring(self, self.scoring)
        shares = not data.in_memory or (data.tall and not LeastSquares(data).may_iterate)
        sets = [rows for fold in folds for rows in fold[: 1 if data.in_memory else 2]]
        summaries = data.moments_of(sets) if shares else None
        for train, test in folds:
            part = data.masked(train, next(summaries)) if summaries else data.subset(train)
            held = data.masked(test, next(summaries)) if summaries and not data.in_memory else data.subset(test)
            solver = LeastSquares(part, _FOLD_ERROR, False)
            fits = [solver.solve(alpha, tol=_FOLD_GRADIENT) for alpha in alphas]
            for fit in fits:
                self._warn_if_short(fit)
            if scorer is None:
                yield _determination(part, held, fits)
                continue
            y, own = held.y[:, 0] if vector else held.y, {}
            for name, value in params.items():
                by_row = np.shape(value)[:1] == (data.length,)
                own[name] = np.asarray(value)[test if data.in_memory else held.rows()] if by_row else value
            if not data.in_memory:
                predictions = _predictions(held, fits).swapaxes(0, 1)
                yield [scorer(Predictions(), z[:, 0] if z.shape[1] == 1 else z, y, **own) for z in predictions]
                continue
            models = [Ridge(alpha, fit_intercept=self.fit_intercept) for alpha in alphas]
            for model, fit in zip(models, fits, strict=True):
                model.n_features_in_ = data.n_features
                model._set_fit(fit.coef, fit.intercept, FLOAT64, len(fit.coef) == 1, vector)
            yield [scorer(model, held.x, y, **own) for model in models]

    def get_metadata_routing(self) -> Any:
        """Describe how `fit` passes metadata on to the splitter and the scorer."""
        router = MetadataRouter(owner=self).add_self_request(self)
        if self.scoring is not None:
            router.add(
                scorer=check_scoring(self, self.scoring),
                method_mapping=MethodMapping().add(caller="fit", callee="score"),
            )
        return router.add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))


def _predictions(held: Regression, fits: list[Solution]) -> np.ndarray:
    """By row, fit and target."""
    coef, intercept = np.vstack([fit.coef for fit in fits]), np.concatenate([fit.intercept for fit in fits])
    scores = held.reduce(lambda block: linear_scores(block.x, coef, intercept), np.concatenate)
    return scores.reshape(held.length, len(fits), -1)


def _determination(part: Regression, held: Regression, fits: list[Solution]) -> np.ndarray:
    """The R^2 on `held` of each fit to `part`, averaged over the targets, with scikit-learn's edge cases."""
    if held.length < 2:
        raise ValueError("R^2 is not defined on a test fold of one row; give `scoring`, or cv=None for leave-one-out.")
    if held.in_memory:
        errors = np.average(np.square(_predictions(held, fits) - held.y[:, None]), axis=0, weights=held.weights)
        variance = column_moments(held.y, held.weights)[2]
    else:
        p, test, coefs = held.n_features, held.moments, np.stack([fit.coef for fit in fits], axis=1)
        errors = np.column_stack(
            [
                errors_by_moments(test, np.arange(p), coef, part.columns[0], part.y_shift[target], p + target)
                for target, coef in enumerate(coefs)
            ]
        )
        variance = test.scatter.diagonal()[p:] / test.weight
    return np.where(variance > 0, 1 - errors / np.where(variance > 0, variance, 1), errors == 0).mean(axis=1)
