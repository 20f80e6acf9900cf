"""Alternating least squares for ratings and implicit feedback; `kernels.als` states a row's problem.

Biases are two more columns of the factors: a user is (p, b, 1) and an item (q, 1, b), so a prediction is one dot
product and the row solvers only have to leave the constant alone.
"""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastla._runtime.blas import single_blas_thread
from fastla._runtime.machine import LINE_BYTES, VECTOR_BYTES
from fastla._runtime.team import launch, threads_for
from fastla._solvers.entries import positive_counts, row_weights
from fastla._solvers.feature_map import FeatureMap
from fastla._solvers.products import gram_matrix, multiply
from fastla._solvers.svd import leading_signs
from fastla.kernels import als as kernel
from fastla.kernels.als import IMPLICIT, UNWEIGHTED, Entries, Terms

USERS, ITEMS = 0, 1
_STEPS, _MOST_STEPS = 2, 10  # conjugate gradients for each row in a sweep
ROW_COST = 16  # a row's overhead, in entries
_TASK_COST = 2048  # entries
_LAUNCH_CYCLES = 4e8  # for each thread
_SMALL_PRODUCT = 1 << 24  # multiplications that take too little time to repay compiling
_SAMPLE = 2048  # entries that estimate a typical y
_RIDGE = {4: 1e-6, 8: 1e-11}  # by the factors' bytes: well above what rounding leaves of a direction that Y lacks
_GRAM_ROWS = 8192  # converted to float64 at a time
_SHRINK = 0.1  # what features explain of a factor keeps this much penalty, or the other side would overfit along it


class Settings(NamedTuple):
    n_factors: int
    regularization: float
    bias_regularization: float | None = None  # None for no biases
    scale_by_count: bool = False
    nonnegative: bool = False
    exact: bool = False
    feature_regularization: float = 1.0
    start: float = 0.01  # least size of the first factors for ratings of size 1
    spread: float = 1.0  # the standard deviation of such ratings; the rest of their size is their mean

    @property
    def columns(self) -> int:
        return self.n_factors + 2 * (self.bias_regularization is not None)


class Factors(NamedTuple):
    """One side of a model."""

    rows: np.ndarray  # padded, with the bias and the constant
    coef: np.ndarray  # `FeatureMap.table`, with the bias in the last column; no rows without features
    feature_mean: np.ndarray


