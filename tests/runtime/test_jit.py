import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fastla
from fastla._runtime import cache
from fastla._runtime.jit import njit
from fastla._runtime.machine import VECTOR_BYTES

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


def test_the_cache_is_used_and_notices_an_edited_callee_a_damaged_entry_and_an_upgrade(python, package, tmp_path):
    def run():
        return python(PROBE, cwd=tmp_path, NUMBA_CACHE_DIR=tmp_path / "cache")

    assert [run(), run()] == ["2 0", "2 1"]
    callee = package / "kernels/callee.py"
    callee.write_text(callee.read_text().replace("+ 1", "+ 10"))
    assert run() == "11 0"
    [entry] = (tmp_path / "cache/fastla").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert [run(), run()] == ["11 0", "11 1"]
    (package / "__init__.py").write_text('__version__ = "99"')
    assert run() == "11 0"


def test_without_a_writable_folder_kernels_still_run(python, package, tmp_path):
    (tmp_path / "file").touch()
    assert python(PROBE, cwd=tmp_path, NUMBA_CACHE_DIR=tmp_path / "file/cache") == "2 0"


def test_on_a_full_disk_kernels_still_run_and_leave_no_file(python, package, tmp_path):
    pytest.importorskip("resource")
    script = "\n    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))" + PROBE
    assert python(script, cwd=tmp_path, NUMBA_CACHE_DIR=tmp_path / "cache") == "2 0"
    assert list((tmp_path / "cache/fastla").iterdir()) == []


def test_the_users_folder_serves_if_the_package_is_not_writable(monkeypatch, tmp_path):
    (tmp_path / "package").touch()
    monkeypatch.setattr(cache, "_PACKAGE", tmp_path / "package")
    monkeypatch.setattr(cache.config, "CACHE_DIR", "")
    monkeypatch.setattr(cache, "user_cache_dir", lambda *_: tmp_path / "user")
    for hits in (0, 1):
        kernel = njit(lambda x: x + 3)
        assert (kernel(1), sum(kernel.stats.cache_hits.values())) == (4, hits)
    monkeypatch.setattr(cache, "user_cache_dir", lambda *_: "~/.cache/fastla")
    assert cache.cache_folders() == [tmp_path / "package/__pycache__/kernels"]


@pytest.mark.slow
def test_eight_cold_starts_at_once_with_mixed_dtypes(python, tmp_path):
    script = """
        import os, numpy as np, fastla
        from numba.core import event
        x = np.arange(60).reshape(12, 5)
        with event.install_recorder("numba:compile") as compiles:
            for dtype in os.environ["DTYPES"].split():
                assert np.array_equal(fastla.gram(x.astype(dtype)), x.T @ x)
        print(bool(compiles.buffer))
    """
    with ThreadPoolExecutor(8) as pool:
        orders = ["f4 f8", "f8 f4", "f4", "f8"] * 2
        assert "True" in list(pool.map(lambda order: python(script, NUMBA_CACHE_DIR=tmp_path, DTYPES=order), orders))
    assert python(script, NUMBA_CACHE_DIR=tmp_path, DTYPES="f4 f8") == "False"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_model_pickled_under_one_vector_width_predicts_under_another(python, tmp_path):
    X = np.random.default_rng(0).random((300, 40))
    y = np.arange(300) % 3
    pairs = np.c_[np.arange(300) % 23, np.arange(300) % 41]
    calls = [(fastla.Linear(40, 70, dtype=float).freeze(), "__call__", (X,))]
    for kind in (getattr(fastla, name) for name in fastla.__all__):
        if hasattr(kind, "fit"):
            rows = pairs if hasattr(kind, "recommend") else X
            method = next(m for m in ("decision_function", "predict", "transform", "kneighbors") if hasattr(kind(), m))
            calls.append((kind().fit(rows, y + 1), method, (rows[:99],)))
    assert len(calls) > 20
    cases = [(model, method, args, getattr(model, method)(*args)) for model, method, args in calls]
    (tmp_path / "cases").write_bytes(pickle.dumps(cases))
    script = """
        import os, pickle, numpy as np
        from fastla._runtime.machine import VECTOR_BYTES
        for model, method, args, answer in pickle.load(open(os.environ["CASES"], "rb")):
            np.testing.assert_allclose(getattr(model, method)(*args), answer, 1e-5, 1e-6, err_msg=repr(model))
        print(VECTOR_BYTES)
    """
    row, width = ("avx2", "32") if VECTOR_BYTES == 16 else ("sse", "16")
    assert python(script, CASES=tmp_path / "cases", FASTLA_ISA=row) == width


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
        fastla.kernels.gram_matrix, fastla.linalg, fastla.nn, fastla.pairwise, fastla.embeddings
        fastla.lstsq([[1.0], [2.0]], [1, 2]), fastla.svd([[1.0, 2], [3, 4]], 1), fastla.top_k([[1.0]], [[1.0]], 1)
        assert "sklearn" not in sys.modules
        print(fastla.SVC is fastla.svm.SVC, all(hasattr(fastla, name) for name in dir(fastla)))
    """
    assert python(script) == "True True"
