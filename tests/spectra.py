"""Matrices with known singular values."""

import numpy as np


def with_spectrum(rng, rows, columns, values, centred=False):
    left = rng.normal(size=(rows, len(values)))
    left = np.linalg.qr(left - left.mean(axis=0) * centred)[0]
    return (left * values) @ np.linalg.qr(rng.normal(size=(columns, len(values))))[0].T


def singular_values(X, centred=False):
    X = np.asarray(X, np.float64)
    X = X - X[0] if centred else X
    return np.linalg.svd(X - X.mean(axis=0) * centred, compute_uv=False)
