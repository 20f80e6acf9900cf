"""How many threads fastla uses."""

import contextlib
import contextvars
import functools
import numbers
import os
from collections.abc import Iterator

from fastla._runtime.container import cpu_quota

MAX_THREADS = 1024
_VARIABLES = ("FASTLA_NUM_THREADS", "NUMBA_NUM_THREADS", "OMP_NUM_THREADS")

_chosen: int | None = None
_scoped: contextvars.ContextVar[int | None] = contextvars.ContextVar("fastla_threads", default=None)


@functools.cache
def _default() -> int:
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cpus = int(min(visible, cpu_quota(), MAX_THREADS))
    for name in _VARIABLES:
        text = os.environ.get(name, "").split(",")[0].strip()  # OpenMP allows one count a nesting level
        count = int(text) if text.isdecimal() else 0
        if name == "FASTLA_NUM_THREADS" and text:
            return _checked(count or text, name)
        if count:
            return min(count, cpus)
    return cpus


def _checked(n: object, name: str = "n") -> int:
    if not isinstance(n, numbers.Integral) or isinstance(n, bool) or not 1 <= int(n) <= MAX_THREADS:
        raise ValueError(f"{name} must be a number of threads from 1 to {MAX_THREADS}; got {n!r}.")
    return int(n)


def get_num_threads() -> int:
    """Return the most threads that a call made from here would use."""
    return _scoped.get() or _chosen or _default()


def set_num_threads(n: int | None) -> None:
    """Set the number of threads for the whole process.

    Parameters
    ----------
    n : int or None
        None restores the default: ``FASTLA_NUM_THREADS`` if set; otherwise the CPUs that affinity and the container's
        quota allow, capped by ``NUMBA_NUM_THREADS`` or else ``OMP_NUM_THREADS``.
    """
    global _chosen
    _chosen = None if n is None else _checked(n)
    _default.cache_clear()


@contextlib.contextmanager
def num_threads(n: int) -> Iterator[None]:
    """Use `n` threads inside a ``with`` block. Other Python threads keep their own count."""
    token = _scoped.set(_checked(n))
    try:
        yield
    finally:
        _scoped.reset(token)


def threads_for_jobs(n_jobs: int | None) -> int:
    """The threads that an ``n_jobs`` parameter asks for: None and -1 mean the current count, -2 one fewer."""
    if n_jobs is None or (isinstance(n_jobs, numbers.Integral) and n_jobs < 0):
        return max(1, get_num_threads() + 1 + (n_jobs or -1))
    return _checked(n_jobs, "n_jobs")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_default.cache_clear)
