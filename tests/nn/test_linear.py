import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import fastla
from fastla.nn import SGD, Linear, MultiHeadAttention, linear, linear_backward
from tests.nn import reference
from tests.nn.reference import ACTIVATIONS, close, finite_differences


def check(rows, inputs, outputs, activation, dtype):
    layer = Linear(inputs, outputs, activation=activation, dtype=dtype, random_state=0)
    x = np.random.default_rng(0).normal(size=(rows, inputs)).astype(dtype)
    expected = ACTIVATIONS[activation](x.astype(float) @ layer.weight.T + layer.bias)
    for order in "CF":
        data, weight = np.asarray(x, order=order), np.asarray(layer.weight, order=order)
        for out in linear(data, weight, layer.bias, activation=activation), layer(data), layer.freeze()(data):
            assert out.dtype == dtype
            close(out, expected)


@given(*[st.integers(1, 70)] * 3, st.sampled_from(list(ACTIVATIONS)), st.sampled_from([np.float32, np.float64]))
def test_small_shapes(rows, inputs, outputs, activation, dtype):
    check(rows, inputs, outputs, activation, dtype)


@pytest.mark.parametrize(
    "shape", [(0, 3, 2), (3, 300, 270), (4, 256, 257), (49, 512, 129), (7, 513, 530), (1700, 9, 40), (900, 90, 2)]
)
def test_shapes_around_the_blocks(dtype, shape):
    check(*shape, "gelu", dtype)


