"""Kernels, distances and exact search between the rows of dense or sparse matrices."""

from fastla.pairwise._kernels import (
    cosine_similarity,
    euclidean_distances,
    laplacian_kernel,
    linear_kernel,
    pairwise_kernels,
    polynomial_kernel,
    rbf_kernel,
    sigmoid_kernel,
)
from fastla.pairwise._mercer import MercerResult, check_mercer
from fastla.pairwise._top_k import top_k

__all__ = [
    "MercerResult",
    "check_mercer",
    "cosine_similarity",
    "euclidean_distances",
    "laplacian_kernel",
    "linear_kernel",
    "pairwise_kernels",
    "polynomial_kernel",
    "rbf_kernel",
    "sigmoid_kernel",
    "top_k",
]
