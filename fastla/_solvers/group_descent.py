"""The elastic net for several targets that share their features, without an intercept.

The objective is in `kernels.group_descent`. As for one target, the working set only grows.
"""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from fastla._checks import require_squares
from fastla._solvers.conjugate_gradient import inner
from fastla._solvers.descent_sources import SparseColumns, padded
from fastla._solvers.elastic_net import BUDGET, Certificate, columns_of, gap_tolerance, prefers_products
from fastla._solvers.moments import require_range
from fastla._solvers.operators import product
from fastla._solvers.regression import Regression
from fastla._solvers.roots import column_norms
from fastla.kernels.coordinates import Terms
from fastla.kernels.group_descent import Groups, group_descent, group_gap

_FIRST_SET = 48
_PATIENCE = 40  # epochs, beyond their own cost, after which Newton steps are tried
_CALL_COST = 1e6  # the interpreter's share of those steps
_LARGEST_NEWTON = 1500


def _newton_step(gram: np.ndarray, b: np.ndarray, slope: np.ndarray, terms: Terms) -> np.ndarray:
    """A change of the non-zero rows `b` that lowers the objective, or zeros. It ends where a row would turn back.

    The Hessian is ``gram + diag(d)`` for each target, less d along each row's direction u: Woodbury's form.
    """
    sizes = column_norms(b.T)
    u, d = b / sizes[:, None], terms.l1 / sizes
    pull, matrix = slope - terms.l2 * b - terms.l1 * u, gram + np.diag(terms.l2 + d + 1e-12 * gram.diagonal())
    inverse, root = np.linalg.inv(matrix), np.sqrt(d)
    step = inverse @ pull
    capacitance = (1 + 1e-13) * np.eye(len(b)) - inverse * (u @ u.T) * np.outer(root, root)
    step += inverse @ (u * (root * np.linalg.solve(capacitance, root * (u * step).sum(axis=1)))[:, None])
    shrinking = -(u * step).sum(axis=1) / sizes
    first = int(shrinking.argmax())
    changes = [step / max(shrinking[first], 1) / 4**halved for halved in (0, 0, 1, 2, 3)]
    changes[0][first] = -b[first] if shrinking[first] >= 1 else changes[0][first]
    for change in changes:
        smooth = inner(change, (gram @ change + terms.l2 * change) / 2 - slope + terms.l2 * b)
        if smooth + terms.l1 * (column_norms((b + change).T) - sizes).sum() < 0:
            return change
    return np.zeros_like(b)


