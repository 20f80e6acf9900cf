import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import GridSearchCV, GroupKFold, ShuffleSplit, TimeSeriesSplit

from fastla import SVC, SVCCV, rbf_kernel, svc_path
from tests.svm.certificate import violation


@pytest.mark.parametrize(("n", "d", "classes"), [(120, 3, 3), (900, 60, 2)])
@pytest.mark.parametrize("name", ["rbf", "linear"])
def test_every_model_on_the_path_is_optimal(blobs, rng, n, d, classes, name):
    X, y = blobs(n, d, classes)
    Cs, weights = [3, 0.01, 0.1, 3, 1e-7, 30], rng.uniform(0.5, 2, n)
    models = svc_path(X, y, Cs, sample_weight=weights, kernel=name)
    assert [model.C for model in models] == Cs
    assert max(violation(model, X, y, weights) for model in models) <= 1e-3


def test_warm_starts_save_steps(blobs):
    X, y = blobs(600)
    Cs = np.geomspace(1, 2, 10)
    cold = sum(SVC(C=C).fit(X, y).n_iter_[0] for C in Cs)
    assert sum(model.n_iter_[0] for model in svc_path(X, y, Cs)) < cold


def assert_same_search(X, y, Cs, gammas, *, cv=None, scoring=None, fit=None, **params):
    params["tol"] = 1e-8
    ours = SVCCV(Cs=Cs, gammas=gammas, cv=cv, scoring=scoring, **params).fit(X, y, **fit or {})
    grid = GridSearchCV(SVC(**params), {"C": Cs, "gamma": gammas}, cv=cv, scoring=scoring).fit(X, y, **fit or {})
    expected = [grid.cv_results_[f"split{fold}_test_score"] for fold in range(grid.n_splits_)]
    assert_allclose(ours.scores_.reshape(grid.n_splits_, -1), expected, atol=1e-5)
    assert ours.best_params_ == grid.best_params_
    assert ours.best_score_ == pytest.approx(grid.best_score_)
    assert_array_equal(ours.decision_function(X), grid.decision_function(X))


@pytest.mark.parametrize("cv", [None, TimeSeriesSplit(3), ShuffleSplit(3, train_size=0.4, random_state=0)])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_scores_are_those_of_folds_fitted_alone(blobs, cv, form):
    X, y = blobs(150, 40, 3)
    X[-1] *= 1000  # would spoil gamma="scale" in the folds that do not train on it
    assert_same_search(form(X), y, [10, 0.1, 1], ["scale", 0.01], cv=cv, class_weight="balanced")


@pytest.mark.parametrize("scoring", ["roc_auc", "neg_log_loss", lambda model, X, y: -model.n_support_.sum()])
def test_any_scorer(blobs, scoring):
    X, y = blobs(100)
    assert_same_search(X, y, [0.1, 1, 10], [0.2], cv=3, scoring=scoring, probability=scoring == "neg_log_loss")


def test_weights_groups_and_a_fold_without_some_class(blobs, rng):
    X, y = blobs(120, 4, 3)
    groups = np.where(y == 1, 0, np.arange(120) % 4)
    fit = {"groups": groups, "sample_weight": rng.integers(0, 3, 120).astype(float)}
    assert_same_search(X, y, [0.1, 10], ["auto"], cv=GroupKFold(4), fit=fit)


@pytest.mark.parametrize("name", ["linear", "precomputed", rbf_kernel])
def test_other_kernels(blobs, name):
    X, y = blobs(100, 4, 3)
    assert_same_search(rbf_kernel(X) if name == "precomputed" else X + 50, y, [0.1, 10], ["scale"], kernel=name)


def test_folds_share_a_stored_float32_matrix(blobs, stages):
    X, y = blobs(700, 200, 3)
    model = SVCCV(Cs=[0.1, 1, 10], gammas=0.01).fit(X, y)
    assert stages[0] == ("Stored", "float32")
    grid = GridSearchCV(SVC(gamma=0.01), {"C": [0.1, 1, 10]}).fit(X, y)
    assert_allclose(model.scores_.mean(axis=0)[:, 0], grid.cv_results_["mean_test_score"], atol=0.003)
    assert violation(model, X, y) <= 1e-3


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"Cs": []}, "Cs must be"),
        ({"Cs": [1, -1]}, "Cs must be"),
        ({"gammas": ["wide"]}, "gammas must"),
        ({"scoring": "neg_log_loss"}, "needs probability=True"),
        ({"cv": []}, "cv must"),
        ({"scoring": "best"}, "scoring"),
    ],
)
def test_bad_parameters_are_named(blobs, params, message):
    with pytest.raises(ValueError, match=message):
        SVCCV(**params).fit(*blobs(30))


def test_a_scorer_gets_the_users_frame_and_weights_only_if_it_takes_them(blobs):
    X, y = blobs(60, 2, 3)
    frame, weights = pd.DataFrame(X, columns=["a", "b"]), np.ones(60)
    search = SVCCV(Cs=2, scoring=lambda model, X, y: model.score(X[["a", "b"]], y)).fit(frame, y, weights)
    assert_allclose(search.scores_, SVCCV(Cs=2).fit(X, y).scores_)
    with pytest.raises(ValueError, match="sample_weight is zero on a whole test fold"):
        SVCCV().fit(X, y, np.arange(60) >= 30)


def test_splits_that_repeat_rows(blobs, rng):
    X, y = blobs(100)
    cv = [(rng.integers(60, size=90), np.arange(60, 100)) for _ in range(2)]
    assert_same_search(X, y, [0.3, 3], ["scale"], cv=cv, scoring="roc_auc", class_weight="balanced")


def test_folds_that_take_turns_score_as_they_do_alone(monkeypatch):
    monkeypatch.setattr("fastla._solvers.svm.run._STEP_CYCLES", 1e5)
    X = np.random.default_rng(0).normal(size=(600, 5))
    fits = [SVCCV(Cs=[0.3, 3, 30], scoring="roc_auc", n_jobs=n).fit(X, X[:, 0] * X[:, 1] > 0) for n in (1, 2, 3, 4)]
    assert all(np.array_equal(fit.scores_, fits[0].scores_) for fit in fits)
    assert fits[0].best_score_ > 0.95


@pytest.mark.parametrize("Cs", [[0.001, 0.01, 0.1], [0.3, 0.4, 1, 30], [30, 100, 3000]])
def test_a_warm_start_is_feasible_whatever_share_is_free(blobs, rng, Cs):
    X, y = blobs(400, 8)
    weights = np.where(y == y[0], 5, 1) * rng.uniform(0.2, 1, len(y))
    for model in svc_path(X, y, Cs, sample_weight=weights, tol=1e-7):
        assert abs(model.dual_coef_.sum()) < 1e-10 * model.C
        assert violation(model, X, y, weights) <= 1e-7


def test_a_separating_model_is_carried_to_a_larger_C_without_a_step(blobs):
    X, y = blobs(200, 40)
    first, second = svc_path(X, y, [1000, 10_000])
    assert np.abs(first.dual_coef_).max() < 1000
    assert second.n_iter_[0] == 0
