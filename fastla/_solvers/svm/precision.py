"""Solving in float32 where that is quicker, and proving the answer in float64."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastla._checks import FLOAT32, FLOAT64
from fastla._solvers.sources import kernel_matrix, sample_rows
from fastla._solvers.space import View, feature_view, stored_view
from fastla._solvers.svm.run import Options, run
from fastla.kernels.panel import Dense, Formula
from fastla.kernels.smo.state import (
    BETA,
    BIAS,
    DOUBT,
    GAP,
    GROWTH,
    ITERATIONS,
    LIMIT,
    LOWER,
    RESIDUAL,
    TARGET,
    UPPER,
    Batch,
)

_SMALL_TERMS = 4e7  # multiplications in a batch's kernel matrices, below which preparing float32 does not pay
_PATIENCE = 40  # pair steps a row in float32; a slower problem goes on in float64, which has Newton steps
_OVERFLOW = "The kernel values or the dual coefficients are not finite: X has values too large for this kernel."


class KernelData:
    """The training rows under a kernel or, without a formula, their kernel matrix.

    With `shared`, many problems use the same rows, and the whole matrix is computed once if the cache can hold it.
    """

    def __init__(self, x: Any, f: Formula | None, origin: np.ndarray | None = None, shared: bool = False) -> None:
        self.x, self.formula, self.origin, self.shared = x, f, origin, shared
        self._key: tuple[np.dtype, bool] | None = None
        self._view: View | None = None

    def view(self, dtype: np.dtype, thorough: bool, room: float = 0) -> View:
        """Only the latest view is kept, so there is at most one copy of the rows."""
        if self._view is None or self._key != (dtype, thorough):
            self._key, self._view = (dtype, thorough), None
            if self.formula is None:
                peak = max(np.abs(self.x.diagonal()).max(), np.abs(sample_rows(self.x)).max())
                self._view = stored_view(self.x, FLOAT64, 2.0**-52 * float(peak))
            else:
                view = self._view = feature_view(self.x, self.formula, dtype, thorough, self.origin)
                if self.shared and view.cycles > 4 and self.x.shape[0] ** 2 * dtype.itemsize < room:
                    self._view = stored_view(kernel_matrix(view.formula, view.source, view.source), dtype, view.noise)
        return self._view


def solve(data: KernelData, batch: Batch, options: Options, report: Callable[[int, float], None]) -> None:
    """Solve every problem of the batch until its gap, with the doubt that rounding leaves, is within `tol`."""
    sizes, table = np.diff(batch.start).astype(FLOAT64), batch.report
    limit = min(options.max_iter, 1 << 53) if options.max_iter >= 0 else np.maximum(2e6, 2e4 * sizes)
    large = (sizes @ sizes) * (data.x.size / data.x.shape[0] + 16) > _SMALL_TERMS
    room = 0.8 * options.cache_bytes
    rough = np.zeros(len(table))  # the error left in residuals that were computed in float32
    if large and data.formula is not None and _suits_float32(data, batch, options, room):
        table[:, LIMIT] = np.minimum(limit, _PATIENCE * sizes + 4000)
        run(data.view(FLOAT32, True), batch, options, report)
        if (table[:, GAP] + 2 * table[:, DOUBT] <= options.tol).all():
            return
        rough, room = table[:, DOUBT].copy(), 0
    view = data.view(FLOAT64, large, room)
    if view.noise == math.inf:
        raise ValueError(_OVERFLOW)
    if data.x.dtype == FLOAT32 and isinstance(view.source, Dense):  # the copy is twice the size of the rows
        options = options._replace(cache_bytes=max(options.cache_bytes - data.x.nbytes, options.cache_bytes / 4))
    table[:, LIMIT] = limit

    def rerun(problems: np.ndarray, stale: np.ndarray) -> None:
        table[:, GROWTH] = 0
        run(view, batch._replace(stale=stale.view(np.uint8), chains=np.flatnonzero(problems)), options, report)

    if rough.any():
        # Only rows near the margin need exact residuals. As the margin moves, more may come near it.
        problems, exact = ~(table[:, GAP] + 2 * rough <= options.tol), np.zeros(len(batch.rows), bool)
        stale = _near_margin(batch, options.epsilon, 1.25 * rough)
        table[~problems, DOUBT] = 0
        while problems.any():
            stale &= np.repeat(problems, np.diff(batch.start))
            rerun(problems, stale)
            exact |= stale
            stale = _near_margin(batch, options.epsilon, rough) & ~exact
            problems &= np.logical_or.reduceat(stale, batch.start[:-1])
    else:
        run(view, batch, options, report)
    # Residuals drift as updates pile up, which matters only when `tol` is near the limits of float64. Then the gap
    # that counts is that of fresh residuals, and the last pass takes no step.
    drifting = (table[:, DOUBT] > options.tol / 100) & (table[:, ITERATIONS] > 0)
    for last in (False, False, True):
        if drifting.any():
            steps = table[:, ITERATIONS].copy()
            table[:, LIMIT] = steps if last else limit
            rerun(drifting, np.ones(len(batch.rows), bool))
            drifting &= table[:, ITERATIONS] > steps
    if not np.isfinite(batch.values[BETA:]).all():
        raise ValueError(_OVERFLOW)


def _suits_float32(data: KernelData, batch: Batch, options: Options, room: float) -> bool:
    scale = max(float(np.abs(batch.values[TARGET]).max()), 1.0)
    if not 1e-5 <= options.tol <= 1e10 or scale > 1e10:
        return False
    return data.view(FLOAT32, True, room).noise * min(float(batch.values[UPPER].max()), 1) < options.tol / 32


def _near_margin(batch: Batch, epsilon: float, error: np.ndarray) -> np.ndarray:
    """The variables that could be in a violating pair, if each problem's residuals are off by up to `error`."""
    beta, lower, upper = batch.values[BETA], batch.values[LOWER], batch.values[UPPER]
    sizes = np.diff(batch.start)
    slack = np.repeat(np.maximum(batch.report[:, GAP], 0) + error, sizes)
    residual = batch.values[RESIDUAL] - np.repeat(batch.report[:, BIAS], sizes)
    rises = (beta < upper) & (residual + np.where(beta < 0, epsilon, -epsilon) >= -slack)
    return rises | ((beta > lower) & (residual + np.where(beta > 0, -epsilon, epsilon) <= slack))
