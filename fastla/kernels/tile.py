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

from fastla._runtime.machine import LINE_BYTES
from fastla._runtime.views import I64
from fastla.kernels.simd.memory import emit_load, emit_loop, emit_prefetch, emit_store
from fastla.kernels.simd.rows import emit_sums
from fastla.kernels.simd.vector import I32, emit_math, emit_splat, lane_count, vec_type


def _tile(vec: Any, a: Any, b: Any, used: Any, width: Any, accumulate: Callable[..., Any], *fetch: Any) -> Any:
    masked, line = not isinstance(used, types.NoneType), 8 * LINE_BYTES // b.dtype.bitwidth
    panel = types.none in fetch

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        depth, rows, a_step, b, ldb, used = args[:6]
        rows = cgutils.unpack_tuple(builder, rows)
        zero = ir.Constant(context.get_value_type(vec), None)
        sums = [cgutils.alloca_once_value(builder, zero) for _ in rows]  # LLVM keeps these in registers
        with emit_loop(builder, depth) as k:
            down, along = builder.mul(k, ldb), builder.mul(k, a_step)
            right = emit_load(builder, builder.gep(b, [down]), vec.count, used if masked else None)
            if fetch:
                ahead = builder.gep(args[7], [down if panel else builder.mul(k, args[8])])
                for offset in range(0, vec.count if panel else 1, line):
                    emit_prefetch(builder, builder.gep(ahead, [I64(offset)]))
            for row, total in zip(rows, sums, strict=True):
                left = emit_splat(builder, builder.load(builder.gep(row, [along])), vec.count)
                builder.store(accumulate(builder, left, right, builder.load(total)), total)
        return cgutils.pack_array(builder, [builder.load(total) for total in sums])

    index = types.intp
    return types.UniTuple(vec, a.count)(index, a, index, b, index, index if masked else used, width, *fetch), generate


def _product(builder: Any, a: Any, b: Any, total: Any) -> Any:
    return emit_math(builder, "fmuladd", a, b, total)


def _squared(builder: Any, a: Any, b: Any, total: Any) -> Any:
    difference = builder.fsub(a, b)
    return emit_math(builder, "fmuladd", difference, difference, total)


def _absolute(builder: Any, a: Any, b: Any, total: Any) -> Any:
    return builder.fadd(total, emit_math(builder, "fabs", builder.fsub(a, b)))


def _plain_tile(name: str, accumulate: Callable[..., Any]) -> Any:
    def tile(typing: Any, depth: Any, a: Any, a_step: Any, b: Any, ldb: Any, used: Any, width: Any) -> Any:
        return _tile(vec_type(b, width), a, b, used, width, accumulate)

    tile.__name__ = name
    return intrinsic(prefer_literal=True)(tile)


product_tile = _plain_tile("product_tile", _product)
squared_tile = _plain_tile("squared_tile", _squared)  # (a - b)^2
absolute_tile = _plain_tile("absolute_tile", _absolute)  # |a - b|


@intrinsic(prefer_literal=True)
def fetching_tile(
    typing: Any, depth: Any, a: Any, a_step: Any, b: Any, ldb: Any, used: Any, width: Any, ahead: Any, pace: Any
) -> Any:
    """`product_tile`, which meanwhile prefetches ``ahead[k * pace]``, or if `pace` is None a panel like B's there."""
    return _tile(vec_type(b, width), a, b, used, width, _product, ahead, types.unliteral(pace))


@intrinsic(prefer_literal=True)
def dot_tile(typing: Any, depth: Any, a: Any, b: Any, ahead: Any, c: Any, offsets: Any) -> Any:
    """``c[r][offsets[j]]`` = the dot product of the contiguous rows ``a[r]`` and ``b[j]``, with vectors along them.

    The elements `ahead` of those read from A are prefetched.
    """
    step = lane_count(a.dtype)
    line = 8 * LINE_BYTES // a.dtype.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        depth, ahead = args[0], args[3]
        rows, columns, targets, offsets = (cgutils.unpack_tuple(builder, args[i]) for i in (1, 2, 4, 5))
        zero = ir.Constant(ir.VectorType(rows[0].type.pointee, step), None)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in columns] for _ in rows]

        def add(at: Any, used: Any, fetch: bool) -> None:
            right = [emit_load(builder, builder.gep(column, [at]), step, used) for column in columns]
            for row, totals in zip(rows, sums, strict=True):
                left = emit_load(builder, builder.gep(row, [at]), step, used)
                if fetch:
                    emit_prefetch(builder, builder.gep(row, [builder.add(at, ahead)]))
                for value, total in zip(right, totals, strict=True):
                    builder.store(_product(builder, left, value, builder.load(total)), total)

        with emit_loop(builder, builder.udiv(depth, I64(line))) as k:
            for offset in range(0, line, step):
                add(builder.add(builder.mul(k, I64(line)), I64(offset)), None, offset == 0)
        rest = builder.urem(depth, I64(line))
        with emit_loop(builder, builder.udiv(builder.add(rest, I64(step - 1)), I64(step))) as k:
            at = builder.add(builder.sub(depth, rest), builder.mul(k, I64(step)))
            add(at, builder.sub(depth, at), True)
        vectors = [builder.load(total) for totals in sums for total in totals]
        places = [builder.gep(target, [offset]) for target in targets for offset in offsets]
        for first in range(0, len(vectors), step):
            dots = emit_sums(builder, (vectors[first:] * step)[:step])
            for lane, place in enumerate(places[first : first + step]):
                builder.store(builder.extract_element(dots, I32(lane)), place)

    return types.none(types.intp, a, b, types.intp, c, types.UniTuple(types.intp, b.count)), generate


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
