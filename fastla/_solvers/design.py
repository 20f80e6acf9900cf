"""A dense or CSR design matrix less a shift, as an operator in float64. Targets are the rows of every other matrix."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastla._checks import FLOAT64, is_sparse, require_finite
from fastla._runtime.machine import VECTOR_BYTES
from fastla._runtime.team import launch, threads_for
from fastla._solvers.conjugate_gradient import combination
from fastla._solvers.lazy import lazy
from fastla._solvers.moments import dense_blocks, sparse_gram
from fastla._solvers.operators import Operator, shift_columns, sparse_as
from fastla._solvers.products import column_moments, gram_matrix, multiply
from fastla.kernels.columns import sparse_sums
from fastla.kernels.compensated import compensated_gradient
from fastla.kernels.design import BACKWARD, FORWARD, LOGISTIC, MAX_HEIGHT, RESIDUAL, Pass, dense_pass, sparse_pass
from fastla.kernels.sparse import to_csr

MANY_TARGETS = 4  # from here on matrix products beat a pass for each target
_LANES = VECTOR_BYTES // 8
_FAR = 30  # a mean of this many standard deviations costs too many digits if it is taken out after a product
_CHUNKS = 128  # the most into which the rows are cut
_BLOCK_CELLS = 2048
_FEW_CELLS = 1 << 16  # too few to share among threads
_JOINED = 1024
_NO_VECTOR, _NO_MATRIX = np.empty(0), np.empty((0, 0))


class Gradient(NamedTuple):
    """For each target, with r the weighted residuals."""

    loss: np.ndarray
    total: np.ndarray  # the sum of r
    slope: np.ndarray  # (X - shift)' r


def column_statistics(x: Any, weights: np.ndarray | None, center: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each column's weighted mean, or zero unless `center`, and its mean square about that. X is dense, CSR or CSC."""
    with np.errstate(all="ignore"):
        if is_sparse(x):
            mean, variance = _sparse_statistics(x, weights)
        else:
            origin, offset, variance = column_moments(x, weights)
            mean = origin + offset
        if not center:
            mean, variance = np.zeros_like(mean), variance + mean * mean
    if not np.isfinite(variance).all():
        require_finite(x.data if is_sparse(x) else x, "X")
        raise ValueError("X is too large: its sums of squares overflow float64. Scale it down.")
    return mean, variance


