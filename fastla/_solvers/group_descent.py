"""The elastic net for several targets that share their features, without an intercept.

The objective is in `kernels.group_descent`. As for one target, the working set only grows.
"""

from collections.abc import Iterator

import numpy as np

from fastla._checks import require_squares
from fastla._solvers.conjugate_gradient import inner
from fastla._solvers.descent_sources import padded
from fastla._solvers.elastic_net import BUDGET, Certificate, columns_of, gap_tolerance, prefers_products
from fastla._solvers.moments import require_range
from fastla._solvers.regression import Regression
from fastla._solvers.roots import column_norms
from fastla.kernels.coordinates import Terms
from fastla.kernels.group_descent import Groups, group_descent, group_gap

_FIRST_SET = 48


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
        self._r, self._outside = np.zeros((k, padded(source.n))), source.squares > 0
        self._r[:, : source.n], self.features = self._y, np.empty(0, np.int64)
        self._all = Groups(np.zeros((p, k)), self._slopes(), np.ascontiguousarray(source.squares))
        self._own = Groups(np.empty((0, k)), np.empty((0, k)), np.empty(0))
        self.largest_l1 = self._last_l1 = float(column_norms(self._all.slope.T).max())
        if coef is not None:
            self._all.coef[self._outside] = coef[self._outside]
            self._r[:, : source.n] -= data.design.forward(self._all.coef.T) * source.root
            self._admit(np.flatnonzero(self._all.coef.any(axis=1)))
        if p <= _FIRST_SET:
            self._admit(np.flatnonzero(self._outside))

    @property
    def values(self) -> np.ndarray:
        """The coefficients of `features`, as a view."""
        return self._own.coef

    def path(
        self, l1: np.ndarray, l2: np.ndarray, tol: float, max_iter: int
    ) -> Iterator[tuple[np.ndarray, Certificate]]:
        """For each of the decreasing penalties, the coefficients of `features` and their certificate."""
        for pair in zip(l1, l2, strict=True):
            certificate = self.solve(*pair, tol, max_iter)
            yield self.values, certificate

    def solve(self, l1: float, l2: float, tol: float, max_iter: int) -> Certificate:
        """Fit until the gap is within `gap_tolerance`, or for `max_iter` epochs."""
        source, terms, epochs = self.source, Terms(l1, l2, False, self._total), 0
        bar, self._last_l1 = min(max(2 * l1 - self._last_l1, 0.9 * l1), l1), l1
        tolerance = self._tolerance(terms, tol)
        while True:
            if self._outside.any():
                self._grow(bar)
            most = min(max_iter - epochs, 1 + int(BUDGET / (self._r.size * len(self.features) + 1)))
            job = source.dense, source.sparse, self.features, self._own, terms, self._r
            done, gap = group_descent(*job, 0.9 * tolerance, most)
            if self._outside.any():
                self._all.coef[self.features], self._all.slope[...] = self.values, self._slopes()
                gap = group_gap(self._all, terms, inner(self._r, self._r))
            epochs, bar, tolerance = epochs + done, l1, self._tolerance(terms, tol)
            if epochs >= max_iter or not gap > tolerance:
                return Certificate(gap, tolerance, epochs)

    def _tolerance(self, terms: Terms, tol: float) -> float:
        def penalty() -> float:
            squares = np.einsum("jt,jt->j", self.values, self.values)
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
