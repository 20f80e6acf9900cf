"""What the hardware can do, measured on fastla's threads: multiply-adds from L1, and reading an array once."""

import functools
import time
from typing import Any

import numpy as np
from numba.core.caching import NullCache

from bench.timing import PAUSE, best_time
from fastla import get_num_threads
from fastla._runtime.jit import njit
from fastla._runtime.machine import MR, NV, VECTOR_BYTES
from fastla._runtime.team import launch, parallel
from fastla.kernels.simd import lanes, load, row_pointers, store
from fastla.kernels.tile import product_tile, store_tile

_DEPTH, _REPEATS, _TASKS = 96, 500, 16  # of a tile; tiles in a task; tasks for each thread
_ROW = 1 << 16  # bytes that a task reads
_TURN = 0.5


@parallel
def _tiles(task: int, worker: int, a: Any, b: Any, out: Any) -> None:
    left, sums = row_pointers(a.ptr, a.rs, None, MR, MR), row_pointers(out[worker], b.cols, None, MR, MR)
    for _ in range(_REPEATS):
        store_tile(sums, 0, product_tile(a.cols, left, a.cs, b.ptr, b.rs, None, NV), None, True)


@parallel
def _rows(task: int, worker: int, x: Any, out: Any) -> None:
    total = load(x[task], 4)
    for j in range(4 * lanes(x), x.cols, 4 * lanes(x)):
        total = total + load(x[task] + j, 4)
    store(out[worker], total)


@njit
def _multiply(team: Any, tasks: int, a: Any, b: Any, out: Any) -> None:
    _tiles(team, tasks, a, b, out)


@njit
def _read(team: Any, x: Any, out: Any) -> None:
    _rows(team, x.rows, x, out)


_multiply._cache = _read._cache = NullCache()  # the cache's key does not cover this file


def _aligned(rows: int, columns: int, dtype: str) -> np.ndarray:
    values = np.ones(rows * columns + 4096, dtype)
    return values[-values.ctypes.data % 4096 // values.itemsize :][: rows * columns].reshape(rows, columns)


def _seconds(kernel: Any, dtype: str, *args: Any) -> float:
    call = functools.partial(launch, kernel, get_num_threads(), *args, _aligned(get_num_threads(), 2048, dtype))
    call()  # compiles
    time.sleep(PAUSE)
    return best_time(call, _TURN)[0]


def flops(dtype: str) -> float:
    """Operations a second, with a fused multiply-add counted as two."""
    width, tasks = NV * VECTOR_BYTES // np.dtype(dtype).itemsize, _TASKS * get_num_threads()
    seconds = _seconds(_multiply, dtype, tasks, _aligned(MR, _DEPTH, dtype), _aligned(_DEPTH, width, dtype))
    return 2 * MR * _DEPTH * width * _REPEATS * tasks / seconds


def bandwidth(size: float) -> float:
    """Bytes a second for an array of this size, which may fit in a cache."""
    x = _aligned(max(1, round(size / _ROW)), _ROW // 4, "float32")
    return x.nbytes / _seconds(_read, "float32", x)
