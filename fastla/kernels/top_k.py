"""The best k rows of a corpus for each query.

A quick estimate with an error bound rules out nearly all pairs. The others are scored in float64 from the original
rows and offered to the query's heap. So the result does not depend on the estimate, nor on how the work is cut.

Higher scores are better (a distance is negated), and of equal scores the lower index is. A heap has its worst entry
first and starts full of minus infinity. The corpus is cut into parts, each with its own heap for each query.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from fastla._runtime.jit import njit
from fastla._runtime.machine import MR, NV, VECTOR_BYTES
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, block, stack
from fastla.kernels.pack import ceil_div, pack
from fastla.kernels.simd import (
    any_lane,
    convert,
    first_lane,
    fma,
    gather,
    iota,
    lanes,
    load,
    load_first,
    maximum,
    minimum,
    prefetch,
    reduce_sum,
    row_pointers,
    splat,
    sqrt,
    store,
    where,
)
from fastla.kernels.simd.coarse import LENGTH, coarse_tile, coarse_value, store_coarse
from fastla.kernels.simd.rows import register_sums

DOT, COSINE, EUCLIDEAN = range(3)
PANEL = NV * VECTOR_BYTES // 4  # queries across a tile
PAD = 2 * VECTOR_BYTES // 8  # float64 rows are padded with zeros to a multiple of this
_ROWS = 64  # in a task that works row by row
_BLOCK = 256  # rows whose estimates are made at once for a single query
_BLOCK_BYTES, _SUMS_BYTES, _TILE_BYTES = 8 * _BLOCK, VECTOR_BYTES * VECTOR_BYTES // 4, 4 * PANEL * (MR + 2)
_HUGE = 1e9  # a row this many units long is not estimated


class Search(NamedTuple):
    """The queries and their heaps."""

    metric: int
    queries: Mat  # float64, padded; of length 1 or 0 for COSINE
    lengths: Ptr  # of the queries as given
    starts: Ptr  # query i leaves out ``excluded[starts[i]:stops[i]]``, which is sorted
    stops: Ptr
    excluded: Ptr
    scores: Mat  # row ``part * queries.rows + i`` is a heap
    indices: Mat
    zeros: Ptr  # a padded row
    work: Mat  # two padded rows for each worker
    failed: Ptr  # set if a row or a score is not finite


class Coarse(NamedTuple):
    """Rounded copies of rows less a centre."""

    words: Mat
    terms: Mat  # float32; see `_round`
    centre: Ptr
    unit: float  # a typical distance from the centre, which keeps the terms inside float32's range
    error: float  # `cosine_error`


@njit
def _load(source: Ptr, stride: int, size: int, centre: Ptr, row: Ptr) -> float:
    """Write ``source - centre`` to the padded `row`, and return its length without overflow or underflow."""
    total = splat(row, 0, 2)
    for d in range(0, size, PAD):
        value = convert(gather(source + d * stride, stride, size - d, total), row) - load(centre + d, 2)
        total = fma(value, value, total)
        store(row + d, value)
    squares = reduce_sum(total)
    if 1e-280 < squares < 1e280:
        return sqrt(squares)
    scale, total = where(squares < 1, 2.0**600, 2.0**-600), splat(row, 0, 2)
    for d in range(0, size, PAD):
        value = load(row + d, 2) * scale
        total = fma(value, value, total)
    return sqrt(reduce_sum(total)) / scale


@njit
def _dot(a: Ptr, b: Ptr, size: int) -> float:
    total = splat(a, 0, 2)
    for d in range(0, size, PAD):
        total = fma(load(a + d, 2), load(b + d, 2), total)
    return reduce_sum(total)


@njit
def _normalise(row: Ptr, size: int, length: float, centre: Ptr) -> float:
    """Set `row` to ``row / length - centre``, where 0 / 0 is 0, and return its new length."""
    boost = where(length < 1e-280, 2.0**600, 1.0)
    scale, total = where(length > 0, 1 / (length * boost), 0.0), splat(row, 0, 2)
    for d in range(0, size, PAD):
        value = load(row + d, 2) * boost * scale - load(centre + d, 2)
        total = fma(value, value, total)
        store(row + d, value)
    return sqrt(reduce_sum(total))


@parallel
def _widen(task: int, worker: int, x: Mat, unit: bool, zeros: Ptr, out: Mat, lengths: Ptr) -> None:
    for i in range(task * _ROWS, minimum(task * _ROWS + _ROWS, x.rows)):
        lengths[i] = _load(x[i], x.cs, x.cols, zeros, out[i])
        if unit:
            _normalise(out[i], x.cols, lengths[i], zeros)


@njit
def widen(team: Ptr, x: Mat, unit: bool, zeros: Ptr, out: Mat, lengths: Ptr) -> None:
    """Copy rows to padded float64 rows, scaled to length 1 if `unit`, and write their lengths."""
    _widen(team, ceil_div(x.rows, _ROWS), x, unit, zeros, out, lengths)


@njit
def _replace(scores: Ptr, indices: Ptr, size: int, score: float, index: int) -> None:
    """Put an entry in the place of a heap's worst."""
    at, child = 0, 1
    while child < size:
        other = minimum(child + 1, size - 1)
        a, b = scores[child], scores[other]
        child = where((b < a) | ((b == a) & (indices[other] > indices[child])), other, child)
        if score < scores[child] or (score == scores[child] and index > indices[child]):
            break
        scores[at], indices[at] = scores[child], indices[child]
        at, child = child, 2 * child + 1
    scores[at], indices[at] = score, index


