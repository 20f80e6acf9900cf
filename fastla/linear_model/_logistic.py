"""Logistic regression."""

import warnings
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.validation import check_is_fitted

from fastla._checks import as_floats, as_weights, is_sparse, require_finite
from fastla._estimator import check_features, class_labels, fit_method, require_target
from fastla._runtime.threads import num_threads, threads_for_jobs
from fastla._solvers.logistic import Newton, fit_logistic
from fastla._solvers.outliers import fit_despite_outliers
from fastla._solvers.progress import progress
from fastla._solvers.proximal import ProximalNewton
from fastla._solvers.softmax import softmax
from fastla.linear_model._base import LinearModel


class LogisticRegression(ClassifierMixin, LinearModel):
    """Binary or multinomial logistic regression with an L2, L1 or elastic-net penalty or none, by Newton's method.

    It minimises ``C * sum(weight * loss) + l1_ratio * |coef|_1 + (1 - l1_ratio) * |coef|^2 / 2``.

    Parameters
    ----------
    penalty : {"l2", "l1", "elasticnet", None}, optional
        The older spelling: "l2" and "l1" stand for an `l1_ratio` of 0 and 1, and None for ``C=np.inf``.
    C : float, default=1.0
    l1_ratio : float, default=0.0
    tol : float, default=1e-4
        The fit ends when the Newton decrement of the mean loss is at most `tol`. The objective is then about
        ``tol**2 / 2`` above its minimum, whatever the scales of the columns.
    fit_intercept : bool, default=True
    intercept_scaling : float, default=1
        Only for ``solver="liblinear"``.
    class_weight : dict or "balanced", optional
    solver : str, default="lbfgs"
        Any of scikit-learn's names, which all give the same fit, but for "liblinear": that takes two classes only, and
        penalises the intercept as the coefficient of a column of `intercept_scaling`.
    dual : bool, default=False
    random_state : int or RandomState, optional
        These two only pick among scikit-learn's methods, so every value gives the same fit.
    max_iter : int, default=100
        The most Newton steps.
    verbose : int, default=0
        Show a progress bar.
    warm_start : bool, default=False
        Start from `coef_` and `intercept_`.
    n_jobs : int, optional
        The number of threads; by default fastla's.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
    intercept_ : ndarray of shape (1,) or (n_classes,)
    n_iter_ : ndarray of shape (1,)
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "penalty": [StrOptions({"l1", "l2", "elasticnet", "deprecated"}), None],
        "C": [Interval(Real, 0, None, closed="right")],
        "l1_ratio": [Interval(Real, 0, 1, closed="both"), None],
        "dual": ["boolean"],
        "tol": [Interval(Real, 0, None, closed="left")],
        "fit_intercept": ["boolean"],
        "intercept_scaling": [Interval(Real, 0, None, closed="neither")],
        "class_weight": [dict, StrOptions({"balanced"}), None],
        "random_state": ["random_state"],
        "solver": [StrOptions({"lbfgs", "liblinear", "newton-cg", "newton-cholesky", "sag", "saga"})],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
        "verbose": ["verbose"],
        "warm_start": ["boolean"],
        "n_jobs": [Integral, None],
    }

    def __init__(
        self,
        penalty: str | None = "deprecated",
        *,
        C: float = 1.0,
        l1_ratio: float | None = 0.0,
        dual: bool = False,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: Any = None,
        random_state: Any = None,
        solver: str = "lbfgs",
        max_iter: int = 100,
        verbose: int = 0,
        warm_start: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self.penalty = penalty
        self.C = C
        self.l1_ratio = l1_ratio
        self.dual = dual
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.random_state = random_state
        self.solver = solver
        self.max_iter = max_iter
        self.verbose = verbose
        self.warm_start = warm_start
        self.n_jobs = n_jobs

    @fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
        sample_weight : array-like of shape (n_samples,), optional
        """
        strength, ratio = 0.0 if self.penalty is None else 1 / float(self.C), self._l1_ratio()
        x = check_features(self, X, reset=True, sparse="csr")
        labels, weights = self._labels(y, sample_weight, x.shape[0])
        start, classes, peak = self._start(x.shape[1]), len(self.classes_), float(weights.max())
        total = float((weights := weights / peak).sum())
        alpha = min(strength / peak / total, 1e300)
        if self.solver == "liblinear" and classes > 2:
            raise ValueError("Only binary classification is supported with solver='liblinear'; choose another solver.")
        if as_column := self.solver == "liblinear" and self.fit_intercept:
            column = np.full((x.shape[0], 1), self.intercept_scaling, x.dtype)
            x = sparse.hstack([x, sparse.csr_array(column)], "csr") if is_sparse(x) else np.hstack([x, column])
            start = start and (np.c_[start[0], start[1] / self.intercept_scaling], start[1])
        intercept, l1 = bool(self.fit_intercept) and not as_column, alpha * ratio
        problem = labels, classes, weights / total, alpha * (1 - ratio), intercept
        with num_threads(threads_for_jobs(self.n_jobs)), progress(self.verbose, "Newton", None, "steps") as report:
            coef, offset, iterations, decrement, tol, cut_short = fit_despite_outliers(
                lambda x: ProximalNewton(x, *problem, l1=l1) if l1 else Newton(x, *problem),
                lambda newton: fit_logistic(newton, start, self.tol, self.max_iter, report),
                x,
            )
        if as_column:
            coef, offset = coef[:, :-1], coef[:, -1] * self.intercept_scaling
        self.coef_, self.intercept_ = coef.astype(x.dtype, order="C"), offset.astype(x.dtype)
        self.n_iter_ = np.array([iterations], np.int32)
        if not decrement <= tol:
            message = (
                f"Newton's method did not converge: after {iterations} steps its decrement is {decrement:.3g}, above "
                f"tol={tol:g}, a gap of about {decrement**2 / 2:.3g} in the mean loss. Raise max_iter or lower C."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        elif cut_short:
            message = (
                f"Newton's method did not converge: the last of its {iterations} steps was not solved in full. "
                "Scale the columns, raise max_iter or lower C."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return self

    def _l1_ratio(self) -> float:
        if self.penalty == "elasticnet" and self.l1_ratio is None:
            raise ValueError("l1_ratio must be specified when penalty is 'elasticnet'.")
        ratio = {"l1": 1.0, "l2": 0.0}.get(self.penalty or "", self.l1_ratio or 0.0)
        if self.l1_ratio and self.l1_ratio != ratio:
            message = f"penalty={self.penalty!r} overrides l1_ratio={self.l1_ratio}; leave out one of them."
            warnings.warn(message, stacklevel=4)
        return ratio

    def _labels(self, y: Any, sample_weight: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Set `classes_`, and return each row's class number and whole weight."""
        require_target(self, y)
        self.classes_, labels = class_labels(y, n)
        weights = as_weights(1 if sample_weight is None else sample_weight, n)
        assert weights is not None
        if self.class_weight == "balanced":
            sums = np.bincount(labels, weights)
            weights *= (sums.sum() / np.count_nonzero(sums) / np.where(sums > 0, sums, np.inf))[labels]
        elif self.class_weight is not None:
            factors = compute_class_weight(self.class_weight, classes=self.classes_, y=self.classes_[labels])
            weights *= as_weights(factors, len(factors), "class_weight")[labels]  # type: ignore[index]
        if np.count_nonzero(np.bincount(labels, weights)) < 2:
            raise ValueError("y must have at least 2 classes of positive weight, but it has only one class.")
        return labels, weights

    def _start(self, p: int) -> tuple[np.ndarray, np.ndarray] | None:
        if not (self.warm_start and hasattr(self, "coef_")):
            return None
        coef = as_floats(self.coef_.toarray() if is_sparse(self.coef_) else self.coef_, "coef_")
        if coef.shape != (shape := (len(self.classes_) if len(self.classes_) > 2 else 1, p)):
            raise ValueError(f"warm_start needs the same classes and features: coef_ is {coef.shape}, not {shape}.")
        require_finite(coef, "coef_")
        return coef, np.broadcast_to(self.intercept_, len(coef))

    def decision_function(self, X: Any) -> np.ndarray:
        """Score each row: the log-odds of the second of two classes, or otherwise one score a class."""
        scores = self._scores(X)
        return scores[:, 0] if scores.ndim == 2 and scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> np.ndarray:
        """Predict the likeliest class of each row."""
        scores = self.decision_function(X)
        return self.classes_.take(scores > 0 if scores.ndim == 1 else scores.argmax(axis=1))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each class, in the order of `classes_`."""
        return softmax(self.decision_function(X))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Predict the logarithm of each probability, which stays finite where the probability underflows."""
        return softmax(self.decision_function(X), logs=True)

    def sparsify(self) -> Self:
        """Store `coef_` as a sparse array."""
        check_is_fitted(self)
        self.coef_ = sparse.csr_array(self.coef_)
        return self

    def densify(self) -> Self:
        """Store `coef_` as a dense array again."""
        check_is_fitted(self)
        self.coef_ = self.coef_.toarray() if is_sparse(self.coef_) else self.coef_
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.solver != "liblinear"
        return tags
