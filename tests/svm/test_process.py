"""What a fit does to the process that runs it."""

import tracemalloc

import numpy as np
import pytest

from fastla import SVC, OneClassSVM
from fastla._solvers.svm import run
from tests.svm.certificate import violation

pytestmark = pytest.mark.process


@pytest.mark.parametrize("density", [1, 0.15])
def test_memory_is_the_cache_plus_one_copy_of_x(blobs, density):
    X, y = blobs(6000, 300, 3, density)
    model = SVC(cache_size=16, tol=1e-4).fit(X, y)
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= (16 << 20) + X.nbytes + model.support_vectors_.nbytes


@pytest.mark.parametrize("classes", [2, 7])
def test_stopping_after_every_step_changes_no_bit(blobs, monkeypatch, classes):
    X, y = blobs(700, 5, classes)
    whole = SVC(C=10).fit(X, y)
    monkeypatch.setattr(run, "_STEP_CYCLES", 1.0)
    monkeypatch.setattr(run, "_CHUNK", (1024, 1024))
    assert np.array_equal(SVC(C=10).fit(X, y).dual_coef_, whole.dual_coef_)


def test_long_updates_are_cut_into_steps(blobs, monkeypatch):
    X, _ = blobs(700)
    monkeypatch.setattr(run, "_STEP_CYCLES", 1.0)
    assert violation(OneClassSVM().fit(X), X) <= 1e-3


def test_ctrl_c_ends_a_fit_of_hours_and_leaves_the_earlier_one(python):
    script = """
        import os, signal, threading, numpy as np
        from fastla import SVC
        signal.signal(signal.SIGINT, signal.default_int_handler)
        X = np.random.default_rng(0).normal(size=(1_000_000, 20))
        y = np.arange(len(X)) % 2
        model = SVC(C=100).fit(X[:1500], y[:1500])
        before = model.decision_function(X[:500])
        threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            model.fit(X, y)
        except KeyboardInterrupt:
            print(np.array_equal(model.decision_function(X[:500]), before))
    """
    assert python(script) == "True"
