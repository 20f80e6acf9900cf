import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import decomposition
from sklearn.datasets import make_moons
from sklearn.exceptions import ConvergenceWarning, NotFittedError, PositiveSpectrumWarning

import fastla
from fastla._solvers import kernel_pca
from fastla.decomposition import KernelPCA, _kernel_pca

KERNELS = {
    "linear": {},
    "cosine": {"kernel": "cosine"},
    "rbf": {"kernel": "rbf"},
    "poly": {"kernel": "poly", "degree": 2, "gamma": 0.3},
    "fractional": {"kernel": "poly", "degree": 2.5, "gamma": 0.05, "coef0": 3},
    "sigmoid": {"kernel": "sigmoid", "gamma": 0.01, "coef0": 0},
}


def eigenvalues(K):
    K = K - K.mean(axis=0)
    return np.linalg.eigvalsh(K - K.mean(axis=1)[:, None])[::-1]


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(kernel_pca, "_TILE", 128)


@pytest.mark.parametrize("parameters", KERNELS.values(), ids=KERNELS)
@pytest.mark.parametrize("n", [40, 300])
def test_agrees_with_scikit_learn(rng, small_tiles, parameters, n):
    X, new = rng.normal(size=(n, 6)) * np.linspace(1.3, 0.5, 6), rng.normal(size=(140, 6))
    ours, theirs = (cls(4, fit_inverse_transform=True, **parameters) for cls in (KernelPCA, decomposition.KernelPCA))
    assert_allclose(ours.fit_transform(X), theirs.fit_transform(X), atol=1e-8)
    assert_allclose(ours.eigenvalues_, theirs.eigenvalues_)
    assert_allclose(Z := pickle.loads(pickle.dumps(ours)).transform(new), theirs.transform(new), atol=1e-8)
    assert_allclose(ours.transform(sparse.csr_array(new)), Z, atol=1e-8)
    assert_allclose(ours.inverse_transform(Z), theirs.inverse_transform(Z), atol=1e-7)


def test_precomputed_callable_and_sparse(rng):
    X = rng.normal(size=(25, 30)) * (rng.random((25, 30)) < 0.2)
    expected = KernelPCA(3, kernel="rbf", gamma=0.1).fit_transform(X)
    called = KernelPCA(3, kernel=lambda a, b, g: np.exp(-g * ((a - b) ** 2).sum()), kernel_params={"g": 0.1})
    K = np.exp(-0.1 * cdist(X, X, "sqeuclidean"))
    assert_allclose(called.fit(X).transform(X), expected, atol=1e-10)
    assert_allclose(KernelPCA(3, kernel="precomputed").fit(K).transform(K), expected, atol=1e-10)
    assert_allclose(KernelPCA(3, kernel="rbf", gamma=0.1).fit(sparse.csr_array(X)).transform(X), expected, atol=1e-10)


@pytest.mark.parametrize("mostly_constant", [False, True])
def test_recomputed_tiles_and_threads(rng, dtype, small_tiles, monkeypatch, mostly_constant):
    X = (rng.normal(size=(450, 40)) * (rng.random((450, 40)) < (0.1 if mostly_constant else 1)) + 2).astype(dtype)
    monkeypatch.setattr(kernel_pca, "_MANY_TERMS", 0)
    monkeypatch.setattr(kernel_pca, "_MOST_STORED", 0)
    monkeypatch.setattr(kernel_pca, "_PART_STORED", 200_000)
    model, exact = KernelPCA(5, kernel="rbf"), eigenvalues(np.exp(-cdist(X, X, "sqeuclidean") / 40))
    with fastla.num_threads(3):
        Z = model.fit_transform(X)
    assert_allclose(model.eigenvalues_, exact[:5], rtol=1e-5)
    assert_allclose(model.transform(X), Z, atol=1e-4)
    assert_allclose(model.transform(sparse.csr_array(X.astype(float))), Z, atol=1e-4)
    assert_array_equal(model.set_params(n_jobs=1).fit_transform(X), Z)


@pytest.mark.parametrize(("shift", "gamma"), [(1e4, 0.5), (0, 1e-7)])
def test_float32_that_is_far_away_or_nearly_constant(rng, shift, gamma):
    X = (rng.normal(size=(300, 3)) + shift).astype(np.float32)
    model = KernelPCA(3, kernel="rbf", gamma=gamma)
    Z = model.fit_transform(X)
    assert_allclose(model.eigenvalues_, eigenvalues(np.exp(-gamma * cdist(X, X, "sqeuclidean")))[:3], rtol=1e-4)
    assert_allclose(model.transform(X), Z, atol=1e-3 * Z.std())
    assert_allclose(KernelPCA().fit(X).eigenvalues_, eigenvalues(-cdist(X, X, "sqeuclidean") / 2)[:3], rtol=1e-4)


