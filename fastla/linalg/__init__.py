"""Linear algebra on NumPy arrays."""

from fastla.linalg._least_squares import condition_number, lstsq
from fastla.linalg._products import gram, matmul

__all__ = ["condition_number", "gram", "lstsq", "matmul"]
