import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastla
from fastla import gram, matmul
from fastla._runtime.machine import BLOCK_BYTES, KC, MC, MR, NV, VECTOR_BYTES
from fastla.kernels.product import PANEL_DEPTH
from tests.storage import LAYOUTS


def around(*sizes):
    return sorted({max(1, size + step) for size in sizes for step in (-1, 0, 1)})


def assert_product(result, a, b):
    """Within a few roundings of the float64 product, entry by entry."""
    a64, b64 = np.asarray(a, np.float64), np.asarray(b, np.float64)
    assert np.shape(result) == np.shape(a64 @ b64)
    assert np.all(np.abs(result - a64 @ b64) <= 16 * np.finfo(result.dtype).eps * (np.abs(a64) @ np.abs(b64)))


@pytest.mark.parametrize("orders", ["CCC", "FCC", "CFC", "FFC", "CCF"])
def test_both_sides_of_every_block_size(rng, dtype, orders):
    size = np.dtype(dtype).itemsize
    lanes, nc = VECTOR_BYTES // size, BLOCK_BYTES // (KC * size)
    ms, ns = around(2, MR, 2 * MR, MC), around(2, lanes, NV * lanes, 4 * lanes)
    shapes = [(m, n, k) for m in ms for n in ns for k in (1, 7, 8, 67)]
    shapes += [(m, n, k) for m in (1, 3, MC + 5) for n in (1, 3, *around(nc)) for k in around(2 * lanes, KC)]
    shapes += [(m, n, k) for m, n in ((1, 1), (5, 3), (20, 30)) for k in (8192, 8193, 10_240)]
    for m, n, k in shapes:
        a = rng.normal(size=(m, k)).astype(dtype, order=orders[0])
        b = rng.normal(size=(k, n)).astype(dtype, order=orders[1])
        out = np.full((m, n), np.nan, dtype, orders[2])
        assert matmul(a, b, out=out) is out
        assert_product(out, a, b)


@pytest.mark.parametrize("batches", [((15,), (15,)), ((16,), (16,)), ((3, 7), (3, 1)), ((40, 1), (40, 5))])
def test_batches_of_small_matrices(rng, dtype, batches):
    lanes = VECTOR_BYTES // np.dtype(dtype).itemsize
    for m in (1, 4, 5, 8, 9, 12, 13):
        for n in [*around(2, lanes, 3 * lanes), 2 * lanes]:
            for k, turned in (1, False), (6, True), (17, False):
                a, b = (rng.normal(size=(*x, *s)).astype(dtype) for x, s in zip(batches, [(m, k), (k, n)], strict=True))
                a = a.mT.copy().mT if turned else a
                assert_product(matmul(a, b, out=np.full_like(a @ b, np.nan)), a, b)


@pytest.mark.parametrize("orders", ["CC", "FC", "CF"])
@pytest.mark.parametrize("m", [2047, 2048, 2053])
def test_tall_times_narrow(rng, dtype, orders, m):
    lanes = VECTOR_BYTES // np.dtype(dtype).itemsize
    for n in around(2, lanes, 3 * lanes, NV * lanes):
        for k in (5, 32, 33, 8 * n + 1):
            a, b = (rng.normal(size=s).astype(dtype, order=o) for s, o in zip([(m, k), (k, n)], orders, strict=True))
            wider = np.full((m, n + 1), np.nan, dtype)
            assert_array_equal(matmul(a, b, out=wider[:, :n]), matmul(a, b, out=np.full((m, n), np.nan, dtype)))
            assert_product(wider[:, :n], a, b)
            assert np.isnan(wider[:, n]).all()


@pytest.mark.parametrize("orders", ["CCC", "CCF", "FCC", "CFC", "FFC"])
def test_few_rows_against_a_long_matrix_either_way_round(rng, dtype, orders):
    lanes = VECTOR_BYTES // np.dtype(dtype).itemsize
    for m in (1, 2, 3, 5, 7, 10, 15, 16, 17, 21):
        for n, k in (2 * lanes + 1, 300), (3 * lanes + 1, 129), (33 * lanes + 3, PANEL_DEPTH + 1), (66 * lanes, 17):
            a, b = (rng.normal(size=s).astype(dtype, order=o) for s, o in zip([(m, k), (k, n)], orders, strict=False))
            assert_product(matmul(a, b, out=np.full((m, n), np.nan, dtype, orders[2])), a, b)
            assert_product(matmul(b.T, a.T, out=np.full((n, m), np.nan, dtype, orders[2])), b.T, a.T)


