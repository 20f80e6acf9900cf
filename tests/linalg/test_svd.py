import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastla
from fastla._solvers import svd as solver
from fastla._solvers.operators import Operator
from fastla.linalg._svd import svd
from tests.spectra import singular_values, with_spectrum


def certify(X, k, roundings=200, **options):
    U, s, Vt = svd(X, k, **options)
    dense = X.toarray() if sparse.issparse(X) else X
    exact, tol = singular_values(dense), roundings * np.finfo(X.dtype).eps
    assert U.dtype == s.dtype == Vt.dtype == X.dtype
    assert_allclose(s, exact[:k], rtol=0, atol=tol * exact[0])
    assert_allclose(U.T @ U, np.eye(k), atol=tol)
    assert_allclose(Vt @ Vt.T, np.eye(k), atol=tol)
    assert_allclose(dense.astype(float) @ Vt.T, U * s, rtol=0, atol=tol * exact[0])
    assert_allclose(dense.astype(float).T @ U, Vt.T * s, rtol=0, atol=tol * exact[0])
    assert (Vt[np.arange(k), np.abs(Vt).argmax(axis=1)] > 0).all()


@pytest.fixture(params=["gram", "lanczos"])
def route(request, monkeypatch):
    monkeypatch.setattr(solver, "_prefers_gram", lambda *_: request.param == "gram")


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 30), st.sampled_from("fd"), st.booleans())
def test_any_small_shape_and_rank(m, n, rank, code, as_sparse):
    rng = np.random.default_rng([m, n, rank])
    X = (rng.normal(size=(m, rank)) @ rng.normal(size=(rank, n))).astype(code)
    certify(sparse.csr_array(X) if as_sparse else X, min(m, n), tol=0, roundings=2000)


MATRICES = {
    "noise": lambda rng: rng.normal(size=(400, 360)),
    "graded": lambda rng: with_spectrum(rng, 400, 360, 10.0 ** -np.arange(0, 14, 0.6)),
    "rank 3": lambda rng: with_spectrum(rng, 400, 360, [3, 2, 1]),
    "zero": lambda rng: np.zeros((400, 360)),
    "identity": lambda rng: np.eye(400, 360),
    "repeated": lambda rng: np.diag(np.r_[np.full(19, 2.0), np.linspace(1, 0, 350)]),
    "offset": lambda rng: rng.normal(size=(400, 360)) + 1e3,
    "huge": lambda rng: rng.normal(size=(400, 360)) * 1e25,
    "large": lambda rng: with_spectrum(rng, 400, 360, [1e11, 1e10, 1e7]),
    "small": lambda rng: with_spectrum(rng, 400, 360, [1e-7, 1e-8, 1e-11]),
    "tiny": lambda rng: rng.normal(size=(400, 360)) * 1e-25,
}


@pytest.mark.process
@pytest.mark.parametrize("name", MATRICES)
def test_hard_spectra_at_working_precision(rng, dtype, route, name):
    X = MATRICES[name](rng).astype(dtype)
    certify(X, 22, tol=0, roundings=2000)
    certify(sparse.csr_array(X.T), 22, tol=0, roundings=2000)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_squares_beyond_float64(rng, scale):
    X = rng.normal(size=(40, 7))
    assert_allclose(svd(X * scale)[1] / scale, singular_values(X))


@pytest.mark.process
@pytest.mark.parametrize("squares", [np.linspace(1, 0, 4000), np.arange(1.0, 4000) ** -0.2], ids=["even", "power"])
@pytest.mark.parametrize("k", [1, 12])
def test_default_captures_the_energy_of_a_flat_spectrum(squares, k):
    s = svd(sparse.diags_array(np.sqrt(squares)), k)[1]
    assert (s * s).sum() == pytest.approx(squares[:k].sum(), rel=1e-4)


@pytest.mark.process
def test_default_captures_the_energy_of_a_cluster_wider_than_a_block():
    squares = np.r_[1.2, np.linspace(1, 0.99, 10_000)]
    s = svd(sparse.diags_array(np.sqrt(squares)), 50)[1]
    assert (s * s).sum() == pytest.approx(squares[:50].sum(), rel=1e-4)


def test_a_dominant_value_does_not_hide_the_others(rng, dtype, route):
    X = (rng.normal(size=(700, 500)) + 300).astype(dtype)
    assert_allclose(svd(X, 6)[1], singular_values(X)[:6], rtol=1e-3)


def test_threads_change_no_bit(rng, route):
    for X in rng.normal(size=(900, 500)), sparse.random_array((2000, 600), density=0.05, rng=rng):
        results = []
        for threads in (1, 3):
            with fastla.num_threads(threads):
                results.append(svd(X, 5))
        for one, three in zip(*results, strict=True):
            assert_array_equal(one, three)


def test_sparse_products_of_every_width(rng, dtype):
    X = sparse.random_array((50, 9000), density=0.02, rng=rng, format="csr", dtype=dtype)
    V = rng.normal(size=(9000, 100)).astype(dtype)
    for width in [*range(1, 22), 24, 31, 33, 40, 48, 49, 64, 65, 80, 81, 100]:
        assert_allclose(Operator(X).times(V[:, :width]), X @ V[:, :width], atol=1e3 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        ([[1.0, np.nan]], {}, "X contains NaN"),
        (np.r_[np.ones((99, 3)), [[1, np.inf, 1]]], {}, "X contains infinity"),
        (sparse.csr_array([[1.0, np.inf]]), {}, "X contains infinity"),
        (np.ones((0, 3)), {}, "at least one row"),
        (np.ones(3), {}, "2-D"),
        (np.full((9, 9), 1e38, np.float32), {}, "too large"),
        (np.ones((2, 3)), {"k": 3}, "k must be"),
        (np.ones((2, 3)), {"k": 1.5}, "k must be"),
        (np.ones((2, 3)), {"tol": -1}, "tol must be"),
        (np.ones((2, 3)), {"random_state": "a"}, "random_state must be"),
    ],
)
def test_bad_input(X, options, message):
    with pytest.raises(ValueError, match=message):
        svd(X, **options)
