"""Sharing out the threads among jobs that are each partly serial."""

import contextvars
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastla._runtime.threads import get_num_threads, num_threads

Job = TypeVar("Job")
Result = TypeVar("Result")


def side_by_side(
    func: Callable[[Job], Result], jobs: Sequence[Job], stop: threading.Event | None = None
) -> Generator[Result, None, None]:
    """``map(func, jobs)``, each job with its share of the threads. `stop` is set once no more results are wanted."""
    threads = get_num_threads()
    if (workers := min(threads, len(jobs))) < 2:
        yield from map(func, jobs)
        return
    short = len(jobs) % workers  # the jobs of a last round that would leave threads idle

    def run(place: int) -> Result:
        with num_threads(threads // (short if place >= len(jobs) - short else workers)):
            return func(jobs[place])

    pool, context = ThreadPoolExecutor(workers), contextvars.copy_context()  # which holds NumPy's error state
    try:
        yield from pool.map(lambda place: context.copy().run(run, place), range(len(jobs)))
    finally:
        if stop:
            stop.set()
        pool.shutdown(cancel_futures=True)
