"""The metrics of `NearestNeighbors`, as blocks of distances."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from fastla._checks import as_number, is_sparse
from fastla._runtime.team import threads_for
from fastla.kernels.panel.formula import ABSOLUTE, PLAIN, Formula
from fastla.pairwise import cosine_similarity, euclidean_distances
from fastla.pairwise._evaluate import check_pair, evaluate

POWERS = {"euclidean": 2, "manhattan": 1, "chebyshev": math.inf}
_ALIASES = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan", "infinity": "chebyshev", "p": "minkowski"}
_SPARSE = {"euclidean", "sqeuclidean", "manhattan", "cosine"}
_BOOLEAN = {"dice", "jaccard", "rogerstanimoto", "russellrao", "sokalsneath", "yule"}
_OTHER = {"braycurtis", "canberra", "correlation", "hamming", "haversine", "mahalanobis", "precomputed", "seuclidean"}
NAMES = {*POWERS, *_ALIASES, *_SPARSE, *_BOOLEAN, *_OTHER, "minkowski", "nan_euclidean"}


def resolve(metric: Any, p: float | None, given: dict[str, Any] | None, x: Any) -> tuple[Any, dict[str, Any]]:
    """The metric's usual name and its parameters, checked against the data `x`."""
    params = dict(given or {})
    if callable(metric):
        return metric, params
    metric = _ALIASES.get(metric, metric)
    if metric == "minkowski":
        p = params.pop("p", p)
        if p != math.inf and as_number(p, "p", 0) == 0:
            raise ValueError("p must be above 0.")
        params = {name: value for name, value in params.items() if value is not None}
        named = [name for name, power in POWERS.items() if power == p and not params]
        metric, params = (named[0], {}) if named else (metric, params | {"p": float(p)})
    if is_sparse(x) and metric != "precomputed" and (metric not in _SPARSE or params):
        raise ValueError(f"metric={metric!r} needs dense X; sparse X takes {', '.join(sorted(_SPARSE))}.")
    if metric == "nan_euclidean" and params:
        raise ValueError(f"metric={metric!r} does not take the metric_params {sorted(params)}.")
    needed = {"seuclidean": "V", "mahalanobis": "VI"}.get(metric)
    if metric == "mahalanobis" and "V" in params:
        params["VI"] = np.linalg.inv(params.pop("V"))
    if needed and needed not in params:
        raise ValueError(f"metric={metric!r} needs {needed} in metric_params.")
    if metric == "precomputed" and x.shape[0] != x.shape[1]:
        raise ValueError(f"Precomputed matrix must be square; got shape {x.shape}.")
    if metric == "haversine" and x.shape[1] != 2:
        raise ValueError("metric='haversine' needs two columns: latitude and longitude, in radians.")
    return metric, params


def minkowski_lengths(rows: np.ndarray, p: float) -> np.ndarray:
    """As m |row / m|_p, with m the row's largest element, so that no power leaves float64."""
    gaps = np.abs(rows)
    peak = gaps.max(axis=1, keepdims=True, initial=np.finfo(float).tiny)
    return peak[:, 0] * np.linalg.norm(gaps / peak, p, axis=1)


def squared_gaps(a: Any, b: Any) -> np.ndarray:
    """In float64, the squared Euclidean distances between dense or sparse rows at the same place."""
    gaps = a.astype(float, copy=False) - b
    return np.asarray((gaps.power(2) if is_sparse(gaps) else np.square(gaps)).sum(axis=1)).ravel()


def _mend_powers(out: np.ndarray, a: np.ndarray, b: np.ndarray, p: float, w: Any = 1) -> None:
    """Redo the Minkowski distances whose powers left float64."""
    lost = ~((out > 1e-290 ** (1 / p)) & (out < math.inf))
    with np.errstate(all="ignore"):
        for i in np.flatnonzero(lost.any(axis=1)):
            out[i, lost[i]] = minkowski_lengths(np.subtract(b[lost[i]], a[i], dtype=float) * np.power(w, 1 / p), p)


