"""A dense or sparse matrix, less a shift and with weighted rows, as something to multiply thin matrices by."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastla._checks import FLOAT32, FLOAT64, is_sparse, require_finite
from fastla._runtime.machine import VECTOR_BYTES
from fastla._runtime.team import launch, threads_for
from fastla._solvers.conjugate_gradient import UNTHREADED_SIZE, combination
from fastla._solvers.entries import group
from fastla._solvers.products import aligned_zeros, multiply
from fastla.kernels.rows import copy_to_rows
from fastla.kernels.sparse import to_csr
from fastla.kernels.sparse_product import sparse_product

FAR = 16  # a shift of this many standard deviations costs too many digits if it is taken out after a product
_BLOCK_CELLS = 1 << 19  # of a block of rows that is shifted or made dense
_TASK_ENTRIES = 4096
_THREADED_ENTRIES = 1 << 18  # from which a transposition repays compiling its kernel
_SAFE_PEAK = {FLOAT32: 1e10, FLOAT64: 1e50}  # entries within this factor of 1 leave room for sums of squares


def _require_rows(matrix: np.ndarray, rows: int) -> None:
    """Fitted arrays get here as users left them, and the kernels check nothing."""
    if matrix.ndim != 2 or len(matrix) != rows:
        raise ValueError(f"X and the fitted attributes do not agree: {rows} columns meet the shape {matrix.shape}.")


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """``a @ b`` for matrices, in the dtype of `a`."""
    _require_rows(b, a.shape[1])
    if a.size == 0 or b.size == 0:
        return np.zeros((len(a), b.shape[1]), a.dtype)
    out = np.empty((len(a), b.shape[1]), a.dtype)
    multiply(a, b.astype(a.dtype, copy=False), out)
    return out


def transpose_into(a: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Set the C-ordered `out` to A', and return it."""
    if a.size < _THREADED_ENTRIES or a.strides[1] != a.itemsize:
        out[...] = a.T
    else:
        launch(copy_to_rows, threads_for(a.size), a.T, out)
    return out


