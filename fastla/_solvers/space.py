"""The rows of a matrix under a kernel, stored in whichever form makes their kernel values quickest."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastla._checks import FLOAT32, FLOAT64, is_sparse
from fastla._runtime.machine import KC
from fastla._solvers.sources import compressed, entry_cycles, make_source, often_cancels, planned, sample_rows
from fastla.kernels.panel import Dense, Formula, Source, Stored
from fastla.kernels.panel.formula import POWER, SQUARED, TANH
from fastla.kernels.sparse import to_csr

_SPARSE_SHARE = 0.36  # below this share of entries that differ from their column's usual value, sparse is quicker
_MOST_SPREAD = 1e6  # of gamma |x - shift|^2: further out, the rounding of the shift would reach the kernel values


class View(NamedTuple):
    """A matrix ready for the kernels, in one dtype."""

    source: Source
    formula: Formula
    shift: np.ndarray | None  # what was subtracted from every row
    largest: float  # squared norm
    noise: float  # the rounding error to expect in a kernel value, at most; infinite if the dtype cannot hold it
    cycles: float  # the cost of a kernel value


def stored_view(matrix: np.ndarray, dtype: np.dtype, noise: float) -> View:
    """A matrix of kernel values, to compute with in `dtype`."""
    source, formula = Stored(matrix, np.empty(0, dtype)), Formula(0, 0)
    return View(source, formula, None, 0.0, noise, entry_cycles(formula, source))


def feature_view(x: Any, f: Formula, dtype: np.dtype, thorough: bool, origin: np.ndarray | None = None) -> View:
    """A view of a checked array or CSR matrix, less `origin` if given.

    Images and one-hot tables are mostly constant in each column. If `thorough`, which costs a pass or two, such an
    array is stored sparse, after a shift by the usual values where the kernel depends on differences alone.
    """
    shift, sparse = origin, is_sparse(x)
    if thorough and not sparse:
        sample = sample_rows(x)
        usual = np.sort(sample, axis=0)[len(sample) // 2] if f.measure == SQUARED else origin
        usual = np.zeros(x.shape[1], x.dtype) if usual is None else usual
        if np.count_nonzero(sample != usual) / len(sample) + 4 < _SPARSE_SHARE * x.shape[1]:
            with np.errstate(all="ignore"):
                cancels = f.measure == SQUARED and often_cancels(f, sample - usual, sample - usual, dtype)
            if not cancels:
                view = _view(*convert(x, usual, True, dtype), f, usual, True)
                if f.measure != SQUARED or f.gamma * view.largest < _MOST_SPREAD:
                    return view
        if dtype.itemsize < x.itemsize and f.measure == SQUARED:
            shift = usual
    return _view(*convert(x, shift, sparse, dtype), f, shift, shift is not None or dtype.itemsize < x.dtype.itemsize)


def shifted(x: Any, shift: np.ndarray | None) -> Any:
    """``x - shift`` in float64. A sparse matrix stays sparse, and gains the columns in which `shift` is not zero."""
    if shift is None or not is_sparse(x):
        return x if shift is None else np.subtract(x, shift, dtype=FLOAT64)
    from scipy.sparse import csr_array

    n, columns = x.shape[0], np.flatnonzero(shift)
    parts = np.tile(shift[columns].astype(FLOAT64), n), np.tile(columns, n), np.arange(n + 1) * len(columns)
    return csr_array(x) - csr_array(parts, shape=x.shape)


def convert(x: Any, shift: np.ndarray | None, sparse: bool, dtype: np.dtype) -> tuple[Source, float]:
    """``x - shift`` as a sparse or dense source of `dtype`, with its largest norm."""
    if type(x) is np.ndarray and sparse:
        x = compressed(x, np.zeros(x.shape[1], x.dtype) if shift is None else shift, dtype)
    elif sparse:
        x = to_csr(shifted(x, shift))
        with np.errstate(over="ignore"):
            x = x._replace(data=x.data.astype(dtype, copy=False))
    elif shift is not None or x.dtype != dtype:
        with np.errstate(all="ignore"):
            x = np.subtract(x, 0 if shift is None else shift, out=np.empty(x.shape, dtype), dtype=FLOAT64)
    return make_source(x, None)


def _view(source: Any, largest: float, f: Formula, shift: np.ndarray | None, rounded: bool) -> View:
    f, dtype = planned(f, source, source, largest), source.norms.dtype
    terms = source.x.shape[1] if isinstance(source, Dense) else len(source.x.data) / source.x.rows
    growth = 1 + math.sqrt(min(terms, KC)) / 4  # of the error of a sum, in roundings
    if f.measure == SQUARED:
        size, reach = 1.0, f.gamma * largest
        spread = 0.5 if f.direct else min(1 / f.trust, 4 * f.gamma * float(source.norms.mean(dtype=FLOAT64)))
        roundings = 3 + growth * spread + (math.sqrt(reach) if rounded else 0)
    else:
        reach = f.gamma * largest + abs(f.coef0) if f.finish in (POWER, TANH) else largest
        with np.errstate(over="ignore"):
            size = 1.0 if f.finish == TANH else float(np.float64(reach) ** (f.degree if f.finish == POWER else 1))
        roundings = (growth + 2) * (1 + reach if f.finish == TANH else max(f.degree, 1))
    fits = all(1e-15 < value < 1e15 for value in (size, largest, f.gamma)) if dtype == FLOAT32 else size < math.inf
    fits = fits and (isinstance(source, Dense) or largest < math.inf)
    noise = size * roundings * 2.0 ** (-24 if dtype == FLOAT32 else -53) if fits else math.inf
    return View(source, f, shift, largest, noise, entry_cycles(f, source))
