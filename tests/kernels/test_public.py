"""The public kernels, from Python and from a user's compiled code."""

import shutil
from pathlib import Path

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.linear_model import ElasticNet

from fastla import kernels


@numba.njit(fastmath=True)
def everything(x, y, coef):
    gram, xy = kernels.gram_matrix(x), kernels.matrix_product(x.T, x[:, :1])[:, 0]
    change = kernels.descent_epoch(gram, xy, coef, 0.1, 1)
    block, distances = kernels.rbf_block(x, y, 0.5), kernels.squared_distances(x, y)
    return gram, change, block, distances, kernels.cholesky_solve(gram, xy)


def layouts(x):
    """`x` by rows, by columns, backwards with gaps, read-only, and with strides that are no multiple of an element."""
    spaced, frozen = np.repeat(x[::-1], 2, axis=1)[::-1, ::2], x.copy()
    frozen.flags.writeable = False
    records = np.zeros(x.shape, [("value", x.dtype), ("tag", "u1")])
    records["value"] = x
    return x, np.asfortranarray(x), spaced, frozen, records["value"]


@pytest.mark.parametrize(("m", "n", "p"), [(1, 1, 1), (2, 70, 3), (67, 5, 17), (130, 97, 600), (0, 3, 2), (3, 0, 2)])
def test_products_and_distances(rng, dtype, m, n, p):
    x, y = (rng.random((rows, p)).astype(dtype) + 1000 for rows in (m, n))
    wide, rtol = x.astype(float), 100 * np.finfo(dtype).eps
    distances = cdist(x, y, "sqeuclidean")
    for a, b in zip(layouts(x), layouts(y)[::-1], strict=True):
        answers = {
            "product": (kernels.matrix_product(a, b.T), wide @ y.T),
            "gram": (kernels.gram_matrix(a), wide.T @ wide),
            "distances": (kernels.squared_distances(a, b), distances),
            "rbf": (kernels.rbf_block(a, b, 1 / p), np.exp(-distances / p)),
        }
        for name, (ours, expected) in answers.items():
            assert (ours.dtype, ours.shape) == (dtype, expected.shape)
            assert_allclose(ours, expected, rtol, err_msg=name)


def test_values_that_are_not_finite(dtype):
    x = np.array([[np.nan], [np.finfo(dtype).max], [0]], dtype)
    assert_allclose(kernels.rbf_block(x, x[2:], 1e-30), [[np.nan], [0], [1]])
    assert_allclose(kernels.squared_distances(x, x[2:]), [[np.nan], [np.inf], [0]])


@pytest.mark.parametrize("n", [0, 1, 15, 16, 17, 70])
def test_cholesky_solve(rng, dtype, n):
    x = rng.normal(size=(2 * n + 3, n))
    a, b = (x.T @ x).astype(dtype), rng.normal(size=2 * n).astype(dtype)[::2]
    expected = np.linalg.solve(a.astype(float), b)
    for lower in layouts(np.where(np.tri(n), a, np.nan)):
        ours = kernels.cholesky_solve(lower, b)
        assert ours.dtype == dtype
        assert_allclose(ours, expected, 1e-6 if dtype == np.float32 else 1e-10)


@pytest.mark.parametrize(
    "a", [[[1, 2], [2, 1]], [[0.1, 0.3], [0.3, 0.9]], [[1, 0], [np.nan, 1]], [[np.inf, 0], [0, 1]]]
)
def test_cholesky_solve_refuses_what_is_not_positive_definite(a):
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        kernels.cholesky_solve(np.array(a, float), np.ones(2))


@pytest.mark.parametrize("p", [1, 16, 37])
def test_descent_epochs(rng, p):
    x, y, start = rng.normal(size=(100, p)), rng.normal(size=100), rng.normal(size=p)
    gram, xy, expected = x.T @ x, x.T @ y, start.copy()
    for j in range(p):
        pull = xy[j] - gram[j] @ expected + gram[j, j] * expected[j]
        expected[j] = np.sign(pull) * max(abs(pull) - 3, 0) / (gram[j, j] + 1)
    for stored in layouts(gram):
        coef = start.copy()
        assert kernels.descent_epoch(stored, xy, coef, 3, 1) == pytest.approx(np.abs(expected - start).max())
        assert_allclose(coef, expected, atol=1e-13)
    for _ in range(200):
        kernels.descent_epoch(gram, xy, coef, 3, 1)
    assert_allclose(coef, ElasticNet(0.04, l1_ratio=0.75, fit_intercept=False, tol=1e-12).fit(x, y).coef_, atol=1e-8)
    before, xy[-1] = coef.copy(), np.nan
    with pytest.raises(ValueError, match="finite"):
        kernels.descent_epoch(gram, xy, coef, 3, 1)
    assert np.array_equal(coef, before)


