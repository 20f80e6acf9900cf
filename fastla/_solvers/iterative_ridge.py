"""Least squares and ridge regression on a large sparse X, by conjugate gradient on the normal equations."""

import math
from functools import partial
from typing import Any

import numpy as np

from fastla._solvers.conjugate_gradient import conjugate_gradient, inner
from fastla._solvers.regression import Regression

_LENIENCE = 100  # times the relative gradient: the relative error that may be left in the coefficients
# The updated gradient drifts from the true one. Each such factor of a column's squares over the usual earns a restart.
_DRIFTS, _MOST_RESTARTS = 1e7, 3


def ridge_by_iteration(
    data: Regression, alpha: float, which: Any, tol: float, max_iter: int, paced: bool
) -> tuple[np.ndarray, int, float]:
    """The coefficients of the targets `which`, the most iterations, and the relative gradient if it is above `tol`."""
    design, zeros = data.design, np.zeros((1, len(data.y)))
    squares = data.columns[1] * data.weight + alpha
    metric = np.where(data.columns[1] > 0, 1 / squares, 0)
    # Only columns of extreme norm are scaled: that keeps the cluster of eigenvalues at alpha, and the least norm.
    typical, band = np.median(squares[metric > 0]) if metric.any() else 1, 1e2 if alpha else 1e6
    precondition = partial(np.multiply, np.clip(squares, typical / band, typical * band) * metric)
    capped = np.where(metric > 0, np.minimum(squares, typical), 1)

    # The gradient hides what a huge entry dwarfs, in its own column and in the others.
    goal = max(tol * min(1, 1e6 * typical / (squares.max() or 1)), min(tol, 1e-13))

    def doubt(coef: np.ndarray, slope: np.ndarray) -> float:
        """Columns that share a huge row differ no more than usual ones do, which `metric` would hide."""
        error = math.sqrt(np.divide(inner(slope, slope / capped), inner(coef, coef * capped)))
        return error / _LENIENCE * goal / tol

    def descent(y: np.ndarray, coef: np.ndarray) -> np.ndarray:
        return design.residual(coef, zeros[0, :1], y, data.weights).slope - alpha * coef

    solve = partial(
        conjugate_gradient, lambda v: -descent(zeros, v), precondition=precondition, tol=goal, metric=metric
    )
    runs = []
    for y in data.targets[which, None]:
        b = design.backward(y if data.weights is None else y * data.weights).slope
        coef, count, left = solve(b, max_iter=max_iter, doubt=doubt, paced=paced)
        for _ in range(int(min(math.log(max(squares.max() / typical, 1), _DRIFTS), _MOST_RESTARTS))):
            if not left <= goal:
                break
            change, more, left = solve(descent(y, coef), max_iter=max_iter - count, doubt=doubt, paced=paced)
            coef, count = coef + change, count + more
        runs.append((coef, count, left))
    coefs, counts, lefts = zip(*runs, strict=True)
    worst = float(np.max(lefts))
    return np.vstack(coefs), max(counts), 0.0 if worst <= goal else worst
