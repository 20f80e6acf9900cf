import numpy as np
import pytest
from scipy import sparse

from fastla._solvers.design import linear_scores
from fastla._solvers.operators import transpose_into, transposed


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_transposes(dtype):
    rng = np.random.default_rng(0)
    a = rng.random((901, 703), dtype) * (rng.random((901, 703)) < 0.6)
    a[[0, 5, -1]], a[:, [0, 7, -1]] = 0, 0
    np.testing.assert_array_equal(transpose_into(a, np.empty((703, 901), dtype)), a.T)
    found, expected = transposed(sparse.csr_array(a)), sparse.csr_array(a.T)
    for part in "data", "indices", "indptr":
        np.testing.assert_array_equal(getattr(found, part), getattr(expected, part), strict=True)


@pytest.mark.parametrize("intercept", [0.5, np.arange(3.0)])
def test_every_row_of_scores_gets_its_intercepts(intercept):
    rng = np.random.default_rng(0)
    x, coef = rng.random((2500, 4)), rng.random((3, 4))
    np.testing.assert_allclose(linear_scores(x, coef, intercept), x @ coef.T + intercept)
