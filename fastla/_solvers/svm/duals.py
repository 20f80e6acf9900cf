"""Each SVM as a translation into the solver's one problem, which `fastla.kernels.smo` states."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastla._checks import require_memory
from fastla._solvers.progress import progress
from fastla._solvers.svm.precision import KernelData, solve
from fastla._solvers.svm.run import Options
from fastla.kernels.smo.state import BETA, BIAS, DOUBT, GAP, GROWTH, ITERATIONS, LOWER, RESIDUAL, TARGET, UPPER, Batch

_BATCH_SHARE = 1 / 1024  # variables in a batch for each byte of the cache


class Solution(NamedTuple):
    """Decision functions over groups of rows: one over one group, or one for each pair of classes."""

    rows: np.ndarray  # of the training matrix, group by group
    counts: np.ndarray  # of each group
    coef: np.ndarray  # as in scikit-learn: row r holds each class's coefficients against the r-th other class
    report: np.ndarray  # for each function, the solver's report
    tol: float  # that the solver was given

    @property
    def intercept(self) -> np.ndarray:
        return self.report[:, BIAS]

    @property
    def gap(self) -> np.ndarray:
        return np.maximum(self.report[:, GAP], 0)

    @property
    def iterations(self) -> np.ndarray:
        return self.report[:, ITERATIONS].astype(np.int64)

    @property
    def converged(self) -> bool:
        return bool(self.gap.max() <= self.tol)

    def pruned(self) -> "Solution":
        """Without the rows whose coefficients are all zero."""
        live = self.coef.any(axis=0)
        counts = np.bincount(np.repeat(np.arange(len(self.counts)), self.counts)[live], minlength=len(self.counts))
        return self._replace(rows=self.rows[live], counts=counts, coef=self.coef.compress(live, axis=1))


class Classes(NamedTuple):
    """A classification task."""

    rows: np.ndarray  # class by class
    counts: np.ndarray
    weights: np.ndarray  # beside `rows`, positive


def _batch(sizes: np.ndarray, rows: np.ndarray, growth: np.ndarray | float = 0) -> Batch:
    """Problems of these sizes, with every value zero."""
    start, report = np.zeros(len(sizes) + 1, np.int64), np.zeros((len(sizes), DOUBT + 1))
    np.cumsum(sizes, out=start[1:])
    report[:, GROWTH] = growth
    chains = np.flatnonzero(report[:, GROWTH] == 0)
    return Batch(start, rows, np.zeros((RESIDUAL + 1, len(rows))), np.zeros(len(rows), np.uint8), report, chains)


def _solve_one(data: KernelData, batch: Batch, options: Options, verbose: int) -> Solution:
    with progress(verbose, "SMO", None, "steps") as show:
        solve(data, batch, options, lambda _, gap: show(int(batch.report[0, ITERATIONS]), KKT_violation=gap))
    return Solution(batch.rows, np.diff(batch.start), batch.values[BETA][None], batch.report, options.tol)


def regress(
    data: KernelData, rows: np.ndarray, y: np.ndarray, bounds: np.ndarray, options: Options, verbose: int
) -> Solution:
    """t = y and -C w <= b <= C w. Where y is in very small or very large units, `tol` follows them."""
    batch, centre = _batch(np.array([len(rows)]), rows), float(np.sort(y)[len(y) // 2])
    batch.values[TARGET] = batch.values[RESIDUAL] = y - centre
    batch.values[LOWER], batch.values[UPPER] = -bounds, bounds
    solution = _solve_one(data, batch, options.in_units(np.abs(batch.values[TARGET])), verbose)
    solution.intercept[:] += centre
    return solution


def enclose(
    data: KernelData, rows: np.ndarray, weights: np.ndarray, nu: float, options: Options, verbose: int
) -> Solution:
    """The one-class SVM: t = 0, 0 <= b <= w and sum(b) = nu sum(w). The first rows start at their bounds."""
    batch, total = _batch(np.array([len(rows)]), rows), np.cumsum(weights)
    batch.values[UPPER], batch.stale[:] = weights, 1
    batch.values[BETA] = np.where(
        total <= nu * total[-1], weights, np.clip(nu * total[-1] - total + weights, 0, weights)
    )
    return _solve_one(data, batch, options, verbose)


def classify(
    data: KernelData, tasks: Sequence[Classes], Cs: np.ndarray, options: Options, verbose: int
) -> list[list[Solution]]:
    """For each task and each of the increasing `Cs`, a function for each pair of classes, positive for the first.

    t = +1 or -1 by class, and b lies between 0 and t C w. Along `Cs` each problem starts from the last one's answer.
    """
    steps, classes = len(Cs), max(len(task.counts) for task in tasks)
    cells = steps * classes * sum(3 * len(task.rows) + 16 * classes for task in tasks)  # coefficients and reports
    require_memory(cells, f"A function for each pair of {classes} classes")
    growth = np.r_[0, Cs[1:] / Cs[:-1]]
    growth[growth > 1e3] = 0
    pairs = [np.array(list(itertools.combinations(range(len(task.counts)), 2))) for task in tasks]
    duals = [np.zeros((steps, len(task.counts) - 1, len(task.rows))) for task in tasks]
    reports, done = [], 0
    with progress(verbose, "SMO", steps * sum(map(len, pairs)), "problems") as show:

        def report(finished: int, gap: float) -> None:
            show(done + finished, KKT_violation=gap)

        for parts in _in_batches(tasks, pairs, steps, options.cache_bytes * _BATCH_SHARE):
            sizes = np.concatenate([part.sizes for part in parts])
            rows = np.concatenate([tasks[part.task].rows[part.place] for part in parts])
            batch = _batch(sizes, rows, np.tile(growth, len(sizes) // steps))
            first = np.concatenate([part.first for part in parts])
            bounds = np.concatenate([Cs[part.step] * tasks[part.task].weights[part.place] for part in parts])
            batch.values[TARGET] = batch.values[RESIDUAL] = np.where(first, 1.0, -1.0)
            batch.values[LOWER], batch.values[UPPER] = np.where(first, 0, -bounds), np.where(first, bounds, 0)
            solve(data, batch, options, report)
            at = 0
            for part in parts:
                duals[part.task][part.step, part.line, part.place] = batch.values[BETA, at : at + len(part.place)]
                at += len(part.place)
            reports.append(batch.report)
            done += len(sizes)
    by_task = np.split(np.concatenate(reports), np.cumsum([steps * len(own) for own in pairs[:-1]], dtype=int))
    return [
        [Solution(task.rows, task.counts, dual[step], own[step::steps], options.tol) for step in range(steps)]
        for task, dual, own in zip(tasks, duals, by_task, strict=True)
    ]


class _Part(NamedTuple):
    """Some of one task's problems. All but the first two fields have an entry for each variable."""

    task: int
    sizes: np.ndarray
    place: np.ndarray  # in the task's rows
    first: np.ndarray  # whether it is of the pair's first class
    line: np.ndarray  # its row in `Solution.coef`
    step: np.ndarray  # along the values of C


