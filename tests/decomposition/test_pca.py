import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn import decomposition

from fastla._solvers import svd
from fastla.decomposition import PCA, TruncatedSVD
from tests.spectra import singular_values, with_spectrum
from tests.storage import DENSE, SPARSE

ATTRIBUTES = "components_", "explained_variance_", "explained_variance_ratio_", "singular_values_"
SHAPES = {"tall": (300, 12), "wide": (25, 90), "square": (300, 280)}


def table(rng, n, p):
    return rng.normal(size=(n, p)) * (rng.random((n, p)) < 0.6) * 4 / np.arange(1, p + 1) ** 0.8


def assert_same(ours, theirs, tol=1e-8):
    for name in (*ATTRIBUTES, *["mean_", "noise_variance_", "n_components_"] * isinstance(ours, PCA)):
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=tol, atol=tol, err_msg=name)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("wanted", [4, 0.8])
def test_agrees_with_scikit_learn(rng, shape, store, wanted):
    X = table(rng, *shape)
    ours = PCA(wanted, whiten=True, svd_solver="full").fit(store(X))
    theirs = decomposition.PCA(wanted, whiten=True, svd_solver="full").fit(X)
    assert_same(ours, theirs)
    Z = theirs.transform(X)
    assert_allclose(ours.transform(store(X)), Z, atol=1e-8)
    assert_allclose(ours.inverse_transform(Z), theirs.inverse_transform(Z), atol=1e-8)
    assert_array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())


@pytest.mark.parametrize("k", [0, 3, 6])
@pytest.mark.parametrize("whiten", [False, True])
def test_score_is_the_gaussian_density(rng, k, whiten):
    X = table(rng, 200, 6) + 5
    model = PCA(k, whiten=whiten).fit(X)
    covariance = decomposition.PCA(k, svd_solver="full").fit(X).get_covariance()
    assert_allclose(model.get_covariance(), covariance, atol=1e-12)
    assert_allclose(model.get_precision() @ covariance, np.eye(6), atol=1e-11)
    density = stats.multivariate_normal(X.mean(axis=0), covariance).logpdf(X)
    assert_allclose(model.score_samples(X), density)
    assert model.score(sparse.csr_array(X)) == pytest.approx(density.mean())


@pytest.mark.parametrize("rank", [1, 3, 8])
def test_mle(rng, rank):
    X = rng.normal(size=(150, rank)) @ rng.normal(size=(rank, 12)) + 0.7 * rng.normal(size=(150, 12))
    expected = decomposition.PCA("mle").fit(X).n_components_
    assert PCA("mle").fit(X).n_components_ == PCA("mle").fit(X * 1e-12).n_components_ == expected


@pytest.mark.parametrize(
    "shape", [(2000, 3), (20, 70), (260, 250), pytest.param((2200, 250), marks=pytest.mark.process)]
)
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_far_from_the_origin(rng, dtype, shape, store, monkeypatch):
    monkeypatch.setattr(svd, "_prefers_gram", lambda x, *_: min(x.shape) < 250)
    X = rng.normal(size=shape) / np.arange(1, shape[1] + 1)
    X = (X + (1e4 if dtype == np.float32 else 1e9)).astype(dtype)
    variances = singular_values(X, centred=True)[:3] ** 2 / (len(X) - 1)
    model = PCA(3)
    Z = model.fit_transform(store(X))
    assert Z.dtype == model.components_.dtype == model.explained_variance_.dtype == dtype
    assert_allclose(model.explained_variance_, variances, rtol=1e-4)
    assert_allclose(Z.var(axis=0, ddof=1), variances, rtol=1e-4)
    assert_allclose(Z.mean(axis=0), 0, atol=1e-5)


@pytest.mark.parametrize("shape", [(500, 8), (9, 40), (140_000, 8)])
def test_small_components_whiten_to_unit_variance(rng, dtype, shape):
    X = with_spectrum(rng, *shape, np.geomspace(1, 1e-4 if dtype == np.float32 else 1e-11, 8), True).astype(dtype)
    Z = PCA(8, whiten=True).fit_transform(X)
    assert_allclose(np.cov(Z.T), np.eye(8), atol=5e-3)


def test_uneven_columns(rng, dtype):
    X = (rng.normal(size=(500, 4)) * [1e7, 1, 2, 1e-2]).astype(dtype)
    model = PCA(whiten=True).fit(X)
    assert_allclose(model.singular_values_, singular_values(X, centred=True), rtol=1e-4)
    assert_allclose(model.transform(X).std(axis=0, ddof=1), 1, rtol=1e-3)
    rest = singular_values(X, centred=True)[1:]
    assert PCA(1).fit(X).noise_variance_ == pytest.approx((rest**2).mean() / 499, rel=1e-2)


@pytest.mark.parametrize("scale", [1e-22, 1e22])
def test_extreme_scale(rng, dtype, scale):
    X = table(rng, 60, 5)
    model, plain = PCA(3, whiten=True).fit((X * scale).astype(dtype)), PCA(3, whiten=True).fit(X)
    assert_allclose(model.explained_variance_ / scale**2, plain.explained_variance_, rtol=1e-4)
    assert_allclose(model.transform((X * scale).astype(dtype)), plain.transform(X), atol=1e-4)


