"""Scaled dot-product attention and its gradients."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastla._checks import FLOAT32, FLOAT64, as_count, as_floats, as_number, require_memory
from fastla._solvers.attention import attention_forward, attention_gradients, attention_weights
from fastla.kernels.attention.blocks import ADDITIVE, BOOLEAN, LOG2E, UNMASKED, Problem
from fastla.nn._arrays import as_common_floats, as_shaped

Window = int | tuple[int | None, int | None] | None

_NO_FLAGS = np.broadcast_to(np.uint8(0), (2, 2))
_NO_BIAS = {dtype: np.broadcast_to(dtype.type(0), (2, 2)) for dtype in (FLOAT32, FLOAT64)}
_LOWEST = {dtype: float(np.finfo(dtype).min) for dtype in (FLOAT32, FLOAT64)}


class _Call(NamedTuple):
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    shape: tuple[int, ...]  # of the output, without its last axis
    items: tuple[int, ...]  # the batch shape of the keys and values, once broadcast
    problem: Problem | None  # None if there are no scores


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    attn_mask: ArrayLike | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    window: Window = None,
    align: str = "end",
    return_weights: bool = False,
    return_state: bool = False,
) -> Any:
    """Compute ``softmax(scale * q @ k.mT + mask) @ v`` exactly, without ever holding the scores.

    Parameters
    ----------
    q : array-like of shape (..., n_heads, n_queries, size)
    k : array-like of shape (..., n_kv_heads, n_keys, size)
    v : array-like of shape (..., n_kv_heads, n_keys, value_size)
        Leading axes are optional and broadcast. If `n_kv_heads` divides `n_heads`, each head of keys and values serves
        that many neighbouring heads of queries. Views with any strides are read in place.
    attn_mask : array-like, optional
        Broadcasts to (..., n_heads, n_queries, n_keys). Either boolean, where True means attend, or floating-point,
        which is added to the scores and hides a key with ``-inf``.
    is_causal : bool, default=False
        Hide the keys after each query's position. It combines with `attn_mask` and `window`.
    scale : float, optional
        The factor on the scores; ``1 / sqrt(size)`` by default.
    window : int or (int or None, int or None), optional
        How many keys a query sees before and after its own position; None is no limit. One number sets both.
    align : {"end", "start"}, default="end"
        Positions for `is_causal` and `window` when the lengths differ: the last query sits at the last key, as
        decoding needs, or the first at the first, as in PyTorch.
    return_weights : bool, default=False
        Also return the weights, which take memory for every pair of a query and a key.
    return_state : bool, default=False
        Also return what `attention_backward` would otherwise have to compute again.

    Returns
    -------
    output : ndarray of shape (..., n_heads, n_queries, value_size)
        float32 if `q`, `k` and `v` all are, and float64 otherwise. A query that sees no key gets zeros. NaN at a
        hidden key or value has no effect.
    weights : ndarray of shape (..., n_heads, n_queries, n_keys)
        Only if `return_weights`.
    state : tuple of ndarray
        Only if `return_state`. It refers to `output`, which must not be changed until the state has been used.
    """
    call = _prepare(q, k, v, attn_mask, is_causal, scale, window, align)
    if return_weights:
        require_memory(math.prod(call.shape) * call.k.shape[-2] * call.q.itemsize // 8, "return_weights")
    out, stats = _forward(call, return_weights or return_state)
    results: list[Any] = [out]
    if return_weights:
        shape = (*call.shape, call.k.shape[-2])
        if call.problem is None:
            results.append(np.zeros(shape, out.dtype))
        else:
            results.append(attention_weights(call.problem, math.prod(call.items), stats.reshape(-1, 2)).reshape(shape))
    if return_state:
        results.append((out, stats))
    return tuple(results) if len(results) > 1 else out


def attention_backward(
    grad_output: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    attn_mask: ArrayLike | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    window: Window = None,
    align: str = "end",
    state: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute the gradients of `attention`, in memory that is linear in the lengths.

    Parameters
    ----------
    grad_output : array-like
        The gradient of the loss with respect to the output, in its shape.
    q, k, v, attn_mask, is_causal, scale, window, align
        As they were given to `attention`.
    state : tuple of ndarray, optional
        What that call returned for ``return_state=True``. Without it the forward pass runs again.

    Returns
    -------
    grad_q, grad_k, grad_v : ndarray
        In the shapes of `q`, `k` and `v`, so summed over shared heads and broadcast axes.
    """
    call = _prepare(q, k, v, attn_mask, is_causal, scale, window, align)
    shape, dtype = (*call.shape, call.v.shape[-1]), call.q.dtype
    grad = as_shaped(grad_output, "grad_output", shape, dtype)
    if call.problem is None:
        return np.zeros_like(call.q), np.zeros_like(call.k), np.zeros_like(call.v)
    if state is None:
        state = _forward(call, True)
    elif not isinstance(state, tuple) or len(state) != 2:
        raise ValueError("state must be the pair that attention returns for return_state=True.")
    out, stats = as_shaped(state[0], "state[0]", shape, dtype), as_shaped(state[1], "state[1]", (*call.shape, 2), dtype)
    rows = (x.reshape(-1, x.shape[-1]) for x in (grad, out, stats))
    dq, dk, dv = attention_gradients(call.problem, math.prod(call.items), *rows)
    return _sum_to(dq, call.shape[:-1], call.q), _sum_to(dk, call.items, call.k), _sum_to(dv, call.items, call.v)


