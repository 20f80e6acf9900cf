import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastla._runtime.jit import njit
from fastla._runtime.machine import MR, NV, VECTOR_BYTES
from fastla.kernels import simd
from fastla.kernels.pack import pack, panel_size
from fastla.kernels.tile import absolute_tile, product_tile, squared_tile, store_tile
from tests.guard import guarded_call


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    """The cache's key covers the package's sources, not the kernels in this file."""
    monkeypatch.setattr("fastla._runtime.cache.cache_folders", lambda: [tmp_path])


@njit
def elementary(x, n, out):
    for i in range(0, n, simd.lanes(x)):
        v = simd.load_first(x + i, n - i, 1)
        simd.store_first(out[0] + i, simd.exp(v), n - i)
        simd.store_first(out[1] + i, simd.tanh(v), n - i)


def exp_and_tanh(x):
    out = np.empty((2, len(x)), x.dtype)
    guarded_call(elementary, x, len(x), out)
    return out


def test_exp_and_tanh_are_within_a_few_ulp(rng, dtype):
    info = np.finfo(dtype)
    small = np.exp(rng.uniform(-80, 3, 100_001)) * rng.choice([-1, 1], 100_001)
    x = np.r_[np.linspace(np.log(info.tiny) + 0.5, np.log(info.max) - 1e-4, 100_000), small].astype(dtype)
    for result, function, ulps in zip(exp_and_tanh(x), (np.exp, np.tanh), (2, 4), strict=True):
        exact = function(x.astype(np.longdouble))
        assert np.max(np.abs(result - exact) / np.spacing(np.abs(exact).astype(dtype))) <= ulps


def test_exp_and_tanh_of_special_values(dtype):
    big = np.log(np.finfo(dtype).max) + 0.01
    exp, tanh = exp_and_tanh(np.array([0, np.nan, np.inf, -np.inf, big, -big - 20, 1e30, -1e30], dtype))
    assert_array_equal(exp, [1, np.nan, np.inf, 0, np.inf, 0, np.inf, 0])
    assert_array_equal(tanh, [0, np.nan, 1, -1, 1, -1, 1, -1])


@njit
def reductions(x, stride, used, out):
    v = simd.gather(x, stride, used, 2)
    out[0], out[1], out[2] = simd.reduce_sum(v), simd.reduce_max(v), simd.reduce_min(v)
    out[3], out[4] = simd.first_lane(v > 2), simd.any_lane((v > 2) & (v < 5))


@pytest.mark.parametrize("stride", [1, 3])
def test_partial_loads_and_reductions(rng, dtype, stride):
    width = 2 * VECTOR_BYTES // np.dtype(dtype).itemsize
    for used in range(1, width + 1):
        x, out = rng.integers(-9, 9, (used - 1) * stride + 1).astype(dtype), np.empty(5)
        guarded_call(reductions, x, stride, used, out)
        v = np.pad(x[::stride], (0, width - used))
        assert out.tolist() == [v.sum(), v.max(), v.min(), np.r_[v > 2, True].argmax(), ((v > 2) & (v < 5)).any()]


@njit
def tiles(a, b, out):
    rows = simd.row_pointers(a.ptr, a.rs, None, a.rows, MR)
    c = simd.row_pointers(out.ptr, out.rs, None, a.rows, MR)
    store_tile(c, 0, product_tile(a.cols, rows, a.cs, b.ptr, b.rs, b.cols, NV), b.cols, True)
    store_tile(c, b.cols, squared_tile(a.cols, rows, a.cs, b.ptr, b.rs, b.cols, NV), b.cols, False)
    store_tile(c, 2 * b.cols, absolute_tile(a.cols, rows, a.cs, b.ptr, b.rs, b.cols, NV), b.cols, False)


def test_tiles_with_every_edge(rng, dtype):
    for m in range(1, MR + 1):
        for n in range(1, NV * VECTOR_BYTES // np.dtype(dtype).itemsize + 1):
            a, b = (rng.integers(-5, 5, shape).astype(dtype) for shape in ((m, 5), (5, n)))
            out, gaps = np.ones((m, 3 * n), dtype), a[:, :, None] - b
            guarded_call(tiles, a, b, out)
            assert_array_equal(out, np.hstack([1 + a @ b, (gaps**2).sum(axis=1), np.abs(gaps).sum(axis=1)]))


@pytest.mark.parametrize("order", "CF")
def test_pack(rng, dtype, order):
    lanes = VECTOR_BYTES // np.dtype(dtype).itemsize
    for width in (MR, NV * lanes):
        for rows in (1, width - 1, width, 2 * width + 1):
            for depth in (1, 3, lanes, 2 * lanes + 1):
                source = rng.normal(size=(rows, depth)).astype(dtype, order=order)
                size = panel_size(depth, width, np.empty(1, dtype))
                target = np.full(-(-rows // width) * size, np.nan, dtype)
                guarded_call(pack, source, None, width, target)
                panels = target.reshape(-1, size)[:, : depth * width].reshape(-1, depth, width)
                assert_array_equal(panels.transpose(0, 2, 1).reshape(-1, depth)[:rows], source)


@pytest.mark.process
@pytest.mark.parametrize("offset", [-1, 1])
def test_the_guard_catches_one_stray_element(python, request, tmp_path, offset):
    script = f"""
        import numpy as np
        from fastla._runtime.jit import njit
        from tests.guard import guarded_call
        guarded_call(njit(lambda x, i: x[i]), np.ones(1), {offset})
    """
    python(script, cwd=request.config.rootpath, status=-11, NUMBA_CACHE_DIR=tmp_path)