@njit
def _offer(s: Search, query: int, heap: int, corpus: Mat, index: int, row: Ptr) -> float:
    """Score one pair, whose index is above all in the heap, and return the heap's worst score."""
    low, high, scores = s.starts[query], s.stops[query], s.scores[heap]
    size = high - low
    while size > 1:
        half = size >> 1
        low, size = where(s.excluded[low + half] <= index, low + half, low), size - half
    if size and s.excluded[low] == index:
        return scores[0]
    q = s.queries[query]
    length = _load(corpus[index], corpus.cs, corpus.cols, q if s.metric == EUCLIDEAN else s.zeros, row)
    score = -length if s.metric == EUCLIDEAN else _dot(q, row, corpus.cols)
    if score - score + (length - length) != 0:
        s.failed[0] = 1
    elif s.metric == COSINE and length > 0:
        score = maximum(minimum(score / length, 1.0), -1.0)
    if score > scores[0]:
        _replace(scores, s.indices[heap], s.scores.cols, score, index)
    return scores[0]


@njit
def _estimate(rows: Mat, q: Ptr, shift: float, dots: Ptr, squares: Ptr) -> None:
    """For c = row - shift * q, write q.c and c.c in the rows' own precision. `q` is padded."""
    step, zero = lanes(rows), splat(rows, 0, 1)
    if rows.cs != 1:
        for i in range(0, rows.rows, step):
            store(dots + i, zero)
            store(squares + i, zero)
        for d in range(rows.cols):
            column, here = rows.T[d], q[d]
            for i in range(0, rows.rows, step):
                prefetch(column + (i * rows.rs + 2 * rows.cs))
                c = gather(column + i * rows.rs, rows.rs, rows.rows - i, 1) - shift * here
                store(dots + i, fma(c, here, load(dots + i, 1)))
                store(squares + i, fma(c, c, load(squares + i, 1)))
        return
    first, second, whole = stack(rows, _SUMS_BYTES), stack(rows, _SUMS_BYTES), (rows.cols - 1) // step * step
    for i in range(0, rows.rows, step):
        for lane in range(0, step, 2):
            a, b = row_pointers(rows[minimum(i + lane, rows.rows - 1)], rows.rs, None, maximum(1, rows.rows - i - lane), 2)
            x = load(q + whole, 1)
            u = fma(x, -shift, load_first(a + whole, rows.cols - whole, 1))
            v = fma(x, -shift, load_first(b + whole, rows.cols - whole, 1))
            ux, vx, uu, vv, d = u * x, v * x, u * u, v * v, 0
            while d < whole:
                prefetch(a + (2 * d + 2 * step * rows.rs))
                x = load(q + d, 1)
                u, v = fma(x, -shift, load(a + d, 1)), fma(x, -shift, load(b + d, 1))
                ux, vx, uu, vv, d = fma(u, x, ux), fma(v, x, vx), fma(u, u, uu), fma(v, v, vv), d + step
            store(first + lane * step, ux)
            store(first + (lane + 1) * step, vx)
            store(second + lane * step, uu)
            store(second + (lane + 1) * step, vv)
        store(dots + i, register_sums(first))
        store(squares + i, register_sums(second))


