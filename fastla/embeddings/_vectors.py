"""Queries on a table of word vectors."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fastla._checks import as_count, as_floats, as_matrix, require_finite
from fastla.embeddings import _formats
from fastla.pairwise._top_k import top_k


class AnalogyResult(NamedTuple):
    """The outcome of `WordVectors.evaluate_analogies`."""

    accuracy: float  # `correct` over `answered`
    correct: int
    answered: int
    skipped: int  # questions with a word that is not known
    sections: dict[str, tuple[int, int]]  # each section's correct and answered


class WordVectors:
    """Words and their vectors, searched exactly by cosine.

    Parameters
    ----------
    words : sequence of str
        Of a word that occurs twice, the first vector is kept.
    vectors : array-like of shape (n_words, size)
        float32 and float64 arrays are not copied.

    Attributes
    ----------
    words : list of str
    vectors : ndarray of shape (n_words, size)
    index : dict
        Each word's row.
    """

    def __init__(self, words: Iterable[str], vectors: Any) -> None:
        words, vectors = list(words), as_matrix(vectors, "vectors")
        if len(words) != len(vectors) or not all(isinstance(word, str) for word in words):
            raise ValueError(f"words must be {len(vectors)} strings, one for each row of vectors.")
        require_finite(vectors, "vectors")
        self.index: dict[str, int] = {}
        for row, word in enumerate(words):
            self.index.setdefault(str(word), row)
        self.words, self.vectors = list(self.index), vectors
        if len(self.words) < len(words):
            self.vectors = vectors[list(self.index.values())]
            self.index = {word: row for row, word in enumerate(self.words)}

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        binary: bool | None = None,
        limit: int | None = None,
        unicode_errors: str = "strict",
    ) -> Self:
        """Read a word2vec text or binary file, a GloVe file or a fastText ``.vec`` file, gzipped or not.

        Parameters
        ----------
        path : str or path
        binary : bool, optional
            By default the content tells.
        limit : int, optional
            Read only this many entries.
        unicode_errors : str
            What to do with a token that is not UTF-8, as in `bytes.decode`.
        """
        return cls(*_formats.read(path, binary, None if limit is None else as_count(limit, "limit"), unicode_errors))

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Write the vectors as float32, gzipped if the name ends in ".gz". A failure leaves an earlier file as it was.

        Parameters
        ----------
        path : str or path
        format : {"word2vec", "binary", "glove"}, optional
            "word2vec" is text with a header, which is also fastText's ``.vec``; "glove" has no header. The default is
            "binary" for a name that ends in ".bin" or ".bin.gz", and otherwise "word2vec".
        """
        if format is None:
            format = "binary" if os.fspath(path).lower().endswith((".bin", ".bin.gz")) else "word2vec"
        if format not in _formats.FORMATS:
            raise ValueError(f"format must be one of {', '.join(map(repr, _formats.FORMATS))}; got {format!r}.")
        with np.errstate(over="ignore"):
            vectors = self.vectors.astype(np.float32, copy=False)
        require_finite(vectors, "vectors, as float32,")
        _formats.write(path, self.words, vectors, format)

    def __len__(self) -> int:
        return len(self.words)

    def __iter__(self) -> Iterator[str]:
        return iter(self.words)

    def __contains__(self, word: object) -> bool:
        return word in self.index

    def __getitem__(self, words: str | Iterable[str]) -> np.ndarray:
        """A copy of a word's vector, or a row for each of several words."""
        return self.vectors.take(self._row(words) if isinstance(words, str) else list(map(self._row, words)), axis=0)

    def __repr__(self) -> str:
        return f"<WordVectors: {len(self)} words of size {self.vectors.shape[1]}>"

    def _row(self, word: str) -> int:
        if word not in self.index:
            raise KeyError(f"The word {word!r} is not in the vocabulary.")
        return self.index[word]

    def similarity(self, first: str, second: str) -> float:
        """Return the cosine of two words' vectors, or 0 if one is all zeros."""
        a, b = _unit(self.vectors[self._row(first)]), _unit(self.vectors[self._row(second)])
        return min(1.0, max(-1.0, float(a.dot(b))))

    def most_similar(
        self, positive: Any = (), negative: Any = (), topn: int = 10, *, restrict_vocab: int | None = None
    ) -> list[tuple[str, float]]:
        """Find the words nearest to the sum of the `positive` vectors less the `negative` ones.

        Parameters
        ----------
        positive, negative : word, vector, or a sequence of them
            A word's vector is scaled to length 1, and the word is left out of the result. A vector is used as it is.
        topn : int
        restrict_vocab : int, optional
            Search only this many first words.

        Returns
        -------
        list of (word, cosine), best first
        """
        corpus, query, rows = self._first(restrict_vocab), np.zeros(self.vectors.shape[1]), []
        terms = [(1, term) for term in _terms(positive)] + [(-1, term) for term in _terms(negative)]
        if not terms:
            raise ValueError("Pass at least one positive or negative word.")
        for sign, term in terms:
            if isinstance(term, str):
                rows.append(self._row(term))
                vector = _unit(self.vectors[rows[-1]])
            elif (vector := as_floats(term, "A term that is not a word")).shape != query.shape:
                raise ValueError(f"A vector must have shape {query.shape}; got {vector.shape}.")
            query += sign * vector
        k = min(as_count(topn, "topn") + len(rows), len(corpus))
        scores, best = top_k(query, corpus, k)
        return [(self.words[i], s) for i, s in zip(best.tolist(), scores.tolist(), strict=True) if i not in rows][:topn]

    def _first(self, count: int | None) -> np.ndarray:
        return self.vectors[: None if count is None else as_count(count, "restrict_vocab")]

    def evaluate_analogies(
        self, questions: Any, *, restrict_vocab: int | None = 300_000, case_insensitive: bool = True
    ) -> AnalogyResult:
        """Answer "a is to b as c is to d" by the word nearest to b - a + c, other than those three.

        Parameters
        ----------
        questions : path, or iterable of (a, b, c, d)
            A file has four words a line, and lines such as ": family" that start sections.
        restrict_vocab : int or None
            Use only this many first words. A question with any other word is skipped.
        case_insensitive : bool
            Whether words that differ only in case count as one, with the vector of the first.
        """
        corpus, fold = self._first(restrict_vocab), str.upper if case_insensitive else str
        index: dict[str, int] = {}
        same = np.array([index.setdefault(fold(word), row) for row, word in enumerate(self.words[: len(corpus)])])
        names, words = _questions(questions)
        rows = np.array([index.get(fold(word), -1) for word in words], np.int64).reshape(-1, 4)
        known = rows.min(axis=1) >= 0
        if not known.any():
            raise ValueError(f"None of the {len(rows)} questions has all four of its words in the vocabulary.")
        rows, sections = rows[known], dict.fromkeys(names, (0, 0))
        used, places = np.unique(rows[:, :3], return_inverse=True)
        units, forms = _unit(corpus[used]), {row: list[int]() for row in used.tolist()}
        for row in np.flatnonzero(np.isin(same, used)).tolist():
            forms[same[row]].append(row)
        given = [forms[a] + forms[b] + forms[c] for a, b, c in rows[:, :3].tolist()]
        best = top_k(units[places[:, 1]] - units[places[:, 0]] + units[places[:, 2]], corpus, 1, exclude=given)[1][:, 0]
        right = (best >= 0) & (same[best] == rows[:, 3])
        for at, hit in zip(np.flatnonzero(known).tolist(), right.tolist(), strict=True):
            sections[names[at]] = sections[names[at]][0] + hit, sections[names[at]][1] + 1
        return AnalogyResult(float(right.mean()), int(right.sum()), len(rows), len(known) - len(rows), sections)


