import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn import discriminant_analysis
from sklearn.covariance import OAS

import fastla
from fastla._solvers import discriminant
from fastla.decomposition import PCA
from fastla.discriminant_analysis import LinearDiscriminantAnalysis as LDA
from tests.storage import DENSE


def blobs(rng, n=150, p=6, classes=3):
    y = rng.permutation(np.arange(n) % (classes + 1) % classes)
    return rng.normal(size=(n, p)) * rng.uniform(0.5, 2, p) + rng.normal(size=(classes, p))[y] + 1, y


@pytest.mark.parametrize("classes", [2, 4, 9])
def test_probabilities_are_those_of_gaussian_classes(rng, dtype, classes):
    X, y = blobs(rng, classes=classes)
    X = X.astype(dtype)
    means = np.array([X[y == c].mean(axis=0, dtype=float) for c in range(classes)])
    covariance = np.cov((X - means[y]).T, bias=True)
    joint = np.array([stats.multivariate_normal(mean, covariance).logpdf(X) for mean in means]).T + np.log(
        np.bincount(y)
    )
    model, tol = LDA().fit(X, y), 1e3 * np.finfo(dtype).eps
    assert_allclose(model.predict_log_proba(X), special.log_softmax(joint, axis=1), atol=tol, rtol=tol)
    assert_allclose(model.predict_proba(X), special.softmax(joint, axis=1), atol=tol)
    assert_allclose(model.scalings_.T @ covariance @ model.scalings_, np.eye(min(classes - 1, 6)), atol=1e-10)
    assert model.transform(X).dtype == model.predict_proba(X).dtype == dtype


@pytest.mark.parametrize(
    "parameters",
    [
        {"store_covariance": True},
        {"solver": "lsqr"},
        {"solver": "eigen"},
        {"solver": "lsqr", "shrinkage": 0.3},
        {"solver": "lsqr", "shrinkage": "auto"},
        {"solver": "lsqr", "covariance_estimator": OAS()},
    ],
    ids=str,
)
@pytest.mark.parametrize("priors", [None, [0.3, 0.7], [0.2, 0.2, 0.6]])
def test_agrees_with_scikit_learn(rng, parameters, priors):
    X, y = blobs(rng, classes=len(priors or "abc"))
    ours, theirs = (
        cls(priors=priors, **parameters).fit(X, y) for cls in (LDA, discriminant_analysis.LinearDiscriminantAnalysis)
    )
    for name in ["coef_", "intercept_", "means_", "priors_"] + ["covariance_"] * (not priors or "solver" in parameters):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-9, err_msg=name)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-9)
    if ours.solver == "svd" or (ours.solver == "eigen" and not priors):
        assert_allclose(np.abs(ours.transform(X)), np.abs(theirs.transform(X)), atol=1e-9)
        assert_allclose(ours.explained_variance_ratio_, theirs.explained_variance_ratio_)


@pytest.mark.parametrize("p", [40, 100])
@pytest.mark.parametrize("shrinkage", [None, 0.2, "auto"])
def test_more_features_than_rows(rng, p, shrinkage):
    X, y = blobs(rng, 60, p)
    X[:, 3], options = y, {"solver": "lsqr" if shrinkage else "svd", "shrinkage": shrinkage}
    ours, theirs = (
        cls(**options).fit(X[:30], y[:30]) for cls in (LDA, discriminant_analysis.LinearDiscriminantAnalysis)
    )
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-7)


def test_separates_parallel_classes_that_pca_merges(rng):
    y = np.arange(400) % 2
    X = np.c_[10 * rng.normal(size=400), y + 0.08 * rng.normal(size=400)] @ [[0.6, 0.8], [-0.8, 0.6]]
    assert abs(np.corrcoef(LDA().fit_transform(X, y)[:, 0], y)[0, 1]) > 0.98
    assert abs(np.corrcoef(PCA(1).fit_transform(X)[:, 0], y)[0, 1]) < 0.15


@pytest.mark.parametrize("solver", ["svd", "lsqr", "eigen"])
def test_constant_repeated_shifted_and_uneven_columns(rng, dtype, solver):
    X, y = blobs(rng)
    X = np.round(X * 64) / 64
    expected = LDA().fit(X, y).predict_proba(X)
    shift = 1e4 if dtype == np.float32 else 1e9
    hard = np.c_[np.full(150, 0.1), X[:, 0] * 2**30, X[:, 1] / 2**30, X[:, 2:] + shift, X[:, 2] + X[:, 3]].astype(dtype)
    model = LDA(solver).fit(hard, y)
    assert_array_equal(model.coef_[:, 0], 0)
    assert_allclose(model.predict_proba(hard), expected, atol=1e-4)


