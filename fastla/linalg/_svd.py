"""The truncated singular value decomposition."""

import numbers
import warnings
from typing import Any

import numpy as np

from fastla._checks import as_dense_or_csr, as_number, require_memory
from fastla._solvers.small import small_svd
from fastla._solvers.svd import leading_signs, top_triplets


def svd(
    X: Any, k: int | None = None, *, tol: float | None = None, random_state: Any = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute the `k` largest singular values of X and their vectors.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (m, n)
        A sparse X is never made dense.
    k : int, optional
        From 1 to ``min(m, n)``, which is the default.
    tol : float, optional
        The residual ``|X'X v - s^2 v| / s^2`` at which an iteration may stop; 0 asks for working precision. The
        default captures the sum of the `k` squared values to 1e-4 or better.
    random_state : int, Generator or RandomState, optional
        For the start of an iteration. The default is a fixed seed.

    Returns
    -------
    U : ndarray of shape (m, k)
    s : ndarray of shape (k,)
        Descending.
    Vt : ndarray of shape (k, n)
        The entry of each row that is largest in size is positive. All three are float32 for float32 input, and
        float64 otherwise.
    """
    x = as_dense_or_csr(X, "X")
    k = min(x.shape) if k is None else k
    if not isinstance(k, (int, numbers.Integral)) or isinstance(k, bool) or not 1 <= int(k) <= min(x.shape):
        raise ValueError(f"k must be an integer from 1 to min(X.shape) = {min(x.shape)}; got {k!r}.")
    require_memory(int(k) * sum(x.shape) * x.dtype.itemsize // 4, f"The singular vectors for k={k}, with workspace,")
    tol = None if tol is None else as_number(tol, "tol", 0)
    try:
        rng = 0 if random_state is None else np.random.default_rng(random_state)
    except (TypeError, ValueError) as error:
        raise ValueError(f"random_state must be a seed or a random generator; got {random_state!r}.") from error
    if small := small_svd(x, int(k)):
        u, s, vt = small
        signs = leading_signs(vt := vt.astype(x.dtype, copy=False))
        u, vt = np.multiply(u, signs, dtype=x.dtype, order="C"), np.multiply(vt, signs[:, None], order="C")
        return u, s.astype(x.dtype), vt
    with np.errstate(over="ignore"):
        found = top_triplets(x, int(k), tol=tol, seed=rng, left=True)
    if not found.values[0] <= float(np.finfo(x.dtype).max):
        raise ValueError(f"X is too large: its largest singular value overflows {x.dtype}.")
    if not found.converged:
        warnings.warn("svd stopped before its residual reached tol.", RuntimeWarning, stacklevel=2)
    assert found.left is not None
    return found.left, found.values.astype(x.dtype), found.right
