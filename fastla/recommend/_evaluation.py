"""Held-out splits and ranking metrics."""

import numbers
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import _safe_indexing, check_random_state

from fastla._checks import as_count, as_number, as_sparse, is_sparse
from fastla._estimator import is_dask
from fastla.pairwise._top_k import flatten_lists
from fastla.recommend._data import Interactions, has_ids, read_interactions
from fastla.recommend._ids import as_ids, encode, find, is_text
from fastla.recommend._serving import Served


def holdout_split(X: Any, y: Any = None, *, test_size: float = 0.2, random_state: Any = None) -> tuple[Any, ...]:
    """Hold out some of each user's items at random. Every user keeps at least one, and repeats of a pair stay together.

    Parameters
    ----------
    X, y
        A users x items matrix, or pairs of ids and their values, as in `ALS.fit`.
    test_size : float or int
        The share of each user's items, which is rounded up or down at random, or their number. In a dense matrix
        with nothing missing, a zero may stand for no interaction: zeros are held out apart from the rest, in the same
        share, and none are if this is a number.
    random_state : int, RandomState or None

    Returns
    -------
    tuple
        For a matrix, ``(train, test)`` as CSR arrays of its shape, or as data frames with NaN if its labels are
        ids. For pairs, ``(X_train, X_test, y_train, y_test)``.
    """
    whole = isinstance(test_size, numbers.Integral)
    if not isinstance(test_size, numbers.Real) or not (test_size >= 1 if whole else 0 < test_size < 1):
        raise ValueError(f"test_size must be a share between 0 and 1, or a count of at least 1; got {test_size!r}.")
    if is_dask(X) or is_dask(y):
        raise ValueError("X and y must be in memory; compute() them, or split a Dask data frame by its random_split.")
    data, rng = read_interactions(X, y, None, False), check_random_state(random_state)
    shape = len(data.ids[0]), len(data.ids[1])
    pairs = data.codes[0].astype(np.int64) * shape[1] + data.codes[1]
    pairs, pair_of = (pairs, slice(None)) if y is None else np.unique(pairs, return_inverse=True)
    users, groups = pairs // shape[1], shape[0]
    if y is None and not is_sparse(X) and len(pairs) == shape[0] * shape[1] and not data.values.all():
        users, groups = users + shape[0] * (data.values == 0), 2 * shape[0]  # a user's zeros are a group of their own
    counts = np.bincount(users, minlength=groups)
    wanted = test_size * (np.arange(groups) < shape[0]) if whole else np.floor(test_size * counts + rng.random(groups))
    wanted = np.minimum(wanted, counts - 1)
    held = np.empty(len(pairs), bool)
    shuffled = np.argsort(users << 31 | rng.randint(1 << 31, size=len(pairs), dtype=np.int64), kind="stable")
    held[shuffled] = np.arange(len(pairs)) - np.repeat(counts.cumsum() - counts, counts) < np.repeat(wanted, counts)
    masks = ~held[pair_of], held[pair_of]
    if y is None and (has_ids(X, 0) or has_ids(X, 1)):
        cells = np.zeros(shape, bool)
        cells[data.codes] = masks[1]
        return X.astype(float).mask(cells), X.astype(float).where(cells)
    if y is None:
        return tuple(sparse.csr_array((p.values, p.codes[1], p.indptr), shape=shape) for p in map(data.take, masks))
    return tuple(
        _safe_indexing(a, np.flatnonzero(mask)) for a in (X, y if np.ndim(y) else data.values) for mask in masks
    )


def _metrics(owners: np.ndarray, relevant: np.ndarray, listed: np.ndarray, k: int) -> dict[str, float]:
    """From pairs of a user and a relevant item, and each user's list with -1 for no item. Items are below 2^31."""
    keys = np.sort(owners.astype(np.int64) << 31 | relevant)
    if not len(keys):
        raise ValueError("No user has a relevant item.")
    counts = np.bincount(keys[np.append(True, keys[1:] != keys[:-1])] >> 31, minlength=len(listed))
    wanted = (np.arange(len(listed))[:, None] << 31 | listed).ravel()  # -1 stays -1
    places = keys[:-1].searchsorted(wanted)
    matches, first = np.flatnonzero(keys[places] == wanted), np.full(len(keys), len(wanted))
    np.minimum.at(first, places[matches], matches)  # an item that is listed twice counts once
    hits: np.ndarray = np.zeros(listed.shape, bool)
    hits.flat[first[first < len(wanted)]] = True
    hits, counts = hits[counts > 0], counts[counts > 0]
    possible = np.minimum(counts, k)
    ranks = np.arange(1, max(hits.shape[1], possible.max()) + 1)
    gains, found = 1 / np.log2(ranks + 1), hits.sum(axis=1)
    return {
        "precision": float(found.mean() / k),
        "recall": float((found / counts).mean()),
        "map": float(((hits * hits.cumsum(axis=1) / ranks[: hits.shape[1]]).sum(axis=1) / possible).mean()),
        "ndcg": float(((hits * gains[: hits.shape[1]]).sum(axis=1) / gains.cumsum()[possible - 1]).mean()),
    }


