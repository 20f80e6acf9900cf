"""The best k rows of a corpus for each query.

A quick estimate with an error bound rules out nearly all pairs. The others are scored in float64 from the original
rows and offered to the query's list. So the result does not depend on the estimate, nor on how the work is cut.

Higher scores are better, so a distance is negated. The corpus is cut into parts, each with a list for each query.
"""

from typing import NamedTuple

import numpy as np

from fastla._runtime.jit import njit
from fastla._runtime.machine import VECTOR_BYTES
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr, aligned, block, stack
from fastla.kernels.pack import ceil_div
from fastla.kernels.shortlist import BAR, COUNT, Shortlists, enter
from fastla.kernels.simd import (
    Vec,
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
    reduce_max,
    reduce_min,
    reduce_sum,
    row_pointers,
    splat,
    sqrt,
    store,
    where,
)
from fastla.kernels.simd.rows import register_sums

DOT, COSINE, EUCLIDEAN = range(3)
PAD = 2 * VECTOR_BYTES // 8  # float64 rows are padded with zeros to a multiple of this
ROWS = 64  # in a task that works row by row
_BLOCK = 256  # rows whose estimates are made at once for a single query
_SHARED = (24 << 10) // VECTOR_BYTES  # vectors of rows that stay in L1 for several queries
HALVINGS = 9  # of a range of estimates, to find one that enough rows reach
_BLOCK_BYTES, _SUMS_BYTES = 8 * _BLOCK, VECTOR_BYTES * VECTOR_BYTES // 4


class Search(NamedTuple):
    """The queries and their lists."""

    metric: int
    queries: Mat  # float64, padded; of length 1 or 0 for COSINE
    lengths: Ptr  # of the queries as given
    starts: Ptr  # query i leaves out ``excluded[starts[i]:stops[i]]``, which is sorted
    stops: Ptr
    excluded: Ptr
    lists: Shortlists
    zeros: Ptr  # a padded row
    work: Mat  # a padded row for each worker, and zeros after it
    failed: Ptr  # set if a row or a score is not finite


@njit(inline=True)
def _piece(source: Ptr, stride: int, at: int, size: int, like: Vec) -> Vec:
    """Elements of a row from `at` on, as a vector of the type of `like`; zeros follow its end."""
    whole = stride == 1 and at + PAD <= size
    return convert(load(source + at, like) if whole else gather(source + at * stride, stride, size - at, like), like)


@njit
def load_row(source: Ptr, stride: int, size: int, centre: Ptr, row: Ptr) -> float:
    """Write ``source - centre`` to the padded `row`, and return its length without overflow or underflow."""
    total = splat(row, 0, 2)
    for d in range(0, size, PAD):
        value = _piece(source, stride, d, size, total) - load(centre + d, 2)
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
def row_dot(a: Ptr, b: Ptr, size: int) -> float:
    total = splat(a, 0, 2)
    for d in range(0, size, PAD):
        total = fma(load(a + d, 2), load(b + d, 2), total)
    return reduce_sum(total)


@njit
def normalise(row: Ptr, size: int, length: float, centre: Ptr) -> float:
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
    for i in range(task * ROWS, minimum(task * ROWS + ROWS, x.rows)):
        lengths[i] = load_row(x[i], x.cs, x.cols, zeros, out[i])
        if unit:
            normalise(out[i], x.cols, lengths[i], zeros)


@njit
def widen(team: Ptr, x: Mat, unit: bool, zeros: Ptr, out: Mat, lengths: Ptr) -> None:
    """Copy rows to padded float64 rows, scaled to length 1 if `unit`, and write their lengths."""
    _widen(team, ceil_div(x.rows, ROWS), x, unit, zeros, out, lengths)


@njit(inline=True)
def offer(s: Search, query: int, own: int, corpus: Mat, index: int, worker: int) -> bool:
    """Score one pair for the list `own`, and say whether it was taken."""
    low, high, row = s.starts[query], s.stops[query], s.work[worker]
    size = high - low
    while size > 1:
        half = size >> 1
        low, size = where(s.excluded[low + half] <= index, low + half, low), size - half
    if size and s.excluded[low] == index:
        return False
    q, c, stride, size = s.queries[query], corpus[index], corpus.cs, corpus.cols
    centre = q if s.metric == EUCLIDEAN else s.zeros
    products = squares = splat(q, 0, 2)
    d = 0
    while d < size:
        value = _piece(c, stride, d, size, squares)
        products, value = fma(value, load(q + d, 2), products), value - load(centre + d, 2)
        squares, d = fma(value, value, squares), d + PAD
    score, length = reduce_sum(products), 0.0
    if s.metric != DOT:
        length = reduce_sum(squares)
        length = sqrt(length) if 1e-280 < length < 1e280 else load_row(c, stride, size, centre, row)
        score = -length if s.metric == EUCLIDEAN else score
    if score - score + (length - length) != 0:
        s.failed[0] = 1
        return False
    if s.metric == COSINE and length > 0:
        score = maximum(minimum(score / length, 1.0), -1.0)
    return enter(s.lists, own, score, -np.float64(index), worker)


