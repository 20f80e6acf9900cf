import pickle
import re

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.covariance import OAS
from sklearn.model_selection import KFold, ShuffleSplit, TimeSeriesSplit

from fastla import PCA, ElasticNet, ElasticNetCV, Lasso, LassoCV, LinearRegression, Ridge, RidgeCV, TruncatedSVD
from fastla import LinearDiscriminantAnalysis as LDA
from tests.distributed.helpers import Counted, assert_same_fit, blocks, both, frame, table, unknown

ONE_PASS = [
    LinearRegression(),
    LinearRegression(fit_intercept=False),
    LinearRegression(positive=True),
    Ridge(3.0),
    Lasso(0.05, tol=1e-12),
    ElasticNet(0.05, tol=1e-12, positive=True),
    LassoCV(alphas=8, tol=1e-12),
    ElasticNetCV(l1_ratio=[0.3, 0.9], alphas=5, cv=7, tol=1e-12, fit_intercept=False),
    RidgeCV([0.1, 30, 1000], cv=4),
    PCA(),
    PCA(3, whiten=True),
    PCA(0.8),
    PCA("mle"),
    TruncatedSVD(3),
    TruncatedSVD(0.7),
    LDA(),
    LDA("lsqr", shrinkage=0.2, priors=[0.2, 0.3, 0.5]),
]
MORE_PASSES = [
    LinearRegression(diagnostics=True),
    LinearRegression(tol=0.3),
    RidgeCV([0.1, 30], store_cv_results=True),
    RidgeCV([0.1, 30], scoring="neg_mean_absolute_error", store_cv_results=True),
    RidgeCV([0.1, 30], scoring="neg_mean_absolute_error", cv=KFold(3, shuffle=True, random_state=0)),
    RidgeCV([0.1, 30], cv=ShuffleSplit(3, train_size=0.5, test_size=0.2, random_state=0)),
    LassoCV(alphas=5, cv=TimeSeriesSplit(3), tol=1e-12),
    LassoCV(alphas=5, cv=[(np.r_[0:200, 10:50, 20], np.r_[299, 200:250])], tol=1e-12),
    LDA("eigen", shrinkage="auto"),
]
KINDS = [LinearRegression(), Lasso(0.05), LassoCV(alphas=3), RidgeCV(), PCA(2), TruncatedSVD(), LDA()]


