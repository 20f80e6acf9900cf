"""Training a multilayer perceptron, many batches in one launch.

For a large network the team shares each product of each layer. For a small one, passing activations between cores
would cost more than computing them, so each task takes a *shard* of the batch through the whole network.
"""

import math
from typing import NamedTuple

from fastla._runtime.jit import njit
from fastla._runtime.team import parallel, solo, team_size
from fastla._runtime.views import Mat, Ptr, block, mat, stack
from fastla.kernels.activation import ACTIVATE, DIFFERENTIATE, IDENTITY, NOTHING, Epilogue
from fastla.kernels.linear import half_depth, halved_product, layer_product
from fastla.kernels.optimizer import SPAN, Rule, update_span
from fastla.kernels.pack import ceil_div, fetch
from fastla.kernels.simd import (
    exp,
    iota,
    lanes,
    maximum,
    minimum,
    reduce_sum,
    row_pointers,
    splat,
    store_first,
    where,
)
from fastla.kernels.spans import add_row, copy_row, load_upto
from fastla.kernels.sparse import Csr
from fastla.kernels.sparse_layer import batch_product, transposed_batch_product
from fastla.kernels.tile import product_tile, store_tile

SQUARED, POISSON, BINARY, SOFTMAX = range(4)
EVALUATE, ACCUMULATE, TRAIN = range(3)
UNITS, COLUMN, WEIGHTS, BIASES = range(4)
ROWS = 12  # rows in a task of the loss
_AHEAD = 4  # rows of X between the fetch of one and its copying


class Network(NamedTuple):
    """Row l of `layers` has the units of layer l, their first column in a batch, and where its parameters start.

    Layer 0 is the input. `w` holds all the weights, each as (inputs, outputs), and after them all the biases.
    """

    layers: Mat
    activation: int
    loss: int
    w: Ptr
    m: Ptr  # the optimiser's moments
    v: Ptr
    g: Mat  # the gradient, a row a shard
    height: int  # rows in a shard of the batch: all of them, or a multiple of ROWS
    halved: bool  # whether the first layer is a `halved_product`
    outputs: Mat  # of every unit, a row a sample of the batch
    deltas: Mat  # the gradient with respect to every unit's input
    sums: Ptr  # one float64 for each task of the loss or of the update
    scratch: Mat


class Targets(NamedTuple):
    y: Mat  # for `SOFTMAX`, one column with the number of the class
    weights: Ptr
    weighted: bool
    mean_weight: float


@njit(inline=True)
def _units(net: Network, batch: Mat, layer: int) -> Mat:
    return block(batch, 0, net.layers[layer, COLUMN], batch.rows, net.layers[layer, UNITS])


@njit(inline=True)
def _weights(net: Network, flat: Ptr, layer: int) -> Mat:
    units = net.layers[layer, UNITS]
    return mat(flat + net.layers[layer, WEIGHTS], net.layers[layer - 1, UNITS], units, units, 1)


@parallel
def _copy_batch(task: int, worker: int, x: Mat, index: Ptr, cut: tuple[int, int], out: Mat) -> None:
    height, width = cut
    top, left = task % ceil_div(out.rows, height) * height, task // ceil_div(out.rows, height) * width
    x = block(x, 0, left, x.rows, width)
    for i in range(top, minimum(top + height, out.rows)):
        fetch(block(x, index[minimum(i + _AHEAD, out.rows - 1)], 0, 1, x.cols))
        copy_row(x[index[i]], x.cs, x.cols, 1.0, out[i] + left)


