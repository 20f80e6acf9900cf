"""Turning what users pass into arrays that kernels can take, or into an error that names the argument."""

import math
import numbers
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastla._runtime.container import memory_quota
from fastla._runtime.team import launch, threads_for
from fastla.kernels.rows import dense_norms
from fastla.kernels.sparse import is_canonical

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def is_sparse(value: object) -> bool:
    """Whether `value` is a SciPy sparse matrix or array, without importing SciPy."""
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def working_dtype(dtype: np.dtype) -> np.dtype:
    """float32 stays float32; every other real dtype is computed in float64."""
    return FLOAT32 if dtype.kind == "f" and dtype.itemsize == 4 else FLOAT64


def require_unmasked(value: Any, name: str) -> None:
    """Conversion to an array would drop a mask, and use the entries under it."""
    if type(value) is not np.ndarray and "numpy.ma" in sys.modules and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill or drop them.")


def as_floats(value: Any, name: str) -> np.ndarray:
    """`value` as an aligned float32 or float64 array in native byte order; copied only if it is not one already."""
    if is_sparse(value):
        raise ValueError(f"{name} must be dense; got a sparse {type(value).__name__}.")
    require_unmasked(value, name)
    try:
        array = np.asarray(value)
        if array.dtype.kind in "cmMV":
            raise ValueError(f"its dtype is {array.dtype}")
        return array.astype(working_dtype(array.dtype), copy=not array.flags.aligned)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}.") from error


def as_matrix(value: Any, name: str) -> np.ndarray:
    """Like `as_floats`, for a 2-D array that is not empty."""
    array = as_floats(value, name)
    require_matrix(array.shape, name)
    return array


def as_sparse(value: Any, name: str, layout: str = "csr") -> Any:
    """A SciPy sparse matrix as a canonical float32 or float64 "csr" or "csc" array. `value` itself is not changed."""
    from scipy import sparse

    require_matrix(value.shape, name)
    if value.shape[layout == "csr"] >= 1 << 31:
        raise ValueError(f"{name} must have fewer than 2^31 {'columns' if layout == 'csr' else 'rows'} when sparse.")
    if value.format in ("lil", "dok", "dia"):
        value = value.tocsr()
    data = as_floats(value.data, name)
    if value.format in ("csr", "csc") and _is_sound(value):
        matrix = object.__new__(getattr(sparse, f"{value.format}_array"))  # the constructor would check it again
        vars(matrix).update(vars(value), data=data)
        matrix.has_canonical_format = True
        return matrix.asformat(layout)
    try:
        # A new object over the same arrays, checked in full: SciPy's own conversions trust the indices.
        if value.format == "coo":
            matrix = sparse.coo_array((data, value.coords), shape=value.shape)
        else:
            matrix = getattr(sparse, f"{value.format}_array")((data, value.indices, value.indptr), shape=value.shape)
            if (np.diff(matrix.indptr) < 0).any():
                raise ValueError("indptr must not decrease")
            matrix.check_format(full_check=True)
    except ValueError as error:
        raise ValueError(f"{name} is not a valid sparse matrix: {error}.") from error
    matrix = matrix.asformat(layout)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def _is_sound(matrix: Any) -> bool:
    """Whether a CSR or CSC matrix is valid and canonical as it stands."""
    indptr, indices = matrix.indptr, matrix.indices
    lines, length = matrix.shape if matrix.format == "csr" else matrix.shape[::-1]
    return (
        indptr.dtype is indices.dtype
        and indices.dtype in (np.int32, np.int64)
        and (indptr.shape, indices.shape) == ((lines + 1,), (matrix.data.size,))
        and matrix.data.ndim == 1
        and all(flags.c_contiguous and flags.aligned for flags in (indptr.flags, indices.flags))
        and is_canonical(indptr, indices, len(indices), lines, length)
    )


def require_matrix(shape: tuple[int, ...], name: str) -> None:
    if len(shape) != 2:
        raise ValueError(f"{name} must be 2-D, with one row a sample; got shape {shape}.")
    if 0 in shape:
        raise ValueError(f"{name} must have at least one row and one column; got shape {shape}.")


def require_finite(values: Any, name: str) -> None:
    if values.ndim == 2 and values.size >= 1 << 18 and values.dtype in (FLOAT32, FLOAT64) and values.flags.aligned:
        lines = values if values.strides[1] == values.itemsize else values.T
        if lines.strides[1] == lines.itemsize and lines.shape[1] >= 16:  # one parallel pass settles the usual case
            largest = launch(dense_norms, threads_for(values.size / 2), lines, np.empty(len(lines)))
            if largest < math.inf:
                return
    if not (values.size == 0 or (math.isfinite(values.min()) and math.isfinite(values.max()))):
        raise ValueError(f"{name} contains {'NaN' if math.isnan(values.min()) else 'infinity'}.")


def require_squares(largest: float, values: Callable[[], Any], name: str) -> None:
    """Refuse data whose squares all underflow. `values` is asked only if the `largest` mean square leaves doubt."""
    if largest < 1e-280 and 0 < abs(values()).max() < 1e-140:
        raise ValueError(f"{name} is too small: its sums of squares underflow float64. Scale it up.")


def memory_limit() -> float:
    """The bytes that this process could ever hold: the least of the machine's, its container's and its own cap."""
    if sys.platform == "win32":  # it promises no memory that it lacks, so NumPy's own error comes in time
        return math.inf
    import resource

    memory, cap = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(memory, memory_quota(), math.inf if cap == resource.RLIM_INFINITY else cap)


def require_memory(cells: int, what: str) -> None:
    """Refuse to build `what`, of this many float64 numbers, if the process could not hold it."""
    if cells > 1 << 24 and 8 * cells > (limit := memory_limit()):
        raise MemoryError(f"{what} needs {8 * cells:,} bytes, and this process can have {limit:,}.")


def as_dense_or_csr(value: Any, name: str) -> Any:
    """By `as_sparse` or `as_matrix`, whichever fits."""
    return as_sparse(value, name) if is_sparse(value) else as_matrix(value, name)


def as_weights(value: Any, n: int, name: str = "sample_weight") -> np.ndarray | None:
    """`n` finite, non-negative float64 weights that are not all zero, from an array or a number; None stays None."""
    if value is None:
        return None
    weights = as_floats(value, name)
    if weights.shape not in ((), (n,)):
        raise ValueError(f"{name} must have shape ({n},), one weight a row; got shape {weights.shape}.")
    require_finite(weights, name)
    if weights.min() < 0:
        raise ValueError(f"{name} must not be negative; got {weights.min()}.")
    if weights.max() == 0:
        raise ValueError(f"{name} must have at least one non-zero weight; all are zero.")
    return np.full(n, weights, FLOAT64)


def as_number(value: Any, name: str, minimum: float = -math.inf) -> float:
    """A finite real number of at least `minimum`."""
    if not isinstance(value, numbers.Real) or not math.isfinite(value) or value < minimum:
        bound = f" of at least {minimum:g}" if minimum > -math.inf else ""
        raise ValueError(f"{name} must be a finite number{bound}; got {value!r}.")
    return float(value)


def as_count(value: Any, name: str, minimum: int = 1) -> int:
    """An integer of at least `minimum`."""
    if not isinstance(value, (int, numbers.Integral)) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}.")
    return int(value)
