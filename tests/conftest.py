import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from fastla._runtime.jit import Kernel
from tests.guard import guarded_call

settings.register_profile(
    "fastla", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("fastla")


def pytest_addoption(parser):
    parser.addoption("--guard", action="store_true", help="put guard pages around every array that a kernel gets")


def pytest_configure(config):
    config.addinivalue_line("markers", "process: tests a whole process, so a run at another vector width leaves it out")
    config.addinivalue_line("markers", "estimator_checks: tests scikit-learn's protocol, and is left out likewise")
    config.addinivalue_line("markers", "slow: runs only with -m slow")
    if config.getoption("numprocesses"):  # the workers' spinning BLAS threads would starve each other
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if config.getoption("--guard"):
        Kernel.__call__ = guarded_call


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return request.param


@pytest.fixture
def data_folder():
    """The public data sets; a test that needs them is skipped without ``FASTLA_DATA``."""
    return Path(os.environ.get("FASTLA_DATA") or pytest.skip("FASTLA_DATA is not set"))


@pytest.fixture
def python():
    """Run a script in a new interpreter, with extra environment variables (None unsets one); return its output."""

    def run(script, *, cwd=None, status=0, **variables):
        env = {name: str(value) for name, value in (os.environ | variables).items() if value is not None}
        command = [sys.executable, "-c", textwrap.dedent(script)]
        done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=600)
        assert done.returncode == status, done.stderr
        return done.stdout.strip()

    return run
