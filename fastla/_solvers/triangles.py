"""The triangular factors of QR, by LAPACK."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np
from numba.extending import get_cython_function_address
from scipy.linalg import bandwidth, lapack

from fastla._checks import FLOAT64
from fastla._runtime.blas import single_blas_thread

_SMALL_ORDER = 32  # up to here zeros in a matrix are not worth looking for
THREADED_ORDER = 1000  # below this order LAPACK gains less from threads than their spinning costs


def lapack_threads(order: int) -> contextlib.AbstractContextManager[None]:
    """The context in which to factorise a matrix of this order."""
    return single_blas_thread() if order < THREADED_ORDER else contextlib.nullcontext()


def stacked_triangle(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """`triangle` of the blocks, one above another. They stay as they are, and the zeros of two of them save work."""
    q, height = blocks[0].shape[1], sum(map(len, blocks))
    pays = _SMALL_ORDER < q <= height <= 4 * q  # below many rows, the plain routine is as quick and frees the GIL
    upper = [len(b) if pays and 0 < len(b) <= q and not bandwidth(b)[0] else 0 for b in blocks]
    if not any(upper):
        return triangle(np.concatenate(blocks, out=np.empty((height, q), order="F")))
    *others, longest = np.argsort(upper, kind="stable")
    top, rest = np.zeros((q, q), order="F"), np.empty((height - upper[longest], q), order="F")
    top[: upper[longest]] = blocks[longest]
    if len(rest) == 0:
        return top
    np.concatenate([blocks[i] for i in others], out=rest)
    with lapack_threads(q):
        return lapack.dtpqrt(upper[others[-1]], 16 if q < THREADED_ORDER else 32, top, rest, True, True)[0]


def triangle(a: np.ndarray) -> np.ndarray:
    """The R of the QR factorisation of the float64 matrix `a`, which may be overwritten."""
    order = min(a.shape)
    if order == 0:
        return a[:0]
    a, block = np.require(a, FLOAT64, ["F", "A", "W"]), min(32 if order < 400 else 64, order)
    scratch = np.empty((2, block * a.shape[1]))
    m, n, nb, info = (ctypes.byref(ctypes.c_int(value)) for value in (*a.shape, block, 0))
    with lapack_threads(order):
        _dgeqrt()(m, n, nb, a.ctypes.data, m, scratch[0].ctypes.data, nb, scratch[1].ctypes.data, info)
    return np.tril(a[:order].T).T


@functools.cache
def _dgeqrt() -> Callable[..., None]:
    """SciPy's, through ctypes, since its Python wrapper holds the GIL."""
    address = get_cython_function_address("scipy.linalg.cython_lapack", "dgeqrt")
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 9)(address)
