"""Layers that hold their parameters and remember what their backward pass needs."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastla._checks import FLOAT32, FLOAT64, as_count, as_floats
from fastla._solvers.layers import layer_forward, packed_weights
from fastla.kernels.activation import GELU, IDENTITY
from fastla.nn._attention import Window, attention, attention_backward
from fastla.nn._linear import activation_code, fitting_bias, gradients

Seed = int | np.random.Generator | np.random.RandomState | None
_NO_FORWARD = "backward needs a forward pass first, on a layer that is not frozen."


class Linear:
    """The layer ``activation(x @ weight.T + bias)``.

    Parameters
    ----------
    in_features, out_features : int
    bias : bool, default=True
    activation : {"relu", "gelu", "tanh", "logistic", "identity"}, optional
    dtype : {float32, float64}, default=float32
        Of the parameters and results. Input is converted to it.
    random_state : int, Generator or RandomState, optional
        Draws the parameters, uniformly within ``1 / sqrt(in_features)`` of zero.

    Attributes
    ----------
    weight : ndarray of shape (out_features, in_features)
    bias : ndarray of shape (out_features,), or None
    parameters : list of ndarray
        The weight and any bias, to give to an optimiser.
    gradients : list of ndarray
        Their gradients from the last `backward`.
    frozen : bool
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        activation: str | None = None,
        dtype: DTypeLike = np.float32,
        random_state: Seed = None,
    ) -> None:
        shape = as_count(out_features, "out_features"), as_count(in_features, "in_features")
        if np.dtype(dtype) not in (FLOAT32, FLOAT64):
            raise ValueError(f"dtype must be float32 or float64; got {np.dtype(dtype)}.")
        activation_code(activation)
        rng, bound = np.random.default_rng(random_state), in_features**-0.5
        self.weight = rng.uniform(-bound, bound, shape).astype(dtype)
        self.bias = rng.uniform(-bound, bound, out_features).astype(dtype) if bias else None
        self.activation = activation
        self.gradients: list[np.ndarray] = []
        self._panels: np.ndarray | None = None
        self._saved: tuple[Any, ...] | None = None

    @property
    def parameters(self) -> list[np.ndarray]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    @property
    def frozen(self) -> bool:
        return self._panels is not None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            if getattr(self, "_panels", None) is not None:
                raise AttributeError("The weight of a frozen layer cannot be replaced; call unfreeze first.")
            value = as_floats(value, "weight")
            if value.ndim != 2 or not value.size:
                raise ValueError(f"weight must have shape (out_features, in_features), neither 0; got {value.shape}.")
        super().__setattr__(name, value)

    def forward(self, x: ArrayLike) -> np.ndarray:
        """Map `x` of shape (..., in_features). Until `backward`, the layer refers to `x` without copying it."""
        weight = self.weight
        x = as_floats(x, "x").astype(weight.dtype, copy=False)
        bias = fitting_bias(x, weight, self.bias)
        code, rows = activation_code(self.activation), x.reshape(-1, x.shape[-1])
        saved = np.empty((len(rows), len(weight)), x.dtype) if code == GELU and self._panels is None else None
        out = layer_forward(rows, weight.T, bias, code, self._panels, saved)
        if self._panels is None:
            # A copy, since callers add residuals to the output in place.
            self._saved = x, weight, code, saved if code in (IDENTITY, GELU) else out.copy()
        return out.reshape(*x.shape[:-1], len(weight))

    __call__ = forward

    def backward(self, grad_output: ArrayLike) -> np.ndarray:
        """Set `gradients` from the gradient of the last output, and return the gradient of the last input."""
        if self._saved is None:
            raise RuntimeError(_NO_FORWARD)
        grad_x, *own = gradients(grad_output, *self._saved)
        self.gradients = own[:1] if self.bias is None else own
        return grad_x

    def freeze(self) -> Self:
        """Pack the weight once for inference, and return the layer.

        The weight becomes read-only, and `forward` keeps nothing, so several threads may call it at once.
        """
        if not self.frozen:
            self._writeable, self.weight.flags.writeable = self.weight.flags.writeable, False
            self._panels, self._saved = packed_weights(self.weight), None
        return self

    def unfreeze(self) -> Self:
        """Make the layer trainable again, and return it."""
        if self.frozen and self._writeable:
            self.weight.flags.writeable = True
        self._panels = None
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"weight": self.weight, "bias": self.bias, "activation": self.activation, "frozen": self.frozen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickle can keep an array read-only, and a copied layer must not freeze or thaw its original.
        self.weight = state["weight"].copy() if state["frozen"] else state["weight"]
        self.bias, self.activation = state["bias"], state["activation"]
        self.gradients, self._panels, self._saved = [], None, None
        if state["frozen"]:
            self.freeze()

    def __repr__(self) -> str:
        outputs, inputs = self.weight.shape
        return f"Linear({inputs}, {outputs}, bias={self.bias is not None}, activation={self.activation!r})"


