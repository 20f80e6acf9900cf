"""The rounds of the solver, over a batch of problems."""

import math

from fastla._runtime.jit import njit
from fastla._runtime.machine import LINE_BYTES, VECTOR_BYTES
from fastla._runtime.team import atomic_add, atomic_read, parallel, solo
from fastla._runtime.views import Mat, Ptr, aligned, block, mat
from fastla.kernels.pack import round_up
from fastla.kernels.panel import Formula, Panels, Source
from fastla.kernels.simd import lanes, maximum, minimum, prefetch
from fastla.kernels.smo.block import PAD_VECTORS, place, take_pair_steps
from fastla.kernels.smo.newton import take_newton_steps
from fastla.kernels.smo.residuals import READ_CYCLES, apply_changes, sweep
from fastla.kernels.smo.select import choose, score, shrink, unshrink
from fastla.kernels.smo.start import begin
from fastla.kernels.smo.state import (
    ABSOLUTES,
    ACTIVE,
    APPLIED,
    BETA,
    BIAS,
    CACHED_AT,
    CHANGE,
    CHANGED,
    DEPTH,
    DOUBT,
    FIRST,
    FLOAT_ROWS,
    GAP,
    GROWTH,
    INF,
    INTEGER_ROWS,
    ITERATIONS,
    LAST,
    LEVEL_GAP,
    LIMIT,
    LIST,
    LOCAL_BETA,
    LOCAL_DIAGONAL,
    LOCAL_LOWER,
    LOCAL_RESIDUAL,
    LOCAL_ROWS,
    LOCAL_UPPER,
    LOWER,
    MEMBER,
    OTHER_LIST,
    PENDING,
    PROBLEM,
    RECORD_GAP,
    RECORD_STEP,
    RESIDUAL,
    RISE,
    SQUARES,
    STATE,
    STUCK,
    TALLY,
    UPPER,
    Batch,
    Settings,
    Workspace,
    is_free,
)

NEXT_CHAIN, PAUSED, FINISHED, FIRST_SLOT = range(4)  # entries of `control`
_BURSTS, _BURST = 6, 6  # a round takes at most this many bursts, of this many pair steps a member


@njit
def _bias(v: Mat, top: float, bottom: float, floats: Mat) -> float:
    """The multiplier of the equality: the mean rise of the free variables, or the middle of what is feasible."""
    total, count = 0.0, 0
    for p in range(v.cols):
        if is_free(v[BETA][p], v[LOWER][p], v[UPPER][p]):
            total, count = total + floats[RISE][p], count + 1
    return total / count if count else -bottom if top == -INF else top if bottom == -INF else (top - bottom) / 2


@njit
def _load_block(
    team: Ptr, f: Formula, x: Source, cycles: float, rows: Ptr, k: Mat, ints: Mat, cache: Mat, sums: Ptr, panels: Panels
) -> int:
    """Fill `k` for the members, put in LIST with those that are not cached first. Returns how many those are."""
    chosen, sources, front, back = ints[LIST], ints[OTHER_LIST], 0, k.rows
    cached_at, line_cells = ints[CACHED_AT], LINE_BYTES * lanes(cache) // VECTOR_BYTES
    gather = k.rows + READ_CYCLES * minimum(cache.cols, k.rows * line_cells) < cycles * k.rows / 2
    for a in range(k.rows):
        p = ints[MEMBER][a]
        if cached_at[p] < 0 or not gather:
            chosen[front], sources[front], front = p, rows[p], front + 1
        else:
            chosen[back - 1], sources[back - 1], back = p, rows[p], back - 1
    sweep(team, f, x, sources, sources, True, sums, sums, block(k, 0, 0, front, k.rows), panels)
    for a in range(k.rows):
        line = k[a]
        if a >= front:
            stored, ahead = cache[cached_at[chosen[a]]], cache[cached_at[chosen[minimum(a + 1, k.rows - 1)]]]
            if cache.cols < 2 * k.rows * line_cells:  # the gather would touch most lines, in no order
                for b in range(0, cache.cols, line_cells):
                    prefetch(ahead + b)
            for b in range(k.rows):
                line[b] = stored[chosen[b]]
        for b in range(k.rows, k.cols):
            line[b] = 0
    return front


@njit
def _solve_block(
    v: Mat,
    k: Mat,
    epsilon: float,
    centre: float,
    tol: float,
    limit: int,
    ints: Mat,
    floats: Mat,
    factors: Mat | None,
    slot: int,
) -> int:
    """Solve on the members in LIST, queue their changes for the active rows, and return the pair steps taken."""
    state, chosen, local = ints[STATE], ints[LIST], mat(k[k.rows], LOCAL_ROWS, k.cols, k.rs, 1)
    for a in range(k.cols):
        beta = lower = upper = residual = own = 0.0
        if a < k.rows:
            p, own = chosen[a], k[a][a]
            beta, lower, upper, residual = v[BETA][p], v[LOWER][p], v[UPPER][p], v[RESIDUAL][p] - centre
        floats[LOCAL_LOWER][a], floats[LOCAL_UPPER][a] = lower, upper
        local[LOCAL_RESIDUAL][a], local[LOCAL_DIAGONAL][a] = residual, own
        place(local, floats, a, beta, epsilon)
    steps = 0
    for _ in range(_BURSTS):
        burst = minimum(_BURST * k.cols, limit - steps)
        taken = take_pair_steps(k, local, floats, epsilon, tol, burst)
        steps += taken
        if taken < burst or steps == limit:
            break
        if factors is not None:
            take_newton_steps(k, local, floats, epsilon, ints[OTHER_LIST], mat(factors[slot], k.rows, k.rs, k.rs, 1))
    count, tally = 0, floats[TALLY]
    for a in range(k.rows):
        p, new = chosen[a], floats[LOCAL_BETA][a]
        old, v[BETA][p] = v[BETA][p], new
        ints[CHANGED][count], floats[CHANGE][count], count = p, new - old, count + (new != old)
        tally[ABSOLUTES] += abs(new) - abs(old)
        tally[SQUARES] += new * new - old * old
    state[APPLIED], state[PENDING], state[FIRST], state[LAST], state[STUCK] = 0, count, 0, state[ACTIVE], count == 0
    return steps


