"""Exact top-k search."""

from typing import Any

import numpy as np

from fastla._checks import as_count, as_floats, is_sparse, require_finite, require_matrix, require_memory
from fastla._solvers.top_k import METRICS, Exclusions, NotFiniteError, exclusions, search


def top_k(
    queries: Any, corpus: Any, k: int, *, metric: str = "cosine", exclude: Any = None
) -> tuple[np.ndarray, np.ndarray]:
    """Find the `k` rows of `corpus` that score best with each query, without forming the matrix of scores.

    The result is that of scoring every pair in float64. Of rows with equal scores, the first comes first.

    Parameters
    ----------
    queries : array-like of shape (n_queries, n_features) or (n_features,)
    corpus : array-like of shape (n_rows, n_features)
    k : int
    metric : {"cosine", "dot", "euclidean"}
        The cosine of a zero vector is 0. Distances are not squared.
    exclude : sequence or sparse matrix, optional
        Rows of `corpus` to leave out: a sequence of indices for each query, in which -1 is ignored; a flat sequence
        for all queries alike; or a boolean or sparse matrix of shape (n_queries, n_rows) that is non-zero there.

    Returns
    -------
    scores : ndarray of shape (n_queries, k) or (k,)
        Similarities in descending order, padded with -inf, or distances in ascending order, padded with inf.
        float32 if both inputs are.
    indices : ndarray of the same shape
        Rows of `corpus`, padded with -1.
    """
    if not isinstance(metric, str) or metric not in METRICS:
        raise ValueError(f"metric must be one of {', '.join(map(repr, METRICS))}; got {metric!r}.")
    k = as_count(k, "k")
    queries, corpus = as_floats(queries, "queries"), as_floats(corpus, "corpus")
    single = queries.ndim == 1
    queries = queries[None] if single else queries
    require_matrix(queries.shape, "queries")
    require_matrix(corpus.shape, "corpus")
    if queries.shape[1] != corpus.shape[1]:
        raise ValueError(f"queries has {queries.shape[1]} columns, but corpus has {corpus.shape[1]}.")
    require_memory(3 * len(queries) * k, f"The result for {len(queries)} queries, which has k={k} places for each,")
    left_out = None if exclude is None else _as_exclusions(exclude, len(queries), len(corpus))
    try:
        scores, indices = search(queries, corpus, k, METRICS[metric], left_out)
    except NotFiniteError:
        require_finite(queries, "queries")
        require_finite(corpus, "corpus")
        raise ValueError("The scores of queries and corpus overflow float64; scale them down.") from None
    if metric == "euclidean":
        np.negative(scores, out=scores)
    if queries.itemsize == corpus.itemsize == 4:
        with np.errstate(over="ignore"):
            scores = scores.astype(np.float32)
    return (scores[0], indices[0]) if single else (scores, indices)


def flatten_lists(lists: Any, count: int, name: str) -> tuple[np.ndarray | None, Any]:
    """Each element's list among `count` lists, or None for one flat collection; and the elements."""
    if (
        isinstance(lists, (str, bytes, dict))
        or is_sparse(lists)
        or not hasattr(lists, "__len__")
        or getattr(lists, "ndim", 1) not in (1, 2)
    ):
        raise ValueError(f"{name} must be a list, or a list of {count} lists; got {type(lists).__name__}.")
    lists = np.asarray(lists) if hasattr(lists, "__array__") else list(lists)
    if not (len(lists) and hasattr(lists[0], "__len__") and not isinstance(lists[0], (str, bytes))):
        return None, lists
    if len(lists) != count or not all(hasattr(row, "__len__") and not isinstance(row, str) for row in lists):
        raise ValueError(f"{name} must be one flat list, or {count} lists, one for each; got {len(lists)} entries.")
    owners = np.repeat(np.arange(count), list(map(len, lists)))
    if isinstance(lists, np.ndarray) and lists.ndim == 2:
        return owners, lists.ravel()
    return owners, [element for row in lists for element in row]


def _as_exclusions(exclude: Any, m: int, n: int) -> Exclusions:
    if n >= 1 << 31:
        raise ValueError("exclude needs a corpus of fewer than 2^31 rows.")
    if is_sparse(exclude) or getattr(exclude, "dtype", None) == np.dtype(bool):
        if exclude.shape not in ((m, n), (n,)):
            raise ValueError(f"exclude, as a mask, must have shape ({m}, {n}) or ({n},); got {exclude.shape}.")
        *first, rows = exclude.nonzero() if is_sparse(exclude) else np.nonzero(np.asarray(exclude))
        owners = first[0] if first else None
    else:
        owners, rows = flatten_lists(exclude, m, "exclude")
        rows = np.asarray(rows)
    if rows.size and (rows.ndim != 1 or rows.dtype.kind not in "iu" or rows.min() < -1 or rows.max() >= n):
        raise ValueError(f"exclude must hold integer row indices from 0 to {n - 1}, or -1 for none.")
    if owners is None:
        return Exclusions(np.zeros(m, np.int64), np.full(m, len(rows), np.int64), np.sort(rows).astype(np.int32))
    return exclusions(owners[rows >= 0], rows[rows >= 0], m)
