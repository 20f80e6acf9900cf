"""Non-negative matrix factorisation."""

import math
import warnings
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions

from fastla._checks import as_matrix, is_sparse, require_finite, require_memory
from fastla._estimator import check_features, fit_method
from fastla._solvers import nmf
from fastla._solvers.operators import project, rescaled
from fastla._solvers.progress import progress
from fastla.decomposition._base import NOT_NEGATIVE, Decomposition

_SAFE_PEAK = 1e6  # for either dtype, since float64 may be iterated on as float32
_LOSSES = {"frobenius": 2, "kullback-leibler": 1, 2: 2, 1: 1}


class NMF(Decomposition):
    """Non-negative W and H whose product is close to the non-negative X.

    The objective is the loss plus, for W, ``n_features alpha_W (l1_ratio |W|_1 + (1 - l1_ratio) |W|^2 / 2)``, and the
    same for H with `n_samples` and `alpha_H`.

    Parameters
    ----------
    n_components : int, "auto" or None, default="auto"
        "auto" is that of a custom start; otherwise it and None are the number of features.
    init : {"nndsvd", "nndsvda", "nndsvdar", "random", "custom"}, optional
        By default "nndsvda", or "random" if there are more components than rows or features.
    solver : {"cd", "mu"}, default="cd"
        The method follows from the loss, so both give the same answer.
    beta_loss : {"frobenius", "kullback-leibler", 2, 1}, default="frobenius"
    tol : float, default=1e-4
        For "frobenius", the relative change of the components in one sweep at which to stop. For
        "kullback-leibler", the fall of the error in ten iterations, relative to the first error.
    max_iter : int, default=200
    random_state : int or RandomState, optional
        For the starts and for `shuffle`.
    alpha_W : float, default=0.0
    alpha_H : float or "same", default="same"
    l1_ratio : float, default=0.0
    verbose : int, default=0
        Show a progress bar.
    shuffle : bool, default=False
        Sweep the components in random order. Multiplicative updates have no order.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, n_features)
        H.
    reconstruction_err_ : float
        ``|X - W H|``, or the root of twice the divergence.
    n_components_, n_iter_, n_features_in_ : int
    feature_names_in_ : ndarray
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "n_components": [Interval(Integral, 1, None, closed="left"), None, StrOptions({"auto"})],
        "init": [StrOptions({"random", "nndsvd", "nndsvda", "nndsvdar", "custom"}), None],
        "solver": [StrOptions({"mu", "cd"})],
        "beta_loss": [StrOptions({"frobenius", "kullback-leibler", "itakura-saito"}), Real],
        "tol": [NOT_NEGATIVE],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "random_state": ["random_state"],
        "alpha_W": [NOT_NEGATIVE],
        "alpha_H": [NOT_NEGATIVE, StrOptions({"same"})],
        "l1_ratio": [Interval(Real, 0, 1, closed="both")],
        "verbose": ["verbose"],
        "shuffle": ["boolean"],
    }

    def __init__(
        self,
        n_components: Any = "auto",
        *,
        init: str | None = None,
        solver: str = "cd",
        beta_loss: str | float = "frobenius",
        tol: float = 1e-4,
        max_iter: int = 200,
        random_state: Any = None,
        alpha_W: float = 0.0,
        alpha_H: float | str = "same",
        l1_ratio: float = 0.0,
        verbose: int = 0,
        shuffle: bool = False,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags

    def fit(self, X: Any, y: Any = None, W: Any = None, H: Any = None) -> Self:
        """Find the components of the dense or sparse X. W and H are the start for ``init="custom"``."""
        self._fit(X, W, H)
        return self

    def fit_transform(self, X: Any, y: Any = None, W: Any = None, H: Any = None) -> np.ndarray:
        """Fit, and return ``transform(X)``."""
        return self._fit(X, W, H)

    @fit_method
    def _fit(self, X: Any, W: Any, H: Any) -> np.ndarray:
        if self.beta_loss not in _LOSSES:
            raise ValueError(f"beta_loss must be 'frobenius' or 'kullback-leibler'; got {self.beta_loss!r}.")
        self._beta = _LOSSES[self.beta_loss]
        x, unit, peak = self._checked(check_features(self, X, reset=True, sparse="csr"))
        (n, p), root, quick = x.shape, math.sqrt(unit), nmf.quickest_form(x, self.tol)
        if self.init == "custom":
            w, ht = ((factor / root).astype(quick.dtype) for factor in self._given_start(x.shape, W, H))
        else:
            if W is not None or H is not None:
                warnings.warn("W and H are ignored unless init='custom'.", RuntimeWarning, stacklevel=4)
            w, ht = self._start(quick, peak)
        on_w = self._penalty(p * self.alpha_W, root, root)
        on_h = self._penalty(n * (self.alpha_W if self.alpha_H == "same" else self.alpha_H), root, root)
        with progress(self.verbose, "NMF", self.max_iter, "iterations") as report:
            shuffler = self._generator() if self.shuffle else None
            options = nmf.Options(on_w, on_h, float(self.tol), self.max_iter, shuffler, report)
            found = (nmf.fit_frobenius if self._beta == 2 else nmf.fit_divergence)(quick, w, ht, options)
        self.components_ = np.multiply(found.ht.T, root, order="C", dtype=x.dtype)
        self.n_components_, self.n_iter_ = len(self.components_), found.iterations
        w, self.reconstruction_err_ = self._solve(x, unit, True)
        if not found.converged and self.tol > 0:
            message = f"Maximum number of iterations {self.max_iter} reached. Increase it to improve convergence."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        return w

    def _checked(self, x: Any) -> tuple[Any, float, float]:
        """X over a unit that gives it a moderate scale, that unit, and the largest entry that results."""
        values = x.data if is_sparse(x) else x
        least, peak = float(values.min(initial=0)), float(values.max(initial=0))
        if not math.isfinite(least + peak):
            require_finite(values, "X")
        if least < 0:
            raise ValueError(f"Negative values in data passed to NMF (input X): the least is {least:g}.")
        x, unit = (x, 1.0) if 1 / _SAFE_PEAK < peak < _SAFE_PEAK else rescaled(x, True, _SAFE_PEAK)
        return nmf.sparse_form(x) if self._beta == 1 else x, unit, peak / unit

    def _penalty(self, alpha: float, own: float, other: float) -> nmf.Penalty:
        """On a factor that is held in the unit `own`, while the other factor is held in the unit `other`."""
        weight = min(alpha / other / (own * other if self._beta == 2 else 1), 1e308)
        return nmf.Penalty(min(weight * self.l1_ratio, 1e30), min(weight * own * (1 - self.l1_ratio), 1e30))

    def _given_start(self, shape: tuple[int, int], W: Any, H: Any) -> tuple[np.ndarray, np.ndarray]:
        if W is None or H is None:
            raise ValueError("init='custom' needs both W and H.")
        w, h = as_matrix(W, "W"), as_matrix(H, "H")
        k = len(h) if self.n_components == "auto" else self.n_components or shape[1]
        for name, factor, wanted in ("W", w, (shape[0], k)), ("H", h, (k, shape[1])):
            if factor.shape != wanted:
                raise ValueError(f"{name} must have shape {wanted}; got {factor.shape}.")
            require_finite(factor, name)
            if factor.min() < 0 or factor.max() == 0:
                raise ValueError(f"{name} must have no negative values, and not be all zeros.")
        return w, h.T

    def _start(self, x: Any, peak: float) -> tuple[np.ndarray, np.ndarray]:
        (n, p), k = x.shape, x.shape[1] if self.n_components in (None, "auto") else int(self.n_components)
        require_memory((n + p + k) * k * x.dtype.itemsize // 2, f"NMF with n_components={k}")
        init = self.init or ("nndsvda" if k <= min(n, p) else "random")
        mean = float((x.data if is_sparse(x) else x).sum(dtype=np.float64)) / n / p
        rng = check_random_state(self.random_state)
        if init == "random":
            h, w = (np.abs(rng.standard_normal(shape)) * math.sqrt(mean / k) for shape in ((k, p), (n, k)))
            return w.astype(x.dtype), h.T.astype(x.dtype)
        if k > min(n, p):
            raise ValueError(f"init = '{init}' can only be used when n_components <= min(n_samples, n_features).")
        factors = nmf.nndsvd(x, k, self._generator())
        # A factor scales as the root of X, and so must what is put in place of its zeros.
        root = math.sqrt(peak) or 1.0
        for factor in factors:
            zeros, fill = factor < 1e-6 * root, 0.0 if init == "nndsvd" else mean / root
            factor[zeros] = np.abs(rng.standard_normal(zeros.sum())) * fill / 100 if init == "nndsvdar" else fill
        return factors

    def _solve(self, x: Any, unit: float, measure: bool) -> tuple[np.ndarray, float]:
        """W for ``x * unit`` and, if `measure`, its error."""
        ht, other = rescaled(as_matrix(self.components_, "components_").T.astype(x.dtype, copy=False), True, _SAFE_PEAK)
        if len(ht) != x.shape[1]:
            raise ValueError(f"components_ must have {x.shape[1]} columns; got shape {self.components_.shape}.")
        penalty = self._penalty(x.shape[1] * self.alpha_W, unit / other, other)
        if self._beta == 2:
            w = nmf.solve_frobenius(x, ht, penalty, self.tol)
            error = nmf.frobenius_error(x, w, ht) * unit if measure else math.nan
        else:
            w = nmf.solve_divergence(x, ht, penalty, self.tol)
            error = nmf.divergence_error(x, w, ht) * math.sqrt(unit) if measure else math.nan
        return w if unit == other else w * (unit / other), error

    def transform(self, X: Any) -> np.ndarray:
        """Return the W that best rebuilds X from the components."""
        x = check_features(self, X, reset=False, sparse="csr")
        x = x.astype(np.promote_types(x.dtype, self.components_.dtype), copy=False)
        return self._solve(*self._checked(x)[:2], False)[0]

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Return ``X @ components_``."""
        return project(self._coordinates(X), None, self.components_)
