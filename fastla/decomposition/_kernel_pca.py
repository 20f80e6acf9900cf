"""Kernel principal component analysis."""

import contextlib
import math
import warnings
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy import linalg
from sklearn.exceptions import NotFittedError, PositiveSpectrumWarning
from sklearn.utils._param_validation import Interval, StrOptions

from fastla._checks import FLOAT32, FLOAT64, as_dense_or_csr, is_sparse, require_finite, require_memory
from fastla._estimator import check_features, fit_method
from fastla._runtime.threads import num_threads, threads_for_jobs
from fastla._solvers.kernel_pca import STORED_TOL, FusedTiles, KernelEigenpairs, Tiles, centred_eigenpairs, spans
from fastla._solvers.lanczos import ROUGH, suits_lanczos
from fastla._solvers.operators import far_columns, project
from fastla._solvers.sources import named_formula
from fastla._solvers.svd import leading_signs, orthonormal, top_triplets
from fastla._solvers.triangles import lapack_threads
from fastla.decomposition._base import NOT_NEGATIVE, POWER_STEPS, Decomposition, narrowed, rounding_deviations
from fastla.pairwise import pairwise_kernels
from fastla.pairwise._evaluate import unit_rows, values_of

_LARGE = 3000  # rows
_FLOAT32_SHARE = 1e-4  # of the smallest eigenvalue, that the rounding of float32 kernel values may be