class GroupDescent:
    """A solver whose every fit starts from the last. `coef` has a row a feature."""

    def __init__(self, data: Regression, fits: int, coef: np.ndarray | None) -> None:
        p, k = data.n_features, data.n_targets
        if prefers_products(data, fits) and data.n_rows > 2 * (p + k) and (not data.sparse or p * p < data.x.nnz):
            # The rows of the triangular factor are fewer, and pose the same problem.
            r = data.quick_factor().about_zero()
            r *= np.sqrt(len(r) / data.weight)
            data = Regression(r[:, :p], r[:, p:], None, False)
        self.source = source = columns_of(data, 0)
        self._y = data.targets * source.root
        with np.errstate(over="ignore"):
            self._total = inner(self._y, self._y)
        require_range(np.array(self._total))
        require_squares(self._total, data.y_peaks, "y")
        # Slopes are squared, so they may carry the units of X but not those of Y too.
        self._unit = unit = 2.0 ** (math.frexp(self._total)[1] // 2)
        self._y, self._total = self._y / unit, self._total / unit / unit
        self._r, self._outside = np.zeros((k, padded(source.n))), source.squares > 0
        self._r[:, : source.n], self.features = self._y, np.empty(0, np.int64)
        self._all = Groups(np.zeros((p, k)), self._slopes(), np.ascontiguousarray(source.squares))
        self._own = Groups(np.empty((0, k)), np.empty((0, k)), np.empty(0))
        self._last_l1 = float(column_norms(self._all.slope.T).max())
        self.largest_l1 = self._last_l1 * unit
        if coef is not None:
            self._all.coef[self._outside] = coef[self._outside] / unit
            self._r[:, : source.n] -= data.design.forward(self._all.coef.T) * source.root
            self._admit(np.flatnonzero(self._all.coef.any(axis=1)))
        if p <= _FIRST_SET:
            self._admit(np.flatnonzero(self._outside))

    @property
    def _values(self) -> np.ndarray:
        """The coefficients of `features` for the scaled Y, as a view."""
        return self._own.coef

    def path(
        self, l1: np.ndarray, l2: np.ndarray, tol: float, max_iter: int
    ) -> Iterator[tuple[np.ndarray, Certificate]]:
        """For each of the decreasing penalties, the coefficients of `features` and their certificate."""
        unit = self._unit
        for pair in zip(l1 / unit, l2, strict=True):
            gap, tolerance, epochs = self._solve(*pair, tol, max_iter)
            yield self._values * unit, Certificate(gap * unit * unit, tolerance * unit * unit, epochs)

    def _solve(self, l1: float, l2: float, tol: float, max_iter: int) -> Certificate:
        """Fit until the gap is within `gap_tolerance`, or for `max_iter` epochs."""
        source, terms, epochs, tried = self.source, Terms(l1, l2, False, self._total), 0, 0
        bar, self._last_l1 = min(max(2 * l1 - self._last_l1, 0.9 * l1), l1), l1
        tolerance = self._tolerance(terms, tol)
        while True:
            if self._outside.any():
                self._grow(bar)
            cost = self._r.size * len(self.features) + 1  # of an epoch
            patience = int(min(_PATIENCE + (len(self.features) ** 3 + _CALL_COST) / cost, 5 * _PATIENCE))
            if epochs - tried >= patience:
                self._take_newton_steps(terms)
                tried = epochs
            most = min(max_iter - epochs, 1 + int(BUDGET / cost), patience)
            job = source.dense, source.sparse, self.features, self._own, terms, self._r
            done, gap = group_descent(*job, 0.9 * tolerance, most)
            if self._outside.any():
                self._all.coef[self.features], self._all.slope[...] = self._values, self._slopes()
                gap = group_gap(self._all, terms, inner(self._r, self._r))
            epochs, bar, tolerance = epochs + done, l1, self._tolerance(terms, tol)
            if epochs >= max_iter or not gap > tolerance:
                return Certificate(gap, tolerance, epochs)

    def _take_newton_steps(self, terms: Terms) -> None:
        """Descent zigzags between nearly parallel columns, such as any that are far from the origin."""
        if not 1 < len(used := np.flatnonzero(self._values.any(axis=1))) <= _LARGEST_NEWTON:
            return
        source, before = self.source, self._values[used]
        if isinstance(source, SparseColumns):
            z = source.rows[self.features[used]]
            gram = (z @ z.T).toarray()
        else:
            z = source.dense[used, : source.n]
            gram = product(z, z.T)
        b, slope = before.copy(), z @ self._r[:, : source.n].T
        with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
            for _ in range(min(8 + len(used), (_LARGEST_NEWTON // len(used)) ** 3)):  # a step drops one row at most
                if not (live := b.any(axis=1)).any():
                    break
                change = _newton_step(gram[live][:, live], b[live], slope[live], terms)
                b[live] += change
                slope -= gram[:, live] @ change
                if b[live].any(axis=1).all() and np.abs(change).max() <= 1e-6 * np.abs(b).max():
                    break
        self._values[used] = b
        self._r[:, : source.n] -= (z.T @ (b - before)).T

    def _tolerance(self, terms: Terms, tol: float) -> float:
        def penalty() -> float:
            squares = np.einsum("jt,jt->j", self._values, self._values)
            return float(terms.l1 * np.sqrt(squares).sum() + terms.l2 * squares.sum() / 2)

        return gap_tolerance(tol, terms.total, inner(self._r, self._r), penalty)

    def _slopes(self) -> np.ndarray:
        source = self.source
        return np.ascontiguousarray(source.data.design.backward(self._r[:, : source.n] * source.root).slope.T)

    def _grow(self, bar: float) -> None:
        """Admit the features whose slopes most exceed `bar`."""
        excess = np.sqrt(np.einsum("jt,jt->j", self._all.slope, self._all.slope)) - bar
        new, room = np.flatnonzero((excess > 0) & self._outside), max(_FIRST_SET, len(self.features))
        if len(new) > room:
            new = np.sort(new[np.argpartition(excess[new] / np.sqrt(self._all.squares[new]), -room)[-room:]])
        self._admit(new)

    def _admit(self, new: np.ndarray) -> None:
        if len(new):
            first, self.features, self._outside[new] = len(self.features), np.concatenate([self.features, new]), False
            self._own = Groups(*(np.concatenate([a, b[new]]) for a, b in zip(self._own, self._all, strict=True)))
            self.source.admit(self.features, first)
