"""A fitted estimator's row-wise method as a lazy Dask collection."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np

from fastla._distributed.blocks import NO_ROWS, Blocks, known_lengths, row_blocks
from fastla._distributed.graph import compute, task


def by_blocks(method: Callable[[Any, Any], Any], model: Any, X: Any, example: Any) -> Any:
    """``method(model, block)`` for each block of X. `example` is its result for some row.

    The result is a data frame if `example` is a pandas one, and otherwise an array.
    """
    shared = dask.delayed(model, traverse=False)  # so that each worker gets it once
    frame = hasattr(example, "iloc")
    empty = example.iloc[:0] if frame else example[:0]
    blocks = [task(partial(_apply, method, empty), shared, block) for block in row_blocks(X)]
    if frame:
        from dask.dataframe import from_delayed

        return from_delayed(blocks, meta=empty)
    lengths = known_lengths(X) or [np.nan] * len(blocks)
    shapes = [(length, *empty.shape[1:]) for length in lengths]
    return da.concatenate([da.from_delayed(*pair, meta=empty) for pair in zip(blocks, shapes, strict=True)])


def _apply(method: Callable[[Any, Any], Any], empty: Any, model: Any, block: Any) -> Any:
    return method(model, block) if block.shape[0] else empty


def with_predictions(predict: Callable[[Any, Any], Any], model: Any, X: Any, y: Any, weights: Any) -> list[Any]:
    """The predictions for X, y and the weights, gathered in one pass."""
    shared, parts = dask.delayed(model, traverse=False), Blocks(X, y=y, sample_weight=weights).parts
    found = [rows for rows in compute(*[task(partial(_predicted, predict), shared, part) for part in parts]) if rows]
    if not found:
        raise ValueError(NO_ROWS)
    return [same[0] if np.ndim(same[0]) == 0 else np.concatenate(same) for same in zip(*found, strict=True)]


def _predicted(predict: Callable[[Any, Any], Any], model: Any, part: tuple[Any, ...]) -> tuple[Any, ...]:
    return (predict(model, part[0]), *part[1:]) if part[0].shape[0] else ()
