"""The elastic net, by coordinate descent on a working set that only grows, until the duality gap is small.

The objective is in `kernels.coordinates`. Epochs run on the set's Gram matrix, where a Newton step finishes once the
signs settle; or, where that matrix would cost more than it saves, on the columns with Anderson extrapolation.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fastla._checks import require_squares
from fastla._solvers.conjugate_gradient import inner
from fastla._solvers.descent_sources import Columns, Products, SparseColumns, enlarged, padded
from fastla._solvers.lazy import lazy
from fastla._solvers.regression import Regression
from fastla._solvers.roots import Root, cholesky_root, non_negative
from fastla.kernels.active_set import SCRATCH_ROWS, ActiveSet
from fastla.kernels.coordinates import COEF, PENALTY, ROWS, SLOPE, SQUARE, Terms, duality_gap
from fastla.kernels.descent import gram_descent, residual_descent
from fastla.kernels.updates import PAD

_LARGEST_GRAM = 4000  # features in a working set whose Gram matrix is kept
_FIRST_SET = 48
_STRIDE, _REACH = 8, 0.65  # the most penalties that one pass checks, and the least ratio of the last to the one before
_MARGIN = 0.92  # the share of l1 that an extrapolated slope must reach for its feature to be admitted
_ANDERSON_ITERATES = 5
_ROUND_COST = 600_000  # epochs cheaper than this are repeated between two iterates
_PATIENCE = 250  # epochs on columns, after which a Gram matrix is used if it fits
_OBJECTIVES = 100  # the gap is relative to y'y, or to this many times the objective if that is less
BUDGET = 1e9  # products in one call of a kernel, so that Ctrl-C is heard


class Certificate(NamedTuple):
    gap: float
    tolerance: float
    epochs: int

    @property
    def converged(self) -> bool:
        return self.gap <= self.tolerance


def gap_tolerance(tol: float, total: float, error: float, penalty: Callable[[], float]) -> float:
    """The gap at which to stop. If a few features explain nearly all of y, its `total` is no measure for the others."""
    tol, scale = max(tol, 1e-15), total
    if _OBJECTIVES * error < 2 * scale:
        scale = min(scale, _OBJECTIVES * (error / 2 + penalty()))
    return float(max(tol * scale, min(tol, 1e-14) * total))


def prefers_products(data: Regression, fits: int) -> bool:
    """Whether the whole Gram matrix is the quickest way to this many fits."""
    most = (300 if data.sparse else 500) * (1 if fits < 10 else 4)
    return not data.in_memory or (data.tall and data.n_features <= most)


def source_of(data: Regression, target: int, whole: bool) -> Products | Columns:
    if not whole:
        return columns_of(data, target)
    source = Products.of(data, target)
    require_squares(source.squares.max(), data.sample, "X")
    return source


def columns_of(data: Regression, target: int) -> Columns:
    source = (SparseColumns if data.sparse else Columns)(data, target)
    require_squares(source.squares.max(), data.sample, "X")
    return source


class Descent:
    """A solver whose every fit starts from the last. Call it with BLAS held to one thread."""

    def __init__(
        self, source: Products | Columns, penalty: np.ndarray, positive: bool, coef: np.ndarray | None = None
    ) -> None:
        self.source, self.positive, self._last = source, positive, Terms(0.0, 0.0, positive, source.total)
        p, live = len(penalty), source.squares > 0
        self._all = np.zeros((ROWS, p))
        self._all[SQUARE], self._all[PENALTY] = source.squares, penalty
        # The working set starts with the unpenalised features.
        free = np.flatnonzero(live & (penalty == 0))
        self._free, self._outside, self.features = len(free), live, free[:0]
        self._space = self._gram = np.zeros((0, 0))
        self._table = np.zeros((ROWS, 0))
        self._known, self._error = 0, np.zeros(2)  # the order of the Gram matrix so far; see `gram_descent`
        self._active = ActiveSet(self._gram, self._gram, free[:0], free[:0], np.zeros(1, np.int64))
        chosen = live if isinstance(source, Products) else live & (coef != 0 if coef is not None else False)
        self._admit(np.concatenate([free, np.flatnonzero(chosen & (penalty > 0))]))
        if coef is not None:
            self._table[COEF] = np.maximum(coef[self.features], 0 if positive else -np.inf)
        self._scan(fresh=coef is None)
        self._earlier = 0.0, self._all[SLOPE]  # an l1 before the last, and its slopes

    @property
    def values(self) -> np.ndarray:
        """The coefficients of `features`, as a view."""
        return self._table[COEF]

    @property
    def coef(self) -> np.ndarray:
        coef = np.zeros(len(self._outside))
        coef[self.features] = self.values
        return coef

    def largest_l1(self) -> float:
        """Before any fit, the least l1 at which all penalised coefficients are zero."""
        pull, penalty = self._all[SLOPE] if self.positive else np.abs(self._all[SLOPE]), self._all[PENALTY]
        return float((pull[penalty > 0] / penalty[penalty > 0]).max(initial=0))

    def path(
        self, l1: np.ndarray, l2: np.ndarray, tol: float, max_iter: int
    ) -> Iterator[tuple[np.ndarray, Certificate]]:
        """For each of the decreasing penalties, the coefficients of the first of `features`, and their certificate."""
        i = 0
        while i < len(l1):
            span = slice(i, i + np.count_nonzero(l1[i : i + _STRIDE] >= _REACH * self._last.l1))
            dense = type(self.source) is Columns and not self._free and self._wants_gram(0)
            fits = self._stride(l1[span], l2[span], tol, max_iter) if dense and i and span.stop > i + 1 else []
            yield from fits
            i += len(fits)
            if i < span.stop or not fits:
                certificate = self.solve(l1[i], l2[i], tol, max_iter)
                yield self.values.copy(), certificate
                i += 1

    def _stride(
        self, l1: np.ndarray, l2: np.ndarray, tol: float, max_iter: int
    ) -> list[tuple[np.ndarray, Certificate]]:
        """Fit several penalties on one working set and check them in one pass over X, up to the first that fails."""
        (start, before), now = self._earlier, self._last.l1
        ahead = (now - l1[-1]) / (start - now) if start > now else 0
        self._grow(self._all[SLOPE] + ahead * (self._all[SLOPE] - before), _MARGIN * l1[-1])
        source, runs = self.source, []
        if not isinstance(source, Columns):
            return []
        for pair in zip(l1, l2, strict=True):
            terms = self._begin(*pair)
            epochs = self._on_gram(terms, 0.9 * self._tolerance(terms, tol), max_iter)[0]
            runs.append((self.values.copy(), terms, epochs))
        fits, (slopes, errors) = [], source.scan_many(np.array([run[0] for run in runs]))
        for (values, terms, epochs), slope, error in zip(runs, slopes, errors, strict=True):
            self.values[:] = values
            self._record(slope, error)
            if not (gap := duality_gap(self._all, terms, error)) <= (tolerance := self._tolerance(terms, tol)):
                break
            fits.append((values, Certificate(gap, tolerance, epochs)))
        self._last = self._last._replace(l1=terms.l1)
        if len(fits) == len(runs):
            self._earlier = l1[-2], slopes[-2]
        return fits

    def _begin(self, l1: float, l2: float) -> Terms:
        if l2 != self._last.l2:
            self._active.slot[:], self._active.used[0] = -1, 0
        self._last, self._error[1] = Terms(l1, l2, self.positive, self.source.total), 1e6
        return self._last

    def _tolerance(self, terms: Terms, tol: float) -> float:
        return gap_tolerance(tol, terms.total, self._error[0], lambda: self._penalty(terms, self.values))

    def _penalty(self, terms: Terms, b: np.ndarray) -> float:
        return inner(self._table[PENALTY], terms.l1 * np.abs(b) + terms.l2 / 2 * b * b)

    def solve(self, l1: float, l2: float, tol: float, max_iter: int) -> Certificate:
        """Fit until the gap is within `_tolerance`, or for `max_iter` epochs."""
        # The strong rule: along a path, a slope seldom moves faster than l1 does.
        bar, epochs = max(2 * l1 - self._last.l1, 0.9 * l1) if self._last.l1 > l1 else l1, 0
        if self._last.l1 > l1:
            self._earlier = self._last.l1, self._all[SLOPE].copy()
        terms = self._begin(l1, l2)
        if isinstance(self.source, Products) and not self._free and not self._outside.any():
            gap, tolerance = np.inf, self._tolerance(terms, tol)
            while epochs < max_iter and gap > tolerance:
                done, gap = self._on_gram(terms, tolerance, max_iter - epochs)
                epochs, tolerance = epochs + done, self._tolerance(terms, tol)
            return Certificate(gap, tolerance, epochs)
        while True:
            gap, tolerance = duality_gap(self._all, terms, self._error[0]), self._tolerance(terms, tol)
            # A tolerance above the whole error, as rounding forces beside a huge y, cannot vouch for unseen features.
            unseen = tolerance > self._error[0] and len(self._wanted(self._all[SLOPE], l1)[0]) > 0
            if epochs >= max_iter or not (gap > tolerance or epochs == 0 or unseen):
                return Certificate(gap, tolerance, epochs)
            more, bar = self._grow(self._all[SLOPE], bar), l1
            if self._wants_gram(epochs):
                epochs += self._on_gram(terms, max(0.3 * tolerance, 0.01 * gap * more), max_iter - epochs)[0]
            else:
                epochs += self._on_columns(terms, max_iter - epochs)
            self._scan()

    def _wanted(self, slope: np.ndarray, bar: float) -> tuple[np.ndarray, np.ndarray]:
        """The features outside the working set whose slopes exceed `bar`, and every feature's excess."""
        excess = (slope if self.positive else np.abs(slope)) - bar * self._all[PENALTY]
        return np.flatnonzero((excess > 0) & self._outside), excess

    def _grow(self, slope: np.ndarray, bar: float) -> bool:
        """Admit the features whose slopes most exceed `bar`, and say whether any had to wait."""
        new, excess = self._wanted(slope, bar)
        room = max(_FIRST_SET, int(np.count_nonzero(self.values))) * (
            8 if isinstance(self.source, SparseColumns) else 1
        )
        if more := len(new) > room:
            new = np.sort(new[np.argpartition(excess[new] / np.sqrt(self._all[SQUARE, new]), -room)[-room:]])
        source, p = self.source, len(slope)
        if type(source) is Columns and source.data.tall and 4 * (len(self.features) + len(new)) > p:
            # The whole Gram matrix is now little dearer than the set's, and needs no copy of the columns.
            self.source = Products.of(source.data, source.target)
        self._admit(new)
        return bool(more)

    def _admit(self, new: np.ndarray) -> None:
        first, m = len(self.features), len(self.features) + len(new)
        if m == first:
            return
        if m > self._space.shape[1]:
            self._space = enlarged(self._table, ROWS, padded(min(2 * m, len(self._outside))))
        self.features, self._table = np.concatenate([self.features, new]), self._space[:, :m]
        self._table[:, first:], self._outside[new] = self._all[:, new], False
        self.source.admit(self.features, first)

    def _scan(self, fresh: bool = False) -> None:
        """Make the unpenalised coefficients optimal, and take every slope anew from the data."""
        source = self.source
        slope, error = (source.start, source.total) if fresh else source.scan(self.features, self.values)
        if 0 < self._free <= _LARGEST_GRAM:
            root, free, pull = self._free_root, self.values[: self._free], slope[self.features[: self._free]]
            if self.positive:
                a = root.full()
                free[:] = non_negative(a, a @ free + root.inverse().T @ pull[root.kept])
            else:
                free += root.solve(pull[None])[0]
            slope, error = source.scan(self.features, self.values)
        self._record(slope, error)

    def _record(self, slope: np.ndarray, error: float) -> None:
        self._all[SLOPE], self._all[COEF, self.features], self._error[0] = slope, self.values, error
        self._table[SLOPE] = slope[self.features]

    @lazy
    def _free_root(self) -> Root:
        root = cholesky_root(self.source.cross(self.features[: self._free], 0), 1e-13)
        assert root is not None
        return root

    def _wants_gram(self, epochs: int) -> bool:
        source, m = self.source, len(self.features)
        if isinstance(source, Products):
            return True
        if m > _LARGEST_GRAM or m == 0:
            return m == 0
        cost = source.epoch_cost(self.features)
        if isinstance(source, SparseColumns):
            return epochs >= _PATIENCE or (self._known > 0 and m * m < 8 * cost) or m**3 < 10 * cost * (epochs - 20)
        return epochs >= _PATIENCE or m * m < 4 * cost or m < 500

    def _on_gram(self, terms: Terms, tolerance: float, max_epochs: int) -> tuple[int, float]:
        m, known, active = len(self.features), self._known, self._active
        if m > len(self._gram):
            # Memory is touched only as it is used, so it is cheaper to ask for much than to ask again.
            size = max(m, min(4 * m + 1000, len(self._outside), _LARGEST_GRAM))
            self._gram = enlarged(self._gram[:known, :known], size, padded(size) | PAD)
            slots, used = size + size // 8 + 2, active.used[0]
            width = padded(slots + PAD) | PAD
            r, rows = enlarged(active.r[:used, :used], slots, width), enlarged(active.rows, SCRATCH_ROWS, width)
            slot = np.concatenate([active.slot, np.full(size - len(active.slot), -1)])
            active = self._active = ActiveSet(r, rows, enlarged(active.feature, slots), slot, active.used)
        if m > known:
            rows = self.source.cross(self.features, known)
            self._gram[known:m, :m], self._gram[:known, known:m], self._known = rows, rows[:, :known].T, m
        max_epochs = min(max_epochs, 1 << 62)
        return gram_descent(self._gram, self._table, terms, active, self._error, tolerance, max_epochs, BUDGET)

    def _on_columns(self, terms: Terms, max_epochs: int) -> int:
        source, table = self.source, self._table
        assert isinstance(source, Columns)
        n, start = source.n, padded(source.n)
        iterates = min(_ANDERSON_ITERATES, max_epochs)
        repeats = max(1, min(_ROUND_COST // (source.epoch_cost(self.features) + 1), 4, max_epochs // iterates))
        past = np.zeros((iterates + 1, start + len(self.features)))
        past[0, :n], past[0, start:] = source.residual_of(table[COEF]), table[COEF]
        residual_descent(source.dense, source.sparse, self.features, source.shift, table, terms, past, repeats)

        def objective(state: np.ndarray) -> float:
            r, b = state[:n], state[start:]
            offset = inner(b, source.shift[self.features]) if isinstance(source, SparseColumns) else 0.0
            return (inner(r, r) - offset**2) / 2 + self._penalty(terms, b)

        # Anderson: the affine combination of the iterates whose steps most nearly cancel.
        steps = np.diff(past[:, start:], axis=0) * np.sqrt(table[SQUARE])
        with contextlib.suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
            mix = np.linalg.solve(steps @ steps.T, np.ones(iterates))
            guess = mix / mix.sum() @ past[1:]
            if objective(guess) < objective(past[-1]) and not (self.positive and guess[start:].min() < 0):
                table[COEF] = guess[start:]
        return iterates * repeats