@parallel
def _work(
    task: int,
    worker: int,
    team: Ptr,
    f: Formula,
    x: Source,
    batch: Batch,
    s: Settings,
    space: Workspace,
    factors: Mat | None,
    panels: Panels,
    control: Ptr,
    chains: int,
    budget: float,
) -> None:
    slot = (task + control[FIRST_SLOT]) % space.cache.rows
    ints = block(space.integers, slot * INTEGER_ROWS, 0, INTEGER_ROWS, space.integers.cols)
    floats = block(space.floats, slot * FLOAT_ROWS, 0, FLOAT_ROWS, space.floats.cols)
    panels = Panels(_from_row(panels.floats, slot), _from_row(panels.index, slot), _from_row(panels.slots, slot))
    state, tally, spent, starting = ints[STATE], floats[TALLY], 0.0, False
    while starting or (spent < budget and not atomic_read(control + PAUSED)):
        if state[PROBLEM] < 0:
            chain = atomic_add(control + NEXT_CHAIN, 1)
            if chain >= chains:
                return
            state[PROBLEM], starting = batch.chains[chain], True
        first, report = batch.start[state[PROBLEM]], batch.report[state[PROBLEM]]
        n, rows = batch.start[state[PROBLEM] + 1] - first, batch.rows + first
        v, cache = block(batch.values, 0, first, 5, n), mat(space.cache[slot], minimum(s.cache_cells // n, n), n, n, 1)
        spent += 30.0 * n
        if starting:
            begin(v, rows, batch.stale + first, report[GROWTH], ints, floats)
            starting = False
        if state[APPLIED] < state[PENDING]:
            spent += apply_changes(team, f, x, s, v, rows, ints, floats, cache, panels)
            continue
        top, bottom, free = score(v, s.epsilon, ints, floats)
        # The errors of the kernel values in a residual mostly cancel, but those of repeated rows add up.
        doubt = s.noise * (4 * math.sqrt(maximum(tally[SQUARES], 0)) + tally[ABSOLUTES] / 8)
        gap, goal = top + bottom, s.tol - 2 * doubt if doubt < 0.4 * s.tol else 0.75 * s.tol
        report[GAP], report[DOUBT], limit = gap, doubt, int(report[LIMIT] - report[ITERATIONS])
        if gap < 0.5 * tally[RECORD_GAP] or gap > doubt / 8:
            tally[RECORD_GAP], tally[RECORD_STEP] = gap, report[ITERATIONS]
        lost = gap <= doubt / 8 and report[ITERATIONS] - tally[RECORD_STEP] >= s.patience
        done = limit <= 0 or lost or state[STUCK] != 0 or not goal < gap < INF
        if state[DEPTH] and (done or gap < floats[LEVEL_GAP][state[DEPTH] - 1]):
            unshrink(v, ints, floats)
            state[STUCK], tally[RECORD_GAP] = 0, INF
        elif done:
            report[BIAS] = _bias(v, top, bottom, floats)
            atomic_add(control + FINISHED, 1)
            starting = state[PROBLEM] + 1 < batch.report.rows and batch.report[state[PROBLEM] + 1][GROWTH] > 0
            state[PROBLEM] = state[PROBLEM] + 1 if starting else -1
        else:
            size = minimum(maximum(2 * free, s.smallest), s.largest)
            if s.shrinking and state[ACTIVE] > size:
                shrink(v, rows, top, bottom, ints, floats)
            size = choose(v, size, top, bottom, ints, floats)
            columns = round_up(size, PAD_VECTORS * lanes(cache))
            k = mat(aligned(space.block[slot]), size, columns, columns + PAD_VECTORS * lanes(cache), 1)
            spent += _load_block(team, f, x, s.cycles, rows, k, ints, cache, floats.ptr, panels) * size * s.cycles
            tol = maximum(0.9 * goal, gap * (0.1 if size < state[ACTIVE] else 1e-4))
            steps = _solve_block(v, k, s.epsilon, (top - bottom) / 2, tol, limit, ints, floats, factors, slot)
            report[ITERATIONS] += steps
            spent += steps * size * (2.0 if steps < _BURST * size else size / 20)
    atomic_add(control + PAUSED, 1)


@njit(inline=True)
def _from_row(m: Mat, row: int) -> Mat:
    return block(m, row, 0, m.rows, m.cols)


@njit
def advance(
    team: Ptr,
    f: Formula,
    x: Source,
    batch: Batch,
    s: Settings,
    space: Workspace,
    factors: Mat | None,
    panels: Panels,
    control: Ptr,
    chains: int,
    budget: float,
) -> None:
    """Work on the batch until it is finished, or until some slot has spent `budget` cycles.

    Several slots solve one problem each, and get workers in turn from FIRST_SLOT on; a single slot uses the whole team.
    `factors` is scratch for Newton steps.
    """
    slots = space.cache.rows
    inner = solo(team) if slots > 1 else team
    _work(team, slots, inner, f, x, batch, s, space, factors, panels, control, chains, budget)
