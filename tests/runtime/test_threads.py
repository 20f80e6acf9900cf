import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastla
from fastla._runtime.container import cpu_quota, memory_quota
from fastla._runtime.jit import njit
from fastla._runtime.team import atomic_add, atomic_read, launch, parallel, solo
from fastla._runtime.threads import MAX_THREADS, threads_for_jobs

pytestmark = pytest.mark.process
VARIABLES = ("FASTLA_NUM_THREADS", "NUMBA_NUM_THREADS", "OMP_NUM_THREADS")


@pytest.fixture
def default_threads(monkeypatch):
    """The default on a machine with 8 CPUs, given some environment variables."""

    def read(limit=MAX_THREADS, **variables):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
        monkeypatch.setattr("fastla._runtime.threads.cpu_quota", lambda: limit)
        for name in VARIABLES:
            monkeypatch.setenv(name, variables.get(name.split("_")[0], ""))
        fastla.set_num_threads(None)
        return fastla.get_num_threads()

    yield read
    fastla.set_num_threads(None)


def test_the_default(default_threads):
    assert default_threads() == 8
    assert default_threads(limit=3) == 3
    assert default_threads(OMP="2,1") == 2
    assert default_threads(OMP="2", NUMBA="4") == 4
    assert default_threads(OMP="64") == default_threads(OMP="0") == default_threads(OMP="many") == 8
    assert default_threads(FASTLA="12", NUMBA="4") == 12
    with pytest.raises(ValueError, match="FASTLA_NUM_THREADS"):
        default_threads(FASTLA="many")


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ("0::/a/b", {"a/b/memory.max": "max\n", "a/memory.max": "4096\n", "memory.max": "8192\n"}, 4096),
        ("4:memory:/x", {"memory/x/memory.limit_in_bytes": "512\n"}, 512),
    ],
)
def test_container_quota(tmp_path, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    quota = memory_quota if "memory" in str(files) else cpu_quota
    assert quota(tmp_path, tmp_path / "membership") == expected


def test_setting_the_count(default_threads):
    default_threads()
    fastla.set_num_threads(5)
    with fastla.num_threads(3), ThreadPoolExecutor(1) as other:
        assert (fastla.get_num_threads(), other.submit(fastla.get_num_threads).result()) == (3, 5)
        assert [threads_for_jobs(n) for n in (None, -1, -2, -9, 7)] == [3, 3, 2, 1, 7]
    assert fastla.get_num_threads() == 5
    for bad in (0, 1.5, True, "2", MAX_THREADS + 1):
        with pytest.raises(ValueError, match="n must be a number of threads"):
            fastla.set_num_threads(bad)


@parallel
def count(task, worker, counts, limit):
    counts[task] += 1 if worker < limit else 1000


@parallel
def count_inside(task, worker, team, counts):
    count(team, counts.cols, counts[task], 1)


@njit
def many_steps(team, counts, limit):
    for _ in range(200):
        count(team, counts.rows * counts.cols, counts.ptr, limit)
        count_inside(team, counts.rows, solo(team), counts)


@parallel
def meet(task, worker, arrived):
    atomic_add(arrived, 1)
    for _ in range(1 << 34):
        if atomic_read(arrived) == 2:
            arrived[1 + worker] = 1
            break


@njit
def both(team, arrived):
    meet(team, 2, arrived)


def test_the_launcher(monkeypatch, tmp_path):
    monkeypatch.setattr("fastla._runtime.cache.cache_folders", lambda: [tmp_path])
    arrived = np.zeros(3, np.int64)
    launch(both, 2, arrived)
    assert arrived.tolist() == [2, 1, 1]

    def run(threads):
        counts = np.zeros((5, 7), np.int64)
        launch(many_steps, threads, counts, threads)
        return set(counts.flat)

    with ThreadPoolExecutor(8) as callers:
        assert list(callers.map(run, [1, 2, 16, 3] * 20)) == [{400}] * 80
    assert launch(lambda team: run(4), 2) == {400}


def test_after_fork_and_at_exit(python):
    script = """
        import atexit, os, threading, numpy as np
        def check():
            assert np.array_equal(fastla.matmul(a, a), np.full((300, 300), 300))
            return sum(thread.name.startswith("fastla") for thread in threading.enumerate())
        atexit.register(lambda: print(check()))
        import fastla
        a = np.ones((300, 300))
        print(check(), flush=True)
        threading.Thread(target=lambda: [check() for _ in range(300)]).start()
        for _ in range(5):
            if os.fork() == 0:
                os._exit(check())
            print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(script, FASTLA_NUM_THREADS=3).split() == ["2"] * 6 + ["0"]


def test_the_blas_limit_is_restored_after_overlapping_blocks(python):
    script = """
        import threading, scipy.linalg
        from threadpoolctl import threadpool_info
        from fastla._runtime.blas import single_blas_thread
        def counts():
            return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}
        entered, leave = threading.Event(), threading.Event()
        def hold():
            with single_blas_thread():
                entered.set()
                leave.wait()
        before, other = counts(), threading.Thread(target=hold)
        with single_blas_thread():
            other.start()
            entered.wait()
            during = counts()
        leave.set()
        other.join()
        print(during <= {1}, counts() == before)
    """
    assert python(script, OPENBLAS_NUM_THREADS=2) == "True True"


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_helpers_keep_off_the_callers_cpu_and_follow_its_affinity(python):
    python(
        """
        import os, threading, numpy as np, fastla
        from fastla._runtime import team
        a, allowed = np.ones((300, 300)), os.sched_getaffinity(0)
        fastla.set_num_threads(2)
        for cpu, mask in (min(allowed), allowed), (max(allowed), allowed), (min(allowed), {min(allowed)}):
            team.current_cpu = lambda: cpu
            os.sched_setaffinity(0, mask)
            assert (fastla.matmul(a, a) == 300).all()
            [helper] = [thread for thread in threading.enumerate() if thread.name == "fastla-1"]
            assert os.sched_getaffinity(helper.native_id) == (mask - {cpu} or mask)
            assert os.sched_getaffinity(0) == mask
        """
    )
