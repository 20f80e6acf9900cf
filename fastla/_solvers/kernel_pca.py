"""The eigenpairs of a centred kernel matrix, and products with kernel matrices that are never whole in memory."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastla._checks import FLOAT32, FLOAT64, is_sparse, memory_limit, require_finite, require_memory
from fastla._solvers.lanczos import Eigenpairs, Symmetric, dense_eigenpairs, lanczos, suits_lanczos
from fastla._solvers.operators import product
from fastla._solvers.sources import kernel_matrix
from fastla._solvers.space import convert, feature_view
from fastla.kernels.panel import Formula, Sparse

_TILE = 1344  # the most rows of a tile: its second product then finds it in the outer cache
_MOST_STORED = 4 << 30  # bytes of a kernel matrix's upper tiles, and at most a quarter of the memory
_PART_STORED = 256 << 20  # bytes kept of one that is larger
_MANY_TERMS = 1 << 27  # multiplications from which a sparse form of dense data is looked for
_CHEAP_ORDER = 1000
STORED_TOL, _RECOMPUTED_TOL = 1e-5, 3e-4  # default residuals


def spans(n: int) -> list[slice]:
    """Tiles of about equal size."""
    size = -(-n // (-(-n // _TILE) * 64)) * 64
    return [slice(start, min(start + size, n)) for start in range(0, n, size)]


class Tiles:
    """The kernel values of some rows against tile j of `basis` are ``values(prepare(rows), j)``, for any kernel."""

    def __init__(self, basis: Any, kernel: Callable[[Any, Any], np.ndarray], dtype: np.dtype = FLOAT64) -> None:
        self.dtype, self.shape, self.spans = dtype, basis.shape, spans(basis.shape[0])
        self.noise = 0.0  # the rounding error of a value, if it may be more than that of the dtype
        self.parts = [basis[span] for span in self.spans]
        self.kernel = kernel

    def prepare(self, rows: Any) -> Any:
        return rows

    def own(self, i: int, j: int) -> np.ndarray:
        """Tile (i, j) of the basis against itself."""
        return self.kernel(self.parts[i], self.parts[j])

    def times(self, x: Any, coef: np.ndarray) -> np.ndarray:
        """``k(x, basis) @ coef`` in float64."""
        if coef.ndim != 2 or self.shape != (len(coef), x.shape[1]):
            raise ValueError(f"X of shape {x.shape}, a fit to {self.shape} and coefficients {coef.shape} do not agree.")
        out, coef = np.zeros((x.shape[0], coef.shape[1])), coef.astype(self.dtype, copy=False)
        for rows in spans(len(out)):
            prepared = self.prepare(x[rows] if len(out) > _TILE else x)
            for span, part in zip(self.spans, self.parts, strict=True):
                out[rows] += product(self.kernel(prepared, part), coef[span])
        return out


class FusedTiles(Tiles):
    """Tiles of a formula, on a checked array or CSR matrix."""

    def __init__(self, basis: Any, f: Formula, dtype: np.dtype) -> None:
        view = self.view = feature_view(basis, f, dtype, basis.size * basis.shape[0] >= _MANY_TERMS)
        self.dtype, self.shape, self.spans, self.noise = dtype, basis.shape, spans(basis.shape[0]), view.noise
        self.parts = [_rows_of(view.source, span) for span in self.spans]
        self.kernel = lambda x, y: kernel_matrix(view.formula, x, y)

    def prepare(self, rows: Any) -> Any:
        sparse, shift = isinstance(self.view.source, Sparse), self.view.shift
        if is_sparse(rows) and not (sparse and (shift is None or not shift.any())):
            rows = rows.toarray()
        if shift is not None and shift.dtype != rows.dtype:
            rows, shift = rows.astype(FLOAT64, copy=False), shift.astype(FLOAT64)
        source, largest = convert(rows, shift, sparse, self.dtype)
        if not largest < (1e30 if self.dtype == FLOAT32 else 1e300):
            require_finite(rows.data if is_sparse(rows) else rows, "X")
            raise OverflowError
        return source


def _rows_of(source: Any, span: slice) -> Any:
    if not isinstance(source, Sparse):
        return source._replace(x=source.x[span], norms=source.norms[span])
    x = source.x._replace(indptr=source.x.indptr[span.start : span.stop + 1], rows=span.stop - span.start)
    first, last = x.indptr[[0, -1]]
    x = x._replace(data=x.data[first:last], indices=x.indices[first:last], indptr=x.indptr - first)
    return source._replace(x=x, norms=source.norms[span])


class KernelEigenpairs(NamedTuple):
    pairs: Eigenpairs  # the vectors of non-zero values sum to zero
    means: np.ndarray  # of the columns of the kernel matrix
    noise: float  # what rounding may have done to an eigenvalue


def _storage(n: int, dtype: np.dtype) -> int:
    needed = n * (n + _TILE) // 2 * dtype.itemsize
    return needed if needed <= min(_MOST_STORED, memory_limit() / 4) else 0


def centred_eigenpairs(
    tile: Callable[[int, int], np.ndarray],
    n: int,
    dtype: np.dtype,
    k: int,
    tol: float | None,
    rng: np.random.Generator,
    steps: int | None,
) -> KernelEigenpairs:
    """The `k` largest eigenpairs of ``(I - 11'/n) K (I - 11'/n)``, where ``tile(i, j)`` gives K over `spans`."""
    cuts, eps = spans(n), float(np.finfo(dtype).eps)
    upper = [(i, j) for i in range(len(cuts)) for j in range(i, len(cuts))]
    if not suits_lanczos(n, k):
        require_memory(4 * n * n, f"Finding {k} eigenvectors of a {n} x {n} kernel matrix (lower n_components)")
        matrix = np.empty((n, n))
        for i, j in upper:
            matrix[cuts[i], cuts[j]] = values = tile(i, j)
            matrix[cuts[j], cuts[i]] = values.T
        means, size = _checked(matrix.mean(axis=1)), float(np.abs(matrix).max())
        matrix -= (half := means - means.mean() / 2)
        matrix -= half[:, None]
        return KernelEigenpairs(dense_eigenpairs(matrix, k), means, 4 * eps * size * n)

    whole = _storage(n, dtype)
    stored: dict[tuple[int, int], np.ndarray] = {}
    room, size, means = whole or _PART_STORED, 0.0, np.zeros(0)

    def times(v: np.ndarray) -> np.ndarray:
        nonlocal room, size, means
        first = len(means) == 0
        v = np.hstack([v, np.full((n, 1), 1 / n, dtype)]) if first else v
        out = np.zeros(v.shape)
        for i, j in upper:
            if (values := stored.get((i, j))) is None:
                values = tile(i, j)
                if first and i == j:
                    size = max(size, float(np.abs(values.diagonal()).max()))
                if values.nbytes <= room:
                    stored[i, j], room = values, room - values.nbytes
            out[cuts[i]] += product(values, v[cuts[j]])
            if i != j:
                out[cuts[j]] += product(values.T, v[cuts[i]])
        if first:
            means, out = _checked(out[:, -1].copy()), out[:, :-1]
        return out.astype(dtype, order="C", copy=False)

    if tol is None:
        tol = 0.0 if n < _CHEAP_ORDER else STORED_TOL if whole else _RECOMPUTED_TOL
    # Making a tile costs far more than a product with it, so a matrix that is recomputed gets a wide block.
    block = (8 if k <= 8 else 16) if whole else min(64, 32 + k // 16 * 16, (n - k) // 64 * 16)
    operator = Symmetric(times, n, dtype, n * n * dtype.itemsize / 48, block)
    pairs = lanczos(operator, k, tol, rng, np.full((1, n), 1 / math.sqrt(n), dtype), steps)
    return KernelEigenpairs(pairs, means, 4 * eps * max(size, float(np.abs(means).max())) * n)


def _checked(means: np.ndarray) -> np.ndarray:
    if not np.isfinite(means).all():
        raise ValueError("The kernel matrix of X contains NaN or infinity. Scale X down, or lower gamma or degree.")
    return means
