"""fastla inside someone else's process."""

import os
import textwrap

import pytest

pytestmark = pytest.mark.process
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

# `right()` takes the helper threads and the BLAS limit, and checks the answers against NumPy's.
PRELUDE = """
import os, sys, threading, numpy as np, scipy.linalg, fastla
from threadpoolctl import threadpool_info
rng = np.random.default_rng(0)
X = rng.normal(size=(900, 3)) @ rng.normal(size=(3, 700)) + 1e-3 * rng.normal(size=(900, 700))
product = X[:200] @ X.T
values = np.linalg.eigvalsh(X.T @ X)[:-3:-1] ** 0.5
def right():
    return np.allclose(fastla.matmul(X[:200], X.T), product) and np.allclose(fastla.svd(X, 2)[1], values)
def blas():
    return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]
def helpers():
    return sum(thread.name.startswith("fastla") for thread in threading.enumerate())
def in_child(check):
    if os.fork() == 0:
        import signal
        signal.alarm(500)
        os._exit(not check())
    return os.wait()[1] == 0
"""


@pytest.fixture
def host(python):
    def run(script, **variables):
        settings = {"FASTLA_NUM_THREADS": 3, "OPENBLAS_NUM_THREADS": 2, "OPENBLAS_THREAD_TIMEOUT": 4}
        return python(PRELUDE + textwrap.dedent(script), **settings | variables)

    return run


def test_importing_compiles_nothing_and_calls_change_no_setting(python):
    script = """
        import gc, multiprocessing, os, pickle, random, signal, sys, threading, warnings
        import numba, numpy as np, sklearn.svm, threadpoolctl
        from numba.core import event
        def settings():
            return {
                "environment": dict(os.environ),
                "numba": {name: value for name, value in vars(numba.config).items() if name.isupper()},
                "numba's threads": numba.np.ufunc.parallel._is_initialized,
                "blas": [library["num_threads"] for library in threadpoolctl.threadpool_info()],
                "random": (random.getstate(), pickle.dumps(np.random.get_state())),
                "start method": multiprocessing.get_start_method(allow_none=True),
                "python": (gc.isenabled(), sys.getrecursionlimit(), signal.getsignal(signal.SIGINT), np.geterr()),
                "subnormals": np.float64(5e-324) * 1 > 0,
            }
        before = settings()
        with event.install_recorder("numba:compile") as compiles:
            import fastla
            [getattr(fastla, name) for name in dir(fastla)], fastla.kernels.gram_matrix
        assert not compiles.buffer and threading.active_count() == 1
        X = np.random.default_rng(0).random((2000, 30))
        fastla.SVC().fit(X, X[:, 0] > 0.5).predict(X), fastla.Lasso(0.01).fit(X, X[:, 0]), fastla.PCA(2).fit(X)
        print([name for name, value in settings().items() if value != before[name]])
    """
    assert python(script, OPENBLAS_NUM_THREADS=2, FASTLA_NUM_THREADS=2) == "[]"


