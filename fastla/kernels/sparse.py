"""The form in which kernels take a sparse matrix."""

from typing import Any, NamedTuple

import numpy as np

from fastla._runtime.views import Ptr


class Csr(NamedTuple):
    """Rows with sorted, distinct columns. The index widths are fixed, so that only the dtype costs a compile."""

    data: Ptr
    indices: Ptr  # int32
    indptr: Ptr  # int64
    rows: int
    cols: int


def to_csr(matrix: Any) -> Csr:
    """The arrays of a canonical SciPy CSR matrix, such as `as_sparse` returns."""
    indices, indptr = np.ascontiguousarray(matrix.indices, np.int32), np.ascontiguousarray(matrix.indptr, np.int64)
    return Csr(np.ascontiguousarray(matrix.data), indices, indptr, *matrix.shape)
