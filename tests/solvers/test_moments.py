import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastla
from fastla._solvers.moments import Factor, factor, householder_factor, merge_factors, merge_moments, moments
from fastla.kernels.gram import DEPTH

ROUTES = [(moments, merge_moments), (factor, merge_factors), (householder_factor, merge_factors)]


def check(summary, z, w=None, tolerance=1e-12):
    z = z.astype(np.longdouble)
    w = np.ones(len(z)) if w is None else w
    gaps = z - z[w.argmax()]
    offset = w @ gaps / w.sum()
    exact = (((gaps - offset).T * w) @ (gaps - offset)).astype(float)
    scale = np.sqrt(exact.diagonal())
    scatter = summary.r.T @ summary.r if isinstance(summary, Factor) else summary.scatter
    assert summary.n_rows == np.count_nonzero(w)
    assert_allclose(summary.weight, w.sum())
    assert (abs(summary.origin - z[w.argmax()] + summary.offset - offset) <= tolerance * scale).all()
    assert (abs(scatter - exact) <= tolerance * np.outer(scale, scale)).all()


@pytest.mark.parametrize("shape", [(1, 1), (3, 40), (DEPTH, 7), (DEPTH + 1, 16), (300, 49), (9000, 5), (70, 300)])
@pytest.mark.parametrize("order", "CF")
def test_moments_far_from_the_origin(rng, dtype, shape, order):
    x = np.asarray(rng.normal(size=shape) + 1e4, dtype, order=order)
    y, w = rng.normal(size=(len(x), 2)) + 1e9, rng.random(len(x))
    check(moments(x), x, None, 30 * np.finfo(dtype).eps)
    check(moments(x, y, w), np.c_[x, y], w, 30 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("summarise", "merge"), ROUTES)
@pytest.mark.parametrize("density", [None, 0.02, 0.5])
def test_parts_merge_into_the_whole(rng, summarise, merge, density):
    x = rng.normal(size=(900, 40)) * (rng.random((900, 40)) < (density or 1))
    x[:, 3], x[:, 5] = 0.1, rng.normal(size=900) + 1e9
    y, w = rng.normal(size=(900, 1)), rng.integers(3, size=900).astype(float)
    given = sparse.csr_array(x) if density else x
    parts = [summarise(given, y, w, rows) for rows in np.split(rng.permutation(900), [0, 1, 3, 400])]
    check(merge([merge(parts[:2]), merge(parts[2:])]), np.c_[x, y], w)
    check(summarise(given), x)


def test_a_sample_that_misses_the_mean(rng):
    x, w = rng.normal(size=(20_000, 2)), np.full(20_000, 1e-20)
    x[1:3] += 1e6
    w[1:3] = 1
    check(moments(x, None, w), x, w, 1e-9)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_float32_squares_out_of_range(rng, scale):
    x = (rng.normal(size=(50, 3)) * [1, scale, 1]).astype(np.float32)
    check(moments(x), x)


def test_the_factor_keeps_small_singular_values(rng):
    x = np.linalg.qr(rng.normal(size=(70_000, 4)))[0] * [1, 1e-3, 1e-6, 1e-10] @ rng.normal(size=(4, 4))
    assert_allclose(np.linalg.svdvals(factor(x).about_zero()), np.linalg.svdvals(x), rtol=1e-4)


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("chosen", [False, True])
def test_spans_of_rows_give_one_factor_on_any_threads(rng, monkeypatch, store, chosen):
    monkeypatch.setattr("fastla._solvers.moments._BLOCK_CELLS", 0)
    x, y, w = rng.normal(size=(2500, 40)) + 1e6, rng.normal(size=(2500, 1)), rng.random(2500)
    w[400:1100] = 0
    rows, found = rng.permutation(2500) if chosen else None, []
    for threads in 1, 3:
        with fastla.num_threads(threads):
            found.append(householder_factor(store(x), y, w, rows))
    assert_array_equal(found[0].r, found[1].r)
    check(found[1], np.c_[x, y], w)
    x[2000, 1] = np.nan
    with pytest.raises(ValueError, match="X contains NaN"):
        householder_factor(store(x), y, w, rows)


@pytest.mark.parametrize("summarise", [moments, factor])
def test_bad_values_are_named(rng, summarise):
    x = rng.normal(size=(50, 3))
    x[7, 1] = np.nan
    with pytest.raises(ValueError, match="X contains NaN"):
        summarise(x)
    with pytest.raises(MemoryError, match="bytes"):
        summarise(sparse.eye_array(1_000_000, format="csr"))


def test_threads_change_no_bit(rng, dtype):
    x = rng.normal(size=(9000, 150)).astype(dtype)
    results = []
    for threads in (1, 2, 5):
        with fastla.num_threads(threads):
            results.append(moments(x).scatter)
    assert_array_equal(results[0], results[1])
    assert_array_equal(results[0], results[2])
