"""Holding BLAS to one thread, whose idle threads would otherwise spin on fastla's cores."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

_held = threading.Lock()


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
    held = _held
    if not held.acquire(blocking=False):
        yield
        return
    try:
        with _libraries().limit(limits=1):
            yield
    finally:
        held.release()


def _after_fork() -> None:
    global _held
    _held = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
