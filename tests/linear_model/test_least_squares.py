import pickle
import re
import tracemalloc

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from sklearn import linear_model as reference
from sklearn.exceptions import ConvergenceWarning

from fastla import linear_model
from fastla.linear_model import LinearRegression, Ridge


def exact(X, y, alpha=0.0, w=None, intercept=True):
    """Ridge as least squares on data augmented with sqrt(alpha) I, by NumPy's SVD."""
    X, w = X.astype(float), np.ones(len(X)) if w is None else w
    x_mean, y_mean = (np.average(v, axis=0, weights=w) * intercept for v in (X, y))
    a = np.vstack([(X - x_mean) * np.sqrt(w)[:, None], np.sqrt(alpha) * np.eye(X.shape[1])])
    b = np.concatenate([((y - y_mean).T * np.sqrt(w)).T, np.zeros((X.shape[1], *y.shape[1:]))])
    coef = np.linalg.lstsq(a, b, rcond=1e-12)[0]
    return coef.T, y_mean - x_mean @ coef


def check(model, expected, tolerance=1e-10):
    size = np.abs(expected[0]).max() + np.abs(expected[1]).max()
    assert_allclose(model.coef_, expected[0], rtol=0, atol=tolerance * size)
    assert_allclose(model.intercept_, expected[1], rtol=0, atol=tolerance * size)


def model_for(alpha, **params):
    return Ridge(alpha, **params) if alpha else LinearRegression(**params)


def in_chunks(model, X, y, w, cuts):
    for rows in np.split(np.arange(len(y)), cuts):
        model = pickle.loads(pickle.dumps(model.partial_fit(X[rows], y[rows], None if w is None else w[rows])))
    return model


@given(st.integers(1, 60), st.integers(1, 40), st.sampled_from([0, 1e-3, 10]), st.integers(0, 2**32))
def test_any_shape_matches_the_svd(n, p, alpha, seed):
    rng = np.random.default_rng(seed)
    intercept, weighted, stored_sparse = (bool(flag) for flag in rng.integers(2, size=3))
    X, y = rng.normal(size=(n, p)) + 1, rng.normal(size=(n, *[(), (2,), (5,)][seed % 3]))
    w = np.r_[1, rng.integers(3, size=n - 1)] / 2 if weighted else None
    given = sparse.csr_array(X) if stored_sparse else X
    expected = exact(X, y, alpha, w, intercept)
    check(model_for(alpha, fit_intercept=intercept).fit(given, y, w), expected)
    cuts = np.flatnonzero(rng.random(n) < 0.2)
    check(in_chunks(model_for(alpha, fit_intercept=intercept), given, y, w, cuts[cuts > 0]), expected)


@pytest.mark.parametrize("alpha", [0, 3])
@pytest.mark.parametrize("order", "CF")
def test_float32_products_only_steer(rng, dtype, alpha, order):
    X = np.asarray(rng.normal(size=(2001, 163)) @ (np.eye(163) + 0.2) + 5, dtype, order=order)
    y = X @ rng.normal(size=163) + rng.normal(size=2001)
    model = model_for(alpha).fit(X, y)
    assert model.coef_.dtype == model.predict(X).dtype == dtype
    check(model, exact(X, y, alpha), max(1e-11, np.finfo(dtype).eps))
    assert Ridge(alpha).fit(X, y).solver_ == "cholesky"


def test_float32_products_only_steer_the_dual(rng, dtype):
    X, y = (rng.normal(size=(210, 450)) + 5).astype(dtype), rng.normal(size=210)
    check(Ridge(3).fit(X, y), exact(X, y, 3), max(1e-12, np.finfo(dtype).eps))


def test_residuals_are_orthogonal_to_the_columns(rng):
    X, y, w = rng.normal(size=(500, 20)).cumsum(axis=1), rng.normal(size=500), rng.random(500)
    r = w * (y - LinearRegression().fit(X, y, w).predict(X))
    assert np.abs(r @ np.c_[X, np.ones(500)]).max() < 1e-11


def test_attributes_match_scikit_learn(rng):
    for shape in (40, 5), (8, 20):
        X, y = rng.normal(size=shape), rng.normal(size=(shape[0], 1))
        ours, theirs = LinearRegression().fit(X, y), reference.LinearRegression().fit(X, y)
        assert ours.rank_ == theirs.rank_
        assert_allclose(ours.singular_, theirs.singular_, atol=1e-12)
        assert_allclose(ours.predict(X), theirs.predict(X), strict=True)
        assert_allclose(Ridge().fit(X, y).predict(X), reference.Ridge().fit(X, y).predict(X), strict=True)
        ours, theirs = LinearRegression(tol=0.7).fit(X, y), reference.LinearRegression(tol=0.7).fit(X, y)
        assert_allclose(ours.coef_, theirs.coef_)
        assert ours.rank_ == theirs.rank_ < 8


