"""Interactions in a Dask collection. It is imported only when there is one."""

from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from fastla._distributed.als import SpreadEntries
from fastla._distributed.blocks import Blocks, block_weights, require_weight, width
from fastla._distributed.graph import compute, gather, persist, task, tasks, tree
from fastla._distributed.ratings import Columns, Shuffled, joined, shuffle
from fastla._solvers.als import ITEMS
from fastla.kernels.als import Entries
from fastla.recommend._data import SIDES, Interactions, arrange, by_items, read_interactions
from fastla.recommend._ids import union

Ids = tuple[np.ndarray, np.ndarray]


def read_spread(X: Any, y: Any, sample_weight: Any, implicit: bool, name: str) -> "Partitions":
    """Read each block of X once, as `read_interactions` does."""
    if y is None or width(X, name) != 2:
        raise ValueError(
            f"A Dask {name} must be a data frame with the three columns user, item and value, "
            "or have two columns of user and item ids, with the values as y."
        )
    data = Partitions(persist(Blocks(X, y=y, sample_weight=sample_weight).map(partial(_read, implicit, name))), name)
    if sample_weight is not None:
        require_weight(data.size)
    return data


class Partitions:
    """Observations as they were read, each part with ids of its own."""

    def __init__(self, parts: list[Any], name: str) -> None:
        sizes = gather(lambda part: part and part.size, parts)
        self.parts = [part for part, size in zip(parts, sizes, strict=True) if size is not None]
        if not self.parts:
            raise ValueError(f"{name} has no observed entries.")
        (self._ids,) = persist([tree(_united, tasks(repeat(lambda part: part.ids), self.parts))])
        self.ids, self.size = compute(self._ids)[0], sum(filter(None, sizes))

    def _numbered(self, ids: Ids) -> list[Any]:
        extra = tuple(own[:0] if new is own else np.setdiff1d(new, own) for new, own in zip(ids, self.ids, strict=True))
        known = task(lambda own: _united([own, extra]), self._ids)
        return tasks(repeat(_numbered), repeat(known), self.parts)

    def among(self, ids: Ids) -> "SpreadInteractions":
        """Shuffled into blocks, for known ids that include these."""
        return SpreadInteractions(ids, shuffle(self._numbered(ids), (len(ids[0]), len(ids[1])), self.size), self.size)

    def gathered(self) -> Interactions:
        return _interactions(self.ids, joined(*compute(*self._numbered(self.ids))))


class SpreadInteractions:
    """Has the methods of `Interactions` that a fit uses. Inside a block, only the lengths of the ids are known."""

    def __init__(self, ids: Ids, blocks: Shuffled, size: int) -> None:
        self.ids, self.blocks, self.size = ids, blocks, size
        self._numbers = range(len(ids[0])), range(len(ids[1]))

    def each(self, func: Callable[[Interactions], Any]) -> list[Any]:
        found = self.blocks.each(partial(_unless_empty, func, self._numbers))
        return [result for result in found if result is not None]

    def split(self, drawn: Callable[[Interactions], np.ndarray]) -> tuple["SpreadInteractions", Interactions]:
        """Those that are drawn are gathered."""
        held = _interactions(self.ids, joined(*self.blocks.each(partial(_taken, drawn, True, self._numbers))))
        rest = self.blocks.changed(partial(_taken, drawn, False, self._numbers))
        return SpreadInteractions(self.ids, rest, self.size - held.size), held

    def arranged(self, convert: Callable[[np.ndarray], np.ndarray], implicit: bool) -> SpreadEntries:
        return SpreadEntries(self.blocks, partial(_arranged, convert, implicit, self._numbers))


def _read(implicit: bool, name: str, X: Any, y: Any, weights: Any) -> Interactions:
    weights = block_weights(weights, X.shape[0])
    if weights is None or weights.any():
        return read_interactions(X, y, weights, implicit, name)
    data = read_interactions(X, y, None, False, name)
    return data._replace(weights=weights).take(weights > 0)


def _united(parts: list[Any]) -> Ids:
    known = list(parts[0])
    for part in parts[1:]:
        known = [union(known[side], part[side], f"Some {SIDES[side]} ids") for side in range(2)]
    return known[0], known[1]


def _interactions(ids: Any, columns: Columns) -> Interactions:
    return Interactions(ids, (columns[0], columns[1]), *columns[2:])


def _columns(data: Interactions) -> Columns:
    return *data.codes, data.values, data.weights


def _numbered(ids: Ids, part: Interactions) -> Columns:
    return _columns(part.among(ids))


def _unless_empty(func: Callable[[Interactions], Any], ids: Any, columns: Columns) -> Any:
    return func(_interactions(ids, columns)) if len(columns[0]) else None


def _taken(drawn: Callable[[Interactions], np.ndarray], inside: bool, ids: Any, columns: Columns) -> Columns:
    data = _interactions(ids, columns)
    return _columns(data.take(drawn(data) == inside))


def _arranged(convert: Any, implicit: bool, ids: Any, side: int, start: int, stop: int, columns: Columns) -> Entries:
    ids, own = list(ids), list(columns)
    ids[side], own[side] = range(stop - start), columns[side] - np.int32(start)
    data = _interactions(ids, tuple(own))
    if side == ITEMS and not implicit:
        return by_items(data, convert(data.values), implicit)
    return arrange(data, convert(data.values), implicit)[side]
