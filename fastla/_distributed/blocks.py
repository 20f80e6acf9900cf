"""Dask arrays and data frames as blocks of whole rows, with the targets and weights that go with each block."""

import math
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from fastla._checks import FLOAT64, as_floats, as_sparse, as_weights, is_sparse
from fastla._distributed.graph import compute, gather, tasks, tree
from fastla._solvers.lazy import lazy

NO_ROWS = "X must have at least one row; all its blocks are empty."


def is_frame(value: Any) -> bool:
    """Whether `value` is a Dask data frame or series."""
    return hasattr(type(value), "map_partitions") and hasattr(type(value), "ndim")


def width(value: Any, name: str = "X") -> int:
    """The columns of a Dask matrix, found without computing it."""
    if not (isinstance(value, da.Array) or is_frame(value)):
        raise ValueError(f"{name} must be a Dask array or data frame; got a {type(value).__name__}.")
    if value.ndim != 2:
        raise ValueError(f"{name} must be 2-D, with one row a sample; got {value.ndim} dimensions.")
    columns = len(value.columns) if is_frame(value) else value.shape[1]
    if math.isnan(columns):
        raise ValueError(f"The number of columns of {name} is unknown; call its compute_chunk_sizes() first.")
    return columns


def example_row(X: Any) -> Any:
    """A made-up row with the columns and dtypes of X."""
    columns = width(X)
    return X._meta_nonempty.iloc[:1] if is_frame(X) else np.ones((1, columns), X.dtype)


def row_blocks(value: Any) -> list[Delayed]:
    if is_frame(value):
        return value.to_delayed()
    # Fusing each array's graph on its own would compute what X and y share twice.
    whole_rows = value.rechunk(dict.fromkeys(range(1, value.ndim), -1))
    return list(whole_rows.to_delayed(optimize_graph=False).ravel())


def known_lengths(value: Any) -> tuple[int, ...] | None:
    return None if is_frame(value) or math.isnan(value.shape[0]) else value.chunks[0]


class Blocks:
    """X and, by name, what has an entry for each of its rows: a Dask collection, an array, a number or None.

    A part is a tuple with a block of every one of them. They are matched by position, never by index.
    """

    def __init__(self, X: Any, **others: Any) -> None:
        self.X = X
        values = {"X": X} | others
        by_row = {name: v for name, v in values.items() if is_frame(v) or isinstance(v, da.Array) or np.ndim(v)}
        bundle = partial(_bundle, {name: None if name in by_row else v for name, v in values.items()}, list(by_row))
        given = list(by_row.values())
        if all(is_frame(v) and v.npartitions == X.npartitions for v in given):
            # One expression: optimised apart, the columns of a shuffled frame could come in different orders.
            options = {"enforce_metadata": False, "transform_divisions": False, "align_dataframes": False}
            self._inputs = [X.map_partitions(bundle, *given[1:], meta=X._meta, **options).to_delayed()]
            self._bundle: Callable[..., tuple[Any, ...]] = tuple
        else:
            self._inputs = [row_blocks(X)] + [self._matched(value, name) for name, value in list(by_row.items())[1:]]
            self._bundle = bundle

    @lazy
    def lengths(self) -> tuple[int, ...]:
        """The rows of each block. If Dask does not know them, they take a pass."""
        return known_lengths(self.X) or _counted(self.X)

    def _matched(self, value: Any, name: str) -> list[Delayed]:
        """`value` cut as X is."""
        if not (is_frame(value) or isinstance(value, da.Array)):
            value = da.from_array(np.asanyarray(value), chunks=-1, name=False)
        elif not known_lengths(value):
            if not known_lengths(self.X) and _count(value) == _count(self.X):
                return row_blocks(value)
            own = _counted(value)
            if is_frame(value):
                value = value.to_dask_array(lengths=own)
            else:
                value = da.Array(value.dask, value.name, (own, *value.chunks[1:]), meta=value._meta)
        if value.shape[:1] != (sum(self.lengths),):
            raise ValueError(f"{name} must have one row for each of the {sum(self.lengths)} of X; got {value.shape}.")
        return row_blocks(value.rechunk({0: self.lengths}))

    def map(self, func: Any, *shared: Delayed) -> list[Delayed]:
        """``func(*shared, *part)`` for each part, or None if it has no rows.

        `func` may be a list, with None for the parts to leave out.
        """
        funcs = func if isinstance(func, list) else [func] * len(self._inputs[0])
        calls = [own and partial(_on_part, own, self._bundle, len(shared)) for own in funcs]
        return tasks(calls, *map(repeat, shared), *self._inputs)

    def reduce(self, func: Any, merge: Callable[[list[Any]], Any]) -> Any:
        """One pass: the results of `map`, merged."""
        results = self.map(func)
        if not results or (result := compute(tree(merge, results))[0]) is None:
            raise ValueError(NO_ROWS)
        return result


def _count(value: Any) -> int:
    return value.npartitions if is_frame(value) else value.numblocks[0]


def _counted(value: Any) -> tuple[int, ...]:
    return tuple(gather(_length, row_blocks(value)))


def _length(block: Any) -> int:
    return block.shape[0]


def _bundle(constants: dict[str, Any], names: list[str], *blocks: Any) -> tuple[Any, ...]:
    for name, block in zip(names, blocks, strict=True):
        if block.shape[0] != blocks[0].shape[0]:
            sizes = f"a block of X has {blocks[0].shape[0]} rows, and that of {name} has {block.shape[0]}"
            raise ValueError(f"X and {name} must be cut into the same blocks where their sizes are unknown: {sizes}.")
    return tuple((constants | dict(zip(names, blocks, strict=True))).values())


def _on_part(func: Callable[..., Any], bundle: Callable[..., tuple[Any, ...]], shared: int, *inputs: Any) -> Any:
    part = bundle(*inputs[shared:])
    return func(*inputs[:shared], *part) if part[0].shape[0] else None


def block_matrix(x: Any, dtype: np.dtype) -> Any:
    """A block of X as the solvers take it, but for NaN and infinity."""
    if is_sparse(x):
        return as_sparse(x, "X")
    return as_floats(x.to_numpy(dtype, na_value=np.nan) if hasattr(x, "iloc") else x, "X")


def block_weights(value: Any, n: int) -> np.ndarray | None:
    """Like `as_weights`, but those of one block may all be zero."""
    if value is None:
        return None
    weights = as_floats(value, "sample_weight")
    return np.zeros(n, FLOAT64) if weights.shape in ((), (n,)) and not weights.any() else as_weights(weights, n)


def require_weight(total: float) -> None:
    as_weights(total, 1)
