import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse, special
from sklearn import linear_model as reference
from sklearn.exceptions import ConvergenceWarning

from fastla.linear_model import LogisticRegression


def problem(rng, n, p, classes):
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < 0.5) + 0.3 * (np.arange(p) % 2)
    y = (X @ rng.normal(size=(p, classes)) / p**0.5 + rng.gumbel(size=(n, classes))).argmax(axis=1)
    y[:classes] = range(classes)
    return X, y


def gradient(model, X, y, w):
    """Of the objective over C and the total weight."""
    scores = X @ model.coef_.T + model.intercept_
    if len(model.coef_) == 1:
        r = special.expit(scores) - y[:, None]
    else:
        r = special.softmax(scores, axis=1) - np.eye(len(model.coef_))[y]
    return np.c_[(r.T * w) @ X + model.coef_ / model.C, w @ r * model.fit_intercept] / w.sum()


@given(st.integers(6, 300), st.integers(1, 130), st.sampled_from([2, 2, 3, 5]), st.integers(0, 2**32))
def test_the_gradient_vanishes(n, p, classes, seed):
    rng = np.random.default_rng(seed)
    (X, y), w = problem(rng, n, p, classes), rng.random(n)
    store = [np.asarray, np.asfortranarray, sparse.csr_array][seed % 3]
    model = LogisticRegression(C=10 ** rng.uniform(-3, 3), tol=1e-9, fit_intercept=seed % 4 > 0).fit(store(X), y, w)
    assert np.abs(gradient(model, X, y, w)).max() < 1e-9


@pytest.mark.parametrize(("p", "classes"), [(60, 2), (60, 4), (330, 2), (100, 6)])
def test_float32_hessians_reach_the_optimum(rng, dtype, p, classes):
    X, y = problem(rng, 2500, p, classes)
    model = LogisticRegression(tol=1e-9).fit(X.astype(dtype), y)
    assert model.coef_.dtype == model.predict_proba(X.astype(dtype)).dtype == dtype
    assert np.abs(gradient(model, X, y, np.ones(2500))).max() < max(1e-9, np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("classes", "params"),
    [
        (2, {"class_weight": "balanced"}),
        (3, {"class_weight": {"a": 3}, "C": 0.2}),
        (3, {"C": np.inf}),
        (2, {"solver": "liblinear", "intercept_scaling": 0.3}),
    ],
)
def test_matches_scikit_learn(rng, classes, params):
    (X, y), w = problem(rng, 120, 4, classes), rng.random(120)
    y = np.array(list("abc"))[y]
    ours = LogisticRegression(**params).fit(X, y, w)
    theirs = reference.LogisticRegression(tol=1e-10, **{"solver": "newton-cg"} | params).fit(X, y, w)
    for method in "decision_function", "predict_proba", "predict_log_proba":
        assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-5)
    assert (ours.sparsify().predict(X) == theirs.predict(X)).all()


@pytest.mark.parametrize(("p", "classes"), [(4, 2), (4, 3), (110, 3)])
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_scales_origins_and_repeats_change_no_probability(rng, p, classes, store):
    X, y = problem(rng, 1500, p, classes)
    expected = LogisticRegression(penalty=None).fit(X, y).predict_proba(X)
    hard = np.c_[X[:, 0] * 1e8, X[:, 1] + 1e8, X[:, 2] * 1e-30, X[:, 3:], X[:, 3], np.full(1500, 0.1)]
    model = LogisticRegression(penalty=None).fit(store(hard), y)
    assert_allclose(model.predict_proba(hard), expected, atol=1e-3)
    assert_allclose(model.coef_[:, 3], model.coef_[:, -2], atol=1e-6)
    assert not model.coef_[:, -1].any()


@pytest.mark.parametrize("classes", [2, 3])
def test_separable_classes_stay_finite(classes):
    X, y = np.arange(30.0)[:, None], np.arange(30) * classes // 30
    model = LogisticRegression(C=np.inf).fit(X, y)
    assert model.predict_proba(X)[np.arange(30), y].min() > 0.9999
    assert np.isfinite(model.predict_log_proba(X * 1e3)).all()


def test_a_badly_conditioned_multinomial_fit_converges(rng):
    X = rng.normal(size=(300, 60))[rng.integers(300, size=300)]
    y = np.argsort(np.argsort(X @ rng.normal(size=60))) // 50
    model = LogisticRegression(C=1e8, fit_intercept=False).fit(X, y)
    assert np.abs(gradient(model, X, y, np.ones(300))).max() < 1e-5


def test_running_out_of_steps_warns_and_a_warm_start_goes_on(rng):
    X, y = problem(rng, 200, 5, 3)
    with pytest.warns(ConvergenceWarning, match="decrement is"):
        model = LogisticRegression(max_iter=1, warm_start=True).fit(X, y)
    assert_allclose(model.set_params(max_iter=100).fit(X, y).coef_, LogisticRegression().fit(X, y).coef_, atol=1e-5)
    assert model.fit(X, y).n_iter_ == [1]


@pytest.mark.parametrize(
    ("params", "message"),
    [({"l1_ratio": 0.5}, "l1_ratio"), ({"penalty": "l1"}, "penalty"), ({"class_weight": {0: -1}}, "class_weight")],
)
def test_what_is_not_supported_is_named(rng, params, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression(**params).fit(*problem(rng, 20, 2, 2))
