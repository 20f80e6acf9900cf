"""Where coordinate descent gets its columns and their products.

Z and y are the data centred and scaled by the roots of the weights, which are made to sum to 1.
"""

import numpy as np

from fastla._checks import FLOAT64, require_memory
from fastla._solvers.conjugate_gradient import inner
from fastla._solvers.design import Design, center_far_columns
from fastla._solvers.lazy import lazy
from fastla._solvers.moments import nearly_dense, require_range, sparse_gram
from fastla._solvers.products import multiply
from fastla._solvers.regression import Regression
from fastla.kernels.sparse import Csr, to_csr
from fastla.kernels.updates import PAD

_NO_SPARSE = Csr(np.empty(0), np.empty(0, np.int32), np.empty(0, np.int64), 0, 0)
_SPARE_CELLS = 1 << 19
_THREADED_PRODUCTS = 1 << 21


def padded(size: int) -> int:
    return -(-size // PAD) * PAD


def enlarged(array: np.ndarray, *shape: int) -> np.ndarray:
    """A copy of `array` in the corner of zeros."""
    out = np.zeros(shape, array.dtype)
    out[tuple(map(slice, array.shape))] = array
    return out


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """``a @ b`` in float64, for a caller that holds BLAS to one thread."""
    if a.size * b.shape[1] < _THREADED_PRODUCTS:
        return a @ b
    out = np.empty((len(a), b.shape[1]))
    multiply(a, b, out)
    return out


class Products:
    """Z'Z, Z'y and y'y."""

    def __init__(self, gram: np.ndarray, start: np.ndarray, total: float) -> None:
        self.gram, self.start, self.total, self.squares = gram, start, total, np.maximum(gram.diagonal(), 0)

    @classmethod
    def of(cls, data: Regression, target: int) -> "Products":
        unshifted = data.in_memory and data.sparse and not data.intercept and data.n_targets == 1
        if unshifted and "moments" not in vars(data) and not nearly_dense(data.x):
            return cls._of_sparse(data)
        p, whole = data.n_features, data.gram(data.moments)
        return cls(
            whole[:p, :p] / data.weight,
            whole[p + target, :p] / data.weight,
            whole[p + target, p + target] / data.weight,
        )

    @classmethod
    def _of_sparse(cls, data: Regression) -> "Products":
        """With nothing to centre, the products are taken as they come."""
        p, y = data.n_features, data.y[:, 0]
        require_memory(3 * p * p, f"The {p} x {p} Gram matrix, with its workspace,")
        w = np.full(len(y), 1 / len(y)) if data.weights is None else data.weights / data.weight
        with np.errstate(all="ignore"):
            gram, total = sparse_gram(data.by_rows, w)[:p, :p], inner(w * y, y)
        require_range(np.append(gram.diagonal(), total), data.x, y)
        vars(data).setdefault("columns", (np.zeros(p), gram.diagonal().copy()))
        return cls(gram, (w * y) @ data.x, total)

    def admit(self, features: np.ndarray, first: int) -> None:
        """Get ready for the working set `features`, which is new from `first` on."""

    def cross(self, features: np.ndarray, first: int) -> np.ndarray:
        """The rows of the working set's Gram matrix from `first` on."""
        if np.array_equal(features, np.arange(len(self.gram))):
            return self.gram[first:]
        return self.gram[features[first:]].take(features, axis=1)

    def scan(self, features: np.ndarray, coef: np.ndarray) -> tuple[np.ndarray, float]:
        """Z'r and r'r for the residual r of these coefficients."""
        slope = self.start - coef @ self.gram[features]
        return slope, max(self.total - float(coef @ (self.start + slope)[features]), 0.0)


class Columns:
    """The methods of `Products`, from X itself."""

    def __init__(self, data: Regression, target: int) -> None:
        self.data, self.target, self.n = data, target, len(data.y)
        self.root = np.sqrt((np.ones(self.n) if data.weights is None else data.weights) / data.weight)
        self.y = data.targets[target] * self.root
        self.total, (self.shift, self.squares) = inner(self.y, self.y), data.columns
        self.dense, self.sparse = np.empty((0, 0 if data.sparse else padded(self.n))), _NO_SPARSE

    @lazy
    def start(self) -> np.ndarray:
        return self.slope(self.y)

    def slope(self, r: np.ndarray) -> np.ndarray:
        return self.data.design.backward((r * self.root)[None]).slope[0]

    def epoch_cost(self, features: np.ndarray) -> int:
        return self.n * len(features)

    def admit(self, features: np.ndarray, first: int) -> None:
        m, new = len(features), features[first:]
        if m > len(self.dense):
            self.dense = enlarged(
                self.dense[:first], min(2 * m + _SPARE_CELLS // self.n, len(self.shift)), padded(self.n)
            )
        np.multiply(self.data.x.T[new] - self.shift[new, None], self.root, out=self.dense[first:m, : self.n])

    def cross(self, features: np.ndarray, first: int) -> np.ndarray:
        z = self.dense[: len(features)]
        return product(z, z[first:].T).T

    def residual_of(self, coef: np.ndarray) -> np.ndarray:
        return self.y - coef @ self.dense[: len(coef), : self.n] if len(coef) else self.y

    def scan(self, features: np.ndarray, coef: np.ndarray) -> tuple[np.ndarray, float]:
        r = self.residual_of(coef)
        return self.slope(r), inner(r, r)

    def scan_many(self, coefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A scan for each row of `coefs`, in one pass over a dense X."""
        r = self.y - product(coefs, self.dense[: coefs.shape[1], : self.n])
        return self.data.design.backward(r * self.root).slope, np.einsum("kn,kn->k", r, r)


class SparseColumns(Columns):
    """Here `residual_of` leaves out the shift of the columns, as `residual_descent` does."""

    def __init__(self, data: Regression, target: int) -> None:
        super().__init__(data, target)
        x, self.shift = center_far_columns(data.by_columns, *data.columns)
        values = x.data.astype(FLOAT64, copy=False) * (self.root[0] if data.weights is None else self.root[x.indices])
        self.rows = type(x)((values, x.indices, x.indptr), shape=x.shape).T
        self.sparse, self._transposed = to_csr(self.rows), Design(self.rows)
        self._last = np.empty(0), self.y  # coefficients and their residual

    def slope(self, r: np.ndarray) -> np.ndarray:
        return self._transposed.forward(r[None])[0] - inner(r, self.root) * self.shift

    def epoch_cost(self, features: np.ndarray) -> int:
        return 16 * int((self.sparse.indptr[features + 1] - self.sparse.indptr[features]).sum())

    def admit(self, features: np.ndarray, first: int) -> None:
        self._chosen = self.rows[features]
        self._chosen_design = Design(self._chosen)
        if first == 0:
            self._last = np.empty(0), self.y

    def cross(self, features: np.ndarray, first: int) -> np.ndarray:
        shift, chosen = self.shift[features], self._chosen[: len(features)]
        return (chosen @ chosen[first:].T).toarray().T - np.outer(shift[first:], shift)

    def residual_of(self, coef: np.ndarray) -> np.ndarray:
        # A round of descent starts from the coefficients of the last scan, and zeros for the features admitted since.
        known, residual = self._last
        if coef[len(known) :].any() or not np.array_equal(coef[: len(known)], known):
            residual = self.y - self._chosen_design.backward(coef[None]).slope[0]
            self._last = coef.copy(), residual
        return residual

    def scan(self, features: np.ndarray, coef: np.ndarray) -> tuple[np.ndarray, float]:
        r = self.residual_of(coef) + inner(coef, self.shift[features]) * self.root
        return self.slope(r), inner(r, r)