@njit
def _estimate(rows: Mat, q: Ptr, shift: float, dots: Ptr, squares: Ptr) -> None:
    """For c = row - shift * q, write q.c and c.c in the rows' own precision. `q` is padded."""
    step = lanes(rows)
    if rows.cs != 1:
        for i in range(0, rows.rows, 2 * step):
            products = lengths = splat(rows, 0, 2)
            for d in range(rows.cols):
                column = rows[i] + d * rows.cs
                prefetch(column + 4 * step)
                prefetch(column + 5 * step)
                c = fma(-shift, splat(q, q[d], 2), gather(column, rows.rs, rows.rows - i, 2))
                products, lengths = fma(c, q[d], products), fma(c, c, lengths)
            store(dots + i, products)
            store(squares + i, lengths)
        return
    first, second, whole = stack(rows, _SUMS_BYTES), stack(rows, _SUMS_BYTES), (rows.cols - 1) // step * step
    for i in range(0, rows.rows, step):
        for lane in range(0, step, 2):
            a, b = row_pointers(
                rows[minimum(i + lane, rows.rows - 1)], rows.rs, None, maximum(1, rows.rows - i - lane), 2
            )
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


@njit
def _floor(values: Ptr, count: int, wanted: int) -> float:
    """A value that `wanted` of these exceed, or minus infinity. The last vector is filled up with that."""
    low, high, floor = splat(values, np.inf, 1), splat(values, -np.inf, 1), convert(-np.inf, values)
    for i in range(0, count, lanes(values)):
        value = load(values + i, 1)
        low, high = minimum(where(value > -np.inf, value, low), low), maximum(value, high)
    bottom, top = reduce_min(low), reduce_max(high)
    for _ in range(HALVINGS):
        middle, above = convert(0.5 * (bottom + top), values), splat(values, 0, 1)
        for i in range(0, count, lanes(values)):
            above = where(load(values + i, 1) > middle, above + 1, above)
        enough = reduce_sum(above) >= wanted
        bottom, top, floor = where(enough, middle, bottom), where(enough, top, middle), where(enough, middle, floor)
    return floor


@njit
def _scan_block(
    s: Search, query: int, own: int, corpus: Mat, top: int, rows: Mat, q: Ptr, eps: float, worker: int
) -> None:
    """Offer to the list `own` those of `rows`, which start at `top`, that might enter it."""
    upper, lower, step = stack(corpus, _BLOCK_BYTES), stack(corpus, _BLOCK_BYTES), lanes(corpus)
    length, euclidean, state = s.lengths[query], s.metric == EUCLIDEAN, s.lists.state[own]
    error, scale = (corpus.cols + 8) * eps, 1 / length if s.metric == DOT and length > 1e-300 else 1.0
    for d in range(0, corpus.cols, PAD):
        store(q + d, load(s.queries[query] + d, 2) * scale)
    _estimate(rows, q, 1.0 * euclidean, upper, lower)
    for i in range(0, rows.rows, step):
        size, guess = sqrt(load(lower + i, 1)), load(upper + i, 1)
        slack = size * error
        if euclidean:
            guess, slack = -size, slack + eps * length
        elif s.metric == COSINE:
            guess, slack = guess / size, splat(q, error, 1)
        known = (size > 1e-15) & (size < np.inf) & (iota(size) < rows.rows - i)  # elsewhere the estimate says nothing
        store(upper + i, where(known, guess + slack, np.inf))
        store(lower + i, where(known, guess - slack, -np.inf))
    # An empty list would take most of the first rows, and soon drop them.
    floor, wanted = -np.inf, s.lists.k + s.stops[query] - s.starts[query]
    if state[COUNT] == 0 and s.lists.k and 2 * wanted < rows.rows:
        floor = _floor(lower, rows.rows, wanted)
    for i in range(0, rows.rows, step):
        best, lane = load(upper + i, 1), -1
        while True:
            worst = where(state[BAR] == 0 and length == 0 and not euclidean, np.inf, state[BAR])  # all scores are 0
            lane = first_lane((best >= maximum(floor, worst * scale)) & (iota(best) > lane))
            if lane >= minimum(step, rows.rows - i):
                break
            offer(s, query, own, corpus, top + i + lane, worker)


@parallel
def _scan(task: int, worker: int, s: Search, corpus: Mat, parts: int, group: int, narrow: Mat, eps: float) -> None:
    part, first, count = task % parts, task // parts * group, s.queries.rows
    shared = corpus.cs == 1 and group > 1 and corpus.rows > 4 * _BLOCK
    height = minimum(_BLOCK, ceil_div(_SHARED, corpus.cols) * lanes(corpus)) if shared else _BLOCK
    last = (part + 1) * corpus.rows // parts
    for top in range(part * corpus.rows // parts, last, height):
        rows = block(corpus, top, 0, minimum(height, last - top), corpus.cols)
        for query in range(first, minimum(first + group, count)):
            _scan_block(s, query, part * count + query, corpus, top, rows, aligned(narrow[worker]), eps, worker)


@njit
def scan(team: Ptr, s: Search, corpus: Mat, parts: int, group: int, narrow: Mat, eps: float) -> None:
    """Search for a few queries, a `group` of which take turns at each block of rows while it is in cache.

    `narrow` has a padded row and a cache line for each worker, in a dtype of precision `eps`.
    """
    _scan(team, parts * ceil_div(s.queries.rows, group), s, corpus, parts, group, narrow, eps)
