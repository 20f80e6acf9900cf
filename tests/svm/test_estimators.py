"""The estimators as scikit-learn's users meet them."""

import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm as peer
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_circles
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastla import SVC, SVCCV, SVR, OneClassSVM, rbf_kernel
from tests.svm.certificate import dense, kernel

ESTIMATORS = [SVC, SVR, OneClassSVM]


def values(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def expected_failures(model):
    reason = "holds within tol; test_weights_act_as_repeats checks it at a tight one"
    return {f"check_sample_weight_equivalence_on_{form}_data": reason for form in ("dense", "sparse")}


@pytest.mark.estimator_checks
@parametrize_with_checks(
    [SVC(), SVR(), OneClassSVM(), SVC(kernel="precomputed"), SVR(kernel="precomputed"), SVCCV(Cs=[1, 10], cv=2)],
    expected_failed_checks=expected_failures,
)
def test_scikit_learn_protocol(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("name", "classes"), [("SVC", 2), ("SVC", 4), ("SVR", 3), ("OneClassSVM", 2)])
@pytest.mark.parametrize("kernel_name", ["linear", "poly", "rbf"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_attributes_have_scikit_learns_layout(blobs, name, classes, kernel_name, form):
    X, y = blobs(60, 70, classes)
    X = form(X + 1)
    ours, theirs = (space[name](kernel=kernel_name, tol=1e-9).fit(X, y) for space in (globals(), vars(peer)))
    for attribute in ("support_", "fit_status_", "shape_fit_", "n_features_in_"):
        assert_array_equal(getattr(ours, attribute), getattr(theirs, attribute), strict=True)
    for attribute in ("support_vectors_", "dual_coef_", "intercept_", "coef_", "offset_", "class_weight_"):
        assert hasattr(ours, attribute) == hasattr(theirs, attribute)
        if hasattr(ours, attribute):
            assert type(getattr(ours, attribute)) is type(getattr(theirs, attribute))
            assert_allclose(dense(getattr(ours, attribute)), dense(getattr(theirs, attribute)), rtol=1e-4, atol=1e-4)
    assert_array_equal(ours.n_support_, theirs.n_support_ if name == "SVC" else [len(theirs.support_)])
    assert np.shape(ours.n_iter_) == np.shape(theirs.n_iter_)
    assert_allclose(values(ours, X * 0.9), values(theirs, X * 0.9), rtol=1e-4, atol=1e-4)
    assert_allclose(ours.predict(X * 0.9), theirs.predict(X * 0.9), atol=1e-4, strict=True)


@pytest.mark.parametrize(
    "params",
    [
        {"decision_function_shape": "ovo"},
        {"break_ties": True, "kernel": "linear"},
        {"kernel": "linear"},
        {"class_weight": "balanced", "gamma": "auto"},
        {"class_weight": {"a": 5, "c": 0.2}},
    ],
)
def test_classifier_options_follow_scikit_learn(blobs, rng, params):
    X, y = blobs(150, 2, 5)
    y, grid = np.array(list("aabcd"))[y], rng.normal(size=(2000, 2)) * 3
    ours, theirs = (estimator(tol=1e-9, **params).fit(X, y) for estimator in (SVC, peer.SVC))
    assert_allclose(ours.class_weight_, theirs.class_weight_)
    assert_allclose(ours.decision_function(grid), theirs.decision_function(grid), atol=1e-3)
    assert_array_equal(ours.predict(grid), theirs.predict(grid))


def test_concentric_circles():
    X, y = make_circles(600, noise=0.05, factor=0.5, random_state=0)
    assert SVC(kernel="linear").fit(X[:400], y[:400]).score(X[400:], y[400:]) < 0.68
    assert SVC().fit(X[:400], y[:400]).score(X[400:], y[400:]) > 0.99


@pytest.mark.parametrize("rows", [1, 2, 3, 31, 32, 33, 63, 64, 65, 257, 2500])
@pytest.mark.parametrize("density", [1, 0.1])
def test_decisions_for_any_number_of_rows(blobs, dtype, rows, density):
    X, y = blobs(2900, 200, density=density)
    X = X.astype(dtype)
    model = SVC(tol=1e-2).fit(X[:400], y[:400])
    expected = kernel(model, X[-rows:], model.support_vectors_, train=X[:400]) @ model.dual_coef_[0] + model.intercept_
    assert model.support_vectors_.dtype == dtype
    assert_allclose(model.decision_function(X[-rows:]), expected, atol=2e-5 if dtype == np.float32 else 1e-11)


def test_float32_queries_too_large_for_float32_kernels(blobs):
    X, y = blobs(100, 40)
    model = SVC().fit(X.astype(np.float32), y)
    assert_allclose(model.decision_function(np.full((3, 40), 1e30, np.float32)), model.intercept_[0])


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_weights_act_as_repeats(blobs, rng, estimator, form):
    X, y = blobs(40, 4, 3)
    weights = np.r_[np.zeros(10, int), rng.integers(1, 4, 30)]
    weighted = estimator(tol=1e-10).fit(form(X), y, weights)
    repeated = estimator(tol=1e-10).fit(np.repeat(X, weights, axis=0), np.repeat(y, weights))
    assert_allclose(values(weighted, X), values(repeated, X), atol=1e-7)
    dropped = estimator(tol=1e-10).fit(X[10:], y[10:], weights[10:])
    assert_array_equal(weighted.support_, dropped.support_ + 10)
    assert_array_equal(dense(weighted.support_vectors_), X[weighted.support_])


@pytest.mark.parametrize("name", ["linear", "rbf", "poly"])
def test_rows_of_weight_zero_may_hold_anything_finite(blobs, name):
    X, y = blobs(90)
    weights = (np.arange(90) >= 60).astype(float)
    expected = SVC(kernel=name, tol=1e-8).fit(X[60:], y[60:]).decision_function(X[60:])
    X[:60] = 1e200
    assert_allclose(SVC(kernel=name, tol=1e-8).fit(X, y, weights).decision_function(X[60:]), expected, atol=1e-6)


def test_a_class_of_weight_zero_is_dropped(blobs):
    X, y = blobs(90, 4, 3)
    model = SVC(class_weight="balanced").fit(X, y, y != 1)
    assert_array_equal(model.classes_, [0, 2])
    assert_allclose(model.decision_function(X), SVC().fit(X[y != 1], y[y != 1]).decision_function(X), atol=1e-9)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_precomputed_and_callable_kernels(blobs, dtype, estimator):
    X, y = blobs(200, 4, 3)
    expected = values(estimator(gamma=0.25, tol=1e-7).fit(X[:170], y[:170]), X[170:])
    K = np.asfortranarray(rbf_kernel(X).astype(dtype))
    stored = estimator(kernel="precomputed", tol=1e-7).fit(K[:170, :170], y[:170])
    assert_allclose(values(stored, K[170:, :170]), expected, atol=1e-4)
    names = [str(i) for i in range(200)]
    called = estimator(kernel=lambda A, B: K[np.ix_(list(map(int, A)), list(map(int, B)))], tol=1e-7)
    assert_allclose(values(called.fit(names[:170], y[:170]), names[170:]), expected, atol=1e-4)


def test_sparse_input_is_never_made_dense(rng):
    X = sparse.random_array((300, 20_000_000), density=1e-6, rng=rng, format="csr")
    y = np.arange(300) % 2
    for name in ("rbf", "linear"):
        assert SVC(kernel=name, C=100).fit(X, y).score(X, y) == 1


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("name", ["rbf", "linear"])
def test_probabilities_are_scikit_learns_calibration(blobs, classes, name):
    X, y = blobs(200, 30, classes)
    params = {"gamma": 0.03, "tol": 1e-8, "kernel": name}
    model = SVC(probability=True, **params).fit(X, y)
    expected = CalibratedClassifierCV(peer.SVC(**params), ensemble=False).fit(X, y).predict_proba(X)
    assert_allclose(model.predict_proba(X), expected, atol=1e-4)
    assert_allclose(np.exp(model.predict_log_proba(X)), expected, atol=1e-4)
    shuffled = [SVC(probability=True, random_state=seed).fit(X, y).predict_proba(X) for seed in (0, 0, 1)]
    assert np.array_equal(*shuffled[:2])
    assert not np.array_equal(*shuffled[1:])


@pytest.mark.parametrize("y", [[0, 1], [0, 0, 1], [0, 0, 0, 1, 1, 2, 0, 0, 0]])
def test_probabilities_with_very_small_classes(rng, y):
    X = rng.normal(size=(len(y), 2))
    assert_allclose(SVC(probability=True).fit(X, y).predict_proba(X).sum(axis=1), 1)


def test_probabilities_need_the_option(blobs):
    X, y = blobs(30)
    model = SVC().fit(X, y)
    assert not hasattr(model, "predict_proba")
    with pytest.raises(NotFittedError, match="probability=False"):
        model.set_params(probability=True).predict_proba(X)


def test_svr_without_support_vectors(blobs):
    X, _ = blobs(30)
    for name in ("rbf", "linear", rbf_kernel):
        model = SVR(kernel=name, epsilon=10).fit(X, np.linspace(1, 3, 30))
        assert model.dual_coef_.shape == (1, 0)
        assert_allclose(model.predict(X), 2)


@pytest.mark.parametrize("limit", [0, 7])
def test_max_iter(blobs, limit):
    with pytest.warns(ConvergenceWarning, match=f"max_iter={limit}.*KKT violation"):
        model = SVC(max_iter=limit).fit(*blobs(2000, 30))
    assert (model.fit_status_, model.n_iter_.tolist()) == (1, [limit])


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_verbose_shows_the_violation(blobs, capsys, estimator):
    estimator().fit(*blobs(50))
    assert capsys.readouterr() == ("", "")
    estimator(verbose=True).fit(*blobs(50))
    assert "KKT violation=" in capsys.readouterr().err


@pytest.mark.parametrize("params", [{"probability": True}, {"kernel": "linear"}])
def test_pickles_hold_plain_state_and_work_read_only(blobs, tmp_path, params):
    X, y = blobs(90, 4, 3)
    model = SVC(**params).fit(X, y)
    assert pickle.dumps(model).count(b"fastla") == 1
    joblib.dump(model, tmp_path / "model")
    for loaded in (pickle.loads(pickle.dumps(model)), joblib.load(tmp_path / "model", mmap_mode="r")):
        assert_array_equal(loaded.decision_function(X), model.decision_function(X))
        if "probability" in params:
            assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


def test_inconsistent_state_reaches_no_kernel(blobs):
    X, y = blobs(40)
    model = SVC().fit(X, y)
    model.n_support_ = model.n_support_ + 1000
    with pytest.raises(ValueError, match="do not agree in shape"):
        pickle.loads(pickle.dumps(model))


def test_a_failed_fit_leaves_the_earlier_one(blobs):
    X, y = blobs(40)
    frame = pd.DataFrame(X, columns=list("abcde"))
    model = SVC().fit(frame, y)
    before = model.decision_function(frame)
    with pytest.raises(ValueError, match="number of classes"):
        model.fit(X[:, :2], np.zeros(40))
    assert_array_equal(model.decision_function(frame), before)


X4, Y4 = np.arange(8.0).reshape(4, 2), np.array([0, 1, 0, 1])


@pytest.mark.parametrize(
    ("model", "X", "y", "weights", "message"),
    [
        (SVC(), X4 * np.nan, Y4, None, "X contains NaN"),
        (SVC(), sparse.csr_array(X4 + np.inf), Y4, None, "X contains infinity"),
        (SVC(), X4[0], Y4, None, "Invalid X"),
        (SVC(), X4[:0], Y4[:0], None, "Invalid X"),
        (SVC(), X4, Y4[:3], None, "X and y have inconsistent"),
        (SVC(), X4, X4, None, "y should be a 1d array"),
        (SVC(), X4, Y4 + 0.5, None, "Unknown label type"),
        (SVC(), X4, np.array(["a", None, "b", "a"]), None, "y has missing labels"),
        (SVR(), X4, Y4 * np.nan, None, "y contains NaN"),
        (SVC(), X4, Y4, Y4, "got 1 class among the rows of positive weight"),
        (SVC(), X4, Y4, -Y4, "sample_weight must not be negative"),
        (SVC(), X4, Y4, [1, 2], "sample_weight must have shape"),
        (SVC(class_weight={0: -1}), X4, Y4, None, "class_weight must be"),
        (SVC(C=0), X4, Y4, None, "'C' parameter"),
        (SVC(kernel="precomputed"), X4, Y4, None, "X must be a square matrix"),
        (SVC(kernel=lambda A, B: A), X4, Y4, None, "kernel's result must have shape"),
        (SVC(kernel="poly", gamma=1, degree=400), X4, Y4, None, "X has values too large"),
        (SVC(), X4 * 1e200, Y4, None, "X has values too large"),
    ],
)
def test_bad_input_is_named(model, X, y, weights, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, weights)


@pytest.mark.parametrize("name", ["rbf", "linear", "precomputed"])
def test_bad_queries_are_named(name):
    model = SVC(kernel=name).fit(np.eye(4), Y4)
    with pytest.raises(ValueError, match="X has 3 features"):
        model.predict(np.eye(3))
    with pytest.raises(ValueError, match="X contains infinity"):
        model.predict([[0, 0, np.inf, 0]])


def test_a_callable_kernel_gets_all_training_samples_and_outlives_set_params(blobs):
    X, y = blobs(60)
    model = SVC(kernel=lambda A, B: A @ X.T, tol=1e-8).fit(X, y).set_params(kernel="rbf")
    assert_allclose(
        model.decision_function(X), SVC(kernel="linear", tol=1e-8).fit(X, y).decision_function(X), atol=1e-6
    )


def test_the_largest_max_iter(blobs):
    X, y = blobs(60)
    assert_array_equal(SVC(max_iter=2**63 - 1).fit(X, y).dual_coef_, SVC().fit(X, y).dual_coef_)


def test_gamma_scale_of_a_constant_sparse_matrix(rng):
    X, y = np.full((40, 4), 0.1), np.arange(40) % 2
    weights = np.r_[0, rng.random(39)]
    X[0] = 1e200
    model = SVR(epsilon=0).fit(sparse.csr_array(X), y, weights)
    assert model._kernel_spec[1] == 1


def test_overflow_in_prediction_is_an_error(blobs):
    X, y = blobs(40)
    with pytest.raises(ValueError, match="X has values too large"):
        SVC(kernel="poly").fit(X, y).predict(X * 1e120)
    model, far = SVC(kernel="poly").fit(X.astype(np.float32), y), (X * 1e14).astype(np.float32)
    assert_array_equal(model.decision_function(far), model.decision_function(far.astype(np.float64)))


def test_masked_input_is_refused():
    with pytest.raises(ValueError, match="X has masked entries"):
        SVC().fit(np.ma.masked_equal(np.eye(4, dtype=int), 1), Y4)


def test_a_dense_fit_predicts_on_sparse_rows_and_back(blobs):
    X, y = blobs(60, 6, 3, 0.6)
    dense, thin = SVC(tol=1e-9).fit(X, y), SVC(tol=1e-9).fit(sparse.csr_array(X), y)
    for model, rows in (dense, sparse.csr_array(X)), (thin, X):
        assert_allclose(model.decision_function(rows), dense.decision_function(X), atol=1e-7)
