"""The public kernels: they check NumPy arrays, allocate, and call the private ones on the calling thread.

Each is a Python function that Numba can also compile into its caller.
"""

import math
from typing import Any

import numpy as np
from numba import typeof, types
from numba.extending import overload, register_jitable

from fastla._runtime.jit import announce, call_kernel, njit
from fastla._runtime.machine import LINE_BYTES, PANEL_BYTES
from fastla._runtime.team import SOLO
from fastla._runtime.views import Mat, Ptr, mat
from fastla.kernels.coordinates import COEF, PENALTY, ROWS, SLOPE, SQUARE, Terms, best_coefficient, set_coefficient
from fastla.kernels.gram import Rows, gram_workspace_size, mirror, partial_grams
from fastla.kernels.kernel_matrix import fill_kernel_matrix
from fastla.kernels.panel import Dense, Formula, Panels
from fastla.kernels.panel.formula import EXP, PLAIN, SQUARED
from fastla.kernels.product import multiply_tiles, workspace_size
from fastla.kernels.updates import PAD, extend, solve_lower, solve_upper

_EPSILON = np.finfo(np.float64).eps
_jitable = register_jitable(fastmath=False)  # a caller's fast-math would drop the checks for NaN
_workspace_size, _gram_workspace_size = _jitable(workspace_size), _jitable(gram_workspace_size)


def _require_types(matrices: Any, vectors: Any) -> None:
    for ndim, kinds in (2, matrices), (1, vectors):
        for kind in kinds:
            if not (isinstance(kind, types.Array) and kind.ndim == ndim and isinstance(kind.dtype, types.Float)):
                raise TypeError(f"Expected a {ndim}-D array of float32 or float64; got {kind}.")
            if kind.dtype.bitwidth < 32 or kind.dtype != matrices[0].dtype:
                raise TypeError(f"The arrays must be all float32 or all float64; got {matrices[0]} and {kind}.")


def _require_floats(matrices: tuple[Any, ...], vectors: tuple[Any, ...]) -> None:
    """Refuse other dimensions and dtypes; in compiled code, while compiling."""
    _require_types(list(map(typeof, matrices)), list(map(typeof, vectors)))


@overload(_require_floats, strict=False)
def _require_floats_compiled(matrices: Any, vectors: Any) -> Any:
    _require_types(matrices, vectors)
    return lambda matrices, vectors: None


@_jitable
def _readable(x: np.ndarray, contiguous_rows: bool) -> np.ndarray:
    """`x`, or a copy if a `Mat` cannot express its strides or its rows are not as asked."""
    down, along = x.strides
    if down % x.itemsize or along % x.itemsize or (contiguous_rows and along != x.itemsize):
        return x.copy()
    return x


