import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special
from sklearn import decomposition
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfTransformer

import fastla
from fastla.decomposition import NMF

HEAVY = pytest.mark.process
LOSSES = ["frobenius", "kullback-leibler"]


def counts(rng, n=90, p=40, k=4):
    return rng.poisson(rng.gamma(0.4, size=(n, k)) @ rng.gamma(0.4, 4, size=(k, p))).astype(float)


def error(X, W, H, loss):
    fitted = W.astype(float) @ H
    return np.linalg.norm(X - fitted) if loss == "frobenius" else np.sqrt(2 * special.kl_div(X, fitted).sum())


@HEAVY
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_stationary_point_of_the_objective(rng, loss, l1_ratio):
    X, alpha = counts(rng), 0.02
    model = NMF(4, beta_loss=loss, alpha_W=alpha, alpha_H=2 * alpha, l1_ratio=l1_ratio, tol=1e-10, max_iter=20_000)
    W, H = model.fit_transform(X), model.components_
    slope = W @ H - X if loss == "frobenius" else 1 - X / np.maximum(W @ H, 1e-300)
    for factor, gradient, weight in (W, slope @ H.T, 40 * alpha), (H, W.T @ slope, 180 * alpha):
        gradient += weight * (l1_ratio + (1 - l1_ratio) * factor)
        assert np.abs(np.minimum(factor, gradient)).max() < (1e-5 if loss == "frobenius" else 0.05)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore:The multiplicative")
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "init", ["nndsvda", *(pytest.param(init, marks=HEAVY) for init in ("nndsvd", "nndsvdar", "random"))]
)
def test_as_good_as_scikit_learn(rng, dtype, loss, init):
    X, options = counts(rng).astype(dtype), {"init": init, "beta_loss": loss, "random_state": 0}
    theirs = decomposition.NMF(4, solver="cd" if loss == "frobenius" else "mu", **options).fit(X)
    for x in X, sparse.csr_array(X):
        model = NMF(4, shuffle=x is X, **options)
        W = model.fit_transform(x)
        assert W.dtype == model.components_.dtype == dtype
        assert min(W.min(), model.components_.min()) >= 0
        assert model.reconstruction_err_ == pytest.approx(error(X, W, model.components_, loss), rel=1e-4)
        assert model.reconstruction_err_ < 1.002 * theirs.reconstruction_err_
        assert_array_equal(model.transform(x), W)
        assert_allclose(model.transform(x[7:9]), W[7:9], rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("n", "k"), [(1, 1), (31, 3), (33, 8), (64, 9), (65, 17), (129, 33)])
@pytest.mark.parametrize("alike", [0, 30])
def test_transform_solves_each_row(rng, dtype, n, k, alike):
    X = rng.random((n, 50)).astype(dtype)
    model = NMF(k, max_iter=1).fit(X)
    model.components_ = (rng.random((k, 50)) + alike).astype(dtype)
    best = np.array([optimize.nnls(model.components_.T, row)[1] for row in X])
    assert_allclose(np.linalg.norm(X - model.inverse_transform(model.transform(X)), axis=1), best, rtol=1e-4)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("scale", [2.0**-80, 2.0**-10, 2.0**80])
def test_rescaling_gives_the_same_model(rng, dtype, loss, scale):
    X, power = counts(rng).astype(dtype), 1 if loss == "frobenius" else 0
    plain = NMF(4, beta_loss=loss, tol=0, max_iter=5, alpha_W=0.01).fit(X)
    scaled = NMF(4, beta_loss=loss, tol=0, max_iter=5, alpha_W=0.01 * scale**power).fit(X * dtype(scale))
    assert_allclose(scaled.components_ / scale**0.5, plain.components_, atol=2e-3)
    assert_allclose(scaled.transform(X * dtype(scale)) / scale**0.5, plain.transform(X), atol=2e-3)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("X", [np.zeros((6, 4)), np.ones((6, 4)), np.eye(6, 4), np.ones((1, 1))])
@pytest.mark.parametrize("k", [1, pytest.param(4, marks=HEAVY), pytest.param(9, marks=HEAVY)])
def test_degenerate_input(loss, X, k):
    model = NMF(k, beta_loss=loss, random_state=0, max_iter=2000)
    W = model.fit_transform(X)
    assert np.isfinite(W).all()
    if k >= np.linalg.matrix_rank(X):
        assert_allclose(W @ model.components_, X, atol=1e-2)


@pytest.mark.parametrize("loss", LOSSES)
def test_large_input_on_any_number_of_threads(rng, loss):
    X = counts(rng, 1500, 200) * (rng.random((1500, 200)) < 0.3) * 1e40
    results = []
    for threads in (1, 3):
        with fastla.num_threads(threads):
            results.append((model := NMF(4, beta_loss=loss, tol=0.03)).fit_transform(X))
    assert_array_equal(*results)
    assert model.reconstruction_err_ == pytest.approx(error(X, results[0], model.components_, loss))


def test_a_custom_start_is_used_and_left_intact(rng):
    W, H = rng.random((20, 3)), rng.random((3, 8))
    W.flags.writeable = H.flags.writeable = False
    model = NMF(init="custom").fit(W @ H, W=W, H=H)
    assert_allclose(model.components_, H)
    assert model.reconstruction_err_ < 1e-4


def test_errors_and_warnings(rng, capsys):
    X = counts(rng)
    with pytest.warns(ConvergenceWarning):
        NMF(4, max_iter=2, verbose=1).fit(X)
    assert "NMF" in capsys.readouterr().err
    for message, call in {
        "Negative values": lambda: NMF(2).fit(sparse.csr_array(-X)),
        "beta_loss": lambda: NMF(2, beta_loss="itakura-saito").fit(X),
        "can only be used": lambda: NMF(41, init="nndsvd").fit(X),
        "needs both": lambda: NMF(2, init="custom").fit(X),
        "W must have shape": lambda: NMF(2, init="custom").fit(X, W=X, H=X),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@HEAVY
def test_newsgroup_topics(data_folder):
    with np.load(data_folder / "20newsgroups" / "20newsgroups.npz") as z:
        X, words = sparse.csr_matrix((z["data"], z["indices"], z["indptr"]), shape=z["shape"]), z["vocabulary"]
    model = NMF(20).fit(TfidfTransformer().fit_transform(X))
    topics = [set(words[np.argsort(-row)[:10]]) for row in model.components_]
    for theme in {"god", "jesus", "bible"}, {"key", "encryption", "clipper"}, {"drive", "scsi"}, {"game", "team"}:
        assert any(theme <= topic for topic in topics)


@pytest.mark.parametrize(("loss", "offset"), [("frobenius", 3e3), ("kullback-leibler", 10)])
def test_components_that_are_alike_are_told_apart(rng, dtype, loss, offset):
    W, H = rng.random((40, 3)), rng.random((3, 20)) + offset
    model = NMF(3, beta_loss=loss, tol=0.1).fit((W @ H).astype(dtype)).set_params(tol=1e-4)
    model.components_ = H.astype(dtype)
    assert_allclose(model.transform((W @ H).astype(dtype)), W, atol=0.02)


def test_the_divergence_of_a_close_float32_fit_does_not_cancel(rng):
    X = (rng.random((50, 20)) + 1e4).astype(np.float32)
    model = NMF(1, beta_loss="kullback-leibler")
    fit = model.fit_transform(X).astype(float) @ model.components_
    assert model.reconstruction_err_ == pytest.approx(np.sqrt(2 * (X * np.log(X / fit) - X + fit).sum()), rel=1e-3)
