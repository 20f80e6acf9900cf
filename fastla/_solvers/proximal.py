"""Logistic regression with an L1 term, by proximal Newton steps.

A step minimises the quadratic model of the smooth part plus ``l1 |coef|_1``, over the columns that have a non-zero
coefficient or a slope above l1. That is a lasso on the Hessian, which coordinate descent solves exactly. Where the
Hessian would be too large, accelerated proximal gradient steps need only products with it.
"""

import copy
import math
from typing import Any

import numpy as np

from fastla._checks import FLOAT64
from fastla._solvers.conjugate_gradient import inner
from fastla._solvers.descent_sources import Products
from fastla._solvers.design import Design, column_statistics
from fastla._solvers.elastic_net import Descent
from fastla._solvers.logistic import LARGEST_DIRECT, Newton, Point

_FIRST_COLUMNS = 100  # that may join in one step, or as many as there are already
_MOST_EPOCHS = 1000
_MOST_PRODUCTS = 500
_MOST_TRIALS = 40
_LEAST_SPREAD = 1e-3  # the share of the metric's diagonal that is never left to the means
_DAMPING = 1e-11  # of the Hessian's diagonal, so that rounding in the gradient cannot run along a flat direction
_CHEAP_PRODUCTS = 150  # with the Hessian, that forming and solving it may cost


class _Metric:
    """M = diag(d) + u u', which stands in for each class's Hessian: the columns' spreads, and their means."""

    def __init__(self, d: np.ndarray, u: np.ndarray) -> None:
        self.d, self.u, self.rate = d, u, np.where(d > 0, 1 / d, 0)
        self.along = self.rate * u
        self.gains = self.along * u

    def times(self, v: np.ndarray) -> np.ndarray:
        return v * self.d + (v @ self.u)[:, None] * self.u

    def minimum(self, start: np.ndarray, pull: np.ndarray, l1: np.ndarray) -> np.ndarray:
        """For each row, the b that minimises ``v'M v / 2 - pull'v + l1'|b|``, with v = b - start.

        Given t = u'v, it is a soft threshold. t - u'v rises with t, piecewise linearly, and Newton's method finds its
        zero, within a bracket.
        """
        free, cut, out = start + self.rate * pull, self.rate * l1, np.empty_like(start)
        for row, origin, b in zip(free, start, out, strict=True):
            t, low, high, first = 0.0, -math.inf, math.inf, 0.0
            for _ in range(_MOST_TRIALS):
                moved = row - t * self.along
                np.subtract(moved, np.minimum(np.maximum(moved, -cut), cut), out=b)
                miss = t - float((b - origin) @ self.u)
                if not abs(miss) > 1e-6 * (first := first or abs(miss)):
                    break
                low, high = (max(low, t - miss), t) if miss > 0 else (t, min(high, t - miss))
                t -= miss / (1 + float(self.gains @ (b != 0)))
                t = t if low <= t <= high else (low + high) / 2
        return out


