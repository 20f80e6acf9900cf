"""Optimisers that update any list of arrays in place."""

import math
from collections.abc import Iterable
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from fastla._checks import FLOAT32, FLOAT64, as_floats, as_number
from fastla._runtime.team import launch, threads_for
from fastla.kernels.optimizer import ADAM, MOMENTUM, PLAIN, Rule, update

Order = Literal["C", "F"]


class _Optimizer:
    """The arrays, their moments and the step. Settings are checked at each step, since schedules change them."""

    def __init__(self, parameters: Iterable[np.ndarray]) -> None:
        if isinstance(parameters, np.ndarray):
            raise ValueError("parameters must be a list of arrays; put a single array in a list.")
        self.parameters = list(parameters)
        if not self.parameters:
            raise ValueError("parameters must not be empty.")
        self._check_parameters()
        if len(set(map(id, self.parameters))) < len(self.parameters):
            raise ValueError("parameters holds an array twice; list it once and add up its gradients.")
        self.steps = [0] * len(self.parameters)
        self.moments: list[list[np.ndarray]] = [[] for _ in self.parameters]
        self._rule(1)

    def _rule(self, step: int) -> tuple[Rule, float]:
        """The rule for this step, and the multiple of the parameters that is added to their gradient."""
        raise NotImplementedError

    def _check_parameters(self) -> None:
        for i, w in enumerate(self.parameters):
            if not isinstance(w, np.ndarray) or w.dtype not in (FLOAT32, FLOAT64):
                kind = w.dtype if isinstance(w, np.ndarray) else type(w).__name__
                raise ValueError(f"parameters[{i}] must be a float32 or float64 NumPy array; got {kind}.")
            if not w.flags.writeable:
                raise ValueError(f"parameters[{i}] is read-only; if its layer is frozen, unfreeze it.")

    def step(self, gradients: Iterable[ArrayLike | None]) -> None:
        """Update the parameters in place, given a gradient for each in its shape. None leaves a parameter alone."""
        self._check_parameters()
        given = list(gradients)
        if len(given) != len(self.parameters):
            raise ValueError(
                f"gradients must have one entry for each of {len(self.parameters)} parameters; got {len(given)}."
            )
        grads = {i: as_floats(grad, f"gradients[{i}]") for i, grad in enumerate(given) if grad is not None}
        for i, grad in grads.items():
            shape = self.parameters[i].shape
            if grad.shape != shape:
                raise ValueError(f"gradients[{i}] must have shape {shape}; got {grad.shape}.")
            if any(moment.shape != shape for moment in self.moments[i]):
                raise ValueError(f"parameters[{i}] has changed its shape to {shape}; it needs a new optimiser.")
        owners = {id(_owner(w)) for w in self.parameters}
        for i, grad in grads.items():  # the gradient of a'b is b, which this step may change before it is read
            if id(_owner(grad)) in owners:
                grads[i] = grad.copy()
        rules = {done: self._rule(done + 1) for done in set(self.steps)}
        for i, grad in grads.items():
            self._update(i, grad, *rules[self.steps[i]])

    def _update(self, i: int, grad: np.ndarray, rule: Rule, decay: float) -> None:
        w, moments = self.parameters[i], self.moments[i]
        order: Order = "F" if w.flags.fnc else "C"
        moments += [np.zeros(w.shape, w.dtype, order) for _ in range(rule.method - len(moments))]
        moments[:] = [_dense(moment, w.dtype, order, True) for moment in moments]
        target = _dense(w, w.dtype, order, True)
        flat = [x.ravel(order) for x in (target, _dense(grad, w.dtype, order, False), *moments, target, target)[:4]]
        self.steps[i] += 1
        launch(update, threads_for(w.nbytes / 4), tuple(flat), w.size, rule, decay, self.steps[i])
        if target is not w:
            w[...] = target


def _owner(x: np.ndarray) -> object:
    return x if x.base is None else x.base


def _dense(x: np.ndarray, dtype: np.dtype, order: Order, written: bool) -> np.ndarray:
    """`x` itself if a kernel can go through it in this order, and otherwise a copy."""
    flags = x.flags
    if type(x) is np.ndarray and x.dtype == dtype and flags[order] and (flags.behaved if written else flags.aligned):
        return x
    return np.array(x, dtype, order=order)


def _as_share(value: float, name: str) -> float:
    if as_number(value, name, 0) >= 1:
        raise ValueError(f"{name} must be below 1; got {value!r}.")
    return float(value)


class SGD(_Optimizer):
    """Gradient descent, optionally with momentum, by PyTorch's rule.

    With g the gradient plus `weight_decay` times w, a step is ``m = momentum * m + g`` and ``w -= lr * m``.

    Parameters
    ----------
    parameters : iterable of ndarray
        Writeable float32 or float64 arrays of any shape and layout.
    lr : float, default=0.001
        The learning rate. Like the other settings, it is an attribute that may be changed between steps.
    momentum : float, default=0
    nesterov : bool, default=False
        Step by ``lr * (g + momentum * m)`` instead.
    weight_decay : float, default=0
    """

    def __init__(
        self,
        parameters: Iterable[np.ndarray],
        lr: float = 1e-3,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        self.lr, self.momentum, self.nesterov, self.weight_decay = lr, momentum, nesterov, weight_decay
        super().__init__(parameters)

    def _rule(self, step: int) -> tuple[Rule, float]:
        lr, momentum = as_number(self.lr, "lr", 0), _as_share(self.momentum, "momentum")
        if not momentum:
            rule = Rule(PLAIN, direct=lr)
        else:
            rule = Rule(MOMENTUM, lr * momentum, lr, momentum) if self.nesterov else Rule(MOMENTUM, lr, 0.0, momentum)
        return rule, as_number(self.weight_decay, "weight_decay", 0)


class Adam(_Optimizer):
    """Adam (Kingma and Ba, 2015), or with decoupled weight decay AdamW, by PyTorch's rule.

    Parameters
    ----------
    parameters : iterable of ndarray
        Writeable float32 or float64 arrays of any shape and layout.
    lr : float, default=0.001
        The learning rate. Like the other settings, it is an attribute that may be changed between steps.
    betas : (float, float), default=(0.9, 0.999)
        How slowly the means of the gradient and of its square forget.
    eps : float, default=1e-8
        Added to the root of the mean square; at least 1e-16.
    weight_decay : float, default=0
        This multiple of the parameters is added to their gradient.
    decoupled_weight_decay : bool, default=False
        Instead, multiply the parameters by ``1 - lr * weight_decay`` at each step.
    """

    def __init__(
        self,
        parameters: Iterable[np.ndarray],
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
    ) -> None:
        self.lr, self.betas, self.eps = lr, betas, eps
        self.weight_decay, self.decoupled_weight_decay = weight_decay, decoupled_weight_decay
        super().__init__(parameters)

    def _rule(self, step: int) -> tuple[Rule, float]:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise ValueError(f"betas must be a pair of numbers; got {self.betas!r}.")
        beta1, beta2 = _as_share(self.betas[0], "betas[0]"), _as_share(self.betas[1], "betas[1]")
        lr, decay = as_number(self.lr, "lr", 0), as_number(self.weight_decay, "weight_decay", 0)
        eps = as_number(self.eps, "eps", 1e-16) * math.sqrt(1 - beta2**step)
        shrink, decay = (1 - lr * decay, 0.0) if self.decoupled_weight_decay else (1.0, decay)
        return Rule(ADAM, lr, 0.0, beta1, 1 - beta1, beta2, eps, shrink), decay