@pytest.mark.parametrize("shape", [(10, 3), (3, 10), (1, 4)])
@pytest.mark.parametrize("wanted", [None, 0.5])
def test_constant_data(dtype, shape, wanted):
    X = np.full(shape, 0.1, dtype)
    model = PCA(wanted, whiten=True).fit(X)
    for values in model.explained_variance_ratio_, model.explained_variance_, model.transform(X):
        assert_array_equal(values, 0)
    assert np.isfinite(model.score(X))
    assert np.isfinite(TruncatedSVD(1).fit(X).explained_variance_ratio_).all()


def test_null_components_whiten_to_zero(rng, dtype):
    for X in table(rng, 6, 20), np.tile(table(rng, 50, 5), 2):
        Z = PCA(whiten=True).fit_transform(X.astype(dtype))
        assert_allclose(Z.std(axis=0, ddof=1), np.arange(Z.shape[1]) < 5, atol=1e-4)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_weights_repeat_rows(rng, shape, store):
    X, counts = table(rng, *shape), rng.integers(4, size=shape[0])
    X[counts == 0] = 1e3
    repeated = PCA(4, svd_solver="full").fit(X.repeat(counts, axis=0))
    assert_same(PCA(4, svd_solver="full").fit(store(X), sample_weight=counts), repeated)


def test_weights_that_sum_to_one_are_relative(rng):
    X = table(rng, 40, 5)
    assert_allclose(
        PCA().fit(X, sample_weight=np.full(40, 1 / 40)).explained_variance_, PCA().fit(X).explained_variance_
    )


@pytest.mark.parametrize("wanted", [3, 0.9, "mle", None])
@pytest.mark.parametrize("start", ["fit", "partial_fit"])
def test_partial_fit_is_exact(rng, wanted, start):
    X, weights = table(rng, 200, 8) + 1e5, 1 + rng.random(200)
    model = getattr(PCA(wanted), start)(X[:50], sample_weight=weights[:50])
    for rows in np.split(np.arange(50, 200), [1, 3, 90]):
        model = pickle.loads(pickle.dumps(model)).partial_fit(X[rows], sample_weight=weights[rows])
    assert_same(model, PCA(wanted).fit(X, sample_weight=weights))


@pytest.mark.parametrize("noise", [1e-9, 0.3])
@pytest.mark.parametrize("shape", [(100, 40), (45, 80), (400, 260)])
def test_partial_fit_of_a_few_components(rng, shape, noise):
    X = rng.normal(size=(shape[0], 3)) @ rng.normal(size=(3, shape[1])) + noise * rng.normal(size=shape)
    model = PCA(3).partial_fit(X[:-9]).partial_fit(X[-9:])
    _, s, vt = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    assert_allclose(model.singular_values_, s[:3])
    assert_allclose(np.abs(model.components_), np.abs(vt[:3]), atol=1e-10)
    assert_allclose(model.noise_variance_, np.mean(s[3:] ** 2) / (len(X) - 1), rtol=1e-5)


def test_partial_fit_from_single_rows(rng):
    X, model = table(rng, 7, 10), PCA(4)
    for seen, row in enumerate(X, 1):
        assert model.partial_fit(row[None]).n_components_ == min(seen, 4)
    assert_same(model, PCA(4).fit(X))
    with pytest.raises(ValueError, match="cannot go on"):
        PCA(2).fit(X).partial_fit(X)


@pytest.mark.parametrize("store", (DENSE | SPARSE).values(), ids=DENSE | SPARSE)
@pytest.mark.parametrize("cls", [PCA, TruncatedSVD])
def test_storage_changes_nothing(rng, cls, store):
    X = table(rng, 30, 6)
    assert_allclose(cls(3).fit(store(X)).transform(store(X)), cls(3).fit_transform(X), atol=1e-11)


def test_a_failed_fit_keeps_the_earlier_one(rng):
    X = table(rng, 30, 6)
    model = PCA(3).fit(X)
    before, bad = model.transform(X), X.copy()
    bad[17, 2] = np.nan
    for call in model.fit, model.partial_fit, model.transform, model.score:
        with pytest.raises(ValueError, match="X contains NaN"):
            call(bad)
    with pytest.raises(ValueError, match="n_components=3"):
        model.fit(X[:, :2])
    with pytest.raises(ValueError, match="must have shape"):
        model.inverse_transform(X)
    assert_array_equal(model.transform(X), before)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_truncated_svd(rng, shape, store):
    X = np.abs(table(rng, *shape))
    ours, theirs = (cls(5, algorithm="arpack") for cls in (TruncatedSVD, decomposition.TruncatedSVD))
    assert_allclose(Z := ours.fit_transform(store(X)), theirs.fit_transform(X), atol=1e-8)
    assert_same(ours, theirs)
    assert_allclose(ours.inverse_transform(Z), theirs.inverse_transform(Z), atol=1e-8)
    ratios = TruncatedSVD(0.95).fit(store(X)).explained_variance_ratio_
    assert ratios[:-1].sum() <= 0.95 < ratios.sum()


@pytest.mark.process
@pytest.mark.parametrize("shift", [0, 1e4])
def test_tall_data_is_not_copied(rng, shift):
    X = rng.random((300_000, 50), np.float32) + np.float32(shift)
    PCA(5).fit(X[:5000])
    tracemalloc.start()
    PCA(5).fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4


def test_covariance_eigh_is_exact_on_sparse_data(rng):
    X = sparse.random_array((1000, 300), density=0.3, rng=rng) @ sparse.diags_array(rng.random(300))
    expected = decomposition.PCA(1, svd_solver="full").fit(X.toarray()).components_
    assert_allclose(PCA(1, svd_solver="covariance_eigh").fit(X).components_, expected, atol=1e-10)
