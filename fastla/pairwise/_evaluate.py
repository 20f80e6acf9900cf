"""From two checked matrices and a formula to their kernel matrix, at any scale of the data."""

import math
from typing import Any

import numpy as np

from fastla._checks import FLOAT32, FLOAT64, as_matrix, as_sparse, is_sparse, require_finite
from fastla._solvers.sources import kernel_matrix, make_source, planned
from fastla.kernels.panel import Formula
from fastla.kernels.panel.formula import ABSOLUTE, ROOT

_SAFE_NORMS = {FLOAT32: (1e-20, 1e30), FLOAT64: (1e-250, 1e290)}  # sums of squares that neither underflow nor overflow


def check_pair(X: Any, Y: Any) -> tuple[Any, Any]:
    """Both as arrays or both as CSR, of one dtype. The second is the first itself if Y is None or X."""
    x = as_sparse(X, "X") if is_sparse(X) else as_matrix(X, "X")
    if Y is None or Y is X:
        return x, x
    y = as_sparse(Y, "Y") if is_sparse(Y) else as_matrix(Y, "Y")
    if x.shape[1] != y.shape[1]:
        raise ValueError(f"X and Y must have the same number of columns; got {x.shape[1]} and {y.shape[1]}.")
    if x.dtype != y.dtype:
        x, y = x.astype(FLOAT64, copy=False), y.astype(FLOAT64, copy=False)
    if is_sparse(x) != is_sparse(y):
        from scipy.sparse import csr_array

        x, y = csr_array(x), csr_array(y)
    return x, y


def values_of(x: Any) -> np.ndarray:
    return x.data if is_sparse(x) else x


def evaluate(f: Formula, x: Any, y: Any) -> np.ndarray:
    """The matrix of `f` between the results of `check_pair`."""
    left, largest = make_source(x, "X", f.measure == ABSOLUTE)
    right, other = (left, largest) if y is x else make_source(y, "Y", f.measure == ABSOLUTE)
    largest = max(largest, other)
    low, high = _SAFE_NORMS[x.dtype]
    if x.dtype == FLOAT32:
        tiny = f.finish == ROOT and (_has_tiny_row(x, left.norms) or _has_tiny_row(y, right.norms))
        if tiny or largest > high or 0 < largest < low or not (f.gamma == 0 or low < f.gamma < high):
            wide = x.astype(FLOAT64)
            with np.errstate(over="ignore"):
                return evaluate(f, wide, wide if y is x else y.astype(FLOAT64)).astype(FLOAT32)
    elif f.finish == ROOT and not low < largest < high:
        if peak := max(float(np.abs(values_of(z)).max(initial=0)) for z in (x, y)):
            unit = math.ldexp(1, max(math.frexp(peak)[1] - 1, -1000))
            scaled = x / unit
            return evaluate(f, scaled, scaled if y is x else y / unit) * unit
    elif largest == math.inf and is_sparse(x):
        raise ValueError("X or Y is too large: the squared norm of a sparse row overflows float64.")
    return kernel_matrix(planned(f, left, right, largest), left, right)


def _has_tiny_row(x: Any, norms: np.ndarray) -> bool:
    small = norms < _SAFE_NORMS[FLOAT32][0]
    return bool(small.any() and values_of(x[small]).any())


def unit_rows(x: Any, name: str) -> Any:
    """A copy of a checked matrix with each row scaled to length 1; a row of zeros stays so."""
    norms = make_source(x, name)[0].norms
    low, high = _SAFE_NORMS[x.dtype]
    extreme = (norms < low) | (norms > high)
    if extreme.any() and values_of(x[extreme]).any():
        # Powers of two first bring each row near 1 without rounding.
        peaks = abs(x).max(axis=1).toarray() if is_sparse(x) else np.abs(x).max(axis=1)
        x = _by_row(np.ldexp, x, -np.frexp(peaks)[1])
        norms = make_source(x, name)[0].norms
    return _by_row(np.divide, x, np.sqrt(np.where(norms > 0, norms, 1)))


def _by_row(operation: np.ufunc, x: Any, operands: np.ndarray) -> Any:
    if not is_sparse(x):
        return operation(x, operands[:, None], order="C")
    return type(x)((operation(x.data, np.repeat(operands, np.diff(x.indptr))), x.indices, x.indptr), shape=x.shape)


def require_finite_pair(x: Any, y: Any) -> None:
    require_finite(values_of(x), "X")
    if y is not x:
        require_finite(values_of(y), "Y")
