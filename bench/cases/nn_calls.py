"""Every function, layer and optimiser of `fastla.nn`, beside plain NumPy."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from bench.call import DENSE, Call, Sample, function, relative_error
from bench.case import Measure
from fastla import nn

_WIDTH, _EMBEDDING, _HEADS, _RATE = 61, 32, 4, 1e-3
_SEQUENCE: dict[str, Any] = {"layouts": DENSE, "share": 0.03, "power": 2}


def _weights(q: np.ndarray, k: np.ndarray, causal: bool = False) -> np.ndarray:
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if causal:
        scores[..., ~np.tri(q.shape[-2], dtype=bool)] = -np.inf
    return special.softmax(scores, axis=-1)


def _attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool = False) -> np.ndarray:
    return _weights(q, k, causal) @ v


def _attention_backward(grad: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, ...]:
    p, dp = _weights(q, k), grad @ v.mT
    ds = p * (dp - np.vecdot(p, dp)[..., None]) * q.shape[-1] ** -0.5
    return ds @ k, ds.mT @ q, p.mT @ grad


def _sequences(s: Sample) -> tuple[np.ndarray, ...]:
    return s.X, s.normal(*s.X.shape), s.X


def _layer(s: Sample) -> tuple[np.ndarray, ...]:
    return s.X, s.normal(_WIDTH, s.X.shape[1]), s.normal(_WIDTH)


def _linear_backward(grad: np.ndarray, x: np.ndarray, weight: np.ndarray, *_: Any) -> tuple[np.ndarray, ...]:
    return grad @ weight, grad.T @ x, grad.sum(axis=0)


def _linear_layer(s: Sample, frozen: bool = False) -> tuple[Any, ...]:
    layer = nn.Linear(s.X.shape[1], _WIDTH, dtype=s.X.dtype, random_state=0)
    return layer.freeze() if frozen else layer, s.X, s.normal(len(s.X), _WIDTH)


def _linear_twin(layer: Any, x: np.ndarray, grad: np.ndarray, backward: bool = False) -> Any:
    weight, bias = layer.parameters
    out = x @ weight.T + bias
    return (out, _linear_backward(grad, x, weight)[0]) if backward else out


def _attention_layer(s: Sample) -> tuple[Any, ...]:
    layer = nn.MultiHeadAttention(_EMBEDDING, _HEADS, bias=False, dtype=s.X.dtype, random_state=0)
    x = s.normal(1, len(s.X), _EMBEDDING)
    return layer, x, x[:, ::-1].copy()


def _attention_twin(layer: Any, x: np.ndarray, grad: np.ndarray, backward: bool = False) -> Any:
    def split(rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(rows), _HEADS, -1).swapaxes(0, 1)

    def join(heads: np.ndarray) -> np.ndarray:
        return heads.swapaxes(0, 1).reshape(-1, _EMBEDDING)

    *inward, outward = np.split(np.concatenate(layer.parameters), 4)
    q, k, v = (split(x[0] @ weight.T) for weight in inward)
    mixed = join(_attention(q, k, v))
    if not backward:
        return (mixed @ outward.T)[None]
    grads = _attention_backward(split(_linear_backward(grad[0], mixed, outward)[0]), q, k, v)
    grad_x = np.sum([_linear_backward(join(g), x[0], w)[0] for g, w in zip(grads, inward, strict=True)], axis=0)
    return (mixed @ outward.T)[None], grad_x[None]


def _passes(name: str, twin: Callable[..., Any], arguments: Callable[[Sample], Any], **options: Any) -> list[Call]:
    """The forward pass, and both passes, since a layer's backward pass follows its forward pass."""
    return [
        function(f"{name}.forward", lambda layer, x, _: layer(x), {"NumPy": twin}, arguments, **options),
        function(
            f"{name}.backward",
            lambda layer, x, grad: (layer(x), layer.backward(grad)),
            {"NumPy": partial(twin, backward=True)},
            arguments,
            **options,
        ),
    ]


def _numpy_step(name: str, x: np.ndarray) -> Callable[[list[np.ndarray]], None]:
    mean, square, steps = np.zeros_like(x), np.zeros_like(x), itertools.count(1)

    def step(gradients: list[np.ndarray]) -> None:
        [g], t = gradients, next(steps)
        if name == "Adam":
            mean[...] += 0.1 * (g - mean)
            square[...] += 0.001 * (g * g - square)
            x[...] -= _RATE / (1 - 0.9**t) * mean / (np.sqrt(square / (1 - 0.999**t)) + 1e-8)
        else:
            x[...] -= _RATE * g

    return step


def _optimizer(name: str) -> Call:
    """With a constant gradient every step is the same, so the answer is judged by the mean step."""

    def entrant(ours: bool, s: Sample) -> Callable[[], Any]:
        x, count = np.zeros_like(s.X), itertools.count(1)
        step = getattr(nn, name)([x], lr=_RATE).step if ours else _numpy_step(name, x)
        return lambda: (step([s.X]), x, next(count))

    def error(s: Sample, answer: Any) -> float:
        return relative_error(answer[1] / answer[2], -_RATE * (s.X / (np.abs(s.X) + 1e-8) if name == "Adam" else s.X))

    measure = Measure("relative error", error, 0.02)
    return Call(f"{name}.step", partial(entrant, True), {"NumPy": partial(entrant, False)}, measure, DENSE)


CALLS = [
    function("attention", nn.attention, {"NumPy": _attention}, _sequences, **_SEQUENCE),
    function(
        "attention-masked",
        partial(nn.attention, is_causal=True),
        {"NumPy": partial(_attention, causal=True)},
        _sequences,
        **_SEQUENCE,
    ),
    function("attention-one", nn.attention, {"NumPy": _attention}, lambda s: (s.X[:1], s.X, s.X), layouts=DENSE),
    function(
        "attention_backward",
        nn.attention_backward,
        {"NumPy": _attention_backward},
        lambda s: (s.X, *_sequences(s)),
        **_SEQUENCE,
    ),
    function(
        "linear",
        partial(nn.linear, activation="relu"),
        {"NumPy": lambda x, weight, bias: np.maximum(x @ weight.T + bias, 0)},
        _layer,
        layouts=DENSE,
    ),
    function(
        "linear_backward",
        nn.linear_backward,
        {"NumPy": _linear_backward},
        lambda s: (s.normal(len(s.X), _WIDTH), *_layer(s)),
        layouts=DENSE,
    ),
    *_passes("Linear", _linear_twin, _linear_layer, layouts=DENSE),
    _passes("Linear-frozen", _linear_twin, partial(_linear_layer, frozen=True), layouts=DENSE)[0],
    *_passes("MultiHeadAttention", _attention_twin, _attention_layer, **_SEQUENCE | {"layouts": ("C",)}),
    *map(_optimizer, ("SGD", "Adam")),
]