@njit
def _row_loss(loss: int, z: Ptr, y: Ptr, n: int, share: float, delta: Ptr) -> float:
    """The loss of one sample's n outputs, before their link function; `delta` gets `share` times its gradient."""
    total = 0.0
    if loss == SOFTMAX:  # log(sum(exp(z))) - z[y]
        peak, sums = z[0], splat(z, 0, 1)
        for j in range(n):
            peak = maximum(z[j], peak)
        for j in range(0, n, lanes(z)):
            odds = where(iota(sums) < n - j, exp(load_upto(z + j, n - j) - peak), 0)
            store_first(delta + j, odds, n - j)
            sums += odds
        add_row(delta, n, share / reduce_sum(sums), False, delta)
        delta[int(y[0])] -= share
        return math.log(reduce_sum(sums)) + (peak - z[int(y[0])])
    for j in range(n):
        mean = output = z[j] + 0.0
        if loss == SQUARED:
            total += 0.5 * (output - y[j]) * (output - y[j])
        elif loss == POISSON:  # y log(y / mean) - y + mean, with mean = exp(z)
            mean = math.exp(output)
            total += mean + (y[j] * (math.log(y[j]) - output - 1) if y[j] > 0 else 0.0)
        else:  # log(1 + exp(z)) - y z
            small = math.exp(-abs(output))
            mean = where(output < 0, small, 1.0) / (1 + small)
            total += math.log(1 + small) + (maximum(0.0, output) - y[j] * output)
        delta[j] = share * (mean - y[j])
    return total


@parallel
def _loss(
    task: int, worker: int, loss: int, t: Targets, index: Ptr, z: Mat, deltas: Mat, scale: float, sums: Ptr
) -> None:
    total = 0.0
    for i in range(task * ROWS, minimum((task + 1) * ROWS, z.rows)):
        weight = t.weights[index[i]] if t.weighted else 1.0
        total += weight * _row_loss(loss, z[i], t.y[index[i]], z.cols, weight * scale, deltas[i])
    sums[task] = total


@parallel
def _add_rows(task: int, worker: int, deltas: Mat, add: bool, out: Ptr) -> None:
    one, j = stack(out, 8), task * 4 * lanes(out)
    one[0] = 1
    tile = product_tile(deltas.rows, row_pointers(one, 0, None, 1, 1), 0, deltas.ptr + j, deltas.rs, None, 4)
    store_tile(row_pointers(out, 0, None, 1, 1), j, tile, deltas.cols - j, add)


@njit(inline=True)
def _total(sums: Ptr, n: int) -> float:
    total = 0.0
    for i in range(n):
        total += sums[i]
    return total


@parallel
def _propagate(
    shard: int,
    worker: int,
    team: Ptr,
    mode: int,
    net: Network,
    dense: Mat | None,
    sparse: tuple[Csr, Csr] | None,
    t: Targets,
    index: Ptr,
    count: int,
    scale: float,
) -> None:
    """The loss of one shard of the samples ``index[:count]``, and unless to `EVALUATE`, `scale` times its gradient."""
    top, last, add = shard * net.height, net.layers.rows - 1, mode == ACCUMULATE
    index, count, g = index + top, minimum(net.height, count - top), net.g[shard]
    outputs, deltas = (
        block(net.outputs, top, 0, count, net.outputs.cols),
        block(net.deltas, top, 0, count, net.deltas.cols),
    )
    scratch = block(net.scratch, worker, 0, net.scratch.rows, net.scratch.cols)
    if dense is not None:
        parts = 2 if net.halved else 1
        cut = ceil_div(count, ceil_div(team_size(team), parts)), half_depth(dense) if net.halved else dense.cols
        _copy_batch(team, parts * ceil_div(count, cut[0]), dense, index, cut, _units(net, outputs, 0))
    for layer in range(1, last + 1):  # A[l] = f(A[l - 1] W[l] + b[l])
        out, w = _units(net, outputs, layer), _weights(net, net.w, layer)
        e = Epilogue(ACTIVATE, net.activation if layer < last else IDENTITY, net.w + net.layers[layer, BIASES], out)
        if sparse is not None and layer == 1:
            batch_product(team, sparse[0], index, w, out, e)
        elif dense is not None and net.halved and layer == 1:
            halved_product(team, _units(net, outputs, 0), w, out, _units(net, deltas, 1), e, scratch)
        else:
            layer_product(team, _units(net, outputs, layer - 1), w, False, out, False, e, scratch)
    z, sums = _units(net, outputs, last), net.sums + top // ROWS
    _loss(team, ceil_div(count, ROWS), net.loss, t, index, z, _units(net, deltas, last), scale, sums)

    for layer in range(last if mode != EVALUATE else 0, 0, -1):
        # dW[l] = A[l - 1]' D[l];  db[l] = 1' D[l];  D[l - 1] = D[l] W[l]' * f'
        inputs, delta = _units(net, outputs, layer - 1), _units(net, deltas, layer)
        grad, e = _weights(net, g, layer), Epilogue(NOTHING, IDENTITY, g, inputs)
        if sparse is not None and layer == 1:
            transposed_batch_product(team, sparse[0], sparse[1], index, delta, grad, add)
        else:
            layer_product(team, inputs.T, delta, False, grad, add, e, scratch)
        _add_rows(team, ceil_div(delta.cols, 4 * lanes(delta)), delta, add, g + net.layers[layer, BIASES])
        if layer > 1:
            w, e = _weights(net, net.w, layer), Epilogue(DIFFERENTIATE, net.activation, g, inputs)
            layer_product(team, delta, w.T, False, _units(net, deltas, layer - 1), False, e, scratch)


