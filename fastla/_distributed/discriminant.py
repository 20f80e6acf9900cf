"""Labelled rows that stay in their blocks. Each block finds its own labels, so they take no pass of their own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastla._checks import as_floats
from fastla._distributed.blocks import Blocks, block_matrix, block_weights, require_weight, width
from fastla._distributed.graph import require_room
from fastla._solvers.discriminant import Classes, Labelled, Pool, merge_pools, pooled_ledoit_wolf

ReadLabels = Callable[[Any, int], tuple[np.ndarray, np.ndarray]]


class SpreadLabelled:
    """``read_labels(y, n)`` gives the distinct labels of a block of n rows, and each row's place among them."""

    def __init__(self, X: Any, y: Any, weights: Any, dtype: np.dtype, read_labels: ReadLabels) -> None:
        require_room(width(X))
        self.blocks, self.dtype = Blocks(X, y=y, sample_weight=weights), dtype
        self._read = partial(_labelled, dtype, read_labels)

    def pool(self, each: bool) -> Pool:
        pool = self.blocks.reduce(partial(_pool, self._read, each), partial(merge_pools, each))
        require_weight(pool.classes.weights.sum())
        return pool

    def ledoit_wolf(self, pool: Pool) -> tuple[np.ndarray, np.ndarray]:
        """This takes a second pass, about the means of the first."""
        func = partial(_fourth_powers, self._read, pool.labels, pool.classes)
        return pooled_ledoit_wolf(pool, lambda variances: self.blocks.reduce(partial(func, variances), sum))


def _labelled(dtype: np.dtype, read_labels: ReadLabels, x: Any, y: Any, weights: Any) -> tuple[np.ndarray, Labelled]:
    labels, codes = read_labels(y, n := x.shape[0])
    return labels, Labelled(as_floats(block_matrix(x, dtype), "X"), codes, len(labels), block_weights(weights, n))


def _pool(read: Any, each: bool, *part: Any) -> Pool:
    labels, block = read(*part)
    return block.pool(labels, each)


def _fourth_powers(read: Any, labels: np.ndarray, classes: Classes, variances: np.ndarray, *part: Any) -> np.ndarray:
    own, block = read(*part)
    places, members, sums = np.searchsorted(labels, own), block.members(), np.zeros(len(labels))
    block.classes = Classes(*(field[places] for field in classes))
    sums[places] = [block.fourth_powers(rows, variances[place]) for rows, place in zip(members, places, strict=True)]
    return sums
