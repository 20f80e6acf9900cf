"""The register tile: a few rows of A against a few vectors of B, summed over the depth without touching memory.

For r in the rows and j in the lanes, ``tile[r][j] = sum over k of op(a[r][k * a_step], b[k * ldb + j])``. The rows are
a tuple from `row_pointers`, usually MR of them, and `width` is usually NV. The result is a tuple of `Vec`, one a row,
so an epilogue can work on it in registers. If `used` is not None, only that many lanes of B are read.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastla._runtime.views import I64
from fastla.kernels.simd.memory import emit_load, emit_loop, emit_store
from fastla.kernels.simd.vector import emit_math, emit_splat, vec_type


def _tile(name: str, accumulate: Callable[..., Any], unroll: int) -> Any:
    def tile(typing: Any, depth: Any, a: Any, a_step: Any, b: Any, ldb: Any, used: Any, width: Any) -> Any:
        vec = vec_type(b, width)
        masked = not isinstance(used, types.NoneType)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            depth, rows, a_step, b, ldb, used, _ = args
            rows = cgutils.unpack_tuple(builder, rows)
            zero = ir.Constant(context.get_value_type(vec), None)
            sums = [cgutils.alloca_once_value(builder, zero) for _ in rows]  # LLVM keeps these in registers
            with emit_loop(builder, depth, unroll) as k:
                right = emit_load(builder, builder.gep(b, [builder.mul(k, ldb)]), vec.count, used if masked else None)
                offset = builder.mul(k, a_step)
                for row, total in zip(rows, sums, strict=True):
                    left = emit_splat(builder, builder.load(builder.gep(row, [offset])), vec.count)
                    builder.store(accumulate(builder, left, right, builder.load(total)), total)
            return cgutils.pack_array(builder, [builder.load(total) for total in sums])

        index = types.intp
        return types.UniTuple(vec, a.count)(index, a, index, b, index, index if masked else used, width), generate

    tile.__name__ = name
    return intrinsic(prefer_literal=True)(tile)


def _squared(builder: Any, a: Any, b: Any, total: Any) -> Any:
    difference = builder.fsub(a, b)
    return emit_math(builder, "fmuladd", difference, difference, total)


def _absolute(builder: Any, a: Any, b: Any, total: Any) -> Any:
    return builder.fadd(total, emit_math(builder, "fabs", builder.fsub(a, b)))


product_tile = _tile("product_tile", lambda builder, *args: emit_math(builder, "fmuladd", *args), 1)
squared_tile = _tile("squared_tile", _squared, 1)  # (a - b)^2
absolute_tile = _tile("absolute_tile", _absolute, 1)  # |a - b|


@intrinsic
def store_tile(typing: Any, c: Any, offset: Any, tile: Any, used: Any, add: Any) -> Any:
    """Write a tile at `offset` in the rows `c`, or with `add` add it to them; only `used` lanes unless that is None."""
    masked = not isinstance(used, types.NoneType)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        targets = [builder.gep(row, [args[1]]) for row in cgutils.unpack_tuple(builder, args[0])]
        values, count = cgutils.unpack_tuple(builder, args[2]), tile.dtype.count

        def write(used: Any) -> None:
            sums = cgutils.alloca_once_value(builder, args[2])
            with builder.if_then(args[4]):
                # Every load comes before any store, since `row_pointers` may have repeated a row.
                old = [emit_load(builder, target, count, used) for target in targets]
                builder.store(cgutils.pack_array(builder, list(map(builder.fadd, values, old))), sums)
            for target, value in zip(targets, cgutils.unpack_tuple(builder, builder.load(sums)), strict=True):
                emit_store(builder, target, value, used)

        if not masked:
            return write(None)
        with builder.if_else(builder.icmp_signed(">=", args[3], I64(count))) as (whole, part):
            with whole:
                write(None)
            with part:
                write(args[3])

    return types.none(c, types.intp, tile, types.intp if masked else used, types.boolean), generate
