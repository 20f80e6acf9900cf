"""Plans for exact top-k searches in checked float32 or float64 matrices."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from fastla._runtime.machine import BLOCK_BYTES, MR
from fastla._runtime.team import launch, threads_for
from fastla._solvers.shortlist import Pairs, Pass, best, count_within, within
from fastla._solvers.sources import row_major
from fastla.kernels import top_k as kernel
from fastla.kernels.screen import PANEL, SAMPLE, SLACK, Coarse, find_centre, round_rows, screen
from fastla.kernels.shortlist import Shortlists
from fastla.kernels.simd.coarse import HAS_BYTES, LENGTH, PER_WORD, cosine_error
from fastla.kernels.top_k import COSINE, DOT, EUCLIDEAN, PAD, Search

METRICS = {"cosine": COSINE, "dot": DOT, "euclidean": EUCLIDEAN}
_FEW = 12  # up to this many queries do not repay rounding the corpus
_SMALL = 250_000  # nor do this many cycles of work, or more for long rows
_SLAB_BYTES = 4 << 20  # rounded rows that all workers read, from the last level of cache
_BATCH = 8192  # queries at a time
_BATCH_BYTES = 32 << 20
_MANY = 96  # queries that repay rounding to bytes
_BYTE_SIZES = 16, 512  # of rows for which bytes are tried
_YOUNG = 300  # rows for each place in the lists before bytes are tried
_MISS_CYCLES = 200  # to score a pair in float64, beside a cycle for each element
_PREVIEW = 10_000  # elements looked at first, for each place in the lists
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
    if len(queries) > _FEW and corpus.nbytes <= _SLAB_BYTES:  # each row is read many times
        corpus = row_major(corpus)
    plan = partial(_plan, queries, corpus, min(k, len(corpus)), metric, exclude)
    return best(plan, len(queries), len(corpus), k, _batch(corpus))


def search_within(queries: np.ndarray, corpus: np.ndarray, radii: np.ndarray, ordered: bool) -> Pairs:
    """The rows within a Euclidean distance of each query; see `shortlist.within`."""
    return within(partial(_plan, queries, corpus, 1, EUCLIDEAN, None), radii, ordered, _batch(corpus))


def share_within(queries: np.ndarray, corpus: np.ndarray, radii: np.ndarray) -> float:
    """The share of all pairs that `search_within` would find for a few queries."""
    counts = count_within(_plan(queries, corpus, 1, EUCLIDEAN, None, slice(None)), radii)
    return int(counts.sum()) / len(queries) / len(corpus)


def _batch(corpus: np.ndarray) -> int:
    return max(16 * PANEL, min(_BATCH, _BATCH_BYTES // (8 * corpus.shape[1])))


def _widened(x: np.ndarray, metric: int, zeros: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows, lengths = np.empty((len(x), len(zeros))), np.empty(len(x))
    launch(kernel.widen, threads_for(2 * rows.size), x, metric == COSINE, zeros, rows, lengths)
    if not math.isfinite(lengths[0] if len(x) == 1 else lengths.max()):
        raise NotFiniteError
    return rows, lengths


def _plan(
    queries: np.ndarray, corpus: np.ndarray, k: int, metric: int, exclude: Exclusions | None, rows: slice
) -> Pass:
    queries = queries[rows]
    m, (n, d) = len(queries), corpus.shape
    zeros = np.zeros(-(-d // PAD) * PAD)
    singly = m * n * (6 + d * corpus.itemsize / (12 if m == 1 else 24))
    few = m <= _FEW or singly < _SMALL * (1 + d / 200)
    estimating = singly if few else n * (m + 64) * (d + 8) / 32
    threads = threads_for(estimating + m * k * 600)
    # Each part fills lists of its own, so there are only as many as the threads need and the estimates repay.
    group = PANEL if not few else m if corpus.nbytes > BLOCK_BYTES else -(-m // threads)
    tasks, most = -(-m // group), min(n // (4 * max(k, 1)), threads_for(estimating if few else estimating / 2))
    parts = 1 if tasks >= 8 * threads else max(1, min(threads // math.gcd(threads, tasks), most))
    threads = min(threads, tasks) if most < 2 else threads
    if exclude is None:
        starts = stops = np.zeros(m, np.int64)
    else:
        starts, stops = exclude.starts[rows], exclude.stops[rows]
    excluded = _NOTHING if exclude is None else exclude.indices

    def run(lists: Shortlists) -> None:
        work, failed = np.zeros((threads, len(zeros) + 16)), np.zeros(1, np.int64)
        s = Search(metric, *_widened(queries, metric, zeros), starts, stops, excluded, lists, zeros, work, failed)
        if few:
            eps = 2.0**-23 if corpus.itemsize == 4 else 2.0**-51
            launch(kernel.scan, threads, s, corpus, parts, group, np.empty(work.shape, corpus.dtype), eps)
        else:
            _screen(s, queries, corpus, parts, threads)
        if failed[0]:
            raise NotFiniteError

    return Pass(parts, threads, run)


def _screen(s: Search, queries: np.ndarray, corpus: np.ndarray, parts: int, threads: int) -> None:
    m, (n, d) = len(queries), corpus.shape
    centre = np.empty(len(s.zeros) + 1)
    unit = launch(find_centre, 1, _widened(corpus[:: -(-n // SAMPLE)], s.metric, s.zeros)[0], centre)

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

    # Bytes halve the work on a pair but let more through: too many while the lists are young, and for some data.
    k = s.lists.k
    start, slab = 0, min(n, max(256, 16 * k, _SLAB_BYTES // (4 * len(s.zeros) // PER_WORD + 16)))
    young = _YOUNG * parts * max(k, 1)
    young = young if HAS_BYTES and m >= _MANY and _BYTE_SIZES[0] <= d <= _BYTE_SIZES[1] and 2 * young < n else n
    # A first look at some rows spares most of the entries that a young list would take and soon drop.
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
            (start, len(part), parts, preview * (start == 0 and n > 4 * k * parts), groups),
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