class MultiHeadAttention:
    """Attention between linear maps of the input, split into heads, followed by a linear map of the result.

    Parameters
    ----------
    embed_dim : int
        The features of the input and output. Each head has ``embed_dim // num_heads``.
    num_heads : int
    num_kv_heads : int, optional
        Heads of keys and values, for grouped-query attention. It divides `num_heads`, which is its default.
    bias, dtype, random_state
        As for `Linear`.

    Attributes
    ----------
    q_proj, k_proj, v_proj, out_proj : Linear
    parameters, gradients : list of ndarray
        Those of the four layers, in that order.
    frozen : bool
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        bias: bool = True,
        dtype: DTypeLike = np.float32,
        random_state: Seed = None,
    ) -> None:
        self.embed_dim, self.num_heads = as_count(embed_dim, "embed_dim"), as_count(num_heads, "num_heads")
        self.num_kv_heads = self.num_heads if num_kv_heads is None else as_count(num_kv_heads, "num_kv_heads")
        if embed_dim % num_heads:
            raise ValueError(f"num_heads must divide embed_dim; got {num_heads} and {embed_dim}.")
        if num_heads % self.num_kv_heads:
            raise ValueError(f"num_kv_heads must divide num_heads; got {num_kv_heads} and {num_heads}.")
        rng, shared = np.random.default_rng(random_state), embed_dim // num_heads * self.num_kv_heads
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            Linear(embed_dim, n, bias=bias, dtype=dtype, random_state=rng)
            for n in (embed_dim, shared, shared, embed_dim)
        )
        self._saved: tuple[Any, ...] | None = None

    @property
    def _layers(self) -> tuple[Linear, ...]:
        return self.q_proj, self.k_proj, self.v_proj, self.out_proj

    @property
    def parameters(self) -> list[np.ndarray]:
        return [array for layer in self._layers for array in layer.parameters]

    @property
    def gradients(self) -> list[np.ndarray]:
        return [array for layer in self._layers for array in layer.gradients]

    @property
    def frozen(self) -> bool:
        return any(layer.frozen for layer in self._layers)

    def forward(
        self,
        x: ArrayLike,
        context: ArrayLike | None = None,
        *,
        attn_mask: ArrayLike | None = None,
        is_causal: bool = False,
        window: Window = None,
    ) -> np.ndarray:
        """Let each position of `x` attend to `context`, or to `x` itself.

        Parameters
        ----------
        x : array-like of shape (..., n_queries, embed_dim)
        context : array-like of shape (..., n_keys, embed_dim), optional
        attn_mask, is_causal, window
            As for `attention`. The mask broadcasts to (..., num_heads, n_queries, n_keys), so a mask of shape
            (batch, n_keys) that marks real keys is passed as ``mask[:, None, None]``.

        Returns
        -------
        ndarray of shape (..., n_queries, embed_dim)
        """
        self._saved = None
        x = self._sequence(x, "x")
        source = x if context is None else self._sequence(context, "context")
        heads = self._split(self.q_proj(x)), self._split(self.k_proj(source)), self._split(self.v_proj(source))
        options: dict[str, Any] = {"attn_mask": attn_mask, "is_causal": is_causal, "window": window}
        if self.frozen:
            return self.out_proj(_joined(attention(*heads, **options)))
        mixed, state = attention(*heads, **options, return_state=True)
        self._saved = heads, options | {"state": state}, context is None
        return self.out_proj(_joined(mixed))

    __call__ = forward

    def backward(self, grad_output: ArrayLike) -> Any:
        """Set `gradients`, and return the gradient of `x`; if there was a `context`, the pair of both gradients."""
        if self._saved is None or self.frozen:
            raise RuntimeError(_NO_FORWARD)
        heads, options, alone = self._saved
        grads = attention_backward(self._split(self.out_proj.backward(grad_output)), *heads, **options)
        grad_x, grad_context, by_values = (
            layer.backward(_joined(grad)) for layer, grad in zip(self._layers, grads, strict=False)
        )
        grad_context += by_values
        return np.add(grad_x, grad_context, out=grad_x) if alone else (grad_x, grad_context)

    def freeze(self) -> Self:
        """Freeze the four layers for inference, and return this one."""
        for layer in self._layers:
            layer.freeze()
        self._saved = None
        return self

    def unfreeze(self) -> Self:
        """Make the layer trainable again, and return it."""
        for layer in self._layers:
            layer.unfreeze()
        return self

    def _sequence(self, value: ArrayLike, name: str) -> np.ndarray:
        array = as_floats(value, name)
        if array.ndim < 2 or array.shape[-1] != self.embed_dim:
            raise ValueError(f"{name} must have shape (..., length, {self.embed_dim}); got {array.shape}.")
        return array.astype(self.q_proj.weight.dtype, copy=False)

    def _split(self, x: np.ndarray) -> np.ndarray:
        size = self.embed_dim // self.num_heads
        return x.reshape(*x.shape[:-1], x.shape[-1] // size, size).swapaxes(-2, -3)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_saved": None}

    def __repr__(self) -> str:
        return f"MultiHeadAttention({self.embed_dim}, {self.num_heads}, num_kv_heads={self.num_kv_heads})"


def _joined(heads: np.ndarray) -> np.ndarray:
    *batch, count, length, size = heads.shape
    return heads.swapaxes(-2, -3).reshape(*batch, length, count * size)
