"""Logistic regression by Newton's method: minimise sum of w loss(y, X coef + intercept) + alpha |coef|^2 / 2.

The weights sum to 1. The parameters are a matrix with a row for each class, or one for two classes: the coefficients
and then the intercept of the centred X. The test for stopping is the Newton decrement sqrt(g' H^-1 g), which no change
of the columns' scales or origins affects; half its square estimates how far the objective is above its minimum.
That estimate holds only while the rows keep their curvature, so the last step must also leave that as it is.
"""

from collections.abc import Callable
from functools import partial
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from fastla._checks import FLOAT32, FLOAT64, require_memory, require_squares
from fastla._runtime.team import launch, threads_for
from fastla._solvers.conjugate_gradient import Operator, conjugate_gradient, inner
from fastla._solvers.design import Design, Gradient, column_statistics
from fastla._solvers.lazy import lazy
from fastla._solvers.products import gram_matrix
from fastla._solvers.roots import cholesky_root
from fastla._solvers.triangles import lapack_threads
from fastla.kernels.softmax import SPAN, multinomial_loss, times_curvature

_DIRECT = 300  # the most parameters for which Newton steps are by Cholesky from the start
LARGEST_DIRECT = 2500  # the order of the largest matrix that is ever factorised
_MOST_PRODUCTS = 250  # of conjugate gradient, in one Newton step
_CONTRACTION = 0.6  # of the decrement in a step, without which an old Hessian is replaced
_ROUGH_CONDITION = 3e7  # up to which a Hessian from float32 products serves
_ROUGH_PRODUCTS = 1 << 23  # below this many, float32 saves no time
_FEW_PRODUCTS = 1 << 18  # in a Gram matrix, below which one of all the classes together is quicker than one a pair
_NEAR, _EXACT = 1e-4, 1e-10  # the decrements between which a step is checked for rows that lose their curvature


class LogisticFit(NamedTuple):
    coef: np.ndarray
    intercept: np.ndarray
    iterations: int
    decrement: float
    tol: float  # that asked for, or the least that can be met
    cut_short: bool  # whether the steps ran out on one whose decrement does not count


class Point(NamedTuple):
    theta: np.ndarray
    objective: float
    descent: np.ndarray  # minus the gradient
    curvature: np.ndarray  # in one row, the weighted second derivative of the loss; in several, the probabilities


