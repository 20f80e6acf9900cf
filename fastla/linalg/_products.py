"""Matrix products."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastla._checks import FLOAT32, FLOAT64, as_matrix, as_weights, is_sparse, require_finite
from fastla._runtime.machine import VECTOR_BYTES
from fastla._solvers.products import centred_gram, gram_matrix, multiply


def matmul(a: ArrayLike, b: ArrayLike, *, out: np.ndarray | None = None) -> Any:
    """Multiply matrices as `numpy.matmul` does.

    Parameters
    ----------
    a, b : array-like
        Vectors, matrices or stacks of matrices, with any strides. Leading axes broadcast. NaN and infinity
        propagate. A product whose dtype is neither float32 nor float64 is left to NumPy.
    out : ndarray, optional
        Where to put the result. It may overlap `a` or `b`.

    Returns
    -------
    ndarray or scalar
        The product; `out` if given, and otherwise a scalar for two vectors.
    """
    left, right = _operand(a, "a"), _operand(b, "b")
    dtype = left.dtype
    if dtype is not right.dtype or not (dtype is FLOAT64 or dtype is FLOAT32):
        dtype = np.result_type(left, right)
        if dtype not in (FLOAT32, FLOAT64):
            return np.matmul(left, right, out=out)
        left, right = left.astype(dtype, copy=False), right.astype(dtype, copy=False)
    if left.shape[-1] != right.shape[-min(right.ndim, 2)]:
        raise ValueError(f"a of shape {left.shape} and b of shape {right.shape} differ in the axis to sum over.")
    batch = left.shape[:-2]
    if batch != right.shape[:-2]:
        try:
            batch = np.broadcast_shapes(batch, right.shape[:-2])
        except ValueError:
            raise ValueError(f"a of shape {left.shape} and b of shape {right.shape} do not broadcast.") from None
    core = left.shape[-2:-1] + (right.shape[-1:] if right.ndim > 1 else ())
    if out is not None:
        batch = _check_out(out, batch, core, dtype)
    result = out if out is not None and _can_hold(out, dtype, left, right) else np.empty(batch + core, dtype)

    c = result
    if right.ndim == 1:
        right, c = right[:, None], c[..., None]
    if left.ndim == 1:
        left, c = left[None], c[..., None, :]
    if c.size == 0 or left.shape[-1] == 0:
        c.fill(0)
    elif batch:
        multiply(*_fold(left, right, c))
    elif _is_worth_halving(right) and _is_transpose(left, right) and c.flags.c_contiguous:
        gram_matrix(right, c)
    else:
        multiply(left, right, c)

    if out is None:
        return result if result.ndim else result[()]
    if result is not out:
        np.copyto(out, result)
    return out


def _operand(value: Any, name: str) -> np.ndarray:
    array = np.asarray(value)
    if array.ndim == 0:
        given = "a sparse matrix" if is_sparse(value) else "a scalar"
        raise ValueError(f"{name} must be a dense array with at least one axis; got {given}.")
    return array if array.flags.aligned else array.copy()


def _check_out(out: np.ndarray, batch: tuple[int, ...], core: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    """The batch shape of `out`, to which the operands' must broadcast."""
    if not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise ValueError("out must be a writeable NumPy array.")
    own = out.shape[: max(out.ndim - len(core), 0)]
    fits = len(own) >= len(batch) and all(n in (1, m) for n, m in zip(batch[::-1], own[::-1], strict=False))
    if not fits or own + core != out.shape:
        raise ValueError(f"out must have shape {batch + core}; got {out.shape}.")
    if out.dtype is not dtype and not np.can_cast(dtype, out.dtype, "same_kind"):
        raise ValueError(f"out of dtype {out.dtype} cannot hold a product of dtype {dtype}.")
    return own


def _can_hold(out: np.ndarray, dtype: np.dtype, left: np.ndarray, right: np.ndarray) -> bool:
    """Whether a kernel may write straight into `out`."""
    if type(out) is not np.ndarray or out.dtype != dtype or not out.flags.aligned or 0 in out.strides:
        return False
    contiguous = min(left.ndim, right.ndim) > 1 and dtype.itemsize in out.strides[-2:]
    return (contiguous or out.flags.c_contiguous) and not any(np.may_share_memory(out, x) for x in (left, right))


def _is_worth_halving(x: np.ndarray) -> bool:
    """Whether packing X, to compute one triangle of X'X, is quicker than the whole product."""
    return x.shape[1] * x.itemsize > 2 * VECTOR_BYTES and x.size * x.shape[1] > 1 << 18


def _is_transpose(left: np.ndarray, right: np.ndarray) -> bool:
    return (
        left.shape == right.shape[::-1]
        and left.strides == right.strides[::-1]
        and left.ctypes.data == right.ctypes.data
    )


def _fold(left: np.ndarray, right: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Operands with the batch shape of `c`; a contiguous stack times one matrix becomes a single tall product."""
    batch = c.shape[:-2]
    if right.ndim == 2 and left.shape[:-2] == batch and left.flags.c_contiguous and c.flags.c_contiguous:
        return left.reshape(-1, left.shape[-1]), right, c.reshape(-1, c.shape[-1])
    left, right = (x if x.shape[:-2] == batch else np.broadcast_to(x, batch + x.shape[-2:]) for x in (left, right))
    return left, right, c


def gram(X: ArrayLike, sample_weight: ArrayLike | None = None, *, center: bool = False) -> np.ndarray:
    """Compute X'X, or X'WX, without a copy of X.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
    sample_weight : array-like of shape (n_samples,), optional
        Non-negative weights, the diagonal of W.
    center : bool, default=False
        Subtract each column's weighted mean first. This is accurate however far the data is from the origin.

    Returns
    -------
    ndarray of shape (n_features, n_features)
        Exactly symmetric. float32 for float32 input and float64 otherwise.
    """
    x = as_matrix(X, "X")
    weights = as_weights(sample_weight, len(x))
    out = np.empty((x.shape[1],) * 2, x.dtype)
    if center:
        finite = centred_gram(x, out, weights)
    elif weights is None and not _is_worth_halving(x):
        multiply(x.T, x, out)
        finite = bool(np.isfinite(out).all())
    else:
        finite = gram_matrix(x, out, None, weights)
    if not finite:
        require_finite(x, "X")
        raise ValueError(f"X is too large: its Gram matrix overflows {x.dtype}.")
    return out
