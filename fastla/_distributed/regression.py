"""The data of a regression or a decomposition that stays in its blocks. Each summary is one pass, merged as a tree."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastla._distributed.blocks import Blocks, block_matrix, block_weights, is_frame, per_row, require_weight, width
from fastla._distributed.graph import require_room
from fastla._solvers.lazy import lazy
from fastla._solvers.moments import (
    Factor,
    Moments,
    merge_factors,
    merge_moments,
    no_moments,
    require_range,
    safe_factor,
)
from fastla._solvers.regression import EMPTY_FOLD, SAMPLE, Regression, as_targets


class Runs:
    """A sorted set of row numbers, which may repeat, as runs of consecutive ones. A fold of `KFold` has one or two."""

    def __init__(self, starts: Any, stops: Any) -> None:
        self.starts, self.stops = np.asarray(starts, np.int64), np.asarray(stops, np.int64)

    @classmethod
    def of(cls, rows: Any) -> "Runs":
        if isinstance(rows, Runs):
            return rows
        rows = np.sort(rows)
        last = np.flatnonzero(np.diff(rows, append=-1) != 1)
        return cls(rows[np.append(0, last[:-1] + 1)], rows[last] + 1)

    def within(self, start: int, stop: int) -> "Runs":
        """Those from `start` to `stop`, counted from `start`."""
        span = slice(self.stops.searchsorted(start, "right"), self.starts.searchsorted(stop))
        return Runs(np.maximum(self.starts[span], start) - start, np.minimum(self.stops[span], stop) - start)

    def __len__(self) -> int:
        return int((self.stops - self.starts).sum())

    def rows(self) -> np.ndarray:
        sizes = self.stops - self.starts
        return np.arange(len(self)) + np.repeat(self.stops - sizes.cumsum(), sizes)


class _Summaries(NamedTuple):
    length: int
    moments: list[Moments]  # of all the rows, and then of each set; infinite if the squares overflow


class _Roots(NamedTuple):
    factor: Factor
    sample: np.ndarray
    y_peaks: np.ndarray


class SpreadRegression(Regression):
    """It has no `x`. Reading `y` or `weights` gathers them, which only results with an entry for each row need."""

    in_memory = sparse = False

    def __init__(self, X: Any, y: Any, weights: Any, intercept: bool, dtype: np.dtype) -> None:
        self.n_features, self.intercept, self.dtype = width(X), intercept, dtype
        y = per_row(y, "y")
        self.vector = y is not None and np.ndim(y) < 2
        if y is None or self.vector:
            self.n_targets = int(self.vector)
        else:
            self.n_targets = width(y, "y") if is_frame(y) else np.shape(y)[1]
        require_room(self.n_features + self.n_targets)
        self.blocks, self._weighted = Blocks(X, y=y, sample_weight=weights), weights is not None
        self._chosen: Runs | None = None

    def reduce(self, func: Callable[[Regression], Any], merge: Callable[[list[Any]], Any]) -> Any:
        self.blocks.settle()
        return self._in_any_order(func, merge)

    def _in_any_order(self, func: Callable[[Regression], Any], merge: Callable[[list[Any]], Any]) -> Any:
        run = partial(_on_block, self.dtype, self.intercept, func)
        if self._chosen is None:
            return self.blocks.reduce(partial(run, None), merge)
        return self.blocks.reduce([partial(run, runs) if runs else None for runs in self._cut(self._chosen)], merge)

    def _cut(self, runs: Runs) -> list[Runs]:
        self.blocks.settle()
        stops = np.cumsum(self.blocks.lengths)
        return [runs.within(stop - length, stop) for stop, length in zip(stops, self.blocks.lengths, strict=True)]

    @lazy
    def _summaries(self) -> _Summaries:
        return _with_weight(self._in_any_order(partial(_summarise, []), _merge_summaries))

    @lazy
    def _roots(self) -> _Roots:
        roots = self._in_any_order(_roots, _merge_roots)
        require_weight(roots.factor.weight)
        return roots

    @lazy
    def length(self) -> int:
        return self._summaries.length

    @lazy
    def n_rows(self) -> int:  # type: ignore[override]
        return self._summaries.moments[0].n_rows

    @lazy
    def weight(self) -> float:  # type: ignore[override]
        return self._summaries.moments[0].weight

    @lazy
    def moments(self) -> Moments:
        return _in_range(self._summaries.moments[0])

    @lazy
    def factor(self) -> Factor:
        return self._roots.factor

    def quick_factor(self) -> Factor:
        summary = self._summaries.moments[0]
        return (np.isfinite(summary.scatter).all() and safe_factor(summary)) or self.factor

    def sample(self) -> np.ndarray:
        return self._roots.sample if "_roots" in vars(self) else self._in_any_order(Regression.sample, _merge_samples)

    def y_peaks(self) -> np.ndarray:
        return self._roots.y_peaks

    def require_finite(self) -> None:
        """The first pass has checked that, or raises here."""
        require_weight(self.weight)

    @lazy
    def columns(self) -> tuple[np.ndarray, np.ndarray]:
        self.gram(self.moments)
        return self.columns

    @lazy
    def y_shift(self) -> np.ndarray:
        self.gram(self.moments)
        return self.y_shift

    @lazy
    def y(self) -> np.ndarray:  # type: ignore[override]
        return self.reduce(lambda block: block.y, np.concatenate)

    @lazy
    def weights(self) -> np.ndarray | None:  # type: ignore[override]
        return self.reduce(lambda block: block.weights, np.concatenate) if self._weighted else None

    def k_folds(self, k: int) -> list[tuple[Any, Any]]:
        """The training and test rows of an unshuffled `KFold`, without a number for each row."""
        n = sum(self.blocks.lengths)
        if k > n:
            raise ValueError(f"Cannot have n_splits={k} greater than the number of samples: n_samples={n}.")
        cuts = [fold * (n // k) + min(fold, n % k) for fold in range(k + 1)]
        return [(Runs([0, b], [a, n]), Runs([a], [b])) for a, b in itertools.pairwise(cuts)]

    def subset(self, rows: Any) -> "SpreadRegression":
        """The chosen rows, in the order of X."""
        part = copy.copy(self)
        part.__dict__ = {name: value for name, value in vars(self).items() if not hasattr(type(self), name)}
        part._chosen = Runs.of(rows)
        return part

    def rows(self) -> np.ndarray:
        """The numbers of the rows of a `subset`."""
        assert self._chosen is not None
        return self._chosen.rows()

    def masked(self, rows: Any, summary: Moments | None = None) -> "SpreadRegression":
        part = self.subset(runs := Runs.of(rows))
        if summary is not None:
            part._summaries = _Summaries(len(runs), [summary])
        return part

    def moments_of(self, sets: Sequence[Any]) -> Iterator[Moments]:
        require_room(self.n_features + self.n_targets, len(sets) + 1)
        by_block = zip(*(self._cut(Runs.of(rows)) for rows in sets), strict=True)
        funcs = [partial(_on_block, self.dtype, self.intercept, partial(_summarise, own), None) for own in by_block]
        length, (whole, *parts) = _with_weight(self.blocks.reduce(funcs, _merge_summaries))
        self._summaries = _Summaries(length, [whole])
        if not all(part.weight for part in parts):
            raise ValueError(EMPTY_FOLD)
        return map(_in_range, parts)


def _on_block(dtype: np.dtype, intercept: bool, func: Any, chosen: Runs | None, x: Any, y: Any, weights: Any) -> Any:
    n = x.shape[0]
    targets = np.empty((n, 0)) if y is None else as_targets(y, n, "y")
    block = Regression(block_matrix(x, dtype), targets, block_weights(weights, n), intercept)
    return func(block if chosen is None else block.subset(chosen.rows()))


def _summarise(sets: Sequence[Runs], block: Regression) -> _Summaries:
    q = block.n_features + block.n_targets
    try:
        found = block.moments_of([runs.rows() for runs in sets if runs]) if any(sets) else iter(())
        parts = [next(found) if runs else no_moments(q) for runs in sets]
        return _Summaries(block.length, [block.moments, *parts])
    except ValueError:  # QR may yet have the range
        block.require_finite()
        overflowed = no_moments(q)._replace(n_rows=block.n_rows, weight=block.weight, scatter=np.full((q, q), np.inf))
        return _Summaries(block.length, [overflowed] * (1 + len(sets)))


def _merge_summaries(parts: list[_Summaries]) -> _Summaries:
    with np.errstate(all="ignore"):
        merged = [merge_moments(same) for same in zip(*(part.moments for part in parts), strict=True)]
    return _Summaries(sum(part.length for part in parts), merged)


def _with_weight(summaries: _Summaries) -> _Summaries:
    require_weight(summaries.moments[0].weight)
    return summaries


def _in_range(summary: Moments) -> Moments:
    require_range(summary.scatter.diagonal())
    return summary


def _roots(block: Regression) -> _Roots:
    return _Roots(block.factor, block.sample(), block.y_peaks())


def _merge_roots(parts: list[_Roots]) -> _Roots:
    factors, samples, peaks = zip(*parts, strict=True)
    return _Roots(merge_factors(factors), _merge_samples(samples), np.max(peaks, axis=0))


def _merge_samples(samples: Sequence[np.ndarray]) -> np.ndarray:
    rows = np.concatenate(samples)
    return rows[:: len(rows) // SAMPLE | 1].copy()
