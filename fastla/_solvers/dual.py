"""The rows' Gram matrix K = Z Z' of wide data, where Z is X centred and scaled by the roots of the weights."""

from collections.abc import Iterator

import numpy as np
from scipy import linalg

from fastla._checks import FLOAT32, FLOAT64, require_memory
from fastla._solvers.lazy import lazy
from fastla._solvers.moments import sparse_gram
from fastla._solvers.products import gram_matrix
from fastla._solvers.regression import Regression
from fastla._solvers.triangles import lapack_threads, triangle

_BLOCK_CELLS = 1 << 18


class Dual:
    """Rows of weight zero are left out. Centring gives K the null vector u, so `gram` is K + lift u u'."""

    def __init__(self, data: Regression) -> None:
        self.data, n = data, data.n_rows
        require_memory(5 * n * n, f"The {n} x {n} Gram matrix of the rows, with its workspace,")
        self.rows = slice(None) if data.weights is None else np.flatnonzero(data.weights)
        self.root = np.ones(n) if data.weights is None else np.sqrt(data.weights[self.rows])
        self.u = self.root / np.sqrt(data.weight) * data.intercept
        self.lift = (float(data.columns[1].sum()) * data.weight / n or 1.0) * data.intercept
        self.targets = data.targets[:, self.rows] * self.root

    def blocks(self) -> Iterator[np.ndarray]:
        """Z, a few columns at a time."""
        data, width = self.data, max(2 * len(self.u), _BLOCK_CELLS // len(self.u))
        x = data.by_columns
        for start in range(0, data.n_features, width):
            span = slice(start, start + width)
            z = (x[:, span].toarray() if data.sparse else x[:, span])[self.rows] - data.columns[0][span]
            yield z if data.weights is None else np.multiply(z, self.root[:, None], out=z)

    @lazy
    def gram(self) -> np.ndarray:
        if self.data.sparse:
            x = self.data.design.x[self.rows]
            k = sparse_gram(x.T.tocsr(), np.ones(x.shape[1]))[:-1, :-1] * np.outer(self.root, self.root)
            k -= np.outer(self.u, self.u @ k)
            k -= np.outer(k @ self.u, self.u)
            return k + self.lift * np.outer(self.u, self.u)
        return self._dense_gram(FLOAT64)

    @lazy
    def rough_gram(self) -> np.ndarray:
        """From float32 products, for a dense X."""
        return self._dense_gram(FLOAT32)

    def _dense_gram(self, dtype: np.dtype) -> np.ndarray:
        k = np.outer(self.lift * self.u, self.u)
        part = np.empty_like(k)
        for z in self.blocks():
            gram_matrix(z.T, part, dtype=dtype)
            k += part
        return k

    def root_of_gram(self, uneven: bool) -> np.ndarray:
        """An R with R'R = `gram`, by QR. Sorting and pivoting keep the digits of `uneven` columns."""
        r = np.sqrt(self.lift) * self.u[None]
        for z in self.blocks():
            r = np.vstack([r, z.T])
            if uneven:
                r, order = linalg.qr(r[np.argsort(-np.abs(r).max(axis=1), kind="stable")], mode="r", pivoting=True)
                r = r[: len(order), np.argsort(order)]
            else:
                r = triangle(r)
        return r

    def singular_values(self) -> np.ndarray:
        """Those of Z, as accurately as `gram` has them."""
        with lapack_threads(len(self.u)):
            squares = linalg.eigvalsh(self.gram - self.lift * np.outer(self.u, self.u), check_finite=False)
        squares[: self.data.intercept] = 0
        return np.sqrt(np.maximum(squares[::-1], 0))

    def to_primal(self, c: np.ndarray) -> np.ndarray:
        """Z'c for each row of `c`."""
        r = np.zeros((len(c), len(self.data.y)))
        r[:, self.rows] = (c - np.outer(c @ self.u, self.u)) * self.root
        return self.data.design.backward(r).slope

    def scores(self, coef: np.ndarray) -> np.ndarray:
        """Z coef for each row of `coef`."""
        return self.data.design.forward(coef)[:, self.rows] * self.root
