import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastla.linalg import condition_number, lstsq


@pytest.mark.parametrize(
    ("m", "n", "rank"), [(1, 1, 1), (40, 6, 6), (40, 6, 3), (6, 6, 6), (6, 40, 6), (6, 40, 2), (5, 3, 0)]
)
@pytest.mark.parametrize("store", [np.asarray, sparse.csc_array])
def test_lstsq_matches_numpy(rng, dtype, m, n, rank, store):
    a, b = rng.normal(size=(m, rank)) @ rng.normal(size=(rank, n)), rng.normal(size=(m, 2))
    expected, tolerance = np.linalg.lstsq(a, b, 1e-10)[0], 1e3 * np.finfo(dtype).eps
    result = lstsq(store(a.astype(dtype)), b.astype(dtype))
    assert result.rank == rank and result.x.dtype == dtype
    assert_allclose(result.x, expected, rtol=tolerance, atol=tolerance)
    assert_allclose(result.residuals, np.square(a @ expected - b).sum(axis=0), atol=10 * tolerance)


def test_rcond_and_weights(rng):
    a, b, w = rng.normal(size=(30, 4)) * [1, 1, 1e-3, 1], rng.normal(size=30), rng.random(30)
    assert_allclose(lstsq(a, b, 0.01, sample_weight=w).x, np.linalg.lstsq(a * w[:, None] ** 0.5, b * w**0.5, 0.01)[0])


@pytest.mark.parametrize("shape", [(200, 5), (5, 5), (5, 200)])
@pytest.mark.parametrize("condition", [3, 1e11])
def test_condition_number(rng, shape, condition):
    u, _, vt = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    a = u * np.geomspace(1, condition, 5) @ vt
    assert_allclose([condition_number(a), condition_number(sparse.csr_array(a))], condition, rtol=1e-4)


def test_condition_number_of_standardised_and_singular_matrices(rng):
    a = rng.normal(size=(50, 3)) * [1, 1e6, 1] + 100
    assert_allclose(condition_number(a, center=True, scale=True), np.linalg.cond((a - a.mean(axis=0)) / a.std(axis=0)))
    assert condition_number(np.zeros((4, 2))) == np.inf
    assert condition_number(a[:, [0, 0]]) > 1e15


def test_bad_input_is_named():
    bad = np.array([[1, 2], [np.nan, 4], [0, 1]])
    for call in lambda: lstsq(bad, np.ones(3)), lambda: condition_number(bad):
        with pytest.raises(ValueError, match="a contains NaN"):
            call()
    with pytest.raises(ValueError, match="b must have shape"):
        lstsq(np.eye(3), np.ones(2))
