"""Keeping the helper threads off the caller's CPU.

Linux often wakes a thread on the CPU of its waker, above all in a virtual machine. Both then share that CPU for
milliseconds while another idles, so a short parallel job gains nothing.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterable

current_cpu: Callable[[], int] = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else lambda: -1


def keep_off(cpu: int, thread_ids: Iterable[int]) -> None:
    """Let these threads run wherever the calling thread may, but for `cpu` if there is another."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            allowed = os.sched_getaffinity(0)
            for thread_id in thread_ids:
                os.sched_setaffinity(thread_id, allowed - {cpu} or allowed)
