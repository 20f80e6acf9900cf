"""The vector type and its arithmetic."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from fastla._runtime.machine import VECTOR_BYTES
from fastla._runtime.views import I64, define_operator

Vec: TypeAlias = Any  # for annotations
I32 = ir.IntType(32)


class VecType(types.Type):
    def __init__(self, dtype: types.Type, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vec({dtype}x{count})")


@register_model(VecType)
class _VecModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VecType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.count))


def lane_count(like: Any) -> int:
    """The lanes of a vector type, or of one register of a view's dtype."""
    return like.count if isinstance(like, VecType) else 8 * VECTOR_BYTES // like.dtype.bitwidth


def vec_type(like: Any, width: Any) -> VecType:
    """The vector of `like`'s dtype that a `width` argument asks for."""
    if isinstance(width, types.IntegerLiteral):
        return VecType(like.dtype, lane_count(like) * width.literal_value)
    return VecType(like.dtype, lane_count(width))


def emit_shuffle(builder: Any, a: Any, b: Any, picks: Iterable[int]) -> Any:
    mask = list(picks)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(mask)), mask))


def emit_splat(builder: Any, scalar: Any, count: int) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(I32, count), None))


def type_suffix(kind: Any) -> str:
    """How LLVM spells a type in the name of an overloaded intrinsic."""
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


def emit_call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    function_type = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def emit_math(builder: Any, name: str, *args: Any) -> Any:
    """Call an LLVM intrinsic whose arguments and result have one type."""
    return emit_call(builder, f"llvm.{name}.{type_suffix(args[0].type)}", args[0].type, *args)


def emit_convert(builder: Any, value: Any, element: Any) -> Any:
    """A floating-point vector in another precision."""
    if value.type.element == element:
        return value
    widen = isinstance(element, ir.DoubleType)
    return (builder.fpext if widen else builder.fptrunc)(value, ir.VectorType(element, value.type.count))


def _compare(builder: Any, symbol: str, a: Any, b: Any) -> Any:
    if isinstance(getattr(a.type, "element", a.type), ir.IntType):
        return builder.icmp_signed(symbol, a, b)
    return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, a, b)


def emit_extreme(builder: Any, symbol: str, a: Any, b: Any) -> Any:
    """The larger (">") or smaller ("<") of two values; `b` if either is NaN."""
    return builder.select(_compare(builder, symbol, a, b), a, b)


def _common(*kinds: Any) -> Any:
    """The type that operands are brought to: their one vector type or, among scalars, the widest float if any."""
    vectors = {kind for kind in kinds if isinstance(kind, VecType)}
    if len(vectors) > 1:
        raise TypeError(f"Vectors of different types do not mix: {kinds}.")
    floats = [kind for kind in kinds if isinstance(kind, types.Float)]
    return vectors.pop() if vectors else max(floats, default=types.intp)


