"""Preparing matrices and formulas for the kernels that make blocks of kernel values."""

import math
from typing import Any

import numpy as np

from fastla._checks import FLOAT32, require_finite
from fastla._runtime.machine import LINE_BYTES, NV, PANEL_BYTES, VECTOR_BYTES
from fastla._runtime.team import launch, threads_for
from fastla.kernels.kernel_matrix import fill_kernel_matrix
from fastla.kernels.panel import Dense, Formula, Panels, Source, Sparse, Stored
from fastla.kernels.panel.formula import ABSOLUTE, DOT, EXP, PLAIN, POWER, SQUARED, TANH
from fastla.kernels.rows import compress, copy_to_rows, count_departures, dense_norms, sparse_norms
from fastla.kernels.sparse import Csr, to_csr

_FEW_FEATURES = 12  # up to here, differences are as quick as the expansion with its check
_SAMPLE = 48  # rows that a plan is drawn from
_FINISH_CYCLES = {EXP: 8, TANH: 14, POWER: 4}  # for one vector


def named_formula(name: str, gamma: float, coef0: float = 0.0, degree: int = 1) -> Formula:
    """The formula of "linear", "poly", "sigmoid", "rbf" or "laplacian"."""
    measure = {"rbf": SQUARED, "laplacian": ABSOLUTE}.get(name, DOT)
    finish = {"linear": PLAIN, "poly": POWER, "sigmoid": TANH}.get(name, EXP)
    return Formula(measure, finish, float(gamma), float(coef0), int(degree))


def row_major(x: np.ndarray) -> np.ndarray:
    """`x` with contiguous rows; copied only if it has none."""
    if x.strides[1] == x.itemsize:
        return x
    if x.strides[0] != x.itemsize or x.size < 1 << 16:
        return np.ascontiguousarray(x)
    out = np.empty(x.shape, x.dtype)
    launch(copy_to_rows, threads_for(x.size), x, out)
    return out


