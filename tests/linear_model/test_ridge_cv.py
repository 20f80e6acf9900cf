import mpmath
import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import linear_model as reference
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit

from fastla.linear_model import Ridge, RidgeCV

ALPHAS = [1e-3, 1.0, 30.0]
SCORING = "neg_mean_absolute_error"


def left_out(X, y, w, alphas, intercept=True):
    """The predictions of fits that really lack one row."""
    fits = [
        [Ridge(a, fit_intercept=intercept).fit(X, y, w * (np.arange(len(y)) != i)) for a in alphas]
        for i in range(len(y))
    ]
    return np.array([[model.predict(X[[i]])[0] for model in row] for i, row in enumerate(fits)])


@pytest.mark.parametrize("shape", [(30, 5), (12, 11), (12, 30)])
@pytest.mark.parametrize("intercept", [True, False])
def test_leave_one_out_is_exact(rng, shape, intercept):
    X, y, w = rng.normal(size=shape) + 3, rng.normal(size=shape[0]), rng.random(shape[0])
    w[4] = 0
    expected = left_out(X, y, w, ALPHAS, intercept)
    for given, mode in (X, None), (X, "svd"), (sparse.csr_array(X), None), (sparse.csr_array(X), "svd"):
        model = RidgeCV(ALPHAS, fit_intercept=intercept, scoring=SCORING, gcv_mode=mode, store_cv_results=True)
        assert_allclose(model.fit(given, y, w).cv_results_, expected, atol=1e-8)


@pytest.mark.parametrize("shape", [(30, 4), (10, 30)])
@pytest.mark.parametrize("trouble", ["scale", "offset", "outlier"])
def test_leave_one_out_on_hard_data(rng, shape, trouble):
    X, y = rng.normal(size=shape), rng.normal(size=shape[0])
    X[: 1 if trouble == "outlier" else None, 1] *= 1 if trouble == "offset" else 1e8
    X += 1e7 * (trouble == "offset")
    model = RidgeCV(ALPHAS, scoring=SCORING, store_cv_results=True).fit(X, y)
    assert_allclose(model.cv_results_, left_out(X, y, np.ones(len(y)), ALPHAS), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", [(30, 4), (12, 11), (10, 20)])
@pytest.mark.parametrize("size", [1e7, 1e13])
def test_a_huge_row_costs_only_the_digits_that_it_hides(rng, shape, size):
    X = rng.normal(size=shape)
    y = X.sum(axis=1) + rng.normal(size=shape[0])
    X[3] *= size
    with mpmath.workdps(80):
        Z, Y = mpmath.matrix(np.c_[X, np.ones(len(y))].tolist()), mpmath.matrix(y.tolist())
        hat = Z * (Z.T * Z + mpmath.diag([1] * shape[1] + [0])) ** -1 * Z.T
        expected = [float(abs(r) / (1 - hat[i, i])) for i, r in enumerate(Y - hat * Y)]
    errors = np.sqrt(RidgeCV([1.0], store_cv_results=True).fit(X, y).cv_results_[:, 0])
    assert_allclose(errors, expected, rtol=1e-14 * size, atol=1e-14 * size)


@pytest.mark.parametrize("shape", [(60, 8), (20, 50)])
@pytest.mark.parametrize(
    "params",
    [
        {"store_cv_results": True},
        {"alpha_per_target": True},
        {"alpha_per_target": True, "scoring": "r2"},
        {"scoring": "r2"},
        {"cv": 3},
        {"cv": TimeSeriesSplit(3), "scoring": SCORING},
        {"cv": ShuffleSplit(4, train_size=0.5, test_size=0.2, random_state=0)},
    ],
)
def test_matches_scikit_learn(rng, shape, params):
    X, w = rng.normal(size=shape), rng.random(shape[0])
    y = X @ rng.normal(size=(shape[1], 2)) + rng.normal(size=(shape[0], 2)) * [0.01, 9]
    ours, theirs = RidgeCV(ALPHAS, **params).fit(X, y, w), reference.RidgeCV(ALPHAS, **params).fit(X, y, w)
    for name in {"alpha_", "best_score_", "coef_", "intercept_", "cv_results_"} & set(vars(theirs)):
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-6, atol=1e-10)
    assert_allclose(ours.effective_dof_, Ridge(ours.alpha_).fit(X, y, w).effective_dof_)


def test_groups_reach_the_splitter(rng):
    X, y, groups = rng.normal(size=(30, 3)), rng.normal(size=30), np.arange(30) // 10
    with sklearn.config_context(enable_metadata_routing=True):
        model = RidgeCV(cv=GroupKFold(3)).fit(X, y, groups=groups)
    assert model.best_score_ == pytest.approx(RidgeCV(cv=KFold(3)).fit(X, y).best_score_)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"alphas": [0, 1]}, "positive"),
        ({"alphas": [-1]}, "alphas must not be negative"),
        ({"cv": 2, "store_cv_results": True}, "incompatible"),
        ({"cv": [([0, 1, 99], [2])]}, "does not index"),
        ({"cv": []}, "no splits"),
    ],
)
def test_bad_parameters(rng, params, message):
    with pytest.raises(ValueError, match=message):
        RidgeCV(**params).fit(rng.normal(size=(10, 2)), np.arange(10))
