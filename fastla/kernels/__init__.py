"""Compiled kernels.

The functions in `__all__` are public and stable. They take NumPy arrays, check them, and can be called from Python
or from your own ``numba.njit`` function. The submodules are private: they allocate nothing and check nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastla.kernels._public import (
        cholesky_solve,
        descent_epoch,
        gram_matrix,
        matrix_product,
        rbf_block,
        squared_distances,
    )

__all__ = ["cholesky_solve", "descent_epoch", "gram_matrix", "matrix_product", "rbf_block", "squared_distances"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}._public"), name)
    return value


def __dir__() -> list[str]:
    return __all__
