"""The number of threads changes no bit of any public call's result."""

import hashlib

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import fastla
from fastla._runtime import team
from fastla._warmup.recipes import RECIPES, Sample

pytestmark = [pytest.mark.process, pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")]


def fingerprint(result):
    if isinstance(result, (tuple, list)) or getattr(result, "dtype", None) == np.dtype(object):
        return [fingerprint(item) for item in result]
    return hashlib.sha256(np.asarray(result).tobytes()).hexdigest() if result is not None else None


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [name for name in RECIPES if name != "kernels"])
def test_1_2_7_and_64_threads(monkeypatch, name, dtype):
    monkeypatch.setattr(team, "_CYCLES_PER_THREAD", 500)  # so that these inputs are cut as far larger ones would be
    sizes, wake = set(), team._pool.wake
    monkeypatch.setattr(team._pool, "wake", lambda count: (sizes.add(count + 1), wake(count)))
    results = []
    for threads in (1, 2, 7, 64):
        with threadpool_limits(1), fastla.num_threads(threads):
            results.append(fingerprint(list(RECIPES[name](name, Sample(np.dtype(dtype), True)))))
        assert results[-1] == results[0]
        assert max(sizes, default=1) == threads
