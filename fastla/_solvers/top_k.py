"""Plans for exact top-k searches in checked float32 or float64 matrices."""

import math
from typing import NamedTuple

import numpy as np

from fastla._runtime.machine import BLOCK_BYTES, MR
from fastla._runtime.team import launch, threads_for
from fastla.kernels import top_k as kernel
from fastla.kernels.screen import PANEL, SLACK, Coarse, round_rows, screen
from fastla.kernels.simd.coarse import HAS_BYTES, LENGTH, PER_WORD, cosine_error
from fastla.kernels.top_k import COSINE, DOT, EUCLIDEAN, PAD, Search

METRICS = {"cosine": COSINE, "dot": DOT, "euclidean": EUCLIDEAN}
_FEW = 12  # up to this many queries do not repay rounding the corpus
_SMALL = 300_000  # nor do this many cycles of work
_SLAB_BYTES = 4 << 20  # rounded rows that all workers read, from the last level of cache
_BATCH = 8192  # queries at a time
_BATCH_BYTES = 32 << 20
_MANY = 96  # queries that repay rounding to bytes
_BYTE_SIZES = 16, 512  # of rows for which bytes are tried
_YOUNG = 300  # rows for each place in the heaps before bytes are tried
_MISS_CYCLES = 200  # to score a pair in float64, beside a cycle for each element
_PREVIEW = 5000  # elements looked at first, for each place in the heaps
_SAMPLE = 32  # rows that give the centre
_NOTHING = np.empty(0, np.int32)


class Exclusions(NamedTuple):
    """Query i leaves out the rows ``indices[starts[i]:stops[i]]``, which are sorted."""

    starts: np.ndarray  # int64
    stops: np.ndarray
    indices: np.ndarray  # int32


class NotFiniteError(ValueError):
    """A query, a row of the corpus or a score is NaN or infinite."""


def exclusions(queries: np.ndarray, rows: np.ndarray, count: int) -> Exclusions:
    """From pairs of a query below `count` and a row below 2^31, in any order."""
    keys = np.sort(queries.astype(np.int64) << 31 | rows.astype(np.int64))
    bounds = np.searchsorted(keys, np.arange(count + 1) << 31)
    return Exclusions(bounds[:-1], bounds[1:], (keys & (1 << 31) - 1).astype(np.int32))


