"""The buffers and loops that train a multilayer perceptron."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastla._runtime.blas import single_blas_thread
from fastla._runtime.machine import LINE_BYTES, VECTOR_BYTES
from fastla._runtime.team import launch, threads_for
from fastla._runtime.threads import MAX_THREADS
from fastla._solvers.layers import layer_forward, product_cycles
from fastla._solvers.products import aligned_zeros
from fastla._solvers.sources import compressed, sample_rows
from fastla.kernels.activation import IDENTITY
from fastla.kernels.mlp import (
    ACCUMULATE,
    BINARY,
    EVALUATE,
    ROWS,
    SOFTMAX,
    SQUARED,
    TRAIN,
    Network,
    Targets,
    run_batches,
)
from fastla.kernels.optimizer import PLAIN, SPAN, Rule
from fastla.kernels.product import workspace_size
from fastla.kernels.sparse import Csr, to_csr

_NONE = np.empty(0)
_LAUNCH_CYCLES = 5e8  # work for one thread between two looks for Ctrl-C
_SPARSE_SHARE = 0.3  # with fewer non-zeros than this, skipping the zeros of a dense X is quicker than tiles
_SPARSE_WEIGHTS = 1 << 13  # if the first layer has this many weights
_SMALL = 1 << 15  # parameters up to which a batch is cut into shards
_SHARD_ROWS, _MOST_SHARDS = 48, 32
_FORWARD_BYTES = 16 << 20  # the widest layer of a chunk of rows in prediction


def forward(x: Any, weights: Sequence[np.ndarray], biases: Sequence[np.ndarray], activation: int) -> np.ndarray:
    """The last layer's values before its link function, for a dense or CSR `x` in the dtype of the parameters."""
    height = max(256, _FORWARD_BYTES // max(bias.nbytes for bias in biases))
    if x.shape[0] > height:
        chunks = (x[top : top + height] for top in range(0, x.shape[0], height))
        return np.concatenate([forward(chunk, weights, biases, activation) for chunk in chunks])
    for layer, (w, bias) in enumerate(zip(weights, biases, strict=True), 1):
        x = layer_forward(x, w, bias, activation if layer < len(weights) else IDENTITY)
    return x


def _nonzeros(x: Any, units: int) -> Csr | None:
    """X as a sparse matrix, if it is one or if that is quicker for a first layer of this many units."""
    if not isinstance(x, np.ndarray):
        return to_csr(x)
    wide = x.shape[1] * units >= _SPARSE_WEIGHTS and units * x.itemsize >= 2 * LINE_BYTES
    if wide and (sample_rows(x) != 0).mean() < _SPARSE_SHARE:
        return compressed(x, np.zeros(x.shape[1], x.dtype), x.dtype)
    return None


def _room(x: Csr, batch: int) -> Csr:
    """Space for the transpose of any batch of rows."""
    most = np.sort(np.diff(x.indptr))[-batch:].sum()
    indptr = np.empty(x.cols + 2 * MAX_THREADS, np.int64)
    return Csr(np.empty(most, x.data.dtype), np.empty(most, np.int32), indptr, x.cols, batch)


class Trainer:
    """A network of these `units`, input first, with its data and its optimiser's moments.

    `kinds` is the kernel's codes of the activation and of the loss.
    `parameters` and the rows of `moments` are flat and start as zeros; `split` gives views of their layers.
    """

    def __init__(
        self,
        x: Any,
        y: np.ndarray,
        weights: np.ndarray | None,
        units: Sequence[int],
        kinds: tuple[int, int],
        alpha: float,
        batch: int,
    ) -> None:
        dtype, size, line = x.dtype, x.dtype.itemsize, LINE_BYTES // x.dtype.itemsize
        self.alpha, self.batch, self.steps = alpha, batch, 0
        self._y, self._weights, self._shapes = np.ascontiguousarray(y, dtype), weights, list(itertools.pairwise(units))
        rows = _nonzeros(x, units[1])
        self._dense = np.ascontiguousarray(x) if rows is None else None
        self._sparse = None if rows is None else (rows, _room(rows, batch))

        # Each layer starts a cache line, and a sample's row is an odd number of lines, to spread over the cache.
        widths = (-(-n // line) * line for n in (units[0] if rows is None else 0, *units[1:]))
        columns = [0, *itertools.accumulate(widths)]
        shape = batch, (columns[-1] + 4 * line) // line * line | line
        self._starts = [0, *itertools.accumulate([*(m * n for m, n in self._shapes), *units[1:]])]
        depth, total = len(self._shapes), self._starts[-1]
        layers = np.array([units, columns[:-1], [0, *self._starts[:depth]], [0, *self._starts[depth:-1]]], np.int64).T
        self._penalised = self._starts[depth]
        shards = min(_MOST_SHARDS, batch // _SHARD_ROWS) if rows is None and total <= _SMALL else 1
        height = -(-batch // (ROWS * max(shards, 1))) * ROWS
        shards = -(-batch // height)
        # The gap keeps the four streams of an update from falling on the same sets of the cache.
        flat = aligned_zeros((3 + shards, -(-total // line) * line + 17 * line), dtype)[:, :total]
        self.parameters, self.moments, self._gradients = flat[0], flat[1:3], flat[3:]

        products = [product_cycles(batch, m, n, size) for m, n in self._shapes]
        if rows is not None:
            products[0] = len(rows.data) * batch / rows.rows * units[1] * size / VECTOR_BYTES
        cycles = 3 * sum(products) + 2 * total + 100 * batch
        # The helpers are awake throughout, so a shard repays its thread much sooner than a launch would.
        self._threads = min(shards, threads_for(4 * cycles)) if shards > 1 else threads_for(cycles / (2 * depth))
        self._stride = batch * math.ceil(self._threads * _LAUNCH_CYCLES / cycles)
        scratch = np.empty((self._threads, workspace_size(max(units), max(*units, batch), size)), dtype)
        outputs, deltas = aligned_zeros((2, *shape), dtype)
        # The update gives each worker a run of rows of the first weights, so it pays to read them by rows as well.
        halved = shards == 1 and units[0] >= max(2 * batch, 2 * line, units[1] // 2)
        sums = np.empty(batch // ROWS + total // SPAN + 2)
        self._net = Network._make((layers, *kinds, *flat[:3], flat[3:], height, halved, outputs, deltas, sums, scratch))

    def split(self, flat: np.ndarray) -> list[np.ndarray]:
        """Views of each layer's weights, and then of each layer's biases."""
        parts = [flat[start:stop] for start, stop in itertools.pairwise(self._starts)]
        return [w.reshape(shape) for w, shape in zip(parts, self._shapes, strict=False)] + parts[len(self._shapes) :]

    def _run(self, mode: int, rows: np.ndarray, rule: Rule) -> tuple[float, float, float]:
        """The weighted sum of the losses, the sum of the squared norms over the steps, and the sum of the weights."""
        mass = float(len(rows) if self._weights is None else self._weights[rows].sum())
        weighted = self._weights is not None
        targets = Targets(self._y, self._weights if weighted else _NONE, weighted, mass / len(rows))
        loss = norms = 0.0
        for start in range(0, len(rows), self._stride):
            part = rows[start : start + self._stride]
            data = self._dense, self._sparse, targets, part, (len(part), self.batch, self.steps)
            more = launch(run_batches, self._threads, mode, self._net, *data, rule, self.alpha)
            loss, norms = loss + more[0], norms + more[1]
            self.steps += -(-len(part) // self.batch) * (mode == TRAIN)
            if not math.isfinite(loss):
                break
        return loss, norms, mass

    def epoch(self, rows: np.ndarray, rule: Rule) -> tuple[float, float]:
        """Take a step on each batch of `rows`, and return the mean loss and the mean penalty on the way."""
        loss, norms, mass = self._run(TRAIN, rows, rule)
        return loss / mass, self.alpha / 2 * norms / mass

    def loss(self, rows: np.ndarray, parameters: np.ndarray | None = None) -> float:
        """The mean loss on `rows` without the penalty, at the current parameters or at others."""
        if parameters is None:
            loss, _, mass = self._run(EVALUATE, rows, Rule(PLAIN))
            return loss / mass
        current = self.parameters.copy()
        self.parameters[:] = parameters
        loss = self.loss(rows)
        self.parameters[:] = current
        return loss

    def constant_loss(self, rows: np.ndarray) -> float:
        """The mean loss on `rows` of the best prediction that ignores X."""
        y, weights = self._y[rows], np.ones(len(rows)) if self._weights is None else self._weights[rows]
        parameters, loss = np.zeros_like(self.parameters), self._net.loss
        bias = self.split(parameters)[-1]
        sums = np.bincount(y[:, 0].astype(np.intp), weights, len(bias)) if loss == SOFTMAX else (y.T * weights).sum(1)
        mean = sums / weights.sum()
        if loss == SQUARED:
            bias[:] = mean
        else:
            bias[:] = np.log(mean + 1e-12) - (np.log(1 + 1e-12 - mean) if loss == BINARY else 0)
        return self.loss(rows, parameters)

    def objective(self, parameters: np.ndarray, rows: np.ndarray) -> tuple[float, np.ndarray]:
        """Move to `parameters`, and return the penalised mean loss on `rows` with its gradient in float64."""
        with np.errstate(all="ignore"):
            self.parameters[:], self._gradients[:] = parameters, 0
            loss, _, mass = self._run(ACCUMULATE, rows, Rule(PLAIN))
            w, gradient = (
                parameters[: self._penalised],
                self._gradients.sum(axis=0, dtype=np.float64) * (mass / len(rows)),
            )
            gradient[: len(w)] += self.alpha * w
            return (loss + self.alpha / 2 * float(np.square(w).sum())) / mass, gradient / mass

    def minimize(self, rows: np.ndarray, options: dict[str, Any], report: Callable[[float], None]) -> Any:
        """Run SciPy's L-BFGS-B with these options, move to its answer and return its result."""
        from scipy.optimize import minimize

        with single_blas_thread():
            result = minimize(
                self.objective,
                self.parameters.astype(np.float64),
                args=(rows,),
                method="L-BFGS-B",
                jac=True,
                options=options,
                callback=lambda intermediate_result: report(intermediate_result.fun),
            )
        self.parameters[:] = result.x
        return result