@parallel
def _update(task: int, worker: int, net: Network, cut: tuple[int, ...], rule: Rule, decay: float, step: int) -> None:
    """Add up the shards' gradients and take a step, span by span. The biases have no penalty, and start a new span."""
    tasks, shards, weights = cut
    penalised = ceil_div(weights, SPAN)
    spans = penalised + ceil_div(net.g.cols - weights, SPAN)
    for span in range(task * spans // tasks, (task + 1) * spans // tasks):
        at, end = span * SPAN, weights
        if span >= penalised:
            at, end, decay = weights + (span - penalised) * SPAN, net.g.cols, 0.0
        n, g = minimum(SPAN, end - at), net.g[0] + at
        for shard in range(1, shards):
            add_row(net.g[shard] + at, n, 1.0, True, g)
        net.sums[span] = update_span(net.w + at, g, net.m + at, net.v + at, n, rule, decay, step)


@njit
def run_batches(
    team: Ptr,
    mode: int,
    net: Network,
    dense: Mat | None,
    sparse: tuple[Csr, Csr] | None,
    t: Targets,
    order: Ptr,
    cut: tuple[int, int, int],
    rule: Rule,
    alpha: float,
) -> tuple[float, float]:
    """Go through the first n samples of `order` in batches, where `cut` is n, the batch size and the steps so far.

    X is `dense`, or `sparse` along with room for the transpose of a batch. `TRAIN` takes a step after each batch, and
    `ACCUMULATE` adds up in `net.g` the gradient of the weighted loss over the mean weight. Returns the weighted sum of
    the losses, and the sum over the steps of the weights' squared norm.
    """
    n, batch, step = cut
    loss = norms = 0.0
    for start in range(0, n, batch):
        count, weights = minimum(batch, n - start), net.layers[1, BIASES]
        scale, shards = 1 / (t.mean_weight * (count if mode == TRAIN else 1)), ceil_div(count, net.height)
        within = solo(team) if shards > 1 else team  # a step of one task leaves the team free
        _propagate(team, shards, within, mode, net, dense, sparse, t, order + start, count, scale)
        loss += _total(net.sums, ceil_div(count, ROWS))
        if mode == TRAIN:
            # A task a worker, so that the moments tend to stay in one core's cache from step to step.
            step, tasks = step + 1, minimum(team_size(team), ceil_div(weights, SPAN))
            _update(team, tasks, net, (tasks, shards, weights), rule, alpha * scale, step)
            norms += _total(net.sums, ceil_div(weights, SPAN))
    return loss, norms
