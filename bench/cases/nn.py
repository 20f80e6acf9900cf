"""Attention, a linear layer, Adam and the multilayer perceptron."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from bench.case import Case, Entrant, Measure
from bench.data import Split, scaled, split
from fastla import nn


class Heads(NamedTuple):
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    grad: np.ndarray | None  # of the output, if the gradients are wanted
    causal: bool


def _heads(queries: int, keys: int, backward: bool, scale: float) -> Heads:
    rng = np.random.default_rng(0)
    q, grad = rng.standard_normal((2, 1, 12, scaled(queries, scale) if queries > 1 else 1, 64), np.float32)
    k, v = rng.standard_normal((2, 1, 12, scaled(keys, scale), 64), np.float32)
    return Heads(q, k, v, grad if backward else None, queries > 1)


# A backward pass may use whatever its own forward pass, which is not timed, has kept.
def _our_attention(h: Heads) -> Callable[[], Any]:
    if h.grad is None:
        return lambda: [nn.attention(*h[:3], is_causal=h.causal)]
    state = nn.attention(*h[:3], is_causal=h.causal, return_state=True)[1]
    return partial(nn.attention_backward, h.grad, *h[:3], is_causal=h.causal, state=state)


def _torch_attention(h: Heads) -> Callable[[], Any]:
    import torch

    inputs = [torch.from_numpy(x).requires_grad_(h.grad is not None) for x in h[:3]]
    forward = partial(torch.nn.functional.scaled_dot_product_attention, *inputs, is_causal=h.causal)
    if h.grad is None:
        return lambda: [forward()]
    return partial(torch.autograd.grad, forward(), inputs, torch.from_numpy(h.grad), retain_graph=True)


def _numpy_attention(h: Heads) -> Callable[[], Any]:
    q, k, v, grad, causal = h
    scale = q.shape[-1] ** -0.5
    bias = np.triu(np.full((q.shape[-2], k.shape[-2]), -np.inf if causal else 0, q.dtype), 1)

    def weights() -> np.ndarray:
        return special.softmax(scale * q @ k.mT + bias, axis=-1)

    def gradients(p: np.ndarray, grad: np.ndarray) -> list[np.ndarray]:
        dp = grad @ v.mT
        ds = p * (dp - np.vecdot(p, dp)[..., None])
        return [ds @ k * scale, ds.mT @ q * scale, p.mT @ grad]

    return (lambda: [weights() @ v]) if grad is None else partial(gradients, weights(), grad)


def _attention_error(h: Heads, results: Any) -> float:
    """On the last head, against PyTorch in float64, or NumPy where that is missing."""
    last = Heads._make([*(x if x is None else x[:, -1:].astype(np.float64) for x in h[:4]), h.causal])
    try:
        exact = _torch_attention(last)()
    except ImportError:
        exact = _numpy_attention(last)()
    return max(float(np.abs(np.asarray(a)[:, -1:] - np.asarray(b)).max()) for a, b in zip(results, exact, strict=True))


def _attention(name: str, work: str, queries: int, keys: int, backward: bool, target: float) -> Case:
    return Case(
        name,
        work,
        partial(_heads, queries, keys, backward),
        _our_attention,
        {"NumPy": _numpy_attention, "PyTorch": _torch_attention},
        Measure("largest error", _attention_error, 2e-5),
        target,
        flops=lambda h: (10 if backward else 4) * h.q.size * h.k.shape[-2] / (2 if h.causal else 1),
        traffic=(lambda h: h.k.nbytes + h.v.nbytes) if queries == 1 else None,
        power=1 if queries == 1 else 2,
    )


def _layer(scale: float) -> list[np.ndarray]:
    layer = nn.Linear(768, 3072, random_state=0)
    return [np.random.default_rng(0).standard_normal((scaled(1024, scale), 768), np.float32), *layer.parameters]


def _numpy_gelu_layer(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    z = x @ weight.T + bias
    return z * special.ndtr(z)


def _torch_gelu_layer(arrays: list[np.ndarray]) -> Callable[[], Any]:
    import torch

    tensors = [torch.from_numpy(x) for x in arrays]
    return lambda: torch.nn.functional.gelu(torch.nn.functional.linear(*tensors))


def _layer_error(arrays: list[np.ndarray], out: Any) -> float:
    return float(np.abs(np.asarray(out)[::7] - _numpy_gelu_layer(arrays[0][::7].astype(np.float64), *arrays[1:])).max())


_HIDDEN, _BATCH, _EPOCHS = 256, 128, 3


def _estimator(library: str) -> Entrant:
    def fit(kind: Any, data: Split) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Stochastic Optimizer")
            return kind((_HIDDEN,), alpha=0, batch_size=_BATCH, max_iter=_EPOCHS, random_state=0).fit(*data[:2]).predict

    return lambda data: partial(fit, import_module(f"{library}.neural_network").MLPClassifier, data)


def _torch_mlp(data: Split) -> Callable[[], Any]:
    import torch

    X, y = torch.from_numpy(data.X), torch.from_numpy(data.y.astype(np.int64))

    def fit() -> Any:
        torch.manual_seed(0)
        layers = torch.nn.Linear(X.shape[1], _HIDDEN), torch.nn.ReLU(), torch.nn.Linear(_HIDDEN, 10)
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for _ in range(_EPOCHS):
            for rows in torch.randperm(len(X)).split(_BATCH):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(X.index_select(0, rows)), y[rows]).backward()
                optimizer.step()
        return lambda X: model(torch.from_numpy(X)).argmax(1).numpy()

    return fit


def _mnist(centred: bool, scale: float) -> Split:
    data = split("mnist", 60_000, 10_000, scale)
    mean = data.X.mean()
    return data._replace(X=data.X - mean, X_test=data.X_test - mean) if centred else data


def _mlp(name: str, work: str, centred: bool, target: float) -> Case:
    return Case(
        name,
        work,
        partial(_mnist, centred),
        _estimator("fastla"),
        {"scikit-learn": _estimator("sklearn"), "PyTorch": _torch_mlp},
        Measure("accuracy", lambda data, predict: float(np.mean(predict(data.X_test) == data.y_test)), 0.015, True),
        target,
    )


CASES = [
    _attention("attention-causal", "12 heads x 2,048 x 64, float32", 2048, 2048, False, 2.5),
    _attention("attention-backward", "the gradients of attention-causal", 2048, 2048, True, 2),
    _attention("attention-decoding", "12 heads x 64, 1 query, 4,096 keys", 1, 4096, False, 1.3),
    Case(
        "linear-gelu",
        "1,024 x 768 to 3,072, float32",
        _layer,
        lambda arrays: partial(nn.linear, *arrays, activation="gelu"),
        {"NumPy": lambda arrays: partial(_numpy_gelu_layer, *arrays), "PyTorch": _torch_gelu_layer},
        Measure("largest error", _layer_error, 2e-5),
        1,
        flops=lambda arrays: 2 * len(arrays[0]) * math.prod(arrays[1].shape),
    ),
    _mlp("mlp", "MNIST 784-256-10, float32, batch 128, 3 epochs", False, 2.5),
    _mlp("mlp-dense", "the same less its mean, so without zeros", True, 2.5),
]
