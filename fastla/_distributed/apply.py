"""A fitted estimator's row-wise method as a lazy Dask collection."""

from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from fastla._distributed.blocks import NO_ROWS, Blocks, known_lengths, row_blocks
from fastla._distributed.graph import compute, tasks


def by_blocks(method: Callable[[Any, Any], Any], model: Any, X: Any, example: Any) -> Any:
    """``method(model, block)`` for each block of X. `example` is its result for some row.

    The result is a data frame if `example` is a pandas one, and otherwise an array.
    """
    shared = dask.delayed(model, traverse=False)  # so that each worker gets it once
    frame = hasattr(example, "iloc")
    empty = example.iloc[:0] if frame else example[:0]
    blocks: Any = tasks(repeat(partial(_apply, method, empty)), repeat(shared), row_blocks(X))
    if frame:
        from dask.dataframe import from_delayed

        return from_delayed(blocks, meta=empty)
    lengths = known_lengths(X) or [np.nan] * len(blocks)
    name = f"rows-{blocks[0].key[0]}"
    layer: Any = {(name, i, *[0] * (empty.ndim - 1)): block.key for i, block in enumerate(blocks)}
    graph = HighLevelGraph.from_collections(name, layer, blocks[:1])
    return da.Array(graph, name, (tuple(lengths), *zip(empty.shape[1:])), meta=empty)


def _apply(method: Callable[[Any, Any], Any], empty: Any, model: Any, block: Any) -> Any:
    return method(model, block) if block.shape[0] else empty


def with_predictions(predict: Callable[[Any, Any], Any], model: Any, X: Any, y: Any, weights: Any) -> list[Any]:
    """The predictions for X, y and the weights, gathered in one pass."""
    parts = Blocks(X, y=y, sample_weight=weights).map(partial(_predicted, predict), dask.delayed(model, traverse=False))
    if not (found := [rows for rows in compute(*parts) if rows]):
        raise ValueError(NO_ROWS)
    return [same[0] if np.ndim(same[0]) == 0 else np.concatenate(same) for same in zip(*found, strict=True)]


def _predicted(predict: Callable[[Any, Any], Any], model: Any, x: Any, y: Any, weights: Any) -> tuple[Any, ...]:
    return predict(model, x), y, weights
