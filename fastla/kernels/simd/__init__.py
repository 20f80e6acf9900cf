"""Explicit vectors for kernels, one source for every instruction set.

A `Vec` is one register or several side by side. It has ``+ - * /``, negation, ``abs`` and comparisons, with another
`Vec` or a scalar; a comparison gives a mask, which has ``&`` and ``|``. Where a function takes `width`, that is a
constant number of registers, or a `Vec` or `Ptr` whose lane count to match.
"""

from fastla.kernels.simd.elementary import exp, tanh
from fastla.kernels.simd.memory import gather, load, load_first, prefetch, row_pointers, store, store_first, transpose
from fastla.kernels.simd.vector import (
    Vec,
    any_lane,
    convert,
    first_lane,
    fma,
    iota,
    lanes,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    reduce_sum,
    splat,
    sqrt,
    where,
)

__all__ = [
    "Vec",
    "any_lane",
    "convert",
    "exp",
    "first_lane",
    "fma",
    "gather",
    "iota",
    "lanes",
    "load",
    "load_first",
    "maximum",
    "minimum",
    "prefetch",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "row_pointers",
    "splat",
    "sqrt",
    "store",
    "store_first",
    "tanh",
    "transpose",
    "where",
]