def test_a_kernel_that_is_mostly_its_mean_converges(rng):
    X = rng.normal(size=(300, 6))
    model = KernelPCA(2, kernel="poly", degree=1, gamma=1).fit(X + 1e5)
    assert_allclose(model.eigenvalues_, eigenvalues(X @ X.T)[:2], rtol=1e-4)
    assert_array_equal(KernelPCA(2, kernel="rbf").fit_transform(np.ones((400, 3))), 0)


@pytest.mark.parametrize("gamma", [0.2, 1e-6])
def test_large_float64_input_reaches_its_residual(rng, monkeypatch, gamma):
    monkeypatch.setattr(_kernel_pca, "_LARGE", 0)
    X = rng.normal(size=(500, 5)) + 1e6
    model, K = KernelPCA(4, kernel="rbf", gamma=gamma).fit(X), np.exp(-gamma * cdist(X, X, "sqeuclidean"))
    V, values = model.eigenvectors_, model.eigenvalues_
    assert np.linalg.norm((K - K.mean(axis=0)) @ (V - V.mean(axis=0)) / values - V, axis=0).max() < 2e-5
    assert_allclose(V.T @ V, np.eye(4), atol=1e-13)
    assert_allclose(model.transform(X) / np.sqrt(values), V, atol=1e-5)


def test_separates_two_moons():
    X, y = make_moons(400, noise=0.02, random_state=0)
    first = KernelPCA(2, kernel="rbf", gamma=15).fit_transform(X)[:, 0]
    assert len(set(zip(first > 0, y, strict=True))) == 2


def test_an_indefinite_kernel_keeps_its_positive_part(rng):
    X = 3 * rng.normal(size=(50, 4))
    with pytest.warns(PositiveSpectrumWarning, match="not positive semi-definite"):
        model = KernelPCA(kernel="sigmoid", gamma=1).fit(X)
    exact = eigenvalues(np.tanh(X @ X.T + 1))
    assert_allclose(model.eigenvalues_, exact[exact > 1e-9])


@pytest.mark.parametrize("kernel", [{}, {"kernel": "poly", "degree": 1}])
@pytest.mark.parametrize("n", [20, 300])
def test_components_beyond_the_rank(rng, dtype, kernel, n):
    X = rng.normal(size=(n, 2)).astype(dtype)
    model = KernelPCA(5, **kernel).fit(X)
    assert_array_equal(model.transform(X)[:, 2:], 0)
    assert_allclose(model.eigenvectors_.T @ model.eigenvectors_, np.eye(5), atol=1e-5)
    assert KernelPCA(5, remove_zero_eig=True, **kernel).fit_transform(X).shape == (n, 2)
    assert KernelPCA(**kernel).fit(np.ones_like(X)).transform(X).shape == (n, 0)


def test_errors_and_warnings(rng):
    X = rng.normal(size=(300, 9))
    with pytest.warns(ConvergenceWarning):
        KernelPCA(3, kernel="rbf", max_iter=1).fit(X)
    with pytest.raises(NotFittedError, match="fit_inverse_transform"):
        KernelPCA(2).fit(X).inverse_transform(X[:, :2])
    with pytest.raises(ValueError, match="square"):
        KernelPCA(kernel="precomputed").fit(X)
    with pytest.raises(ValueError, match="NaN or infinity"):
        KernelPCA(2, kernel="poly", degree=9).fit(X * 1e40)
    with pytest.raises(MemoryError, match="lower n_components"):
        KernelPCA(kernel="rbf").fit(np.ones((1_000_000, 1)))


def test_a_huge_column_hides_no_linear_component(rng, dtype):
    X = (rng.normal(size=(400, 4)) * [1e7, 1, 1, 1]).astype(dtype)
    exact = np.linalg.svd(X - X.mean(axis=0, dtype=float), compute_uv=False) ** 2
    assert_allclose(KernelPCA().fit(X).eigenvalues_, exact, rtol=1e-4)


def test_a_precomputed_matrix_counts_by_its_symmetric_part(rng):
    X, skew = rng.normal(size=(20, 4)), rng.normal(size=(20, 20))
    model = KernelPCA(3, kernel="precomputed").fit(X @ X.T + skew - skew.T)
    assert_allclose(model.eigenvalues_, KernelPCA(3).fit(X).eigenvalues_)