@pytest.mark.parametrize(
    "name", [*["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"], *(f"Wampler{i}" for i in range(1, 6))]
)
def test_nist_certified_values(data_folder, name):
    lines = (data_folder / "nist_strd" / f"{name}.dat").read_text().splitlines()
    coef, stderr = np.array([line.split()[1:] for line in lines[:60] if re.match(r"\s*B\d+ ", line)], float).T
    table, intercept = np.loadtxt(lines[60:]), not name.startswith("NoInt")
    X = table[:, 1:] if table.shape[1] > 2 else table[:, 1:] ** np.arange(1, len(coef) + 1 - intercept)
    for diagnostics in (False, True):
        model = LinearRegression(fit_intercept=intercept, diagnostics=diagnostics).fit(X, table[:, 0])
        assert_allclose(
            np.r_[model.intercept_, model.coef_][-len(coef) :], coef, rtol=1e-7 if name == "Filip" else 1e-11
        )
    assert_allclose(np.r_[model.intercept_stderr_, model.coef_stderr_][-len(coef) :], stderr, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(("degree", "alpha"), [(6, 0), (12, 0), (12, 1e-12)])
@pytest.mark.parametrize("store", [np.asarray, np.asfortranarray, sparse.csr_array])
def test_ill_conditioned_fits_have_their_last_digits(rng, degree, alpha, store):
    X, y, w = np.linspace(0.2, 1.5, 45)[:, None] ** np.arange(1, degree + 1), rng.normal(size=45), rng.random(45)
    with mpmath.workdps(80):
        a, W = mpmath.matrix(np.c_[X, np.ones(45)].tolist()), mpmath.diag(w.tolist())
        expected = mpmath.lu_solve(
            a.T * W * a + mpmath.diag([alpha] * degree + [0]), a.T * W * mpmath.matrix(y.tolist())
        )
    model = model_for(alpha).fit(store(X), y, w)
    assert_allclose(np.r_[model.coef_, model.intercept_], [float(v) for v in expected], rtol=1e-13)


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_far_from_the_origin(rng, dtype, store):
    offset = 1e4 if dtype == np.float32 else 1e9
    X = (rng.normal(size=(500, 2)) + offset).astype(dtype)
    y = (X.astype(float) - offset) @ [1, 2]
    assert_allclose(LinearRegression().fit(store(X), y).coef_, [1, 2], rtol=1e-6)
    assert_allclose(in_chunks(LinearRegression(), store(X), y, None, [1, 100]).coef_, [1, 2], rtol=1e-6)
    # The third column is the sum of the others up to rounding, which must not be fitted.
    model = LinearRegression().fit(store(np.c_[X, X.sum(axis=1)]), y + rng.normal(size=500) / 100)
    assert model.rank_ == 2
    assert_allclose(model.coef_, [0, 1, 1], atol=0.01)


@pytest.mark.parametrize("scale", [1e7, 1e-30, 1e200, 1e-200])
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_uneven_scales(rng, scale, store):
    X = rng.normal(size=(500, 2))
    assert_allclose(LinearRegression().fit(store(X * [1, scale]), X.sum(axis=1)).coef_, [1, 1 / scale], rtol=1e-12)
    assert_allclose(LinearRegression().fit(store(X * scale), X.sum(axis=1) * scale).coef_, [1, 1], rtol=1e-12)


@pytest.mark.parametrize("alpha", [0, 1])
def test_wide_with_one_huge_column(rng, alpha):
    X, y = rng.normal(size=(8, 300)) * np.r_[1, 1e9, np.ones(298)], rng.normal(size=8)
    with mpmath.workdps(60):
        z = mpmath.matrix(X.tolist())
        expected = z.T * mpmath.lu_solve(z * z.T + alpha * mpmath.eye(8), mpmath.matrix(y.tolist()))
    assert_allclose(model_for(alpha, fit_intercept=False).fit(X, y).coef_, [float(v) for v in expected], rtol=1e-8)


def test_dependent_columns_get_the_minimum_norm(rng, dtype):
    levels = np.eye(4)[rng.integers(4, size=3000)]
    z, y = rng.normal(size=(3000, 2)), rng.normal(size=3000)
    X = np.c_[(levels - levels.mean(axis=0)) / levels.std(axis=0), z, 3 * z[:, 0], np.full(3000, 0.1)]
    coef, intercept = exact(X, y)
    scales = np.r_[np.ones(4), 1e7, 1e-7, 1e7, 1]
    given = (X * scales).astype(dtype)
    resumed = LinearRegression().fit(given[:1000], y[:1000]).partial_fit(given[1000:], y[1000:])
    for model in LinearRegression().fit(given, y), in_chunks(LinearRegression(), given, y, None, [2, 500]), resumed:
        assert model.rank_ == 5
        assert model.coef_[-1] == 0
        assert_allclose(
            np.r_[model.coef_ * scales, model.intercept_], np.r_[coef, intercept], atol=1e3 * np.finfo(dtype).eps
        )


def test_nearly_dependent_columns_are_kept(rng):
    X = rng.normal(size=(200, 1)) + 1e-9 * rng.normal(size=(200, 2))
    assert_allclose(LinearRegression().fit(X, X[:, 0] - X[:, 1]).coef_, [1, -1], rtol=1e-12)


@pytest.mark.parametrize("shape", [(3000, 600), (600, 3000)])
@pytest.mark.parametrize("alpha", [0, 1])
def test_large_sparse(rng, shape, alpha):
    X = sparse.random_array(shape, density=0.01, rng=rng, format="lil")
    X[:, 0] = rng.normal(size=(shape[0], 1)) + 1e6
    y, w = rng.normal(size=shape[0]), rng.random(shape[0]) + 1
    model = model_for(alpha, tol=1e-10, **({"max_iter": 100_000} if alpha else {})).fit(X, y, w)
    assert_allclose(model.coef_, model_for(alpha).fit(X.toarray(), y, w).coef_, atol=1e-6)


def test_conjugate_gradient_warns_when_cut_short(rng):
    X, y = sparse.random_array((3000, 2000), density=0.005, rng=rng), rng.normal(size=3000)
    model = Ridge().fit(X, y)
    assert model.solver_ == "cg"
    assert_allclose(model.coef_, Ridge(solver="cholesky").fit(X, y).coef_, atol=1e-5)
    with pytest.raises(ValueError, match="keeps no summary"):
        model.partial_fit(X, y)
    with pytest.warns(ConvergenceWarning, match="relative gradient"):
        Ridge(max_iter=2).fit(X, y)


@pytest.mark.parametrize(("shape", "alpha"), [((60, 9), 0), ((60, 9), 5), ((200, 70), 0), ((30, 1100), 5)])
def test_positive(rng, shape, alpha):
    X, y = rng.normal(size=shape), rng.normal(size=shape[0])
    a = np.vstack([X - X.mean(axis=0), np.sqrt(alpha) * np.eye(shape[1])])
    expected = optimize.nnls(a, np.r_[y - y.mean(), np.zeros(shape[1])])[0]
    for stored in X, sparse.csr_array(X):
        model = model_for(alpha, positive=True, tol=1e-7).fit(stored, y)
        assert_allclose(model.coef_, expected, atol=1e-5)
        assert abs(model.predict(X).mean() - y.mean()) < 1e-12


@pytest.mark.parametrize("shape", [(50, 6), (6, 50)])
def test_a_penalty_and_degrees_of_freedom_for_each_target(rng, shape):
    X, y, alphas = rng.normal(size=shape), rng.normal(size=(shape[0], 3)), np.array([9, 0.5, 9])
    model, s = Ridge(alphas).fit(X, y), np.linalg.svdvals(X - X.mean(axis=0))
    assert_allclose(model.coef_, reference.Ridge(alphas).fit(X, y).coef_)
    assert_allclose(model.effective_dof_, (s**2 / (s**2 + alphas[:, None])).sum(axis=1))


def test_diagnostics(rng):
    X, y, w = rng.normal(size=(40, 3)) + 2, rng.normal(size=40), rng.random(40)
    a = np.c_[X, np.ones(40)] * np.sqrt(w)[:, None]
    covariance = np.linalg.inv(a.T @ a)
    sigma = np.sqrt(np.linalg.lstsq(a, y * np.sqrt(w))[1][0] / 36)
    errors, leverages = sigma * np.sqrt(covariance.diagonal()), np.diag(a @ covariance @ a.T)
    for model in (
        LinearRegression(diagnostics=True).fit(X, y, w),
        in_chunks(LinearRegression(diagnostics=True), X, y, w, [25]),
    ):
        assert_allclose(np.r_[model.coef_stderr_, model.intercept_stderr_, model.residual_std_], np.r_[errors, sigma])
        assert_allclose(model.leverages_[-15:], leverages[-15:])
    model = LinearRegression(diagnostics=True).fit(X[:, [0, 1, 2, 2]], y, w)
    assert_allclose(np.r_[model.coef_stderr_, model.intercept_stderr_], [*errors[:2], np.nan, np.nan, errors[3]])
    assert_allclose(model.leverages_, leverages)


def test_a_bad_chunk_leaves_the_stream_intact(rng):
    X, y = rng.normal(size=(40, 3)), rng.normal(size=40)
    model = Ridge().partial_fit(X[:20], y[:20])
    for bad_X, bad_y, message in (X * np.nan, y, "NaN"), (X, np.c_[y, y], "2 targets"), (X[:, :2], y, "2 features"):
        with pytest.raises(ValueError, match=message):
            model.partial_fit(bad_X, bad_y)
    check(model.partial_fit(X[20:], y[20:]), exact(X, y, 1))
    assert_array_equal(model.fit(X[:9], y[:9]).coef_, Ridge().fit(X[:9], y[:9]).coef_)


@pytest.mark.process
@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "RidgeCV", "Lasso", "LassoCV", "LogisticRegression"])
def test_a_tall_fit_makes_no_copy(rng, name):
    X, y, model = rng.random((60_000, 200)), rng.integers(2, size=60_000), getattr(linear_model, name)()
    model.fit(X[:3000], y[:3000])
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4
