"""The benchmarks' data: public sets from the folder ``FASTLA_DATA``, or generated stand-ins of the same shapes."""

import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import StandardScaler

# Rows, columns and classes (0 for a continuous target).
_SHAPES = {
    "20newsgroups": (18_846, 21_599, 20),
    "adult": (48_842, 108, 2),
    "california_housing": (20_640, 8, 0),
    "letter": (20_000, 16, 26),
    "leukemia": (72, 7_129, 2),
    "mnist": (70_000, 784, 10),
}
generated: set[str] = set()  # the sets that were missing so far


class Split(NamedTuple):
    X: Any
    y: np.ndarray
    X_test: Any
    y_test: np.ndarray


def find(name: str, file: str) -> Path | None:
    """The path of a file of a public set; None, and a note in `generated`, if it is not there."""
    folder = os.environ.get("FASTLA_DATA")
    if folder and (path := Path(folder) / name / file).exists():
        return path
    generated.add(name)
    return None


def scaled(count: int, scale: float, least: int = 100) -> int:
    return max(min(least, count), round(count * scale))


@functools.lru_cache(maxsize=2)
def load(name: str) -> tuple[Any, np.ndarray]:
    """A whole set. Images are divided by 255 (float32); tables are shuffled and standardised; text is TF-IDF."""
    rng = np.random.default_rng(0)
    if path := find(name, f"{name}.npz"):
        with np.load(path) as z:
            X = z["X"] if "X" in z else sparse.csr_matrix((z["data"], z["indices"], z["indptr"]), shape=z["shape"])
            y = z["y"]
    else:
        X, y = _stand_in(name, rng)
    if name == "mnist":
        return X.astype(np.float32) / 255, y
    order = rng.permutation(len(y))
    transformer = TfidfTransformer() if sparse.issparse(X) else StandardScaler()
    return transformer.fit_transform(X[order].astype(np.float64)), y[order]


def first_rows(X: Any, y: np.ndarray, count: int) -> tuple[Any, np.ndarray]:
    """Rows beyond the last are made up: each takes a third of its columns from another row with about the same y."""
    rng, parts = np.random.default_rng(0), [X[:count]]
    for start in range(len(y), count, len(y)):
        order, partner = np.lexsort((rng.random(len(y)), y)), np.empty(len(y), int)
        partner[order] = np.roll(order, 1)
        taken, own, other = rng.random(X.shape[1]) < 1 / 3, X[: count - start], X[partner[: count - start]]
        parts.append(
            own.multiply(~taken) + other.multiply(taken) if sparse.issparse(X) else np.where(taken, other, own)
        )
    if len(parts) == 1:
        return parts[0], y[:count]
    return sparse.vstack(parts, "csr") if sparse.issparse(X) else np.vstack(parts), np.resize(y, count)


def whole(name: str, scale: float, least: int = 100) -> tuple[Any, np.ndarray]:
    """A set with its number of rows times `scale`."""
    X, y = load(name)
    return first_rows(X, y, scaled(len(y), scale, least))


def split(name: str, train: int, test: int, scale: float = 1) -> Split:
    """The first `train` rows, times `scale`, and the last `test`."""
    X, y = load(name)
    return Split(*first_rows(X[:-test], y[:-test], scaled(train, scale)), X[-test:], y[-test:])


def _stand_in(name: str, rng: np.random.Generator) -> tuple[Any, np.ndarray]:
    rows, columns, classes = _SHAPES[name]
    y = rng.integers(max(classes, 1), size=rows)
    if name == "20newsgroups":  # Zipf's law, with a fifth of the words moved by the class
        row = np.repeat(np.arange(rows), 64)
        word = (columns ** rng.random(len(row))).astype(int) + (rng.random(len(row)) < 0.2) * y[row] * 997
        return sparse.csr_matrix((np.ones(len(row)), (row, word % columns)), shape=(rows, columns)), y
    rank = min(columns, 16)
    latent = rng.normal(size=(rows, rank)) + 0.8 * rng.normal(size=(max(classes, 1), rank))[y]
    X = (latent @ rng.normal(size=(rank, columns)) / rank**0.5).astype(np.float32)
    X += 0.3 * rng.standard_normal(X.shape, np.float32)
    if name == "mnist":
        X = np.clip(255 * (X - 1.1), 0, 255).round()
    return X, y if classes else np.sin(latent[:, 0]) + latent[:, 1] * latent[:, 2] / 2 + 0.4 * rng.normal(size=rows)
