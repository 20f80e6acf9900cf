"""Column means that keep their digits, and what their rounding leaves in a Gram matrix."""

from fastla._runtime.jit import njit
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.columns import column_sums
from fastla.kernels.simd import maximum

ORIGIN, OFFSET, VARIANCE, MEAN = range(4)


@njit
def column_statistics(team: Ptr, x: Mat, chunk: int, weights: Ptr, weighted: bool, sums: Mat, out: Mat) -> float:
    """Write the rows `ORIGIN` to `MEAN` of `out`, and return the total weight. `sums` is as for `column_sums`.

    The origin is the heaviest row, and the mean is the origin plus the offset, rounded. Both outputs start as zeros.
    """
    heaviest, total, lost = 0, 0.0 if weighted else x.rows + 0.0, 0.0
    for i in range(x.rows if weighted else 0):
        heaviest = i if weights[i] > weights[heaviest] else heaviest
        before, total = total, total + weights[i]
        lost += weights[i] - (total - before)
    total += lost
    for j in range(x.cols):
        out[ORIGIN, j] = x[heaviest, j]
    column_sums(team, x, chunk, out[ORIGIN], weights, weighted, sums)
    for row in range(sums.rows):
        source, target = sums[row], out[OFFSET + row % 2]
        for j in range(x.cols):
            target[j] += source[j]
    for j in range(x.cols):
        offset = out[OFFSET, j] = out[OFFSET, j] / total
        out[VARIANCE, j], out[MEAN, j] = (
            maximum(0.0, out[VARIANCE, j] / total - offset * offset),
            out[ORIGIN, j] + offset,
        )
    return total


@njit
def remove_rounding(gram: Mat, statistics: Mat, root: float) -> None:
    """Turn the Gram matrix about the rounded mean into that about the mean. `root` is that of the total weight."""
    left, matters = statistics[OFFSET], False
    for j in range(gram.cols):
        left[j] = ((statistics[ORIGIN, j] - statistics[MEAN, j]) + left[j]) * root
        matters |= left[j] * left[j] > 1e-17 * gram[j, j]
    for i in range(gram.rows if matters else 0):
        for j in range(gram.cols):
            gram[i, j] -= left[i] * left[j]