@pytest.mark.parametrize("shape", [(5000, 4, 5), (900, 90, 1), (900, 90, 21), (10, 90, 900), (12, 9000, 3)])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_narrow_layers_and_small_batches(dtype, shape, activation):
    check(*shape, activation, dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_keep_their_digits_over_the_whole_range(dtype, activation):
    x, one = (
        np.r_[np.linspace(-12, 12, 2001), 1e-20, -1e-20, 1e30, -1e30].astype(dtype)[:, None],
        np.ones((1, 1), dtype),
    )
    z, eps = x.astype(float), np.finfo(dtype).eps
    error = np.abs(linear(x, one, activation=activation) - ACTIVATIONS[activation](z))
    assert (error <= eps * (20 + 2 * z.clip(-12, 0) ** 2) * np.abs(ACTIVATIONS[activation](z))).all()
    slopes = {
        None: z * 0 + 1,
        "relu": z > 0,
        "gelu": special.ndtr(z) + z * stats.norm.pdf(z),
        "tanh": 1 - np.tanh(z) ** 2,
        "logistic": special.expit(z) * special.expit(-z),
    }
    close(linear_backward(np.ones_like(x), x, one, activation=activation)[0], slopes[activation].astype(float), 20)
    assert np.isnan(linear(np.full((5, 1), np.nan, dtype), one, activation=activation)).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients_agree_with_finite_differences(rng, activation):
    layer = Linear(4, 5, activation=activation, dtype=float, random_state=0)
    x, grad = rng.normal(size=(2, 3, 4)), rng.normal(size=(2, 3, 5))
    expected = [finite_differences(lambda: (layer(x) * grad).sum(), array) for array in (x, *layer.parameters)]
    out = layer(x)
    routes = [linear_backward(grad, x, *layer.parameters, activation=activation, output=given) for given in (None, out)]
    out += 1  # a residual connection must not disturb what the layer remembers
    for grads in *routes, [layer.backward(grad), *layer.gradients]:
        for actual, exact in zip(grads, expected, strict=True):
            np.testing.assert_allclose(actual, exact, atol=1e-7, strict=True)


@pytest.mark.parametrize("rows", [2, 100, 1600])
def test_threads_change_no_bit(rng, rows):
    x, weight = rng.standard_normal((rows, 600), np.float32), rng.standard_normal((150, 600), np.float32)
    results = []
    for threads in (1, 2, 5):
        with fastla.num_threads(threads):
            results.append(linear(x, weight, activation="tanh").tobytes())
    assert len(set(results)) == 1


def test_a_frozen_layer_cannot_go_stale(rng):
    layer, x = Linear(6, 5, bias=False, random_state=0), rng.normal(size=(8, 6))
    optimizer, out = SGD(layer.parameters, 0.1), layer(x)
    layer.backward(out)
    layer.freeze()
    with pytest.raises(ValueError, match="unfreeze"):
        optimizer.step(layer.gradients)
    with pytest.raises(AttributeError, match="unfreeze"):
        layer.weight = np.ones((5, 6))
    with pytest.raises(RuntimeError, match="forward pass first"):
        layer.backward(layer(x))
    for twin in pickle.loads(pickle.dumps(layer, 5)), copy.copy(layer), copy.deepcopy(layer):
        assert twin.frozen
        np.testing.assert_array_equal(twin(x), out)
        twin.unfreeze().weight[:] = 0
    layer.unfreeze()
    optimizer.step(layer.gradients)
    close(layer.freeze()(x), x @ layer.weight.T)
    assert 0 < np.square(layer(x)).sum() < np.square(out).sum()


@pytest.mark.parametrize("cross", [False, True])
def test_multi_head_attention(rng, cross):
    layer = MultiHeadAttention(8, 4, num_kv_heads=2, dtype=float, random_state=0)
    x, grad = rng.normal(size=(2, 2, 3, 8))
    inputs = (x, rng.normal(size=(2, 5, 8))) if cross else (x,)
    options = {"is_causal": True, "window": 2, "attn_mask": rng.normal(size=(2, 1, 1, inputs[-1].shape[1]))}
    q, k, v = (
        (z @ part.weight.T + part.bias).reshape(*z.shape[:2], -1, 2).swapaxes(1, 2)
        for z, part in ((x, layer.q_proj), (inputs[-1], layer.k_proj), (inputs[-1], layer.v_proj))
    )
    mixed = reference.attention(q, k, v, **options).swapaxes(1, 2).reshape(x.shape)
    out = layer(*inputs, **options)
    close(out, mixed @ layer.out_proj.weight.T + layer.out_proj.bias)
    grads = layer.backward(grad)
    grads = [*(grads if cross else [grads]), *layer.gradients]
    for array, actual in zip([*inputs, *layer.parameters], grads, strict=True):
        step, start, losses = 1e-6 * rng.normal(size=array.shape), array.copy(), []
        for sign in 1, -1, 0:
            array[...] = start + sign * step
            losses.append((layer(*inputs, **options) * grad).sum())
        assert actual.shape == array.shape
        assert (actual * step).sum() == pytest.approx((losses[0] - losses[1]) / 2, abs=1e-13)
    close(pickle.loads(pickle.dumps(layer.freeze()))(*inputs, **options), out)
    with pytest.raises(RuntimeError, match="not frozen"):
        layer.backward(grad)
    assert not layer.unfreeze().frozen


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linear(X, X.T), "x must have 2 features"),
        (lambda: linear(1.0, X), "x must have 3 features"),
        (lambda: linear(X, X[0]), "weight must have shape"),
        (lambda: linear(X, X, X[0]), r"bias must have shape \(2,\)"),
        (lambda: linear(X, X, activation="swish"), "activation must be"),
        (lambda: linear_backward(X, X, X), "grad_output must have shape"),
        (lambda: linear_backward(X @ X.T, X, X, activation="relu", output=X), "output must have shape"),
        (lambda: Linear(0, 3), "in_features"),
        (lambda: Linear(2, 3, dtype=int), "dtype"),
        (lambda: MultiHeadAttention(8, 3), "num_heads must divide"),
        (lambda: MultiHeadAttention(8, 4, num_kv_heads=3), "num_kv_heads must divide"),
        (lambda: MultiHeadAttention(3, 1)(X, X.T), "context must have shape"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_vector_is_one_row(rng):
    x, weight = rng.normal(size=9), rng.normal(size=(7, 9))
    close(linear(x, weight, weight[:, 0]), weight @ x + weight[:, 0])


def test_a_very_long_row_keeps_its_digits(rng):
    x, weight = rng.random((1, 1 << 22), np.float32), rng.random((2, 1 << 22), np.float32)
    close(linear(x, weight), x.astype(np.float64) @ weight.T, ulps=8)
