"""Checks that the functions of `fastla.nn` share."""

from typing import Any

import numpy as np

from fastla._checks import FLOAT64, as_floats


def as_common_floats(**arrays: Any) -> list[np.ndarray]:
    """The arguments in one dtype: float32 if they all have it, and float64 otherwise."""
    checked = list(map(as_floats, arrays.values(), arrays))
    for array in checked:
        if array.itemsize != checked[0].itemsize:
            return [array.astype(FLOAT64, copy=False) for array in checked]
    return checked


def as_shaped(value: Any, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`value` as a C-ordered array of `dtype`, which must have this shape."""
    array = as_floats(value, name)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}; got {array.shape}.")
    return np.asarray(array, dtype, order="C")