def test_eight_threads_at_once(host):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        def job(i):
            y = X[:, i % 4]
            models = fastla.Lasso(0.01).fit(X[:, :40], y), fastla.SVC().fit(X[:, :40], y > 0)
            return right(), np.r_[models[0].predict(X[:, :40]), models[1].decision_function(X[:, :40])]
        before = blas()
        with ThreadPoolExecutor(8) as pool:
            together = list(pool.map(job, range(24)))
        alone = [job(i)[1] for i in range(4)] * 6
        print(all(ok and np.allclose(a, b) for (ok, a), b in zip(together, alone)), blas() == before, helpers())
    """
    assert host(script) == "True True 2"


def test_joblib_threads_share_the_helpers_and_its_processes_share_the_cpus(host):
    script = """
        from joblib import Parallel, cpu_count, delayed
        def job():
            return right(), fastla.get_num_threads(), helpers()
        for backend, most in ("threading", fastla.get_num_threads()), ("loky", max(1, cpu_count() // 2)):
            results = Parallel(2, backend=backend)(delayed(job)() for _ in range(4))
            print(all(ok and started < threads <= most for ok, threads, started in results))
    """
    assert host(script, FASTLA_NUM_THREADS=None, NUMBA_NUM_THREADS=None, OMP_NUM_THREADS=None) == "True\nTrue"


@forks
def test_a_fork_lifts_the_blas_limit_of_another_thread_and_keeps_its_own(host):
    script = """
        from fastla._runtime.blas import single_blas_thread
        before, entered, leave = blas(), threading.Event(), threading.Event()
        def usable():
            with single_blas_thread():
                during = blas()
            return set(during) <= {1} and right() and blas() == before
        def hold():
            with single_blas_thread():
                entered.set()
                leave.wait()
        right()
        other = threading.Thread(target=hold)
        other.start()
        entered.wait()
        print(in_child(lambda: blas() == before and usable()))
        leave.set()
        other.join()
        block = single_blas_thread()
        with block:
            print(in_child(lambda: set(blas()) <= {1} and not block.__exit__(None, None, None) and usable()))
        print(usable())
    """
    assert host(script) == "True\nTrue\nTrue"


# `on_compile(action)` calls `action` once, from inside the next compile.
COMPILING = """
import os, signal, threading, time, numpy as np, fastla
from numba.core import event
def right(dtype):
    return np.allclose(fastla.kernels.cholesky_solve(4 * np.eye(3, dtype=dtype), np.ones(3, dtype)), 0.25)
def on_compile(action):
    class Listener(event.Listener):
        def on_start(self, _, actions=[action]):
            if actions:
                actions.pop()()
        def on_end(self, _):
            pass
    event.register("numba:compile", Listener())
"""


@forks
def test_a_fork_while_another_thread_compiles(python, tmp_path):
    script = """
        compiling = threading.Event()
        on_compile(compiling.set)
        threading.Thread(target=right, args=("f8",)).start()
        compiling.wait()
        if os.fork() == 0:
            signal.alarm(500)
            os._exit(not right("f4"))
        print(os.wait()[1])
    """
    assert python(COMPILING + textwrap.dedent(script), NUMBA_CACHE_DIR=tmp_path) == "0"


def test_ctrl_c_does_not_break_off_a_compile(python, tmp_path):
    script = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        caught = threading.Event()
        on_compile(lambda: (time.sleep(0.2), os.kill(os.getpid(), signal.SIGINT), caught.wait(500)))
        try:
            right("f8")
        except KeyboardInterrupt:
            caught.set()
            print(right("f8") if os.environ["AGAIN"] else "exit")
    """
    for again, expected in ("", "exit"), ("1", "True"):
        cache = tmp_path / expected
        assert python(COMPILING + textwrap.dedent(script), NUMBA_CACHE_DIR=cache, AGAIN=again) == expected
        assert len(list(cache.glob("fastla/*"))) == 1


def test_ctrl_c_in_mid_fit(host):
    script = """
        import signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        A, before = np.abs(X[:, :60]) + rng.random((900, 60)), blas()
        pairs, forever = np.argwhere(X > 2), 10**9
        for model, data in [
            (fastla.NMF(20, tol=0), (A,)),
            (fastla.MLPRegressor(n_iter_no_change=forever), (A, X[:, 0])),
            (fastla.ImplicitALS(16, 0.1), (pairs, 1)),
        ]:
            model.set_params(max_iter=2).fit(*data)
            fitted = {name: value for name, value in vars(model).items() if name.endswith("_")}
            model.set_params(max_iter=forever)
            try:
                threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
                model.fit(*data)
            except KeyboardInterrupt:
                print(all(vars(model)[name] is value for name, value in fitted.items()), blas() == before, right())
    """
    assert host(script).split() == ["True"] * 9


@pytest.mark.parametrize("layer", ["default", pytest.param("workqueue", marks=pytest.mark.slow)])
def test_beside_the_hosts_prange(host, layer):
    script = """
        import numba
        @numba.njit(parallel=True, nogil=True)
        def total(x):
            result = 0.0
            for i in numba.prange(len(x)):
                result += x[i]
            return result
        flat, verdicts = X.ravel(), []
        total(flat)
        other = threading.Thread(target=lambda: verdicts.extend(right() for _ in range(5)))
        other.start()
        while other.is_alive():
            assert np.isclose(total(flat), flat.sum())
        print(verdicts == [True] * 5, numba.get_num_threads(), not hasattr(os, "fork") or in_child(right))
    """
    assert host(script, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS=2, OMP_WAIT_POLICY="passive") == "True 2 True"


def test_exit_while_a_daemon_thread_computes(host):
    script = """
        started = threading.Event()
        def spin():
            while True:
                fastla.matmul(X, X.T)
                started.set()
        threading.Thread(target=spin, daemon=True).start()
        print(started.wait())
    """
    assert host(script) == "True"


def test_the_first_import_and_compile_can_be_at_exit(python, tmp_path):
    script = """
        import atexit
        @atexit.register
        def last():
            import numpy as np, fastla
            print(fastla.kernels.cholesky_solve(4 * np.eye(1), np.ones(1))[0])
    """
    assert python(script, NUMBA_CACHE_DIR=tmp_path) == "0.25"


@pytest.mark.parametrize("variable", ["NUMBA_DISABLE_JIT", pytest.param("NUMBA_BOUNDSCHECK", marks=pytest.mark.slow)])
def test_a_host_that_debugs_its_own_numba_code(python, tmp_path, variable):
    script = """
        import numba, numpy as np, fastla
        X = np.random.default_rng(0).random((50, 3))
        print(np.allclose(numba.njit(lambda x: fastla.kernels.gram_matrix(x))(X), X.T @ X))
    """
    assert python(script, NUMBA_CACHE_DIR=tmp_path, **{variable: 1}) == "True"
