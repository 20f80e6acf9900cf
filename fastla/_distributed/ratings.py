"""Shuffling observations into blocks of consecutive users and blocks of consecutive items."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
from dask.delayed import Delayed

from fastla._distributed.graph import compute, cores, gather, persist, placed, task, tasks, tree
from fastla._solvers.als import ITEMS, ROW_COST, USERS
from fastla._solvers.entries import group

_LARGEST_BLOCK = 1 << 25  # observations

Columns = tuple[Any, ...]  # the users' and the items' int32 numbers, the values, and the weights or None


class Shuffled(NamedTuple):
    """Block b of a side has the `Columns` of rows ``cuts[b]:cuts[b + 1]`` in their given order, on ``homes[b]``."""

    blocks: list[list[Delayed]]
    cuts: list[np.ndarray]
    homes: list[str | None]

    def each(self, func: Callable[[Columns], Any]) -> list[Any]:
        """`func` of each block of users."""
        return gather(func, self.blocks[USERS])

    def changed(self, func: Callable[[Columns], Columns]) -> "Shuffled":
        """With `func` applied to every block, which must keep its rows."""
        return self._replace(blocks=[placed(self.homes, repeat(func), own) for own in self.blocks])


def shuffle(parts: Sequence[Delayed], shape: tuple[int, int], size: int) -> Shuffled:
    """Move the `size` observations of `parts` into blocks of about equal work, at least one for each core."""
    homes = cores()
    homes *= math.ceil(size / (_LARGEST_BLOCK * len(homes)))
    parts = persist(parts)
    counts = [tree(sum, tasks(repeat(partial(_count, side, shape[side])), parts)) for side in (USERS, ITEMS)]
    cuts = compute(*[task(partial(_cut, len(homes)), count) for count in counts])
    blocks = []
    for side, own in enumerate(cuts):
        split = tasks(repeat(partial(_split, side, own)), parts)
        pieces = [tasks(repeat(partial(_piece, block)), split) for block in range(len(own) - 1)]
        blocks.append(placed(homes, repeat(joined), *zip(*pieces, strict=True)))
    kept = persist(blocks[USERS] + blocks[ITEMS])
    return Shuffled([kept[: len(blocks[USERS])], kept[len(blocks[USERS]) :]], list(cuts), homes)


def joined(*pieces: Columns) -> Columns:
    return tuple(None if same[0] is None else np.concatenate(same) for same in zip(*pieces, strict=True))


def _piece(block: int, pieces: list[Columns]) -> Columns:
    return pieces[block]


def _count(side: int, rows: int, part: Columns) -> np.ndarray:
    return np.bincount(part[side], minlength=rows)


def _cut(blocks: int, counts: np.ndarray) -> np.ndarray:
    work = np.cumsum(counts + ROW_COST)
    return np.unique(np.r_[0, work.searchsorted(work[-1] * np.arange(1, blocks) // blocks), len(counts)])


def _split(side: int, cuts: np.ndarray, part: Columns) -> list[Columns]:
    users, items, values, weights = part
    if not len(values):
        return [part] * (len(cuts) - 1)
    keys = np.repeat(np.arange(len(cuts) - 1, dtype=np.int32), np.diff(cuts))[part[side]]
    bounds, users, values, _, _ = group(keys, len(cuts) - 1, users, values, None, False)
    _, items, moved, _, _ = group(keys, len(cuts) - 1, items, part[2] if weights is None else weights, None, False)
    columns = users, items, values, None if weights is None else moved
    return [tuple(None if column is None else column[a:b] for column in columns) for a, b in pairwise(bounds)]
