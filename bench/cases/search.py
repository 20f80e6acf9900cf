"""Exact top-k search and word analogies."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.neighbors import NearestNeighbors

from bench import data
from bench.case import Case, Measure
from fastla.embeddings import WordVectors
from fastla.pairwise._top_k import top_k

_K = 10

Pair = tuple[np.ndarray, np.ndarray]
Quiz = tuple[WordVectors, str]  # with the text of a file of questions


@functools.lru_cache(maxsize=1)
def _glove(scale: float) -> WordVectors:
    count = data.scaled(100_000, scale)
    if path := data.find("glove", "glove.6B.50d.top100k.txt.gz"):
        known = WordVectors.load(path, limit=count)
        words = [*known.words, *map("made-up-{}".format, range(len(known), count))]
        return WordVectors(words, data.first_rows(known.vectors, np.zeros(len(known)), count)[0])
    return WordVectors(
        map("w{}".format, range(count)), np.random.default_rng(0).standard_normal((count, 50), np.float32)
    )


def _unit_rows(queries: int) -> Callable[[float], Pair]:
    def make(scale: float) -> Pair:
        corpus = _glove(scale).vectors
        corpus = corpus / np.linalg.norm(corpus, axis=1, keepdims=True)
        return corpus[np.random.default_rng(0).choice(len(corpus), data.scaled(queries, min(scale, 1)))], corpus

    return make


def _scikit_learn(pair: Pair) -> Callable[[], Any]:
    model = NearestNeighbors(n_neighbors=_K, algorithm="brute").fit(pair[1])
    return lambda: model.kneighbors(pair[0])[1]


def _faiss(pair: Pair) -> Callable[[], Any]:
    import faiss

    index = faiss.IndexFlatIP(pair[1].shape[1])
    index.add(pair[1])
    return lambda: index.search(pair[0], _K)[1]


def _shortfall(pair: Pair, indices: np.ndarray) -> float:
    """The most by which a score falls short of the true one at its rank, on every 25th query."""
    exact = pair[0][::25].astype(np.float64) @ pair[1].T.astype(np.float64)
    return float((-np.sort(-exact)[:, :_K] - np.take_along_axis(exact, indices[::25], 1)).max())


def _search(name: str, work: str, queries: int, target: float) -> Case:
    return Case(
        name,
        f"{work}, GloVe 100,000 x 50 at length 1, k=10",
        _unit_rows(queries),
        lambda pair: lambda: top_k(pair[0], pair[1], _K, metric="dot")[1],
        {"scikit-learn": _scikit_learn, "faiss": _faiss},
        Measure("score missed", _shortfall, 1e-6),
        target,
    )


def _quiz(scale: float) -> Quiz:
    vectors = _glove(scale)
    if (path := data.find("word_eval", "questions-words.txt")) and "king" in vectors:
        return vectors, path.read_text("utf-8")
    rows = np.random.default_rng(0).integers(len(vectors), size=(data.scaled(19_230, scale), 3))
    a, b, c = vectors.vectors[rows.T]
    answers = top_k(b - a + c, vectors.vectors, 1, exclude=rows)[1]
    return vectors, ": all\n" + "\n".join(" ".join(vectors.words[i] for i in row) for row in np.hstack([rows, answers]))


def _on_file(quiz: Quiz, evaluate: Callable[[str], int]) -> Callable[[], int]:
    folder = tempfile.TemporaryDirectory()  # lives as long as the call that names it
    Path(folder.name, "questions.txt").write_text(quiz[1], "utf-8")
    return lambda: evaluate(str(Path(folder.name, "questions.txt")))


def _gensim(quiz: Quiz) -> Callable[[], int]:
    from gensim.models import KeyedVectors

    model = KeyedVectors(quiz[0].vectors.shape[1])
    model.add_vectors(quiz[0].words, quiz[0].vectors)
    return _on_file(quiz, lambda path: len(model.evaluate_word_analogies(path)[1][-1]["correct"]))


CASES = [
    _search("top-k", "5,000 queries", 5_000, 4),
    _search("top-k-one", "1 query", 1, 1),
    Case(
        "analogies",
        "19,230 questions, GloVe 100,000 x 50",
        _quiz,
        lambda quiz: _on_file(quiz, lambda path: quiz[0].evaluate_analogies(path).correct),
        {"gensim": _gensim},
        Measure("right", lambda quiz, right: right, 0, higher_is_better=True),
        20,
    ),
]
