"""The building blocks of neural networks, on NumPy arrays."""

from fastla.nn._attention import attention, attention_backward
from fastla.nn._layers import Linear, MultiHeadAttention
from fastla.nn._linear import linear, linear_backward
from fastla.nn._optimizers import SGD, Adam

__all__ = [
    "SGD",
    "Adam",
    "Linear",
    "MultiHeadAttention",
    "attention",
    "attention_backward",
    "linear",
    "linear_backward",
]