@parallel
def _scan(task: int, worker: int, s: Search, corpus: Mat, parts: int, narrow: Mat, eps: float) -> None:
    part, query, q = task // s.queries.rows, task % s.queries.rows, narrow[worker]
    dots, squares, step = stack(corpus, _BLOCK_BYTES), stack(corpus, _BLOCK_BYTES), lanes(corpus)
    length, euclidean = s.lengths[query], s.metric == EUCLIDEAN
    scale = 1 / length if s.metric == DOT and length > 1e-300 else 1.0
    for d in range(0, corpus.cols, PAD):
        store(q + d, load(s.queries[query] + d, 2) * scale)
    error, worst, last = (corpus.cols + 8) * eps, -np.inf, (part + 1) * corpus.rows // parts
    for top in range(part * corpus.rows // parts, last, _BLOCK):
        rows = block(corpus, top, 0, minimum(_BLOCK, last - top), corpus.cols)
        _estimate(rows, q, 1.0 * euclidean, dots, squares)
        for i in range(0, rows.rows, step):
            size = sqrt(load(squares + i, 1))
            if euclidean:
                best = eps * length - size * (1 - error)
            else:
                best = fma(size, error, load(dots + i, 1)) / (size if s.metric == COSINE else splat(q, 1, 1))
            best = where((size > 1e-15) & (size < np.inf), best, np.inf)  # elsewhere the estimate says nothing
            lane = first_lane(best >= worst * scale)
            while lane < minimum(step, rows.rows - i):
                worst = _offer(s, query, task, corpus, top + i + lane, s.work[worker])
                lane = first_lane((best >= worst * scale) & (iota(best) > lane))


@njit
def scan(team: Ptr, s: Search, corpus: Mat, parts: int, narrow: Mat, eps: float) -> None:
    """Search for a few queries, each on its own. `narrow` has a padded row a worker, in a dtype of precision `eps`."""
    _scan(team, parts * s.queries.rows, s, corpus, parts, narrow, eps)


@parallel
def _round(task: int, worker: int, s: Search, x: Mat, centred: bool, out: Coarse) -> None:
    """With n a row's length in units, its terms are n / LENGTH^2, n * error, -n^2 / 2 (0 for DOT) and n."""
    row, centre = s.work[worker], out.centre if centred else s.zeros
    for i in range(task * _ROWS, minimum(task * _ROWS + _ROWS, x.rows)):
        length = _load(x[i], x.cs, x.cols, s.zeros if s.metric == COSINE else centre, row)
        if length - length != 0:
            s.failed[0] = 1
        if s.metric == COSINE:
            length = _normalise(row, x.cols, length, centre)
        n, scale, terms = length / out.unit, LENGTH / length, out.terms[i]
        known = n < _HUGE and (length == 0 or scale < np.inf)
        scale = where(known and length > 0, scale, 0.0)
        for d in range(0, x.cols, PAD):
            store_coarse(out.words[i], d, load(row + d, 2) * scale)
        terms[3], n = where(known, n, np.inf), where(known, n, 0.0)
        terms[0], terms[1] = n / LENGTH**2, n * out.error
        terms[2] = where(known, where(s.metric == DOT, 0.0, -0.499999 * n * n), np.inf)


@njit
def round_rows(team: Ptr, s: Search, x: Mat, centred: bool, out: Coarse) -> None:
    """Fill the first rows of `out` from `x`."""
    _round(team, ceil_div(x.rows, _ROWS), s, x, centred, out)


@njit
def _bar(s: Search, query: int, worst: float, rounded: Coarse) -> float:
    """What the estimate must pass for a pair to beat `worst`, a little too low so that float32 may hold it.

    With q and c less the centre, |q - c| < T is q.c - |c|^2 / 2 > (|q|^2 - T^2) / 2, and for rows of length 1 a cosine
    of `worst` is a distance of T^2 = 2 - 2 worst. For DOT only c is centred, and q has length 1.
    """
    n, length = np.float64(rounded.terms[query, 3]), s.lengths[query]
    if s.metric != EUCLIDEAN and length == 0 and worst == 0:
        return np.inf
    if s.metric == DOT:
        size = s.queries.cols
        offset = _dot(s.queries[query], rounded.centre, size)
        bar = ((worst - offset) - 1e-15 * size * (abs(worst) + abs(offset))) / length / rounded.unit
        bar -= 1e-6 * abs(bar) + 1e-15 * size * rounded.centre[size] / rounded.unit
    else:
        reach = (worst if s.metric == EUCLIDEAN else sqrt(2 - 2 * worst + 1e-15 * s.queries.cols)) / rounded.unit
        bar = 0.499999 * n * n - 0.500001 * reach * reach
    return minimum(bar, 1e30) - 1e-25 if n < np.inf and bar == bar else -np.inf


@parallel
def _screen(
    task: int, worker: int, s: Search, corpus: Mat, span: tuple[int, ...], q: Coarse, c: Coarse, panels: Mat
) -> None:
    start, count, parts, depth = span
    part, first = task % parts, task // parts * PANEL
    used, heap, panel = minimum(PANEL, s.queries.rows - first), part * s.queries.rows + first, panels[worker]
    pack(block(q.words, first, 0, used, depth), None, PANEL, panel)
    bars = stack(panel, _TILE_BYTES)
    sizes, spill = bars + PANEL, bars + 2 * PANEL
    for lane in range(PANEL):
        bars[lane], sizes[lane] = np.inf, 1
        if lane < used:
            bars[lane] = _bar(s, first + lane, s.scores[heap + lane, 0], q)
            sizes[lane] = 1.0 if s.metric == DOT else minimum(q.terms[first + lane, 3], _HUGE)
    last = (part + 1) * count // parts
    for i in range(part * count // parts, last, MR):
        tile = coarse_tile(depth, row_pointers(c.words[i], c.words.rs, None, MR, MR), 1, panel, PANEL, None, NV)
        terms, size, best = c.terms[i], load(sizes, NV), splat(panel, -np.inf, NV)
        for r in range(MR):
            estimate = fma(fma(coarse_value(tile[r]), terms[4 * r], terms[4 * r + 1]), size, terms[4 * r + 2])
            best = maximum(estimate, best)
            store(spill + r * PANEL, estimate)
        hits = best > load(bars, NV)
        while any_lane(hits):
            lane = first_lane(hits)
            hits, passed = hits & (iota(best) > lane), 0
            for r in range(MR):
                passed |= (spill[r * PANEL + lane] > bars[lane]) << r
            passed &= (1 << minimum(MR, last - i)) - 1
            while passed:
                worst = _offer(s, first + lane, heap + lane, corpus, start + i + trailing_zeros(passed), s.work[worker])
                bars[lane], passed = _bar(s, first + lane, worst, q), passed & (passed - 1)


@njit
def screen(team: Ptr, s: Search, corpus: Mat, span: tuple[int, ...], q: Coarse, c: Coarse, panels: Mat) -> None:
    """Search a slab of the corpus for many queries, whose copies are `q`.

    `span` is the slab's first row, its rows, its parts and the words in a row. `c` holds the slab's copies, and MR
    rows more. The centre is followed by its length. `panels` has room for a packed panel for each worker.
    """
    _screen(team, span[2] * ceil_div(s.queries.rows, PANEL), s, corpus, span, q, c, panels)


@parallel
def _sort(task: int, worker: int, scores: Mat, indices: Mat, count: int, group: int) -> None:
    for i in range(task * group, minimum(task * group + group, count)):
        mine, places = scores[i], indices[i]
        for heap in range(i + count, scores.rows, count):
            for j in range(scores.cols):
                score, index = scores[heap, j], indices[heap, j]
                if score > mine[0] or (score == mine[0] and index < places[0]):
                    _replace(mine, places, scores.cols, score, index)
        for size in range(scores.cols - 1, 0, -1):
            score, index = mine[0], places[0]
            _replace(mine, places, size, mine[size], places[size])
            mine[size], places[size] = score, index


@njit
def sort_heaps(team: Ptr, scores: Mat, indices: Mat, count: int) -> None:
    """Merge each of `count` queries' heaps into its first, and sort that from best to worst."""
    group = ceil_div(1024, scores.cols)
    _sort(team, ceil_div(count, group), scores, indices, count, group)


@parallel
def _select(task: int, worker: int, values: Mat, sign: float, scores: Mat, indices: Mat) -> None:
    for j in range(values.cols):
        if sign * values[task, j] > scores[task, 0]:
            _replace(scores[task], indices[task], scores.cols, sign * values[task, j], j)


@njit
def select(team: Ptr, values: Mat, sign: float, scores: Mat, indices: Mat) -> None:
    """Offer each row of ``sign * values`` to its heap."""
    _select(team, values.rows, values, sign, scores, indices)