def _forward(call: _Call, repeatable: bool) -> tuple[np.ndarray, np.ndarray]:
    if call.problem is None:
        return np.zeros((*call.shape, call.v.shape[-1]), call.q.dtype), np.zeros((*call.shape, 2), call.q.dtype)
    out, stats = attention_forward(call.problem, math.prod(call.items), repeatable)
    return out.reshape(*call.shape, -1), stats.reshape(*call.shape, 2)


def _sum_to(grad: np.ndarray, batch: tuple[int, ...], like: np.ndarray) -> np.ndarray:
    """The gradient of `like`, from that of `like` broadcast to `batch`."""
    if grad.size != like.size:
        own = (1,) * (len(batch) + 2 - like.ndim) + like.shape[:-2]
        with np.errstate(all="ignore"):
            grad = grad.reshape(*batch, -1).sum(axis=tuple(axis for axis, n in enumerate(own) if n == 1))
    return grad.reshape(like.shape)


def _prepare(q: Any, k: Any, v: Any, attn_mask: Any, is_causal: bool, scale: Any, window: Window, align: str) -> _Call:
    q, k, v = as_common_floats(q=q, k=k, v=v)
    batch, items = _batch_shapes(q, k, v)
    (queries, size), keys, dtype = q.shape[-2:], k.shape[-2], q.dtype
    factor = LOG2E * (size**-0.5 if scale is None else as_number(scale, "scale"))
    band, shape = _band(queries, keys, is_causal, window, align), (*batch, queries)
    mask = _NO_FLAGS if attn_mask is None else _as_mask(attn_mask, (*shape, keys), dtype)
    if not keys or 0 in shape:
        return _Call(q, k, v, shape, items, None)
    walk = _walk(batch, items, *[(x.shape[:-2], x.strides[:-2], x.itemsize) for x in (q, k, v, mask)])
    masks = _NO_FLAGS, _NO_BIAS[dtype], UNMASKED
    if attn_mask is not None:
        masks = (masks[0], _first(mask), ADDITIVE) if mask.dtype == dtype else (_first(mask), masks[1], BOOLEAN)
    problem = Problem._make((_first(q), _first(k), _first(v), *masks, *walk, *band, factor, _LOWEST[dtype]))
    return _Call(q, k, v, shape, items, problem)


