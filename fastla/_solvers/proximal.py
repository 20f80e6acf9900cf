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
from fastla._solvers.design import Design
from fastla._solvers.elastic_net import Descent
from fastla._solvers.logistic import LARGEST_DIRECT, Newton, Point

_FIRST_COLUMNS = 100  # that may join in one step, or as many as there are already
_MOST_EPOCHS = 1000
_MOST_PRODUCTS = 500
_DAMPING = 1e-11  # of the Hessian's diagonal, so that rounding in the gradient cannot run along a flat direction
_CHEAP_PRODUCTS = 150  # with the Hessian, that forming and solving it may cost


class ProximalNewton(Newton):
    """`Newton` for the objective plus ``l1 |coef|_1``."""

    least_tol = 1e-9

    def __init__(self, *problem: Any, l1: float) -> None:
        super().__init__(*problem)
        self.l1, self.dtype = np.append(np.full(len(self.ridge) - 1, l1), 0), FLOAT64
        self.bound = 1.0  # on the Hessian, in units of its estimated diagonal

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
        cost = self.k**2 * part.design.cells**2 / n / (4 if part.design.sparse else 32) + (self.k * m) ** 3 / 50
        cheap = self.direct or cost < _CHEAP_PRODUCTS * (self.k * part.design.cells + 1e5)
        if self.k * m <= LARGEST_DIRECT and cheap:
            step[:, kept] = part._by_descent(local)
        else:
            step[:, kept], settled = part._by_gradients(local, min(0.1, math.sqrt(decrement)))
            self.direct, self.bound, self.complete = not settled, part.bound, self.complete and settled
        return step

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

    def _by_gradients(self, point: Point, forcing: float) -> tuple[np.ndarray, bool]:
        """The step, and whether the model's proximal gradient fell by the factor `forcing`."""
        scale = self.diagonal(point)
        step = image = ahead = ahead_image = np.zeros_like(point.theta)
        first, run, self.bound = 0.0, 0, self.bound / 2
        for _ in range(_MOST_PRODUCTS):
            rate = np.where(self.live & (scale > 0), 1 / (self.bound * scale), 0)
            free = point.theta + ahead + rate * (point.descent - ahead_image)
            new = free - np.clip(free, -rate * self.l1, rate * self.l1) - point.theta
            move, new_image = new - ahead, self.times(point, False, new)
            size = inner(move, move * scale) * self.bound
            if inner(move, new_image - ahead_image) > size:
                self.bound *= 2
                continue
            first = first or size * self.bound
            if size * self.bound <= max(forcing**2 * first, self.least_tol**2 / 100):
                return new, True
            run = 0 if inner(move * scale, new - step) < 0 else run + 1
            reach = run / (run + 3)
            ahead, ahead_image = new + reach * (new - step), new_image + reach * (new_image - image)
            step, image = new, new_image
        return step, False
