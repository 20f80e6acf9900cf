"""Recommenders by alternating least squares, and their evaluation."""

from fastla.recommend._evaluation import (
    holdout_split,
    map_at_k,
    ndcg_at_k,
    precision_at_k,
    ranking_metrics,
    recall_at_k,
)
from fastla.recommend._explicit import ALS
from fastla.recommend._implicit import ImplicitALS

__all__ = [
    "ALS",
    "ImplicitALS",
    "holdout_split",
    "map_at_k",
    "ndcg_at_k",
    "precision_at_k",
    "ranking_metrics",
    "recall_at_k",
]
