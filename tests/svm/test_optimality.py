"""Every route through the solver ends at a point that meets `tol` by an independent check."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

import fastla
from fastla import SVC, SVR, OneClassSVM
from tests.svm.certificate import dense, kernel, violation

KERNELS = ["linear", "poly", "rbf", "sigmoid"]
ESTIMATORS = [SVC, SVR, OneClassSVM]


@given(
    st.sampled_from(ESTIMATORS),
    st.sampled_from(KERNELS),
    st.integers(4, 300),
    st.integers(1, 40),
    st.sampled_from([0.01, 1, 100]),
    st.sampled_from([1e-3, 1e-7]),
    st.booleans(),
    st.booleans(),
)
def test_small_problems(estimator, name, n, d, C, tol, weighted, as_sparse):
    rng = np.random.default_rng(n * d)
    X, y = rng.normal(size=(n, d)).round(1), np.arange(n) % 3
    weights = rng.uniform(0.1, 3, n) if weighted else None
    model = estimator(kernel=name, tol=tol, coef0=0.5, **({"nu": 0.3} if estimator is OneClassSVM else {"C": C}))
    model.fit(sparse.csr_array(X) if as_sparse else X, y, weights)
    assert violation(model, X, y, weights) <= tol
    assert model.kkt_violation_ <= tol


@pytest.mark.parametrize("n", [160, 161, 1023, 1025, 4095, 4096])
@pytest.mark.parametrize("shrinking", [True, False])
def test_both_sides_of_the_working_set_sizes(blobs, n, shrinking):
    X, y = blobs(n)
    model = SVC(shrinking=shrinking, C=10).fit(X, y)
    assert violation(model, X, y) <= 1e-3


@pytest.mark.process
@pytest.mark.parametrize("n", [11_999, 12_000])
def test_the_largest_working_set(blobs, n):
    X, y = blobs(n, 3)
    assert violation(SVC().fit(X, y), X, y) <= 1e-3


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("density", "source"), [(1, "Dense"), (0.1, "Sparse")])
def test_float32_stage_meets_tol_in_float64(blobs, stages, dtype, estimator, name, density, source):
    X, y = blobs(900, 70, density=density)
    X = X.astype(dtype)
    model = estimator(kernel=name, tol=5e-3, gamma="auto").fit(X, y)
    assert stages[0] == (source, "float32")
    assert violation(model, X, y) <= 5e-3


@pytest.mark.parametrize("C", [1, 1000])
def test_repeated_rows_whose_rounding_errors_add_up(rng, stages, C):
    X, y = rng.normal(size=(12, 40))[rng.integers(12, size=2000)], rng.integers(2, size=2000)
    model = SVC(C=C, tol=1e-4).fit(X, y)
    assert [dtype for _, dtype in stages[:2]] == ["float32", "float64"]
    assert violation(model, X, y) <= 1e-4


@pytest.mark.parametrize("cache_size", [0.01, 1.2, 2, 200])
@pytest.mark.parametrize("tol", [1e-3, 1e-6])
def test_any_cache_size(blobs, cache_size, tol):
    X, y = blobs(1100, 100)
    assert violation(SVC(C=3, cache_size=cache_size, tol=tol).fit(X, y), X, y) <= tol


def test_many_classes_in_several_batches(blobs):
    X, y = blobs(400, 6, classes=12)
    model = SVC(cache_size=0.5, tol=1e-9).fit(X, y)
    assert violation(model, X, y) <= 1e-9
    assert_allclose(model.dual_coef_, SVC(tol=1e-9).fit(X, y).dual_coef_, atol=1e-6)


@pytest.mark.parametrize("estimator", [SVC, SVR])
@pytest.mark.parametrize("name", ["linear", "rbf", "poly"])
@pytest.mark.parametrize("C", [1e4, 1e8])
def test_very_large_C_on_overlapping_classes(blobs, estimator, name, C):
    X, y = blobs(300, 2)
    model = estimator(kernel=name, C=C).fit(X, y)
    assert violation(model, X, y) <= 1e-3


@pytest.mark.parametrize("name", ["linear", "poly"])
def test_one_distant_row_does_not_stop_the_solver_early(blobs, name):
    X, y = blobs(200)
    X[0] *= 1e7 if name == "linear" else 300
    assert violation(SVC(kernel=name, gamma=1.0).fit(X, y), X, y) <= 1e-3


def test_infinite_C(blobs):
    X, y = blobs(200, 30)
    model = SVC(C=np.inf).fit(X, y)
    assert violation(model, X, y) <= 1e-3
    assert model.score(X, y) == 1
    with pytest.warns(ConvergenceWarning):
        SVC(C=np.inf, kernel="linear").fit(*blobs(100, 1))


def test_a_badly_scaled_column_ends_and_names_scaling(blobs):
    X, y = blobs(60, 3)
    scale = np.array([1e3, 1, 1])
    assert violation(SVC(kernel="linear").fit(X * scale, y), X * scale, y) <= 1e-3
    with pytest.warns(ConvergenceWarning, match="Scaling the columns"):
        model = SVC(kernel="linear").fit(X * scale**3, y)
    assert model.fit_status_ == 1


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("n", "d"), [(100, 4), (1000, 50)])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e4), (np.float64, 1e8)])
def test_distant_groups(blobs, estimator, form, n, d, dtype, offset):
    X, y = blobs(n, d)
    X = (X + offset * (np.arange(n) % 3)[:, None]).astype(dtype)
    model = estimator(gamma=1 / d).fit(form(X), y)
    assert violation(model, X, y) <= 1e-3
    values = model.predict(form(X)) if estimator is SVR else model.decision_function(form(X))
    expected = kernel(model, X, X[model.support_]) @ dense(model.dual_coef_)[0] + model.intercept_
    assert_allclose(values, expected, atol=1e-4 if dtype == np.float32 else 1e-9)


@pytest.mark.parametrize("estimator", [SVC, SVR])
@pytest.mark.parametrize("name", ["linear", "rbf"])
def test_a_shift_changes_nothing(blobs, estimator, name):
    X, y = blobs(200)
    X = (X + 1e8) - 1e8
    near, far = (estimator(kernel=name, tol=1e-8).fit(X + shift, y) for shift in (0, 1e8))
    method = "predict" if estimator is SVR else "decision_function"
    assert_allclose(getattr(far, method)(X + 1e8), getattr(near, method)(X), atol=1e-5)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_rescaling_gives_the_same_model(blobs, unit):
    X, y = blobs(200)
    y = y + X[:, 0]
    assert_allclose(
        SVR(C=unit, epsilon=0.1 * unit).fit(X, y * unit).predict(X) / unit, SVR().fit(X, y).predict(X), atol=5e-3
    )
    plain, scaled = OneClassSVM().fit(X), OneClassSVM().fit(X * unit, sample_weight=np.full(200, unit))
    assert_allclose(scaled.decision_function(X * unit) / unit, plain.decision_function(X), atol=5e-3)
    plain, scaled = SVC(kernel="linear").fit(X, y > 0), SVC(kernel="linear", C=unit**-2).fit(X * unit, y > 0)
    assert_allclose(scaled.decision_function(X * unit), plain.decision_function(X), atol=2e-2)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_indefinite_kernels_end_at_a_kkt_point(rng, estimator):
    K, y = rng.normal(size=(300, 300)), np.arange(300) % 2
    K += K.T
    assert violation(estimator(kernel="precomputed").fit(K, y), K, y) <= 1e-3


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("value", [0.0, 3.0])
def test_constant_input(estimator, name, value):
    X, y = np.full((20, 2), value), np.arange(20) % 2
    model = estimator(kernel=name, gamma=1.0).fit(X, y)
    assert violation(model, X, y) <= 1e-3
    assert np.isfinite(estimator(kernel=name).fit(X, y).predict(X)).all()


@pytest.mark.parametrize("nu", [1e-9, 1])
def test_extreme_nu(blobs, nu):
    X, _ = blobs(100)
    assert violation(OneClassSVM(nu=nu).fit(X), X) <= 1e-3 * min(1, 100 * nu)


@pytest.mark.parametrize(("n", "d", "classes", "density"), [(1500, 60, 2, 1), (1500, 100, 6, 0.1)])
def test_thread_count_changes_no_bit(blobs, n, d, classes, density):
    X, y = blobs(n, d, classes, density)
    results = []
    for threads in (1, 2, 7, 64):
        with fastla.num_threads(threads):
            model = SVC(C=5, cache_size=8).fit(X, y)
            results.append(np.r_[model.dual_coef_.ravel(), model.decision_function(X).ravel()])
    for other in results[1:]:
        assert_array_equal(other, results[0])


def test_float32_rows_larger_than_the_cache(blobs):
    X, y = blobs(300, 500)
    X = X.astype(np.float32)
    assert violation(SVC(cache_size=0.1, tol=1e-6).fit(X, y), X, y) <= 1e-6


def test_one_outlier_does_not_loosen_tol(blobs):
    X, _ = blobs(120, 4)
    y = np.r_[1e12, 2 * X[1:, 0]]
    assert violation(SVR().fit(X, y), X, y) <= 1e-3
    X = X + 3
    X[-1] *= 1e3
    assert violation(OneClassSVM(kernel="poly", gamma=0.25, nu=0.1).fit(X), X) <= 1e-3


@pytest.mark.parametrize("offset", [1e6, [0, 0, 0, 0, 1.7e9]])
def test_sparse_linear_fit_far_from_the_origin(blobs, offset):
    X, y = blobs(120, 5, 3)
    far = sparse.csr_array(X + offset)
    expected = SVC(kernel="linear", tol=1e-8).fit(far.toarray() - offset, y).coef_
    model = SVC(kernel="linear", tol=1e-8).fit(far, y)
    assert_allclose(dense(model.coef_), expected, atol=1e-6)
    assert_array_equal(model.predict(far), SVC(kernel="linear", tol=1e-8).fit(X, y).predict(X))