def _with_gaps(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """Euclidean distances over the columns that two rows share, scaled up to all; infinite if they share none."""
    columns, present = np.ascontiguousarray(b.T, float), np.ascontiguousarray(~np.isnan(b.T))
    squares, counts = np.empty_like(columns), present.sum(axis=0)
    with np.errstate(all="ignore"):
        for row, line in zip(a, out, strict=True):
            np.square(np.subtract(columns, row[:, None], out=squares), out=squares)
            shared = counts - present[np.isnan(row)].sum(axis=0)
            np.sqrt(np.fmax(squares, 0, out=squares).sum(axis=0) * len(row) / shared, out=line)
            line[shared == 0] = math.inf


def _in_threads(fill: Callable[..., Any], a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The result of ``fill(a, b, out=out)``, which releases the GIL, with the rows of `a` shared out."""
    out, threads = np.empty((len(a), len(b))), min(len(a), threads_for(a.size * len(b) / 16))
    if threads == 1:
        fill(a, b, out=out)
        return out
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda rows, part: fill(rows, b, out=part), *(np.array_split(z, threads) for z in (a, out))))
    return out


def arcs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Haversine distances between points that broadcast, whose last axis is latitude and longitude."""
    north, east = (np.sin(np.subtract(a[..., j], b[..., j], dtype=float) / 2) ** 2 for j in range(2))
    across = np.cos(a[..., 0], dtype=float) * np.cos(b[..., 0], dtype=float)
    return 2 * np.arcsin(np.sqrt(np.clip(north + across * east, 0, 1)))


def stored_entries(graph: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, column and distance of each edge of a CSR graph."""
    rows = np.repeat(np.arange(graph.shape[0]), np.diff(graph.indptr))
    return rows, graph.indices.astype(np.int64), graph.data.astype(float)


def nearest_stored(graph: Any, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The `k` shortest edges of each row."""
    if (least := np.diff(graph.indptr).min()) < k:
        raise ValueError(f"Each row of the precomputed graph X must store {k} distances, but one has only {least}.")
    rows, columns, values = stored_entries(graph)
    places = np.lexsort((values, rows))[graph.indptr[:-1, None] + np.arange(k)]
    return values[places], columns[places]


def distances(metric: Any, params: dict[str, Any], a: Any, b: Any) -> np.ndarray:
    """A new matrix of the distances from each row of `a` to each of `b`."""
    if callable(metric) and (is_sparse(a) or is_sparse(b)):
        left, right = ([z[[i]] if is_sparse(z) else z[i] for i in range(z.shape[0])] for z in (a, b))
        return np.array([[metric(u, v, **params) for v in right] for u in left], float)
    if metric in _SPARSE and not params:
        if metric == "cosine":
            return np.subtract(1, out := cosine_similarity(a, b), out=out)
        if metric == "manhattan":
            return evaluate(Formula(ABSOLUTE, PLAIN), *check_pair(a, b))
        return euclidean_distances(a, b, squared=metric == "sqeuclidean")
    a = a.toarray() if is_sparse(a) else a
    if metric == "precomputed":
        return a.copy()
    if metric == "nan_euclidean":
        return _in_threads(_with_gaps, a, b)
    if metric == "haversine":
        return arcs(a[:, None], b)
    if metric in _BOOLEAN:
        a, b = a != 0, b != 0
    try:
        fill = partial(cdist, metric="cityblock" if metric == "manhattan" else metric, **params)
        out = fill(a, b) if callable(metric) else _in_threads(fill, a, b)
    except TypeError as error:
        raise ValueError(f"metric={metric!r} does not take the metric_params {sorted(params)}.") from error
    if metric == "minkowski" and 1 < params["p"] < math.inf:
        _mend_powers(out, a, b, **params)
    if not np.isfinite(out).all():
        raise ValueError(f"metric={metric!r} gives NaN or infinity for some rows of X.")
    return out
