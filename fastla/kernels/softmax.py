"""The softmax of class scores: as probabilities, and inside the multinomial loss and its Hessian."""

import math

from fastla._runtime.jit import njit
from fastla._runtime.team import parallel
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.pack import ceil_div
from fastla.kernels.simd import (
    Vec,
    exp,
    fma,
    lanes,
    load_first,
    maximum,
    minimum,
    reduce_sum,
    splat,
    store_first,
    where,
)

SPAN = 2048  # the samples in a task of the loss


@njit(inline=True)
def log1p_unit(e: Vec) -> Vec:
    """log(1 + e) = 2 atanh(s) with s = e / (2 + e), for e from 0 to 1."""
    s = e / (e + 2)
    square, series = s * s, splat(e, 0, e)
    for k in range(16):
        series = fma(series, square, 2 / (31 - 2 * k))
    return s * series


@njit(inline=True)
def _log1p(e: Vec, most: int) -> Vec:
    """For e from 0 to `most`, by halving 1 + e."""
    whole = splat(e, 0, e)
    while most > 1:
        e, whole, most = where(e > 1, (e - 1) * 0.5, e), where(e > 1, whole + math.log(2), whole), most // 2
    return whole + log1p_unit(e)


@parallel
def _probabilities(task: int, worker: int, z: Mat, height: int, logs: bool, scratch: Mat) -> None:
    top, k, step = task * height, z.cols, lanes(z)
    count, cells, odds = minimum(height, z.rows - top), z[top], scratch[worker]
    others = odds + height * k
    for i in range(count):
        row, lead = cells + i * k, i * k
        best = row[0]
        for j in range(1, k):
            best, lead = maximum(row[j], best), where(row[j] > best, i * k + j, lead)
        for j in range(k):
            odds[i * k + j] = row[j] = where(row[j] == best, 0.0, row[j] - best)
        odds[lead] = -math.inf  # the others are summed apart, so that the logarithm of nearly 1 keeps its digits
    for at in range(0, count * k, step):
        left = count * k - at
        store_first(odds + at, exp(load_first(odds + at, left, 1)), left)
    for i in range(count):
        total = 0.0
        for j in range(i * k, i * k + k):
            total += odds[j]
        others[i] = total
    for i in range(0, count, step):
        rest = load_first(others + i, count - i, 1)
        store_first(others + i, _log1p(rest, k - 1) if logs else 1 / (rest + 1), count - i)
    for i in range(count):
        for j in range(i * k, i * k + k):
            cells[j] = cells[j] - others[i] if logs else where(cells[j] == 0, others[i], odds[j] * others[i])


@njit
def probabilities(team: Ptr, z: Mat, height: int, logs: bool, scratch: Mat) -> None:
    """Turn each row of the C-ordered `z` into its softmax, or its `logs`. Scratch is `height` rows one entry longer."""
    _probabilities(team, ceil_div(z.rows, height), z, height, logs, scratch)


@parallel
def _loss(task: int, worker: int, z: Mat, labels: Ptr, w: Ptr, r: Mat, losses: Ptr) -> None:
    loss = zero = splat(w, 0, 1)
    for i in range(task * SPAN, minimum(task * SPAN + SPAN, z.cols), lanes(w)):
        used = z.cols - i
        label, weight, best = load_first(labels + i, used, 1), load_first(w + i, used, 1), load_first(z[0] + i, used, 1)
        for c in range(1, z.rows):
            best = maximum(load_first(z[c] + i, used, 1), best)
        # The other classes are summed apart, as 1 - p has no digits where a row's own class is nearly certain.
        own = others = behind = zero
        for c in range(z.rows):
            gap = load_first(z[c] + i, used, 1) - best
            odds = exp(gap)
            own, behind = where(label == c, odds, own), where(label == c, gap, behind)
            others += where(label == c, zero, odds)
            store_first(z[c] + i, odds, used)
        share = 1 / (own + others)
        loss = fma(weight, _log1p(others + (own - 1), z.rows - 1) - behind, loss)
        for c in range(z.rows):
            p = load_first(z[c] + i, used, 1) * share
            store_first(z[c] + i, p, used)
            store_first(r[c] + i, weight * where(label == c, others * share, -p), used)
    losses[task] = reduce_sum(loss)


@njit
def multinomial_loss(team: Ptr, z: Mat, labels: Ptr, w: Ptr, r: Mat, losses: Ptr) -> None:
    """Turn the scores `z`, a row a class, into probabilities, and set `r` to minus the slope of the weighted loss.

    Everything is float64, `labels` too. `losses` gets the loss of each `SPAN` samples.
    """
    _loss(team, ceil_div(z.cols, SPAN), z, labels, w, r, losses)


@parallel
def _curve(task: int, worker: int, z: Mat, p: Mat, w: Ptr) -> None:
    for i in range(task * SPAN, minimum(task * SPAN + SPAN, z.cols), lanes(w)):
        used, mean = z.cols - i, splat(w, 0, 1)
        for c in range(z.rows):
            mean = fma(load_first(z[c] + i, used, 1), load_first(p[c] + i, used, 1), mean)
        for c in range(z.rows):
            scale = load_first(p[c] + i, used, 1) * load_first(w + i, used, 1)
            store_first(z[c] + i, (load_first(z[c] + i, used, 1) - mean) * scale, used)


@njit
def times_curvature(team: Ptr, z: Mat, p: Mat, w: Ptr) -> None:
    """Multiply each column of `z` by ``w (diag(p) - p p')``, the Hessian of `multinomial_loss` in its scores."""
    _curve(team, ceil_div(z.cols, SPAN), z, p, w)
