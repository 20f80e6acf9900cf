"""Whether a matrix or a kernel is positive semi-definite."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastla._checks import FLOAT64, as_matrix, as_number, is_sparse, require_finite
from fastla.pairwise._evaluate import check_pair
from fastla.pairwise._kernels import pairwise_kernels


@dataclass(frozen=True)
class MercerResult:
    """The verdict of `check_mercer`. It is true if the matrix is symmetric positive semi-definite.

    Attributes
    ----------
    is_psd : bool
        Symmetric, and no eigenvalue below ``-tolerance``.
    is_symmetric : bool
    min_eigenvalue : float
        Of the symmetric part.
    tolerance : float
    """

    is_psd: bool
    is_symmetric: bool
    min_eigenvalue: float
    tolerance: float

    def __bool__(self) -> bool:
        return self.is_psd


def check_mercer(
    X: Any, kernel: str | Callable[..., Any] = "precomputed", *, tol: float | None = None, **params: Any
) -> MercerResult:
    """Say whether a Gram matrix, or a kernel on a sample, is symmetric positive semi-definite within rounding.

    A failure proves that the kernel is not a Mercer kernel; a pass speaks for this sample only.

    Parameters
    ----------
    X : array-like or sparse matrix
        The square Gram matrix if `kernel` is "precomputed", and otherwise the sample, one row a point.
    kernel : str or callable, default="precomputed"
        A name that `pairwise_kernels` takes, or a function ``kernel(X, X, **params)`` that returns the matrix.
    tol : float, optional
        The relative error to allow in the entries. By default, 32 roundings in the matrix's dtype (one in float16).
    **params
        For the kernel.

    Returns
    -------
    MercerResult
    """
    name = "X" if kernel == "precomputed" else "The kernel's matrix"
    if callable(kernel):
        matrix = kernel(X, X, **params)
    elif kernel != "precomputed":
        matrix = pairwise_kernels(check_pair(X, None)[0].astype(FLOAT64, copy=False), metric=kernel, **params)
    elif params:
        raise ValueError(f"{', '.join(params)} given, but no kernel to pass it to.")
    else:
        matrix = X
    half = getattr(matrix, "dtype", None) == np.float16
    matrix = as_matrix(check_pair(matrix, None)[0].toarray() if is_sparse(matrix) else matrix, name)
    require_finite(matrix, name)
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{name} must be square; got shape {matrix.shape}. To test a sample, name a kernel.")
    relative = (
        float(np.finfo(np.float16).eps if half else 32 * np.finfo(matrix.dtype).eps)
        if tol is None
        else as_number(tol, "tol", 0)
    )
    peak = float(np.abs(matrix).max()) or 1.0
    unit = np.divide(matrix, peak, dtype=FLOAT64)
    symmetric = bool(np.abs(unit - unit.T).max() <= relative)
    # An error of `relative` in each entry moves an eigenvalue by at most that share of the Frobenius norm.
    tolerance = peak * relative * float(np.linalg.norm(unit))
    smallest = peak * float(np.linalg.eigvalsh(unit + unit.T)[0] / 2)
    return MercerResult(symmetric and smallest >= -tolerance, symmetric, smallest, tolerance)