def search(
    queries: np.ndarray, corpus: np.ndarray, k: int, metric: int, exclude: Exclusions | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's best `k` scores in float64, with distances negated, and their rows; padded with -inf and -1."""
    m, kept = len(queries), min(k, len(corpus))
    if exclude is None:
        none = np.zeros(m, np.int64)
        exclude = Exclusions(none, none, _NOTHING)
    if m > _FEW and corpus.nbytes <= _SLAB_BYTES:  # each row is read many times
        corpus = np.ascontiguousarray(corpus)
    batch = max(16 * PANEL, min(_BATCH, _BATCH_BYTES // (8 * corpus.shape[1] + 16 * kept)))
    if 0 < m <= batch and kept == k:
        return _search(queries, corpus, k, metric, exclude)
    scores, indices = _heaps(m, k)
    for at in range(0, m if kept else 0, batch):
        rows = slice(at, at + batch)
        part = Exclusions(exclude.starts[rows], exclude.stops[rows], exclude.indices)
        scores[rows, :kept], indices[rows, :kept] = _search(queries[rows], corpus, kept, metric, part)
    return scores, indices


def smallest(values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The `k` smallest finite values in each row, in order, and their columns."""
    scores, indices = _heaps(len(values), k)
    threads = threads_for(values.size + 200 * scores.size)
    launch(kernel.select, threads, values, -1.0, scores, indices)
    launch(kernel.sort_heaps, threads, scores, indices, len(values))
    return -scores, indices


def _heaps(count: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    scores, indices = np.empty((count, k)), np.empty((count, k), np.int64)
    scores.fill(-math.inf)
    indices.fill(-1)
    return scores, indices


def _widened(x: np.ndarray, metric: int, zeros: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows, lengths = np.empty((len(x), len(zeros))), np.empty(len(x))
    launch(kernel.widen, threads_for(2 * rows.size), x, metric == COSINE, zeros, rows, lengths)
    if not math.isfinite(lengths[0] if len(x) == 1 else lengths.max()):
        raise NotFiniteError
    return rows, lengths


def _search(
    queries: np.ndarray, corpus: np.ndarray, k: int, metric: int, exclude: Exclusions
) -> tuple[np.ndarray, np.ndarray]:
    m, (n, d) = len(queries), corpus.shape
    zeros = np.zeros(-(-d // PAD) * PAD)
    singly = m * n * (4 + d * corpus.itemsize / 24)
    few = m <= _FEW or singly < _SMALL
    threads = threads_for((singly if few else n * (m + 64) * (d + 8) / 32) + m * k * 600)
    # Each part fills heaps of its own, so there are only as many as the threads need.
    group = PANEL if not few else m if corpus.nbytes > BLOCK_BYTES else 1
    tasks = -(-m // group)
    parts = 1 if tasks >= 8 * threads else max(1, min(threads // math.gcd(threads, tasks), n // (8 * k)))
    scores, indices = _heaps(parts * m, k)
    work, failed = np.zeros((threads, len(zeros) + 16)), np.zeros(1, np.int64)
    s = Search(metric, *_widened(queries, metric, zeros), *exclude, scores, indices, zeros, work, failed)
    if few:
        eps = 2.0**-23 if corpus.itemsize == 4 else 2.0**-51
        launch(kernel.scan, threads, s, corpus, parts, group, np.empty(work.shape, corpus.dtype), eps)
    else:
        _screen(s, queries, corpus, parts, threads)
    if failed[0]:
        raise NotFiniteError
    launch(kernel.sort_heaps, threads_for(50 * scores.size), scores, indices, m)
    return (scores, indices) if parts == 1 else (scores[:m].copy(), indices[:m].copy())


def _screen(s: Search, queries: np.ndarray, corpus: np.ndarray, parts: int, threads: int) -> None:
    m, (n, d) = len(queries), corpus.shape
    sample = np.sort(_widened(corpus[:: -(-n // _SAMPLE)], s.metric, s.zeros)[0], axis=0)
    middle = sample[len(sample) // 4 : len(sample) - len(sample) // 4]
    with np.errstate(all="ignore"):
        centre = (middle / len(middle)).sum(axis=0)
        unit = float((middle[-1] - middle[0]).max() or (sample[-1] - sample[0]).max() or 1)
        centre = np.append(centre, np.abs(centre).sum())

    def rounded(in_bytes: bool) -> tuple[Coarse, Coarse]:
        """The queries' copies, and room for a slab's."""
        per_word = 4 if in_bytes else PER_WORD
        width, depth = len(s.zeros) // per_word, -(-d // per_word)
        words, terms = np.zeros((m, width + PAD), np.float32), np.empty((m, 4), np.float32)
        q = Coarse(words, terms, depth, in_bytes, (cosine_error(d) * LENGTH, 0.0), centre, unit)
        launch(round_rows, threads, s, queries, True, q)
        # |q.c - rounded q . rounded c| <= |q's error| |c| + |rounded q| |c's error|, and a rounded q is under 256 long.
        errors = (float(terms[:, SLACK].max()) + 1e-3, 256.1) if in_bytes else q.errors
        words, terms = np.zeros((slab + MR, width), np.float32), np.zeros((slab + MR, 4), np.float32)
        return q, q._replace(words=words, terms=terms, errors=errors)

    # Bytes halve the work on a pair but let more through: too many while the heaps are young, and for some data.
    start, slab = 0, min(n, max(256, _SLAB_BYTES // (4 * len(s.zeros) // PER_WORD + 16)))
    young = _YOUNG * parts * s.scores.shape[1]
    young = young if HAS_BYTES and m >= _MANY and _BYTE_SIZES[0] <= d <= _BYTE_SIZES[1] and 2 * young < n else n
    # A first look at some rows spares most of the entries that a young heap would take and soon drop.
    k = s.scores.shape[1]
    preview, groups = k * (25 + _PREVIEW // (d + 12)), max(MR, min(n, 3 * k + 24))
    panels = np.zeros((threads, (len(s.zeros) + 3 + groups) * PANEL), np.float32)
    misses, (q, c) = np.empty(parts * -(-m // PANEL), np.int64), rounded(False)
    while start < n:
        part = corpus[start : min(start + slab, young if start < young else start * (4 if start > young else 2))]
        launch(round_rows, threads, s, part, False, c)
        if s.failed[0]:
            return
        launch(
            screen,
            threads,
            s,
            corpus,
            (start, len(part), parts, preview * (start == 0 and n > 16 * k * parts), groups),
            q,
            c,
            panels,
            misses,
        )
        start += len(part)
        if start == young < n:
            q, c = rounded(True)
        elif c.in_bytes and start < n and misses.sum() * (_MISS_CYCLES + d) > m * len(part) * d / 40:
            (q, c), young = rounded(False), min(n, 4 * start)
