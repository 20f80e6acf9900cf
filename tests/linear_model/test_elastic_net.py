import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import linear_model as reference
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import ShuffleSplit, TimeSeriesSplit

from fastla.linear_model import ElasticNet, ElasticNetCV, Lasso, LassoCV, LinearRegression, enet_path, lasso_path


def problem(rng, n, p, density=1.0):
    X = rng.normal(size=(n, p)) + 0.7 * rng.normal(size=(n, 1)) + 0.5
    X *= rng.random((n, p)) < density
    return X, X[:, :5].sum(axis=1) + rng.normal(size=n) + 2


def objective(model, X, y):
    b = model.coef_
    penalty = model.l1_ratio * np.abs(b).sum() + (1 - model.l1_ratio) * b @ b / 2
    return np.mean((y - model.predict(X)) ** 2) / 2 + model.alpha * penalty


def assert_optimal(model, X, y, w=None, tolerance=1e-6):
    """The Karush-Kuhn-Tucker conditions."""
    w = np.ones(len(y)) if w is None else w
    r, b = w * (y - X @ model.coef_ - model.intercept_) / w.sum(), model.coef_
    alpha = model.alpha * (1 if model.penalty_weights is None else model.penalty_weights)
    slope, l1 = r @ X - alpha * (1 - model.l1_ratio) * b, alpha * model.l1_ratio
    violation = np.where(b != 0, np.abs(slope - l1 * np.sign(b)), (slope if model.positive else np.abs(slope)) - l1)
    assert violation.max() < tolerance
    assert not model.fit_intercept or abs(r.sum()) < tolerance
    assert not model.positive or b.min() >= 0


@given(st.integers(1, 70), st.integers(1, 90), st.sampled_from([0, 0.5, 1, 1]), st.integers(0, 2**32))
def test_any_problem_reaches_its_optimum(n, p, l1_ratio, seed):
    rng = np.random.default_rng(seed)
    intercept, positive, weighted, stored_sparse, uneven = (bool(flag) for flag in rng.integers(2, size=5))
    X, y = problem(rng, n, p, 0.3 if stored_sparse else 1)
    X[:, -1] = X[:, 0]
    w = np.r_[1.0, rng.integers(3, size=n - 1)] if weighted else None
    model = ElasticNet(
        10 ** rng.uniform(-4, 0), l1_ratio=l1_ratio, fit_intercept=intercept, positive=positive, tol=1e-14
    )
    model.set_params(penalty_weights=rng.integers(8, size=p) / 4 if uneven else None)
    assert_optimal(model.fit(sparse.csc_array(X) if stored_sparse else X, y, w), X, y, w)


@pytest.mark.parametrize(
    ("shape", "density", "l1_ratio", "alpha"),
    [((700, 520), 1, 1, 0.01), ((700, 520), 1, 1, 0.3), ((40, 1500), 1, 0.01, 0.1), ((800, 2000), 0.01, 1, 1e-3)],
)
def test_each_way_to_run_an_epoch(rng, shape, density, l1_ratio, alpha):
    X, y = problem(rng, *shape, density)
    model = ElasticNet(alpha, l1_ratio=l1_ratio, tol=1e-13).fit(X if density == 1 else sparse.csr_array(X), y)
    assert_optimal(model, X, y)
    rough = ElasticNet(alpha, l1_ratio=l1_ratio, tol=0.01).fit(X if density == 1 else sparse.csr_array(X), y)
    assert objective(rough, X, y) - objective(model, X, y) - 1e-12 <= rough.dual_gap_ <= 0.01 * y.var()


@pytest.mark.parametrize("shape", [(60, 10), (30, 80)])
def test_matches_scikit_learn(rng, dtype, shape):
    X, y = problem(rng, *shape)
    X, y, w = X.astype(dtype), np.c_[y, y[::-1]], rng.random(len(y))
    ours, theirs = Lasso(0.1).fit(X, y, w), reference.Lasso(0.1, tol=1e-12, max_iter=10**5).fit(X.astype(float), y, w)
    assert ours.coef_.dtype == dtype
    assert_allclose(ours.sparse_coef_.toarray(), theirs.coef_, atol=1e-5)
    assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-4)


@pytest.mark.parametrize("shape", [(60, 10), (30, 80)])
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_origin_and_scale_change_nothing(rng, shape, store):
    X, y = problem(rng, *shape)
    expected = Lasso(0.05).fit(X, y).coef_
    assert_allclose(Lasso(0.05).fit(store(X + 1e9), y + 1e9).coef_, expected, atol=1e-4)
    for scale in 1e-20, 1e20:
        assert_allclose(Lasso(0.05 * scale**2).fit(store(X * scale), y * scale).coef_, expected, atol=1e-9)
    scales = np.r_[1e7, np.ones(shape[1] - 1)]
    assert_allclose(Lasso(0.05, penalty_weights=scales).fit(store(X * scales), y).coef_ * scales, expected, atol=1e-9)


@pytest.mark.parametrize("alpha", [0, 1e-30, 1e-12])
def test_no_penalty_is_least_squares(rng, alpha):
    X, y = problem(rng, 50, 8)
    X[:, 3] = 0.1
    assert_allclose(Lasso(alpha).fit(X, y).coef_, LinearRegression().fit(X, y).coef_, atol=1e-9)
    assert not Lasso(alpha).fit(X, np.full(50, 0.1)).coef_.any()


def test_nearly_collinear_columns_converge(rng):
    X = rng.normal(size=(80, 1)) + 1e-3 * rng.normal(size=(80, 200))
    y = 1e3 * (X[:, 0] - X[:, 1]) + rng.normal(size=80)
    assert_optimal(Lasso(1e-6).fit(X, y), X, y, tolerance=1e-8)