def _in_batches(tasks: Sequence[Classes], pairs: list[np.ndarray], steps: int, room: float) -> Iterator[list[_Part]]:
    """The problems in order, in groups of about `room` variables; a pair's steps stay together."""
    parts, filled = [], 0
    for number, (task, own) in enumerate(zip(tasks, pairs, strict=True)):
        ends, begins = steps * np.cumsum(task.counts[own].sum(axis=1)), np.cumsum(task.counts) - task.counts
        start = 0
        while start < len(own):
            base = ends[start - 1] if start else 0
            stop = min(int(np.searchsorted(ends, base + room - filled)) + 1, len(own))
            chosen = np.repeat(own[start:stop], steps, axis=0)
            lengths = task.counts[chosen].ravel()  # of each class in each problem
            side = np.repeat(np.arange(len(lengths)), lengths)
            place = np.arange(len(side)) + (begins[chosen].ravel() - np.cumsum(lengths) + lengths)[side]
            line = (chosen[:, ::-1] - [1, 0]).ravel()[side]
            step = (np.arange(len(lengths)) // 2 % steps)[side]
            parts.append(_Part(number, lengths[::2] + lengths[1::2], place, side & 1 == 0, line, step))
            start, filled = stop, filled + len(side)
            if filled >= room:
                yield parts
                parts, filled = [], 0
    if parts:
        yield parts
