"""Invariances that hold for whole families of calls, on data that is far away, uneven, degenerate or weighted."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone

import fastla as fl
from tests.dropin.calls import CALLS, DENSE_ONLY, ESTIMATORS, fitted, methods, table, takes_weights, target

seeds = st.integers(0, 2**32)
few = settings(max_examples=8)

_ABOUT_THE_ORIGIN = "NMF", "MLP", "TruncatedSVD"
FREE_OF_ORIGIN = [name for name in ESTIMATORS if not name.startswith(_ABOUT_THE_ORIGIN)]
# The power of a factor on X that each parameter takes on, and then that of the first result.
UNITS = {
    "SVC": ({}, 0),
    "SVC-linear": ({"C": -2}, 0),
    "SVR": ({}, 0),
    "OneClassSVM": ({}, 0),
    "LinearRegression": ({}, 0),
    "Ridge": ({"alpha": 2}, 0),
    "Lasso": ({"alpha": 1}, 0),
    "LassoCV": ({}, 0),
    "LogisticRegression": ({"C": -2}, 0),
    "LinearDiscriminantAnalysis": ({}, 0),
    "PCA": ({}, 1),
    "TruncatedSVD": ({}, 1),
    "KernelPCA-linear": ({}, 1),
    "NMF": ({}, 0.5),
    "NMF-kl": ({}, 0.5),
    "NearestNeighbors": ({}, 1),
}
DEGENERATE = {
    "zeros": np.zeros_like,
    "constant": lambda X: np.full_like(X, 0.1),
    "a constant column": lambda X: np.where(np.arange(5) == 1, 0.1, X),
    "two rows": lambda X: X[np.arange(len(X)) % 2],
    "rank one": lambda X: np.outer(X[:, 0], X[0]),
    "one entry": lambda X: np.where(np.arange(X.size).reshape(X.shape) == 8, 1.0, 0),
}


def first(model, X):
    """The first result of a fit, less what softmax ignores."""
    result = methods(fitted(model, X))[0](X)
    return result - result.mean(axis=1)[:, None] if isinstance(model, fl.LogisticRegression) else result


def assert_near(result, expected, tol):
    assert_allclose(result, expected, 0, tol * np.abs(expected).max() + 1e-12)


@pytest.mark.parametrize("name", FREE_OF_ORIGIN)
@few
@given(seeds, st.booleans())
def test_far_from_the_origin(name, seed, as_sparse):
    X, model = table(np.random.default_rng(seed)), ESTIMATORS[name]
    store = sparse.csr_array if as_sparse and name not in DENSE_ONLY else np.asarray
    expected = first(model, X)
    assert_near(first(model, store(X + 1e8)), expected, 1e-5)
    assert_near(first(model, store((X + 1e3).astype(np.float32))), expected, 3e-3)


@pytest.mark.parametrize("name", UNITS)
@few
@given(
    seeds,
    st.sampled_from([(np.float64, 2.0**-200), (np.float64, 2.0**200), (np.float32, 2.0**-40), (np.float32, 2.0**40)]),
)
def test_units_change_no_model(name, seed, scale):
    X, model, (powers, power), (dtype, unit) = table(np.random.default_rng(seed)), ESTIMATORS[name], UNITS[name], scale
    scaled = clone(model).set_params(**{key: getattr(model, key) * unit**p for key, p in powers.items()})
    result = first(scaled, (X * unit).astype(dtype)) / unit**power
    assert_near(result, first(model, X), 1e-5 if dtype == np.float64 else 3e-3)


@pytest.mark.parametrize("name", CALLS)
def test_degenerate_data_gives_finite_results(rng, name):
    for label, spoil in DEGENERATE.items():
        X = spoil(table(rng))
        for stored in [X, X.astype(np.float32), sparse.csr_array(X)][: 2 if name in DENSE_ONLY else 3]:
            results = CALLS[name](stored)
            valid = [r >= 1 if name == "condition_number" else np.isfinite(r).all() for r in results]
            assert all(valid), label


@pytest.mark.parametrize("name", [name for name, model in ESTIMATORS.items() if takes_weights(model)])
@few
@given(seeds, st.sampled_from([1, 1e12]))
def test_rows_of_no_weight_are_as_if_dropped(name, seed, size):
    rng, model = np.random.default_rng(seed), clone(ESTIMATORS[name])
    X, y, w = table(rng, 36), target(model, 36), np.r_[np.zeros(6), 1 + rng.random(30)]
    X[:6] *= size

    def result(start):
        if model.get_params().get("cv"):
            rows = np.arange(36 - start)
            model.set_params(cv=[(rows[:-12], rows[-12:])])
        return methods(model.fit(X[start:], y[start:], sample_weight=w[start:]))[0](X[6:])

    assert_near(result(0), result(6), 1e-6)


def uneven(rng, n, p, dtype):
    """Columns of any scale, some of them repeated."""
    X = rng.normal(size=(n, p)) * 10 ** rng.uniform(-1, 1, p) ** rng.choice([1, 3, 3]) * 10 ** rng.uniform(-3, 3)
    X *= np.where(rng.random(p) < 0.1, 1e5, 1)
    return X[:, rng.integers(p, size=p) if rng.random() < 0.3 else slice(None)].astype(dtype)


shapes = st.tuples(st.integers(2, 320), st.integers(1, 320) | st.integers(1, 9))
dtypes = st.sampled_from([np.float32, np.float64])


@given(seeds, shapes, dtypes, st.booleans())
def test_svd_against_lapack(seed, shape, dtype, as_sparse):
    rng = np.random.default_rng(seed)
    X, k, eps = uneven(rng, *shape, dtype), min(*shape, 1 + seed % 12), np.finfo(dtype).eps
    U, s, Vt = fl.svd(sparse.csr_array(X) if as_sparse else X, k)
    exact = np.linalg.svd(X.astype(float), compute_uv=False)
    assert_allclose(s, exact[:k], 1e-4, 30 * eps * exact[0])
    assert_allclose(np.r_[U.T @ U, Vt @ Vt.T], np.tile(np.eye(k), (2, 1)), atol=300 * eps)
    assert np.linalg.norm(X - U * s.astype(float) @ Vt) <= 1.001 * np.linalg.norm(exact[k:]) + 300 * eps * exact[0]


@given(seeds, shapes, dtypes)
def test_linear_kernel_pca_keeps_what_pca_keeps(seed, shape, dtype):
    X, k = uneven(np.random.default_rng(seed), *shape, dtype), min(shape[0] - 1, shape[1], 3)
    exact = np.linalg.svd(X - X.mean(axis=0, dtype=float), compute_uv=False)
    model = fl.KernelPCA(k).fit(X)
    assert_allclose(
        np.sqrt(model.eigenvalues_), exact[:k], 1e-3, 30 * np.finfo(dtype).eps * np.linalg.norm(X.astype(float))
    )


@given(seeds, shapes, dtypes, st.sampled_from([1e-4, 1e-2, 1, 30]))
def test_kernel_pca_against_lapack(seed, shape, dtype, width):
    rng = np.random.default_rng(seed)
    X = (rng.normal(size=shape) + rng.choice([0, 1e4], (shape[0], 1)) * (seed % 3 == 0)).astype(dtype)
    K = np.exp(-width / shape[1] * cdist(X, X, "sqeuclidean"))
    K += K.mean() - K.mean(axis=0) - K.mean(axis=1)[:, None]
    model = fl.KernelPCA(k := min(len(X) - 1, 4), kernel="rbf", gamma=width / shape[1])
    Z, exact = model.fit_transform(X), np.linalg.eigvalsh(K)[::-1][:k]
    assert_allclose(model.eigenvalues_, exact, 1e-4, 1e-11 * len(X))
    assert_allclose(model.transform(X), Z, atol=2e-3 * np.abs(Z).max() + 1e-7)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@given(seeds, st.integers(1, 40), st.integers(1, 30), st.integers(1, 8), dtypes)
def test_nmf_finds_the_best_w_and_reports_its_error(seed, n, p, k, dtype):
    rng = np.random.default_rng(seed)
    X = np.abs(uneven(rng, n, p, dtype)) * (rng.random((n, p)) < 0.7)
    model = fl.NMF(k, random_state=0)
    W, H, size = model.fit_transform(X).astype(float), model.components_.astype(float), np.linalg.norm(X.astype(float))
    best, slack = np.linalg.norm([optimize.nnls(H.T, row, maxiter=9999)[1] for row in X]), np.finfo(dtype).eps ** 0.5
    assert min(W.min(), H.min()) >= 0
    assert np.linalg.norm(X - W @ H) <= 1.001 * best + 100 * slack * size * (slack if dtype == np.float32 else 1)
    assert_allclose(model.reconstruction_err_, np.linalg.norm(X - W @ H), 1e-3, 100 * slack**2 * size)


def test_masked_padding_may_hold_nan(rng):
    real = np.arange(6) < np.array([[6], [4]])
    x, grad = rng.normal(size=(2, 2, 6, 8)) * real[..., None]
    mask, found = (real[:, None] & real[..., None])[:, None], []
    for padded in x, np.where(real[..., None], x, np.nan):
        first, layer = fl.Linear(8, 8, activation="gelu", random_state=0), fl.MultiHeadAttention(8, 2, random_state=0)
        out = layer(first(padded), attn_mask=mask)
        found.append([out, first.backward(layer.backward(grad)), *first.gradients, *layer.gradients])
    for expected, result in zip(*found, strict=True):
        assert_allclose(result, expected, atol=1e-5, equal_nan=False)
