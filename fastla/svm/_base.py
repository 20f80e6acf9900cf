"""What the SVM estimators share: input, fitted attributes and the decision function."""

import warnings
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import _num_samples, check_array, check_is_fitted

from fastla._checks import FLOAT32, FLOAT64, as_floats, as_sparse, as_weights, is_sparse, require_finite
from fastla._estimator import LazyOnDask, check_features
from fastla._solvers.expansion import Expansion
from fastla._solvers.sources import named_formula
from fastla._solvers.svm.duals import Solution
from fastla._solvers.svm.precision import KernelData
from fastla._solvers.svm.run import Options
from fastla.kernels.expansion import Terms
from fastla.svm._kernel import KernelSpec, called_kernel, linear_weights, pair_columns

POSITIVE_C = [Interval(Real, 0, None, closed="right")]

_SHARED_DOCS = {
    "kernel_parameters": """kernel : {"linear", "poly", "rbf", "sigmoid", "precomputed"} or callable, default="rbf"
        A callable takes two sets of samples and returns their kernel matrix.
    degree : int, default=3
        Of the "poly" kernel.
    coef0 : float, default=0.0
        The constant of the "poly" and "sigmoid" kernels.""",
    "gamma": """gamma : {"scale", "auto"} or float, default="scale"
        "auto" is ``1 / n_features``, and "scale" divides that by the variance of X, weighted by `sample_weight`.""",
    "classifier_parameters": """class_weight : dict or "balanced", optional
        A factor on C for each class. "balanced" is inversely proportional to the class's number of rows.
    probability : bool, default=False
        Also calibrate probabilities, on five-fold held-out scores.
    random_state : int or RandomState, optional
        If given, the rows are shuffled before they are cut into those folds.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
    break_ties : bool, default=False
        Whether `predict` breaks tied votes by margin.""",
    "solver_parameters": """tol : float, default=1e-3
        The largest violation of the optimality conditions to allow.
    shrinking : bool, default=True
        Whether to set aside rows that are far from the margin.
    cache_size : float, default=200
        MiB for kernel rows and the solver's workspace.
    max_iter : int, default=-1
        The most pair steps for one problem. -1 means 20,000 a row, and at least two million.
    verbose : bool or int, default=False
        Show a progress bar with the KKT violation.""",
    "attributes": """support_ : ndarray of shape (n_SV,)
        The indices of the support vectors in the X given to `fit`.
    support_vectors_ : ndarray or sparse matrix of shape (n_SV, n_features)
        Empty for a precomputed or callable kernel.
    n_support_ : ndarray
        Their number, class by class.
    dual_coef_, intercept_, coef_ : ndarray or sparse matrix
        In scikit-learn's layout; `coef_` exists for the linear kernel only.
    kkt_violation_ : float
        The largest violation of the optimality conditions that remains.
    fit_status_ : int
        0 if `tol` was met, and otherwise 1.
    n_iter_ : int or ndarray
        The pair steps taken; for a classifier, for each pair of classes.
    shape_fit_ : tuple
    n_features_in_ : int
    feature_names_in_ : ndarray""",
}


def documented(cls: Any) -> Any:
    for name, text in _SHARED_DOCS.items():
        cls.__doc__ = (cls.__doc__ or "").replace(f"{{{name}}}", text)
    return cls


def _user_sparse(matrix: Any) -> Any:
    return (sparse.csr_array if get_config()["sparse_interface"] == "sparray" else sparse.csr_matrix)(matrix)