class Newton:
    """The problem for dense or CSR `x` and `labels` from 0 up, and its steps."""

    least_tol = 1e-12  # rounding hides a smaller decrement
    goal = 0.0  # the decrement at which the fit may end
    complete = True  # whether the last step was good enough for its decrement to count

    def __init__(self, x: Any, labels: np.ndarray, classes: int, w: np.ndarray, alpha: float, intercept: bool) -> None:
        self.shift, self.variance = column_statistics(x, w, intercept)
        require_squares(self.variance.max(), lambda: x, "X")
        self.design, self.w, self.intercept = Design(x, self.shift, self.variance), w, intercept
        # No row of positive weight is further from the centre than this, in any column.
        self.x, self.reach = x, np.sqrt(self.variance / np.min(w, where=w > 0, initial=1))
        self.k, (n, p), self.totals = classes if classes > 2 else 1, x.shape, np.bincount(labels, w, classes)
        require_memory(self.k * (5 * n + 8 * p), f"Logistic regression for {classes} classes")
        self.ridge = np.append(np.full(p, alpha), 0)
        self.live = np.append(self.variance > 0, intercept)
        self.labels, self.codes = labels, labels.astype(FLOAT64) if classes > 2 else 2.0 * labels[None] - 1
        self.dtype = FLOAT32 if n * p * p > _ROUGH_PRODUCTS and not self.design.sparse else FLOAT64
        self.direct = self.k * p <= _DIRECT and (n > p or p <= _DIRECT // 4)
        self.zeros = np.zeros((1, n))
        self.precondition: Operator | None = None
        self.costly = self.k * n * p * p > _ROUGH_PRODUCTS
        self.visited: list[Point] = []  # since the last Hessian
        self.products = 0  # with the Hessian, since the preconditioner was made

    @lazy
    def own(self) -> np.ndarray:
        """The place of each row's own class in a flattened matrix with a row a class."""
        return self.labels * len(self.w) + np.arange(len(self.w))

    def at(self, theta: np.ndarray) -> Point:
        coef, constant = theta[:, :-1], theta[:, -1]
        if self.k == 1:
            gradient, curvature = self.design.logistic(coef, constant, self.codes, self.w)
            loss = gradient.loss[0]
        else:
            curvature = self.design.forward(coef, constant)
            r, losses = np.empty_like(curvature), np.empty(-(-len(self.w) // SPAN))
            launch(multinomial_loss, threads_for(6 * r.size), curvature, self.codes, self.w, r, losses)
            loss, gradient = float(losses.sum()), self.design.backward(r)
        return Point(theta, loss + self.penalty(theta), self._joined(gradient, -self.ridge * theta), curvature)

    def penalty(self, theta: np.ndarray) -> float:
        return inner(self.ridge * theta, theta) / 2

    def gain(self, point: Point, step: np.ndarray) -> float:
        """By how much `step` would lower the objective if the loss were linear."""
        return inner(point.descent, step)

    def centred(self, theta: np.ndarray) -> np.ndarray:
        """Of the parameters that differ by what all classes share, the best."""
        return theta - theta.mean(axis=0) if self.k > 1 else theta

    def diagonal(self, point: Point) -> np.ndarray:
        """Roughly that of the Hessian, for any class."""
        return np.append(self.variance, 1) * self._mean_curvature(point).sum() + self.ridge

    def _joined(self, gradient: Gradient, penalty: np.ndarray) -> np.ndarray:
        """The sum of the two, in place of `penalty`."""
        penalty[:, :-1] += gradient.slope
        penalty[:, -1] += gradient.total
        penalty *= self.live
        return penalty

    def step(self, point: Point, decrement: float) -> np.ndarray:
        """About H^-1 times the descent; the more closely, the smaller the last `decrement`."""
        if self.direct:
            # The last Hessian, corrected by the steps since, serves for as long as the decrement falls quickly.
            step = self._updated(point) if self.costly and self.visited else None
            if step is None or not inner(step, point.descent) <= (_CONTRACTION * decrement) ** 2:
                self.precondition, self.visited = self._inverse(partial(self._definite_hessian, point)), []
                step = self.precondition(point.descent)
            self.visited.append(point._replace(curvature=point.curvature[:, :0].copy()))
            return step
        forcing = min(0.3, np.sqrt(decrement))
        # One Gram matrix, weighted by each row's mean curvature, stands in for every class until it has paid its way.
        n, p = self.design.shape
        gram_cost = self.design.cells**2 / n / (2 if self.design.sparse else 16)
        product_cost = self.k * self.design.cells + 1e5
        if p < min(n, LARGEST_DIRECT) and 2 * self.products * product_cost >= gram_cost + p**3 / 24 + 30 * p * p:
            weights = self._mean_curvature(point)
            self.precondition, self.products = self._inverse(lambda: self._gram(weights) + np.diag(self.ridge)), 0
        if not (precondition := self.precondition):
            scale = self.diagonal(point)
            precondition = partial(np.multiply, np.where(self.live & (scale > 0), 1 / scale, 0))
        rough = forcing > 1e-3 and self.dtype == FLOAT32
        step, count, _ = conjugate_gradient(
            partial(self.times, point, rough), point.descent, precondition, forcing, _MOST_PRODUCTS
        )
        self.products += count
        # A Hessian so ill-conditioned that the iteration cost more than factorising it is factorised from now on.
        k, order = self.k, self.k * p
        direct_cost = max(k * (k - 1) / 2, 1) * (gram_cost + 1e5) + order**3 / 24 + 30 * order**2
        self.direct = order <= LARGEST_DIRECT and (count * product_cost > direct_cost or count == _MOST_PRODUCTS)
        return step

    def _updated(self, point: Point) -> np.ndarray:
        """The step by BFGS's updates of the last Hessian, in two loops."""
        assert self.precondition is not None
        pairs = [(b.theta - a.theta, a.descent - b.descent) for a, b in pairwise([*self.visited, point])]
        step, shares = point.descent, []
        for s, y in reversed(pairs):
            shares.append(np.divide(inner(s, step), inner(s, y)))
            step = step - shares[-1] * y
        step = self.precondition(step)
        for (s, y), share in zip(pairs, reversed(shares), strict=True):
            step += (share - np.divide(inner(y, step), inner(s, y))) * s
        return step

    def _mean_curvature(self, point: Point) -> np.ndarray:
        p = point.curvature
        return p[0] if self.k == 1 else self.w * np.einsum("kn,kn->n", p, 1 - p) / (self.k - 1)

    def _gram(self, weights: np.ndarray) -> np.ndarray:
        return self.design.gram(weights, self.dtype) * np.outer(self.live, self.live)

    def hessian(self, point: Point) -> np.ndarray:
        k, q, p = self.k, len(self.ridge), point.curvature
        if k == 1:
            return self._gram(p[0]) + np.diag(self.ridge)
        # diag(p) - p p' is the sum over pairs of p[a] p[b] (e_a - e_b)(e_a - e_b)'.
        if not self.design.sparse and len(self.w) * q * q < _FEW_PRODUCTS:
            z = np.column_stack([self.design.x - self.design.shift, np.ones(len(self.w))]) * self.live
            grams = np.empty((k * q, k * q))
            gram_matrix((p.T[:, :, None] * z[:, None]).reshape(len(z), -1), grams, None, self.w)
            hessian = np.negative(grams, out=grams).reshape(k, q, k, q)
        else:
            hessian = np.zeros((k, q, k, q))
            for a, b in combinations(range(k), 2):
                hessian[a, :, b] = hessian[b, :, a] = -self._gram(self.w * p[a] * p[b])
        own = np.einsum("aiaj->aij", hessian)
        own[...] = 0
        own -= hessian.sum(axis=2)
        np.einsum("aii->ai", own)[...] += self.ridge
        return hessian.reshape(k * q, -1)

    def _definite_hessian(self, point: Point) -> np.ndarray:
        """The loss is flat where all classes move together. No step goes that way, so any curvature will do there."""
        hessian, k = self.hessian(point), self.k
        if k > 1:
            blocks = hessian.reshape(k, -1, k, len(self.ridge))
            blocks += np.diag(np.einsum("aiai->i", blocks) / k**2)[:, None]
        return hessian

    def _inverse(self, build: Callable[[], np.ndarray]) -> Operator:
        """The pseudo-inverse of a Hessian, which is built again in float64 if float32 was too rough."""
        matrix = build()
        root = cholesky_root(matrix)
        if self.dtype == FLOAT32:
            in_range = ((matrix.diagonal() > 1e-25) | ~np.resize(self.live, len(matrix))).all()
            if root is None or not root.condition < _ROUGH_CONDITION or not in_range:
                self.dtype = FLOAT64
                return self._inverse(build)
        if root is None or root.condition > 1e13:
            root = cholesky_root(matrix, 1e-13, np.finfo(self.design.x.dtype).eps * np.sqrt(matrix.diagonal()))
        assert root is not None
        return lambda g: root.solve(g.reshape(-1, len(matrix))).reshape(g.shape)

    def times(self, point: Point, rough: bool, v: np.ndarray) -> np.ndarray:
        p = point.curvature
        if self.k == 1:
            image = self.design.residual(-v[:, :-1], -v[:, -1], self.zeros, p[0])
        else:
            scores = self.design.forward(v[:, :-1], v[:, -1], rough)
            launch(times_curvature, threads_for(2 * p.size), scores, p, self.w)
            image = self.design.backward(scores, rough)
        return self._joined(image, self.ridge * v)

    def past_tail(self, point: Point, step: np.ndarray) -> Point | None:
        """None if the quadratic model holds along `step`, and otherwise a better point, perhaps about a new centre.

        An outlier on the right side of the boundary has next to no loss, yet its curvature hides the other rows' pull.
        """
        if (np.einsum("kp,p->k", np.abs(step[:, :-1]), self.reach) + np.abs(step[:, -1])).max() < 0.1:
            return None
        trial = self.at(point.theta + step)
        fading = (trial.curvature < 0.8 * point.curvature) & (point.curvature > 1e-30) & (self.w > 0)
        if not trial.objective <= point.objective * (1 + 1e-10):
            return self.search(point, step)
        if not fading.any():
            return None
        for length in 2, 4, 8, 16:
            if not self.gain(further := self.at(point.theta + length * step), step) > 0:
                break
            trial = further
        if not (weights := self._mean_curvature(trial)).any():
            return trial
        before, theta = self.shift, trial.theta.copy()
        self.shift, self.variance = column_statistics(self.x, weights, self.intercept)
        self.design, self.reach = Design(self.x, self.shift, self.variance), self.reach + np.abs(self.shift - before)
        self.precondition, self.visited = None, []
        theta[:, -1] += np.einsum("kp,p->k", theta[:, :-1], self.shift - before)
        return self.at(theta)

    def search(self, point: Point, step: np.ndarray) -> Point | None:
        """The first of ever shorter steps that lowers the objective enough; None if none does."""
        slope, length = self.gain(point, step), 1.0
        for _ in range(40):
            trial = self.at(point.theta + length * step)
            gain = point.objective - trial.objective
            if gain >= 1e-4 * length * slope - 1e-14 * point.objective:
                return trial
            length *= max(0.1, length * slope / (2 * (length * slope - gain)))
        return None


def fit_logistic(
    newton: Newton, start: tuple[np.ndarray, np.ndarray] | None, tol: float, max_iter: int, report: Callable[..., None]
) -> LogisticFit:
    """Take steps until the decrement is at most `tol`, from the coefficients and intercepts `start` if given."""
    theta, weights = np.zeros((newton.k, len(newton.ridge))), newton.w
    if start is not None:
        theta[:, :-1], theta[:, -1] = start[0], start[1] + np.einsum("kp,p->k", start[0], newton.shift)
    elif newton.intercept:
        prior = np.log(np.maximum(newton.totals, 1e-12))
        theta[:, -1] = prior if newton.k > 1 else prior[1] - prior[0]
    theta = newton.centred(theta) * newton.live
    tol = max(tol, newton.least_tol)
    iteration, decrement, goal = 0, np.inf, tol
    if weights.max() * len(weights) > 100:  # a few heavy rows must not set the scale of the loss
        share = min(1, np.median(weights[weights > 0]) * np.count_nonzero(weights))
        goal = max(tol * np.sqrt(share), newton.least_tol)
    newton.goal = goal
    with np.errstate(all="ignore"), lapack_threads(0):
        point = newton.at(theta)
        while iteration < max_iter:
            iteration += 1
            step = newton.step(point, decrement)
            decrement = np.sqrt(max(newton.gain(point, step), 0))
            report(iteration, objective=point.objective, decrement=decrement)
            # The objective is positive, so it bounds its own gap: that ends a fit to separable classes.
            doubtful = _EXACT < decrement <= max(goal, _NEAR) and point.objective > 10 * goal * goal
            trial = newton.past_tail(point, step) if doubtful else None
            if trial is None and decrement <= goal and newton.complete:
                theta = point.theta + step
                break
            if (trial := trial or newton.search(point, step)) is None:
                break
            point, theta = trial, trial.theta
    coef = theta[:, :-1]
    theta = newton.centred(np.c_[coef, theta[:, -1] - np.einsum("kp,p->k", coef, newton.shift)])
    cut_short = iteration == max_iter and not newton.complete
    return LogisticFit(theta[:, :-1], theta[:, -1], iteration, float(decrement), tol, cut_short)
