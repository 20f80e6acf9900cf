"""Exact nearest neighbours."""

from fastla.neighbors._nearest import NearestNeighbors

__all__ = ["NearestNeighbors"]
