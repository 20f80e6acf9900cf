"""Coordinate descent on a quadratic model of a loss, whose Hessian X' diag(d) X is left as the sparse columns of X."""

from fastla._runtime.jit import njit
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.coordinates import COEF, ROWS, SLOPE, SQUARE, Terms, best_coefficient
from fastla.kernels.simd import fma, maximum
from fastla.kernels.sparse import Csr

MEAN = ROWS  # one more row for the table of `coordinates`, in which SLOPE is that of the loss where the model was made
_LEAST_SPREAD = 1e-11  # the share of a column's square that centring must leave


@njit
def measure_columns(columns: Csr, features: Ptr, table: Mat, d: Ptr, share: float) -> None:
    """Set MEAN to `share` times the weighted sum of each of the `features`, and SQUARE to its square about that."""
    for j in range(table.cols):
        total = square = 0.0
        for k in range(columns.indptr[features[j]], columns.indptr[features[j] + 1]):
            term = columns.data[k] * d[columns.indices[k]]
            total, square = total + term, fma(term, columns.data[k], square)
        table[MEAN, j] = mean = total * share
        table[SQUARE, j] = maximum(square - mean * total, _LEAST_SPREAD * square)


@njit
def curved_epoch(columns: Csr, features: Ptr, table: Mat, terms: Terms, pairs: Ptr, weight: float) -> float:
    """Move each coefficient once. `pairs` has each row's d, and then how far its score has moved, which is updated.

    A column moves less its MEAN, so an optimal intercept stays optimal. That part is left out of the scores: the result
    is what to take from them all. `weight` is the sum of d.
    """
    data, rows, offset = columns.data, columns.indices, 0.0
    for j in range(table.cols):
        first, last = columns.indptr[features[j]], columns.indptr[features[j] + 1]
        even, odd, k = -offset * weight * table[MEAN, j], 0.0, first
        while k + 1 < last:
            a, b = pairs + 2 * rows[k], pairs + 2 * rows[k + 1]
            even, odd = fma(data[k] * a[0], a[1], even), fma(data[k + 1] * b[0], b[1], odd)
            k += 2
        if k < last:
            odd = fma(data[k] * pairs[2 * rows[k]], pairs[2 * rows[k] + 1], odd)
        value = best_coefficient(table, terms, j, table[SLOPE, j] - (even + odd))
        change, table[COEF, j] = value - table[COEF, j], value
        if change != 0:
            offset += change * table[MEAN, j]
            for k in range(first, last):
                pairs[2 * rows[k] + 1] += change * data[k]
    return offset
