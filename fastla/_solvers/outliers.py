"""Logistic regression beside entries that are many orders of magnitude larger than the rest of their column.

Such a row only demands to be on the right side of the boundary, but in float64 its curvature leaves no digits for the
other rows'. Drawn in to a million times the column's spread, it makes nearly the same demand and hides nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse, special

from fastla._checks import FLOAT64, is_sparse
from fastla._solvers.design import linear_scores
from fastla._solvers.logistic import LogisticFit, Newton
from fastla._solvers.sources import sample_rows

_DRAWN_IN, _HUGE = 1e6, 1e8  # times the spread of a column


def fit_despite_outliers(pose: Callable[[Any], Newton], solve: Callable[[Newton], LogisticFit], x: Any) -> LogisticFit:
    """The fit to `x` or, if that has the higher objective on `x`, the fit with its huge entries drawn in."""
    fit = solve(newton := pose(x))
    if (tame := _drawn_in(x, newton.reach)) is None:
        return fit
    return min(fit, solve(pose(tame)), key=lambda found: _objective(newton, found))


def _objective(newton: Newton, fit: LogisticFit) -> float:
    """From X as it is, since its mean may be huge too."""
    scores = linear_scores(newton.x, fit.coef, fit.intercept)
    scores = np.c_[np.zeros(len(scores)), scores] if newton.k == 1 else scores
    with np.errstate(all="ignore"):
        losses = -special.log_softmax(scores, axis=1).T.ravel()[newton.own]
        return float(losses @ newton.w) + newton.penalty(np.c_[fit.coef, fit.intercept])


def _suspects(x: Any, reach: np.ndarray) -> np.ndarray:
    """The columns that could have a huge entry, given how far from its mean each reaches at most."""
    if is_sparse(x):
        return np.flatnonzero(reach > _HUGE * float(np.abs(x.data).min(where=x.data != 0, initial=np.inf)))
    gaps = np.diff(np.sort(sample_rows(x), axis=0).astype(FLOAT64), axis=0)
    return np.flatnonzero(reach > _HUGE * gaps.min(axis=0, where=gaps > 0, initial=np.inf))


def _drawn_in(x: Any, reach: np.ndarray) -> Any:
    """A float64 copy in which the huge entries of each row have shrunk by one factor; None if there are none."""
    if not len(suspects := _suspects(x, reach)):
        return None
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
        return None
    tame = (x.tolil() if is_sparse(x) else x).astype(FLOAT64)
    for rows, j, centre, offsets in cells:
        tame[rows, np.full(len(rows), j)] = centre + shrink[rows] * offsets
    return sparse.csr_array(tame) if is_sparse(x) else tame
