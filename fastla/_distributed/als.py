"""The sides of alternating least squares, with their entries and factors in blocks that stay on the workers.

In half a sweep each block gets those factors of the other side that its entries refer to, straight from the workers
that hold them. The client sees a k x k matrix and a sample of the factors, and plans the step as it does in memory.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
from dask.delayed import Delayed

from fastla._distributed.graph import compute, gather, persist, placed, task, tasks
from fastla._distributed.ratings import Columns, Shuffled, joined
from fastla._solvers.als import ITEMS, USERS, LocalSide, Settings, Side, blank_rows, implicit_gram, rotated, sample_of
from fastla._solvers.entries import positive_counts, row_weights
from fastla.kernels.als import IMPLICIT, Entries


class _Block(NamedTuple):
    entries: Entries  # whose indices are places in `needs`
    needs: np.ndarray  # the rows of the other side that occur, in order


class _Report(NamedTuple):
    """What the client needs of a block's factors."""

    loss: np.ndarray
    gram: Any  # for implicit feedback
    sampled: np.ndarray


class SpreadEntries:
    """Like `Arranged`. ``arrange(side, start, stop, columns)`` gives the entries of those rows of a side."""

    def __init__(self, data: Shuffled, arrange: Callable[[int, int, int, Columns], Entries]) -> None:
        self.cuts, self.homes = data.cuts, data.homes
        self.blocks = [self._arranged(side, data.blocks[side], arrange) for side in (USERS, ITEMS)]
        self.counts = self.gather(lambda block: np.diff(block.entries.indptr), USERS, ITEMS)
        self.size = int(self.counts[USERS].sum())

    def _arranged(self, side: int, raw: list[Delayed], arrange: Any) -> list[Delayed]:
        spans, columns = list(pairwise(self.cuts[side])), self.cuts[1 - side][-1]
        makers = [partial(_compacted, partial(arrange, side, *span), columns) for span in spans]
        return persist(placed(self.homes, makers, raw))

    def gather(self, func: Callable[[_Block], np.ndarray], *sides: int) -> list[np.ndarray]:
        """For each of the sides, `func` of its blocks, joined."""
        return [np.concatenate(gather(func, self.blocks[side])) for side in sides]

    def seen(self) -> tuple[np.ndarray, np.ndarray]:
        (items,) = self.gather(lambda block: block.needs[block.entries.indices], USERS)
        return np.append(0, self.counts[USERS].cumsum()), items

    def fans(self) -> np.ndarray:
        return self.gather(lambda block: positive_counts(block.entries), ITEMS)[0]

    def sides(self, settings: Settings, features: Sequence[Any]) -> list[Side]:
        found = []
        for blocks, counts, cuts in zip(self.blocks, self.counts, self.cuts, strict=True):
            before = np.append(0, counts.cumsum())[cuts[:-1]]
            found.append(tasks([partial(_sample, at, self.size) for at in before], blocks))
        samples = [Entries._make([*joined(*(part[:4] for part in parts)), parts[0].kind]) for parts in compute(*found)]
        return [SpreadSide(side, self, settings, samples, features[side]) for side in (USERS, ITEMS)]