def test_odd_shapes_on_any_number_of_threads(rng, dtype):
    for _ in range(150):
        m, k = np.exp(rng.uniform(0, 7, 2)).astype(int)
        m, k, n = rng.permutation([m, k, min(40_000, 2_000_000 // (m * k) + 1)])
        a, b = (rng.random(s, dtype).copy(rng.choice(["C", "F"])) - 0.5 for s in ((m, k), (k, n)))
        with fastla.num_threads(1):
            alone = matmul(a, b)
        assert_product(alone, a, b)
        with fastla.num_threads(7):
            assert_array_equal(matmul(a, b, out=np.full_like(alone, np.nan)), alone)


@given(
    mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=9, max_dims=3),
    st.lists(st.sampled_from(list(LAYOUTS)), min_size=2, max_size=2),
    st.lists(st.sampled_from([np.float32, np.float64, np.int8]), min_size=2, max_size=2),
)
def test_shapes_layouts_and_dtypes_follow_numpy(shapes, layouts, dtypes):
    rng = np.random.default_rng(0)
    a, b = (
        LAYOUTS[layout](rng.integers(-3, 4, shape).astype(dtype))
        for shape, layout, dtype in zip(shapes.input_shapes, layouts, dtypes, strict=True)
    )
    result = matmul(a, b)
    assert type(result) is type(a @ b)
    assert_array_equal(result, a @ b, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("m", "n", "k"), [(70, 90, 110), (1, 300, 200), (300, 1, 200), (200, 3, 100), (1, 1, 20_000)])
def test_any_layout(rng, dtype, layout, m, n, k):
    a, b = (LAYOUTS[layout](rng.normal(size=shape).astype(dtype)) for shape in ((m, k), (k, n)))
    assert matmul(a, b).dtype == dtype
    assert_product(matmul(a, b), a, b)


def test_a_batch_of_very_long_sums_keeps_its_digits(rng):
    a, b = rng.random((2, 1, 1, 1 << 22), np.float32), rng.random((2, 1 << 22, 1), np.float32)
    assert_allclose(matmul(a, b), a.astype(np.float64) @ b, rtol=1e-6)


def test_broadcast_strides(rng):
    a, b = np.broadcast_to(rng.normal(size=80), (60, 80)), np.broadcast_to(rng.normal(size=(80, 1)), (80, 70))
    assert_product(matmul(a, b), a, b)
    assert_product(matmul(b.T, a.T), b.T, a.T)


def test_out_may_overlap_be_strided_broadcast_or_of_another_dtype(rng):
    a, b = rng.normal(size=(2, 40, 40))
    for out in (np.empty((80, 80))[::2, ::2], np.empty((40, 40), np.float32), np.empty((3, 40, 40))):
        assert_allclose(matmul(a, b, out=out), np.broadcast_to(a @ b, out.shape), atol=1e-5)
    wide = np.zeros((40, 50))
    matmul(a, b, out=wide[:, 5:45])
    assert_allclose(wide, np.pad(a @ b, ((0, 0), (5, 5))), atol=1e-12)
    own = a.copy()
    assert_product(matmul(own, b, out=own), a, b)


@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 70), (70, 1), (25, 37)])
def test_nan_and_infinity_reach_only_their_rows(rng, m, n):
    a, b = rng.random((m, 33)), rng.random((33, n))
    a[-1, -1], b[0, 0] = np.nan, np.inf
    assert_allclose(matmul(a, b), np.einsum("ik,kj", a, b))


