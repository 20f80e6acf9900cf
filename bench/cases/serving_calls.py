"""Recommenders, ranking metrics and word vectors. scikit-learn has none, so the twins are plain NumPy."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

import fastla
from bench.call import Call, Sample, function
from bench.case import Measure
from bench.cases import recommend

_K, _LAMBDA = 10, 5.0
_ANY: dict[str, Any] = {"layouts": ("C",), "share": 0.2}  # the input is not the sample's matrix


def _ratings(s: Sample) -> recommend.Ratings:
    """A user for each row, with about 20 ratings of 300 items. The twins have no rule for a user without any."""

    def make() -> recommend.Ratings:
        train, pairs, values = recommend.synthetic(len(s.y), 300, 22 * len(s.y))
        known = np.diff(train.indptr) > 0
        kept = known[pairs[:, 0]]
        return recommend.Ratings(train[known], np.c_[known.cumsum()[pairs[kept, 0]] - 1, pairs[kept, 1]], values[kept])

    return s.keep("ratings", make)


def _model(name: str, s: Sample) -> Any:
    model = getattr(fastla, name)(16, regularization=_LAMBDA, max_iter=3, random_state=0, dtype=s.X.dtype.type)
    return s.keep(name, partial(model.fit, _ratings(s).train))


def _biases(model: Any) -> tuple[Any, Any]:
    """For each user, with the mean, and for each item."""
    if isinstance(model, fastla.ALS):
        return model.global_mean_ + model.user_bias_, model.item_bias_
    return np.zeros(len(model.user_factors_), np.float32), np.zeros(len(model.item_factors_), np.float32)


def _predict(model: Any, pairs: np.ndarray) -> np.ndarray:
    (users, items), biases = pairs.T, _biases(model)
    return np.vecdot(model.user_factors_[users], model.item_factors_[items]) + biases[0][users] + biases[1][items]


def _best(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    items = np.argpartition(-scores, _K)[..., :_K]
    items = np.take_along_axis(items, np.argsort(-np.take_along_axis(scores, items, -1)), -1)
    return items, np.take_along_axis(scores, items, -1)


def _recommend(model: Any, seen: Any) -> tuple[np.ndarray, np.ndarray]:
    biases = _biases(model)
    scores = model.user_factors_ @ model.item_factors_.T + biases[0][:, None] + biases[1]
    scores[seen.nonzero()] = -np.inf
    return _best(scores)


def _cosines(vectors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    unit = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    scores = unit[rows] @ unit.T
    scores[np.arange(len(rows)), rows] = -np.inf
    return _best(scores)[1]


def _solve_rows(model: Any, history: Any, side: int) -> np.ndarray:
    """The factors of each row of `history`, for users (0) or items (1), by the normal equations."""
    others, k = (model.item_factors_, model.user_factors_)[side].astype(np.float64), model.n_factors
    if explicit := isinstance(model, fastla.ALS):
        others, offsets = (
            np.c_[others, np.ones(len(others))],
            model.global_mean_ + (model.item_bias_, model.user_bias_)[side],
        )
        base = np.diag([_LAMBDA] * k + [model.bias_regularization])
    else:
        base = others.T @ others + _LAMBDA * np.eye(k)
    factors = []
    for ids, values in zip(*(np.split(a, history.indptr[1:-1]) for a in (history.indices, history.data)), strict=True):
        q = others[ids]
        weights, aims = (1, values - offsets[ids]) if explicit else (values - 1, values)
        factors.append(np.linalg.solve(base + q.T * weights @ q, aims @ q))
    return np.array(factors)


def _history(s: Sample, side: int) -> Any:
    """Ratings of at least 1 from the first 50 users, or of the first 50 items, a row each."""
    train = _ratings(s).train
    history = sparse.csr_array(train.T if side else train)[:50]
    history.data = np.maximum(history.data, 1)
    return history


def _fold_in(name: str, side: int) -> Call:
    def ours(model: Any, history: Any) -> np.ndarray:
        rows, columns = history.nonzero()
        pairs = np.column_stack([columns, rows] if side else [rows, columns])
        model = getattr(copy.copy(model), method)(pairs, history.data)
        return (model.user_factors_, model.item_factors_)[side][np.unique(rows)]

    def twin(model: Any, history: Any) -> np.ndarray:
        return _solve_rows(model, history, side)[np.diff(history.indptr) > 0, : model.n_factors]

    method = ("fold_in_users", "fold_in_items")[side]
    return function(f"{name}.{method}", ours, {"NumPy": twin}, lambda s: (_model(name, s), _history(s, side)), **_ANY)


def _for_history(model: Any, history: Any) -> np.ndarray:
    [user], k = _solve_rows(model, history, 0), model.n_factors
    scores = model.item_factors_ @ user[:k] + (model.global_mean_ + user[k] + model.item_bias_ if len(user) > k else 0)
    scores[history.indices] = -np.inf
    return _best(scores)[1]


def _serving(name: str) -> list[Call]:
    def call(method: str, ours: Any, twin: Any, argument: Any) -> Call:
        return function(
            f"{name}.{method}", ours, {"NumPy": twin}, lambda s: (_model(name, s), argument(s)), 1e-5, **_ANY
        )

    return [
        call("predict", lambda model, pairs: model.predict(pairs), _predict, lambda s: _ratings(s).pairs),
        call(
            "recommend",
            lambda model, seen: model.recommend(np.arange(seen.shape[0]), _K)[1],
            lambda model, seen: _recommend(model, seen)[1],
            lambda s: _ratings(s).train,
        ),
        call(
            "similar_items",
            lambda model, items: model.similar_items(items, _K)[1],
            lambda model, items: _cosines(model.item_factors_, items),
            lambda s: np.unique(_ratings(s).train.indices)[:100],
        ),
        call(
            "recommend_for_history",
            lambda model, history: model.recommend_for_history(history.indices, history.data, _K)[1],
            _for_history,
            lambda s: _history(s, 0)[:1],
        ),
        _fold_in(name, 0),
        _fold_in(name, 1),
    ]


def _metrics(relevant: list[np.ndarray], listed: np.ndarray) -> dict[str, float]:
    hits = np.array([[item in wanted for item in row] for wanted, row in zip(map(set, relevant), listed, strict=True)])
    counts, ranks = np.array(list(map(len, relevant))), np.arange(1, _K + 1)
    gains, most = 1 / np.log2(ranks + 1), np.minimum(counts, _K)
    return {
        "precision": hits.mean(),
        "recall": np.mean(hits.sum(axis=1) / counts),
        "map": np.mean((hits * hits.cumsum(axis=1) / ranks).sum(axis=1) / most),
        "ndcg": np.mean(hits @ gains / gains.cumsum()[most - 1]),
    }


def _metric(name: str) -> Call:
    def lists(s: Sample) -> tuple[Any, Any]:
        order = s.normal(len(s.y), 40).argsort()
        return list(order[::-1, :5]), order[:, :_K]

    def ours(*lists: Any) -> float:
        return getattr(fastla, f"{name}_at_k")(*lists, _K)

    return function(f"{name}_at_k", ours, {"NumPy": lambda *lists: _metrics(*lists)[name]}, lists, **_ANY)


def _ranking_metrics(model: Any, data: recommend.Ratings) -> np.ndarray:
    users, starts = np.unique(data.pairs[:, 0], return_index=True)
    metrics = _metrics(np.split(data.pairs[:, 1], starts[1:]), _recommend(model, data.train)[0][users])
    return np.array(list(metrics.values()))


def _holdout(train: Any) -> tuple[Any, Any]:
    counts, entries = np.diff(train.indptr), train.tocoo()
    order = np.lexsort((np.random.default_rng(0).random(train.nnz), entries.row))
    held = np.empty(train.nnz, bool)
    held[order] = np.arange(train.nnz) - train.indptr[entries.row] < np.minimum(2, counts - 1)[entries.row]
    parts = [sparse.csr_array((entries.data[m], (entries.row[m], entries.col[m])), train.shape) for m in (~held, held)]
    return np.diff(parts[0].indptr), np.diff(parts[1].indptr)


def _words(s: Sample) -> tuple[Any, np.ndarray]:
    words = fastla.WordVectors(map("w{}".format, range(len(s.y))), s.X)
    return words, words.vectors / np.linalg.norm(words.vectors, axis=1, keepdims=True)


def _most_similar(words: Any, unit: np.ndarray) -> np.ndarray:
    scores = unit @ unit[0]
    scores[0] = -np.inf
    return _best(scores)[1]


def _fit(name: str, case: Any, make: Any, tolerance: float) -> Call:
    measure: Measure = replace(case.measure, tolerance=tolerance)
    return Call(f"{name}.fit", case.ours, case.peers, measure, make=make, layouts=("C",), share=0.05)


CALLS = [
    _fit("ImplicitALS", recommend.CASES[0], lambda s: (_ratings(s).train != 0).astype(np.float32), 0.02),
    _fit("ALS", recommend.CASES[1], _ratings, 0.03),
    *_serving("ALS"),
    *_serving("ImplicitALS"),
    *map(_metric, ("precision", "recall", "map", "ndcg")),
    function(
        "ranking_metrics",
        lambda model, data: np.array(list(fastla.ranking_metrics(model, data.pairs, data.values, k=_K).values())),
        {"NumPy": _ranking_metrics},
        lambda s: (_model("ImplicitALS", s), _ratings(s)),
        0.02,
        **_ANY,
    ),
    function(
        "holdout_split",
        lambda train: [np.diff(part.indptr) for part in fastla.holdout_split(train, test_size=2, random_state=0)],
        {"NumPy": _holdout},
        lambda s: (_ratings(s).train,),
        **_ANY,
    ),
    function(
        "WordVectors.most_similar",
        lambda words, _: np.array([score for _, score in words.most_similar("w0", topn=_K)]),
        {"NumPy": _most_similar},
        _words,
        1e-5,
        layouts=("C",),
    ),
    function(
        "WordVectors.similarity",
        lambda words, _: words.similarity("w0", "w1"),
        {"NumPy": lambda _, unit: unit[0] @ unit[1]},
        _words,
        1e-4,
        layouts=("C",),
    ),
]