def _sparse_statistics(x: Any, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    w = np.full(x.shape[0], 1 / x.shape[0]) if weights is None else weights / weights.sum()
    sums, by_rows = np.zeros((x.shape[1], 2)), x.format == "csr"
    sparse_sums(to_csr(x if by_rows else x.T), by_rows, w, sums)
    mean = sums[:, 0].copy()
    variance = sums[:, 1] - mean * mean
    if len(far := _far_columns(mean, variance)):
        origin, offset, variance[far] = column_moments(x[:, far].toarray(), weights)
        mean[far] = origin + offset
    return mean, variance


def _far_columns(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return np.flatnonzero(mean * mean > _FAR**2 * variance)


def center_far_columns(x: Any, mean: np.ndarray, variance: np.ndarray) -> tuple[Any, np.ndarray]:
    """A sparse X with its columns far from zero centred, and the shift that is left. Such columns were full anyway."""
    far = _far_columns(mean, variance)
    if len(far) == 0:
        return x, mean
    return shift_columns(x, mean, far)


class Design:
    """``x - shift``, where `variance` is each column's mean square about `shift`. A dense X is not copied."""

    def __init__(self, x: Any, shift: np.ndarray | None = None, variance: np.ndarray | None = None) -> None:
        n, p = self.shape = x.shape
        self.sparse, self._near = is_sparse(x), True
        if shift is not None and variance is not None:
            if self.sparse:
                x, shift = center_far_columns(x, shift, variance)
            self._near = len(_far_columns(shift, variance)) == 0
        self.x, self.shift, self._taken = x, shift, shift if shift is not None and shift.any() else None
        if self.sparse:
            self.cells, self._csr = x.nnz, to_csr(x)
            chunks = min(_CHUNKS, 2 * (x.nnz // (16 * p + 20_000)) or 1)
            self._bounds = np.searchsorted(self._csr.indptr, np.arange(chunks + 1) * x.nnz // chunks)
            self._bounds[-1] = n
        else:
            self.cells, self._padded = x.size, np.zeros(p + _LANES)
            self._by_columns = x.strides[0] == x.itemsize != x.strides[1]
            if shift is not None:
                self._padded[:p] = shift

    def forward(self, coef: np.ndarray, constant: np.ndarray | None = None, rough: bool = False) -> np.ndarray:
        """The scores ``coef (X - shift)' + constant``. If `rough`, products may be in the dtype of X."""
        out = np.empty((len(coef), self.shape[0]))
        constant = np.zeros(len(coef)) if constant is None else constant
        if self._multiplies(len(coef), rough):
            product = self._operator.times(coef.T)
            return np.add(product.T, self._unshifted(coef, constant)[:, None], out=out)
        self._run(FORWARD, coef, constant, out, None, out)
        return out

    def backward(self, r: np.ndarray, rough: bool = False) -> Gradient:
        """The gradient for given residuals, with a loss of zero."""
        if self._multiplies(len(r), rough):
            if self.sparse:
                slope = np.ascontiguousarray(self._operator.back(r.T).T)
            else:
                slope = np.empty((len(r), self.shape[1]), self.x.dtype, "F" if self._by_columns else "C")
                multiply(r.astype(self.x.dtype, copy=False), self.x, slope)
            total = r.sum(axis=1)
            return Gradient(0 * total, total, self._shifted(slope.astype(FLOAT64, copy=False), total))
        return self._run(BACKWARD, _NO_MATRIX, np.zeros(len(r)), r, None, _NO_MATRIX)

    def residual(self, coef: np.ndarray, constant: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> Gradient:
        """For r = w (y - scores), with the weighted sum of squares as the loss."""
        if self._multiplies(len(coef), False):
            errors = y - self.forward(coef, constant)
            r = errors if weights is None else errors * weights
            return self.backward(r)._replace(loss=np.einsum("kn,kn->k", r, errors))
        return self._run(RESIDUAL, coef, constant, y, weights, _NO_MATRIX)

    def logistic(
        self, coef: np.ndarray, constant: np.ndarray, signs: np.ndarray, weights: np.ndarray | None
    ) -> tuple[Gradient, np.ndarray]:
        """For the logistic loss of labels -1 and 1; and that loss's second derivative in each score."""
        curvature = np.empty(signs.shape)
        return self._run(LOGISTIC, coef, constant, signs, weights, curvature), curvature

    def gram(self, weights: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Z'WZ for Z = [X - shift, 1], with products at least as precise as `dtype`."""
        if not self.sparse:
            out = np.empty((self.shape[1] + 1,) * 2)
            gram_matrix(self.x, out, self.shift, weights, dtype=dtype)
            return out
        out = sparse_gram(self.x, weights)
        if self.shift is not None:
            out[:, :-1] -= np.outer(out[:, -1], self.shift)
            out[:-1] -= np.outer(self.shift, out[-1])
        return out

    @lazy
    def _operator(self) -> Operator:
        return Operator(sparse_as(self.x, FLOAT64) if self.sparse else self.x)

    def _multiplies(self, targets: int, rough: bool) -> bool:
        if self.sparse:
            return targets >= MANY_TARGETS and _worth_transposing(self.x)
        return targets >= MANY_TARGETS and self._near and (rough or self.x.dtype == FLOAT64)

    def _unshifted(self, coef: np.ndarray, constant: np.ndarray) -> np.ndarray:
        return constant if self._taken is None else constant - combination(self._taken, coef.T)

    def _shifted(self, slope: np.ndarray, total: np.ndarray) -> np.ndarray:
        if self._taken is not None:
            slope -= total[:, None] * self._taken
        return slope

    def _run(self, mode: int, coef: np.ndarray, constant: np.ndarray, y: np.ndarray, w: Any, out: np.ndarray) -> Any:
        (n, p), k = self.shape, len(y)
        if self.sparse:
            chunks = len(self._bounds) - 1
            constant = constant if mode == BACKWARD else self._unshifted(coef, constant)
        else:
            cut = self._cut(mode)
            chunks = -(-n // cut[0])
        sums = np.zeros((chunks * k, 2 if mode == FORWARD else 2 + p + max(_LANES, 4)))
        coef, constant = np.ascontiguousarray(coef, FLOAT64), np.ascontiguousarray(constant, FLOAT64)
        y = np.ascontiguousarray(y, FLOAT64)
        job = Pass(mode, coef, constant, y, _NO_VECTOR if w is None else w, w is not None, out, sums)
        if self.sparse:
            launch(sparse_pass, threads_for(k * (3 * self.cells + 10 * n)), self._csr, chunks, self._bounds, job)
        else:
            launch(dense_pass, threads_for(k * n * (p / 2 + 5)), self.x, self._padded, cut, job)
        if mode == FORWARD:
            return None
        if chunks > 1:
            sums = sums.reshape(chunks, k, -1).sum(axis=0)
        loss, total, slope = sums[:, 0], sums[:, 1], sums[:, 2 : 2 + p]
        return Gradient(loss, total, self._shifted(slope, total) if self.sparse else slope)

    def _cut(self, mode: int) -> tuple[int, int, int]:
        """The rows of a chunk and of a block, and the columns of a task. They depend on the shape alone."""
        n, p = self.shape
        if mode == BACKWARD and p > 1024:
            return max(2 * MAX_HEIGHT, -(-n // 16)), MAX_HEIGHT, 512
        height = MAX_HEIGHT // 2 if self._by_columns else min(MAX_HEIGHT, 8 * -(-_BLOCK_CELLS // (8 * p)))
        least = max(32, 16 * _BLOCK_CELLS // p, n // _CHUNKS)
        return height * -(-least // height), height, p


def _worth_transposing(x: Any) -> bool:
    """Whether a sparse X has entries enough to pay for laying out a row's targets side by side."""
    return x.nnz > max(_FEW_CELLS, 4 * sum(x.shape))


def linear_scores(x: Any, coef: np.ndarray, intercept: Any) -> np.ndarray:
    """``x @ coef.T + intercept`` in the wider dtype of `x` and `coef`, for dense, CSR or CSC `x`."""
    dtype = x.dtype if coef.dtype == x.dtype else FLOAT64
    if is_sparse(x) and x.format == "csr" and len(coef) > 1 and _worth_transposing(x):
        scores = Operator(sparse_as(x, dtype)).times(coef.T)
    elif x.size * len(coef) < _FEW_CELLS or (is_sparse(x) and (len(coef) > 1 or x.format == "csc")):
        with np.errstate(all="ignore"):
            scores = x @ coef.T.astype(dtype, order="C")
    elif is_sparse(x) or dtype != x.dtype:
        scores = Design(x).forward(coef).T.astype(dtype, order="C", copy=False)
    else:
        scores = np.empty((len(x), len(coef)), dtype)
        multiply(x, coef.T.astype(dtype, copy=False), scores)
    # NumPy is slow along short rows, so many of them are taken as one.
    whole = len(scores) // _JOINED * _JOINED if scores.flags.c_contiguous and 1 < len(coef) < _JOINED else 0
    if whole:
        scores[:whole].reshape(-1, _JOINED * len(coef))[...] += np.broadcast_to(intercept, (_JOINED, len(coef))).ravel()
    scores[whole:] += intercept
    return scores


def gradient_terms(
    x: Any, shift: np.ndarray, coef: np.ndarray, intercept: np.ndarray, y: np.ndarray, weights: np.ndarray | None
) -> np.ndarray:
    """Like `Design.residual` for the scores ``coef X' + intercept``, in double-double arithmetic.

    For each target there is a row of terms for each slope, for the total and for the loss, to give to `exact_sums`.
    """
    p, parts = x.shape[1], []
    for xs, ys, ws in dense_blocks(x, y.T, weights, None) if is_sparse(x) else [(x, y.T, weights)]:
        chunk = 16 * max(16, -(-len(xs) // (16 * 64)))
        out = np.zeros((len(y), 2 * -(-len(xs) // chunk), (p + 2) * _LANES))
        ws = np.ones(len(xs)) if ws is None else ws
        for line, target, sums in zip(np.c_[coef, intercept], ys.T, out, strict=True):
            line, target = np.ascontiguousarray(line), np.ascontiguousarray(target)
            launch(compensated_gradient, threads_for(4 * xs.size), xs, chunk, shift, line, target, ws, sums)
        parts.append(out.reshape(len(y), -1, p + 2, _LANES).swapaxes(1, 2).reshape(len(y) * (p + 2), -1))
    terms = np.hstack(parts)
    terms[~np.isfinite(terms)] = np.nan
    return terms


def exact_sums(terms: np.ndarray) -> np.ndarray:
    """Of each row, rounded once."""
    return np.array([math.fsum(line.tolist()) for line in terms])


def merge_terms(parts: list[np.ndarray]) -> np.ndarray:
    """Two terms a row, whose sum is that of the parts' terms to twice the working precision."""
    high = exact_sums(terms := np.hstack(parts))
    return np.column_stack([high, exact_sums(np.column_stack([terms, -high]))])
