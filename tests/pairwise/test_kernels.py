import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise as peer

import fastla
from fastla import pairwise
from fastla._runtime.machine import KC, MC, PANEL_BYTES

REFERENCES = {
    "linear_kernel": lambda X, Y: X @ Y.T,
    "polynomial_kernel": lambda X, Y: (X @ Y.T / X.shape[1] + 1) ** 3,
    "sigmoid_kernel": lambda X, Y: np.tanh(X @ Y.T / X.shape[1] + 1),
    "rbf_kernel": lambda X, Y: np.exp(-cdist(X, Y, "sqeuclidean") / X.shape[1]),
    "laplacian_kernel": lambda X, Y: np.exp(-cdist(X, Y, "cityblock") / X.shape[1]),
    "cosine_similarity": lambda X, Y: np.nan_to_num(1 - cdist(X, Y, "cosine")),
    "euclidean_distances": cdist,
}
FORMS = {"dense": np.asarray, "sparse": sparse.csr_array}


def reference(name, X, Y):
    return REFERENCES[name](X.astype(np.float64), Y.astype(np.float64))


def assert_close(result, expected):
    assert_allclose(result, expected, rtol=0, atol=40 * np.finfo(result.dtype).eps * max(1, np.abs(expected).max()))


def sample(rng, n, d, dtype=np.float64):
    return (rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.6)).astype(dtype)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", REFERENCES)
def test_both_sides_of_every_block_size(rng, dtype, name, form):
    width = PANEL_BYTES // np.dtype(dtype).itemsize
    shapes = [(n, m, 33) for n in (1, 2, 3, width - 1, width, width + 1) for m in (1, MC - 1, MC, MC + 1)]
    shapes += [(70, 45, d) for d in (1, 7, 12, 13, 31, KC - 1, KC, KC + 1)]
    shapes += [(4 * width + 1, 4 * width + step, 70) for step in (-1, 0, 9)]
    for n, m, d in shapes:
        X, Y = sample(rng, n, d, dtype), sample(rng, m, d, dtype)
        result = getattr(pairwise, name)(FORMS[form](X), FORMS[form](Y))
        assert result.dtype == dtype
        assert_close(result, reference(name, X, Y))
        own = getattr(pairwise, name)(FORMS[form](X))
        assert_close(own, reference(name, X, X))
        assert_array_equal(own, own.T)


@given(st.sampled_from(list(REFERENCES)), st.integers(1, 90), st.integers(1, 90), st.integers(1, 40), st.booleans())
def test_agrees_with_scikit_learn(name, n, m, d, mixed):
    rng = np.random.default_rng(n)
    X, Y = sample(rng, n, d), sample(rng, m, d)
    result = getattr(pairwise, name)(sparse.csr_array(X) if mixed else X, Y)
    assert_allclose(result, getattr(peer, name)(X, Y), atol=1e-7)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("d", [4, 60])
@pytest.mark.parametrize("groups", [1, 2, 50])
@pytest.mark.parametrize("name", ["rbf_kernel", "laplacian_kernel", "euclidean_distances"])
def test_far_from_the_origin(rng, dtype, name, groups, d, form):
    offset = 1e8 if dtype == np.float64 else 1e4
    X = (rng.normal(size=(200, d)) + offset * rng.normal(size=(groups, d))[np.arange(200) % groups]).astype(dtype)
    result = getattr(pairwise, name)(FORMS[form](X))
    assert_allclose(result, reference(name, X, X), rtol=1e-11 if dtype == np.float64 else 1e-5, atol=1e-30)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("dtype", "scales"), [(np.float32, [1e-30, 1e-8, 1e20]), (np.float64, [1e-200, 1e200])])
def test_any_scale(rng, dtype, scales, form):
    X = sample(rng, 9, 20, dtype)
    X[0] = 0
    for scale in scales:
        scaled = FORMS[form](X * dtype(scale))
        assert_close(pairwise.euclidean_distances(scaled) / dtype(scale), reference("euclidean_distances", X, X))
        uneven = FORMS[form](X * np.where(np.arange(9) % 2, scale, 1).astype(dtype)[:, None])
        cosines = pairwise.cosine_similarity(uneven)
        assert_close(cosines, reference("cosine_similarity", X, X))
        assert cosines.max() <= 1


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_rows_beside_huge_ones(form):
    distances = pairwise.euclidean_distances(FORMS[form]([[1.0, 0], [2, 0], [1e200, 1], [1e200, 4]]))
    assert_allclose(distances[[0, 0, 2], [1, 2, 3]], [1, 1e200, 3])


def test_tiny_rows_beside_ordinary_ones():
    X = np.array([[1e-30, 0], [4e-30, 4e-30], [1, 1]], np.float32)
    assert_allclose(pairwise.euclidean_distances(X)[0, 1], 5e-30, rtol=1e-6)


