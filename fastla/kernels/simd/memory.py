"""Moving vectors to and from memory. No address needs more alignment than its element."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastla._runtime.machine import MACHINE
from fastla._runtime.views import I64, PtrType
from fastla.kernels.simd.vector import (
    I32,
    emit_call,
    emit_convert,
    emit_extreme,
    emit_shuffle,
    emit_splat,
    lane_count,
    type_suffix,
    vec_type,
)


@contextmanager
def emit_loop(builder: Any, count: Any, unroll: int = 1) -> Iterator[Any]:
    """A counted loop that LLVM unrolls exactly this much, which keeps both the code and its compile time small."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        latch = builder.basic_block
    module = builder.module
    hints = [("llvm.loop.unroll.count", unroll), ("llvm.loop.isvectorized", 1)]
    nodes = [module.add_metadata([name, I32(value)]) for name, value in hints]
    identity = ir.MDValue(module, nodes, name=str(len(module.metadata)))
    identity.operands = (identity, *nodes)
    latch.terminator.set_metadata("llvm.loop", identity)


def _vector_pointer(builder: Any, ptr: Any, count: int) -> Any:
    return builder.bitcast(ptr, ir.VectorType(ptr.type.pointee, count).as_pointer())


def _alignment(ptr: Any) -> int:
    return int(ptr.type.pointee.intrinsic_name[1:]) // 8


def _first_lanes(builder: Any, used: Any, count: int) -> Any:
    limit = emit_splat(builder, builder.trunc(emit_extreme(builder, "<", used, I64(count)), I32), count)
    return builder.icmp_signed("<", ir.Constant(limit.type, list(range(count))), limit)


def _masked_address(builder: Any, ptr: Any, count: int) -> list[Any]:
    address = _vector_pointer(builder, ptr, count)
    return [address, I32(_alignment(ptr))] if binding.llvm_version_info[0] < 22 else [address]


def emit_load(builder: Any, ptr: Any, count: int, used: Any = None) -> Any:
    """Load `count` lanes; given `used`, touch only that many and fill the rest with zero."""
    if used is None:
        return builder.load(_vector_pointer(builder, ptr, count), align=_alignment(ptr))
    kind = ir.VectorType(ptr.type.pointee, count)
    args = *_masked_address(builder, ptr, count), _first_lanes(builder, used, count), ir.Constant(kind, None)
    return emit_call(builder, f"llvm.masked.load.{type_suffix(kind)}.p0", kind, *args)


def emit_store(builder: Any, ptr: Any, value: Any, used: Any = None) -> None:
    """Store a vector in the precision of `ptr`; given `used`, only that many lanes."""
    value, count = emit_convert(builder, value, ptr.type.pointee), value.type.count
    if used is None:
        builder.store(value, _vector_pointer(builder, ptr, count), align=_alignment(ptr))
    elif MACHINE.masked_store:
        args = value, *_masked_address(builder, ptr, count), _first_lanes(builder, used, count)
        emit_call(builder, f"llvm.masked.store.{type_suffix(value.type)}.p0", ir.VoidType(), *args)
    else:
        spill = builder.bitcast(cgutils.alloca_once_value(builder, value), ptr.type)
        with emit_loop(builder, emit_extreme(builder, "<", used, I64(count))) as lane:
            # An atomic load, or LLVM turns these few moves into a call of memcpy.
            element = builder.load_atomic(builder.gep(spill, [lane]), "monotonic", _alignment(ptr))
            builder.store(element, builder.gep(ptr, [lane]))


@intrinsic(prefer_literal=True)
def load(typing: Any, ptr: Any, width: Any) -> Any:
    vec = vec_type(ptr, width)
    return vec(ptr, width), lambda context, builder, _, args: emit_load(builder, args[0], vec.count)


@intrinsic(prefer_literal=True)
def load_first(typing: Any, ptr: Any, used: Any, width: Any) -> Any:
    """Load at most `used` elements; other lanes are zero and their memory is not touched."""
    vec = vec_type(ptr, width)
    return vec(ptr, types.intp, width), lambda context, builder, _, args: emit_load(
        builder, args[0], vec.count, args[1]
    )


