"""Dense linear algebra on NumPy arrays."""

from fastla.linalg._products import gram, matmul

__all__ = ["gram", "matmul"]
