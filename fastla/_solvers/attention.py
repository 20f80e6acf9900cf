"""Plans for attention. How the work is cut depends on the shapes alone, so the thread count changes no bit."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastla._runtime.machine import NV, PANEL_BYTES, VECTOR_BYTES
from fastla._runtime.team import launch, threads_for
from fastla._solvers.products import workspace
from fastla.kernels.attention.backward import HEIGHT, backward, backward_workspace_size
from fastla.kernels.attention.blocks import Problem
from fastla.kernels.attention.decode import SHARE, decode, decode_workspace_size, merge
from fastla.kernels.attention.forward import attend, forward_workspace_size, padded_width, weigh

_TASKS = 128  # enough to share among many cores
_TALL = 256  # rows in a task, among which the reading of the keys is shared
_CHUNK = 4 * HEIGHT  # the fewest rows or keys that repay a task of their own
_LONGEST = 16 * _CHUNK  # the most, so that a task ends soon
_SHARED_CYCLES = 60_000  # of a forward pass whose gradients repay two tasks
_LAUNCH_CYCLES = 5e8  # work for one thread between two looks for Ctrl-C


def _reach(p: Problem, queries: int) -> int:
    """At most how many keys this many neighbouring queries see."""
    return max(0, min(len(p.k), p.high - p.low + queries))


def _cycles(p: Problem, rows: int, keys: int) -> float:
    """Roughly the time of the forward pass over a block of scores."""
    return (rows + 4) * (keys + 16) * (p.q.shape[1] + p.v.shape[1] + 24) * p.q.itemsize / (2 * VECTOR_BYTES)


def _width(p: Problem) -> int:
    return padded_width(max(p.q.shape[1], p.v.shape[1]), p.q.itemsize)


def _run(
    kernel: Callable[..., Any], tasks: int, cycles: float, space: int, p: Problem, cut: tuple[int, ...], *args: Any
) -> None:
    """Run tasks that take `cycles` each and need `space` elements of scratch."""
    threads = min(tasks, threads_for(tasks * cycles))
    scratch = workspace(threads, space, p.q.dtype)
    step = threads * math.ceil(_LAUNCH_CYCLES / cycles)
    for first in range(0, tasks, step):
        launch(kernel, threads, min(step, tasks - first), p, (first, *cut), *args, scratch)


def attention_forward(p: Problem, items: int, repeatable: bool) -> tuple[np.ndarray, np.ndarray]:
    """The output and the statistics, a row a query. No size of the problem is zero.

    If `repeatable`, the scores are rounded exactly as `attention_weights` and `attention_gradients` will round them.
    """
    rows, size, ld = p.group * len(p.q), p.q.itemsize, _width(p)
    contiguous = size in p.k.strides and size in p.v.strides
    if rows <= NV * VECTOR_BYTES // (2 * size) and contiguous and not repeatable:
        keys = min(len(p.k), len(p.q) + p.high) - max(p.low, 0)
        kernel, height, splits, space = decode, rows, max(1, -(-keys // SHARE)), decode_workspace_size(rows, ld)
    else:
        unit = PANEL_BYTES // size
        height = min(_TALL, -(-rows * min(items, _TASKS) // (_TASKS * unit)) * unit)
        keys = _reach(p, -(-height // p.group))
        splits = max(1, min(_TASKS // (2 * items * -(-rows // height)), keys // (2 * _CHUNK)))
        kernel, space = attend, forward_workspace_size(height, ld, size)
    out, stats = np.empty((items * rows, p.v.shape[1]), p.q.dtype), np.empty((items * rows, 2), p.q.dtype)
    parts = (out, stats) if splits == 1 else [np.empty((splits * len(x), x.shape[1]), x.dtype) for x in (out, stats)]
    tasks, cycles = items * -(-rows // height) * splits, _cycles(p, min(rows, height), max(keys, 0) // splits)
    _run(kernel, tasks, cycles, space, p, (items, height, splits, ld), *parts)
    if splits > 1:
        launch(merge, threads_for(parts[0].size), *parts, out, stats)
    return out, stats


def attention_weights(p: Problem, items: int, stats: np.ndarray) -> np.ndarray:
    """The softmax of the scores, a row a query."""
    weights, size, ld = np.zeros((len(stats), len(p.k)), p.q.dtype), p.q.itemsize, _width(p)
    threads = threads_for(_cycles(p, *weights.shape))
    scratch = np.empty((threads, forward_workspace_size(PANEL_BYTES // size, ld, size)), p.q.dtype)
    launch(weigh, threads, items, p, ld, stats, weights, scratch)
    return weights


def attention_gradients(
    p: Problem, items: int, grad: np.ndarray, out: np.ndarray, stats: np.ndarray
) -> list[np.ndarray]:
    """dQ, dK and dV, a row a query or key of each item. The three arguments are C-ordered, a row a query."""
    rows, keys, ld = p.group * len(p.q), len(p.k), _width(p)
    wanted, (short, long) = -(-_TASKS // (2 * items)), sorted((rows, keys))
    side = max(1, min(wanted, short // _CHUNK), short // _LONGEST)
    sets = max(1, min(wanted // side, long // (side * _CHUNK), long // short))
    row_sets, key_sets = (sets, 1) if rows > keys else (1, sets)
    if sets == 1 and items * side in (1, 3, 5) and _cycles(p, rows, keys) > _SHARED_CYCLES:  # these share out badly
        row_sets = sets = min(-(-rows * p.q.itemsize // PANEL_BYTES), 2 if rows < _CHUNK or items * side > 1 else 4)
    shapes = (key_sets * items * rows, p.q.shape[1]), *((row_sets * items * keys, x.shape[1]) for x in (p.k, p.v))
    # One allocation: the C library returns three middling ones to the system, and their pages fault in at every call.
    ends = [0, *itertools.accumulate(map(math.prod, shapes))]
    whole = np.empty(ends[-1], p.q.dtype)
    grads = tuple([whole[ends[i] : ends[i + 1]].reshape(shape) for i, shape in enumerate(shapes)])
    cycles = 2.5 * _cycles(p, rows // (side * row_sets), min(keys // (side * key_sets), _reach(p, HEIGHT)))
    space = backward_workspace_size(ld, p.q.itemsize)
    for round_number in range(side):
        cut = items, side, row_sets, key_sets, ld, round_number
        _run(backward, items * side * sets, cycles, space, p, cut, (grad, out, stats), grads)
    return list(map(_total, grads, (key_sets, row_sets, row_sets)))


def _total(copies: np.ndarray, count: int) -> np.ndarray:
    """The sum of the matrices that lie one under another."""
    if count == 1:
        return copies
    with np.errstate(all="ignore"):
        return functools.reduce(np.add, copies.reshape(count, -1, copies.shape[1]))
