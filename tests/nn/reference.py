"""Textbook float64 versions of the functions under test."""

import numpy as np
from scipy import special

ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "gelu": lambda z: z * special.ndtr(z),
    "tanh": np.tanh,
    "logistic": special.expit,
}


def close(actual, expected, ulps=100):
    """Equal to within this many roundings of the larger of 1 and the largest expected value."""
    assert actual.shape == np.shape(expected)
    tolerance = ulps * np.finfo(actual.dtype).eps * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def finite_differences(loss, x, step=1e-6):
    """The gradient of ``loss()`` with respect to the array `x`, which it reads."""
    gradient = np.empty(x.shape)
    for place in np.ndindex(x.shape):
        value = x[place]
        x[place] = value + step
        above = loss()
        x[place] = value - step
        gradient[place] = (above - loss()) / (2 * step)
        x[place] = value
    return gradient


def _for_each_head(x, q):
    x = np.asarray(x, np.float64)
    grouped = min(x.ndim, q.ndim) > 2 and 1 < x.shape[-3] < q.shape[-3]
    return np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) if grouped else x


def attention_weights(q, k, attn_mask=None, is_causal=False, scale=None, window=None, align="end"):
    scores = q.astype(np.float64) @ _for_each_head(k, q).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    queries, keys = scores.shape[-2:]
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries if align == "end" else 0)
    before, after = (np.inf if n is None else n for n in (window if isinstance(window, tuple) else (window, window)))
    scores = np.where((ahead >= -before) & (ahead <= (0 if is_causal else after)), scores, -np.inf)
    if attn_mask is not None:
        scores = np.where(attn_mask, scores, -np.inf) if attn_mask.dtype == bool else scores + attn_mask
    odds = np.exp(scores - scores.max(axis=-1, keepdims=True, initial=np.finfo(float).min))
    return odds / np.maximum(odds.sum(axis=-1, keepdims=True), 1)


def attention(q, k, v, **options):
    return attention_weights(q, k, **options) @ _for_each_head(v, q)


def attention_gradients(grad, q, k, v, **options):
    """For q, k and v with the same batch axes, but for grouped heads."""
    p, grad = attention_weights(q, k, **options), grad.astype(np.float64)
    dp = grad @ _for_each_head(v, q).mT
    ds = p * (dp - (p * dp).sum(axis=-1, keepdims=True)) * options.get("scale", q.shape[-1] ** -0.5)
    dk, dv = (d.reshape(*x.shape[:-2], -1, *x.shape[-2:]).sum(axis=-3) for d, x in ((ds.mT @ q, k), (p.mT @ grad, v)))
    return ds @ _for_each_head(k, q), dk, dv
