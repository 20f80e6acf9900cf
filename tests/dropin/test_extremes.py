"""Values at the ends of their types give the right answer or a clear error, and no stray warning."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastla.decomposition import PCA
from fastla.discriminant_analysis import LinearDiscriminantAnalysis
from fastla.linalg import lstsq
from fastla.linear_model import ElasticNet, ElasticNetCV, Lasso, LassoCV, Ridge, RidgeCV, lasso_path

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def rows(rng):
    X = rng.normal(size=(30, 5))
    return X, X @ np.arange(5.0) + rng.normal(size=30)


@pytest.mark.parametrize("store", [np.asarray, sparse.csc_array])
@pytest.mark.parametrize("model", [Lasso, ElasticNet, LassoCV, ElasticNetCV])
def test_max_iter_beyond_int64(rows, model, store):
    X, y = rows
    assert_allclose(model(max_iter=10**30).fit(store(X), y).coef_, model().fit(store(X), y).coef_)


@pytest.mark.parametrize("model", [PCA, Ridge, Lasso, LinearDiscriminantAnalysis])
def test_weights_whose_sum_overflows(rows, model):
    with pytest.raises(ValueError, match="sample_weight is too large"):
        model().fit(rows[0], rows[1] > 0, sample_weight=1e308)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_weights_whose_inverse_overflows(rows, method):
    X, y, extra = rows[0], rows[1] > 0, {} if method == "fit" else {"classes": [False, True]}
    with pytest.raises(ValueError, match="sample_weight is too small"):
        getattr(LinearDiscriminantAnalysis(), method)(X, y, sample_weight=1e-320, **extra)


def test_leave_one_out_on_huge_columns(rows):
    X, y = rows
    assert_allclose(RidgeCV().fit(X * 1e150, y).coef_ * 1e150, RidgeCV([1e-12]).fit(X, y).coef_)


@pytest.mark.parametrize("solve", [lstsq, lasso_path])
def test_coefficients_beyond_float32(rows, solve):
    with pytest.raises(ValueError, match="overflow float32"):
        solve((rows[0] * 1e-42).astype(np.float32), rows[1].astype(np.float32))
