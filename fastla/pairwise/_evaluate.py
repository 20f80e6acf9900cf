"""From two checked matrices and a formula to their kernel matrix, at any scale of the data."""

import math
from typing import Any

import numpy as np

from fastla._checks import FLOAT32, FLOAT64, as_dense_or_csr, is_sparse, require_finite
from fastla._runtime.team import launch, threads_for
from fastla._solvers.products import gram_matrix, multiply
from fastla._solvers.sources import kernel_matrix, make_source, planned
from fastla.kernels.kernel_matrix import sparse_products
from fastla.kernels.panel import Formula
from fastla.kernels.panel.formula import ABSOLUTE, COSINE, DOT, PLAIN, ROOT
from fastla.kernels.sparse import to_csr

_SAFE_NORMS = {FLOAT32: (1e-20, 1e30), FLOAT64: (1e-250, 1e290)}  # sums of squares that neither underflow nor overflow
_LONGEST_FLOAT32 = 1 << 17  # terms, beyond which a sum in float32 can lose its fifth digit


def check_pair(X: Any, Y: Any) -> tuple[Any, Any]:
    """Both as arrays or both as CSR, of one dtype. The second is the first itself if Y is None or X."""
    x = as_dense_or_csr(X, "X")
    if Y is None or Y is X:
        return x, x
    y = as_dense_or_csr(Y, "Y")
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
        long = not is_sparse(x) and x.shape[1] > _LONGEST_FLOAT32
        if tiny or long or largest > high or 0 < largest < low or not (f.gamma == 0 or low < f.gamma < high):
            wide = x.astype(FLOAT64)
            with np.errstate(over="ignore"):
                return evaluate(f, wide, wide if y is x else y.astype(FLOAT64)).astype(FLOAT32)
    elif f.finish == ROOT and not low < largest < high:
        if peak := max(float(np.abs(values_of(z)).max(initial=0)) for z in (x, y)):
            unit = math.ldexp(1, max(math.frexp(peak)[1] - 1, -1000))
            scaled = x / unit
            with np.errstate(over="ignore"):
                out = evaluate(f, scaled, scaled if y is x else y / unit) * unit
            if largest < low:
                return out
            plain = kernel_matrix(planned(f, left, right, largest), left, right)  # small distances underflow in `out`
            return np.where(plain < 1e145, plain, out)
    elif largest == math.inf and is_sparse(x):
        raise ValueError("X or Y is too large: the squared norm of a sparse row overflows float64.")
    return kernel_matrix(planned(f, left, right, largest), left, right)


def _has_tiny_row(x: Any, norms: np.ndarray) -> bool:
    small = norms < _SAFE_NORMS[FLOAT32][0]
    return bool(small.any() and values_of(x[small]).any())


def _scaled_source(x: Any, name: str) -> tuple[Any, Any]:
    """The rows, rescaled where their length would underflow or overflow, and their source for cosines."""
    source = make_source(x, name)[0]
    low, high = _SAFE_NORMS[x.dtype]
    extreme = (source.norms < low) | (source.norms > high)
    if extreme.any() and values_of(x[extreme]).any():
        peaks = abs(x).max(axis=1).toarray() if is_sparse(x) else np.abs(x).max(axis=1)
        x = _by_row(np.ldexp, x, -np.frexp(peaks)[1])  # powers of two do not round
        source = make_source(x, name)[0]
    return x, source._replace(norms=1 / np.sqrt(np.where(source.norms > 0, source.norms, 1)))


def cosines(x: Any, y: Any) -> np.ndarray:
    if _rarely_overlap(x, y):
        left = unit_rows(x, "X")
        out = _scattered(left, left if y is x else unit_rows(y, "Y"))
        return np.clip(out, -1, 1, out=out)
    left = _scaled_source(x, "X")[1]
    return kernel_matrix(Formula(DOT, COSINE), left, left if y is x else _scaled_source(y, "Y")[1])


def unit_rows(x: Any, name: str) -> Any:
    """A copy of a checked matrix with each row scaled to length 1; a row of zeros stays so."""
    x, source = _scaled_source(x, name)
    return _by_row(np.multiply, x, source.norms)


def inner_products(x: Any, y: Any) -> np.ndarray:
    if is_sparse(x) and not _rarely_overlap(x, y):
        return evaluate(Formula(DOT, PLAIN), x, y)
    require_finite_pair(x, y)
    if is_sparse(x):
        return _scattered(x, y)
    out = np.empty((len(x), len(y)), x.dtype)
    if y is x:
        gram_matrix(x.T, out)
    else:
        multiply(x, y.T, out)
    return out


def _rarely_overlap(x: Any, y: Any) -> bool:
    """Whether so few pairs of sparse rows share a column that visiting the overlaps is quicker than panels."""
    if not is_sparse(x) or x.shape[0] < 256 or x.shape[0] * y.nnz < 50 * x.shape[1] or y.shape[0] >= 1 << 31:
        return False
    left, right = (np.bincount(z.indices, minlength=z.shape[1]).astype(FLOAT64) for z in (x, y))
    return bool(20 * np.einsum("i,i", left, right) < x.shape[0] * y.nnz)


def _scattered(x: Any, y: Any) -> np.ndarray:
    out = np.empty((x.shape[0], y.shape[0]), x.dtype)
    launch(sparse_products, threads_for(out.size), to_csr(x), to_csr(y.T.tocsr()), out)
    return out


def _by_row(operation: np.ufunc, x: Any, operands: np.ndarray) -> Any:
    if not is_sparse(x):
        return operation(x, operands[:, None], order="C")
    return type(x)((operation(x.data, np.repeat(operands, np.diff(x.indptr))), x.indices, x.indptr), shape=x.shape)


def require_finite_pair(x: Any, y: Any) -> None:
    require_finite(values_of(x), "X")
    if y is not x:
        require_finite(values_of(y), "Y")
