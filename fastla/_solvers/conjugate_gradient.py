"""The preconditioned conjugate gradient method."""

import math
from collections.abc import Callable

import numpy as np

Operator = Callable[[np.ndarray], np.ndarray]
UNTHREADED_SIZE = 9000  # BLAS uses one thread for a product with a vector up to this many terms


def inner(a: np.ndarray, b: np.ndarray) -> float:
    """The sum of ``a * b``, without the threads of BLAS."""
    return float(np.vdot(a, b) if a.size <= UNTHREADED_SIZE else np.einsum("i,i", a.ravel(), b.ravel()))


def combination(v: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """``v @ rows``, without the threads of BLAS."""
    return v @ rows if rows.size <= UNTHREADED_SIZE else np.einsum("p,pk->k", v, rows)


def conjugate_gradient(
    apply: Operator,
    b: np.ndarray,
    precondition: Operator,
    tol: float,
    max_iter: int,
    doubt: Callable[[np.ndarray, np.ndarray], float] | None = None,
    metric: np.ndarray | None = None,
    paced: bool = False,
) -> tuple[np.ndarray, int, float]:
    """Solve A x = b for a positive semidefinite A: x, the iterations, and the norm of the residual over that of b.

    The norm is that of the preconditioner, or the diagonal one with the weights `metric`. If ``doubt(x, residual)``
    is larger, it counts instead. If `paced`, the iteration also stops once it is too slow to reach `tol` in `max_iter`.
    """
    x, r = np.zeros_like(b), b.copy()
    direction, last, first, iteration = x, np.inf, 0.0, 0
    while True:
        z = precondition(r)
        rho = inner(r, z)
        square = rho if metric is None else inner(r, r * metric)
        first = first or square
        left = math.sqrt(max(square, 0) / first) if first else 0.0
        slow = paced and 8 * iteration > max_iter and left > tol ** (iteration / max_iter)
        if doubt and 0 < left <= tol:
            left = max(left, doubt(x, r))
        if left <= tol or iteration == max_iter or slow:
            break
        direction = z + rho / last * direction
        image = apply(direction)
        if not (curvature := inner(direction, image)) > 0:
            break
        x += rho / curvature * direction
        r -= rho / curvature * image
        last, iteration = rho, iteration + 1
    return x, iteration, left
