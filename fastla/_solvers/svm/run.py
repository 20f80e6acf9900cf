"""Running the compiled SMO solver on a batch of problems, in one precision."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastla._checks import FLOAT64
from fastla._runtime.machine import LINE_BYTES, PANEL_BYTES, VECTOR_BYTES
from fastla._runtime.team import launch, threads_for
from fastla._solvers.sources import make_panels
from fastla._solvers.space import View
from fastla.kernels.panel import Stored
from fastla.kernels.smo import state
from fastla.kernels.smo.block import PAD_VECTORS
from fastla.kernels.smo.newton import NEWTON_ROWS
from fastla.kernels.smo.solver import FINISHED, FIRST_SLOT, PAUSED, advance
from fastla.kernels.smo.state import Batch, Settings, Workspace

_STEP_CYCLES = 2e8  # a thread's work between two chances to obey Ctrl-C
_CHUNK = 64, 1024  # the fewest and the most changes to apply in one step
_WORTH_CACHING = 5, 9  # cycles of a kernel value: if the cache holds every row, and if it does not
_SHARED_ROWS = 4096  # a problem this large has enough work in each round for several threads


class Options(NamedTuple):
    tol: float
    max_iter: int  # pair steps a problem; negative for the solver's own limit
    cache_bytes: float
    shrinking: bool
    epsilon: float = 0.0

    def in_units(self, sizes: np.ndarray) -> "Options":
        """`tol` is absolute where the typical one of `sizes` is from 1 to a billion, and follows it beyond."""
        least = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
        return self._replace(tol=self.tol * max(min(least, 1), float(np.median(sizes)) / 1e9))


def working_set_sizes(n: int, cache_bytes: float) -> tuple[int, int]:
    """The least and the most. Larger sets need fewer rounds, but each pair step and the block cost more."""
    least = n if n <= 160 else 128 if n < 4096 else 256 if n < 12_000 else 512
    return least, int(max(least, min(n, 1024, (cache_bytes / 64) ** 0.5)))


def run(view: View, batch: Batch, options: Options, report: Callable[[int, float], None]) -> None:
    """Solve the batch's chains in place. `report` gets the count of finished problems and the largest open gap.

    The cache of a problem does not depend on the thread count, so neither does any result.
    """
    dtype, chains, sizes = view.source.norms.dtype, len(batch.chains), np.diff(batch.start)
    n, pad = int(sizes.max()), PAD_VECTORS * VECTOR_BYTES // dtype.itemsize
    smallest, size = working_set_sizes(n, options.cache_bytes)
    length = max(n, state.BINS, view.source.x.shape[1] if isinstance(view.source, Stored) else 0) + PANEL_BYTES
    block_cells = (size + max(state.LOCAL_ROWS, NEWTON_ROWS)) * (size + 2 * pad) + LINE_BYTES
    slot_bytes = 8 * (length * (state.INTEGER_ROWS + state.FLOAT_ROWS) + 2 * block_cells)
    budget = options.cache_bytes - 2 * batch.values.nbytes
    cells = int(min(n * n, max(0, 0.9 * budget - slot_bytes) / dtype.itemsize))
    on_a_path = bool(batch.report[:, state.GROWTH].any()) and not isinstance(view.source, Stored)
    if not ((cells == n * n and on_a_path) or view.cycles > _WORTH_CACHING[cells < n * n]):
        cells = 0

    threads = threads_for(float(sizes[batch.chains].sum()) * min(n, 1000) * (view.cycles + 1) / 8)
    room = max(1, int(budget // (slot_bytes + cells * dtype.itemsize)))
    slots = min(threads, chains, room)
    if n >= _SHARED_ROWS and (slots < threads or chains < 2 * threads):
        slots = 1
    if slots > 1 or n * view.cycles < 2048:
        threads = slots
    if chains < 4 * slots and 1 < slots <= room - chains % slots:  # the odd ones take turns, so no thread ends early
        slots += chains % slots
    space = Workspace(
        np.empty((slots * state.INTEGER_ROWS, length), np.int64),
        np.empty((slots * state.FLOAT_ROWS, length)),
        np.empty((slots, block_cells), dtype),
        np.empty((slots, cells), dtype),
    )
    current = space.integers[state.STATE :: state.INTEGER_ROWS, state.PROBLEM]
    current[:] = -1
    factors = np.zeros((slots, block_cells)) if dtype == FLOAT64 else None
    chunk = int(min(max(4 * _STEP_CYCLES / (n * view.cycles), _CHUNK[0]), _CHUNK[1]))
    patience = 20 * n + 20_000 if dtype == FLOAT64 else 0
    settings = Settings(
        options.epsilon, options.tol, view.noise, patience, options.shrinking, smallest, size, chunk, view.cycles, cells
    )
    panels, control = make_panels(view.source, max(threads, slots)), np.zeros(4, np.int64)
    work = _STEP_CYCLES * (0.25 if slots > threads else 1 if slots > 1 else min(threads, 2))
    while True:
        launch(
            advance, threads, view.formula, view.source, batch, settings, space, factors, panels, control, chains, work
        )
        busy = current[current >= 0]
        report(int(control[FINISHED]), float(batch.report[busy if len(busy) else batch.chains, state.GAP].max()))
        if not (len(busy) or control[PAUSED]):
            return
        control[PAUSED] = 0
        control[FIRST_SLOT] += threads