@intrinsic(prefer_literal=True)
def gather(typing: Any, ptr: Any, stride: Any, used: Any, width: Any) -> Any:
    """Like `load_first`, for elements `stride` apart; as fast when `stride` is 1."""
    vec = vec_type(ptr, width)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start, step, used = args[:3]
        result = cgutils.alloca_once(builder, context.get_value_type(vec))
        with builder.if_else(builder.icmp_signed("==", step, I64(1))) as (contiguous, strided):
            with contiguous:
                builder.store(emit_load(builder, start, vec.count, used), result)
            with strided:
                value = ir.Constant(result.type.pointee, ir.Undefined)
                last = builder.sub(used, I64(1))
                for lane in range(vec.count):
                    offset = builder.mul(emit_extreme(builder, "<", I64(lane), last), step)
                    value = builder.insert_element(value, builder.load(builder.gep(start, [offset])), I32(lane))
                zero = ir.Constant(value.type, None)
                builder.store(builder.select(_first_lanes(builder, used, vec.count), value, zero), result)
        return builder.load(result)

    return vec(ptr, types.intp, types.intp, width), generate


@intrinsic
def store(typing: Any, ptr: Any, vec: Any) -> Any:
    """Store a vector, converted to the dtype of `ptr`."""
    return types.none(ptr, vec), lambda context, builder, _, args: emit_store(builder, *args)


@intrinsic
def store_first(typing: Any, ptr: Any, vec: Any, used: Any) -> Any:
    """Store at most `used` lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        with builder.if_else(builder.icmp_signed(">=", args[2], I64(vec.count)), likely=True) as (whole, part):
            with whole:
                emit_store(builder, *args[:2])
            with part:
                emit_store(builder, *args)

    return types.none(ptr, vec, types.intp), generate


def emit_prefetch(builder: Any, ptr: Any) -> None:
    address = builder.bitcast(ptr, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


@intrinsic
def prefetch(typing: Any, ptr: Any) -> Any:
    """Start to fetch a cache line. Any address is harmless."""
    return types.none(ptr), lambda context, builder, _, args: emit_prefetch(builder, args[0])


@intrinsic(prefer_literal=True)
def row_pointers(typing: Any, ptr: Any, stride: Any, index: Any, used: Any, count: Any) -> Any:
    """A tuple of `count` rows `stride` apart: rows ``index[:used]``, or the first `used` if `index` is None.

    The last used row is repeated to fill the tuple, so code that takes a fixed number of rows needs no edge case.
    `count` is a constant, or a `Ptr` whose lanes to match.
    """
    size = count.literal_value if isinstance(count, types.IntegerLiteral) else lane_count(count)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        last = builder.sub(args[3], I64(1))
        rows = [emit_extreme(builder, "<", I64(i), last) for i in range(size)]
        if isinstance(index, PtrType):
            rows = [builder.sext(builder.load(builder.gep(args[2], [row])), I64) for row in rows]
        return cgutils.pack_array(builder, [builder.gep(args[0], [builder.mul(row, args[1])]) for row in rows])

    return types.UniTuple(ptr, size)(ptr, types.intp, index, types.intp, count), generate


@intrinsic
def transpose(typing: Any, source: Any, source_offset: Any, target: Any, target_offset: Any) -> Any:
    """``target[j][target_offset + i] = source[i][source_offset + j]`` for two equally long tuples of rows.

    The tuples come from `row_pointers`; a target row that is repeated gets the values of its first place.
    """
    size = source.count
    in_128_bits = min(size, 128 // source.dtype.dtype.bitwidth)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows = [emit_load(builder, builder.gep(p, [args[1]]), size) for p in cgutils.unpack_tuple(builder, args[0])]
        # Interleave inside each 128 bits, then swap whole groups: both are single instructions everywhere.
        half = in_128_bits // 2
        for _ in range(half):
            mixed = []
            for row in range(size):
                group, place = row - row % in_128_bits, row % in_128_bits
                picks = (
                    i - i % in_128_bits + place % 2 * half + i % in_128_bits // 2 + i % 2 * size for i in range(size)
                )
                mixed.append(emit_shuffle(builder, rows[group + place // 2], rows[group + place // 2 + half], picks))
            rows = mixed
        span = in_128_bits
        while span < size:
            for row in (row for row in range(size) if not row & span):
                low = (size + i - span if i & span else i for i in range(size))
                high = (size + i if i & span else i + span for i in range(size))
                pair = rows[row], rows[row + span]
                rows[row], rows[row + span] = (emit_shuffle(builder, *pair, picks) for picks in (low, high))
            span *= 2
        for ptr, row in reversed(list(zip(cgutils.unpack_tuple(builder, args[2]), rows, strict=True))):
            emit_store(builder, builder.gep(ptr, [args[3]]), row)

    return types.none(source, types.intp, target, types.intp), generate