class KernelPCA(Decomposition):
    """Principal component analysis in the feature space of a kernel.

    Parameters
    ----------
    n_components : int, optional
        By default all with a positive eigenvalue, which needs the whole kernel matrix in memory.
    kernel : {"linear", "poly", "rbf", "sigmoid", "cosine", "precomputed"} or callable, default="linear"
        A callable takes two rows.
    gamma : float, optional
        ``1 / n_features`` by default.
    degree : float, default=3
    coef0 : float, default=1
    kernel_params : dict, optional
        For a callable kernel.
    alpha : float, default=1.0
        The ridge penalty of the learned inverse.
    fit_inverse_transform : bool, default=False
    eigen_solver : {"auto", "dense", "arpack", "randomized"}, default="auto"
        "dense" and "arpack" ask for working precision, and "randomized" for the eigenvalues' sum to 1e-4.
    tol : float, default=0
        If positive, the relative residual to reach.
    max_iter : int, optional
        The most passes over the kernel matrix, once there are as many vectors as components.
    iterated_power : int or "auto", default="auto"
        This tunes scikit-learn's solver. The one here stops on its residual, and gives the same answer for any.
    remove_zero_eig : bool, default=False
        Drop the components whose eigenvalue is not positive. Otherwise they give zeros.
    random_state : int or RandomState, optional
        For the start of the iteration. The default is a fixed seed.
    copy_X : bool, default=True
        If False, `X_fit_` may be X itself, which must then not be changed.
    n_jobs : int, optional
        Threads; `get_num_threads` by default.

    Attributes
    ----------
    eigenvalues_ : ndarray of shape (n_components,)
    eigenvectors_ : ndarray of shape (n_samples, n_components)
    dual_coef_, X_transformed_fit_ : ndarray
        With `fit_inverse_transform`.
    X_fit_ : ndarray or sparse matrix
    gamma_ : float
    n_features_in_ : int
    feature_names_in_ : ndarray
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "n_components": [Interval(Integral, 1, None, closed="left"), None],
        "kernel": [StrOptions({"linear", "poly", "rbf", "sigmoid", "cosine", "precomputed"}), callable],
        "gamma": [NOT_NEGATIVE, None],
        "degree": [NOT_NEGATIVE],
        "coef0": [Interval(Real, None, None, closed="neither")],
        "kernel_params": [dict, None],
        "alpha": [NOT_NEGATIVE],
        "fit_inverse_transform": ["boolean"],
        "eigen_solver": [StrOptions({"auto", "dense", "arpack", "randomized"})],
        "tol": [NOT_NEGATIVE],
        "max_iter": [Interval(Integral, 1, None, closed="left"), None],
        "iterated_power": POWER_STEPS,
        "remove_zero_eig": ["boolean"],
        "random_state": ["random_state"],
        "copy_X": ["boolean"],
        "n_jobs": [None, Integral],
    }

    def __init__(
        self,
        n_components: int | None = None,
        *,
        kernel: Any = "linear",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        alpha: float = 1.0,
        fit_inverse_transform: bool = False,
        eigen_solver: str = "auto",
        tol: float = 0,
        max_iter: int | None = None,
        iterated_power: int | str = "auto",
        remove_zero_eig: bool = False,
        random_state: Any = None,
        copy_X: bool = True,
        n_jobs: int | None = None,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_tiles"}

    @property
    def _n_features_out(self) -> int:
        return len(self.eigenvalues_)

    @fit_method
    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components of X, or of a precomputed kernel matrix."""
        x = check_features(self, X, reset=True, sparse="csr")
        require_finite(values_of(x), "X")
        n, p = x.shape
        if self.kernel == "precomputed" and self.fit_inverse_transform:
            raise ValueError("Cannot fit_inverse_transform with a precomputed kernel.")
        if self.kernel == "precomputed" and n != p:
            raise ValueError(f"With a precomputed kernel X must be a square matrix; got shape {x.shape}.")
        if self.fit_inverse_transform:
            require_memory(3 * n * n + n * p, f"fit_inverse_transform on {n} rows")
        self.X_fit_, self.gamma_ = x.copy() if self.copy_X else x, 1 / p if self.gamma is None else self.gamma
        self._kernel = self.kernel, self.gamma_, self.coef0, self.degree, self.kernel_params or {}
        self._tiles: dict[np.dtype, Tiles] = {}
        tol = self.tol or {"auto": None, "randomized": ROUGH}.get(self.eigen_solver, 0.0)
        with num_threads(threads_for_jobs(self.n_jobs)), np.errstate(over="ignore", invalid="ignore"):
            solve = self._fit_linear if self.kernel in ("linear", "cosine") else self._fit_kernel
            values, vectors = solve(min(n, self.n_components or n), tol)
            self.eigenvalues_, self.eigenvectors_ = narrowed(values, x.dtype), vectors.astype(x.dtype, copy=False)
            for name in ("dual_coef_", "X_transformed_fit_"):
                self.__dict__.pop(name, None)
            if self.fit_inverse_transform:
                self._fit_inverse()
        return self

    def _kept(self, values: np.ndarray, k: int) -> int:
        return int(np.count_nonzero(values)) if self.remove_zero_eig or self.n_components is None else k

    def _fit_linear(self, k: int, tol: float | None) -> tuple[np.ndarray, np.ndarray]:
        """The centred linear kernel has the left singular vectors of the centred rows, so it is never formed."""
        x = unit_rows(self.X_fit_, "X") if self.kernel == "cosine" else self.X_fit_
        tol = 1e-6 if tol is None else tol
        found = top_triplets(x, min(k, x.shape[1]), center=True, tol=tol, seed=self._seed(), left=True)
        self._warn_unless(found.converged)
        assert found.left is not None
        root = math.sqrt(x.shape[0])
        noise = rounding_deviations(found, found.mean, root, x.dtype)
        roots = found.values * np.logical_and.accumulate(found.values / root > noise)
        k = self._kept(roots, k)
        vectors, axes = found.left[:, :k], found.right[:k].T * (roots[:k] > 0)
        if (extra := k - vectors.shape[1]) > 0:
            require_memory(4 * len(vectors) * k, f"n_components={k} on {len(vectors)} rows")
            vectors = orthonormal(np.hstack([vectors, self._generator().standard_normal((len(vectors), extra))]))
            axes, roots = np.pad(axes, ((0, 0), (0, extra))), np.pad(roots, (0, extra))
        signs, spread = leading_signs(vectors.T), np.where(roots[:k] > 0, roots[:k], np.inf) / math.sqrt(len(vectors))
        self._coef, self._shift = (axes * signs).astype(x.dtype), found.mean
        self._far = far_columns(found.mean, axes, spread)
        return np.square(roots[:k]), vectors * signs

    def _fit_kernel(self, k: int, tol: float | None) -> tuple[np.ndarray, np.ndarray]:
        x, n = self.X_fit_, self.X_fit_.shape[0]
        # float32 serves float64 data too, if the matrix is large and its rounding stays below the residual to reach.
        share = _FLOAT32_SHARE if x.dtype == FLOAT32 else (STORED_TOL if tol is None else tol) * (n >= _LARGE)
        narrow = share > 1e-6 and suits_lanczos(n, k) and self._formula() is not None
        found = self._solve(FLOAT32, k, tol) if narrow and self._tiles_in(FLOAT32).noise < math.inf else None
        # Independent errors in the entries move an eigenvalue by about their size times the root of the order.
        if (
            found is None
            or self._tiles[FLOAT32].noise * math.sqrt(n) > min(share, _FLOAT32_SHARE) * found.pairs.values[-1]
        ):
            self._tiles.clear()
            found = self._solve(FLOAT64, k, tol)
            noise = found.noise * (2**29 if x.dtype == FLOAT32 and self.kernel == "precomputed" else 1)
        else:
            noise = 0.0
        (values, vectors, converged), means = found.pairs, found.means
        if vectors.dtype.itemsize < x.dtype.itemsize:
            vectors = orthonormal(vectors.astype(FLOAT64))
        self._warn_unless(converged, "Raise max_iter or tol.")
        if values[-1] < -max(noise, 1e-5 * values[0]):
            warnings.warn(
                f"The kernel is not positive semi-definite on X: it has the eigenvalue {values[-1]:.3g}, beside the "
                f"largest of {values[0]:.3g}. Only the components with positive eigenvalues are used.",
                PositiveSpectrumWarning,
                stacklevel=4,
            )
        values = np.where(values > max(noise / math.sqrt(n), 1e-12 * values[0]), values, 0)
        k = self._kept(values, k)
        values, vectors = values[:k], vectors[:, :k] * leading_signs(vectors.T[:k])
        # With coefficients that sum to zero, centring a row of kernel values only subtracts a constant.
        coef = vectors / np.sqrt(np.where(values > 0, values, np.inf))
        coef -= coef.mean(axis=0)
        self._coef, self._shift, self._narrow = coef, means, FLOAT32 in self._tiles
        return values, vectors

    def _solve(self, dtype: np.dtype, k: int, tol: float | None) -> KernelEigenpairs:
        x, cuts = self.X_fit_, spans(self.X_fit_.shape[0])

        def given(i: int, j: int) -> np.ndarray:
            """Of the symmetric part, which is all that variances depend on."""
            values = x[cuts[i], cuts[j]].astype(dtype) / 2 + x[cuts[j], cuts[i]].T / 2
            return values.toarray() if is_sparse(x) else values

        tile = given if self.kernel == "precomputed" else self._tiles_in(dtype).own
        return centred_eigenpairs(tile, x.shape[0], dtype, k, tol, self._generator(), self.max_iter)

    def _formula(self) -> Any:
        name, gamma, coef0, degree, _ = self._kernel
        fused = name in ("rbf", "sigmoid") or (name == "poly" and float(degree).is_integer() and degree < 1 << 31)
        return named_formula(name, gamma, coef0, int(degree) if name == "poly" else 1) if fused else None

    def _values(self, x: Any, y: Any) -> np.ndarray:
        name, gamma, coef0, degree, params = self._kernel
        params = params if callable(name) else {"gamma": gamma, "coef0": coef0, "degree": degree}
        wide = x.astype(FLOAT64, copy=False)
        return pairwise_kernels(wide, wide if y is x else y, name, filter_params=True, **params)

    def _tiles_in(self, dtype: np.dtype) -> Tiles:
        cache = self.__dict__.setdefault("_tiles", {})
        if dtype not in cache:
            x, f = as_dense_or_csr(self.X_fit_, "X_fit_"), self._formula()
            cache[dtype] = Tiles(x, self._values) if f is None else FusedTiles(x, f, dtype)
        return cache[dtype]

    def _fit_inverse(self) -> None:
        """Kernel ridge regression from the coordinates back to X."""
        x, n, z = self.X_fit_, self.X_fit_.shape[0], self._coordinates_of_fit()
        target = (x.toarray() if is_sparse(x) else x).astype(FLOAT64)
        matrix = self._values(*[_with_a_column(z)] * 2)
        matrix.flat[:: n + 1] += self.alpha
        with lapack_threads(n):
            root, failed = linalg.lapack.dpotrf(matrix.T)
            if failed or root.diagonal().min() < 1e-7 * root.diagonal().max():
                coef = linalg.lstsq(matrix, target, cond=n * np.finfo(FLOAT64).eps)[0]
            else:
                coef = linalg.cho_solve((root, False), target, check_finite=False)
        self.dual_coef_, self.X_transformed_fit_ = np.ascontiguousarray(coef), z

    def _coordinates_of_fit(self) -> np.ndarray:
        return self.eigenvectors_ * np.sqrt(self.eigenvalues_).astype(self.eigenvectors_.dtype)

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit, and return the coordinates of X, which need no further kernel values."""
        return self.fit(X)._coordinates_of_fit()

    def transform(self, X: Any) -> np.ndarray:
        """Return the coordinates of X. With a precomputed kernel, X holds its values against the training rows."""
        x = check_features(self, X, reset=False, sparse="csr")
        name, dtype = self._kernel[0], np.promote_types(x.dtype, self.eigenvectors_.dtype)
        with num_threads(threads_for_jobs(self.n_jobs)), np.errstate(over="ignore", invalid="ignore"):
            if name in ("linear", "cosine"):
                return project(unit_rows(x, "X") if name == "cosine" else x, self._shift, self._coef, self._far)
            if name == "precomputed":
                return project(x, self._shift, self._coef).astype(dtype, copy=False)
            for precision in (FLOAT32, FLOAT64)[not (self._narrow and dtype == FLOAT32) :]:
                with contextlib.suppress(OverflowError):
                    z = self._tiles_in(precision).times(x, self._coef) - np.einsum("n,nk", self._shift, self._coef)
                    if np.isfinite(z).all():
                        return z.astype(dtype, copy=False)
        raise ValueError("X is too large: its kernel values overflow float64.")

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Return the learned pre-images of the coordinates X."""
        if not hasattr(self, "dual_coef_"):
            raise NotFittedError("inverse_transform needs a fit with fit_inverse_transform=True.")
        z = self._coordinates(X)
        tiles = Tiles(_with_a_column(self._coordinates(self.X_transformed_fit_)), self._values)
        with num_threads(threads_for_jobs(self.n_jobs)):
            points = tiles.times(_with_a_column(z), self.dual_coef_)
        return points.astype(np.promote_types(z.dtype, self.eigenvectors_.dtype), copy=False)


def _with_a_column(z: Any) -> Any:
    return z if z.shape[1] else np.zeros((z.shape[0], 1))
