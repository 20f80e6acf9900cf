"""Logistic regression beside entries that are many orders of magnitude larger than the rest of their column.

Such a row only demands to be on the right side of the boundary, but in float64 its curvature leaves no digits for the
other rows'. Drawn in to under a million times the column's spread, it makes nearly the same demand and hides nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from fastla._checks import FLOAT64, is_sparse
from fastla._solvers.design import linear_scores
from fastla._solvers.logistic import LogisticFit, Newton
from fastla._solvers.sources import sample_rows

_DRAWN_IN, _HUGE = 3e5, 1e6  # times the spread of a column
_TIED = 30  # a class whose score is further behind has no share in a row


class _Column(NamedTuple):
    """The huge entries of one column."""

    number: int
    rows: np.ndarray
    centre: float
    offsets: np.ndarray
    shrink: np.ndarray  # of each offset


def fit_despite_outliers(pose: Callable[[Any], Newton], solve: Callable[[Newton], LogisticFit], x: Any) -> LogisticFit:
    """The fit to `x` or, if that has the higher objective on `x`, the fit with its huge entries drawn in."""
    fit = solve(newton := pose(x))
    tame, columns = _drawn_in(x, newton.reach)
    if not columns:
        return fit
    other = solve(pose(tame))
    return min(fit, other, _with_ties_kept(other, columns), key=lambda found: _objective(newton, found))


def _with_ties_kept(fit: LogisticFit, columns: list[_Column]) -> LogisticFit:
    """Classes that compete for a huge entry differ in its slope by next to nothing, which must shrink as it grows."""
    coef = fit.coef.copy()
    for column in columns:
        slopes = coef[:, column.number]
        for row in {column.offsets.argmin(), column.offsets.argmax()}:
            scores = slopes * column.offsets[row] * column.shrink[row]
            lead, tied = slopes[scores.argmax()], scores > scores.max() - _TIED
            slopes[tied] = lead + (slopes[tied] - lead) * column.shrink[row]
    return fit._replace(coef=coef)


def _objective(newton: Newton, fit: LogisticFit) -> float:
    """From X as it is, since its mean may be huge too."""
    scores = linear_scores(newton.x, fit.coef, fit.intercept)
    scores = np.c_[np.zeros(len(scores)), scores] if newton.k == 1 else scores
    with np.errstate(all="ignore"):
        losses = -special.log_softmax(scores, axis=1).T.ravel()[newton.own]
        return float(losses @ newton.w) + newton.penalty(np.c_[fit.coef, fit.intercept])


def _suspects(x: Any, reach: np.ndarray) -> np.ndarray:
    """The columns that may have a huge entry, going by a sample. No entry is further from its mean than `reach`."""
    if is_sparse(x):
        sample = np.abs(x.data[:: x.nnz // 1000 + 1])
        limit = _HUGE * np.float64(np.median(sample[sample > 0]) if sample.any() else np.inf)
        return np.unique(x.indices[np.abs(x.data) > limit]) if reach.max() > limit / 2 else x.indices[:0]
    gaps = np.diff(np.sort(sample_rows(x), axis=0).astype(FLOAT64), axis=0)
    middle = np.maximum(np.count_nonzero(gaps, axis=0) - 1, 0) // 2
    usual = np.sort(np.where(gaps > 0, gaps, np.inf), axis=0)[middle, np.arange(x.shape[1])]
    return np.flatnonzero(reach > _HUGE * usual)


def _drawn_in(x: Any, reach: np.ndarray) -> tuple[Any, list[_Column]]:
    """A float64 copy in which the huge entries of each row have shrunk by one factor, if there are any."""
    if not len(suspects := _suspects(x, reach)):
        return x, []
    by_columns, shrink, cells = x.tocsc() if is_sparse(x) else x, np.ones(x.shape[0]), []
    for j in suspects:
        column = (by_columns[:, [j]].toarray()[:, 0] if is_sparse(x) else x[:, j]).astype(FLOAT64)
        centre = np.quantile(column, 0.5, method="lower")
        gaps = np.abs(column - centre)
        spread = np.quantile(gaps[gaps > 0], 0.5, method="lower") if gaps.any() else 0.0
        if gaps.max() > _HUGE * spread:
            rows = np.flatnonzero(gaps > _DRAWN_IN * spread)
            shrink[rows] = np.minimum(shrink[rows], _DRAWN_IN * spread / gaps[rows])
            cells.append((rows, j, centre, column[rows] - centre))
    if not cells:
        return x, []
    tame = (x.tolil() if is_sparse(x) else x).astype(FLOAT64)
    columns = [_Column(j, rows, centre, offsets, shrink[rows]) for rows, j, centre, offsets in cells]
    for j, rows, centre, offsets, factors in columns:
        tame[rows, np.full(len(rows), j)] = centre + factors * offsets
    return sparse.csr_array(tame) if is_sparse(x) else tame, columns