def _unit(vectors: np.ndarray) -> np.ndarray:
    """In float64, scaled to length 1 along the last axis; zeros stay so."""
    vectors = vectors.astype(np.float64)
    if vectors.ndim == 1 and 1e-200 < (squares := np.vdot(vectors, vectors)) < math.inf:
        return vectors / math.sqrt(squares)
    lengths = np.hypot.reduce(vectors, axis=-1, keepdims=True, initial=0)
    return vectors / np.where(lengths > 0, lengths, 1)


def _terms(value: Any) -> list[Any]:
    if value is None or isinstance(value, str):
        return [] if value is None else [value]
    terms = list(value)
    return [value] if terms and not hasattr(terms[0], "__len__") else terms


def _questions(questions: Any) -> tuple[list[str], list[str]]:
    """Each question's section, and all their words in a row."""
    is_file = isinstance(questions, (str, os.PathLike))
    lines = Path(questions).read_text("utf-8-sig").split("\n") if is_file else questions
    names, words, section = list[str](), list[str](), ""
    for number, line in enumerate(lines, 1):
        fields = line.split() if isinstance(line, str) else list(line)
        if isinstance(line, str) and fields and fields[0].startswith(":"):
            section = line.strip()[1:].strip()
        elif len(fields) == 4:
            names.append(section)
            words += fields
        elif fields:
            raise ValueError(f"{'Line' if is_file else 'Question'} {number} must have four words; got {line!r}.")
    return names, words
