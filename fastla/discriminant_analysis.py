"""Linear discriminant analysis, with the interface of `sklearn.discriminant_analysis`."""

import warnings
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.utils._param_validation import HasMethods, Interval, StrOptions

from fastla._checks import FLOAT32, FLOAT64, as_floats, as_matrix, as_weights, require_finite, require_memory
from fastla._estimator import (
    LazyOnDask,
    check_features,
    class_labels,
    dask_features,
    fit_method,
    is_dask,
    require_target,
)
from fastla._solvers.discriminant import (
    Classes,
    Labelled,
    Pool,
    covariance_solver,
    discriminants,
    merge_pools,
    root_solver,
)
from fastla._solvers.operators import far_columns, product, project
from fastla._solvers.softmax import softmax
from fastla._solvers.svd import leading_signs

__all__ = ["LinearDiscriminantAnalysis"]

_FEW_FEATURES = 64  # up to here the covariance matrix is formed even for fewer rows
_FLOAT32_REACH = 1e3  # the largest typical term of a score that float32 products may have


class LinearDiscriminantAnalysis(
    LazyOnDask, ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator
):
    """A classifier with Gaussian classes of one covariance, and the projection that parts them best.

    Parameters
    ----------
    solver : {"svd", "lsqr", "eigen"}, default="svd"
        One method serves all three, with shrinkage and `transform`. As in scikit-learn, "svd" measures scores and
        coordinates from `xbar_`, and the others from the origin; and the others weight each class's covariance by
        its prior, which "svd" does only with shrinkage.
    shrinkage : float or "auto", optional
        The share by which the covariance moves towards a multiple of the identity. "auto" is the Ledoit-Wolf
        estimate on each standardised class.
    priors : array-like of shape (n_classes,), optional
        By default the classes' shares of the weight.
    n_components : int, optional
        For `transform`; at most and by default ``min(n_classes - 1, n_features)``.
    store_covariance : bool, default=False
        Keep `covariance_` with the "svd" solver too.
    tol : float, default=1e-4
        The within-class deviation, in standardised units, below which a direction counts as singular.
    covariance_estimator : estimator, optional
        Fitted to each class, in place of `shrinkage`. It takes no weights.

    Attributes
    ----------
    coef_ : ndarray of shape (n_classes, n_features), or (1, n_features) for two classes
    intercept_ : ndarray of shape (n_classes,), or (1,)
    scalings_ : ndarray of shape (n_features, min(n_classes - 1, n_features))
    explained_variance_ratio_ : ndarray of shape (n_components,)
    means_ : ndarray of shape (n_classes, n_features)
    covariance_ : ndarray of shape (n_features, n_features)
    priors_, classes_ : ndarray of shape (n_classes,)
    xbar_ : ndarray of shape (n_features,)
    n_features_in_ : int
    feature_names_in_ : ndarray
    """

    _fits_on_dask = True
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "solver": [StrOptions({"svd", "lsqr", "eigen"})],
        "shrinkage": [StrOptions({"auto"}), Interval(Real, 0, 1, closed="both"), None],
        "n_components": [Interval(Integral, 1, None, closed="left"), None],
        "priors": ["array-like", None],
        "store_covariance": ["boolean"],
        "tol": [Interval(Real, 0, None, closed="left")],
        "covariance_estimator": [HasMethods("fit"), None],
    }

    def __init__(
        self,
        solver: str = "svd",
        shrinkage: Any = None,
        priors: Any = None,
        n_components: int | None = None,
        store_covariance: bool = False,
        tol: float = 1e-4,
        covariance_estimator: Any = None,
    ) -> None:
        self.solver = solver
        self.shrinkage = shrinkage
        self.priors = priors
        self.n_components = n_components
        self.store_covariance = store_covariance
        self.tol = tol
        self.covariance_estimator = covariance_estimator

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the dense X. A row of integer weight counts as that many rows."""
        require_target(self, y)
        if is_dask(X):
            return self._fit_blocks(X, y, sample_weight)
        x = check_features(self, X, reset=True)
        self.classes_, codes = class_labels(y, len(x))
        data = Labelled(x, codes, len(self.classes_), as_weights(sample_weight, len(x)))
        classes, p = data.classes, x.shape[1]
        _require_enough(classes)
        priors, self._stream = self._priors(classes), None
        factors = self._factors(classes, priors)
        if self.covariance_estimator is not None:
            return self._adopt(classes, priors, x.dtype, self._estimated(data, priors, sample_weight), np.zeros(p))
        diagonal = None
        if self.shrinkage == "auto":
            amounts, targets = data.ledoit_wolf()
            factors, diagonal = factors * (1 - amounts), np.einsum("c,cp", priors * amounts, targets)
        if p > max(len(data.rows), _FEW_FEATURES):
            return self._adopt(classes, priors, x.dtype, data.root(factors), diagonal, as_root=True)
        scatter = data.scatter(factors)
        if self.shrinkage != "auto" and not self._by_prior():
            self._stream = tuple(classes), [scatter * classes.weights.sum()]
        return self._adopt(classes, priors, x.dtype, scatter, diagonal)

    def _fit_blocks(self, X: Any, y: Any, sample_weight: Any) -> Self:
        if self.covariance_estimator is not None:
            raise ValueError("covariance_estimator needs each class's rows in memory; use shrinkage with Dask.")
        auto = self.shrinkage == "auto"
        data = self._spread(X, y, sample_weight, True)
        pool = data.pool(auto or self._by_prior())
        _require_enough(pool.classes)
        self.classes_ = pool.labels
        return self._adopt_pool(pool, data.dtype, data.ledoit_wolf(pool) if auto else None)

    def _spread(self, X: Any, y: Any, sample_weight: Any, reset: bool) -> Any:
        from fastla._distributed.discriminant import SpreadLabelled

        return SpreadLabelled(X, y, sample_weight, dask_features(self, X, reset=reset).dtype, class_labels)

    @fit_method
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add rows. The result is that of `fit` on all rows so far.

        The first call needs `classes`, all the labels that will come. A class not yet seen is never predicted.
        """
        if self.shrinkage == "auto" or self.covariance_estimator is not None:
            raise ValueError("partial_fit cannot use shrinkage='auto' or a covariance_estimator, which need all rows.")
        require_target(self, y)
        first = not hasattr(self, "classes_")
        x = dask_features(self, X, reset=first) if is_dask(X) else check_features(self, X, reset=first)
        if first and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        if first:
            self.classes_ = class_labels(classes)[0]
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes={classes!r} is not the same as on the first call, {self.classes_!r}.")
        if len(self.classes_) < 2:
            raise ValueError("classes has only 1 class.")
        each = self._by_prior()  # classes that are weighted by given priors need a scatter matrix each
        if is_dask(X):
            pool = self._spread(X, y, sample_weight, False).pool(each)
        else:
            labels, codes = class_labels(y, len(x))
            pool = Labelled(x, codes, len(labels), as_weights(sample_weight, len(x))).pool(labels, each)
        known = set(self.classes_.tolist())
        if unknown := [label for label in pool.labels.tolist() if label not in known]:
            raise ValueError(f"y has labels that classes lacks: {unknown}.")
        pool = pool.among(self.classes_, each)
        if not first:
            if self._stream is None or len(self._stream[1]) != len(pool.scatters):
                raise ValueError("partial_fit cannot go on from this fit. Use partial_fit from the first batch on.")
            pool = merge_pools(each, [Pool(self.classes_, Classes(*self._stream[0]), self._stream[1]), pool])
        return self._adopt_pool(pool, x.dtype if first else np.promote_types(x.dtype, self.means_.dtype))

    def _adopt_pool(self, pool: Pool, dtype: np.dtype, shrinkage: tuple[np.ndarray, np.ndarray] | None = None) -> Self:
        """Set the fitted attributes from a summary and, for "auto", each class's amount and target."""
        seen, priors, diagonal = pool.classes, self._priors(pool.classes), None
        self._stream = None if shrinkage else (tuple(seen), pool.scatters)
        factors = self._factors(seen, priors)
        if shrinkage:
            amounts, targets = shrinkage
            factors, diagonal = factors * (1 - amounts), np.einsum("c,cp", priors * amounts, targets)
        elif not self._by_prior():
            factors = 1 / seen.weights.sum(keepdims=True)
        covariance = sum(factor * scatter for factor, scatter in zip(factors, pool.scatters, strict=True))
        return self._adopt(seen, priors, dtype, covariance, diagonal)

    def _by_prior(self) -> bool:
        plain = self.solver == "svd" and self.shrinkage is None and self.covariance_estimator is None
        return self.priors is not None and not plain

    def _factors(self, classes: Classes, priors: np.ndarray) -> np.ndarray:
        """What each class's scatter is multiplied by in the covariance."""
        shares = priors if self._by_prior() else classes.weights / classes.weights.sum()
        with np.errstate(over="ignore"):
            factors = shares / np.where(classes.weights > 0, classes.weights, 1)
        if factors.max() == np.inf:
            raise ValueError("sample_weight is too small: the inverse of its sum overflows float64. Scale it up.")
        return factors

    def _priors(self, classes: Classes) -> np.ndarray:
        if self.priors is None:
            return classes.weights / classes.weights.sum()
        priors = as_floats(self.priors, "priors").astype(FLOAT64)
        if priors.shape != classes.weights.shape:
            raise ValueError(f"priors must have shape {classes.weights.shape}, one a class; got {priors.shape}.")
        require_finite(priors, "priors")
        if priors.min() < 0:
            raise ValueError("priors must be non-negative.")
        if abs(priors.sum() - 1) > 1e-5:
            warnings.warn("The priors do not sum to 1. Renormalizing", UserWarning, stacklevel=4)
        priors = priors * (classes.weights > 0)
        if not priors.any():
            raise ValueError("priors must be positive for some class that has rows.")
        return priors / priors.sum()

    def _estimated(self, data: Labelled, priors: np.ndarray, sample_weight: Any) -> np.ndarray:
        if self.shrinkage not in (None, 0) or sample_weight is not None:
            raise ValueError("covariance_estimator can be used with neither shrinkage nor sample_weight.")
        total = np.zeros((data.x.shape[1],) * 2)
        for prior, rows in zip(priors, data.members(), strict=True):
            estimator = clone(self.covariance_estimator, safe=False)
            estimator.fit(data.x[rows])
            if not hasattr(estimator, "covariance_"):
                raise ValueError(f"{type(estimator).__name__} does not have a covariance_ attribute.")
            total += prior * as_matrix(np.atleast_2d(estimator.covariance_), "covariance_")
        require_finite(total, "The covariance_ of covariance_estimator")
        return total

    def _adopt(
        self, classes: Classes, priors: np.ndarray, dtype: np.dtype, part: Any, diagonal: Any, as_root: bool = False
    ) -> Self:
        """Set the fitted attributes. The covariance is `part`, or its square if `as_root`, plus `diagonal`.

        Without a diagonal, the fixed shrinkage is applied here.
        """
        (c, p), rows = classes.origins.shape, int(classes.counts.sum())
        most = min(c - 1, p)
        if (self.n_components or 0) > most:
            raise ValueError("n_components cannot be larger than min(n_features, n_classes - 1).")
        if diagonal is None:
            amount = float(self.shrinkage or 0)
            diagonal = np.full(p, amount and amount * (np.einsum("np,np", part, part) if as_root else part.trace()) / p)
            part *= (1 - amount) ** (0.5 if as_root else 1)
        self.__dict__.pop("covariance_", None)
        keep = self.store_covariance or self.solver != "svd"
        if keep or not as_root:
            require_memory(2 * p * p, f"The {p} x {p} covariance_, which solver='svd' does without,")
            covariance = product(part.T, part) if as_root else part
            covariance.flat[:: p + 1] += diagonal
            if keep:
                self.covariance_ = covariance
        origin = classes.origins[priors.argmax()]
        gaps = classes.gaps(origin)
        move = np.einsum("c,cp", priors, gaps)
        gaps, centre = np.where(classes.weights[:, None] > 0, gaps - move, 0), origin + move
        between = np.sqrt(priors)[:, None] * gaps
        if as_root:
            solve = root_solver(part, diagonal, self.tol)
        else:
            solve = covariance_solver(covariance, between, rows - int((classes.counts > 0).sum()), self.tol, p > rows)
        scalings, ratios = discriminants(between, solve, most, self.tol)
        self.scalings_, self._n_features_out = scalings * leading_signs(scalings.T), self.n_components or most
        self.explained_variance_ratio_ = ratios[: self._n_features_out].astype(dtype)
        self.means_, self.priors_ = (classes.origins + classes.offsets).astype(dtype), priors.astype(dtype)
        self.xbar_ = centre

        # The score of class c is (x - xbar)' S^-1 g_c - g_c' S^-1 g_c / 2 + log prior_c, with g_c its mean less xbar.
        coef = solve(gaps)
        with np.errstate(divide="ignore"):
            bias = np.log(priors) - np.einsum("cp,cp->c", coef, gaps) / 2
        if c == 2:
            coef, bias = coef[1:] - coef[:1], bias[1:] - bias[:1]
        intercept = bias - np.einsum("cp,p", coef, centre)
        self._scores, self._from_origin = (coef.T, bias), self.solver != "svd"
        if self._from_origin and c > 2:
            common = solve(centre[None])
            coef, intercept = coef + common, intercept - np.einsum("cp,p", common, centre) / 2
        self.coef_, self.intercept_ = coef, intercept
        weights = np.hstack([self._scores[0], scalings])
        self._far = far_columns(centre, weights, 1.0 if dtype == FLOAT32 else 1e3)
        spread = np.sqrt(np.einsum("cp,cp->p", between, between) + (0 if as_root else covariance.diagonal()))
        size = np.abs(weights).max(axis=1)
        self._narrow = bool((size * spread).max() < _FLOAT32_REACH and 1e-25 < size.max() < 1e25)
        return self

    def _product(self, X: Any, matrix: str) -> tuple[np.ndarray, np.dtype]:
        """X less `xbar_` times the "scores" or the "scalings" matrix, and the dtype that results should have."""
        x = check_features(self, X, reset=False)
        weights = self._scores[0] if matrix == "scores" else self.scalings_[:, : self._n_features_out]
        dtype = np.promote_types(x.dtype, self.means_.dtype)
        return project(x, self.xbar_, weights.astype(dtype) if self._narrow else weights, self._far), dtype

    def _log_odds(self, X: Any) -> tuple[np.ndarray, np.dtype]:
        """Each class's score, up to a constant for each row; for two classes, the second's less the first's."""
        scores, dtype = self._product(X, "scores")
        scores += self._scores[1]
        return scores, dtype

    def transform(self, X: Any) -> np.ndarray:
        """Return the coordinates of X along the discriminant directions."""
        z, dtype = self._product(X, "scalings")
        if self._from_origin:
            z += np.einsum("p,pk", self.xbar_, self.scalings_[:, : z.shape[1]])
        return z.astype(dtype, copy=False)

    def decision_function(self, X: Any) -> np.ndarray:
        """Return ``X @ coef_.T + intercept_``; for two classes, the log-odds of ``classes_[1]``."""
        if getattr(self, "_from_origin", False) and len(self.classes_) > 2:
            return project(check_features(self, X, reset=False), None, self.coef_.T) + self.intercept_
        scores, dtype = self._log_odds(X)
        return (scores[:, 0] if len(self.classes_) == 2 else scores).astype(dtype, copy=False)

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest class of each row."""
        scores = self._log_odds(X)[0]
        return self.classes_.take(scores[:, 0] > 0 if len(self.classes_) == 2 else scores.argmax(axis=1))

    def _softmax(self, X: Any, logs: bool) -> np.ndarray:
        scores, dtype = self._log_odds(X)
        return softmax(scores[:, 0] if len(self.classes_) == 2 else scores, logs).astype(dtype, copy=False)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each class's probability."""
        return self._softmax(X, False)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`, also where that underflows."""
        return self._softmax(X, True)


def _require_enough(classes: Classes) -> None:
    present = np.count_nonzero(classes.counts)
    if present < 2:
        raise ValueError("y must have at least two classes of positive weight; got 1 class.")
    if max(classes.counts.sum(), classes.weights.sum()) <= present:
        raise ValueError("The number of samples must be more than the number of classes.")
