"""Plans for the products of a layer, on checked arrays of one dtype."""

from typing import Any

import numpy as np

from fastla._runtime.machine import NV, VECTOR_BYTES
from fastla._runtime.team import launch, threads_for
from fastla._solvers.products import LONG_SUM, aligned_zeros, is_tiled, multiply, workspace
from fastla.kernels.activation import (
    ACTIVATE,
    ACTIVATE_AND_SAVE,
    DIFFERENTIATE,
    GELU,
    IDENTITY,
    LOGISTIC,
    RELU,
    TANH,
    Epilogue,
    finish_all,
)
from fastla.kernels.linear import layer_dots, layer_product, pack_weights
from fastla.kernels.product import workspace_size
from fastla.kernels.sparse import to_csr
from fastla.kernels.sparse_layer import sparse_layer_product

ACTIVATIONS = {"identity": IDENTITY, "relu": RELU, "gelu": GELU, "tanh": TANH, "logistic": LOGISTIC}
_ONE = {4: np.float32(1).tobytes(), 8: np.float64(1).tobytes()}  # by item size
_FEW = 3  # rows for which tiles would mostly be idle
_LITTLE = 1 << 16  # multiplications up to which no other routine repays a second pass


def product_cycles(m: int, k: int, n: int, itemsize: int) -> float:
    """Roughly the time of a layer's product on one core."""
    return (m * k * (n + 4) / (2 * VECTOR_BYTES) + (k * n + 4 * m * n) / 16) * itemsize


def packed_weights(weight: np.ndarray) -> np.ndarray:
    """An (outputs, inputs) matrix in the order in which the tile reads it."""
    nr = NV * VECTOR_BYTES // weight.itemsize
    panels = aligned_zeros((-(-len(weight) // nr), weight.shape[1] * nr), weight.dtype)
    pack_weights(weight, panels.ravel())
    return panels


def layer_forward(
    x: Any,
    w: np.ndarray,
    bias: np.ndarray,
    activation: int,
    panels: np.ndarray | None = None,
    saved: np.ndarray | None = None,
) -> np.ndarray:
    """f(x w + bias) for a dense or CSR `x`, with `w` as (inputs, outputs) and optionally packed as `panels`.

    `saved` gets the input of f. No axis is empty, but for the rows of `x`.
    """
    m, (k, n), size = x.shape[0], w.shape, w.itemsize
    out = np.empty((m, n), w.dtype)
    if saved is None:
        e = Epilogue(ACTIVATE, activation, bias, out)
    else:
        e = Epilogue(ACTIVATE_AND_SAVE, activation, bias, saved)
    if not m:
        return out
    if not isinstance(x, np.ndarray):
        threads = threads_for((x.nnz + m) * n * size / VECTOR_BYTES)
        launch(sparse_layer_product, threads, to_csr(x), np.ascontiguousarray(w), out, e)
    elif m <= _FEW and k <= LONG_SUM and w.strides[0] == size:
        launch(layer_dots, threads_for(k * n * size * (m + 1) / 32), np.ascontiguousarray(x), w, out, e)
    elif m * k * n > _LITTLE and (panels is None or n <= _FEW) and not is_tiled(x, w, out):
        multiply(x, w, out)
        if n == 1:  # one long row fills the lanes
            e = e._replace(bias=np.full(m, bias[0]), saved=e.saved.reshape(1, m))
        launch(finish_all, threads_for(out.size), out.reshape(e.saved.shape), e)
    else:
        threads = threads_for(product_cycles(m, k, n, size))
        scratch = workspace(threads, workspace_size(n, k, size), w.dtype)
        launch(layer_product, threads, x, w if panels is None else panels, panels is not None, out, False, e, scratch)
    return out


def layer_backward(
    grad: np.ndarray, x: np.ndarray, weight: np.ndarray, activation: int, saved: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The gradients of `x`, of the (outputs, inputs) `weight` and of the bias.

    `saved` is C-ordered and as in `Epilogue`; it is not needed without an activation.
    """
    if not len(x):
        return np.zeros_like(x), np.zeros(weight.shape, x.dtype), np.zeros(len(weight), x.dtype)
    if saved is not None:
        grad = grad.copy()
        launch(finish_all, threads_for(grad.size), grad, Epilogue(DIFFERENTIATE, activation, grad[0], saved))
    dx, dw, db = np.empty(x.shape, x.dtype), np.empty(weight.shape, x.dtype), np.empty((1, len(weight)), x.dtype)
    multiply(grad, weight, dx)
    multiply(grad.T, x, dw)
    ones = np.ndarray((1, len(x)), x.dtype, _ONE[x.itemsize], strides=(0, 0))  # `np.broadcast_to` takes microseconds
    multiply(ones, grad, db)
    return dx, dw, db[0]
