"""Rounded copies of vectors, whose dot products are quick and have a known error.

A copy is a row of 32-bit words in a float32 array, so that `pack` can move it. On x86 a word is two int16 values,
which multiply at twice the rate of float32; elsewhere it is one float32.

A word may also be four bytes, for twice the rate again. One operand is then unsigned (it has 128 added), each pair of
products must fit in int16, and sums are kept modulo 2^16 in two halves: one for the values whose number modulo 4 is 0
or 1, and one for the others. So each half of the true dot product must fit in int16 too.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastla._runtime.machine import MACHINE
from fastla._runtime.views import I64
from fastla.kernels.simd.memory import emit_load, emit_loop, emit_store
from fastla.kernels.simd.vector import I32, emit_math, emit_shuffle, emit_splat, vec_type

PER_WORD = 1 if MACHINE.name == "neon" else 2
HAS_BYTES = MACHINE.name in ("avx2", "avx512")
LENGTH = 32000.0  # of a vector that is to be rounded: its elements fit in int16, and its products in int32
_I8, _I16 = ir.IntType(8), ir.IntType(16)


def cosine_error(size: int) -> float:
    """A bound on the error in ``dot / LENGTH^2`` for two copies of vectors of this size, with room for float32."""
    return 2e-6 + (1.01 * size**0.5 / LENGTH + size / LENGTH**2 if PER_WORD == 2 else size * 2.0**-23)


def _store_rounded(element: Any) -> Any:
    def store(typing: Any, words: Any, at: Any, vec: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            if element is None:
                emit_store(builder, builder.gep(args[0], [args[1]]), args[2])
                return args[2]
            whole = emit_math(builder, "rint", args[2])
            short = builder.trunc(
                builder.fptosi(whole, ir.VectorType(I32, vec.count)), ir.VectorType(element, vec.count)
            )
            target = builder.gep(builder.bitcast(args[0], element.as_pointer()), [args[1]])
            builder.store(short, builder.bitcast(target, short.type.as_pointer()), align=1)
            return whole

        return vec(words, types.intp, vec), generate

    return intrinsic(store)


# ``store(words, at, vec)`` rounds `vec` into a row from value number `at` on, and returns it rounded.
store_coarse, store_bytes = _store_rounded(_I16 if PER_WORD == 2 else None), _store_rounded(_I8)


def _as(builder: Any, words: Any, element: Any) -> Any:
    return builder.bitcast(words, ir.VectorType(element, words.type.count * 32 // element.width))


def _widened(builder: Any, vec: Any, signed: bool = True) -> Any:
    return (builder.sext if signed else builder.zext)(vec, ir.VectorType(I32, vec.type.count))


def _alternate(builder: Any, vec: Any) -> list[Any]:
    return [emit_shuffle(builder, vec, vec, range(odd, vec.type.count, 2)) for odd in (0, 1)]


def _add_shorts(builder: Any, a: Any, b: Any, total: Any) -> Any:
    products = builder.mul(*(_widened(builder, _as(builder, v, _I16)) for v in (a, b)))
    return builder.add(builder.add(*_alternate(builder, products)), total)


def _add_bytes(builder: Any, a: Any, b: Any, total: Any) -> Any:
    pairs = zip(*(_alternate(builder, _as(builder, v, _I8)) for v in (a, b)), strict=True)
    sums = builder.add(*(builder.mul(_widened(builder, u, False), _widened(builder, s)) for u, s in pairs))
    for name, bound in ("smax", -32768), ("smin", 32767):  # never reached, but it is what the instruction does
        sums = emit_math(builder, name, sums, ir.Constant(sums.type, [bound] * sums.type.count))
    return builder.add(builder.trunc(sums, total.type), total)


def _join_halves(builder: Any, total: Any) -> Any:
    return builder.add(*_alternate(builder, _widened(builder, total)))


@intrinsic(prefer_literal=True)
def coarse_tile(typing: Any, depth: Any, rows: Any, panel: Any, in_bytes: Any, width: Any) -> Any:
    """Like `product_tile`, as float32, for rows of `depth` words and a packed panel.

    With `in_bytes`, the rows are the unsigned operand, and the sums start from one more line of the panel.
    """
    vec = vec_type(panel, width)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats, result = (
            context.get_value_type(vec),
            cgutils.alloca_once(builder, context.get_value_type(signature.return_type)),
        )

        def line(k: Any) -> Any:
            return emit_load(builder, builder.gep(args[2], [builder.mul(k, I64(vec.count))]), vec.count)

        def run(start: Any, accumulate: Any, finish: Any) -> None:
            sums = [cgutils.alloca_once_value(builder, start) for _ in range(rows.count)]
            with emit_loop(builder, args[0]) as k:
                right = line(k)
                for row, total in zip(cgutils.unpack_tuple(builder, args[1]), sums, strict=True):
                    left = emit_splat(builder, builder.load(builder.gep(row, [k])), vec.count)
                    builder.store(accumulate(builder, left, right, builder.load(total)), total)
            builder.store(cgutils.pack_array(builder, [finish(builder.load(total)) for total in sums]), result)

        if PER_WORD == 1:
            run(ir.Constant(floats, None), lambda builder, *terms: emit_math(builder, "fmuladd", *terms), lambda v: v)
            return builder.load(result)
        with builder.if_else(args[3]) as (of_bytes, of_shorts):
            with of_bytes:
                run(
                    _as(builder, line(args[0]), _I16),
                    _add_bytes,
                    lambda v: builder.sitofp(_join_halves(builder, v), floats),
                )
            with of_shorts:
                run(ir.Constant(ir.VectorType(I32, vec.count), None), _add_shorts, lambda v: builder.sitofp(v, floats))
        return builder.load(result)

    return types.UniTuple(vec, rows.count)(types.intp, rows, panel, types.boolean, width), generate
