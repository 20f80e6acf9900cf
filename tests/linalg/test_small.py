"""Small matrices take one call of LAPACK, unless that would lose digits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastla._solvers import small
from fastla.linalg import condition_number, lstsq, svd


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(40, 6), (6, 6), (5, 9), (7, 1)])
@pytest.mark.parametrize("decades", [0, 9])
def test_agrees_with_the_general_route(rng, monkeypatch, dtype, shape, decades):
    X = (rng.normal(size=shape) * np.logspace(0, decades, shape[1])).astype(dtype, order="F")
    Y = rng.normal(size=(len(X), 2)).astype(dtype)
    X.flags.writeable = Y.flags.writeable = False

    def answers():
        return *svd(X), *svd(X, 1), *lstsq(X, Y), *lstsq(X, Y[:, 0]), condition_number(X)

    quick = answers()
    monkeypatch.setattr(small, "_CELLS", 0)
    tol = 1e-4 if dtype == np.float32 else 1e-9
    for ours, general in zip(quick, answers(), strict=True):
        assert np.asarray(ours).dtype == np.asarray(general).dtype
        assert_allclose(ours, general, rtol=tol, atol=tol)
