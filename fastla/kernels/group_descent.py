"""The elastic net of `coordinates` for several targets that share their features, a feature at a time.

The penalty is the sum over features of l1 |b| + l2 |b|^2 / 2, where b holds the feature's coefficient for each target.
"""

import math
from typing import NamedTuple

from fastla._runtime.jit import njit
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.coordinates import ROUNDING, Terms
from fastla.kernels.simd import fma, maximum, minimum
from fastla.kernels.sparse import Csr
from fastla.kernels.updates import add_multiple, dot


class Groups(NamedTuple):
    """A row or an entry for each feature."""

    coef: Mat
    slope: Mat  # Z'(Y - Z B)
    squares: Ptr  # the diagonal of Z'Z


@njit
def group_gap(groups: Groups, terms: Terms, squared_error: float) -> float:
    """Like `duality_gap`."""
    l1, l2, scale, linear, inner, conjugate = terms.l1, terms.l2, 1.0, 0.0, 0.0, 0.0
    for j in range(groups.coef.rows):
        bb = cc = bc = pull = 0.0
        for t in range(groups.coef.cols):
            b, c = groups.coef[j, t], groups.slope[j, t]
            bb, cc, bc, pull = bb + b * b, cc + c * c, bc + b * c, pull + (c - l2 * b) * (c - l2 * b)
        if groups.squares[j] == 0:
            continue
        noise, excess = (
            ROUNDING * math.sqrt(groups.squares[j]) * math.sqrt(terms.total),
            maximum(math.sqrt(cc) - l1, 0.0),
        )
        if l2 > 0:
            conjugate += l1 * math.sqrt(bb) + l2 * bb / 2 - bc + excess / l2 * excess / 2
        else:
            conjugate += cc / groups.squares[j] / 2  # what the feature alone could gain without a penalty
        if (math.sqrt(pull) - noise) * scale > l1:
            scale = l1 / (math.sqrt(pull) - noise)
        linear, inner = linear + (l1 - noise) * math.sqrt(bb), inner + bc - l2 * bb
        squared_error += l2 * bb
    gap = (1 - scale) * (1 - scale) * squared_error / 2 + linear - scale * inner
    return maximum(0.0, minimum(conjugate, gap) if l2 > 0 or l1 == 0 else gap)


@njit
def _sweep(dense: Mat, sparse: Csr, features: Ptr, groups: Groups, terms: Terms, r: Mat, moves: bool) -> None:
    """Take each feature's slopes from the residuals `r`, and if `moves`, then minimise over its coefficients."""
    for j in range(groups.coef.rows):
        b, c, square, size = groups.coef[j], groups.slope[j], groups.squares[j], 0.0
        first, last = (0, 0) if dense.cols else (sparse.indptr[features[j]], sparse.indptr[features[j] + 1])
        for t in range(r.rows):
            row = r[t]
            slope = dot(dense[j], row, 0, dense.cols)
            for k in range(first, last):
                slope = fma(sparse.data[k], row[sparse.indices[k]], slope)
            c[t], pull = slope, fma(square, b[t], slope)
            size = fma(pull, pull, size)
        size = math.sqrt(size)
        shrink = (1 - terms.l1 / size) / (square + terms.l2) if size > terms.l1 else 0.0
        for t in range(r.rows if moves else 0):
            row, value = r[t], shrink * fma(square, b[t], c[t])
            change, b[t] = value - b[t], value
            if change != 0:
                add_multiple(row, -change, dense[j], 0, dense.cols)
                for k in range(first, last):
                    row[sparse.indices[k]] -= change * sparse.data[k]


@njit
def group_descent(
    dense: Mat, sparse: Csr, features: Ptr, groups: Groups, terms: Terms, r: Mat, tol: float, max_epochs: int
) -> tuple[int, float]:
    """Run epochs until the gap of `groups` is at most `tol`; return the epochs and the gap.

    The columns are as in `residual_descent`, without a shift. `r` has each target's residuals, padded with zeros.
    """
    epochs = 0
    while True:
        for _ in range(minimum(1 + minimum(epochs // 2, 7), max_epochs - epochs)):
            _sweep(dense, sparse, features, groups, terms, r, True)
            epochs += 1
        _sweep(dense, sparse, features, groups, terms, r, False)
        error = 0.0
        for t in range(r.rows):
            error += dot(r[t], r[t], 0, r.cols)
        gap = group_gap(groups, terms, error)
        if epochs == max_epochs or not gap > tol:
            return epochs, gap
