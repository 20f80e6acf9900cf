"""Holding BLAS to one thread, whose idle threads would otherwise spin on fastla's cores."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.Lock()
_holders: list[int] = []  # the thread of each open block
_limit: Any = None


@functools.cache
def _libraries() -> Any:
    import scipy.linalg  # noqa: F401  (it loads a BLAS of its own)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def single_blas_thread() -> Iterator[None]:
    """The limit is process-wide, so the first block to open sets it and the last to close restores it."""
    global _limit
    try:
        with _lock:
            _holders.append(threading.get_ident())
            _limit = _limit or _libraries().limit(limits=1)
        yield
    finally:
        with _lock:
            _holders.remove(threading.get_ident())
            _restore_if_free()


def _restore_if_free() -> None:
    global _limit
    if _limit and not _holders:
        _limit.restore_original_limits()
        _limit = None


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _holders[:] = [ident for ident in _holders if ident == threading.get_ident()]
    _restore_if_free()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
