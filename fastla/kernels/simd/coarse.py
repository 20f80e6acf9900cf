"""Rounded copies of vectors, whose dot products are quick and have a known error.

A copy is a row of 32-bit words in a float32 array, so that `pack` can move it. On x86 a word is two int16 values,
since one instruction multiplies and adds such pairs at twice the rate of float32. Elsewhere it is one float32.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastla._runtime.machine import MACHINE
from fastla.kernels.simd.memory import emit_store
from fastla.kernels.simd.vector import I32, emit_math, emit_shuffle
from fastla.kernels.tile import _tile, product_tile

PER_WORD = 1 if MACHINE.name == "neon" else 2
LENGTH = 32000.0  # of a vector that is to be rounded: its elements fit in int16, and its products in int32
_I16 = ir.IntType(16)


def cosine_error(size: int) -> float:
    """A bound on the error in ``dot / LENGTH^2`` for two copies of vectors of this size, with room for float32."""
    return 2e-6 + (1.01 * size**0.5 / LENGTH + size / LENGTH**2 if PER_WORD == 2 else size * 2.0**-23)


@intrinsic
def store_coarse(typing: Any, words: Any, at: Any, vec: Any) -> Any:
    """Round `vec` into the row `words`, from value number `at` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if PER_WORD == 1:
            return emit_store(builder, builder.gep(args[0], [args[1]]), args[2])
        whole = builder.fptosi(emit_math(builder, "rint", args[2]), ir.VectorType(I32, vec.count))
        short = builder.trunc(whole, ir.VectorType(_I16, vec.count))
        target = builder.gep(builder.bitcast(args[0], _I16.as_pointer()), [args[1]])
        builder.store(short, builder.bitcast(target, short.type.as_pointer()), align=2)

    return types.none(words, types.intp, vec), generate


def _add_pairs(builder: Any, a: Any, b: Any, total: Any) -> Any:
    count = total.type.count
    a, b = (builder.sext(builder.bitcast(v, ir.VectorType(_I16, 2 * count)), ir.VectorType(I32, 2 * count)) for v in (a, b))
    products = builder.mul(a, b)
    sums = builder.add(*(emit_shuffle(builder, products, products, range(odd, 2 * count, 2)) for odd in (0, 1)))
    return builder.bitcast(builder.add(sums, builder.bitcast(total, sums.type)), total.type)


coarse_tile = _tile("coarse_tile", _add_pairs, 1) if PER_WORD == 2 else product_tile


@intrinsic
def coarse_value(typing: Any, vec: Any) -> Any:
    """A row of a `coarse_tile` as float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if PER_WORD == 1:
            return args[0]
        return builder.sitofp(builder.bitcast(args[0], ir.VectorType(I32, vec.count)), args[0].type)

    return vec(vec), generate
