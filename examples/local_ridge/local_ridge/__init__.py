"""Locally weighted regression: a small ridge fit around each query, in one compiled loop."""

import numba
import numpy as np

from fastla.kernels import cholesky_solve, gram_matrix, rbf_block


@numba.njit(cache=True, nogil=True)
def predict(X: np.ndarray, y: np.ndarray, queries: np.ndarray, gamma: float, alpha: float) -> np.ndarray:
    """At each query q, the intercept of a ridge fit of y on X - q with the weights ``exp(-gamma |x - q|^2)``.

    The arrays are float64. The answer is NaN for a query so far away that every weight is zero.
    """
    n, p = X.shape
    if len(y) != n:
        raise ValueError("y must have an element for each row of X.")
    out, rows = np.full(len(queries), np.nan), np.empty((n, p + 2))
    for q in range(len(queries)):
        roots = rbf_block(queries[q : q + 1], X, gamma / 2)[0]
        for i in range(n):
            for j in range(p):
                rows[i, j] = roots[i] * (X[i, j] - queries[q, j])
            rows[i, p], rows[i, p + 1] = roots[i], roots[i] * y[i]
        gram = gram_matrix(rows)  # its last row is the right-hand side
        for j in range(p):
            gram[j, j] += alpha
        if gram[p, p] > 0:
            out[q] = cholesky_solve(gram[:-1, :-1], gram[-1, :-1])[p]
    return out
