from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fastla._checks import FLOAT32, FLOAT64
from fastla._solvers.products import column_moments, workspace


def test_kept_scratch_is_reused_but_never_shared_between_threads():
    def take():
        return workspace(2, 20_001, FLOAT32)

    own = take()
    assert np.shares_memory(own, take())
    assert workspace(1, 9001, FLOAT64).flags.aligned
    with ThreadPoolExecutor(1) as pool:
        assert not np.shares_memory(own, pool.submit(take).result())
    assert not np.shares_memory(workspace(64, 1 << 16, FLOAT32), workspace(64, 1 << 16, FLOAT32))


def test_the_total_of_many_weights_keeps_its_digits():
    x = (np.arange(1 << 20) % 2)[:, None].astype(float)
    weights = np.where(x[:, 0], 1 / 8, 0.1)
    origin, offset, variance = column_moments(1 - x, weights)
    assert (origin[0], offset[0], variance[0]) == pytest.approx((0, 4 / 9, 20 / 81), rel=1e-12)
