"""The preconditioned conjugate gradient method."""

from collections.abc import Callable

import numpy as np

Operator = Callable[[np.ndarray], np.ndarray]


def inner(a: np.ndarray, b: np.ndarray) -> float:
    """The sum of ``a * b``, without BLAS and its threads."""
    return float(np.einsum("i,i", a.ravel(), b.ravel()))


def conjugate_gradient(
    apply: Operator,
    b: np.ndarray,
    precondition: Operator,
    tol: float,
    max_iter: int,
    metric: np.ndarray | None = None,
    paced: bool = False,
) -> tuple[np.ndarray, int, float]:
    """Solve A x = b for a positive semidefinite A: x, the iterations, and the norm of the residual over that of b.

    The norm is that of the preconditioner, or the diagonal one with the weights `metric`. If `paced`, the
    iteration also stops once it is too slow to reach `tol` in `max_iter`.
    """
    x, r = np.zeros_like(b), b.copy()
    direction, last, first, iteration = x, np.inf, 0.0, 0
    while True:
        z = precondition(r)
        rho = inner(r, z)
        square = rho if metric is None else inner(r, r * metric)
        first = first or square
        if square <= tol * tol * first or iteration == max_iter:
            break
        if paced and 8 * iteration > max_iter and square > first * tol ** (2 * iteration / max_iter):
            break
        direction = z + rho / last * direction
        image = apply(direction)
        if not (curvature := inner(direction, image)) > 0:
            break
        x += rho / curvature * direction
        r -= rho / curvature * image
        last, iteration = rho, iteration + 1
    return x, iteration, float(np.sqrt(max(square, 0) / first)) if first else 0.0