def problem(rng, model, weighted=False, **shape):
    X, y = table(rng, **shape)
    if isinstance(model, LDA):  # sorted, so that most blocks lack a class
        X, y = X[np.argsort(y)], np.array(["low", "mid", "high"])[np.arange(len(y)) * 3 // len(y)]
    if not weighted or isinstance(model, TruncatedSVD):
        return X, y
    weights = rng.integers(4, size=len(y)).astype(float)
    weights[len(y) // 3] = 0  # a whole block
    return X, y, weights


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("model", ONE_PASS + MORE_PASSES, ids=repr)
def test_the_fit_is_that_in_memory(rng, model, weighted):
    assert_same_fit(*both(model, *problem(rng, model, weighted)))


@pytest.mark.parametrize("model", ONE_PASS, ids=repr)
def test_well_conditioned_data_is_read_once(rng, model):
    X, y = problem(rng, model)
    X = Counted(X)
    clone(model).fit(X.array, y)
    assert X.passes == 1


def test_a_target_that_comes_from_x_shares_its_pass(rng):
    X = Counted(table(rng)[0])
    Ridge().fit(X.array[:, 1:] * 2, X.array[:, 0] + 1)
    assert X.passes == 1


def test_against_numpy(rng):
    X, y = table(rng)
    expected = np.linalg.lstsq(np.c_[X, np.ones(len(X))], y)[0]
    model = LinearRegression().fit(blocks(X), blocks(y))
    assert_allclose(np.r_[model.coef_, model.intercept_], expected, rtol=1e-10)
    assert_allclose(PCA().fit(blocks(X)).explained_variance_, np.linalg.eigvalsh(np.cov(X.T))[::-1], rtol=1e-11)


@pytest.mark.parametrize("spread", [unknown, frame])
@pytest.mark.parametrize("model", KINDS, ids=repr)
def test_blocks_of_unknown_size(rng, model, spread):
    assert_same_fit(*both(model, *problem(rng, model, True), spread=spread), 1e-6)


@pytest.mark.parametrize("model", KINDS, ids=repr)
def test_float32_stays_float32(rng, model):
    X, y = problem(rng, model)
    assert_same_fit(*both(model, X.astype(np.float32), y), 1e-4)


@pytest.mark.parametrize("x_form", [blocks, unknown, frame, lambda X: da.from_array(X, chunks=(70, 3))])
@pytest.mark.parametrize(
    "y_form",
    [list, pd.Series, lambda y: da.from_array(y, 111), lambda y: dd.from_pandas(pd.Series(y), npartitions=2)],
)
def test_x_and_y_may_be_cut_differently(rng, x_form, y_form):
    X, y = table(rng)
    assert_same_fit(Ridge().fit(x_form(X), y_form(y), 2.0), Ridge().fit(X, y, 2.0))


def test_a_shuffled_frame_of_mixed_columns_keeps_its_names_and_rows(rng):
    X, y = table(rng, p=2)
    df = pd.DataFrame({"a": X[:, 0], "b": X[:, 1] > 0, "c": pd.array(rng.integers(5, size=300), "Int64"), "y": y})
    shuffled = dd.from_pandas(df, npartitions=4).shuffle("c")
    assert_same_fit(Ridge().fit(shuffled[["a", "b", "c"]], shuffled.y), Ridge().fit(df[["a", "b", "c"]], y))


@pytest.mark.parametrize("model", [Ridge(), RidgeCV(), LassoCV(alphas=4, tol=1e-12), PCA(3), TruncatedSVD()], ids=repr)
def test_sparse_blocks(rng, model):
    X, y = table(rng)
    X *= rng.random(X.shape) < 0.2
    assert_same_fit(clone(model).fit(blocks(X).map_blocks(sparse.csr_matrix), y), clone(model).fit(X, y))


@pytest.mark.parametrize(
    "model",
    [LinearRegression(), Ridge([1, 9]), Lasso(0.1, tol=1e-12), RidgeCV(alpha_per_target=True), RidgeCV(cv=3)],
    ids=repr,
)
def test_several_targets(rng, model):
    X, y = table(rng)
    assert_same_fit(*both(model, X, np.c_[y, X[:, 1] + rng.normal(size=300)], spread=frame))


@pytest.mark.parametrize(
    "model",
    [LinearRegression(), Ridge(), RidgeCV(), RidgeCV(gcv_mode="svd"), Lasso(0.1, tol=1e-13), PCA(5), TruncatedSVD()],
    ids=repr,
)
def test_more_columns_than_rows(rng, model):
    assert_same_fit(*both(model, *table(rng, 20, 30)), 1e-7)


def test_leave_one_out_with_a_row_of_full_leverage(rng):
    X, y = table(rng)
    X[:, 0], X[250, 0] = 0, 1e7
    assert_same_fit(*both(RidgeCV(store_cv_results=True), X, y, rng.random(300)), 1e-7)


@pytest.mark.parametrize("model", [LinearRegression(), PCA(), TruncatedSVD(7)], ids=repr)
def test_small_directions_take_a_pass_by_qr(rng, model):
    u, v = np.linalg.qr(rng.normal(size=(300, 7)))[0], np.linalg.qr(rng.normal(size=(7, 7)))[0]
    X = (u * np.geomspace(1, 1e-8, 7)) @ v
    y, counted = X.sum(axis=1), Counted(X)
    found = clone(model).fit(counted.array, y)
    if isinstance(model, LinearRegression):
        assert_allclose(found.coef_, clone(model).fit(X, y).coef_, rtol=1e-12)
        assert 3 <= counted.passes <= 5  # and corrections
    else:
        expected = np.linalg.svd(X - X.mean(axis=0) * isinstance(model, PCA), compute_uv=False)
        assert_allclose(found.singular_values_, expected, rtol=1e-6)
        assert counted.passes == 2


def test_dependent_columns_take_two_passes(rng, dtype):
    X, y = table(rng)
    X = np.c_[X, np.eye(3)[rng.integers(3, size=300)], np.full(300, 0.1)].astype(dtype)
    counted = Counted(X)
    assert_same_fit(LinearRegression().fit(counted.array, y), LinearRegression().fit(X, y), 1e-5)
    assert counted.passes == 2


@pytest.mark.parametrize("model", [LinearRegression(), Ridge(), PCA(3), LDA()], ids=repr)
def test_far_from_the_origin(rng, model):
    X, y = problem(rng, model)
    assert_same_fit(*both(model, X + 1e9, y), 1e-6)


@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_squares_beyond_float64(rng, scale):
    X, y = table(rng)
    found = LinearRegression().fit(blocks(X * scale), y)
    assert_allclose(found.coef_ * scale, LinearRegression().fit(X, y).coef_, rtol=1e-9)
    if scale < 1:
        assert_allclose(PCA().fit(blocks(X * scale)).singular_values_ / scale, PCA().fit(X).singular_values_)


def test_a_constant_array():
    assert_array_equal(PCA(2).fit(da.full((20, 3), 0.1, chunks=7)).explained_variance_ratio_, 0)


@pytest.mark.parametrize("name", ["Filip", "Longley", "Pontius", "NoInt1", *(f"Wampler{i}" for i in range(1, 6))])
def test_nist_certified_values(data_folder, name):
    lines = (data_folder / "nist_strd" / f"{name}.dat").read_text().splitlines()
    coef = np.array([line.split()[1] for line in lines[:60] if re.match(r"\s*B\d+ ", line)], float)
    data, intercept = np.loadtxt(lines[60:]), not name.startswith("NoInt")
    X = data[:, 1:] if data.shape[1] > 2 else data[:, 1:] ** np.arange(1, len(coef) + 1 - intercept)
    model = LinearRegression(fit_intercept=intercept).fit(blocks(X), data[:, 0])
    assert_allclose(np.r_[model.intercept_, model.coef_][-len(coef) :], coef, rtol=1e-7)


@pytest.mark.parametrize("model", [Ridge(), PCA(3), LDA(), LDA("lsqr", priors=[0.2, 0.3, 0.5])], ids=repr)
def test_partial_fit_goes_on_from_a_fit_and_takes_blocks(rng, model):
    X, y = problem(rng, model)
    found = pickle.loads(pickle.dumps(clone(model).fit(blocks(X[::3]), y[::3])))
    found.partial_fit(X[1::3], y[1::3]).partial_fit(blocks(X[2::3]), blocks(y[2::3]))
    assert_same_fit(found, clone(model).fit(X, y))


@pytest.mark.parametrize("model", KINDS, ids=repr)
def test_bad_input_is_named_and_leaves_the_earlier_fit(rng, model):
    X, y = problem(rng, model)
    found, expected = both(model, X, y)
    holed = X.copy()
    holed[200, 1] = np.nan
    cases = [
        ("X contains NaN", blocks(holed), y),
        ("at least one row|n_samples=0", unknown(X)[unknown(X)[:, 0] > 99], unknown(y)[unknown(X)[:, 0] > 99]),
        ("2-D", blocks(X[:, 0]), y),
        ("Dask array or data frame", blocks(X).to_delayed()[0, 0], y),
    ]
    if not isinstance(model, PCA | TruncatedSVD):
        cases += [("y must have one row for each", blocks(X), y[1:]), ("requires y", blocks(X), None)]
        cases += [("same blocks", frame(X), dd.from_pandas(pd.Series(y), npartitions=5))]
    if not isinstance(model, TruncatedSVD):
        cases += [("all are zero", blocks(X), y, np.zeros(300)), ("negative", blocks(X), y, -np.ones(300))]
    for message, *arguments in cases:
        with pytest.raises(ValueError, match=message):
            found.fit(*arguments)
    assert_same_fit(found, expected, 1e-6)


def test_other_refusals(rng):
    X, y = problem(rng, LDA())
    with pytest.raises(ValueError, match="covariance_estimator"):
        LDA(covariance_estimator=OAS()).fit(blocks(X), y)
    with pytest.raises(ValueError, match="sample_weight zero"):
        LassoCV(cv=3).fit(blocks(X), X[:, 0], np.arange(300) >= 100)
    with pytest.raises(ValueError, match="n_splits=301"):
        RidgeCV(cv=301).fit(blocks(X), X[:, 0])


@pytest.mark.parametrize("model", KINDS, ids=repr)
def test_a_width_beyond_memory_is_refused_before_any_block_is_read(model):
    X = da.zeros((10, 10**6), chunks=(5, -1)).map_blocks(lambda block: pytest.fail("read"), meta=np.empty((0, 0)))
    with pytest.raises(MemoryError, match=r"needs [\d,]+ bytes"):
        clone(model).fit(X, np.arange(10) % 2)