def make_source(x: Any, name: str | None, absolute: bool = False) -> tuple[Dense | Sparse, float]:
    """A checked array, SciPy CSR matrix or `Csr` as a source, with its largest norm.

    Given its `name`, NaN and infinity raise an error.
    """
    source: Dense | Sparse
    if isinstance(x, np.ndarray):
        x = values = row_major(x)
        norms = np.empty(len(x))
        largest = launch(dense_norms, threads_for(x.size / 2), x, norms)
        source = Dense(x, _narrowed(norms, largest, x.dtype))
    else:
        x = x if isinstance(x, Csr) else to_csr(x)
        norms, values = np.empty(x.rows), x.data
        largest = sparse_norms(x, absolute, norms)
        longest = np.sort(np.diff(x.indptr))[-PANEL_BYTES // values.itemsize :]
        source = Sparse(x, _narrowed(norms, largest, values.dtype), min(x.cols, int(longest.sum())) + 1)
    if name and not largest < math.inf:
        require_finite(values, name)
    return source, largest


def _narrowed(norms: np.ndarray, largest: float, dtype: np.dtype) -> np.ndarray:
    most = 1e38 if dtype == FLOAT32 else 1e307
    return (norms if largest < most else np.minimum(norms, most)).astype(dtype, copy=False)


def sample_rows(x: Any) -> np.ndarray:
    """A few rows from all over `x`."""
    return x[np.arange(min(len(x), _SAMPLE)) * 2_654_435_761 % len(x)]


def compressed(x: np.ndarray, shift: np.ndarray, dtype: np.dtype) -> Csr:
    """``x - shift`` as a sparse matrix of `dtype`. `shift` has the dtype of `x`."""
    x = row_major(x)
    indptr, threads = np.zeros(len(x) + 1, np.int64), threads_for(x.size)
    launch(count_departures, threads, x, shift, indptr[1:])
    np.cumsum(indptr, out=indptr)
    out = Csr(np.empty(indptr[-1], dtype), np.empty(indptr[-1], np.int32), indptr, *x.shape)
    launch(compress, threads, x, shift, out)
    return out


def planned(f: Formula, x: Source, y: Source, largest: float) -> Formula:
    """`f` with the quicker way to sum its distances on these sources, whose largest norm is given."""
    if f.measure == DOT:
        return f
    dtype = x.norms.dtype
    trust, floor = _limits(f, dtype)
    direct = isinstance(x, Dense) and (
        f.measure == ABSOLUTE
        or x.x.shape[1] <= _FEW_FEATURES
        or not largest < 1e300
        or x.x.size * len(y.x) < 1 << 20
        or (2 * trust * largest > floor and often_cancels(f, sample_rows(x.x), sample_rows(y.x), dtype))
    )
    return f._replace(direct=direct, trust=trust, floor=floor)


def _limits(f: Formula, dtype: np.dtype) -> tuple[float, float]:
    """`trust` and `floor`: exp(-gamma s) does not feel errors that are small beside 1 / gamma."""
    floor = min(1 / f.gamma, 1e30) if f.finish == EXP and f.gamma > 0 else 0.0
    return 2.0**-3 if dtype == FLOAT32 else 2.0**-10, floor


def often_cancels(f: Formula, x: np.ndarray, y: np.ndarray, dtype: np.dtype) -> bool:
    """Whether, going by two samples of rows, many expanded distances would have to be summed again."""
    trust, floor = _limits(f, dtype)
    x, y = x[np.arange(_SAMPLE) % len(x)], y[np.arange(1, _SAMPLE + 1) % len(y)]
    with np.errstate(all="ignore"):
        return bool(np.mean(((x - y) ** 2).sum(axis=1) + floor < trust * (x * x + y * y).sum(axis=1)) > 0.05)


def entry_cycles(f: Formula, source: Source) -> float:
    """Roughly what one kernel value costs."""
    if isinstance(source, Stored):
        return 2.0
    terms = source.x.shape[1] / 2 if isinstance(source, Dense) else 4 + len(source.x.data) / source.x.rows
    return (terms + _FINISH_CYCLES.get(f.finish, 1) + 3) * source.norms.itemsize / VECTOR_BYTES


def make_panels(source: Source, workers: int) -> Panels:
    """Scratch with which each worker can load a panel of `source`."""
    size = source.norms.itemsize
    width = lanes = PANEL_BYTES // size
    depth = slots = 0
    if isinstance(source, Sparse):
        depth, slots = source.lines, source.x.cols + source.lines + 1
    elif isinstance(source, Dense):
        depth, nr = source.x.shape[1], NV * VECTOR_BYTES // size
        lanes = min(width, -(-len(source.x) // nr) * nr)
    floats = np.empty((workers, width + lanes * depth + LINE_BYTES // size), source.norms.dtype)
    return Panels(floats, np.empty((workers, width), np.int64), np.zeros((workers, slots), np.int32))


def kernel_matrix(f: Formula, x: Source, y: Source) -> np.ndarray:
    """The matrix of a planned formula between all rows of `x` and all rows of `y`, which may be the same source."""
    out = target = np.empty((len(x.norms), len(y.norms)), x.norms.dtype)
    width, cycles = PANEL_BYTES // out.itemsize, entry_cycles(f, x)
    if out.shape[1] < min(len(out), 4 * width):  # lay the short side across the lanes
        x, y, target = y, x, out.T
    threads = threads_for(out.size * cycles + 20 * (len(out) + out.shape[1]) * cycles)
    half = x is y and len(out) > width
    # Cut `y` so that a piece stays in the outer cache, and so that every thread has several tasks.
    pieces = max(-(-4 * threads * width // len(target)), int(target.shape[1] * cycles * 64) >> 22, 1)
    span = max(-(-target.shape[1] // pieces), 4 * width)
    index = np.arange(max(out.shape))
    launch(fill_kernel_matrix, threads, f, x, y, index, span, half, target, make_panels(x, threads))
    return out