def _first(x: np.ndarray) -> np.ndarray:
    return x[(0,) * (x.ndim - 2)]


@functools.lru_cache(maxsize=64)
def _walk(
    batch: tuple[int, ...], items: tuple[int, ...], *layouts: tuple[Any, ...]
) -> tuple[np.ndarray, int, int, int]:
    """The fields of `Problem` from `axes` to `mask_head`, given the leading shape, strides and item size of q, k, v
    and the mask."""
    group = batch[-1] // items[-1] if batch else 1
    axes = np.zeros((len(items), 5), np.int64)
    axes[:, 0] = items[::-1]
    for column, (shape, strides, size) in enumerate(layouts, 1):
        axes[: len(shape), column] = [
            step // size * (n > 1) for n, step in zip(shape[::-1], strides[::-1], strict=True)
        ]
    if group == 1:
        return axes, 1, 0, 0
    q_head, mask_head = axes[0, [1, 4]].tolist()
    axes[0, [1, 4]] *= group
    return axes, group, q_head, mask_head


def _broadcast(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    return a if a == b else np.broadcast_shapes(a, b)


def _batch_shapes(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The leading axes of the output, and the same with the number of heads of keys and values."""
    if min(q.ndim, k.ndim, v.ndim) < 2:
        fault = "each needs an axis of positions and one of features"
    elif q.shape[-1] != k.shape[-1]:
        fault = "q and k differ in their last axis"
    elif k.shape[-2] != v.shape[-2]:
        fault = "k and v differ in length"
    elif not (q.shape[-1] and v.shape[-1]):
        fault = "the last axis is empty"
    elif q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return q.shape[:-2], q.shape[:-2]
    else:
        try:
            own, shared = q.shape[:-2], _broadcast(k.shape[:-2], v.shape[:-2]) or (1,)
            grouped = bool(own) and shared[-1] > 0 and own[-1] % shared[-1] == 0
            batch = _broadcast(own, (*shared[:-1], own[-1]) if grouped else shared)
            return batch, (*batch[:-1], shared[-1])
        except ValueError:
            fault = "the leading axes must broadcast, or the heads of k and v must divide those of q"
    raise ValueError(f"q, k and v of shapes {q.shape}, {k.shape} and {v.shape} do not fit: {fault}.")


def _band(queries: int, keys: int, is_causal: bool, window: Window, align: str) -> tuple[int, int]:
    """The least and greatest j - i for which query i may see key j."""
    if align not in ("end", "start"):
        raise ValueError(f"align must be 'end' or 'start'; got {align!r}.")
    before = after = far = queries + keys
    if window is not None:
        sides = window if isinstance(window, tuple | list) else (window, window)
        if len(sides) != 2:
            raise ValueError(f"window must be a number of keys or a pair of them; got {window!r}.")
        before, after = (far if side is None else min(far, as_count(side, "window", 0)) for side in sides)
    shift = keys - queries if align == "end" else 0
    return shift - before, shift + (0 if is_causal else after)


def _as_mask(value: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A view in the shape of the scores: of bytes for a boolean mask, and of `dtype` for an additive one."""
    mask = np.asarray(value)
    if mask.dtype.kind not in "bf":
        raise ValueError(f"attn_mask must be boolean (True = attend) or floating-point (added); got {mask.dtype}.")
    if mask.ndim > len(shape) or any(n not in (1, m) for n, m in zip(mask.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"attn_mask of shape {mask.shape} does not broadcast to the scores' shape {shape}.")
    if mask.dtype.kind == "b":
        mask = mask.view(np.uint8)
    elif mask.dtype != dtype or not mask.flags.aligned:
        stored = mask[tuple(slice(None) if step else slice(1) for step in mask.strides)]
        with np.errstate(over="ignore"):
            mask = as_floats(stored, "attn_mask").astype(dtype, copy=False)
    return np.broadcast_to(mask, shape)
