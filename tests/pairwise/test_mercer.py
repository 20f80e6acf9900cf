import numpy as np
import pytest
from scipy import sparse

from fastla import check_mercer


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "laplacian", "cosine", lambda X, Y: X @ Y.T])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_mercer_kernels_pass_despite_rounding(rng, dtype, kernel, scale):
    X = (rng.normal(size=(100, 3)) * scale).astype(dtype)
    assert check_mercer(np.vstack([X, X]), kernel)


def test_sigmoid_fails_with_its_smallest_eigenvalue(rng):
    X = rng.normal(size=(60, 3))
    result = check_mercer(sparse.csr_array(X), "sigmoid", gamma=2, coef0=-1)
    assert not result
    assert result.is_symmetric
    assert result.min_eigenvalue == pytest.approx(np.linalg.eigvalsh(np.tanh(2 * X @ X.T - 1))[0])


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_a_small_negative_eigenvalue_is_seen_at_any_scale(rng, scale):
    Q = np.linalg.qr(rng.normal(size=(30, 30)))[0]
    K = scale * (Q * np.r_[-1e-10, np.ones(29)]) @ Q.T
    assert not check_mercer(K)
    assert check_mercer(K).min_eigenvalue / scale == pytest.approx(-1e-10, rel=1e-3)
    assert check_mercer(K, tol=1e-8)


def test_float16_is_judged_by_its_own_rounding(rng):
    X = rng.normal(size=(50, 3))
    assert check_mercer((X @ X.T).astype(np.float16))


def test_asymmetry_fails():
    result = check_mercer([[2, 1], [0, 2]])
    assert (result.is_psd, result.is_symmetric) == (False, False)
    assert result.min_eigenvalue == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("X", "params", "message"),
    [(np.ones((2, 3)), {}, "X must be square"), ([[np.nan]], {}, "X contains NaN"), ([[1]], {"gamma": 1}, "no kernel")],
)
def test_bad_input_is_named(X, params, message):
    with pytest.raises(ValueError, match=message):
        check_mercer(X, **params)
