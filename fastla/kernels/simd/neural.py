"""Vector primitives of neural networks: the softmax's power of two, the normal distribution, flags and subnormals."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastla.kernels.simd.elementary import FORMATS, emit_constant, emit_horner
from fastla.kernels.simd.memory import emit_load
from fastla.kernels.simd.vector import I32, VecType, emit_call, emit_extreme, emit_math, lane_count

_X86 = binding.get_process_triple().startswith("x86_64")
_FLUSH = 0x8040  # the bits of MXCSR that read and write subnormal numbers as zero


def _fit(function: Callable[[np.ndarray], np.ndarray], degree: int) -> list[float]:
    """The polynomial through the Chebyshev points of [-1, 1], highest power first."""
    points = np.polynomial.chebyshev.chebpts1(degree + 1)
    series = np.polynomial.chebyshev.chebfit(points, function(points), degree)
    return np.polynomial.chebyshev.cheb2poly(series)[::-1].tolist()


@intrinsic
def decay2(typing: Any, vec: Any) -> Any:
    """2 to the power of lanes that are not positive: exactly 1 at 0, and 0 from the least exponent down.

    With x = n + r and |r| <= 1/2 the reduction is exact, and takes no multiplier away from the products around it.
    """
    form = FORMATS[vec.dtype.bitwidth]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        from scipy.special import exprel

        # 2^r = 1 + r q(r)
        q = _fit(lambda u: math.log(2) * exprel(u * math.log(2) / 2), 4 if form.bits == 32 else 10)
        q = [c * 2 ** (len(q) - 1 - place) for place, c in enumerate(q)]
        x = emit_extreme(builder, ">", emit_constant(args[0], -form.bias), args[0])
        magic = emit_constant(x, 1.5 * 2**form.mantissa + form.bias)
        shifted = builder.fadd(x, magic)
        r = builder.fsub(x, builder.fsub(shifted, magic))
        bits = builder.bitcast(shifted, ir.VectorType(ir.IntType(form.bits), vec.count))
        scale = builder.bitcast(builder.shl(bits, emit_constant(bits, form.mantissa)), x.type)
        return builder.fmul(emit_horner(builder, r, [*q, 1]), scale)

    return vec(vec), generate


@intrinsic
def scaled_tail(typing: Any, vec: Any) -> Any:
    """``exp(x^2 / 2) P(Z > |x|)`` for standard normal Z, as t p(2 t - 1) with t = 4 / (4 + |x|)."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        from scipy.special import erfcx

        p = _fit(lambda u: erfcx((8 / (u + 1) - 4) / math.sqrt(2)) / (u + 1), 10 if vec.dtype.bitwidth == 32 else 23)
        four = emit_constant(args[0], 4)
        t = builder.fdiv(four, builder.fadd(four, emit_math(builder, "fabs", args[0])))
        return builder.fmul(t, emit_horner(builder, builder.fsub(builder.fadd(t, t), emit_constant(t, 1)), p))

    return vec(vec), generate


@intrinsic
def load_flags(typing: Any, ptr: Any, like: Any) -> Any:
    """The mask of the non-zero bytes at `ptr`, one for each lane of `like`."""
    count = lane_count(like)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = emit_load(builder, args[0], count)
        return builder.icmp_unsigned("!=", flags, ir.Constant(flags.type, None))

    return VecType(types.boolean, count)(ptr, like), generate


def _control_word(builder: Any, instruction: str, value: Any) -> Any:
    word = cgutils.alloca_once_value(builder, value)
    if _X86:
        emit_call(builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), builder.bitcast(word, cgutils.voidptr_t))
    return builder.load(word)


@intrinsic
def flush_subnormals(typing: Any) -> Any:
    """Make this thread treat subnormal numbers as zero where they are slow. Pass the result to `restore_subnormals`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        before = _control_word(builder, "stmxcsr", I32(0))
        _control_word(builder, "ldmxcsr", builder.or_(before, I32(_FLUSH)))
        return before

    return types.int32(), generate


@intrinsic
def restore_subnormals(typing: Any, before: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _control_word(builder, "ldmxcsr", args[0])

    return types.none(types.int32), generate