def paired_dots(x: np.ndarray, y: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """``x[rows[j]] . y[columns[j]]`` in float64, for valid int32 indices and contiguous rows."""
    out = np.empty(len(rows))
    launch(kernel.paired_dots, threads_for(len(out) * (20 + x.shape[1])), x, y, rows, columns, len(out), out)
    return out


def blank_rows(count: int, side: int, settings: Settings, dtype: Any) -> np.ndarray:
    """Zero factors as the row solvers take them. Several start on a cache line."""
    size = np.dtype(dtype).itemsize
    width = -(-settings.columns * size // VECTOR_BYTES) * VECTOR_BYTES // size
    space = np.zeros(count * width + LINE_BYTES // size, dtype)
    first = -space.ctypes.data % LINE_BYTES // size if count > 1 else 0
    rows = space[first : first + count * width].reshape(count, width)
    if settings.bias_regularization is not None:
        rows[:, settings.n_factors + 1 - side] = 1
    return rows


def gram(y: np.ndarray) -> np.ndarray:
    """Y'Y in float64."""
    if y.size * y.shape[1] < _SMALL_PRODUCT:
        with single_blas_thread():
            return (y.T @ y).astype(np.float64)
    out = np.empty((y.shape[1],) * 2)
    gram_matrix(y, out)
    return out


def exact_gram(y: np.ndarray) -> np.ndarray:
    """Y'Y from products in float64; one from float32 may be indefinite."""
    total = np.zeros((y.shape[1],) * 2)
    for at in range(0, len(y), _GRAM_ROWS):
        total += gram(y[at : at + _GRAM_ROWS].astype(np.float64))
    return total


def rotated(rows: np.ndarray, basis: np.ndarray, out: np.ndarray) -> np.ndarray:
    (np.matmul if rows.size * len(basis) < _SMALL_PRODUCT else multiply)(rows, basis, out)
    return out


def sample_of(e: Entries, before: int = 0, total: int | None = None) -> Entries:
    """Evenly spaced entries, without their rows. If `e` is a part of `total` entries, `before` of them precede it."""
    step = max(1, (total or len(e.values)) // _SAMPLE)
    some = slice(-before % step, None, step)
    return Entries(e.indptr[:0], e.indices[some], e.values[some], e.weights[some], e.kind)


def _steps(sample: Entries) -> int:
    """Large and uneven weights make a row's problem ill-conditioned, and need more conjugate gradients."""
    if sample.kind == UNWEIGHTED:
        return _STEPS
    weights = np.abs(sample.values if sample.kind == IMPLICIT else sample.weights, dtype=float)
    size = math.sqrt(np.mean(weights * weights))
    spread = size / max(np.median(weights), 20 if sample.kind == IMPLICIT else 1e-300)
    excess = max(1, spread**2, size / 35 if sample.kind == IMPLICIT else 1)
    return round(min(_MOST_STEPS, _STEPS + math.log2(excess)))


class Side(abc.ABC):
    """The users or the items, and the plan for solving them. A subclass holds the entries and the factors."""

    rows: np.ndarray  # the padded factors
    prior: np.ndarray | None = None  # like `rows`: what the features predict

    def __init__(self, side: int, settings: Settings, active: np.ndarray, sample: Entries, features: Any) -> None:
        self.side, self.settings, self.active, self.sample = side, settings, active, sample
        self.dtype = sample.values.dtype
        self.maps: list[tuple[FeatureMap, slice, float]] = []  # each with its columns and their penalty
        if features is not None:
            self._attach(features)

    @abc.abstractmethod
    def weights(self) -> np.ndarray:
        """Of each row's entries together."""

    @abc.abstractmethod
    def start(self, seed: int) -> None:
        """Set the factors of the rows that have entries to `first_factors`."""

    @abc.abstractmethod
    def sampled_by(self, other: Any) -> np.ndarray:
        """The factors that the `sample` of the other side's entries refers to."""

    @abc.abstractmethod
    def gram(self) -> np.ndarray:
        """The `implicit_gram` of the factors."""

    @abc.abstractmethod
    def turn(self, basis: np.ndarray) -> None:
        """Multiply the factors by an orthogonal matrix that has the padded width."""

    @abc.abstractmethod
    def solve(self, other: Any, g: np.ndarray, steps: int) -> np.ndarray:
        """`LocalSide.solve_against` the other side's factors."""

    def _attach(self, features: Any) -> None:
        settings, ones = self.settings, self.active.astype(float)
        k, ridge = settings.n_factors, settings.feature_regularization
        weights = self.weights() if settings.scale_by_count else ones
        self.maps.append((FeatureMap(features, weights, ridge, _SHRINK, k), slice(k), settings.regularization))
        if settings.bias_regularization is not None:
            column = slice(k + self.side, k + self.side + 1)
            self.maps.append((FeatureMap(features, ones, ridge, 0, 1), column, settings.bias_regularization))

    def update_prior(self) -> float:
        """Fit the feature maps to the factors, and return their penalty."""
        total = 0.0
        if self.maps:
            rows = self.rows
            self.prior = np.zeros_like(rows)
            for feature_map, columns, strength in self.maps:
                self.prior[:, columns], penalty = feature_map.update(rows[:, columns])
                total += strength * penalty
        return total

    def improve(self, other: "Side") -> np.ndarray:
        """Half a sweep; returns the objective and its penalty.

        For conjugate gradients, both sides first turn into the eigenbasis of Y'Y, which changes neither a prediction
        nor the penalty. There the dense term of implicit feedback is diagonal, and a diagonal preconditioner is good.
        """
        k, implicit = self.settings.n_factors, self.sample.kind == IMPLICIT
        if self.settings.exact:
            dense = other.gram() if implicit else np.zeros((self.settings.columns,) * 2)
            return self.update_prior() + self.solve(other, dense, 0)
        sample = other.sampled_by(self)
        basis, g = np.eye(sample.shape[1], dtype=self.dtype), np.zeros((2, sample.shape[1]), self.dtype)
        dense = other.gram() if implicit else gram(sample) / len(sample)
        if not np.isfinite(dense).all():
            return np.full(2, np.nan)
        values, vectors = np.linalg.eigh(dense[:k, :k])
        basis[:k, :k] = vectors * leading_signs(vectors.T)  # or rounding could flip a factor
        if implicit:  # a few entries dominate a row, so a typical y says little about directions
            g[0, :k], g[1, :k] = np.maximum(values, 0), np.vdot(sample, sample) / (len(sample) * k)
        else:  # a direction that Y hardly has must not get a huge step
            g[1, :k], g[1, k:] = np.maximum(values, 0) + 1e-3 * values.mean(), dense.diagonal()[k:]
        for side in (self, other):
            side.turn(basis)
            for feature_map, columns, _ in side.maps[:1]:
                feature_map.rotate(basis[columns, columns])
        return self.update_prior() + self.solve(other, g, _steps(self.sample))

    def result(self) -> Factors:
        """The factors so far, where a row without entries is what its features predict."""
        self.update_prior()
        if self.prior is None:
            return Factors(
                self.rows, np.empty((0, min(self.settings.columns, self.settings.n_factors + 1))), np.empty(0)
            )
        rows, k = self.rows.copy(), self.settings.n_factors
        for _, columns, _ in self.maps:
            rows[~self.active, columns] = self.prior[~self.active, columns]
        if self.settings.nonnegative:
            np.maximum(rows[:, :k], 0, out=rows[:, :k])
        coef = np.hstack([feature_map.table() for feature_map, _, _ in self.maps])
        first = self.maps[0][0]
        for j, (feature_map, _, _) in enumerate(self.maps[1:], k):  # refer all columns to one mean
            coef[-1, j] += (first.mean - feature_map.mean) @ coef[:-1, j]
        return Factors(rows, coef, first.mean)


def implicit_gram(rows: np.ndarray, settings: Settings) -> np.ndarray:
    """Y'Y as the row solver of these settings needs it."""
    return exact_gram(rows[:, : settings.columns]) if settings.exact else gram(rows)


class LocalSide(Side):
    """A side, or a block of its rows, in the memory of this process."""

    def __init__(self, side: int, entries: Entries, settings: Settings, features: Any = None, rows: Any = None) -> None:
        self.entries = entries
        super().__init__(side, settings, entries.indptr[1:] > entries.indptr[:-1], sample_of(entries), features)
        self.rows = blank_rows(len(self.active), side, settings, self.dtype) if rows is None else rows
        self.spare: np.ndarray | None = None  # where `turn` writes

    def weights(self) -> np.ndarray:
        return row_weights(self.entries)

    def start(self, seed: int, before: int = 0) -> None:
        """In a block, `before` rows with entries precede these."""
        draws = first_factors(before + int(self.active.sum()), self.settings, self.entries.kind, seed)
        self.rows[self.active, : self.settings.n_factors] = draws[before:]

    def sampled_by(self, other: Side) -> np.ndarray:
        return self.rows[other.sample.indices]

    def gram(self) -> np.ndarray:
        return implicit_gram(self.rows, self.settings)

    def turn(self, basis: np.ndarray) -> None:
        spare = blank_rows(len(self.rows), self.side, self.settings, self.dtype) if self.spare is None else self.spare
        self.rows, self.spare = rotated(self.rows, basis, spare), self.rows

    def solve(self, other: Side, g: np.ndarray, steps: int) -> np.ndarray:
        return self.solve_against(other.rows, g, steps)

    def solve_against(self, y: np.ndarray, g: np.ndarray, steps: int) -> np.ndarray:
        """See `solve_rows`."""
        return solve_rows(self.side, self.settings, self.entries, self.rows, self.prior, y, g, steps).sum(axis=0)


@functools.lru_cache(64)
def _terms(side: int, settings: Settings, width: int, dtype: np.dtype) -> Terms:
    """With a prior of one row of zeros."""
    k, (penalty, per_weight, free, zeros) = settings.n_factors, np.zeros((4, width), dtype)
    (per_weight if settings.scale_by_count else penalty)[:k], free[:k] = settings.regularization, 1
    if settings.bias_regularization is not None:
        penalty[k + side], free[k + side] = settings.bias_regularization, 1
    return Terms(penalty, per_weight, free, zeros[None], k, _RIDGE[dtype.itemsize])


def solve_rows(
    side: int, settings: Settings, e: Entries, x: np.ndarray, prior: Any, y: np.ndarray, g: np.ndarray, steps: int
) -> np.ndarray:
    """Improve each row of `x` by `steps` conjugate gradients, or with 0 solve it; `g` is as that solver takes it.

    Returns the objective and its penalty, for each task.
    """
    (count, width), n = x.shape, settings.columns
    if steps:
        solver, option, cycles = kernel.solve_by_gradients, steps, steps * (5 + width / 2)
        size, dtype = kernel.gradient_workspace_size(width), g.dtype
    else:
        solver, option, cycles = kernel.solve_exactly, settings.n_factors * settings.nonnegative, 30 + n * n / 4
        size, dtype = kernel.exact_workspace_size(width), np.dtype(float)
    total, cuts = len(e.indices) + ROW_COST * count, np.array([0, count])
    if total > _TASK_COST:
        cost = e.indptr + ROW_COST * np.arange(count + 1)
        cuts = np.append(cost.searchsorted(np.arange(0, total, _TASK_COST)), count)
        cuts = cuts[np.diff(cuts, prepend=-1) > 0]
    terms, threads = _terms(side, settings, width, x.dtype), min(threads_for(cycles * total), len(cuts) - 1)
    terms = terms._replace(prior=np.broadcast_to(terms.prior, x.shape) if prior is None else prior)
    work, out = np.zeros((threads, size), dtype), np.empty((len(cuts) - 1, 2))
    share = threads * math.ceil(_LAUNCH_CYCLES / (cycles * _TASK_COST))
    for at in range(0, len(out), share):
        launch(solver, threads, cuts[at:], e, terms, x, y, g, option, out[at : at + share], work)
    return out


class Arranged(NamedTuple):
    """The entries by user and by item."""

    by_user: Entries
    by_item: Entries

    @property
    def size(self) -> int:
        return len(self.by_user.values)

    def seen(self) -> tuple[np.ndarray, np.ndarray]:
        """CSR pointers, and each user's items."""
        return self.by_user.indptr, self.by_user.indices

    def fans(self) -> np.ndarray:
        """The positive entries of each item."""
        return positive_counts(self.by_item)

    def sides(self, settings: Settings, features: Sequence[Any]) -> list[Side]:
        return [LocalSide(side, self[side], settings, features[side]) for side in (USERS, ITEMS)]


def alternate(
    entries: Any,
    features: Sequence[Any],
    settings: Settings,
    seed: int,
    sweeps: int,
    watch: Callable[[float, Callable[[], tuple[Factors, Factors]]], bool] | None = None,
) -> tuple[Factors, Factors]:
    """Fit both sides to `entries`, which are `Arranged` or have its methods.

    After each sweep ``watch(objective, model)`` says whether to stop; ``model()`` is valid until it returns.
    """
    with single_blas_thread(), np.errstate(over="ignore", invalid="ignore"):
        users, items = entries.sides(settings, features)
        items.start(seed)

        def model() -> tuple[Factors, Factors]:
            return users.result(), items.result()

        for _ in range(sweeps):
            loss = float(users.improve(items)[1] + items.improve(users)[0])
            if not math.isfinite(loss):
                raise ValueError(f"The fit overflowed {users.dtype}: the values, weights or alpha are too large.")
            if watch and watch(max(loss, 0.0), model):
                break
        return model()


def fold_in(
    side: int, entries: Entries, settings: Settings, other: np.ndarray, dense: np.ndarray | None, prior: np.ndarray
) -> np.ndarray:
    """Solve new rows exactly, without padding. The columns of `entries` are the rows of the unpadded `other`."""
    rows, n, k, count = prior.copy(), settings.columns, settings.n_factors, len(entries.indices)
    if count < len(other):  # only what is needed is copied
        other = other.take(entries.indices, axis=0)
        entries = Entries(entries.indptr, np.arange(count, dtype=np.int32), *entries[2:])
    y = other
    if n < rows.shape[1] or not other.flags.c_contiguous:
        y = np.zeros((len(other), rows.shape[1]), other.dtype)
        y[:, :n] = other
    if settings.nonnegative:
        np.maximum(rows[:, :k], 0, out=rows[:, :k])
    solve_rows(side, settings, entries, rows, prior, y, np.zeros((n, n)) if dense is None else dense, 0)
    return np.ascontiguousarray(rows[:, :n])


def first_factors(count: int, settings: Settings, kind: int, seed: int) -> np.ndarray:
    k = settings.n_factors
    draws = np.random.default_rng(seed).random((count, k), np.float32)
    if kind == IMPLICIT:
        return draws * 0.3  # from a much smaller start, the penalty crushes all but the direction of popularity
    # From a small start the strong directions grow first, but only a penalty evens out the sizes of the two sides.
    small = max(settings.start, 1 / (1 + 10 * settings.regularization / settings.spread))
    size = 1 if settings.nonnegative else small
    mean, root = (1 - settings.spread**2) ** 0.25, math.sqrt(settings.spread)
    # One direction carries the mean, or random factors would have to add up to it. Noise along it is multiplied by
    # the mean, so it is made smaller. For non-negative factors it is the one farthest from their bounds.
    factors = (draws - 0.5) * (size * root / math.sqrt(k))
    if settings.nonnegative:
        factors -= (1 - root) * factors.mean(axis=1, keepdims=True)
        return np.maximum(factors + max(mean, 0.5) / math.sqrt(k), 0)
    factors[:, 0] = factors[:, 0] * root + mean
    return factors