@_jitable
def _padded(size: int) -> int:
    """The length of a row for the loops of `updates`."""
    return (size // PAD + 2) * PAD


@_jitable
def matrix_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return ``a @ b``.

    Parameters
    ----------
    a : ndarray of shape (m, k)
    b : ndarray of shape (k, n)

    Returns
    -------
    ndarray of shape (m, n)
    """
    _require_floats((a, b), ())
    (m, k), n = a.shape, b.shape[1]
    if b.shape[0] != k:
        raise ValueError("b must have a row for each column of a.")
    if m == 0 or k == 0 or n == 0:
        return np.zeros((m, n), a.dtype)
    out, scratch = np.empty((m, n), a.dtype), np.empty(_workspace_size(n, k, a.itemsize), a.dtype)
    call_kernel(multiply_tiles, (_readable(a, False), _readable(b, False), False, out, False, scratch, None, (0, 0)))
    return out


@_jitable
def gram_matrix(x: np.ndarray) -> np.ndarray:
    """Return ``x.T @ x``, exactly symmetric, for half the work of a product.

    Parameters
    ----------
    x : ndarray of shape (n, p)

    Returns
    -------
    ndarray of shape (p, p)
    """
    _require_floats((x,), ())
    n, p = x.shape
    out = np.zeros((p, p), x.dtype)
    if n and p:
        rows = Rows(
            _readable(x, False), np.empty((0, 0)), np.zeros(p), np.empty(0, np.int64), np.empty(0), False, False
        )
        scratch = np.empty((1, _gram_workspace_size(n, p, x.itemsize)), x.dtype)
        call_kernel(partial_grams, (SOLO, rows, 0, n, n, out, scratch))
        call_kernel(mirror, (SOLO, out))
    return out


@_jitable
def _radial(x: np.ndarray, y: np.ndarray, finish: int, gamma: float) -> np.ndarray:
    """A function of the squared distances, which are summed from differences."""
    (m, depth), n = x.shape, y.shape[0]
    if y.shape[1] != depth or depth == 0:
        raise ValueError("x and y must have the same number of columns, and at least one.")
    out, width = np.empty((m, n), x.dtype), PANEL_BYTES // x.itemsize
    if m and n:
        formula, norms = Formula(SQUARED, finish, gamma, 0.0, 1, True, 0.0, 0.0), np.zeros(max(m, n), x.dtype)
        left, right = Dense(_readable(x, True), norms), Dense(_readable(y, True), norms)
        floats = np.empty((1, width * (depth + 1) + LINE_BYTES), x.dtype)
        panels = Panels(floats, np.empty((1, width), np.int64), np.empty((1, 0), np.int32))
        call_kernel(fill_kernel_matrix, (SOLO, formula, left, right, np.arange(len(norms)), n, False, out, panels))
    return out


@_jitable
def squared_distances(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return ``|x[i] - y[j]|^2`` for all rows. It is summed from differences, so nothing cancels.

    Parameters
    ----------
    x : ndarray of shape (m, p)
    y : ndarray of shape (n, p)

    Returns
    -------
    ndarray of shape (m, n)
    """
    _require_floats((x, y), ())
    return _radial(x, y, PLAIN, 1.0)


@_jitable
def rbf_block(x: np.ndarray, y: np.ndarray, gamma: float) -> np.ndarray:
    """Return ``exp(-gamma |x[i] - y[j]|^2)`` for all rows.

    Parameters
    ----------
    x : ndarray of shape (m, p)
    y : ndarray of shape (n, p)
    gamma : float
        From 1e-30 to 1e30 for float32, and from 1e-300 to 1e300 for float64. There, a squared distance that
        overflows or underflows does not change the answer.

    Returns
    -------
    ndarray of shape (m, n)
    """
    _require_floats((x, y), ())
    low, high = (1e-30, 1e30) if x.itemsize == 4 else (1e-300, 1e300)
    if not low <= float(gamma) <= high:
        raise ValueError("gamma must be from 1e-30 to 1e30 for float32, and from 1e-300 to 1e300 for float64.")
    return _radial(x, y, EXP, np.float64(gamma))


@njit
def _solve(a: Mat, columns: Mat, r: Mat, diagonal: Ptr, v: Ptr) -> bool:
    n = a.rows
    for i in range(n):
        for j in range(i + 1):
            columns[i, j] = a[i, j]
    if extend(r, diagonal, 0, columns, n * _EPSILON) < n:
        return False
    solve_lower(r, diagonal, n, v)
    solve_upper(r, diagonal, n, v)
    return True


@_jitable
def cholesky_solve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Solve ``a @ x = b`` for a small positive definite matrix. The arithmetic is in float64.

    Parameters
    ----------
    a : ndarray of shape (n, n)
        Only the lower triangle is read.
    b : ndarray of shape (n,)

    Returns
    -------
    x : ndarray of shape (n,)

    Raises
    ------
    numpy.linalg.LinAlgError
        If `a` is not finite, or a pivot is negative or lost in rounding.
    """
    _require_floats((a,), (b,))
    n = len(b)
    if a.shape != (n, n):
        raise ValueError("a must be square, with a row for each element of b.")
    work = np.zeros((2 * n + 1, _padded(n)))
    x = work[2 * n]
    for i in range(n):
        x[i] = b[i]
    if not call_kernel(_solve, (_readable(a, False), work[:n], work[n:], np.empty(n), x)):
        raise np.linalg.LinAlgError("a must be finite and positive definite.")
    return x[:n].astype(b.dtype)


@njit
def _epoch(gram: Mat, start: Ptr, table: Mat, terms: Terms, row: Ptr, error: Ptr) -> None:
    """Move the coefficients from zero to `start`, then each to its best. `row` takes a row of `gram`, padded."""
    n = gram.rows
    for step in range(2 * n):
        j = step % n
        table[SQUARE, j], table[PENALTY, j] = gram[j, j], 1.0
        value = start[j] if step < n else best_coefficient(table, terms, j, table[SLOPE, j])
        if value != table[COEF, j]:
            for k in range(n):
                row[k] = gram[j, k]
            set_coefficient(mat(row, n, n, 0, 1), table, j, value, error)


@_jitable
def descent_epoch(gram: np.ndarray, xy: np.ndarray, coef: np.ndarray, l1: float, l2: float) -> float:
    """Run one epoch of cyclic coordinate descent on ``|y - X w|^2 / 2 + l1 |w|_1 + l2 |w|^2 / 2``, in float64.

    Parameters
    ----------
    gram : ndarray of shape (p, p)
        ``X.T @ X``.
    xy : ndarray of shape (p,)
        ``X.T @ y``.
    coef : ndarray of shape (p,)
        The coefficients w, which are updated in place.
    l1, l2 : float
        The penalties, finite and at least 0.

    Returns
    -------
    float
        The largest change of a coefficient.

    Raises
    ------
    ValueError
        If the epoch meets NaN or infinity. Then `coef` is left as it was.
    """
    _require_floats((gram,), (xy, coef))
    p = len(coef)
    if gram.shape != (p, p) or len(xy) != p:
        raise ValueError("gram must be square, and xy and coef must have an element for each of its rows.")
    if not (0 <= l1 < math.inf and 0 <= l2 < math.inf):
        raise ValueError("l1 and l2 must be finite and at least 0.")
    table = np.zeros((ROWS + 2, _padded(p)))
    start = table[ROWS]
    for j in range(p):
        table[SLOPE, j], start[j] = xy[j], coef[j]
    terms = Terms(np.float64(l1), np.float64(l2), False, 0.0)
    call_kernel(_epoch, (_readable(gram, False), start, table, terms, table[ROWS + 1], np.zeros(1)))
    for j in range(p):
        if not (math.isfinite(table[COEF, j]) and math.isfinite(table[SLOPE, j]) and math.isfinite(table[SQUARE, j])):
            raise ValueError("gram, xy and coef must be finite, and so must the next coefficients.")
    largest = 0.0
    for j in range(p):
        coef[j] = table[COEF, j]
        largest = max(largest, abs(coef[j] - start[j]))
    return float(largest)


announce()
