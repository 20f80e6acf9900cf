"""The ways in which users store one and the same matrix."""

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
