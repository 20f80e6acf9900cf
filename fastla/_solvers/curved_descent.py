"""A proximal Newton step of logistic regression on sparse X, by epochs of coordinate descent with momentum.

With the other classes held, the model in one class is a weighted lasso. So an epoch takes the classes in turn.
"""

from typing import NamedTuple

import numpy as np

from fastla._checks import FLOAT64
from fastla._solvers.conjugate_gradient import inner
from fastla._solvers.design import Design
from fastla._solvers.logistic import Point
from fastla.kernels.coordinates import COEF, PENALTY, SLOPE, Terms
from fastla.kernels.curved_descent import MEAN, curved_epoch, measure_columns
from fastla.kernels.sparse import Csr, to_csr

_MOST_EPOCHS = 500
_FORCING = 0.1  # the share of the model's gain that a step may leave


class ShuffledColumns(NamedTuple):
    columns: Csr
    order: np.ndarray  # in which to visit them: descent is slowest if neighbours are alike
    shift: np.ndarray

    @classmethod
    def of(cls, design: Design) -> "ShuffledColumns":
        assert design.shift is not None
        columns = design.x.astype(FLOAT64, copy=False).T.tocsr()
        return cls(to_csr(columns), np.random.default_rng(0).permutation(design.shape[1]), design.shift)


class _Class:
    """The coefficients of one class that may move, and the rows' curvature `d` in its score."""

    def __init__(self, x: ShuffledColumns, coef: np.ndarray, slope: np.ndarray, d: np.ndarray, l1: float, free: bool):
        self.features = x.order[((coef != 0) | (np.abs(slope[:-1]) > l1))[x.order]]
        self.columns, self.pairs, self.weight, self.pull = x.columns, np.repeat(d, 2), float(d.sum()), slope[-1]
        self.share = 1 / self.weight if free and self.weight > 1e-300 else 0.0  # zero unless the intercept moves
        self.table = np.empty((MEAN + 1, len(self.features)))
        self.start, self.table[PENALTY] = coef[self.features], 1
        self.table[SLOPE] = slope[self.features] + slope[-1] * x.shift[self.features]
        measure_columns(x.columns, self.features, self.table, d, self.share)

    def epoch(self, terms: Terms, coef: np.ndarray, scores: np.ndarray) -> float:
        """Update `coef`, which ends in the intercept's move, and `scores`. Returns the model but for its Hessian."""
        move = (self.pull - np.einsum("n,n", self.pairs[::2], scores)) * self.share if self.share else 0.0
        np.add(scores, move, out=self.pairs[1::2])
        self.table[COEF] = coef[:-1]
        offset = curved_epoch(self.columns, self.features, self.table, terms, self.pairs, self.weight)
        np.subtract(self.pairs[1::2], offset, out=scores)
        coef[:-1], coef[-1] = self.table[COEF], coef[-1] + move - offset
        new, old = coef[:-1], self.start
        growth = terms.l1 * (np.abs(new) - np.abs(old)) + (new - old) * (terms.l2 / 2 * (new + old) - self.table[SLOPE])
        return float(growth.sum() - self.pull * coef[-1])


def step_by_coordinates(
    x: ShuffledColumns,
    point: Point,
    w: np.ndarray,
    floor: np.ndarray,
    terms: Terms,
    intercept: bool,
    least: float,
    most: float,
) -> tuple[np.ndarray, bool]:
    """The step, and whether it settled within `most` epochs. The model's curvature in a score is at least `floor`.

    A gain of `least` is not worth all the epochs that it may run.
    """
    p, (k, n), coefs = point.curvature, point.curvature.shape, point.theta[:, :-1]
    slopes = point.descent + terms.l2 * np.c_[coefs, np.zeros(k)]
    curvatures = np.maximum(exact := w * p * (1 - p) if k > 1 else p, floor)
    if k > 1:
        damping, ties = curvatures - exact, np.divide(w * p, curvatures, out=np.zeros((k, n)), where=curvatures > 0)
    classes = [_Class(x, *own, terms.l1, intercept) for own in zip(coefs, slopes, curvatures, strict=True)]
    # The state is each class's coefficients and intercept, and then the change in the scores, which is linear in them.
    state = np.concatenate([np.append(own.start, 0) for own in classes] + [np.zeros(k * n)])
    cuts, before = np.cumsum([len(own.start) + 1 for own in classes]), state.copy()
    last, run, lowest = 0.0, 0, [0.0]
    for epoch in range(1, _MOST_EPOCHS + 1):
        *values, flat = np.split(state, cuts)
        scores = flat.reshape(k, n)
        if k == 1:
            model = classes[0].epoch(terms, values[0], flat) + inner(curvatures * flat, flat) / 2
        else:
            model, mean = 0.0, np.einsum("kn,kn->n", p, scores)
            for c, own in enumerate(classes):
                mean -= p[c] * scores[c]
                others = mean * ties[c]  # only a score's lead over the other classes' mean counts
                scores[c] -= others
                model += own.epoch(terms, values[c], scores[c])
                scores[c] += others
                mean += p[c] * scores[c]
            model += inner(w, np.einsum("kn,kn->n", p, np.square(scores - mean))) / 2
            model += np.einsum("kn,kn,kn", damping, scores, scores) / 2
        # Momentum makes single epochs uneven, so the later half of them stands for what is left to gain.
        lowest.append(min(lowest[-1], model))
        slight = max(_FORCING * -model, least * epoch / _MOST_EPOCHS)
        settled = epoch > 3 and model <= last and lowest[epoch // 2] - model <= slight
        if settled or epoch >= min(most, _MOST_EPOCHS):
            break
        run, last = 0 if model > last else run + 1, model
        state, before = state + max(run - 1, 0) / (run + 2) * (state - before), state
    step = np.zeros_like(point.theta)
    for row, own, new in zip(step, classes, values, strict=True):
        row[own.features] = new[:-1] - own.start
        row[-1] = new[-1] + inner(row[:-1], x.shift)
    return step, settled
