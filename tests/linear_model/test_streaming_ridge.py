"""`Ridge.partial_fit` with enough features to solve by Cholesky's method."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastla.linear_model import Ridge


@pytest.mark.parametrize("n", [1, 30, 61, 300])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("alphas", [(2.0, 2.0), (1e-9, 3.0)])
def test_equals_the_svd_solution(rng, n, intercept, alphas):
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