A, V = np.ones((3, 3)), np.ones(3)


@pytest.mark.parametrize(
    ("name", "args", "error", "words"),
    [
        ("matrix_product", (A, A[:2]), ValueError, "a row for each column"),
        ("matrix_product", (A, A.astype("f4")), TypeError, "all float32 or all float64"),
        ("matrix_product", (A, V), TypeError, "2-D array"),
        ("gram_matrix", (A.astype(int),), TypeError, "float32 or float64"),
        ("gram_matrix", ([1.0],), TypeError, "2-D array"),
        ("squared_distances", (A, A[:, :2]), ValueError, "same number of columns"),
        ("rbf_block", (A[:, :0], A[:, :0], 1), ValueError, "at least one"),
        ("rbf_block", (A, A, np.nan), ValueError, "gamma"),
        ("cholesky_solve", (A[:2], V), ValueError, "square"),
        ("cholesky_solve", (A, A), TypeError, "1-D array"),
        ("descent_epoch", (A, V[:2], V, 0, 0), ValueError, "an element for each"),
        ("descent_epoch", (A, V, V, -1, 0), ValueError, "l1 and l2"),
    ],
)
def test_bad_arguments(name, args, error, words):
    with pytest.raises(error, match=words):
        getattr(kernels, name)(*args)


@pytest.mark.process
def test_compiled_callers_get_the_same_answers_and_errors(rng):
    for x in layouts(rng.normal(size=(70, 19)).astype(np.float32))[2::2]:
        coefs = np.ones((2, 19), np.float32)
        for ours, theirs in zip(everything(x, x[:9], coefs[0]), everything.py_func(x, x[:9], coefs[1]), strict=True):
            assert np.array_equal(ours, theirs)
        assert np.array_equal(*coefs)
    with pytest.raises(ValueError, match="same number of columns"):
        everything(x, x[:, :5], coefs[0])
    with pytest.raises(ValueError, match="an element for each"):
        everything(x, x, coefs[0, :5])
    with pytest.raises(ValueError, match="finite"):
        everything(x, x, coefs[0] * np.nan)
    with pytest.raises(np.linalg.LinAlgError):
        everything(x[:1], x, coefs[0])
    with pytest.raises(TypeError, match="float32 or float64"):
        everything(A.astype(int), A, V)


@pytest.mark.process
def test_the_example_package_is_right_and_its_own_cache_works(python, tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "examples/local_ridge/local_ridge", tmp_path / "local_ridge")
    script = """
        import os, sys, numpy as np
        sys.path.append(os.environ["EXAMPLE"])
        from local_ridge import predict
        X = np.random.default_rng(0).normal(size=(200, 3))
        y, expected = np.sin(X).sum(axis=1), []
        for q in X[:5]:
            A, w = np.c_[X - q, np.ones(200)], np.exp(-2 * ((X - q) ** 2).sum(axis=1))
            expected.append(np.linalg.solve(A.T * w @ A + np.diag([0.1, 0.1, 0.1, 0]), A.T * w @ y)[-1])
        print(np.allclose(predict(X, y, X[:5], 2.0, 0.1), expected), sum(predict.stats.cache_hits.values()))
    """
    assert [python(script, EXAMPLE=tmp_path, NUMBA_CACHE_DIR=None) for _ in range(2)] == ["True 0", "True 1"]


@pytest.mark.process
@pytest.mark.slow
def test_a_first_use_from_inside_prange(python):
    script = """
        import numba, numpy as np, fastla
        @numba.njit(parallel=True)
        def grams(x):
            out = np.empty((len(x), 5, 5))
            for i in numba.prange(len(x)):
                out[i] = fastla.kernels.gram_matrix(x[i])
            return out
        x = np.random.default_rng(0).random((500, 200, 5))
        print(np.allclose(grams(x), x.mT @ x))
    """
    assert python(script, NUMBA_NUM_THREADS=4) == "True"


@pytest.mark.process
@pytest.mark.slow
def test_the_manuals_lasso():
    page, names = (Path(__file__).parents[2] / "docs/embedding.md").read_text("utf-8"), {}
    exec(page.split("```python")[1].split("```")[0], names)
    X = names["X"]
    expected = ElasticNet(0.1, l1_ratio=1, fit_intercept=False, tol=1e-12).fit(X, X[:, 3]).coef_
    assert_allclose(names["lasso"](X, X.T @ X[:, 3], 50.0), expected, atol=1e-8)