class BaseSVM(LazyOnDask, BaseEstimator):
    """Fitted state is plain arrays. `_expansion` is derived from them, and is rebuilt instead of pickled."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "kernel": [StrOptions({"linear", "poly", "rbf", "sigmoid", "precomputed"}), callable],
        "degree": [Interval(Integral, 0, 1 << 31, closed="left")],
        "gamma": [StrOptions({"scale", "auto"}), Interval(Real, 0, None, closed="left")],
        "coef0": [Interval(Real, None, None, closed="neither")],
        "tol": [Interval(Real, 0, None, closed="neither")],
        "shrinking": ["boolean"],
        "cache_size": [Interval(Real, 0, None, closed="neither")],
        "verbose": ["verbose"],
        "max_iter": [Interval(Integral, -1, None, closed="left")],
    }

    def _keep_parameters(self, arguments: dict[str, Any]) -> None:
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = not tags.input_tags.pairwise
        return tags

    def _training_input(self, X: Any, sample_weight: Any) -> tuple[Any, np.ndarray | None]:
        """The finite rows or kernel matrix, and the weights."""
        if callable(self.kernel):
            for name in ("n_features_in_", "feature_names_in_"):
                self.__dict__.pop(name, None)
            x = called_kernel(self.kernel, X, X, (_num_samples(X),) * 2)
        else:
            x = self._features(X, True, self.kernel)
            if self.kernel != "precomputed":
                require_finite(x.data if is_sparse(x) else x, "X")
            elif x.shape[0] != x.shape[1]:
                raise ValueError(f"With a precomputed kernel X must be a square matrix; got shape {x.shape}.")
        return x, as_weights(sample_weight, x.shape[0])

    def _features(self, X: Any, reset: bool, kernel: str) -> Any:
        if kernel == "precomputed":
            if is_sparse(X):
                raise TypeError("Sparse precomputed kernels are not supported: X must be dense.")
            require_finite(check_array(X, dtype=[FLOAT64, FLOAT32], ensure_all_finite=False), "X")
        return check_features(self, X, reset=reset, sparse="csr")

    def _options(self) -> Options:
        return Options(float(self.tol), int(self.max_iter), self.cache_size * 2.0**20, bool(self.shrinking))

    def _adopt(self, X: Any, data: KernelData, spec: KernelSpec, solution: Solution) -> None:
        """Set the fitted attributes."""
        solution, x = solution.pruned(), data.x
        sign = -1 if len(solution.counts) == 2 else 1  # a binary classifier is positive for its second class
        self.support_ = solution.rows.astype(np.int32 if x.shape[0] < 1 << 31 else np.int64)
        self.n_support_ = solution.counts.astype(self.support_.dtype)
        self.support_vectors_ = np.empty((0, 0)) if data.formula is None else x[solution.rows]
        self.dual_coef_, self.intercept_ = sign * solution.coef + 0.0, sign * solution.intercept
        self._kernel_spec, self._tol = spec, solution.tol
        self._called = (self.kernel, X) if callable(self.kernel) else None
        self._coef: Any = None
        if spec[0] == "linear":
            self._coef = linear_weights(self.support_vectors_, self.n_support_, self.dual_coef_, data.origin)
            if data.origin is not None:
                self.intercept_ -= self._coef @ data.origin
        if is_sparse(x):
            self.support_vectors_, self.dual_coef_ = _user_sparse(self.support_vectors_), _user_sparse(self.dual_coef_)
        self.shape_fit_ = getattr(X, "shape", x.shape[:1]) if callable(self.kernel) else x.shape
        self.n_iter_ = solution.iterations if len(solution.counts) > 1 else int(solution.iterations[0])
        self.kkt_violation_, self.fit_status_ = float(solution.gap.max()), int(not solution.converged)
        self._expansion = self._build_expansion()
        if self.fit_status_:
            self._warn(solution)

    def _warn(self, solution: Solution) -> None:
        if self.max_iter >= 0 and solution.iterations.max() >= self.max_iter:
            cause = f"Solver terminated early (max_iter={self.max_iter})"
        else:
            cause = f"The solver stalled after {solution.iterations.max()} steps"
        warnings.warn(
            f"{cause} with a KKT violation of {solution.gap.max():.3g} (tol={solution.tol:.3g}). Scaling the columns"
            " of X, for example with StandardScaler, or stronger regularisation makes the problem easier.",
            ConvergenceWarning,
            stacklevel=5,
        )

    def _build_expansion(self) -> Expansion:
        name, counts, basis = self._kernel_spec[0], self.n_support_, self.support_vectors_
        dual = self.dual_coef_
        if is_sparse(dual):
            dual = as_sparse(dual, "dual_coef_").toarray() if dual.shape[1] else np.empty(dual.shape)
        if len(self.support_):
            basis = (as_sparse if is_sparse(basis) else as_floats)(basis, "support_vectors_")
        columns, rows = pair_columns(len(counts)), np.arange(len(self.support_))
        if name == "precomputed":
            basis, rows = None, self.support_.astype(np.int64)
        intact = (
            counts.min() >= 0
            and dual.shape == (columns.shape[1], counts.sum()) == (columns.shape[1], len(rows))
            and self.intercept_.shape == (columns.max() + 1,)
            and (basis is None or basis.shape == (len(rows), self.n_features_in_))
            and (basis is not None or self.shape_fit_[0] == getattr(self, "n_features_in_", self.shape_fit_[0]))
            and (basis is not None or ((rows >= 0) & (rows < self.shape_fit_[0])).all())
        )
        if not intact:
            raise ValueError(f"The fitted attributes of this {type(self).__name__} do not agree in shape.")
        if name == "linear":  # each function is one group, of its weight vector alone
            basis, rows = self._coef, np.arange(len(self.intercept_))
            counts, dual, columns = np.ones_like(rows), np.ones((1, len(rows))), rows[:, None]
        bounds = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
        terms = Terms(rows, bounds, np.ascontiguousarray(dual, FLOAT64), columns, np.array(self.intercept_, FLOAT64))
        return Expansion(named_formula(*self._kernel_spec), basis, terms, self._tol)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_expansion"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_kernel_spec" in state:
            self._expansion = self._build_expansion()

    def _pieces(self, X: Any) -> Iterator[np.ndarray]:
        """The value of each decision function, for consecutive pieces of X."""
        if "_expansion" not in vars(self):
            check_is_fitted(self, "_expansion")
        if self._called is not None:
            kernel, samples = self._called
            x = called_kernel(kernel, X, samples, (_num_samples(X), self.shape_fit_[0]))
        else:
            x = self._features(X, False, self._kernel_spec[0])
        return self._expansion.pieces(x)

    def _values(self, X: Any) -> np.ndarray:
        """The one decision function."""
        return joined(self._pieces(X))[:, 0]

    @property
    def coef_(self) -> Any:
        """The weights of each decision function, for the linear kernel."""
        if getattr(self, "_coef", None) is None:
            raise AttributeError("coef_ is only available when using a linear kernel, after fit")
        coef = _user_sparse(self._coef.copy()) if is_sparse(self._coef) else self._coef.view()
        (coef.data if is_sparse(coef) else coef).flags.writeable = False
        return coef


def joined(pieces: Any) -> np.ndarray:
    parts = list(pieces)
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
