"""Holding BLAS to one thread, whose idle threads would otherwise spin on fastla's cores."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

_changing = threading.RLock()  # a fork waits for it, so that the child sees a limit either whole or not at all
_limits: dict[int, contextlib.ExitStack] = {}  # at most one, under the thread that set it


@functools.cache
def _libraries() -> Any:
    import scipy.linalg  # noqa: F401  (it loads a BLAS of its own)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def single_blas_thread() -> Iterator[None]:
    """The limit may be process-wide, and only the thread that set it can lift it. So one block at a time owns it.

    A block that opens meanwhile changes nothing, and therefore cannot mistake the limit for the value to restore.
    """
    libraries, thread, limit = _libraries(), threading.get_ident(), contextlib.ExitStack()
    try:
        with _changing:
            if not _limits:
                _limits[thread] = limit
                limit.enter_context(libraries.limit(limits=1))
        yield
    finally:
        if _limits.get(thread) is limit:
            _lift(thread)


def _lift(thread: int) -> None:
    with _changing:
        _limits.pop(thread).close()


def _after_fork() -> None:
    """Lift the limit of a thread that the child does not have."""
    _changing.release()
    for thread in _limits.keys() - {threading.get_ident()}:
        _lift(thread)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_changing.acquire, after_in_parent=_changing.release, after_in_child=_after_fork)
