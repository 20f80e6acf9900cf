"""Matrices so small that one call of LAPACK, in float64, costs less than choosing a route would.

Each function returns None unless the matrix is small and so well conditioned that this call keeps all the digits.
BLAS uses no threads at these sizes.
"""

from typing import Any

import numpy as np
from scipy.linalg import lapack

_CELLS = 4096
_SPREAD = 1e3  # the largest ratio of singular values
_CONDITION = 100  # for least squares, whose error can grow as its square


def _suits(x: Any) -> bool:
    return type(x) is np.ndarray and x.size <= _CELLS and 1e-15 < float(np.abs(x).max()) < 1e15


def small_svd(x: Any, k: int, vectors: bool = True) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """U, s and V' for the `k` largest singular values."""
    if not _suits(x):
        return None
    u, s, vt, failed = lapack.dgesdd(x, vectors, False)
    return None if failed or s[0] > _SPREAD * s[k - 1] else (u[:, :k], s[:k], vt[:k])


def small_least_squares(x: Any, y: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The coefficients, a column a target, and the sums of squared errors, for a tall X and a matrix Y."""
    n, p = x.shape
    if n < p or y.size > _CELLS or not (_suits(x) and _suits(y)):
        return None
    r, z, failed = lapack.dgels(x, y)
    if failed or not lapack.dtrcon(r[:p])[0] > 1 / _CONDITION:
        return None
    return z[:p], np.einsum("nk,nk->k", z[p:], z[p:])
