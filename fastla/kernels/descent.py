"""Epochs of coordinate descent for the elastic net of `coordinates`."""

from fastla._runtime.jit import njit
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.active_set import ActiveSet, newton
from fastla.kernels.coordinates import COEF, SLOPE, Terms, best_coefficient, duality_gap, set_coefficient
from fastla.kernels.simd import fma, maximum, minimum
from fastla.kernels.sparse import Csr
from fastla.kernels.updates import add_multiple, dot

_TRUSTED = 20  # epochs that skip what a Newton step has just made optimal


@njit
def gram_descent(
    gram: Mat, table: Mat, terms: Terms, active: ActiveSet, error: Ptr, tol: float, max_epochs: int, budget: float
) -> tuple[int, float]:
    """Run epochs until the gap is at most `tol`, or about `budget` products are spent; return the epochs and the gap.

    ``error[0]`` is the squared error, and ``error[1]`` the products that a Newton step may cost, which epochs add to.
    The rows of `gram` and `table` are padded with zeros to whole vectors.
    """
    m, epochs = table.cols, 0
    while True:
        support = joining = leaving = 0
        for j in range(m):
            support += table[COEF, j] != 0
            joining += table[COEF, j] != 0 and active.slot[j] < 0
            leaving += table[COEF, j] == 0 and active.slot[j] >= 0
        restart, settled = 3 * (joining + leaving) > support, False
        cost = support * support * (support / 6 if restart else (joining + leaving) / 2)
        if support > 0 and cost <= error[1] + 16 * support * m:
            for j in range(m if restart else 0):
                active.slot[j], active.used[0] = -1, 0
            spent = newton(gram, table, terms, active, error) * support * support / 2
            error[1], budget = minimum(error[1], maximum(error[1] - spent, -spent)), budget - spent
            settled = epochs < _TRUSTED
        gap = duality_gap(table, terms, error[0])
        if epochs == max_epochs or (epochs > 0 and (budget < 0 or not gap > tol)):
            return epochs, gap
        for j in range(m):
            if settled and active.slot[j] >= 0:
                continue
            value = best_coefficient(table, terms, j, table[SLOPE, j])
            if value != table[COEF, j]:
                set_coefficient(gram, table, j, value, error)
        spent = (support + 20.0) * m
        epochs, error[1], budget = epochs + 1, error[1] + 2 * spent, budget - spent


@njit
def residual_descent(
    dense: Mat, sparse: Csr, features: Ptr, shift: Ptr, table: Mat, terms: Terms, past: Mat, repeats: int
) -> None:
    """Run `repeats` epochs for each row of `past` but the first, on columns of Z instead of their Gram matrix.

    A row of `past` is a residual, padded to whole vectors, and then the coefficients. Only epoch 0 visits zeros.
    Column j is row j of `dense` or, if that is empty, row ``features[j]`` of `sparse` less `shift` times the roots of
    the weights. The residuals leave that last part out.
    """
    n, data, indices, offset = past.cols - table.cols, sparse.data, sparse.indices, 0.0
    for j in range(0 if dense.cols else table.cols):
        offset += shift[features[j]] * table[COEF, j]
    for epoch in range((past.rows - 1) * repeats):
        r = past[1 + epoch // repeats]
        add_multiple(r, 1.0, past[epoch // repeats], 0, 0 if epoch % repeats else n)
        for j in range(table.cols):
            if epoch > 0 and table[COEF, j] == 0:
                continue
            first = last = 0
            if dense.cols:
                slope, mean = dot(dense[j], r, 0, n), 0.0
            else:
                first, last, mean = sparse.indptr[features[j]], sparse.indptr[features[j] + 1], shift[features[j]]
                slope, odd, k = offset * mean, 0.0, first
                while k + 1 < last:
                    slope, odd = fma(data[k], r[indices[k]], slope), fma(data[k + 1], r[indices[k + 1]], odd)
                    k += 2
                slope += fma(data[k], r[indices[k]], odd) if k < last else odd
            value = best_coefficient(table, terms, j, slope)
            change, table[COEF, j], r[n + j] = value - table[COEF, j], value, value
            if change != 0:
                offset += change * mean
                add_multiple(r, -change, dense[j], 0, n if dense.cols else 0)
                for k in range(first, last):
                    r[indices[k]] -= change * data[k]