class SpreadSide(Side):
    def __init__(
        self, side: int, data: SpreadEntries, settings: Settings, samples: list[Entries], features: Any
    ) -> None:
        self.data, self.blocks, self.spans = data, data.blocks[side], list(pairwise(data.cuts[side]))
        super().__init__(side, settings, data.counts[side] > 0, samples[side], features)
        self.asked = samples[1 - side].indices  # the rows that the other side's sample refers to
        self.factors: list[Delayed] = []
        self.delivered: list[Delayed] = []  # for each block of the other side, the factors that it needs
        self.reports: list[_Report] = []
        self.basis: np.ndarray | None = None  # the factors are turned when they are next used
        # For each block of the other side, the rows that each block here sends it.
        needs = persist(tasks(repeat(lambda block: block.needs), data.blocks[1 - side]))
        cutters = [partial(_order, *span) for span in self.spans]
        self.orders = [persist(placed(data.homes, cutters, repeat(rows))) for rows in needs]

    def _adopt(self, funcs: list[Any], *inputs: Any) -> np.ndarray:
        """Replace each block's factors by ``func(block, *inputs)``, which also gives a loss; return their total."""
        results = placed(self.data.homes, funcs, self.blocks, *inputs)
        reports = []
        for (start, stop), result in zip(self.spans, results, strict=True):
            rows = self.asked[(start <= self.asked) & (self.asked < stop)] - start
            reports.append(task(partial(_report, self.settings, self.sample.kind, rows), result))
        # What the other side needs sets off at once, while the client plans the next step.
        homes, count = self.data.homes, len(results)
        sent = [placed(homes, repeat(_send), results, rows) for rows in self.orders]
        kept = persist(results + reports + placed(homes, repeat(_received), *zip(*sent, strict=True)))
        self.factors, self.delivered, self.basis = kept[:count], kept[2 * count :], None
        self.reports = list(compute(*kept[count : 2 * count]))
        return np.sum([report.loss for report in self.reports], axis=0)

    @property
    def rows(self) -> np.ndarray:  # type: ignore[override]
        """Gathered."""
        if not self.factors:
            return blank_rows(len(self.active), self.side, self.settings, self.dtype)
        return _assembled([rows for rows, _ in compute(*self.factors)], self.basis, self.side, self.settings)

    def weights(self) -> np.ndarray:
        return self.data.gather(lambda block: row_weights(block.entries), self.side)[0]

    def start(self, seed: int) -> None:
        before = [int(self.active[:start].sum()) for start, _ in self.spans]
        self._adopt([partial(_start, self.side, self.settings, seed, count) for count in before])

    def sampled_by(self, other: Side) -> np.ndarray:
        by_block = np.argsort(self.data.cuts[self.side].searchsorted(self.asked, "right"), kind="stable")
        return np.concatenate([report.sampled for report in self.reports])[by_block.argsort()]

    def gram(self) -> np.ndarray:
        return np.sum([report.gram for report in self.reports], axis=0)

    def turn(self, basis: np.ndarray) -> None:
        self.basis = basis if self.basis is None else (self.basis.astype(float) @ basis).astype(self.dtype)

    def solve(self, other: "SpreadSide", g: np.ndarray, steps: int) -> np.ndarray:
        step = partial(_solve, self.side, self.settings, self.basis, other.basis, g, steps)
        funcs = [partial(step, None if self.prior is None else self.prior[start:stop]) for start, stop in self.spans]
        delivered, other.delivered = other.delivered, []  # the workers can then drop them
        return self._adopt(funcs, delivered, *[self.factors] * bool(self.factors))


def _compacted(arrange: Callable[[Columns], Entries], count: int, columns: Columns) -> _Block:
    entries, present = arrange(columns), np.zeros(count, bool)
    present[entries.indices] = True
    needs = np.flatnonzero(present).astype(np.int32)
    if len(needs) < count:
        entries = entries._replace(indices=(np.cumsum(present, dtype=np.int32) - 1)[entries.indices])
    return _Block(entries, needs)


def _sample(before: int, total: int, block: _Block) -> Entries:
    sample = sample_of(block.entries, before, total)
    return sample._replace(indices=block.needs[sample.indices])


def _order(start: int, stop: int, needs: np.ndarray) -> np.ndarray:
    return needs[needs.searchsorted(start) : needs.searchsorted(stop)] - start


def _send(result: tuple[np.ndarray, np.ndarray], rows: np.ndarray) -> np.ndarray:
    return result[0] if len(rows) == len(result[0]) else result[0].take(rows, axis=0)


def _received(*pieces: np.ndarray) -> tuple[np.ndarray, ...]:
    return pieces


def _assembled(pieces: Sequence[np.ndarray], basis: np.ndarray | None, side: int, settings: Settings) -> np.ndarray:
    """The pieces one under another, turned."""
    sizes = [len(piece) for piece in pieces]
    rows = blank_rows(sum(sizes), side, settings, pieces[0].dtype)
    for piece, out in zip(pieces, np.split(rows, np.cumsum(sizes)[:-1]), strict=True):
        if basis is None:
            out[...] = piece
        else:
            rotated(piece, basis, out)
    return rows


def _start(side: int, settings: Settings, seed: int, before: int, block: _Block) -> tuple[np.ndarray, np.ndarray]:
    local = LocalSide(side, block.entries, settings)
    local.start(seed, before)
    return local.rows, np.zeros(2)


def _solve(
    side: int,
    settings: Settings,
    own_basis: np.ndarray | None,
    other_basis: np.ndarray | None,
    g: np.ndarray,
    steps: int,
    prior: np.ndarray | None,
    block: _Block,
    pieces: Sequence[np.ndarray],
    last: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """A block's new factors, and their objective with its penalty."""
    with np.errstate(over="ignore", invalid="ignore"):
        rows = None if last is None else _assembled([last[0]], own_basis, side, settings)
        local = LocalSide(side, block.entries, settings, rows=rows)
        local.prior = prior
        loss = local.solve_against(_assembled(pieces, other_basis, 1 - side, settings), g, steps)
    return local.rows, loss


def _report(settings: Settings, kind: int, asked: np.ndarray, result: tuple[np.ndarray, np.ndarray]) -> _Report:
    rows, loss = result
    with np.errstate(over="ignore", invalid="ignore"):
        return _Report(loss, implicit_gram(rows, settings) if kind == IMPLICIT else None, rows[asked])
