"""The ways in which users store one and the same matrix."""

import tempfile

import numpy as np
import pandas as pd
import polars as pl
from scipy import sparse


def _read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def _unaligned(X):
    out = np.empty(X.nbytes + 1, np.uint8)[1:].view(X.dtype).reshape(X.shape)
    out[...] = X
    return out


def _mapped(X):
    with tempfile.TemporaryFile() as file:
        X.tofile(file)
        file.flush()
        return np.memmap(file, X.dtype, "r", shape=X.shape)


def _frozen_csr(X):
    A = sparse.csr_array(X)
    A.data, A.indices, A.indptr = map(_read_only, (A.data, A.indices, A.indptr))
    return A


def _strided_csr(X):
    A = sparse.csr_array(X)
    A.data, A.indices, A.indptr = (np.repeat(part, 2)[::2] for part in (A.data, A.indices, A.indptr))
    return A


def _halves(X):
    A = sparse.csr_matrix(X)
    return sparse.csr_matrix((np.repeat(A.data / 2, 2), np.repeat(A.indices, 2), 2 * A.indptr), shape=A.shape)


def _unsorted(X):
    A = sparse.csr_array(X[:, ::-1])
    return sparse.csr_array((A.data, X.shape[1] - 1 - A.indices, A.indptr), shape=A.shape)


def _wide_indices(X):
    A = sparse.csr_array(X)
    A.indices, A.indptr = A.indices.astype(np.int64), A.indptr.astype(np.int64)
    return A


LAYOUTS = {
    "c": np.ascontiguousarray,
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=-1)[..., ::2],
    "reversed": lambda X: np.flip(np.flip(X).copy()),
    "read-only": _read_only,
    "big-endian": lambda X: X.astype(X.dtype.newbyteorder(">")),
    "unaligned": _unaligned,
}
DENSE = LAYOUTS | {
    "list": np.ndarray.tolist,
    "pandas": pd.DataFrame,
    "polars": lambda X: pl.DataFrame(X, orient="row"),
}
SPARSE = {name: getattr(sparse, f"{name}_array") for name in ("csr", "csc", "coo", "lil", "dok", "bsr")} | {
    "halves": _halves,
    "unsorted": _unsorted,
    "int64": _wide_indices,
}
# These hold small whole numbers exactly, and all but the first three change the dtype.
RARE = {
    "memory-mapped": _mapped,
    "masked": np.ma.array,
    "columns": lambda X: np.hstack([X, X])[:, : X.shape[1]],
    "nullable": lambda X: pd.DataFrame(X).convert_dtypes(),
} | {name: lambda X, name=name: X.astype(name) for name in ("uint8", "int64", "float16", "longdouble", "object")}
RARE_SPARSE = {
    "matrix": sparse.csc_matrix,
    "dia": sparse.dia_array,
    "read-only-csr": _frozen_csr,
    "strided-csr": _strided_csr,
    "integer-csr": lambda X: sparse.csr_array(X.astype(np.int8)),
}