def test_running_out_of_epochs_warns_with_the_gap(rng):
    X, y = problem(rng, 100, 400)
    with pytest.warns(ConvergenceWarning, match="duality gap is") as caught:
        model = Lasso(1e-3, max_iter=1, warm_start=True).fit(X, y)
    assert f"{model.dual_gap_:.3g}" in str(caught[0].message)
    epochs = model.set_params(max_iter=1000).fit(X, y).n_iter_
    assert model.fit(X, y).n_iter_ < epochs / 2
    with pytest.raises(ValueError, match="warm_start"):
        model.fit(X[:, :3], y)


def test_precompute(rng):
    X, y = problem(rng, 20, 30)
    X -= X.mean(axis=0)
    for precompute in True, X.T @ X:
        assert_allclose(Lasso(0.1, precompute=precompute).fit(X, y).coef_, Lasso(0.1).fit(X, y).coef_, atol=1e-9)
    given = lasso_path(X, y, alphas=4, precompute=X.T @ X, Xy=X.T @ y, coef_init=np.ones(30))
    assert_allclose(given[1], lasso_path(X, y, alphas=4)[1], atol=1e-8)
    with pytest.raises(ValueError, match="not the Gram matrix"):
        Lasso(precompute=X.T @ X + 1).fit(X, y)


@pytest.mark.parametrize("rescaled", [False, True])
def test_precompute_with_weights(rng, rescaled):
    (X, y), w = problem(rng, 40, 6), rng.uniform(1, 5, 40)
    Z = X - np.average(X, axis=0, weights=w)
    model = Lasso(0.1, precompute=Z.T * (w / w.mean() if rescaled else w) @ Z)
    assert_allclose(model.fit(X, y, w).coef_, Lasso(0.1).fit(X, y, w).coef_, atol=1e-9)


@pytest.mark.parametrize("shape", [(60, 10), (30, 80)])
@pytest.mark.parametrize("params", [{"l1_ratio": 1}, {"l1_ratio": 0.3, "positive": True}])
def test_paths_match_scikit_learn(rng, shape, params):
    X, y = problem(rng, *shape)
    theirs = reference.enet_path(X, y, alphas=20, eps=0.01, tol=1e-12, max_iter=10**6, **params)
    for stored in X, sparse.csr_array(X):
        alphas, coefs, gaps, epochs = enet_path(stored, y, alphas=20, eps=0.01, tol=1e-12, return_n_iter=True, **params)
        assert_allclose(alphas, theirs[0])
        assert_allclose(coefs, theirs[1], atol=1e-5)
        assert gaps.max() <= 1e-12 * np.mean(y**2) and len(epochs) == 20


def test_a_path_above_the_largest_alpha_is_zero(rng):
    assert not lasso_path(*problem(rng, 5, 30), alphas=np.linspace(900, 1000, 12))[1].any()


def test_a_long_path_is_optimal_at_every_point(rng):
    X, y = problem(rng, 70, 600)
    alphas, coefs, _ = lasso_path(X, y, eps=0.003, tol=1e-10)
    slopes = X.T @ (y[:, None] - X @ coefs) / 70 / alphas
    assert np.abs(slopes).max() < 1 + 1e-6
    assert_allclose(slopes[coefs != 0], np.sign(coefs[coefs != 0]), atol=1e-6)


def test_a_path_starts_where_only_unpenalised_features_are_in(rng):
    X, y = problem(rng, 30, 50)
    coefs = lasso_path(X, y, penalty_weights=np.r_[0, 0, np.ones(48)])[1]
    assert_allclose(coefs[:, 0], np.r_[np.linalg.lstsq(X[:, :2], y)[0], np.zeros(48)], atol=1e-12)
    assert coefs[2:, 1].any()


@pytest.mark.parametrize("shape", [(90, 6), (40, 60)])
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("cv", [TimeSeriesSplit(3), ShuffleSplit(3, train_size=0.5, test_size=0.2, random_state=0)])
def test_each_fold_is_fitted_as_if_alone(rng, shape, store, cv):
    X, y = problem(rng, *shape, 0.7)
    X[-1, 0] = 1e9
    w, alphas = rng.random(len(y)), [0.5, 0.1, 0.02]
    model = LassoCV(alphas=alphas, cv=cv, tol=1e-12).fit(store(X), y, w)
    for errors, (train, test) in zip(model.mse_path_.T, cv.split(X), strict=True):
        fits = [Lasso(alpha, tol=1e-12).fit(X[train], y[train], w[train]) for alpha in alphas]
        expected = [np.average((f.predict(X[test]) - y[test]) ** 2, weights=w[test]) for f in fits]
        assert_allclose(errors, expected, rtol=1e-5)


@pytest.mark.parametrize("shape", [(90, 6), (40, 60)])
def test_cross_validation_matches_scikit_learn(rng, shape):
    X, y = problem(rng, *shape)
    w, params = rng.random(len(y)), {"l1_ratio": [0.4, 1], "alphas": 8, "eps": 0.02, "tol": 1e-11, "max_iter": 10**5}
    ours, theirs = ElasticNetCV(**params).fit(X, y, w), reference.ElasticNetCV(**params).fit(X, y, w)
    for name in "alphas_", "mse_path_", "alpha_", "l1_ratio_", "coef_", "intercept_":
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-6)


@pytest.mark.parametrize("weights", [[1, 1], [1, -1, 1], [1, np.nan, 1]])
def test_bad_penalty_weights(rng, weights):
    with pytest.raises(ValueError, match="penalty_weights"):
        Lasso(penalty_weights=weights).fit(*problem(rng, 10, 3))
