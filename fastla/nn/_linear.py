"""The affine map of a layer, with its activation, and its gradients."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastla._solvers.layers import ACTIVATIONS, layer_backward, layer_forward
from fastla.kernels.activation import GELU, IDENTITY
from fastla.nn._arrays import as_common_floats, as_shaped


def linear(
    x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None, *, activation: str | None = None
) -> np.ndarray:
    """Compute ``activation(x @ weight.T + bias)`` in one pass.

    Parameters
    ----------
    x : array-like of shape (..., in_features)
    weight : array-like of shape (out_features, in_features)
    bias : array-like of shape (out_features,), optional
    activation : {"relu", "gelu", "tanh", "logistic", "identity"}, optional
        GELU is the exact one, x times the normal distribution function.

    Returns
    -------
    ndarray of shape (..., out_features)
        float32 if `x` and `weight` both are, and float64 otherwise. NaN propagates.
    """
    x, weight, bias = check_layer(x, weight, bias)
    out = layer_forward(x.reshape(-1, x.shape[-1]), weight.T, bias, activation_code(activation))
    return out.reshape(*x.shape[:-1], len(weight))


def linear_backward(
    grad_output: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    output: ArrayLike | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute the gradients of `linear`.

    Parameters
    ----------
    grad_output : array-like of shape (..., out_features)
        The gradient of the loss with respect to the output.
    x, weight, bias, activation
        As they were given to `linear`.
    output : array-like of shape (..., out_features), optional
        What that call returned. Without it, or for GELU, an activation's input is computed again.

    Returns
    -------
    grad_x : ndarray of shape (..., in_features)
    grad_weight : ndarray of shape (out_features, in_features)
    grad_bias : ndarray of shape (out_features,)
        Without a bias, the gradient at a bias of zero.
    """
    x, weight, bias = check_layer(x, weight, bias)
    code, rows, saved = activation_code(activation), x.reshape(-1, x.shape[-1]), None
    if output is not None:
        output = as_shaped(output, "output", (*x.shape[:-1], len(weight)), x.dtype)
    if code == GELU:
        saved = layer_forward(rows, weight.T, bias, IDENTITY)
    elif code != IDENTITY:
        saved = layer_forward(rows, weight.T, bias, code) if output is None else output.reshape(-1, len(weight))
    return gradients(grad_output, x, weight, code, saved)


def gradients(
    grad_output: ArrayLike, x: np.ndarray, weight: np.ndarray, code: int, saved: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`layer_backward` for any leading axes."""
    grad = as_shaped(grad_output, "grad_output", (*x.shape[:-1], len(weight)), x.dtype).reshape(-1, len(weight))
    rows = x.reshape(-1, x.shape[-1])
    dx, dw, db = layer_backward(grad, rows, weight, code, saved)
    # NaN or infinity anywhere in x reaches every row of dw. In padding, whose output nothing used, it must not count.
    if np.count_nonzero(np.isfinite(dw[0])) < dw.shape[1] and not (used := grad.any(axis=1)).all():
        dx[...] = 0
        dx[used], dw, db = layer_backward(grad[used], rows[used], weight, code, None if saved is None else saved[used])
    return dx.reshape(x.shape), dw, db


def activation_code(activation: str | None) -> int:
    if activation is None:
        return IDENTITY
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"activation must be None or one of {', '.join(map(repr, ACTIVATIONS))}; got {activation!r}.")
    return ACTIVATIONS[activation]


def check_layer(x: Any, weight: Any, bias: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The three in one dtype, with zeros for a missing bias."""
    x, weight = as_common_floats(x=x, weight=weight)
    if weight.ndim != 2 or not weight.size:
        raise ValueError(f"weight must have shape (out_features, in_features), neither 0; got {weight.shape}.")
    return x, weight, fitting_bias(x, weight, bias)


def fitting_bias(x: np.ndarray, weight: np.ndarray, bias: Any) -> np.ndarray:
    """The bias, or zeros for a missing one, once both it and `x` are seen to fit the checked `weight`."""
    if x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"x must have {weight.shape[1]} features in its last axis; got shape {x.shape}.")
    return np.zeros(len(weight), x.dtype) if bias is None else as_shaped(bias, "bias", weight.shape[:1], x.dtype)
