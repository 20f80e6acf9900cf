"""One huge entry, column or weight must not hide the rest of the data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastla
from fastla.linalg import lstsq
from fastla.linear_model import Lasso, LinearRegression, LogisticRegression, Ridge, RidgeCV, lasso_path


def ridge(X, y, alpha=0.0, w=None):
    """The coefficients, by float64 SVD of the centred and scaled columns."""
    X, w, p = X.astype(float), np.ones(len(y)) if w is None else w, X.shape[1]
    a = np.vstack([(X - np.average(X, 0, w)) * np.sqrt(w)[:, None], np.sqrt(alpha) * np.eye(p)])
    b, norms = np.r_[(y - np.average(y, 0, w)) * np.sqrt(w), np.zeros(p)], np.linalg.norm(a, axis=0)
    return np.linalg.lstsq(a / norms, b, rcond=1e-15)[0] / norms


def regression(rng, n, p):
    X = rng.normal(size=(n, p))
    return X, X.sum(axis=1) + rng.normal(size=n)


def classification(rng, n, p, classes):
    X = rng.normal(size=(n, p))
    y = np.digitize(2 * X[:, 0] + X[:, 1] + rng.logistic(size=n), [0, 1.5, 3][: classes - 1])
    y[0] = classes - 1
    return X, y


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_the_rounding_of_one_float32_row_drops_no_column(rng, store):
    X, y = regression(rng, 300, 4)
    X, w = X.astype(np.float32), np.r_[1e16, 1e16, np.ones(298)]
    assert_allclose(LinearRegression().fit(store(X), y, w).coef_, ridge(X, y, w=w), rtol=1e-4)
    X[0, :2] = 1e9
    streamed = LinearRegression().partial_fit(store(X[:-1]), y[:-1]).partial_fit(store(X[-1:]), y[-1:])
    for model in streamed, LinearRegression().fit(store(X), y), LinearRegression(diagnostics=True).fit(store(X), y):
        assert_allclose(model.coef_, ridge(X, y), rtol=1e-5)
    assert lstsq(store(X), y).rank == 4


@pytest.mark.parametrize("offset", [0, 1e4])
def test_a_rounded_float32_dependence_still_counts(rng, offset):
    X, y = regression(rng, 300, 4)
    X = (X + offset).astype(np.float32)
    X[:, 1] *= rng.random(300) < 0.2
    X = np.c_[X, 0.3 * X[:, 0] + X[:, 1], 0.7 * X[:, 1]]
    assert LinearRegression().fit(X, y).rank_ == LinearRegression().partial_fit(X, y).rank_ == 4


@pytest.mark.parametrize("columns", [1, 5])
@pytest.mark.parametrize("size", [1e4, 1e9])
def test_conjugate_gradient_alone_tells_apart_columns_that_share_a_huge_row(rng, monkeypatch, columns, size):
    monkeypatch.setattr("fastla._solvers.least_squares._LARGEST_DIRECT", 0)
    X = rng.normal(size=(1000, 300)) * (rng.random((1000, 300)) < 0.02)
    X[0, :columns] = size
    y = X.sum(axis=1) + rng.normal(size=1000)
    assert_allclose(Ridge().fit(sparse.csr_array(X), y).coef_, ridge(X, y, 1), atol=2e-3)
    assert_allclose(LinearRegression().fit(sparse.csr_array(X), y).coef_, ridge(X, y), atol=1e-5)


@pytest.mark.parametrize("columns", [1, 5])
def test_conjugate_gradient_sees_past_a_huge_entry(rng, columns):
    X = rng.normal(size=(1000, 300)) * (rng.random((1000, 300)) < 0.02)
    X[0, :columns] = 1e7
    y = X.sum(axis=1) + rng.normal(size=1000)
    assert_allclose(Ridge().fit(sparse.csr_array(X), y).coef_, ridge(X, y, 1), atol=1e-4)


@pytest.mark.parametrize("alpha", [0.0, 0.1])
def test_partial_fit_keeps_the_refinement_of_fit(rng, alpha):
    X = (0.03 * rng.normal(size=(1200, 60)) + rng.normal(size=(1200, 1))).astype(np.float32)
    y = X @ rng.normal(size=60) + 0.01 * rng.normal(size=1200)
    model = (Ridge(alpha) if alpha else LinearRegression()).fit(X[:-2], y[:-2]).partial_fit(X[-2:], y[-2:])
    assert_allclose(model.coef_, ridge(X, y, alpha), atol=2e-5)


@pytest.mark.parametrize("shape", [(40, 5), (20, 30)])
def test_leave_one_out_beside_a_column_of_nanoseconds(rng, shape):
    X, y = regression(rng, *shape)
    X[:, 3] = 1.7e18 + 1e16 * X[:, 3]
    expected = []
    for row in range(len(y)):
        a, b = np.delete(X, row, 0), np.delete(y, row)
        expected.append(y[row] - b.mean() - (X[row] - a.mean(axis=0)) @ ridge(a, b, 1))
    results = RidgeCV([1.0], store_cv_results=True).fit(X, y).cv_results_
    assert_allclose(results[:, 0], np.square(expected), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("rows", "size"), [(slice(None), 1e4), (0, 1e6), (0, 1e9)])
def test_a_feature_that_explains_most_of_y_hides_no_other_from_the_lasso(rng, store, rows, size):
    X = rng.normal(size=(150, 300))
    X[rows, 0] *= size
    y = X[:, :12].sum(axis=1) + rng.normal(size=150)
    X, y = X - X.mean(axis=0), y - y.mean()
    for coef in Lasso(0.1).fit(store(X), y).coef_, lasso_path(store(X), y, alphas=[1, 0.12, 0.11, 0.1])[1][:, -1]:
        assert np.abs(X[:, 1:].T @ (y - X @ coef)).max() / 150 < (0.102 if size < 1e9 else 0.15)
        assert coef[:12].min() > 0.4


@pytest.mark.parametrize("size", [1e9, 1e12])
@pytest.mark.parametrize(
    ("shape", "store"),
    [((500, 3, 2), np.asarray), ((500, 3, 3), np.asarray), ((200, 400, 2), sparse.csr_array)],
)
def test_an_outlier_on_the_right_side_changes_no_logistic_fit(rng, shape, store, size):
    X, y = classification(rng, *shape)
    expected = LogisticRegression(tol=1e-10).fit(X[1:], y[1:])
    X[0, 0] = size
    model = LogisticRegression().fit(store(X), y)
    assert_allclose(model.coef_, expected.coef_, atol=1e-3)
    assert_allclose(model.intercept_, expected.intercept_, atol=1e-3)


@pytest.mark.parametrize("classes", [2, 3])
def test_one_heavy_row_does_not_end_a_logistic_fit(rng, classes):
    (X, y), w = classification(rng, 300, 3, classes), np.r_[1e10, np.ones(299)]
    model = LogisticRegression().fit(X, y, w)
    r = (model.predict_proba(X) - np.eye(classes)[y])[:, -len(model.coef_) :]
    assert np.abs((r.T * w) @ X + model.coef_).max() < 1e-2


@pytest.mark.parametrize("shape", [(50, 4), (20, 40)])
@pytest.mark.parametrize(
    ("kind", "name"),
    [("Lasso", "X"), ("LassoCV", "X"), ("LogisticRegression", "X"), ("LassoCV", "y"), ("RidgeCV", "y")],
)
def test_data_whose_squares_underflow_is_refused(rng, shape, kind, name):
    X = rng.normal(size=shape)
    data = {"X": X, "y": np.sign(X[:, 0])}
    with pytest.raises(ValueError, match=f"{name} is too small"):
        getattr(fastla, kind)().fit(**data | {name: data[name] * 1e-170})
    assert not getattr(fastla, kind)().fit(**data | {name: data[name] * 0}).coef_.any()
