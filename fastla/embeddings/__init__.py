"""Word vectors: their files, nearest words and analogies."""

from fastla.embeddings._vectors import AnalogyResult, WordVectors

__all__ = ["AnalogyResult", "WordVectors"]
