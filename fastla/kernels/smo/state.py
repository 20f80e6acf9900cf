"""The solver's inputs and its workspace. All state is in arrays, so a launch can stop after any step."""

from typing import NamedTuple

import numpy as np

from fastla._runtime.jit import njit
from fastla._runtime.views import Mat, Ptr
from fastla.kernels.simd import where

INF = np.inf

# Rows of `Batch.values` and of a problem's slice of it.
TARGET, LOWER, UPPER, BETA, RESIDUAL = range(5)
# Columns of `Batch.report`. The caller sets the first three; a positive GROWTH makes a problem start from the one
# before it, which has the same rows and bounds smaller by that factor.
GROWTH, LIMIT, ITERATIONS, GAP, BIAS, DOUBT = range(6)


class Batch(NamedTuple):
    """Problem p has the variables ``start[p]:start[p + 1]``."""

    start: Ptr
    rows: Ptr  # each variable's row in the source
    values: Mat
    stale: Ptr  # the variables whose residual must first be computed from BETA
    report: Mat
    chains: Ptr  # the problems to start afresh


class Settings(NamedTuple):
    epsilon: float
    tol: float
    noise: float  # the error of one kernel value
    patience: int  # steps in which the gap must halve, once it is so small that it may be rounding error
    shrinking: bool
    smallest: int  # the working set holds twice the free variables, within these bounds
    largest: int
    chunk: int  # the most changes to apply in one step
    cycles: float  # the cost of one kernel value
    cache_cells: int


class Workspace(NamedTuple):
    """For each slot, which solves one problem at a time: a group of rows in each matrix."""

    integers: Mat
    floats: Mat
    block: Mat  # the working set's kernel, then LOCAL_ROWS rows; in the kernel's dtype
    cache: Mat  # one row a slot


# Rows of a slot's integers. A *position* numbers a variable within its problem.
(
    STATE,
    ORDER,  # the positions: active ones first, then those set aside, the latest first
    SOURCE,  # the source row of each in ORDER
    CACHED_AT,  # by position: its row in the cache, or -1
    OWNER,  # by cache row: its position
    MEMBER,  # positions in the working set, the newest first
    CHANGED,  # positions whose change is yet to be applied
    LIST,
    OTHER_LIST,
    LEVEL_END,  # for each shrinking: the active count before it
    SAVED_AT,  # two rows; for each shrinking: the positions that stayed active
) = range(11)
INTEGER_ROWS = SAVED_AT + 2

# Rows of a slot's floats.
(
    TALLY,
    RISE,  # by position
    DROP,  # by position: minus the fall
    CHANGE,  # beside CHANGED
    WEIGHTS,
    OTHER_WEIGHTS,
    SUMS,
    LEVEL_GAP,  # for each shrinking: the gap at which to undo it
    LOCAL_LOWER,
    LOCAL_UPPER,
    LOCAL_BETA,
    SAVED,  # two rows, beside SAVED_AT: b at the time
) = range(12)
FLOAT_ROWS = SAVED + 2

# Rows after the working set's kernel.
LOCAL_RESIDUAL, LOCAL_RISE, LOCAL_FALL, LOCAL_DIAGONAL = range(4)
LOCAL_ROWS = 4

# Entries of STATE. PROBLEM is -1 in an idle slot. Changes APPLIED to PENDING await ORDER[FIRST:LAST].
PROBLEM, ACTIVE, DEPTH, SAVED_COUNT, MEMBERS, CACHE_USED, APPLIED, PENDING, FIRST, LAST, STUCK = range(11)

# Entries of TALLY: the sums of |b| and of b^2, and the gap and the step count when the gap last halved.
ABSOLUTES, SQUARES, RECORD_GAP, RECORD_STEP = range(4)

BINS = 1024  # of the histogram that picks the working set; also the shortest row of the workspace


@njit(inline=True)
def offsets(beta: float, lower: float, upper: float, epsilon: float) -> tuple[float, float]:
    """What to add to a residual to get its rise and its fall; infinite where a bound forbids the move."""
    rise = where(beta < upper, where(beta < 0, epsilon, -epsilon), -INF)
    return rise, where(beta > lower, where(beta > 0, -epsilon, epsilon), INF)


@njit(inline=True)
def is_free(beta: float, lower: float, upper: float) -> bool:
    """Whether a variable is off its bounds and off zero, which is a bound or the corner of epsilon |b|."""
    return (beta > lower) & (beta < upper) & (beta != 0)
