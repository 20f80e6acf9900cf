"""exp and tanh of vectors, to within 2 and 4 units in the last place.

Both write x = n ln 2 + r with |r| <= ln(2) / 2, and exp(r) = 1 + r + r^2 q(r) with q a Chebyshev fit.
"""

import math
from typing import Any, NamedTuple

from llvmlite import ir
from numba.extending import intrinsic

from fastla.kernels.simd.vector import emit_extreme, emit_math


class _Format(NamedTuple):
    bits: int
    mantissa: int
    bias: int
    ln2: tuple[float, float]  # split so that n times the first part is exact
    q: tuple[float, ...]  # highest power first


FORMATS = {
    32: _Format(
        32,
        23,
        127,
        (0.693359375, -2.1219444005469057e-4),
        (0.0013926250831497611, 0.008363232883682618, 0.04166655421298415, 0.16666576666119928, 0.5),
    ),
    64: _Format(
        64,
        52,
        1023,
        (0.6931471803691238, 1.9082149292705877e-10),
        (
            2.5100472505694996e-08,
            2.7620201591031547e-07,
            2.7557268276905696e-06,
            2.4801521057868204e-05,
            0.00019841269863171557,
            0.0013888888917367081,
            0.008333333333330039,
            0.041666666666623824,
            0.16666666666666669,
            0.5000000000000001,
        ),
    ),
}


def emit_constant(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [value] * like.type.count)


def emit_horner(builder: Any, r: Any, coefficients: list[float]) -> Any:
    total = emit_constant(r, coefficients[0])
    for coefficient in coefficients[1:]:
        total = emit_math(builder, "fmuladd", total, r, emit_constant(r, coefficient))
    return total


def _reduce(builder: Any, x: Any, form: _Format, less: int) -> tuple[Any, Any]:
    """r, and 2 to the power n - `less`."""
    # Adding this rounds to an integer and leaves the biased exponent in the lowest bits.
    magic = emit_constant(x, 1.5 * 2**form.mantissa + form.bias - less)
    shifted = emit_math(builder, "fmuladd", x, emit_constant(x, 1 / math.log(2)), magic)
    n = builder.fsub(shifted, magic)
    for part in form.ln2:
        x = emit_math(builder, "fmuladd", n, emit_constant(x, -part), x)
    bits = builder.bitcast(shifted, ir.VectorType(ir.IntType(form.bits), x.type.count))
    return x, builder.bitcast(builder.shl(bits, emit_constant(bits, form.mantissa)), x.type)


@intrinsic
def exp(typing: Any, vec: Any) -> Any:
    """The exponential of each lane. Results under 1.5 times the smallest normal number are zero."""
    form = FORMATS[vec.dtype.bitwidth]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # With a factor 2 moved into the polynomial, the scale is 0 at the lower clamp and finite at the upper one.
        x = emit_extreme(builder, ">", emit_constant(args[0], (1 - form.bias) * math.log(2)), args[0])
        x = emit_extreme(builder, "<", emit_constant(x, (form.bias + 1.25) * math.log(2)), x)
        r, scale = _reduce(builder, x, form, 1)
        return builder.fmul(emit_horner(builder, r, [2 * c for c in (*form.q, 1, 1)]), scale)

    return vec(vec), generate


@intrinsic
def tanh(typing: Any, vec: Any) -> Any:
    """The hyperbolic tangent of each lane, as t / (t + 2) with t = exp(2 |x|) - 1."""
    form = FORMATS[vec.dtype.bitwidth]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = emit_extreme(builder, "<", emit_constant(args[0], 20), emit_math(builder, "fabs", args[0]))
        r, scale = _reduce(builder, builder.fadd(x, x), form, 0)
        small = emit_math(builder, "fmuladd", builder.fmul(r, r), emit_horner(builder, r, list(form.q)), r)
        t = emit_math(builder, "fmuladd", small, scale, builder.fsub(scale, emit_constant(x, 1)))
        return emit_math(builder, "copysign", builder.fdiv(t, builder.fadd(t, emit_constant(x, 2))), args[0])

    return vec(vec), generate
