"""Kernel and distance matrices."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise

import fastla
from bench.case import Case, Measure
from bench.data import load, scaled


def _torch_rbf(X: np.ndarray) -> Callable[[], Any]:
    import torch

    x = torch.from_numpy(X)
    return lambda: torch.cdist(x, x).square_().mul_(-1 / X.shape[1]).exp_()


def _rbf_error(X: np.ndarray, K: Any) -> float:
    """On every hundredth row."""
    return float(np.abs(np.asarray(K)[::100] - np.exp(-cdist(X[::100], X, "sqeuclidean") / X.shape[1])).max())


def _rbf(name: str, work: str, data: str, rows: int, tolerance: float, target: float) -> Case:
    return Case(
        name,
        work,
        lambda scale: load(data)[0][: scaled(rows, min(scale, scale**0.5))],  # the answer grows with the scale
        lambda X: partial(fastla.rbf_kernel, X),
        {"scikit-learn": lambda X: partial(pairwise.rbf_kernel, X), "PyTorch": _torch_rbf},
        Measure("largest error", _rbf_error, tolerance),
        target,
    )


CASES = [
    _rbf("rbf-matrix", "letter 8,000, float64", "letter", 8000, 1e-10, 4),
    _rbf("rbf-matrix-wide", "MNIST 4,000, float32", "mnist", 4000, 1e-6, 2),
]
