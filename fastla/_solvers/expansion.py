"""Evaluating a fitted kernel model."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastla._checks import FLOAT32, FLOAT64, is_sparse, require_finite
from fastla._runtime.machine import PANEL_BYTES
from fastla._runtime.team import launch, threads_for
from fastla._solvers.sources import make_panels
from fastla._solvers.space import View, convert, feature_view, stored_view
from fastla.kernels.expansion import Terms, expand
from fastla.kernels.panel import Formula, Sparse, Stored
from fastla.kernels.panel.formula import EXP

_STEP_CYCLES = 6e8  # a thread's work between two chances to obey Ctrl-C
_STEP_BYTES = 16 << 20  # of converted queries, and of decisions
_MANY_TERMS = 1 << 27  # multiplications from which a sparse form of dense data is looked for


class Expansion:
    """``intercept + sum of coef * k(x, basis row)``, grouped as `Terms` describes.

    Without a basis, the queries are finite kernel values already and ``terms.rows`` are their columns. float32
    serves when the basis and the queries both are, and its rounding stays below `tol`.
    """

    def __init__(self, f: Formula, basis: Any, terms: Terms, tol: float) -> None:
        self.formula, self.basis, self.terms, self.tol = f, basis, terms, tol
        self._views: dict[tuple[Any, ...], View] = {}

    def _amplification(self) -> float:
        """Of the errors of the kernel values, which are independent; a column adds at most two groups."""
        with np.errstate(over="ignore"):
            squares = np.square(np.pad(self.terms.coef, ((0, 0), (0, 1))))
            return 8 * math.sqrt(np.add.reduceat(squares, self.terms.bounds[:-1], axis=1).max())

    def _view(self, x: Any) -> View:
        if self.basis is None:
            return stored_view(x, FLOAT64, 0.0)
        narrow, sparse = x.dtype is FLOAT32 and self.basis.dtype == FLOAT32, type(x) is not np.ndarray
        thorough = x.shape[0] >= 32 and not sparse and x.size * len(self.terms.rows) >= _MANY_TERMS
        view = self._views.get((narrow, sparse, thorough))
        if view is None:
            basis = self.basis
            if sparse and not is_sparse(basis):
                from scipy.sparse import csr_array

                basis = csr_array(basis)
            view = feature_view(basis, self.formula, FLOAT32 if narrow else FLOAT64, thorough)
            if narrow and not view.noise * self._amplification() < self.tol:
                view = feature_view(basis, self.formula, FLOAT64, thorough)
            self._views[narrow, sparse, thorough] = view
        return view

    def pieces(self, x: Any) -> Iterator[np.ndarray]:
        """The values for consecutive pieces of the checked queries `x`, one row a query."""
        terms, n = self.terms, x.shape[0]
        if len(terms.rows) == 0:
            require_finite(x.data if is_sparse(x) else x, "X")
            yield np.tile(terms.intercept, (n, 1))
            return
        if x.shape[1] <= terms.rows.max() if self.basis is None else x.shape[1] != self.basis.shape[1]:
            raise ValueError(f"X has {x.shape[1]} columns, which is not what the model was fitted on.")
        view = self._view(x)
        cycles, step = len(terms.rows) * (view.cycles + len(terms.coef) / 8), n
        threads = threads_for(n * cycles) if n > PANEL_BYTES // 8 else 1
        if n > PANEL_BYTES:
            row_bytes = 8 * (len(terms.intercept) + x.size / n)
            step = (int(min(threads * _STEP_CYCLES / cycles, _STEP_BYTES / row_bytes)) // 64 + 1) * 64
        for start in range(0, n, step):
            yield self._evaluate(view, x if step >= n else x[start : start + step], threads)

    def _evaluate(self, view: View, x: Any, threads: int) -> np.ndarray:
        source = basis = view.source
        if not isinstance(basis, Stored):
            source, largest = convert(x, view.shift, isinstance(basis, Sparse), basis.norms.dtype)
            if not largest < (1e30 if basis.norms.dtype == FLOAT32 else 1e300):
                require_finite(x.data if is_sparse(x) else x, "X")
                if basis.norms.dtype == FLOAT32:
                    x = x.astype(FLOAT64)
                    return self._evaluate(self._view(x), x, threads)
                raise ValueError("X is too large: the squared norm of a row overflows float64.")
        else:
            source = basis._replace(x=x)
        out = np.empty((x.shape[0], len(self.terms.intercept)))
        scratch = np.empty((threads, len(self.terms.coef) * PANEL_BYTES // 4))
        launch(expand, threads, view.formula, source, basis, self.terms, out, make_panels(source, threads), scratch)
        if view.formula.finish != EXP and not np.isfinite(out).all():
            if basis.norms.dtype == FLOAT32:
                x = x.astype(FLOAT64)
                return self._evaluate(self._view(x), x, threads)
            raise ValueError("X has values too large for this kernel: the decision function overflows.")
        return out
