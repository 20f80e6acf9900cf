"""Reading the user's data file."""

import bz2
import gzip
import io
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from fastla._checks import as_matrix, as_sparse, is_sparse, require_finite

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}


def read_data(path: Path) -> tuple[Any, np.ndarray]:
    """X and y from an .npz or svmlight file."""
    is_npz = path.suffix.lower() == ".npz"
    try:
        X, y = _read_npz(path) if is_npz else _read_svmlight(path)
        X = as_sparse(X, "X") if is_sparse(X) else as_matrix(X, "X")
        require_finite(X.data if is_sparse(X) else X, "X")
        if y.shape not in (X.shape[:1], (X.shape[0], 1)):
            raise ValueError(f"X has {X.shape[0]} rows, but y has shape {y.shape}.")
        if y.dtype.kind == "f":
            require_finite(y, "y")
    except (ValueError, TypeError, OverflowError, EOFError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error) as error:
        form = "an .npz file" if is_npz else "an svmlight file (lines of 'label index:value index:value ...')"
        raise ValueError(f"cannot read {path} as {form}: {str(error)[:200]}") from error
    return X, (y.astype(str) if y.dtype.kind == "S" else y).ravel()


def _read_npz(path: Path) -> tuple[Any, np.ndarray]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        if {"X", "y"} <= set(arrays):
            return arrays["X"], arrays["y"]
        if {"data", "indices", "indptr", "shape", "y"} <= set(arrays):
            parts = arrays["data"], arrays["indices"], arrays["indptr"]
            layout = arrays["format"].astype(str).item() if "format" in arrays else "csr"
            if layout not in ("csr", "csc"):
                raise ValueError(f"its sparse format is {layout!r}, not csr or csc.")
            return getattr(sparse, f"{layout}_array")(parts, shape=tuple(arrays["shape"].ravel())), arrays["y"]
        wanted = "X and y (or y with data, indices, indptr and shape of a CSR matrix)"
        raise ValueError(f"it needs the arrays {wanted}, and has {', '.join(arrays) or 'none'}.")


def _read_svmlight(path: Path) -> tuple[Any, np.ndarray]:
    with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
        X, y = load_svmlight_file(io.BytesIO(file.read().encode()))
    # Both libraries are quicker on a mostly full matrix when it is dense, and it is no larger.
    return X.toarray() if 3 * X.nnz > 2 * X.shape[0] * X.shape[1] else X, y
