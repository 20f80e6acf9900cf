import shutil
from pathlib import Path

import numpy as np
import pytest

import fastla
from fastla._runtime.jit import njit

pytestmark = pytest.mark.process

PROBE = """
    from fastla.kernels.probe import outer
    print(outer(1), sum(outer.stats.cache_hits.values()))
"""


@pytest.fixture
def package(tmp_path):
    """A copy of fastla with two more kernels, each in a file of its own."""
    folder = tmp_path / "fastla"
    shutil.copytree(Path(fastla.__file__).parent, folder, ignore=shutil.ignore_patterns("__pycache__"))
    head = "from fastla._runtime.jit import njit\n"
    (folder / "kernels/callee.py").write_text(f"{head}inner = njit(lambda x: x + 1)")
    (folder / "kernels/probe.py").write_text(f"{head}from .callee import inner\nouter = njit(lambda x: inner(x))")
    return folder


def test_the_cache_is_used_and_notices_an_edited_callee_and_a_damaged_entry(python, package, tmp_path):
    def run():
        return python(PROBE, cwd=tmp_path, NUMBA_CACHE_DIR=tmp_path / "cache")

    assert [run(), run()] == ["2 0", "2 1"]
    callee = package / "kernels/callee.py"
    callee.write_text(callee.read_text().replace("+ 1", "+ 10"))
    assert run() == "11 0"
    [entry] = (tmp_path / "cache/fastla").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert [run(), run()] == ["11 0", "11 1"]


def test_without_a_writable_folder_kernels_still_run(python, package, tmp_path):
    (tmp_path / "file").touch()
    assert python(PROBE, cwd=tmp_path, NUMBA_CACHE_DIR=tmp_path / "file/cache") == "2 0"


def test_one_compile_serves_every_layout(monkeypatch, tmp_path):
    monkeypatch.setattr("fastla._runtime.cache.cache_folders", lambda: [tmp_path])
    corner = njit(lambda m, i: m[i, m.cols - 1] + m.T[0, i])
    a = np.arange(24.0).reshape(4, 6)
    for m in (a, a.T, a[::-1, ::2], np.broadcast_to(a[0], (3, 6))):
        assert corner(m, 1) == corner(m, np.int32(1)) == m[1, -1] + m[1, 0]
    assert len(corner.overloads) == 1
    with pytest.raises(TypeError, match="contiguous vectors"):
        corner(a[:, 0], 1)


@pytest.mark.parametrize(("features", "row"), [("+avx,+avx2,+avx512f", "avx512"), ("+avx,+avx2", "avx2"), ("", "sse")])
def test_the_vector_width_follows_numbas_target(python, features, row):
    script = "import platform; from fastla._runtime.machine import MACHINE; print(MACHINE.name, platform.machine())"
    name, machine = python(script, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=features, FASTLA_ISA=None).split()
    assert name == ("neon" if machine in ("aarch64", "arm64") else row)


def test_names_are_lazy_and_array_functions_leave_scikit_learn_alone(python):
    script = """
        import sys, threading, fastla
        assert "numba" not in sys.modules and threading.active_count() == 1
        fastla.rbf_kernel(fastla.matmul([[1.0]], [[2.0]]))
        assert "sklearn" not in sys.modules
        print(fastla.SVC is fastla.svm.SVC, all(hasattr(fastla, name) for name in dir(fastla)))
    """
    assert python(script) == "True True"
