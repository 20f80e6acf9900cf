"""From an estimator's kernel parameters and its training rows to what the solver takes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastla._checks import FLOAT64, as_matrix, as_sparse, is_sparse, require_finite
from fastla._solvers.products import column_moments
from fastla._solvers.sources import make_source, named_formula, sample_rows
from fastla._solvers.space import shifted
from fastla._solvers.svm.precision import KernelData

# The kernel of a fit: its name ("precomputed" for a callable too), gamma, coef0 and degree.
KernelSpec = tuple[str, float, float, int]


def called_kernel(kernel: Callable[..., Any], X: Any, Y: Any, shape: tuple[int, int]) -> np.ndarray:
    name = "The callable kernel's result"
    matrix = kernel(X, Y)
    matrix = as_matrix(as_sparse(matrix, name).toarray() if is_sparse(matrix) else matrix, name)
    if matrix.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, one entry a pair of samples; got {matrix.shape}.")
    require_finite(matrix, name)
    return matrix


def variance(x: Any, weights: np.ndarray | None) -> float:
    """Of all the entries of a finite matrix, each weighted as its row."""
    with np.errstate(all="ignore"):
        if not is_sparse(x) and weights is None and x.size < 1 << 16:
            return float(np.subtract(x, x[0, 0], dtype=FLOAT64).var())
        if not is_sparse(x):
            origin, offset, spread = column_moments(x, weights)
            means = (origin - origin[0]) + offset
            return float(spread.mean() + means.var())
        if weights is not None and not weights.all():
            x, weights = x[weights > 0], weights[weights > 0]
        each, lengths = np.ones(x.shape[0]) if weights is None else weights, np.diff(x.indptr)
        stored, zeros = np.repeat(each, lengths), np.einsum("i,i", each, x.shape[1] - lengths.astype(FLOAT64))
        values, cells = np.subtract(x.data, 0 if zeros else x.data[0], dtype=FLOAT64), each.sum() * x.shape[1]
        mean = np.einsum("i,i", stored, values) / cells
        return float((np.einsum("i,i", stored, np.square(values - mean)) + zeros * mean**2) / cells)


def kernel_spec(model: Any, gamma: str | float, x: Any, weights: np.ndarray | None) -> KernelSpec:
    """`weights` count each row towards ``gamma="scale"``."""
    name = "precomputed" if callable(model.kernel) else model.kernel
    if name in ("precomputed", "linear"):
        return name, 1.0, 0.0, 1
    if gamma == "auto":
        gamma = 1 / x.shape[1]
    elif gamma == "scale":
        spread = variance(x, weights) * x.shape[1]
        if not (spread == 0 or 1e-300 < spread < 1e300):
            raise ValueError("X has values too large or too small for gamma='scale': rescale X.")
        gamma = 1 / spread if spread else 1.0
    return name, float(gamma), float(model.coef0) * (name != "rbf"), int(model.degree) if name == "poly" else 1


def kernel_data(
    spec: KernelSpec, x: Any, weights: np.ndarray | None, balanced: bool, shared: bool = False
) -> KernelData:
    """If the dual coefficients are `balanced` (sum to zero), a linear kernel is taken about a typical row.

    That changes only the intercept, and keeps the digits of data far from the origin.
    """
    if spec[0] == "precomputed":
        return KernelData(x, None)
    live = np.arange(x.shape[0]) if weights is None else np.flatnonzero(weights)
    if weights is not None and len(live) < len(weights):
        norms = make_source(x, None)[0].norms
        if norms.max() / 100 > norms[live].max():  # huge values in rows of no weight must not steer the precision
            x = x[np.where(weights > 0, np.arange(len(weights)), live[0])]
    origin = _typical_row(x[sample_rows(live)]) if spec[0] == "linear" and balanced else None
    return KernelData(x, named_formula(*spec), origin, shared)


def _typical_row(sample: Any) -> np.ndarray | None:
    """Each column's median. Of a sparse matrix, only that of columns far from zero, and None if it has none."""
    if not is_sparse(sample):
        return np.sort(sample, axis=0)[len(sample) // 2]
    columns, counts = np.unique(sample.indices, return_counts=True)
    columns = columns[2 * counts > sample.shape[0]]
    low, middle, high = np.quantile(sample[:, columns].toarray(), [0.25, 0.5, 0.75], axis=0, method="lower")
    origin = np.zeros(sample.shape[1], sample.dtype)
    origin[columns] = middle * (np.abs(middle) > 4 * (high - low))
    return origin if origin[columns].any() else None


def linear_weights(vectors: Any, counts: np.ndarray, dual: np.ndarray, origin: np.ndarray | None = None) -> Any:
    """Each decision function's sum of ``coefficient * (support vector - origin)``; sparse if the vectors are."""
    from scipy import sparse

    lines = np.repeat(pair_columns(len(counts)).T, counts, axis=1)
    columns = np.broadcast_to(np.arange(dual.shape[1]), dual.shape)
    shape = max(1, len(counts) * (len(counts) - 1) // 2), dual.shape[1]
    weights = sparse.csr_array((dual.ravel(), (lines.ravel(), columns.ravel())), shape=shape)
    return weights @ shifted(vectors, origin)


def pair_columns(groups: int) -> np.ndarray:
    """For each class and each other class in turn, the number of their pair; a single group has one function."""
    if groups <= 2:
        return np.zeros((groups, 1), np.int64)
    own, other = np.arange(groups)[:, None], np.arange(groups - 1)[None]
    other = other + (other >= own)
    a, b = np.minimum(own, other), np.maximum(own, other)
    return a * (2 * groups - a - 1) // 2 + b - a - 1
