"""Linear algebra on NumPy arrays."""

from fastla.linalg._least_squares import condition_number, lstsq
from fastla.linalg._products import gram, matmul
from fastla.linalg._svd import svd

__all__ = ["condition_number", "gram", "lstsq", "matmul", "svd"]
