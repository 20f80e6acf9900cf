import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special
from sklearn import linear_model as reference
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from fastla._solvers import outliers, proximal
from fastla.linear_model import LogisticRegression


def problem(rng, n, p, classes):
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < 0.5) + 0.3 * (np.arange(p) % 2)
    y = (X @ rng.normal(size=(p, classes)) / p**0.5 + rng.gumbel(size=(n, classes))).argmax(axis=1)
    y[:classes] = range(classes)
    return X, y


def gradient(model, X, y, w):
    """The shortest subgradient of the objective over C and the total weight."""
    scores = X @ model.coef_.T + model.intercept_
    if len(model.coef_) == 1:
        r = special.expit(scores) - y[:, None]
    else:
        r = special.softmax(scores, axis=1) - np.eye(len(model.coef_))[y]
    slope, l1 = (r.T * w) @ X + (1 - model.l1_ratio) * model.coef_ / model.C, model.l1_ratio / model.C
    slope += np.where(model.coef_ == 0, -np.clip(slope, -l1, l1), l1 * np.sign(model.coef_))
    return np.c_[slope, w @ r * model.fit_intercept] / w.sum()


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
        (3, {"solver": "saga", "l1_ratio": 1, "C": 0.3, "max_iter": 9999}),
        (2, {"solver": "liblinear", "l1_ratio": 1}),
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
    [({"penalty": "elasticnet", "l1_ratio": None}, "l1_ratio"), ({"class_weight": {0: -1}}, "class_weight")],
)
def test_what_is_not_supported_is_named(rng, params, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression(**params).fit(*problem(rng, 20, 2, 2))


@given(st.integers(6, 200), st.integers(1, 130), st.sampled_from([2, 2, 3, 4]), st.integers(0, 2**32))
def test_zero_is_a_subgradient_with_an_l1_term(n, p, classes, seed):
    rng = np.random.default_rng(seed)
    (X, y), w = problem(rng, n, p, classes), rng.random(n)
    X = np.c_[X, X[:, : seed % 5 // 3]]
    model = LogisticRegression(C=10 ** rng.uniform(-2, 3), l1_ratio=rng.choice([1, 1, 0.5, 0.01]), tol=1e-9)
    model.set_params(fit_intercept=seed % 4 > 0).fit(sparse.csr_array(X) if seed % 3 == 0 else X, y, w)
    assert np.abs(gradient(model, X, y, w)).max() < 1e-8


@pytest.mark.parametrize("classes", [2, 3])
def test_an_l1_fit_that_is_too_large_for_its_hessian(rng, monkeypatch, classes):
    monkeypatch.setattr(proximal, "LARGEST_DIRECT", 0)
    X, y = problem(rng, 200, 150, classes)
    model = LogisticRegression(l1_ratio=1, tol=1e-8).fit(X + 1e4, y)
    model.intercept_ += 1e4 * model.coef_.sum(axis=1)
    assert np.abs(gradient(model, X, y, np.ones(200))).max() < 1e-8
    assert 0.1 < np.mean(model.coef_ == 0) < 0.9


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("classes", [2, 3])
def test_gradient_steps_on_columns_that_are_not_centred(rng, monkeypatch, classes, store):
    monkeypatch.setattr(proximal, "LARGEST_DIRECT", 0)
    X, y = problem(rng, 200, 150, classes)
    X = np.c_[X + 5, np.ones(200)]
    model = LogisticRegression(l1_ratio=1, tol=1e-8, fit_intercept=False).fit(store(X), y)
    assert np.abs(gradient(model, X, y, np.ones(200))).max() < 1e-7


@pytest.mark.parametrize("l1_ratio", [1, 0.5])
@pytest.mark.parametrize("classes", [3, 4])
def test_gradient_steps_take_out_what_all_classes_share(rng, monkeypatch, classes, l1_ratio):
    X, y = problem(rng, 200, 20, classes)
    X = np.c_[X, rng.integers(1990, 2020, 200)]
    model = LogisticRegression(C=10, l1_ratio=l1_ratio, fit_intercept=False, warm_start=True)
    expected = model.fit(X, y).coef_.copy()
    model.coef_[:, -1] += 0.01  # which changes no probability
    monkeypatch.setattr(proximal, "LARGEST_DIRECT", 0)
    assert_allclose(np.abs(model.fit(X, y).coef_[:, -1]).sum(), np.abs(expected[:, -1]).sum(), atol=1e-4)


def words(rng, n, p, classes):
    """Counts by Zipf's law, so that many columns are rare and some are equal."""
    rows = np.repeat(np.arange(n), 20)
    X = sparse.csr_array((np.full(len(rows), 0.2), (rows, (p ** rng.random(len(rows))).astype(int))), (n, p))
    return X, (X @ rng.normal(size=(p, classes)) * 3 + rng.gumbel(size=(n, classes))).argmax(axis=1)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize(("classes", "C", "l1_ratio"), [(2, 20, 1), (2, 3, 0.5), (3, 10, 0.5), (12, 30, 1)])
def test_descent_on_sparse_columns(rng, monkeypatch, classes, C, l1_ratio, intercept):
    monkeypatch.setattr(proximal, "LARGEST_DIRECT", 0)
    monkeypatch.delattr(proximal.ProximalNewton, "_by_gradients")
    (X, y), w = words(rng, 400, 900, classes), rng.random(400) * (np.arange(400) % 9 > 0)
    X = sparse.hstack([X, rng.normal([1e3, 5], size=(400, 2))], "csr") if intercept else X
    model = LogisticRegression(C=C, l1_ratio=l1_ratio, fit_intercept=intercept, tol=1e-8).fit(X, y, w)
    model.intercept_ += 1e3 * model.coef_[:, -2] * intercept
    centred = X.toarray() - 1e3 * intercept * (np.arange(X.shape[1]) == 900)
    assert np.abs(gradient(model, centred, y, w)).max() < 1e-7
    assert model.n_iter_ < 40


def test_many_classes_on_a_large_sparse_matrix(rng, dtype):
    X, y = problem(rng, 1500, 120, 5)
    X = X.astype(dtype)
    model = LogisticRegression(tol=1e-9).fit(sparse.csr_array(X), y)
    assert np.abs(gradient(model, X, y, np.ones(1500))).max() < max(1e-9, np.finfo(dtype).eps)
    scores = model.decision_function(sparse.csr_array(X))
    assert scores.dtype == dtype
    assert_allclose(scores, X.astype(float) @ model.coef_.T + model.intercept_, atol=100 * np.finfo(dtype).eps)


def test_sparse_columns_beside_nearly_constant_ones(rng, monkeypatch):
    X, y = words(rng, 400, 900, 2)
    X = sparse.hstack([X, np.c_[rng.integers(1990, 2020, 400)]], "csr")
    model = LogisticRegression(C=10, l1_ratio=1, solver="liblinear", tol=1e-7)
    expected = model.fit(X.toarray(), y).predict_proba(X)
    monkeypatch.setattr(proximal, "LARGEST_DIRECT", 0)
    assert_allclose(model.fit(X, y).predict_proba(X), expected, atol=1e-4)


def test_steps_that_run_out_unsolved_are_reported(rng, monkeypatch):
    monkeypatch.setattr(proximal, "LARGEST_DIRECT", 0)
    monkeypatch.setattr(proximal, "_MOST_PRODUCTS", 1)
    with pytest.warns(ConvergenceWarning, match="not solved in full"):
        LogisticRegression(l1_ratio=1, tol=10, max_iter=2).fit(*problem(rng, 200, 20, 2))


def test_the_older_spelling_of_a_penalty_wins(rng):
    X, y = problem(rng, 60, 8, 2)
    assert_allclose(LogisticRegression("l1").fit(X, y).coef_, LogisticRegression(l1_ratio=1).fit(X, y).coef_)
    with pytest.warns(UserWarning, match="overrides l1_ratio"):
        assert_allclose(LogisticRegression("l2", l1_ratio=1).fit(X, y).coef_, LogisticRegression().fit(X, y).coef_)


@pytest.mark.parametrize("size", [1e11, 1e15, 1e30])
@pytest.mark.parametrize("own", range(4))
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_a_huge_entry_only_demands_that_its_class_has_the_largest_slope(rng, store, own, size):
    X = rng.normal(size=(300, 2))
    y = np.digitize(2 * X[:, 0] + X[:, 1] + rng.logistic(size=300), [0, 1.5, 3])

    def objective(theta):
        coef, intercept = theta[:8].reshape(4, 2), theta[8:]
        return (coef**2).sum() / 2 - special.log_softmax(X @ coef.T + intercept, axis=1)[np.arange(300), y].sum()

    largest = {"type": "ineq", "fun": lambda theta: theta[2 * own] - np.delete(theta[:8:2], own)}
    expected = optimize.minimize(objective, np.zeros(12), constraints=largest, tol=1e-11).x[:8].reshape(4, 2)
    model = LogisticRegression().fit(store(np.r_[X, [[size, 0]]]), np.r_[y, own])
    assert_allclose(model.coef_, expected, atol=1e-3)


def test_huge_entries_in_every_class_are_taken_as_they_are(rng):
    X, y = problem(rng, 300, 3, 3)
    X[:30, 0] = 1e12
    model = LogisticRegression(C=np.inf).fit(X, y)
    assert_allclose(model.predict_proba(X), clone(model).fit(X / [1e12, 1, 1], y).predict_proba(X / [1e12, 1, 1]), 1e-3)
    assert model.predict_proba(X).min() > 1e-3


@pytest.mark.parametrize("weight", [1e-300, 1e308])
def test_weights_of_any_size_trade_against_c(rng, weight):
    X, y = problem(rng, 60, 3, 2)
    model = LogisticRegression(C=1 / weight).fit(X, y, np.full(60, weight))
    assert_allclose(model.coef_, LogisticRegression().fit(X, y).coef_)


@pytest.mark.parametrize("size", [5e7, 1e9, -1e12, 1e15, 1e30])
def test_a_huge_placeholder_in_two_of_three_classes_ties_their_slopes(rng, size):
    X = rng.normal(size=(400, 2))
    y = np.digitize(2 * np.sign(size) * X[:, 0] + X[:, 1] + rng.logistic(size=400), [0, 1.5])
    y[:4] = 1, 2, 1, 2
    X[:4, 0] = np.sign(size) * 1e4
    expected = LogisticRegression(tol=1e-9).fit(X, y).coef_
    X[:4, 0] = size
    assert_allclose(LogisticRegression().fit(X, y).coef_, expected, atol=2e-3)


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_ordinary_columns_are_not_searched_for_huge_entries(rng, store):
    X = rng.normal(size=(20_000, 50))
    assert len(outliers._suspects(store(X), np.linalg.norm(X, axis=0))) == 0


def test_descent_gives_way_to_the_hessian_on_alike_sparse_columns(rng, monkeypatch):
    z = rng.normal(size=(6000, 1)) + 0.5 * rng.normal(size=(6000, 10))
    columns = z.argsort(axis=0).argsort(axis=0) * 32 // 6000 + 32 * np.arange(10)
    X = sparse.csr_array((np.ones(z.size), columns.ravel(), np.arange(0, z.size + 1, 10)))
    y, descend, settled = z[:, 0] > rng.logistic(size=6000), proximal.step_by_coordinates, []

    def watched(*args):
        step, done = descend(*args)
        settled.append(done)
        return step, done

    monkeypatch.setattr(proximal, "step_by_coordinates", watched)
    model = LogisticRegression(C=30, l1_ratio=1, tol=1e-8).fit(X, y)
    assert settled.index(False) == len(settled) - 1
    assert np.abs(gradient(model, X, y, np.ones(6000))).max() < 1e-9
