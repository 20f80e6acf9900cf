import inspect
import pkgutil
import re
from importlib import import_module

import pytest

import fastla
from fastla._cli import main
from fastla._runtime import cache
from fastla._runtime.jit import Kernel
from fastla._warmup import _expanded
from fastla._warmup.recipes import RECIPES

pytestmark = pytest.mark.process


def test_every_public_call_that_has_kernels_has_a_recipe():
    plain = {"AnalogyResult", "MercerResult", "get_num_threads", "num_threads", "set_num_threads", "warmup"}
    metrics = {f"{name}_at_k" for name in ("map", "ndcg", "precision", "recall")}
    assert set(fastla.__all__) - set(RECIPES) == plain | {"holdout_split", "ranking_metrics"} | metrics


def test_choosing_names():
    assert _expanded(["svm", "PCA", "SVC", "num_threads"]) == ["SVC", "SVR", "OneClassSVM", "SVCCV", "svc_path", "PCA"]
    with pytest.raises(ValueError, match="'SCV' is not a class"):
        fastla.warmup("SCV")
    with pytest.raises(ValueError, match="float32 or float64"):
        fastla.warmup(dtype=int)


def test_the_command_shows_progress_and_reports_errors(capsys, monkeypatch):
    monkeypatch.setattr(cache, "unsaved", [])
    assert main(["warmup", "gram", "Adam", "--dtype", "float32", "--no-sparse"]) == 0
    assert re.search(r"Compiling: 100%.*2/2", capsys.readouterr().err)
    assert (main(["warmup", "gram", "--quiet"]), capsys.readouterr().err) == (0, "")
    assert main(["warmup", "SCV"]) == 1
    assert capsys.readouterr().err.startswith("fastla warmup: 'SCV'")


def test_a_cache_that_cannot_be_written_is_an_error(python, tmp_path):
    script = """
        import fastla
        try:
            fastla.warmup(verbose=False)
        except OSError as error:
            print(error)
    """
    (tmp_path / "file").touch()
    assert str(tmp_path / "file/cache") in python(script, NUMBA_CACHE_DIR=tmp_path / "file/cache")


def test_a_warmup_on_one_thread_serves_a_process_with_several(python, tmp_path):
    python("import fastla; fastla.warmup('Adam', dtype='float32')", NUMBA_CACHE_DIR=tmp_path, FASTLA_NUM_THREADS=1)
    script = """
        import threading, numpy as np, fastla
        from numba.core import event
        w = np.zeros(1 << 20, np.float32)
        with event.install_recorder("numba:compile") as compiles:
            fastla.Adam([w], lr=0.5).step([np.ones_like(w)])
        print(np.allclose(w, -0.5), threading.active_count(), len(compiles.buffer))
    """
    assert python(script, NUMBA_CACHE_DIR=tmp_path, FASTLA_NUM_THREADS=2) == "True 2 0"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Ridge", "PCA", "LogisticRegression"])
def test_after_its_own_warmup_an_estimator_needs_no_other_kernel_at_any_size(python, name):
    script = f"""
        import fastla, numpy as np
        from tests.warmup.test_warmup import entry_kernels
        fastla.warmup("{name}", dtype="float32", sparse=False, verbose=False)
        before = {{kernel: len(kernel.overloads) for kernel in entry_kernels()}}
        for shape in (30, 3), (3000, 4), (20_000, 5), (10_000, 40), (60, 2000):
            X, model = np.random.default_rng(0).random(shape, np.float32), fastla.{name}()
            model.fit(X, np.arange(len(X)) % 3)
            model.transform(X) if hasattr(model, "transform") else model.predict(X)
        print([kernel.__name__ for kernel, count in before.items() if len(kernel.overloads) > count])
    """
    assert python(script) == "[]"


@pytest.mark.slow
def test_a_full_warmup_reaches_every_kernel_that_python_calls(python):
    script = """
        import fastla
        from tests.warmup.test_warmup import entry_kernels
        fastla.warmup(verbose=False)
        print(len(entry_kernels()) > 40, sorted(kernel.__name__ for kernel in entry_kernels() if not kernel.overloads))
    """
    assert python(script) == "True []"


def entry_kernels():
    """Those that a module outside `fastla.kernels` names, as ``NAME`` or as ``kernel.NAME``."""
    found = []
    for _, name, _ in pkgutil.walk_packages(fastla.__path__, "fastla."):
        if not name.startswith(("fastla.__main__", "fastla._runtime", "fastla.kernels")):
            module = import_module(name)
            attributes = re.findall(r"\bkernel\.(\w+)", inspect.getsource(module))
            found += [*vars(module).values(), *(getattr(vars(module).get("kernel"), a, None) for a in attributes)]
    return {kernel for kernel in found if isinstance(kernel, Kernel)}
