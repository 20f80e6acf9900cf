"""Newton's method on the non-zero coefficients of the elastic net, with a Cholesky factor that follows them."""

from typing import NamedTuple

from fastla._runtime.jit import njit
from fastla._runtime.views import Mat, Ptr, block
from fastla.kernels.coordinates import COEF, PENALTY, SLOPE, SQUARE, Terms, set_coefficient
from fastla.kernels.simd import fma, maximum, minimum
from fastla.kernels.updates import close_holes, dot, extend, remove, solve_lower, solve_upper

_BATCH = 8  # columns that join the factor in one pass over it
_DIAGONAL, _TRIAL, _FORCE, _STEP = range(4)
SCRATCH_ROWS = _STEP + _BATCH
_DEPENDENT = 1e-12  # a smaller share of a column outside the others makes no pivot


class ActiveSet(NamedTuple):
    """The factor of Z'Z + l2 on the features that have slots."""

    r: Mat  # as in `updates`
    rows: Mat  # its diagonal, and then scratch
    feature: Ptr  # int64: that of each slot, or -1 for a hole
    slot: Ptr  # int64: that of each feature, or -1
    used: Ptr  # int64: one number, the slots in use


@njit
def _drop(active: ActiveSet, k: int) -> None:
    remove(active.r, active.rows[_DIAGONAL], active.used[0], k, active.rows[_FORCE], active.rows[_STEP])
    active.slot[active.feature[k]] = -1


@njit
def _tidy(table: Mat, active: ActiveSet) -> int:
    """Drop the zero coefficients, and close the holes if they are many. Returns the number dropped."""
    size, feature, live, dropped = active.used[0], active.feature, 0, 0
    for k in range(size):
        if feature[k] >= 0 and table[COEF, feature[k]] == 0:
            _drop(active, k)
            feature[k], dropped = -1, dropped + 1
        live += feature[k] >= 0
    if live < size - size // 16:
        active.used[0] = close_holes(active.r, active.rows[_DIAGONAL], size, feature)
        for k in range(live):
            active.slot[feature[k]] = k
    return dropped


@njit
def _join(gram: Mat, table: Mat, terms: Terms, active: ActiveSet, first: int, most: int) -> tuple[int, bool]:
    """Give slots to at most `most` non-zero features from `first` on. Returns where to go on, and whether that is
    because the feature there depends on the others; it is then in the next slot, and R'^-1 of its column is the step.
    """
    size, feature, count, j = active.used[0], active.feature, 0, first
    while j < table.cols and count < minimum(most, active.r.rows - size):
        if table[COEF, j] != 0 and active.slot[j] < 0:
            column, feature[size + count] = active.rows[_STEP + count], j
            for k in range(size + count):
                column[k] = 0.0 if feature[k] < 0 else gram[j, feature[k]]
            column[size + count], count = table[SQUARE, j] + terms.l2 * table[PENALTY, j], count + 1
        j += 1
    added = extend(
        active.r, active.rows[_DIAGONAL], size, block(active.rows, _STEP, 0, count, size + count), _DEPENDENT
    )
    for k in range(size, size + added):
        active.slot[feature[k]] = k
    active.used[0] = size + added
    if added < count:
        return feature[size + added], True
    return j if count else table.cols, False


@njit
def _advance(table: Mat, terms: Terms, active: ActiveSet, count: int, length: float) -> tuple[int, float]:
    """Move the trial values along the step, by `length` or until one is zero: its slot or -1, and the length."""
    trial, step, stop = active.rows[_TRIAL], active.rows[_STEP], -1
    for k in range(count):
        after = fma(length, step[k], trial[k])
        crosses = (trial[k] > 0 and after < 0) or (trial[k] < 0 and after > 0)
        if crosses and (terms.positive or terms.l1 * table[PENALTY, active.feature[k]] > 0):
            length, stop = -trial[k] / step[k], k
    for k in range(count):
        value = 0.0 if k == stop else fma(length, step[k], trial[k])
        trial[k] = maximum(value, 0.0) if terms.positive else value
    return stop, length


@njit
def newton(gram: Mat, table: Mat, terms: Terms, active: ActiveSet, error: Ptr) -> int:
    """Minimise exactly over the non-zero coefficients, dropping each that would change sign; count the solves."""
    r, feature, j, solves, most = active.r, active.feature, 0, 0, _BATCH
    diagonal, trial, force, step = active.rows[_DIAGONAL], active.rows[_TRIAL], active.rows[_FORCE], active.rows[_STEP]
    while True:
        solves, dependent = solves + _tidy(table, active), False
        while j < table.cols and not dependent:
            j, dependent = _join(gram, table, terms, active, j, most)
            solves += 1
        size = active.used[0]
        for k in range(size + dependent):
            # The force is minus the objective's derivative.
            trial[k] = force[k] = 0.0
            if feature[k] >= 0:
                b = trial[k] = table[COEF, feature[k]]
                pull = terms.l2 * b + (terms.l1 if b > 0 else -terms.l1)
                force[k] = table[SLOPE, feature[k]] - table[PENALTY, feature[k]] * pull
        if not dependent:
            solve_lower(r, diagonal, size, force)
        while True:
            for k in range(0 if dependent else size):
                step[k] = force[k]
            solve_upper(r, diagonal, size, step)
            length = 1.0
            if dependent:
                # Column j is this combination of the others, so trading it for them changes little but the penalty.
                step[size], most = -1.0, 1
                length = dot(step, force, 0, size + 1) / (
                    _DEPENDENT * (table[SQUARE, j] + terms.l2 * table[PENALTY, j])
                )
            stop, length = _advance(table, terms, active, size + dependent, length)
            solves += 2
            if dependent or stop < 0:
                break
            # A part of the step leaves the same part of the force, so the slopes need not be updated yet.
            _drop(active, stop)
            for k in range(size):
                force[k] *= 1 - length
        for k in range(size + dependent):
            if feature[k] >= 0:
                set_coefficient(gram, table, feature[k], trial[k], error)
                feature[k] = feature[k] if active.slot[feature[k]] >= 0 else -1
        if not dependent:
            return solves
        j += stop < 0
