"""The rounding error of a product, on which double-double arithmetic rests."""

from typing import Any

from numba.extending import intrinsic

from fastla.kernels.simd.vector import emit_math


@intrinsic
def product_error(typing: Any, a: Any, b: Any) -> Any:
    """What rounding takes from ``a * b``, exactly. Unlike `fma`, it is fused even where that must be emulated."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_math(builder, "fma", *args, builder.fneg(builder.fmul(*args)))

    return a(a, a), generate
