"""The form in which kernels take a sparse matrix."""

from typing import Any, NamedTuple

import numpy as np

from fastla._runtime.jit import njit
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


@njit
def is_canonical(indptr: Ptr, indices: Ptr, size: int, lines: int, length: int) -> bool:
    """Whether `lines` rows or columns share out `size` indices, which rise within each and are below `length`."""
    if indptr[0] != 0 or indptr[lines] != size:
        return False
    for i in range(lines):
        start, stop = indptr[i], indptr[i + 1]
        if not start <= stop <= size or (start < stop and (indices[start] < 0 or indices[stop - 1] >= length)):
            return False
    falls = 0  # counted over all lines at once, in vectors; then those between two lines are taken back
    for at in range(1, size):
        falls += indices[at] <= indices[at - 1]
    for i in range(lines):
        if 0 < indptr[i] < indptr[i + 1]:
            falls -= indices[indptr[i]] <= indices[indptr[i] - 1]
    return falls == 0
