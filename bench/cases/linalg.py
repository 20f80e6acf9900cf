"""Matrix products."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import fastla
from bench.case import Case, Measure
from bench.data import scaled, whole

Pair = tuple[np.ndarray, np.ndarray]


def _normal(*shapes: tuple[int, ...]) -> Any:
    rng = np.random.default_rng(0)
    return tuple(rng.standard_normal(shape, np.float32) for shape in shapes)


def _torch(pair: Pair) -> Callable[[], Any]:
    import torch

    return partial(torch.matmul, *map(torch.from_numpy, pair))


def _error(pair: Pair, product: Any) -> float:
    """On every seventh row."""
    exact = pair[0][..., ::7, :].astype(np.float64) @ pair[1].astype(np.float64)
    return float(np.abs(np.asarray(product)[..., ::7, :] - exact).max() / np.abs(exact).max())


def _product(
    name: str, work: str, make: Callable[[float], Pair], target: float, ours: Any = None, streams: bool = False
) -> Case:
    return Case(
        name,
        work,
        make,
        ours or (lambda pair: partial(fastla.matmul, *pair)),
        {"NumPy": lambda pair: partial(np.matmul, *pair), "PyTorch": _torch},
        Measure("relative error", _error, 1e-5),
        target,
        flops=lambda pair: (1 if ours else 2) * pair[0].size * pair[1].shape[-1],
        traffic=(lambda pair: pair[0].nbytes + pair[1].nbytes) if streams else None,
    )


def _images(scale: float) -> Pair:
    X = whole("mnist", scale)[0]
    return X.T, X


_LARGE = _product("matmul-large", "3,072 cubed, float32", lambda s: _normal(*[(scaled(3072, s**0.5),) * 2] * 2), 1)

CASES = [
    replace(_LARGE, power=1.5),
    _product(
        "matmul-batched",
        "20,000 of 16 x 16, float32",
        lambda s: _normal(*[(scaled(20_000, s), 16, 16)] * 2),
        1.5,
        streams=True,
    ),
    _product(
        "matmul-skinny",
        "100,000 x 100 by 4, float32",
        lambda s: _normal((scaled(100_000, s), 100), (100, 4)),
        1,
        streams=True,
    ),
    _product("gram", "MNIST 70,000, float32", _images, 1, lambda pair: partial(fastla.gram, pair[1])),
]
