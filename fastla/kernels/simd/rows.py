"""Products with scattered rows of a matrix: rows ``index[:count]`` of a `Mat` whose width is whole registers.

The width is known only at run time, so each loop is written out for every number of registers up to `_HELD`, and a
wider matrix is taken in strips. The vector that all rows meet then stays in registers.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastla._runtime.machine import LINE_BYTES, VECTOR_BYTES
from fastla._runtime.views import I64
from fastla.kernels.simd.memory import emit_load, emit_loop, emit_prefetch, emit_store
from fastla.kernels.simd.vector import VecType, emit_math, emit_shuffle, emit_splat, lane_count

_HELD = 10


def _emit_strips(builder: Any, matrix: Any, step: int, body: Callable[..., None]) -> None:
    """Call ``body(start, offsets, row)`` for each strip; ``row(index, j)`` is the strip's part of row ``index[j]``."""
    base, _, width, stride, _ = (builder.extract_value(matrix, i) for i in range(5))
    with cgutils.for_range_slice(builder, I64(0), width, I64(_HELD * step)) as (start, _):
        corner = builder.gep(base, [start])

        def row(index: Any, j: Any) -> Any:
            return builder.gep(corner, [builder.mul(builder.sext(builder.load(builder.gep(index, [j])), I64), stride)])

        blocks, done = [builder.append_basic_block() for _ in range(_HELD)], builder.append_basic_block()
        switch = builder.switch(builder.udiv(builder.sub(width, start), I64(step)), blocks[-1])
        for registers, block in enumerate(blocks, 1):
            switch.add_case(I64(registers), block)
            builder.position_at_end(block)
            body(start, range(0, registers * step, step), row)
            builder.branch(done)
        builder.position_at_end(done)


def _emit_fetch(builder: Any, row: Any, offsets: range) -> None:
    for offset in offsets[:: LINE_BYTES // VECTOR_BYTES]:
        emit_prefetch(builder, builder.gep(row, [I64(offset)]))


def _registers(builder: Any, ptr: Any, offsets: range) -> list[Any]:
    return [emit_load(builder, builder.gep(ptr, [I64(offset)]), offsets.step) for offset in offsets]


@intrinsic
def partial_dots(typing: Any, y: Any, index: Any, count: Any, ahead: Any, x: Any, out: Any) -> Any:
    """Write to `out`, for each row, a register whose sum is its dot product with `x`. Prefetch rows `ahead`."""
    step = lane_count(y)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrix, index, count, ahead, x, out = args

        def strip(start: Any, offsets: range, row: Any) -> None:
            held = _registers(builder, builder.gep(x, [start]), offsets)
            with emit_loop(builder, count) as j:
                _emit_fetch(builder, row(ahead, j), offsets)
                values, target = (
                    _registers(builder, row(index, j), offsets),
                    builder.gep(out, [builder.mul(j, I64(step))]),
                )
                total = cgutils.alloca_once(builder, held[0].type)
                chains = [builder.fmul(a, b) for a, b in zip(values[:2], held, strict=False)]
                for i in range(2, len(held)):
                    chains[i % 2] = emit_math(builder, "fmuladd", values[i], held[i], chains[i % 2])
                builder.store(builder.fadd(*chains) if len(chains) == 2 else chains[0], total)
                with builder.if_then(builder.icmp_signed(">", start, I64(0))):
                    builder.store(builder.fadd(builder.load(total), emit_load(builder, target, step)), total)
                emit_store(builder, target, builder.load(total))

        _emit_strips(builder, matrix, step, strip)

    return types.none(y, index, types.intp, ahead, x, out), generate


@intrinsic
def add_rows(typing: Any, y: Any, index: Any, count: Any, weights: Any, out: Any) -> Any:
    """Add to `out` each row times its weight."""
    step = lane_count(y)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrix, index, count, weights, out = args

        def strip(start: Any, offsets: range, row: Any) -> None:
            target = builder.gep(out, [start])
            sums = [cgutils.alloca_once_value(builder, value) for value in _registers(builder, target, offsets)]
            with emit_loop(builder, count) as j:
                factor = emit_splat(builder, builder.load(builder.gep(weights, [j])), step)
                for value, total in zip(_registers(builder, row(index, j), offsets), sums, strict=True):
                    builder.store(emit_math(builder, "fmuladd", value, factor, builder.load(total)), total)
            for offset, total in zip(offsets, sums, strict=True):
                emit_store(builder, builder.gep(target, [I64(offset)]), builder.load(total))

        _emit_strips(builder, matrix, step, strip)

    return types.none(y, index, types.intp, weights, out), generate


def emit_sums(builder: Any, vectors: list[Any]) -> Any:
    """A vector whose lane i is the sum of the i-th of as many vectors as it has lanes."""
    count, group = len(vectors), 128 // int(vectors[0].type.element.intrinsic_name[1:])
    # Neighbouring lanes are added inside each 128 bits, where shuffles are cheap, and then neighbouring groups.
    half = group // 2
    inside = [i - i % group + 2 * (i % half) + i % group // half * count for i in range(count)]
    across = [2 * i - i % group for i in range(count)]
    while len(vectors) > 1:
        first, gap = (inside, 1) if len(vectors) * group > count else (across, group)
        second = [i + gap for i in first]
        vectors = [
            builder.fadd(emit_shuffle(builder, a, b, first), emit_shuffle(builder, a, b, second))
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


@intrinsic
def register_sums(typing: Any, ptr: Any) -> Any:
    """A register whose lane i is the sum of the i-th register at `ptr`."""
    count = lane_count(ptr)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_sums(builder, _registers(builder, args[0], range(0, count * count, count)))

    return VecType(ptr.dtype, count)(ptr), generate
