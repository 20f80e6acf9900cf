"""Dask arrays and data frames as blocks of whole rows, with the targets and weights that go with each block."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise, repeat
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from fastla._checks import FLOAT64, as_floats, as_sparse, as_weights, is_sparse
from fastla._distributed.graph import compute, fused, gather, layer, persist, shuffles, tasks, tree
from fastla._solvers.lazy import lazy

NO_ROWS = "X must have at least one row; all its blocks are empty."
_ORDER = (
    "X and {0} have the same index in different orders, but are matched by position; note that dd.from_pandas sorts "
    "by the index. Put both in one data frame, or pass sort=False."
)
_SORTED = (
    "dd.from_pandas sorted the rows of X by their index, and {0} has no index to show that it is in that order. Put "
    "both in one data frame, pass sort=False, or pass {0} as a series that is sorted by its index."
)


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
    if not is_frame(X):
        return np.ones((1, columns), X.dtype)
    row = X._meta_nonempty.iloc[:1].copy()
    for place, dtype in enumerate(row.dtypes):
        if dtype.kind in "OU":  # only the blocks can tell whether categories, objects or text are numbers
            row.isetitem(place, 1.0)
    return row


def per_row(value: Any, name: str) -> Any:
    """What goes with the rows of X, where a Dask number is computed."""
    if isinstance(value, Delayed) or is_sparse(value):
        raise ValueError(f"{name} must be a dense array or a series, of Dask or not; got a {type(value).__name__}.")
    return value.compute() if hasattr(type(value), "compute") and np.ndim(value) == 0 else value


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

    A part is a tuple with a block of every one of them. They are matched by position, never by index, and refused
    where it shows that the same rows are in different orders.
    """

    def __init__(self, X: Any, **others: Any) -> None:
        self.X, self._settled = X, False
        values = {"X": X} | {name: per_row(value, name) for name, value in others.items()}
        by_row = {name: v for name, v in values.items() if is_frame(v) or isinstance(v, da.Array) or np.ndim(v)}
        alike = [name for name, v in by_row.items() if is_frame(X) and is_frame(v) and v.npartitions == X.npartitions]
        if alike:  # One expression: optimised apart, the columns of a shuffled frame could come in different orders.
            options = {"enforce_metadata": False, "transform_divisions": False, "align_dataframes": False}
            first = X.map_partitions(_together, *map(by_row.get, alike[1:]), meta=X._meta, **options).to_delayed()
        else:
            first = row_blocks(X)
        apart = [name for name in list(by_row)[1:] if name not in alike]
        self._inputs = [first] + [self._matched(by_row[name], name, first) for name in apart]
        constants = {name: None if name in by_row else value for name, value in values.items()}
        self._bundle = partial(_bundle, constants, (alike or ["X"]) + apart, bool(alike))

    @lazy
    def lengths(self) -> tuple[int, ...]:
        """The rows of each block. If Dask does not know them, they take a pass."""
        return known_lengths(self.X) or tuple(gather(_length, row_blocks(self.X)))

    def _matched(self, value: Any, name: str, first: list[Delayed]) -> list[Delayed]:
        """`value` cut as X is, whose blocks are `first`."""
        if not (is_frame(value) or isinstance(value, da.Array)):
            if not hasattr(value, "iloc") and is_frame(self.X) and _sorted_on_entry(self.X):
                raise ValueError(_SORTED.format(name))
            rows = value.iloc if hasattr(value, "iloc") else (value := np.asanyarray(value))
            if hasattr(value, "iloc") and is_frame(self.X) and _sorted_apart(self.X, value.index):
                raise ValueError(_ORDER.format(name))
            return tasks([partial(_same, rows[a:b]) for a, b in self._spans(len(value), name)])
        blocks = row_blocks(value)
        if (theirs := shuffles(blocks)) and (ours := shuffles(first)) - theirs and theirs - ours:
            raise ValueError(
                f"X and {name} are shuffled separately, so their rows may come in different orders. Pass columns of "
                "one data frame as they are, not as arrays, or persist() the frame first."
            )
        if not (own := known_lengths(value)):
            if not known_lengths(self.X) and len(blocks) == len(first):
                return blocks
            own = tuple(gather(_length, blocks))
        spans = self._spans(sum(own), name)
        if own == self.lengths:
            return blocks
        if not is_frame(value):
            value = da.Array(value.dask, value.name, (own, *value.chunks[1:]), meta=value._meta)
            return row_blocks(value.rechunk({0: self.lengths}))
        starts, cut = np.cumsum([0, *own[:-1]]), []
        for start, stop in spans:
            low = int(starts.searchsorted(start, "right")) - 1
            sources = blocks[low : max(low + 1, int(starts.searchsorted(stop)))]
            cut.append((partial(_rows_of, slice(start - starts[low], stop - starts[low])), sources))
        return layer(cut)

    def _spans(self, count: int, name: str) -> list[tuple[int, int]]:
        if count != sum(self.lengths):
            raise ValueError(f"{name} must have one row for each of the {sum(self.lengths)} of X; got {count}.")
        return list(pairwise(np.cumsum([0, *self.lengths]).tolist()))

    def settle(self) -> None:
        """Keep blocks that come from a shuffle, so that later passes find their rows in the same order."""
        if not self._settled and any(map(shuffles, self._inputs)):
            kept = iter(persist([block for blocks in self._inputs for block in blocks]))
            self._inputs = [[next(kept) for _ in blocks] for blocks in self._inputs]
        self._settled = True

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
        if not results or (result := compute(tree(merge, fused(results)))[0]) is None:
            raise ValueError(NO_ROWS)
        return result


