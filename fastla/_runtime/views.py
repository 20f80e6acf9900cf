"""How a kernel sees an array: a contiguous vector as a `Ptr`, a matrix of any strides as a `Mat`.

Neither carries a layout, a read-only flag or a reference count, so one compile serves every storage of a dtype.
Indices are neither checked nor wrapped.

``p[i]`` is an element, ``p + i`` a later `Ptr`, and ``p - q`` a distance. ``m[i, j]`` is an element and ``m[i]`` the
`Ptr` to the start of row i; a `Mat` has ``ptr``, ``rows``, ``cols``, the element strides ``rs`` and ``cs``, and ``T``.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import (
    NativeValue,
    intrinsic,
    lower_builtin,
    lower_getattr,
    make_attribute_wrapper,
    models,
    register_model,
    unbox,
)

from fastla._runtime.machine import LINE_BYTES

# Names for annotations: the values exist only in compiled code.
Ptr: TypeAlias = Any
Mat: TypeAlias = Any

I64 = ir.IntType(64)
_SIZES = ("rows", "cols", "rs", "cs")


class _ViewType(types.Type):
    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"{type(self).__name__}({dtype})")


class PtrType(_ViewType):
    pass


class MatType(_ViewType):
    pass


@register_model(PtrType)
class _PtrModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: PtrType) -> None:
        super().__init__(manager, kind, manager.lookup(kind.dtype).get_data_type().as_pointer())


@register_model(MatType)
class _MatModel(models.StructModel):
    def __init__(self, manager: Any, kind: MatType) -> None:
        super().__init__(manager, kind, [("ptr", PtrType(kind.dtype)), *((name, types.intp) for name in _SIZES)])


for _name in ("ptr", *_SIZES):
    make_attribute_wrapper(MatType, _name, _name)


def view_type(kind: types.Type) -> types.Type:
    """The type that a kernel is compiled for, given the type of an argument from Python."""
    if isinstance(kind, types.Array):
        if kind.ndim == 2:
            return MatType(kind.dtype)
        if kind.ndim == 1 and kind.layout != "A":
            return PtrType(kind.dtype)
        raise TypeError(f"A kernel takes contiguous vectors and 2-D matrices, not {kind}.")
    if isinstance(kind, types.BaseTuple):
        return types.BaseTuple.from_types([view_type(item) for item in kind], getattr(kind, "instance_class", None))
    if isinstance(kind, types.Integer):
        return types.intp
    return types.float64 if isinstance(kind, types.Float) else types.unliteral(kind)


def _struct(context: Any, builder: Any, kind: MatType, *fields: Any) -> Any:
    return cgutils.make_anonymous_struct(builder, fields, context.get_value_type(kind))


def _fields(builder: Any, matrix: Any) -> list[Any]:
    return [builder.extract_value(matrix, i) for i in range(5)]


def as_view(context: Any, builder: Any, kind: types.Type, value: Any) -> Any:
    """A compiled `value` as its `view_type`. The views last only as long as the arrays in it."""
    wanted = view_type(kind)
    if isinstance(kind, types.BaseTuple):
        items = zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True)
        return context.make_tuple(builder, wanted, [as_view(context, builder, *item) for item in items])
    if not isinstance(kind, types.Array):
        return context.cast(builder, value, kind, wanted)
    array = context.make_array(kind)(context, builder, value)
    if kind.ndim == 1:
        return array.data
    size = I64(context.get_abi_sizeof(array.data.type.pointee))
    strides = [builder.sdiv(step, size) for step in cgutils.unpack_tuple(builder, array.strides)]
    return _struct(context, builder, wanted, array.data, *cgutils.unpack_tuple(builder, array.shape), *strides)


@unbox(PtrType)
@unbox(MatType)
def _unbox(kind: _ViewType, obj: Any, c: Any) -> NativeValue:
    array_type = types.Array(kind.dtype, 2, "A") if isinstance(kind, MatType) else types.Array(kind.dtype, 1, "C")
    native = c.unbox(array_type, obj)
    return NativeValue(as_view(c.context, c.builder, array_type, native.value), native.is_error)


def define_operator(symbols: list[Any], typer: Callable[..., Any], *patterns: tuple[Any, ...]) -> Callable[..., Any]:
    """Give Python operators a meaning on our types: `typer` gives the signature, the decorated function the IR."""

    class Template(AbstractTemplate):
        def generic(self, args: tuple[Any, ...], kws: Any) -> Any:
            ours = any(len(p) == len(args) and all(map(isinstance, args, p)) for p in patterns)
            return typer(*map(types.unliteral, args)) if ours else None

    def register(generate: Callable[..., Any]) -> Callable[..., Any]:
        for symbol in symbols:
            infer_global(symbol)(type("Template", (Template,), {"metadata": {"target": "cpu"}}))  # so tried first
            for pattern in patterns:
                lower_builtin(symbol, *pattern)(generate)
        return generate

    return register


def _address(builder: Any, view: Any, index: Any) -> Any:
    if isinstance(view.type, ir.PointerType):
        return builder.gep(view, [index], inbounds=True)
    base, _, _, rs, cs = _fields(builder, view)
    i, j = (index, I64(0)) if index.type == I64 else cgutils.unpack_tuple(builder, index)
    return builder.gep(base, [builder.add(builder.mul(i, rs), builder.mul(j, cs))])


def _index_type(index: types.Type) -> types.Type:
    return types.intp if isinstance(index, types.Integer) else types.UniTuple(types.intp, 2)


_ELEMENTS = (PtrType, types.Integer), (MatType, types.BaseTuple)


@define_operator([operator.getitem], lambda v, i: v.dtype(v, _index_type(i)), *_ELEMENTS)
def _get(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return context.unpack_value(builder, signature.return_type, _address(builder, *args))


@define_operator(
    [operator.setitem], lambda v, i, x: types.none(v, _index_type(i), v.dtype), *((*p, types.Type) for p in _ELEMENTS)
)
def _set(context: Any, builder: Any, signature: Any, args: Any) -> None:
    context.pack_value(builder, signature.args[2], args[2], _address(builder, *args[:2]))


@define_operator([operator.getitem], lambda m, i: PtrType(m.dtype)(m, types.intp), (MatType, types.Integer))
def _row(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return _address(builder, *args)


@define_operator([operator.add, operator.iadd], lambda p, i: p(p, types.intp), (PtrType, types.Integer))
def _advance(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [args[1]])


@define_operator([operator.sub], lambda p, q: types.intp(p, p), (PtrType, PtrType))
def _distance(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    size = I64(context.get_abi_sizeof(args[0].type.pointee))
    return builder.sdiv(builder.sub(*(builder.ptrtoint(p, I64) for p in args)), size)


@infer_getattr
class _MatAttributes(AttributeTemplate):
    key = MatType

    def resolve_T(self, kind: MatType) -> MatType:
        return kind


@lower_getattr(MatType, "T")
def _transposed(context: Any, builder: Any, kind: MatType, value: Any) -> Any:
    base, rows, cols, rs, cs = _fields(builder, value)
    return _struct(context, builder, kind, base, cols, rows, cs, rs)


@intrinsic
def mat(typing: Any, ptr: Any, rows: Any, cols: Any, rs: Any, cs: Any) -> Any:
    """The matrix at `ptr` with this shape and these strides."""
    kind = MatType(ptr.dtype)
    return kind(ptr, *[types.intp] * 4), lambda context, builder, _, args: _struct(context, builder, kind, *args)


@intrinsic
def block(typing: Any, m: Any, i: Any, j: Any, rows: Any, cols: Any) -> Any:
    """``m[i:i + rows, j:j + cols]``, cut short at the edges of `m`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _, *shape, rs, cs = _fields(builder, args[0])
        left = [builder.sub(size, start) for size, start in zip(shape, args[1:3], strict=True)]
        sizes = [builder.select(builder.icmp_signed("<", a, b), a, b) for a, b in zip(left, args[3:], strict=True)]
        start = _address(builder, args[0], cgutils.pack_array(builder, args[1:3]))
        return _struct(context, builder, m, start, *sizes, rs, cs)

    return m(m, *[types.intp] * 4), generate


@intrinsic
def aligned(typing: Any, ptr: Any) -> Any:
    """The first address from `ptr` on that starts a cache line."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        gap = builder.and_(builder.neg(builder.ptrtoint(args[0], I64)), I64(LINE_BYTES - 1))
        return builder.bitcast(builder.gep(builder.bitcast(args[0], cgutils.voidptr_t), [gap]), args[0].type)

    return ptr(ptr), generate


@intrinsic(prefer_literal=True)
def stack(typing: Any, like: Any, size: Any) -> Any:
    """`size` bytes (a constant) on the caller's stack, aligned and unset, of the dtype `like` or that of `like`."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            space = builder.alloca(ir.IntType(8), size.literal_value)
        space.align = LINE_BYTES
        return builder.bitcast(space, context.get_value_type(signature.return_type))

    return PtrType(like.dtype)(like, size), generate