class ProximalNewton(Newton):
    """`Newton` for the objective plus ``l1 |coef|_1``."""

    least_tol = 1e-9

    def __init__(self, *problem: Any, l1: float) -> None:
        super().__init__(*problem)
        self.l1, self.dtype = np.append(np.full(len(self.ridge) - 1, l1), 0), FLOAT64
        self.bound = 1.0  # on the Hessian, in units of `_metric`

    def penalty(self, theta: np.ndarray) -> float:
        return super().penalty(theta) + float((self.l1 * np.abs(theta)).sum())

    def gain(self, point: Point, step: np.ndarray) -> float:
        theta, signs = point.theta, np.sign(point.theta)
        growth = np.where(signs * (theta + step) > 0, signs * step, np.abs(theta + step) - np.abs(theta))
        return float((point.descent * step - self.l1 * growth).sum())

    def centred(self, theta: np.ndarray) -> np.ndarray:
        return np.c_[theta[:, :-1], super().centred(theta)[:, -1]]

    def step(self, point: Point, decrement: float) -> np.ndarray:
        used = np.count_nonzero(point.theta[:, :-1], axis=0) > 0
        excess = (np.abs(point.descent) - self.l1).max(axis=0)[:-1]
        waiting = np.flatnonzero(~used & (excess > 0))
        best = np.argsort(-excess[waiting] / np.sqrt(self.variance[waiting]), kind="stable")
        room = max(_FIRST_COLUMNS, int(used.sum())) if decrement > 1e-2 else len(best)
        used[waiting[best[:room]]], self.complete = True, room >= len(best)
        used[0] |= not used.any()
        kept, step = np.append(used, True), np.zeros_like(point.theta)
        part, (n, m) = self._on_columns(used), (len(self.w), int(kept.sum()))
        local = point._replace(theta=point.theta[:, kept], descent=point.descent[:, kept])
        # Sparse columns overlap little, so gradient steps on them soon converge and are tried earlier.
        forming, solving = (4, 2) if part.design.sparse else (32, 50)
        cost = self.k**2 * part.design.cells**2 / n / forming + (self.k * m) ** 3 / solving
        cheap = self.direct or cost < _CHEAP_PRODUCTS * (self.k * part.design.cells + 1e5)
        if self.k * m <= LARGEST_DIRECT and cheap:
            step[:, kept] = part._by_descent(local)
        else:
            step[:, kept], settled = part._by_gradients(local, min(0.1, math.sqrt(decrement)))
            self.direct, self.bound, self.complete = not settled, part.bound, self.complete and settled
            if self.k > 1:
                step[:, :-1] = self._levelled((point.theta + step)[:, :-1]) - point.theta[:, :-1]
        return step

    def _levelled(self, coef: np.ndarray) -> np.ndarray:
        """`coef` less the amount, in each column, that leaves the least penalty.

        The loss is flat where all classes move together, so gradient steps would creep that way. The best amount is the
        median of the coefficients and of the points where the penalty would be least, given how many lie below.
        """
        (k, p), ridge = coef.shape, self.ridge[0]
        pulls = np.arange(-k, k + 1, 2)[:, None] * self.l1[0] / k
        least = coef.mean(axis=0) + pulls / ridge if ridge else np.where(pulls, pulls * np.inf, np.zeros(p))
        return coef - np.sort(np.vstack([coef, least]), axis=0)[k]

    def _on_columns(self, used: np.ndarray) -> "ProximalNewton":
        """The same problem with the other coefficients at zero."""
        part, kept = copy.copy(self), np.append(used, True)
        if not used.all():
            part.ridge, part.l1, part.live = self.ridge[kept], self.l1[kept], self.live[kept]
            part.variance = self.variance[used]
            part.design = Design(self.x[:, np.flatnonzero(used)], self.shift[used], part.variance)
        return part

    def _by_descent(self, point: Point) -> np.ndarray:
        hessian, theta, descent = self.hessian(point), point.theta.ravel(), point.descent.ravel()
        hessian.flat[:: len(theta) + 1] *= 1 + _DAMPING
        start = descent + hessian @ theta
        lasso = Products(hessian, start, inner(theta, start + descent) + 2 * point.objective)
        solver = Descent(lasso, np.tile(self.l1 > 0, self.k).astype(FLOAT64), False, theta)
        solver.solve(self.l1[0], 0.0, 1e-13, _MOST_EPOCHS)
        return (solver.coef - theta).reshape(self.k, -1)

    def _metric(self, point: Point) -> "_Metric":
        """Without an intercept the columns are not centred, and their means make one direction very stiff."""
        d, u = self.diagonal(point) * self.live, np.zeros(len(self.ridge))
        if not self.intercept:
            u[:-1] = column_statistics(self.design.x, self.w, True)[0] * math.sqrt(self._mean_curvature(point).sum())
            u = np.clip(u, -np.sqrt(d), np.sqrt(d))
            d = np.maximum(d - u * u, _LEAST_SPREAD * d)
        return _Metric(d, u)

    def _by_gradients(self, point: Point, forcing: float) -> tuple[np.ndarray, bool]:
        """The step, and whether the model's proximal gradient fell by the factor `forcing`."""
        metric = self._metric(point)
        step = image = ahead = ahead_image = np.zeros_like(point.theta)
        first, run, self.bound = 0.0, 0, self.bound / 2
        for _ in range(_MOST_PRODUCTS):
            pull, l1 = (point.descent - ahead_image) / self.bound, self.l1 / self.bound
            new = metric.minimum(point.theta + ahead, pull, l1) - point.theta
            move, new_image = new - ahead, self.times(point, False, new)
            size = inner(move, scaled := metric.times(move)) * self.bound
            if inner(move, new_image - ahead_image) > size:
                self.bound *= 2
                continue
            first = first or size * self.bound
            if size * self.bound <= max(forcing**2 * first, self.least_tol**2 / 100):
                return new, True
            run = 0 if inner(scaled, new - step) < 0 else run + 1
            reach = run / (run + 3)
            ahead, ahead_image = new + reach * (new - step), new_image + reach * (new_image - image)
            step, image = new, new_image
        return step, False
