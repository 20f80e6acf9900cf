"""`partial_fit` with many features, and with one row at a time."""

from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastla.linear_model import LinearRegression, Ridge


@pytest.mark.parametrize("n", [1, 30, 61, 300])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("alphas", [(2.0, 2.0), (1e-9, 3.0)])
def test_ridge_equals_the_svd_solution(rng, n, intercept, alphas):
    X, Y = rng.normal(size=(n, 60)) + 3, rng.normal(size=(n, 2))
    model = Ridge(np.array(alphas), fit_intercept=intercept)
    for rows in np.array_split(np.arange(n), min(n, 3)):
        model.partial_fit(X[rows], Y[rows])
    u, s, vt = np.linalg.svd(X - X.mean(axis=0) * intercept, full_matrices=False)
    s[s < 1e-10] = 0
    gains = s / (s * s + np.array(alphas)[:, None])
    assert_allclose(model.coef_, (Y - Y.mean(axis=0) * intercept).T @ u * gains @ vt, atol=1e-9)
    assert_allclose(model.intercept_, (Y - X @ model.coef_.T).mean(axis=0) * intercept, atol=1e-9)
    assert_allclose(model.effective_dof_, gains @ s, atol=1e-6)


@pytest.mark.parametrize("place", [0, 20, 59])
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("dependent", [False, True])
def test_float32_rows_beside_a_huge_one(rng, place, size, dependent):
    X = rng.normal(size=(60, 4)).astype(np.float32)
    if dependent:
        X[:, 3] = X[:, 0] / 3 + X[:, 1]
    else:
        X[place] *= 1e9
    y = X.astype(float) @ [1, 2, 3, 4] + rng.normal(size=60) / 100
    model, whole = LinearRegression(), LinearRegression().fit(X, y)
    for start in range(0, 60, size):
        model.partial_fit(X[start : start + size], y[start : start + size])
    assert model.rank_ == whole.rank_ == 4 - dependent
    assert_allclose(model.coef_, whole.coef_, rtol=1e-4)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("dependent", [False, True])
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 2e-4), (np.float64, 1e-9)])
def test_partial_fit_goes_on_from_a_large_fit(rng, dtype, rtol, dependent, intercept):
    X = (rng.normal(size=(1500, 170)) + 2 * rng.normal(size=(1500, 1))).astype(dtype)
    if dependent:
        X[:, :3] = np.eye(3)[rng.integers(3, size=1500)]
        X[:, 5] = X[:, 0] + 2 * X[:, 1]
    y = X @ rng.normal(size=170) + rng.normal(size=1500)
    Z = X - X.mean(axis=0, dtype=float) * intercept
    coef, _, rank, _ = np.linalg.lstsq(Z, y - y.mean() * intercept, rcond=1e-10)
    model = LinearRegression(fit_intercept=intercept).fit(X[:1000], y[:1000])
    singular = np.linalg.svd(X[:1000] - X[:1000].mean(axis=0, dtype=float) * intercept, compute_uv=False)
    assert_allclose(model.singular_, singular, rtol=rtol, atol=rtol)
    assert model.partial_fit(X[1000:], y[1000:]).rank_ == rank
    assert_allclose(model.coef_, coef, atol=rtol)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("trouble", [None, "zero columns", "repeated rows", "zero weights"])
def test_least_squares_has_the_least_norm_as_the_rows_pass_the_columns(rng, intercept, trouble):
    X, y, w = rng.normal(size=(90, 70)) + 1, rng.normal(size=90), rng.uniform(0.5, 2, 90)
    X[:, :5] *= trouble != "zero columns"
    X[1::7] = X[:-1:7] if trouble == "repeated rows" else X[1::7]
    w[1::4] *= trouble != "zero weights"
    model = LinearRegression(fit_intercept=intercept)
    for start, stop in pairwise([0, 1, 20, 21, 45, 60, 72, 90]):
        model.partial_fit(X[start:stop], y[start:stop], w[start:stop])
        Z = np.c_[X, y][:stop]
        Z = (Z - np.average(Z, 0, w[:stop]) * intercept) * np.sqrt(w[:stop, None]) * (stop > intercept)
        coef, _, rank, _ = np.linalg.lstsq(Z[:, :-1], Z[:, -1], rcond=1e-10)
        assert model.rank_ == rank
        assert_allclose(model.coef_, coef, atol=1e-9)