@pytest.mark.parametrize("kind", [bool, np.uint8, np.int64, np.float16])
def test_other_dtypes_give_float64(rng, kind):
    X = rng.integers(0, 2, (6, 3))
    assert_close(pairwise.rbf_kernel(X.astype(kind)), reference("rbf_kernel", X, X))
    assert pairwise.rbf_kernel(X.astype(kind), X.astype(np.float32)).dtype == np.float64


def test_parameters_and_names(rng):
    X, Y = rng.random((2, 9, 4))
    for metric, params in [
        ("poly", {"degree": 5, "gamma": 0.3, "coef0": -2}),
        ("polynomial", {"degree": 2.5}),
        ("sigmoid", {"gamma": 2, "coef0": -1}),
        ("rbf", {"gamma": 0}),
        ("laplacian", {"gamma": 3, "degree": 1, "filter_params": True}),
        ("cosine", {"n_jobs": 2}),
        (lambda x, y, shift: x @ y + shift, {"shift": 2}),
    ]:
        assert_allclose(
            pairwise.pairwise_kernels(X, Y, metric, **params), peer.pairwise_kernels(X, Y, metric, **params)
        )
    assert_array_equal(pairwise.pairwise_kernels(X @ Y.T, Y, "precomputed"), X @ Y.T)
    squared = pairwise.euclidean_distances(X, Y, squared=True, X_norm_squared=(X**2).sum(axis=1))
    assert_allclose(squared, cdist(X, Y, "sqeuclidean"))


@pytest.mark.parametrize("name", ["linear_kernel", "cosine_similarity"])
@pytest.mark.parametrize("container", [sparse.csr_array, sparse.csr_matrix])
def test_sparse_output(rng, name, container):
    X = sample(rng, 9, 5)
    result = getattr(pairwise, name)(container(X), dense_output=False)
    assert isinstance(result, container)
    assert_close(result.toarray(), reference(name, X, X))


@pytest.mark.parametrize("name", ["linear_kernel", "cosine_similarity"])
def test_rows_that_rarely_overlap(rng, name):
    X = sparse.random_array((1500, 3000), density=2e-3, rng=rng, format="csr")
    assert_close(getattr(pairwise, name)(X), getattr(peer, name)(X))


@pytest.mark.parametrize("order", "CF")
def test_large_input_in_either_order(rng, dtype, order):
    X = sample(rng, 1501, 201, dtype).copy(order)
    assert_close(pairwise.rbf_kernel(X, X[:3]), reference("rbf_kernel", X, X[:3]))
    X[-1, -1] = np.nan
    with pytest.raises(ValueError, match="X contains NaN"):
        pairwise.linear_kernel(X)


def out_of_range(layout):
    A = sparse.eye_array(3).asformat(layout)
    (A.col if layout == "coo" else A.indices)[-1] = 7
    return A


@pytest.mark.parametrize(
    ("X", "Y", "params", "message"),
    [
        ([1.0, 2.0], None, {}, "X must be 2-D"),
        (np.ones((2, 2)), np.ones((0, 2)), {}, "Y must have at least one row"),
        (np.ones((2, 2)), np.ones((2, 3)), {}, "X and Y must have the same number of columns"),
        ([[np.nan]], None, {}, "X contains NaN"),
        ([[1.0]], sparse.csr_array([[np.inf]]), {}, "Y contains infinity"),
        ([["a"]], None, {}, "X must be an array of real numbers"),
        (np.ma.masked_equal([[1.0, 2.0]], 1), None, {}, "X has masked entries"),
        *[(out_of_range(layout), None, {}, "X is not a valid sparse") for layout in ("csr", "csc", "coo")],
        ([[1.0]], None, {"gamma": -1}, "gamma must be"),
        ([[1.0]], None, {"degree": 2}, "takes gamma, not degree"),
        ([[1.0]], None, {"n_jobs": 0}, "n_jobs must be"),
        ([[1.0]], None, {"metric": "gauss"}, "metric must be"),
        ([[1.0], [-9.0]], None, {"metric": "poly", "degree": 1.5}, "degree must be a whole number"),
        ([[1.0, 2.0]], None, {"metric": "precomputed"}, "precomputed X must have 1 columns"),
    ],
)
def test_bad_input_is_named(X, Y, params, message):
    with pytest.raises(ValueError, match=message):
        pairwise.pairwise_kernels(X, Y, **{"metric": "rbf"} | params)


@pytest.mark.parametrize("form", FORMS)
def test_thread_count_changes_no_bit(rng, dtype, form):
    X = FORMS[form](sample(rng, 900, 150, dtype))
    results = []
    for threads in (1, 2, 7, 64):
        with fastla.num_threads(threads):
            results.append(np.hstack([pairwise.rbf_kernel(X), pairwise.euclidean_distances(X, X[:70])]))
    assert all(np.array_equal(results[0], other) for other in results[1:])


def test_a_million_float32_terms_keep_their_digits():
    X = np.repeat(np.float32([[1], [1.0001]]), 10**6, axis=1)
    assert pairwise.euclidean_distances(X)[0, 1] == pytest.approx(1000 * float(X[1, 0] - 1), rel=2e-7)
