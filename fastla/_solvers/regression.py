"""The data of a regression, with the summaries that its solvers share."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from fastla._checks import FLOAT64, as_floats, is_sparse, require_finite
from fastla._solvers.design import Design, Gradient, column_statistics, exact_sums, gradient_terms, merge_terms
from fastla._solvers.lazy import lazy
from fastla._solvers.moments import Factor, Moments, count_rows, factor, householder_factor, merge_moments, moments
from fastla._solvers.products import column_moments

EMPTY_FOLD = "cv gave a split whose training or test rows are none, or all have sample_weight zero."
SAMPLE = 128  # the fewest rows on which a dependence is checked
_MERGED_SETS = 62  # the sets to which a row belongs are the bits of one integer
_MERGED_CELLS = 1 << 25


def as_targets(value: Any, n: int, name: str) -> np.ndarray:
    """A vector or matrix with `n` rows, as a finite float64 matrix."""
    y = as_floats(value, name).astype(FLOAT64, copy=False)
    if y.ndim not in (1, 2) or len(y) != n or y.size == 0:
        raise ValueError(f"{name} must have shape ({n},) or ({n}, n_targets), one row a sample; got shape {y.shape}.")
    require_finite(y, name)
    return y[:, None] if y.ndim == 1 else y


def as_coefficients(values: np.ndarray, dtype: np.dtype, names: str = "X and y") -> np.ndarray:
    """A C-ordered copy in `dtype`, which must have the range."""
    with np.errstate(over="ignore"):
        values = values.astype(dtype, order="C")
    if not np.isfinite(values).all():
        raise ValueError(f"The coefficients overflow {dtype}; bring {names} to closer scales.")
    return values


class Regression:
    """Checked data: X dense or sparse, Y a finite float64 matrix with a column a target, and weights or None.

    Each summary is computed when first asked for, and may be set beforehand. Data that is not `in_memory` has the
    same summaries, but its rows can be reached only through `reduce`.
    """

    in_memory = True

    def __init__(self, x: Any, y: np.ndarray, weights: np.ndarray | None, intercept: bool) -> None:
        self.x, self.y, self.weights, self.intercept = x, y, weights, intercept
        self.sparse, self.n_features = is_sparse(x), x.shape[1]
        self.dtype, (self.length, self.n_targets) = x.dtype, y.shape
        self.n_rows, self.weight = count_rows(y, weights, None)

    @property
    def tall(self) -> bool:
        return self.n_rows > self.n_features

    def reduce(self, func: Callable[["Regression"], Any], merge: Callable[[list[Any]], Any]) -> Any:
        """One pass: `func` of each block of rows, where `merge` joins the results of neighbours. Here there is one."""
        return func(self)

    def require_finite(self) -> None:
        require_finite(self.x.data if self.sparse else self.x, "X")

    def sample(self) -> np.ndarray:
        """Some of the rows of X that have weight, dense."""
        rows = np.arange(self.length) if self.weights is None else np.flatnonzero(self.weights)
        x = self.by_rows[rows[:: len(rows) // SAMPLE | 1]]
        return x.toarray() if self.sparse else x

    def y_peaks(self) -> np.ndarray:
        return np.abs(self.y.T).max(axis=1)

    @lazy
    def by_rows(self) -> Any:
        return self.x.tocsr() if self.sparse else self.x

    @lazy
    def by_columns(self) -> Any:
        return self.x.tocsc() if self.sparse else self.x

    @lazy
    def moments(self) -> Moments:
        return moments(self.by_rows, self.y, self.weights, dtype=FLOAT64)

    @lazy
    def factor(self) -> Factor:
        return householder_factor(self.by_rows, self.y, self.weights)

    def quick_factor(self) -> Factor:
        """Like `factor`, but by Cholesky where that loses nothing."""
        return factor(self.by_rows, self.y, self.weights)

    @lazy
    def columns(self) -> tuple[np.ndarray, np.ndarray]:
        """The shift of each column of X, which is its mean if there is an intercept, and its mean square about that."""
        return column_statistics(self.x, self.weights, self.intercept)

    @lazy
    def design(self) -> Design:
        return Design(self.by_rows, *self.columns)

    @lazy
    def y_shift(self) -> np.ndarray:
        return np.add(*column_moments(self.y, self.weights)[:2]) if self.intercept else np.zeros(self.y.shape[1])

    @lazy
    def targets(self) -> np.ndarray:
        """Y less its shift, a row a target."""
        return np.ascontiguousarray((self.y - self.y_shift).T)

    def gram(self, summary: Moments) -> np.ndarray:
        """Z'WZ for Z = [X, Y] less its shift. The shifts are then taken from `summary`, which saves a pass."""
        p = self.n_features
        gram = summary.scatter if self.intercept else summary.about_zero()
        shift = summary.mean if self.intercept else np.zeros(len(gram))
        vars(self).setdefault("columns", (shift[:p], gram.diagonal()[:p] / self.weight))
        vars(self).setdefault("y_shift", shift[p:])
        return gram

    def intercepts(self, coef: np.ndarray, which: Any = slice(None)) -> np.ndarray:
        """The intercepts that go with the rows of `coef`, which are fits to the targets `which`."""
        return self.y_shift[which] - np.einsum("kp,p->k", coef, self.columns[0])

    def squared_errors(self, coef: np.ndarray) -> np.ndarray:
        """The weighted sum of squared errors of each row of `coef` on its target, with no intercept."""
        with np.errstate(over="ignore", invalid="ignore"):
            return Design(self.by_rows).residual(coef, np.zeros(len(coef)), self.y.T, self.weights).loss

    def exact_gradient(self, shift: np.ndarray, coef: np.ndarray, intercept: np.ndarray, which: Any) -> Gradient:
        """Of fits to the targets `which`, in double-double arithmetic; see `gradient_terms`."""

        def terms(block: Regression) -> np.ndarray:
            return gradient_terms(block.by_rows, shift, coef, intercept, block.y.T[which], block.weights)

        sums = exact_sums(self.reduce(terms, merge_terms)).reshape(len(coef), -1)
        return Gradient(sums[:, -1], sums[:, -2], sums[:, :-2])

    def subset(self, rows: np.ndarray) -> "Regression":
        """The chosen rows, copied."""
        weights = None if self.weights is None else self.weights[rows]
        return Regression(self.by_rows[rows], self.y[rows], weights, self.intercept)

    def masked(self, rows: np.ndarray, summary: Moments | None = None) -> "Regression":
        """The chosen rows, as a change of weights. `summary` is their moments, if known."""
        counts = np.bincount(rows, minlength=len(self.y)).astype(FLOAT64)
        part = Regression(self.x, self.y, counts if self.weights is None else counts * self.weights, self.intercept)
        if summary is None:
            part.by_columns = self.by_columns
        else:
            part.moments, part.by_rows = summary, self.by_rows
        return part

    def moments_of(self, sets: Sequence[np.ndarray]) -> Iterator[Moments]:
        """The moments of each set of rows. Rows that are in the same sets are read once, and their moments merged."""
        q = self.n_features + self.y.shape[1]
        if len(sets) <= _MERGED_SETS and all(len(rows) and np.bincount(rows).max() == 1 for rows in sets):
            member = np.zeros(len(self.y), np.int64)
            for bit, rows in enumerate(sets):
                member[rows] |= 1 << bit
            kinds = np.unique(member[member > 0])
            if len(kinds) <= min(2 * len(sets), _MERGED_CELLS // (q * q)):
                atoms = [
                    moments(self.by_rows, self.y, self.weights, np.flatnonzero(member == k), FLOAT64) for k in kinds
                ]
                if member.all():
                    vars(self).setdefault("moments", merge_moments(atoms))
                return (merge_moments(list(compress(atoms, kinds >> bit & 1))) for bit in range(len(sets)))
        return (moments(self.by_rows, self.y, self.weights, rows, FLOAT64) for rows in sets)