def rank_held_out(model: Served, held: Interactions, k: int, threshold: float | None = None) -> dict[str, float]:
    """The metrics on observations in their own ids, of which the model need not know all."""
    held = held.take(held.values > 0 if threshold is None else held.values >= threshold)
    users, owners = np.unique(held.codes[0], return_inverse=True)
    rows = find(model.user_ids_, held.ids[0][users], "The user ids")
    places = model._recommend(rows, min(k, len(model.item_ids_)))[1]
    columns = find(model.item_ids_, held.ids[1], "The item ids")
    # An item that the model does not know is relevant all the same.
    columns = np.where(columns < 0, len(model.item_ids_) + np.arange(len(columns)), columns)
    return _metrics(owners, columns[held.codes[1]], places, k)


def ranking_metrics(
    model: Any, X: Any, y: Any = None, *, k: int = 10, threshold: float | None = None
) -> dict[str, float]:
    """Measure a model's recommendations against held-out data, as means over the users that have a relevant item.

    Parameters
    ----------
    model : ALS or ImplicitALS
        Its training items are left out of the lists.
    X, y
        Held-out data, as in `fit`.
    k : int
    threshold : float, optional
        The least value of a relevant item. By default any positive value is.

    Returns
    -------
    dict
        "precision", "recall", "map" and "ndcg", as in `precision_at_k` and its siblings.
    """
    if not isinstance(model, Served):
        raise ValueError(f"model must be an ALS or ImplicitALS; got {type(model).__name__}.")
    threshold = None if threshold is None else as_number(threshold, "threshold")
    return rank_held_out(model, read_interactions(*model._observed(X, y), None, False), as_count(k, "k"), threshold)


def _of_lists(relevant: Any, recommended: Any, k: int) -> dict[str, float]:
    k, count = as_count(k, "k"), len(recommended)
    users, listed = flatten_lists(recommended, count, "recommended")
    if is_sparse(relevant):
        if relevant.shape[0] != count:
            raise ValueError(f"relevant has {relevant.shape[0]} rows, but recommended has {count}.")
        owners, items = (as_sparse(relevant, "relevant") > 0).nonzero()
    else:
        owners, items = flatten_lists(relevant, count, "relevant")
    if users is None or owners is None:
        raise ValueError("relevant and recommended must each have a list of items for every user.")
    lengths = np.bincount(users, minlength=count)
    ranks = np.arange(len(users)) - (lengths.cumsum() - lengths)[users]
    kept = ranks < k
    if not isinstance(listed, np.ndarray) or listed.dtype.kind not in "iufU":
        listed = np.array(listed, object)
        kept &= np.not_equal(listed, np.array(None))
    listed, (known, codes) = as_ids(listed[kept], "recommended"), encode(as_ids(items, "relevant"))
    if len(listed) and len(known) and is_text(listed) != is_text(known):
        raise ValueError("The ids in relevant and recommended must both be integers or both be strings.")
    table = np.full((count, min(k, ranks.max(initial=0) + 1)), -1)
    table[users[kept], ranks[kept]] = find(known, listed, "recommended")
    return _metrics(owners, codes, table, k)


def precision_at_k(relevant: Any, recommended: Any, k: int = 10) -> float:
    """Return the mean number of relevant items among each user's first `k`, divided by `k`.

    Parameters
    ----------
    relevant : sequence of collections of ids, or sparse matrix
        Each user's relevant items; in a matrix, the positive entries. Users that have none do not count.
    recommended : sequence of sequences of ids
        Each user's list, best first, as `recommend` gives it.
    k : int
    """
    return _of_lists(relevant, recommended, k)["precision"]


def recall_at_k(relevant: Any, recommended: Any, k: int = 10) -> float:
    """Return the mean share of a user's relevant items that is among the first `k`. See `precision_at_k`."""
    return _of_lists(relevant, recommended, k)["recall"]


def map_at_k(relevant: Any, recommended: Any, k: int = 10) -> float:
    """Return the mean of the precisions at each hit, summed and divided by min(k, relevant). See `precision_at_k`."""
    return _of_lists(relevant, recommended, k)["map"]


def ndcg_at_k(relevant: Any, recommended: Any, k: int = 10) -> float:
    """Return the mean sum of 1 / log2(rank + 1) over the hits, as a share of its most. See `precision_at_k`."""
    return _of_lists(relevant, recommended, k)["ndcg"]
