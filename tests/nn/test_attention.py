import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastla
from fastla.nn import attention, attention_backward
from tests.nn import reference
from tests.nn.reference import close, finite_differences
from tests.storage import LAYOUTS


def operands(rng, dtype, queries, keys, size=8, width=None, heads=(), kv_heads=None):
    """q, k, v and a gradient of the output."""
    width, kv_heads = width or size, heads if kv_heads is None else kv_heads
    shapes = (*heads, queries, size), (*kv_heads, keys, size), (*kv_heads, keys, width), (*heads, queries, width)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def check(q, k, v, grad, **options):
    expected = reference.attention(q, k, v, **options)
    close(attention(q, k, v, **options), expected)
    out, weights, state = attention(q, k, v, **options, return_weights=True, return_state=True)
    assert out.dtype == weights.dtype == q.dtype.newbyteorder("=")
    close(out, expected)
    close(weights, reference.attention_weights(q, k, **options))
    grads = attention_backward(grad, q, k, v, **options, state=state)
    for actual, exact in zip(grads, reference.attention_gradients(grad, q, k, v, **options), strict=True):
        close(actual, exact, 300)


@pytest.mark.parametrize(
    ("queries", "keys"),
    [(1, 1), (1, 511), (1, 513), (4, 512), (5, 95), (8, 96), (9, 97), (32, 7), (33, 200), (127, 129), (129, 127)],
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_lengths_around_the_blocks(rng, dtype, queries, keys, is_causal):
    check(*operands(rng, dtype, queries, keys, heads=(2,)), is_causal=is_causal)


@pytest.mark.parametrize(("size", "width"), [(1, 1), (3, 5), (7, 17), (16, 4), (24, 33), (47, 49), (64, 64), (130, 65)])
@pytest.mark.parametrize("queries", [2, 70])
def test_head_sizes(rng, dtype, size, width, queries):
    check(*operands(rng, dtype, queries, 101, size, width), is_causal=True, scale=0.1)


@pytest.mark.parametrize(
    ("queries", "keys", "heads"),
    [(1100, 1030, 1), (40, 2100, 1), (1600, 30, 1), (150, 190, 3), (1540, 1537, 1), (530, 500, 1), (270, 20, 130)],
)
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window": (300, 5)}], ids=str)
def test_work_cut_into_many_tasks_gives_the_same_bits_on_any_threads(rng, queries, keys, heads, options):
    q, k, v, grad = operands(rng, np.float32, queries, keys, heads=(heads,))
    check(q, k, v, grad, **options)
    results = []
    for threads in (1, 3):
        with fastla.num_threads(threads):
            forward = attention(q, k, v, **options), attention(q[:, :1], k, v, **options)
            results.append((*forward, *attention_backward(grad, q, k, v, **options)))
    for one, three in zip(*results, strict=True):
        np.testing.assert_array_equal(one, three)


sides = st.none() | st.integers(0, 120)


@given(
    lengths=st.tuples(st.integers(1, 6) | st.integers(1, 140), st.integers(1, 220)),
    group=st.integers(1, 3),
    options=st.fixed_dictionaries(
        {
            "is_causal": st.booleans(),
            "window": sides | st.tuples(sides, sides),
            "align": st.sampled_from(["end", "start"]),
        }
    ),
    kind=st.sampled_from([None, "boolean", "additive"]),
    shared=st.tuples(*[st.booleans()] * 4),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_masks_windows_and_groups_combine(lengths, group, options, kind, shared, dtype):
    rng = np.random.default_rng(0)
    shape = np.where(shared, 1, (2, 2 * group, *lengths))
    seen = rng.random(shape) < 0.7
    seen[..., 90:200] = False
    mask = {None: None, "boolean": seen, "additive": np.where(seen, rng.normal(size=shape), -np.inf)}[kind]
    check(*operands(rng, dtype, *lengths, heads=(2, 2 * group), kv_heads=(2, 2)), attn_mask=mask, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("queries", [1, 70])
def test_storage(rng, layout, queries):
    arrays = map(LAYOUTS[layout], operands(rng, np.float32, queries, 100, 20, heads=(2, 4), kv_heads=(2, 2)))
    arrays, mask = list(arrays), rng.normal(size=(4, queries, 100)).astype(np.float32)
    check(*arrays, attn_mask=LAYOUTS[layout](mask))
    check(*arrays, attn_mask=LAYOUTS[layout](mask > 0))


def test_heads_that_are_interleaved_in_memory(rng, dtype):
    check(*(x.swapaxes(0, 1) for x in rng.normal(size=(4, 150, 12, 16)).astype(dtype)), is_causal=True)


@pytest.mark.parametrize(
    "batches",
    [((), (), ()), ((2, 4), (2, 2), (2, 2)), ((3, 2), (), ()), ((), (2,), (2,)), ((2, 1, 2), (3, 1), (1, 2))],
    ids=str,
)
def test_gradients_agree_with_finite_differences(rng, batches):
    q, k, v = (rng.normal(size=(*batch, n, 3)) for batch, n in zip(batches, (4, 5, 5), strict=True))
    options = {"is_causal": True, "attn_mask": rng.normal(size=(4, 5)), "scale": 0.7}
    out = attention(q, k, v, **options)
    close(out, reference.attention(q, k, v, **options))
    grad = rng.normal(size=out.shape)
    for x, actual in zip((q, k, v), attention_backward(grad, q, k, v, **options), strict=True):
        expected = finite_differences(lambda: (attention(q, k, v, **options) * grad).sum(), x)
        np.testing.assert_allclose(actual, expected, atol=1e-7, strict=True)


@pytest.mark.parametrize(("queries", "keys"), [(2, 20), (2, 1200), (70, 2100)])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("additive", [False, True])
def test_what_is_hidden_has_no_effect(rng, dtype, queries, keys, poison, additive):
    q, k, v, grad = operands(rng, dtype, queries, keys, 9)
    seen = np.ones((queries, keys), bool)
    seen[:, 3::7] = seen[1] = False
    mask = np.where(seen, 0, -np.inf) if additive else seen
    expected = (
        reference.attention(q, k, v, attn_mask=mask),
        *reference.attention_gradients(grad, q, k, v, attn_mask=mask),
    )
    q[1] = grad[1] = k[3::7] = v[3::7] = poison
    results = attention(q, k, v, attn_mask=mask), *attention_backward(grad, q, k, v, attn_mask=mask)
    for actual, exact in zip(results, expected, strict=True):
        close(actual, exact, 300)
    assert not results[0][1].any()
    assert not attention(q, k, v, attn_mask=mask, return_weights=True)[1][~seen].any()


@pytest.mark.parametrize("queries", [3, 50])
@pytest.mark.parametrize(("operand", "rows"), [(0, slice(-2, -1)), (1, slice(-2, None)), (2, slice(-2, None))])
def test_nan_spoils_only_the_rows_that_see_it(rng, dtype, queries, operand, rows):
    arrays = operands(rng, dtype, queries, 600)[:3]
    expected = reference.attention(*arrays, is_causal=True)
    arrays[operand][-2] = expected[rows] = np.nan
    np.testing.assert_allclose(attention(*arrays, is_causal=True), expected, atol=1e-5)


def test_a_causal_query_sits_at_the_last_key_unless_asked(rng):
    q, k, v, _ = operands(rng, np.float64, 1, 16)
    close(attention(q, k, v, is_causal=True), reference.attention(q, k, v))
    close(attention(q, k, v, is_causal=True, align="start"), v[:1])


@pytest.mark.parametrize("queries", [2, 40])
def test_huge_scores_and_the_least_finite_bias(rng, dtype, queries):
    q, k, v, grad = operands(rng, dtype, queries, 700)
    best = (q @ k.T).argmax(axis=1)
    close(attention(q, k, v, scale=1e12), v[best])
    close(attention_backward(grad, q, k, v, scale=1e12)[2], np.eye(700)[best].T @ grad)
    mask = np.full((queries, 700), np.finfo(dtype).min)
    mask[1:, :100] = 0
    check(q, k, v, grad, attn_mask=mask)


def test_lists_mixed_dtypes_and_empty_axes():
    assert attention([[1, 0]], [[1, 0], [1, 0]], [[2], [4]]).tolist() == [[3]]
    x = np.ones((2, 3, 4), np.float32)
    assert attention(x, x, x.astype(float)).dtype == np.float64
    for q, k in (x[:0], x[:0]), (x[:, :0], x), (x, x[:, :0]):
        out, weights = attention(q, k, k, return_weights=True)
        assert out.shape == q.shape and weights.shape == (*q.shape[:2], k.shape[1]) and not out.any()
        assert [grad.shape for grad in attention_backward(out, q, k, k)] == [q.shape, k.shape, k.shape]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.ones(4)}, "axis of positions"),
        ({"q": np.ones((4, 5, 3))}, "differ in their last axis"),
        ({"q": np.ones((3, 5, 4))}, "must divide"),
        ({"v": np.ones((2, 7, 4))}, "differ in length"),
        ({"v": np.ones((2, 6, 0))}, "empty"),
        ({"k": np.ones((2, 6, 4), complex)}, "k must be an array of real"),
        ({"attn_mask": np.ones((5, 6), int)}, "attn_mask must be boolean"),
        ({"attn_mask": np.ones((6, 5), bool)}, "attn_mask of shape"),
        ({"scale": np.nan}, "scale"),
        ({"window": -1}, "window"),
        ({"window": (1, 2, 3)}, "window"),
        ({"align": "middle"}, "align"),
        ({"grad_output": np.ones((5, 4))}, "grad_output must have shape"),
        ({"state": np.ones((4, 5, 4))}, "state must be the pair"),
        ({"state": (np.ones((4, 5, 4)), np.ones((4, 5)))}, r"state\[1\] must have shape"),
    ],
)
def test_bad_arguments(change, message):
    q, k = np.ones((4, 5, 4)), np.ones((2, 6, 4))
    with pytest.raises(ValueError, match=message):
        attention_backward(**{"grad_output": q, "q": q, "k": k, "v": k} | change)


def extra_bytes(call):
    tracemalloc.start()
    try:
        results = call()
        return tracemalloc.get_traced_memory()[1] - sum(x.nbytes for x in results)
    finally:
        tracemalloc.stop()


@pytest.mark.process
def test_memory_is_linear_and_a_cache_is_not_copied(rng):
    q, k, v, grad = operands(rng, np.float32, 32_768, 32_768, 64)
    attention(q[:1], k[:9], v[:9]), attention_backward(grad[:9], q[:9], k[:9], v[:9])  # compiles
    with fastla.num_threads(2):
        assert extra_bytes(lambda: [attention(q, k, v, is_causal=True)]) < 5e6
        assert extra_bytes(lambda: attention_backward(grad, q, k, v, is_causal=True, window=2000)) < 15e6
        cache = k.reshape(4, -1, 64)[:, :5000]
        assert extra_bytes(lambda: [attention(q[:4, None], cache, cache)]) < 1e5
