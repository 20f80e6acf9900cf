"""`enet_path` with several targets."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import linear_model as reference
from sklearn.exceptions import ConvergenceWarning

from fastla.linear_model import enet_path, lasso_path


def problem(rng, n, p, k):
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < 0.4)
    X[:, -1] = 0
    return X, X[:, :4] @ rng.normal(size=(4, k)) + rng.normal(size=(n, k))


@pytest.mark.parametrize("shape", [(300, 8, 3), (40, 150, 2), (90, 70, 5)])
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("l1_ratio", [1, 0.4, 0])
def test_zero_is_a_subgradient(rng, shape, store, l1_ratio):
    (X, Y), w = problem(rng, *shape), rng.random(shape[0]) * (np.arange(shape[0]) % 7 > 0)
    alphas, coefs, _ = enet_path(store(X), Y, l1_ratio=l1_ratio, alphas=[9, 0.2, 0.05], tol=1e-13, sample_weight=w)
    for alpha, coef in zip(alphas, coefs.T, strict=True):
        pull = X.T * w @ (Y - X @ coef) / w.sum() - alpha * (1 - l1_ratio) * coef
        used = (sizes := np.linalg.norm(coef, axis=1)) > 0
        assert_allclose(pull[used], alpha * l1_ratio * coef[used] / sizes[used, None], atol=1e-5)
        assert (np.linalg.norm(pull[~used], axis=1) <= alpha * l1_ratio + 1e-6).all()


@pytest.mark.parametrize("shape", [(200, 10, 3), (30, 80, 4)])
def test_matches_scikit_learn_within_its_gap(rng, dtype, shape):
    X, Y = (part.astype(dtype) for part in problem(rng, *shape))
    alphas, coefs, gaps = lasso_path(X, Y, alphas=8, eps=0.05)
    exact = reference.lasso_path(X.astype(float), Y.astype(float), alphas=8, eps=0.05, tol=1e-12, max_iter=10**5)

    def objectives(coefs):
        errors = np.square(X @ coefs.T.astype(float) - Y).sum(axis=(1, 2)) / len(X) / 2
        return errors + alphas * np.linalg.norm(coefs.astype(float), axis=0).sum(axis=0)

    assert (coefs.dtype, coefs.shape) == (dtype, exact[1].shape)
    assert_allclose(alphas, exact[0])
    assert (objectives(coefs) - objectives(exact[1]) <= gaps + 10 * np.finfo(dtype).eps).all()
    assert (gaps <= 1e-4 * np.square(Y).sum() / len(Y)).all()


@pytest.mark.parametrize("shape", [(200, 10, 3), (30, 80, 4)])
def test_a_start_at_the_optimum_takes_one_epoch(rng, shape):
    X, Y = problem(rng, *shape)
    best = lasso_path(X, Y, alphas=[0.1], tol=1e-13)[1]
    _, again, _, epochs = lasso_path(X, Y, alphas=[0.1], coef_init=best[..., 0], return_n_iter=True)
    assert epochs == [1]
    assert_allclose(again, best, atol=1e-9)


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-60, 1), (1e40, 1e-50), (1, 1e100), (1e-100,) * 2, (1e100,) * 2])
def test_units_change_nothing(rng, x_unit, y_unit):
    X, Y = problem(rng, 50, 60, 2)
    scaled = lasso_path(X * x_unit, Y * y_unit, alphas=4, eps=0.1, tol=1e-12)[1]
    assert_allclose(scaled * x_unit / y_unit, lasso_path(X, Y, alphas=4, eps=0.1, tol=1e-12)[1], atol=1e-8)


def test_no_penalty_gives_least_squares(rng):
    X, Y = problem(rng, 100, 6, 2)
    assert_allclose(lasso_path(X, Y, alphas=[0], tol=1e-14)[1][..., 0].T, np.linalg.lstsq(X, Y)[0], atol=1e-6)


def test_what_cannot_be_done_is_named(rng):
    X, Y = problem(rng, 30, 60, 2)
    for name, value in ("positive", True), ("penalty_weights", np.ones(60)), ("coef_init", np.ones((60, 2))):
        with pytest.raises(ValueError, match=name):
            lasso_path(X, Y, **{name: value})
    with pytest.raises(ValueError, match="X contains NaN"):
        lasso_path(X * np.nan, Y)
    with pytest.raises(ValueError, match="too large"):
        lasso_path(X, Y * 1e200)
    with pytest.warns(ConvergenceWarning, match="duality gap"):
        lasso_path(X, Y, max_iter=1)


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("shape", [(300, 12, 2), (40, 150, 5)])
@pytest.mark.parametrize("l1_ratio", [1, 0.5])
def test_columns_far_from_the_origin_converge_by_default(rng, shape, store, l1_ratio):
    X = rng.normal(size=shape[:2]) + 100
    Y = X[:, :4] @ rng.normal(size=(4, shape[2])) + rng.normal(size=shape[::2])
    alphas, coefs, _ = enet_path(store(X), Y, l1_ratio=l1_ratio, alphas=6, eps=1e-4)
    for alpha, coef in zip(alphas * len(X), coefs.T, strict=True):
        l1, l2, errors = alpha * l1_ratio, alpha * (1 - l1_ratio), Y - X @ coef
        primal = np.square(errors).sum() / 2 + l1 * np.linalg.norm(coef, axis=1).sum() + l2 * np.square(coef).sum() / 2
        scale = min(1, l1 / np.linalg.norm(X.T @ errors - l2 * coef, axis=1).max())
        dual = scale * (errors * Y).sum() - scale**2 * (np.square(errors).sum() + l2 * np.square(coef).sum()) / 2
        if l2:  # the residuals themselves are feasible too
            beyond = np.maximum(np.linalg.norm(X.T @ errors, axis=1) - l1, 0)
            dual = max(dual, (errors * (Y - errors / 2)).sum() - np.square(beyond).sum() / l2 / 2)
        assert primal - dual <= 1e-4 * np.square(Y).sum()