@pytest.mark.parametrize(
    ("a", "b", "out", "message"),
    [
        (1.0, np.ones(3), None, "a must be"),
        (np.ones(3), sparse.eye(3), None, "b must be .* sparse"),
        (np.ones((2, 3)), np.ones((4, 2)), None, "a of shape"),
        (np.ones((2, 3, 3)), np.ones((4, 3, 3)), None, "broadcast"),
        (np.ones((2, 3)), np.ones((3, 2)), np.ones((2, 3)), "out must have shape"),
        (np.ones((4, 2, 3)), np.ones((3, 2)), np.ones((2, 2)), "out must have shape"),
        (np.ones((2, 3)), np.ones((3, 2)), np.ones((2, 2), int), "out of dtype"),
        (np.ones((2, 3)), np.ones((3, 2)), np.broadcast_to(0.0, (2, 2)), "out must be a writeable"),
    ],
)
def test_matmul_names_the_bad_argument(a, b, out, message):
    with pytest.raises(ValueError, match=message):
        matmul(a, b, out=out)


@pytest.mark.parametrize("order", "CF")
def test_gram_on_both_sides_of_every_block_size(rng, dtype, order):
    nc = BLOCK_BYTES // (KC * np.dtype(dtype).itemsize)
    shapes = [(n, p) for n in around(2, KC) for p in around(2, 16, MC, nc)] + [(n, 130) for n in (*around(4096), 9000)]
    for n, p in shapes:
        X, w = rng.normal(size=(n, p)).astype(dtype, order=order), rng.random(n)
        assert_product(gram(X), X.T, X)
        assert_array_equal(gram(X), gram(X).T)
        assert_product(matmul(X.T, X), X.T, X)
        Z = X - np.average(X.astype(np.float64), axis=0, weights=w)
        G = gram(X, w, center=True)
        assert_allclose(G, (Z.T * w) @ Z, atol=20 * n * np.finfo(dtype).eps)
        assert_array_equal(G, G.T)


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e6), (np.float64, 1e14)])
def test_centred_gram_far_from_the_origin(rng, dtype, offset):
    X = (rng.normal(size=(3000, 3)) + offset).astype(dtype)
    expected = np.cov((X - dtype(offset)).astype(np.float64).T) * 2999
    assert_allclose(gram(X, center=True), expected, atol=3000 * 20 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("X", "weights", "message"),
    [
        (np.ones(3), None, "X must be 2-D"),
        (np.ones((0, 3)), None, "X must have at least"),
        ([[1, np.nan]], None, "X contains NaN"),
        ([[1, np.inf]], [1], "X contains infinity"),
        ([[1j]], None, "X must be an array of real"),
        ([[1e200]], None, "overflows"),
        ([[1.0]], [1, 2], "sample_weight must have shape"),
        ([[1.0]], [-1], "sample_weight must not be negative"),
    ],
)
def test_gram_names_the_bad_argument(X, weights, message):
    with pytest.raises(ValueError, match=message):
        gram(X, weights)


def test_thread_count_changes_no_bit(rng, dtype):
    X = rng.normal(size=(9000, 150)).astype(dtype)
    pairs = (X[:700], X[:150]), (X, X[0]), (X[:, 0], X), (X.T[:9], X), (X.reshape(-1, 30, 30),) * 2, (X.T[:3], X)
    results = []
    for threads in (1, 2, 7, 64):
        with fastla.num_threads(threads):
            results.append([gram(X, center=True), *(matmul(a, b) for a, b in pairs)])
    for other in results[1:]:
        assert all(map(np.array_equal, results[0], other))


@pytest.mark.parametrize("rows", [2047, 2048, 16_384, 16_385, 40_003])
@pytest.mark.parametrize("columns", [1, 2, 3, 4, 5])
def test_a_vector_with_a_tall_and_thin_matrix(rng, dtype, rows, columns):
    A, u, v = (rng.uniform(1, 2, shape).astype(dtype) for shape in [(rows, columns), rows, 2 * columns])
    for a, b in (A, v[::2]), (v[:columns], A.T), (u, A), (A.T, u), (u[::-1], A), (A[::-1], v[::2]):
        assert_allclose(matmul(a, b), a.astype(np.longdouble) @ b, rtol=30 * np.finfo(dtype).eps)
    A[-1, -1] = np.nan
    assert np.isnan(matmul(u, A)).sum() == np.isnan(matmul(A, v[::2])).sum() == 1