def _operands(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    common = _common(*kinds)
    if not isinstance(common, VecType):
        return [context.cast(builder, value, kind, common) for kind, value in zip(kinds, values, strict=True)]
    return [
        value if kind == common else emit_splat(builder, context.cast(builder, value, kind, common.dtype), common.count)
        for kind, value in zip(kinds, values, strict=True)
    ]


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, builder, signature, args: emit(builder, *_operands(context, builder, signature.args, args))


def _mask_type(a: Any, b: Any) -> Any:
    return VecType(types.boolean, _common(a, b).count)(a, b)


_PAIRS = (VecType, VecType), (VecType, types.Number), (types.Number, VecType)
for _name, _emit in {
    "add": ir.IRBuilder.fadd,
    "sub": ir.IRBuilder.fsub,
    "mul": ir.IRBuilder.fmul,
    "truediv": ir.IRBuilder.fdiv,
    "and": ir.IRBuilder.and_,
    "or": ir.IRBuilder.or_,
}.items():
    _symbols = [getattr(operator, f"__{prefix}{_name}__") for prefix in ("", "i")]
    define_operator(_symbols, lambda a, b: _common(a, b)(a, b), *_PAIRS)(_lanewise(_emit))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _emit_comparison = _lanewise(lambda builder, a, b, symbol=_symbol: _compare(builder, symbol, a, b))
    define_operator([getattr(operator, _name)], _mask_type, *_PAIRS)(_emit_comparison)
define_operator([operator.neg], lambda v: v(v), (VecType,))(_lanewise(ir.IRBuilder.fneg))
define_operator([abs], lambda v: v(v), (VecType,))(_lanewise(lambda builder, v: emit_math(builder, "fabs", v)))


@intrinsic
def lanes(typing: Any, like: Any) -> Any:
    """The lanes of a `Vec`, or of one register of the dtype of a `Ptr` or `Mat`."""
    return types.intp(like), lambda *_: I64(lane_count(like))


@intrinsic(prefer_literal=True)
def splat(typing: Any, like: Any, value: Any, width: Any) -> Any:
    """`value` in every lane, in the dtype of `like`."""
    vec = vec_type(like, width)
    return vec(like, vec.dtype, width), lambda context, builder, _, args: emit_splat(builder, args[1], vec.count)


@intrinsic
def iota(typing: Any, like: Any) -> Any:
    """0, 1, 2, ... in a vector of the type of `like`."""
    return like(like), lambda context, builder, _, args: ir.Constant(args[0].type, list(range(like.count)))


@intrinsic
def convert(typing: Any, value: Any, like: Any) -> Any:
    """A vector or scalar in the dtype `like`, or in that of `like`."""
    if not isinstance(value, VecType):
        return like.dtype(like.dtype, like), lambda context, builder, _, args: args[0]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_convert(builder, args[0], context.get_value_type(like.dtype))

    return VecType(like.dtype, value.count)(value, like), generate


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c``, with one rounding where the processor has the instruction."""
    return _common(a, b, c)(a, b, c), _lanewise(lambda builder, *args: emit_math(builder, "fmuladd", *args))


@intrinsic
def sqrt(typing: Any, a: Any) -> Any:
    return a(a), _lanewise(lambda builder, a: emit_math(builder, "sqrt", a))


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """The larger of vectors or scalars; `b` if either is NaN. Compiles much faster than the built-in."""
    return _common(a, b)(a, b), _lanewise(lambda builder, a, b: emit_extreme(builder, ">", a, b))


@intrinsic
def minimum(typing: Any, a: Any, b: Any) -> Any:
    """The smaller of vectors or scalars; `b` if either is NaN."""
    return _common(a, b)(a, b), _lanewise(lambda builder, a, b: emit_extreme(builder, "<", a, b))


@intrinsic
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes where `mask` holds and `b` elsewhere; also for a boolean and scalars, without a branch."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], *_operands(context, builder, (a, b), args[1:]))

    return _common(a, b)(mask, a, b), generate


def _bits(builder: Any, mask: Any) -> Any:
    return builder.bitcast(mask, ir.IntType(mask.type.count))


@intrinsic
def any_lane(typing: Any, mask: Any) -> Any:
    """Whether `mask` holds in some lane."""
    return types.boolean(mask), lambda context, builder, _, args: cgutils.is_true(builder, _bits(builder, args[0]))


@intrinsic
def first_lane(typing: Any, mask: Any) -> Any:
    """The first lane in which `mask` holds, or the number of lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.cttz(_bits(builder, args[0]), cgutils.false_bit), I64)

    return types.intp(mask), generate


def _reduction(vec: Any, combine: Callable[..., Any]) -> Any:
    """Fold the halves of a vector onto each other until one lane is left."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        while (count := value.type.count) > 1:
            halves = range(count // 2), range(count // 2, count)
            value = combine(builder, *(emit_shuffle(builder, value, value, half) for half in halves))
        return builder.extract_element(value, I32(0))

    return vec.dtype(vec), generate


@intrinsic
def reduce_sum(typing: Any, vec: Any) -> Any:
    return _reduction(vec, ir.IRBuilder.fadd)


@intrinsic
def reduce_max(typing: Any, vec: Any) -> Any:
    return _reduction(vec, lambda builder, a, b: emit_extreme(builder, ">", a, b))


@intrinsic
def reduce_min(typing: Any, vec: Any) -> Any:
    return _reduction(vec, lambda builder, a, b: emit_extreme(builder, "<", a, b))