def _sorted_on_entry(X: Any) -> bool:
    """Whether the frame X comes from a pandas one whose rows Dask put in another order."""
    from dask.dataframe.dask_expr.io import FromPandas

    sources = X.expr.find_operations(FromPandas)
    return any(source.sort and not source.operand("frame").index.is_monotonic_increasing for source in sources)


def _sorted_apart(X: Any, index: Any) -> bool:
    """Whether the frame X is sorted by an index with the same ends as this one, which is not sorted."""
    if not X.known_divisions or index.is_monotonic_increasing or index.dtype.kind != X.index.dtype.kind:
        return False
    return len(index) > 1 and list(index.sort_values()[[0, -1]]) == [X.divisions[0], X.divisions[-1]]


def _reordered(first: Any, second: Any) -> bool:
    """Whether two indexes have the same labels in different orders."""
    alike = (first.dtype.kind, first.nlevels) == (second.dtype.kind, second.nlevels)
    return alike and not first.equals(second) and first.isin(second).all() and second.isin(first).all()


def _same(block: Any) -> Any:
    return block


def _together(*blocks: Any) -> tuple[Any, ...]:
    return blocks


def _rows_of(span: slice, *frames: Any) -> Any:
    from pandas import concat

    return concat([frame for frame in frames if len(frame)] or frames).iloc[span]


def _length(block: Any) -> int:
    return block.shape[0]


def _bundle(constants: dict[str, Any], names: list[str], packed: bool, *blocks: Any) -> tuple[Any, ...]:
    blocks = blocks[0] + blocks[1:] if packed else blocks
    x = blocks[0]
    for name, block in zip(names, blocks, strict=True):
        if block.shape[0] != x.shape[0]:
            sizes = f"a block of X has {x.shape[0]} rows, and that of {name} has {block.shape[0]}"
            raise ValueError(f"X and {name} must be cut into the same blocks where their sizes are unknown: {sizes}.")
        if hasattr(x, "iloc") and hasattr(block, "iloc") and _reordered(x.index, block.index):
            raise ValueError(_ORDER.format(name))
    return tuple((constants | dict(zip(names, blocks, strict=True))).values())


def _on_part(func: Callable[..., Any], bundle: Callable[..., tuple[Any, ...]], shared: int, *inputs: Any) -> Any:
    part = bundle(*inputs[shared:])
    return func(*inputs[:shared], *part) if part[0].shape[0] else None


def block_matrix(x: Any, dtype: np.dtype) -> Any:
    """A block of X as the solvers take it, but for NaN and infinity."""
    if is_sparse(x):
        return as_sparse(x, "X")
    try:
        x = x.to_numpy(dtype, na_value=np.nan) if hasattr(x, "iloc") else x
    except (TypeError, ValueError) as error:
        raise ValueError(f"Invalid X: {error}") from error
    return as_floats(x, "X")


def block_weights(value: Any, n: int) -> np.ndarray | None:
    """Like `as_weights`, but those of one block may all be zero."""
    if value is None:
        return None
    weights = as_floats(value, "sample_weight")
    return np.zeros(n, FLOAT64) if weights.shape in ((), (n,)) and not weights.any() else as_weights(weights, n)


def require_weight(total: float) -> None:
    as_weights(total, 1)
