"""Metrics that rank rows as a plain Minkowski distance ranks some image of them, which is quicker to search."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastla._solvers.products import multiply
from fastla._solvers.sources import sample_rows
from fastla.neighbors._metrics import arcs, minkowski_lengths, squared_gaps

_CONDITION = 1e6  # of a matrix in the Mahalanobis metric, scaled to a unit diagonal, whose root may stand in for it


class Embedding(NamedTuple):
    p: float
    image: Callable[[np.ndarray], np.ndarray]
    reach: Callable[[np.ndarray], np.ndarray]  # from a distance to that between the images
    paired: Callable[[np.ndarray, np.ndarray], np.ndarray]  # the distances between rows at the same place


def embedding(metric: Any, params: dict[str, Any], x: np.ndarray) -> Embedding | None:
    """For the rows `x`, if the metric has one with these parameters."""
    if metric == "haversine":
        return Embedding(2, _on_sphere, lambda radii: 2 * np.sin(np.minimum(radii, math.pi) / 2), arcs)
    if metric == "sqeuclidean" and not params:
        return Embedding(2, np.asarray, np.sqrt, squared_gaps)
    p, root = params.get("p", 2), _root(metric, params, x.shape[1])
    if root is None:
        return None
    centre = np.median(sample_rows(x), axis=0)
    return Embedding(
        p, partial(_mapped, root, b=centre), np.asarray, lambda a, b: minkowski_lengths(_mapped(root, a, b), p)
    )


def _root(metric: Any, params: dict[str, Any], d: int) -> np.ndarray | None:
    """What differences are multiplied by: a factor for each feature, or a matrix. Odd parameters are left to SciPy."""
    name = {"minkowski": "w", "seuclidean": "V", "mahalanobis": "VI"}.get(metric) if isinstance(metric, str) else None
    if name is None or set(params) != ({name, "p"} if name == "w" else {name}) or params.get("p") == math.inf:
        return None
    given = np.asarray(params[name], float)
    if given.shape != ((d, d) if name == "VI" else (d,)):
        return None
    with np.errstate(all="ignore"):
        if name != "VI":
            root = given ** (1 / params["p"] if name == "w" else -0.5)
            return root if np.isfinite(root).all() and given.min() >= 0 else None
        scale = np.sqrt(given.diagonal())
        unit = (given + given.T) / 2 / np.outer(scale, scale)
    if not np.isfinite(unit).all():
        return None
    values, vectors = np.linalg.eigh(unit)
    return scale[:, None] * vectors * np.sqrt(values) if values[0] * _CONDITION > values[-1] else None


def _mapped(root: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    gaps = np.subtract(a, b, dtype=float)
    if root.ndim == 1:
        return gaps * root
    multiply(gaps, root, out := np.empty(gaps.shape))
    return out


def _on_sphere(x: np.ndarray) -> np.ndarray:
    north, east = x.astype(float, copy=False).T
    ring = np.cos(north)
    return np.column_stack([ring * np.cos(east), ring * np.sin(east), np.sin(north)])
