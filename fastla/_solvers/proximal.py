"""Logistic regression with an L1 term, by proximal Newton steps.

A step minimises the quadratic model of the smooth part plus ``l1 |coef|_1``, over the columns that have a non-zero
coefficient or a slope above l1. That is a lasso on the Hessian, which coordinate descent solves exactly. Where the
Hessian would be too large, descent runs on the columns of a sparse X, and otherwise accelerated proximal gradient
steps need only products with it.
"""

import copy
import math
from typing import Any

import numpy as np
from scipy import special

from fastla._checks import FLOAT64
from fastla._solvers.conjugate_gradient import inner
from fastla._solvers.curved_descent import ShuffledColumns, step_by_coordinates
from fastla._solvers.descent_sources import Products
from fastla._solvers.design import Design, column_statistics
from fastla._solvers.elastic_net import Descent
from fastla._solvers.lazy import lazy
from fastla._solvers.logistic import LARGEST_DIRECT, Newton, Point
from fastla._solvers.moments import nearly_dense
from fastla.kernels.coordinates import Terms

_FIRST_COLUMNS = 100  # that may join in one step, or as many as there are already
_MOST_EPOCHS = 1000
_MOST_PRODUCTS = 500
_MOST_TRIALS = 40
_LEAST_SPREAD = 1e-3  # the share of the metric's diagonal that is never left to the means
_DAMPING = 1e-11  # of the Hessian's diagonal, so that rounding in the gradient cannot run along a flat direction
_CHEAP_PRODUCTS = 150  # with the Hessian, that forming and solving it may cost
_CHEAP_EPOCHS = 6  # or these of descent on sparse columns
_NO_PULL = 1e-5  # a slope of the mean loss, over the usual size of an entry
_LEVEL = 0.9  # a column is nearly constant if its mean is this share of its mean square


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
        self._shuffled: tuple[Design, ShuffledColumns] | None = None
        # Nearly constant columns are nearly parallel unless they are centred, and descent would zigzag between them.
        self.descends = self.design.sparse and not nearly_dense(self.x)
        if self.descends and not self.intercept:
            self.descends = int(np.count_nonzero(np.square(self.w @ self.x) > _LEVEL * self.variance)) < 2

    def penalty(self, theta: np.ndarray) -> float:
        return super().penalty(theta) + float((self.l1 * np.abs(theta)).sum())

    def gain(self, point: Point, step: np.ndarray) -> float:
        theta, signs = point.theta, np.sign(point.theta)
        growth = np.where(signs * (theta + step) > 0, signs * step, np.abs(theta + step) - np.abs(theta))
        return float((point.descent * step - self.l1 * growth).sum())

    def centred(self, theta: np.ndarray) -> np.ndarray:
        return np.c_[theta[:, :-1], super().centred(theta)[:, -1]]

    def past_tail(self, point: Point, step: np.ndarray) -> Point | None:
        """The rows of rare columns lose their curvature at most steps, but without outliers they can hide little.

        Such rows' scores move by 1/5 or more, so the pull that they hide is at most 5 decrement^2 times an entry.
        """
        if self.descends and self.x.nnz:
            sizes = np.abs(self.x.data)
            hidden = 5 * self.gain(point, step) * float(sizes.max())
            if hidden < min(self.l1[0] / 10, _NO_PULL * float(np.median(sizes[:: len(sizes) // 1000 + 1]))):
                return None
        return super().past_tail(point, step)

    def step(self, point: Point, decrement: float) -> np.ndarray:
        used = np.count_nonzero(point.theta[:, :-1], axis=0) > 0
        excess = (np.abs(point.descent) - self.l1).max(axis=0)[:-1]
        waiting = np.flatnonzero(~used & (excess > 0))
        if self.descends and (cost := self._hessian_cost(used | (excess > 0))) > _CHEAP_EPOCHS:
            step, settled = self._by_coordinates(point, decrement, 2 * cost)
            if settled or cost == math.inf:
                self.complete = True
                return self._inexact(point, step, settled)
            self.direct = True
        best = np.argsort(-excess[waiting] / np.sqrt(self.variance[waiting]), kind="stable")
        room = max(_FIRST_COLUMNS, int(used.sum())) if decrement > 1e-2 else len(best)
        used[waiting[best[:room]]], self.complete = True, room >= len(best)
        used[0] |= not used.any()
        kept, step, part = np.append(used, True), np.zeros_like(point.theta), self._on_columns(used)
        local = point._replace(theta=point.theta[:, kept], descent=point.descent[:, kept])
        if self._hessian_cost(used) < _CHEAP_PRODUCTS:
            step[:, kept] = part._by_descent(local)
            return step
        step[:, kept], settled = part._by_gradients(local, min(0.1, math.sqrt(decrement)))
        self.bound = part.bound
        return self._inexact(point, step, settled)

    @lazy
    def _entries(self) -> np.ndarray:
        """Of each column."""
        n, p = self.x.shape
        return np.bincount(self.x.indices, minlength=p) if self.design.sparse else np.full(p, n)

    def _hessian_cost(self, used: np.ndarray) -> float:
        """Of forming and solving it, in products with it or in epochs of descent. Infinite if it is too large."""
        if (order := self.k * (int(used.sum()) + 1)) > LARGEST_DIRECT:
            return math.inf
        # Sparse columns overlap little, so iterations on them soon converge and are tried earlier.
        forming, solving = (4, 2) if self.design.sparse else (32, 50)
        cells = self.k * float(self._entries[used].sum())
        each = 10 * (cells + 1e4 * self.k) if self.descends else cells + 1e5
        return 0.0 if self.direct else (cells**2 / len(self.w) / forming + order**3 / solving) / each

    def _inexact(self, point: Point, step: np.ndarray, settled: bool) -> np.ndarray:
        """Finish a step that an iteration made. If that did not settle, the next will use the Hessian if it can."""
        self.direct, self.complete = not settled, self.complete and settled
        if self.k > 1:
            step[:, :-1] = self._levelled((point.theta + step)[:, :-1]) - point.theta[:, :-1]
        return step

    def _by_coordinates(self, point: Point, decrement: float, epochs: float) -> tuple[np.ndarray, bool]:
        if self._shuffled is None or self._shuffled[0] is not self.design:  # which `past_tail` may centre anew
            self._shuffled = self.design, ShuffledColumns.of(self.design)
        terms = Terms(self.l1[0], self.ridge[0], False, 0.0)
        # A row that is badly wrong has a pull but next to no curvature, and would throw its rare columns far out.
        if self.k == 1:
            errors = special.expit(-self.codes * self.design.forward(point.theta[:, :-1], point.theta[:, -1]))
        else:
            errors = point.curvature.copy()
            errors.ravel()[self.own] = 1 - errors.ravel()[self.own]
        floor = min(decrement, 0.25) * self.w * errors
        return step_by_coordinates(self._shuffled[1], point, self.w, floor, terms, self.intercept, self.goal**2, epochs)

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
        weights, d, u = self._mean_curvature(point), self.diagonal(point), np.zeros(len(self.ridge))
        if (total := weights.sum()) > 0:
            mean, variance = column_statistics(self.design.x, weights, True)
            mean = (mean - self.design.shift) * math.sqrt(total)
            d[:-1] = np.maximum(variance * total + mean * mean + self.ridge[:-1], _LEAST_SPREAD**2 * d[:-1])
            u[:-1] = mean * (not self.intercept)
        return _Metric(np.maximum(d - u * u, _LEAST_SPREAD * d) * self.live, u * self.live)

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