@pytest.mark.parametrize("hidden", [False, True])
def test_a_direction_that_varies_only_between_classes(rng, dtype, hidden):
    X, y = blobs(rng)
    X = np.c_[X, 0.1 * (y == 0) + hidden * X[:, 0]].astype(dtype)
    model = LDA().fit(X, y)
    assert_array_equal(model.predict(X) == 0, y == 0)
    assert (model.predict(X) == y).mean() >= LDA().fit(X[:, :-1], y).score(X[:, :-1], y)
    assert model.transform(X).std(axis=0).min() > 0.5


def test_no_variation_within_classes_or_between_them():
    y = np.arange(6) % 3
    assert_array_equal(LDA().fit(y[:, None], y).predict(y[:, None]), y)
    assert_allclose(LDA().fit(np.ones((6, 2)), y).predict_proba(np.ones((1, 2))), 1 / 3)


@pytest.mark.parametrize("shrinkage", [None, 0.4, "auto"])
def test_weights_repeat_rows(rng, shrinkage):
    (X, y), counts = blobs(rng), rng.integers(4, size=150)
    weighted = LDA(shrinkage=shrinkage).fit(X, y, counts)
    repeated = LDA(shrinkage=shrinkage).fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_allclose(weighted.decision_function(X), repeated.decision_function(X), atol=1e-10)


@pytest.mark.parametrize("parameters", [{}, {"shrinkage": 0.2}, {"solver": "lsqr", "priors": [0.1, 0.3, 0.6]}], ids=str)
def test_partial_fit_is_exact(rng, parameters):
    (X, y), weights = blobs(rng), rng.random(150)
    X, y, model = np.c_[X + 1e5, np.full(150, 0.1)], np.array(["a", "b", "c"])[y], LDA(**parameters)
    for rows in np.split(np.argsort(y), [1, 30, 100]):
        model = pickle.loads(pickle.dumps(model)).partial_fit(X[rows], y[rows], ["a", "b", "c"], weights[rows])
        assert set(model.predict(X)) <= set(y[np.argsort(y)[: rows.size + 100]])
    whole = LDA(**parameters).fit(X, y, weights)
    assert_allclose(model.predict_proba(X), whole.predict_proba(X), atol=1e-8)
    assert_allclose(model.scalings_, whole.scalings_, atol=1e-8)


def test_partial_fit_goes_on_from_fit(rng):
    X, y = blobs(rng)
    assert_allclose(LDA().fit(X[:70], y[:70]).partial_fit(X[70:], y[70:]).coef_, LDA().fit(X, y).coef_)


def test_blocks_classes_and_threads(rng, monkeypatch):
    X, y = blobs(rng, 5000, 37)
    X[y == 0, :20] = 0
    expected = discriminant_analysis.LinearDiscriminantAnalysis().fit(X, y).coef_
    monkeypatch.setattr(discriminant, "_WORTH_SORTING", 0)
    monkeypatch.setattr(discriminant, "_BLOCK_CELLS", 15_000)
    results = []
    for threads in (1, 3):
        with fastla.num_threads(threads):
            results.append(LDA().fit(X, y).coef_)
    assert_array_equal(*results)
    assert_allclose(results[0], expected, atol=1e-10)


@pytest.mark.parametrize("store", DENSE.values(), ids=DENSE)
def test_storage_changes_nothing(rng, store):
    X, y = blobs(rng, p=11)
    assert_allclose(LDA().fit(store(X), y).transform(store(X)), LDA().fit_transform(X, y), atol=1e-11)


def test_errors(rng):
    X, y = blobs(rng)
    for message, call in {
        "1 class": lambda: LDA().fit(X, y, y == 0),
        "more than the number of classes": lambda: LDA().fit(X[:3], [0, 1, 2]),
        "n_components": lambda: LDA(n_components=3).fit(X, y),
        "priors must have shape": lambda: LDA(priors=[0.5, 0.5]).fit(X, y),
        "non-negative": lambda: LDA(priors=[2, -1, 0]).fit(X, y),
        "shrinkage='auto'": lambda: LDA(shrinkage="auto").partial_fit(X, y, [0, 1, 2]),
        "first call": lambda: LDA().partial_fit(X, y),
        "classes lacks": lambda: LDA().partial_fit(X, y, [0, 1]),
        "too large": lambda: LDA().fit(X * 1e200, y),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.process
def test_x_is_not_copied(rng):
    X, y = rng.random((200_000, 80)), np.arange(200_000) % 3
    LDA().fit(X[:5000], y[:5000])
    tracemalloc.start()
    with fastla.num_threads(2):  # each holds a block
        LDA().fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4