def padded_zeros(rows: int, columns: int, dtype: np.dtype) -> np.ndarray:
    """A matrix that starts a cache line, with its columns rounded up to whole vectors."""
    step = VECTOR_BYTES // dtype.itemsize
    return aligned_zeros((rows, -(-columns // step) * step), dtype)


def padded(a: np.ndarray) -> np.ndarray:
    """`a` laid out as by `padded_zeros`; a copy unless it already is."""
    if a.flags.c_contiguous and a.shape[1] * a.itemsize % VECTOR_BYTES == 0 == a.ctypes.data % VECTOR_BYTES:
        return a
    out = padded_zeros(len(a), a.shape[1], a.dtype)
    out[:, : a.shape[1]] = a
    return out


def sparse_as(x: Any, dtype: np.dtype) -> Any:
    """A CSR matrix in another dtype, over the same indices."""
    return type(x)((x.data.astype(dtype, copy=False), x.indices, x.indptr), shape=x.shape)


def transposed(x: Any) -> Any:
    """The CSR form of X', for a CSR X."""
    if not _THREADED_ENTRIES < x.nnz < 1 << 31:
        return x.T.tocsr()
    (n, p), rows = x.shape, to_csr(x)
    found = group(rows.indices, p, np.repeat(np.arange(n, dtype=np.int32), np.diff(x.indptr)), rows.data, None, False)
    return type(x)((found.values, found.indices, found.indptr.astype(np.int32)), shape=(p, n))


def shift_columns(x: Any, shift: np.ndarray, columns: np.ndarray) -> tuple[Any, np.ndarray]:
    """A sparse X less `shift` in these `columns`, in float64, and the shift that is left."""
    n, rest = x.shape[0], shift.copy()
    rest[columns] = 0
    cells = np.repeat(np.arange(n), len(columns)), np.tile(columns, n)
    return x - type(x)((np.tile(shift[columns].astype(FLOAT64), n), cells), shape=x.shape), rest


def row_bounds(indptr: np.ndarray) -> np.ndarray:
    """Cuts between the rows of a CSR matrix that give tasks of about equal work."""
    work = indptr + 4 * np.arange(len(indptr))
    return np.append(np.searchsorted(work, np.arange(0, work[-1], _TASK_ENTRIES)), len(indptr) - 1)


def rescaled(x: Any, thorough: bool = False, safe: float = 0) -> tuple[Any, float]:
    """X over a power of two, and that power: 1 if its largest entry is within a factor `safe` of 1.

    Unless `thorough`, a sample of the entries may settle that.
    """
    values, safe = x.data if is_sparse(x) else x, safe or _SAFE_PEAK[x.dtype]
    if values.size == 0 or (not thorough and 1 / safe < float(np.abs(values[:: len(values) // 16 + 1]).max()) < safe):
        return x, 1.0
    require_finite(values, "X")
    peak = max(float(values.max()), -float(values.min()))
    if peak == 0 or 1 / safe < peak < safe:
        return x, 1.0
    power = math.frexp(peak)[1] - 1
    values = np.ldexp(values, -power)
    return type(x)((values, x.indices, x.indptr), shape=x.shape) if is_sparse(x) else values, math.ldexp(1, power)


class Operator:
    """``A = diag(scale) (X - shift)`` for a checked array or CSR matrix X. Products are in the dtype of X.

    The shift is taken out after a product, except in the columns that the mask `far` marks. If there are any, a dense
    X is shifted a block at a time, and a sparse X, in which such columns are full anyway, has them shifted once.
    """

    def __init__(
        self, x: Any, shift: np.ndarray | None = None, scale: np.ndarray | None = None, far: np.ndarray | None = None
    ) -> None:
        self.shape, self.dtype, self.sparse = x.shape, x.dtype, is_sparse(x)
        if shift is not None:
            _require_rows(shift[:, None], x.shape[1])
        self.early = self.late = None  # the shifts before and after a product
        if shift is not None and far is not None and far.any():
            if self.sparse:
                x, self.late = shift_columns(x, shift, np.flatnonzero(far))
                x = sparse_as(x, self.dtype)
            else:
                self.early = shift.astype(x.dtype)
                self.late = shift - self.early if x.dtype == FLOAT32 else None
        else:
            self.late = shift
        self.x, self.scale = x, None if scale is None else scale.astype(x.dtype)[:, None]

    def shift_now(self) -> None:
        """Trade a copy of a dense X for the shift of each block in each product."""
        if self.early is not None:
            self.x, self.early = self.x - self.early, None

    def narrowed(self) -> "Operator":
        """The same sparse matrix in float32."""
        return Operator(sparse_as(self.x, FLOAT32), self.late, None if self.scale is None else self.scale[:, 0])

    @functools.cached_property
    def transposed(self) -> Any:
        """The CSR form of a sparse X'."""
        return transposed(self.x)

    @functools.cached_property
    def _rows(self) -> tuple[Any, np.ndarray]:
        return to_csr(self.x), row_bounds(self.x.indptr)

    @functools.cached_property
    def _columns(self) -> tuple[Any, np.ndarray]:
        return to_csr(self.transposed), row_bounds(self.transposed.indptr)

    def times(self, v: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """A V, in `out` if given."""
        _require_rows(v, self.shape[1])
        v = v.astype(self.dtype, copy=False)
        out = np.empty((self.shape[0], v.shape[1]), self.dtype) if out is None else out
        if out.size == 0:
            return out
        if self.sparse:
            _multiply_sparse(*self._rows, v, out)
        elif self.early is None:
            multiply(self.x, v, out)
        else:
            for span, rows in self._shifted_blocks():
                multiply(rows, v, out[span])
        if self.late is not None:
            out -= combination(self.late, v).astype(self.dtype)
        if self.scale is not None:
            out *= self.scale
        return out

    def back(self, u: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """A'U, in `out` if given."""
        _require_rows(u, self.shape[0])
        u = (u if self.scale is None else u * self.scale).astype(self.dtype, copy=False)
        out = np.empty((self.shape[1], u.shape[1]), self.dtype) if out is None else out
        if out.size == 0:
            return out
        if self.sparse:
            _multiply_sparse(*self._columns, u, out)
        elif self.early is None:
            multiply(self.x.T, u, out)
        else:
            out[...] = sum(product(rows.T, u[span]).astype(FLOAT64) for span, rows in self._shifted_blocks())
        if self.late is not None:
            shift, totals = self.late.astype(self.dtype)[:, None], np.einsum("nk->k", u, dtype=FLOAT64)[None]
            out -= shift.dot(totals.astype(self.dtype)) if out.size <= UNTHREADED_SIZE else product(shift, totals)
        return out

    def blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """The rows of A, dense, a block at a time."""
        for span, rows in self._shifted_blocks():
            if self.late is not None:
                rows = rows - self.late.astype(self.dtype)
            yield span, rows if self.scale is None else rows * self.scale[span]

    def _shifted_blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        height = max(64, _BLOCK_CELLS // self.shape[1])
        for start in range(0, self.shape[0], height):
            span = slice(start, start + height)
            rows = self.x[span].toarray() if self.sparse else self.x[span]
            yield span, rows if self.early is None else rows - self.early


def _multiply_sparse(x: Any, bounds: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    b = padded(b)
    threads = threads_for((len(x.data) + 4 * x.rows) * (1 + b.shape[1] * b.itemsize / VECTOR_BYTES))
    launch(sparse_product, threads, x, len(bounds) - 1, bounds, b, out)


def project(x: Any, shift: np.ndarray | None, matrix: np.ndarray, far: np.ndarray | None = None) -> np.ndarray:
    """``(X - shift) @ matrix`` in the wider of the two dtypes. NaN and infinity in X raise an error."""
    with np.errstate(all="ignore"):
        if x.dtype == FLOAT32 and matrix.dtype == FLOAT64:
            height = x.shape[0] if is_sparse(x) else max(64, _BLOCK_CELLS // x.shape[1])
            pieces = (x[start : start + height].astype(FLOAT64) for start in range(0, x.shape[0], height))
            return np.concatenate([project(piece, shift, matrix, far) for piece in pieces])
        out = Operator(x, shift, None, far).times(matrix)
    # Every entry of a row reaches each of its results, if only times zero.
    if out.size == 0 or not np.isfinite(out[:, 0]).all():
        require_finite(x.data if is_sparse(x) else x, "X")
    return out


def far_columns(shift: np.ndarray, matrix: np.ndarray, spread: np.ndarray | float) -> np.ndarray:
    """The columns whose shift would cost digits in a product with `matrix`, whose results have this `spread`."""
    with np.errstate(over="ignore"):
        return (np.abs(shift[:, None] * matrix) > FAR * spread).any(axis=1)


def residual_energy(a: Operator, left: np.ndarray, right: np.ndarray) -> float:
    """``|A - left @ right|^2``, summed from the differences."""
    gaps = (rows - product(left[span], right) for span, rows in a.blocks())
    return sum(float(np.einsum("ij,ij", gap, gap, dtype=FLOAT64)) for gap in gaps)
