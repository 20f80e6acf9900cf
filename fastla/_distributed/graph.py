"""Tasks, trees of merges, and what the scheduler in use can hold."""

import contextlib
import uuid
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import dask
from dask.base import get_scheduler
from dask.delayed import Delayed
from dask.system import CPU_COUNT
from dask.utils import funcname

from fastla._runtime.blas import single_blas_thread
from fastla._runtime.threads import num_threads
from fastla._solvers.moments import require_memory

FAN_IN = 4


def task(func: Callable[..., Any], *inputs: Any) -> Delayed:
    """``func(*inputs)`` on one thread, since Dask runs a task for each core. Bind constants to `func` with `partial`.

    A task must not change its inputs, as it is run again if its worker is lost.
    """
    key = f"{funcname(func).strip('_<>')}-{uuid.uuid4().hex}"  # the scheduler learns how long tasks take by name
    return dask.delayed(partial(_alone, func), name=key, traverse=False)(*inputs, dask_key_name=key)


def _alone(func: Callable[..., Any], *inputs: Any) -> Any:
    with num_threads(1), single_blas_thread():
        return func(*inputs)


def tree(merge: Callable[[list[Any]], Any], parts: Sequence[Delayed]) -> Delayed:
    """The parts merged a few at a time, in a fixed order. Those that are None are left out."""
    while len(parts) > 1:
        parts = [task(partial(_merge, merge), *parts[at : at + FAN_IN]) for at in range(0, len(parts), FAN_IN)]
    return parts[0]


def _merge(merge: Callable[[list[Any]], Any], *parts: Any) -> Any:
    present = [part for part in parts if part is not None]
    return merge(present) if len(present) > 1 else present[0] if present else None


def compute(*values: Any) -> tuple[Any, ...]:
    with single_blas_thread():  # for the whole run, in case the tasks are threads of this process
        return dask.compute(*values)


def persist(values: Sequence[Delayed]) -> list[Delayed]:
    """The same values, kept by the workers."""
    with single_blas_thread():
        return list(dask.persist(*values))


def _workers() -> dict[str, dict[str, Any]]:
    """Those of the cluster in use, by address; none for a local scheduler."""
    client = getattr(get_scheduler(), "__self__", None)
    return {} if client is None else client.scheduler_info(n_workers=-1)["workers"]


def cores() -> list[str | None]:
    """For each task that can run at once, the address of its worker, or None for a local scheduler."""
    found: list[str | None] = [name for name, worker in sorted(_workers().items()) for _ in range(worker["nthreads"])]
    return found or [None] * (dask.config.get("num_workers", None) or CPU_COUNT)


def placed(workers: Sequence[str | None], funcs: Iterable[Callable[..., Any]], *inputs: Iterable[Any]) -> list[Delayed]:
    """Like `map` of a `task` for each of `funcs`, which runs on its worker for as long as that lives."""
    tasks = []
    for worker, func, *own in zip(workers, funcs, *inputs, strict=False):
        with dask.annotate(workers=[worker], allow_other_workers=True) if worker else contextlib.nullcontext():
            tasks.append(task(func, *own))
    return tasks


def require_room(order: int, count: int = 1) -> None:
    """Refuse a summary of `count` square matrices that this machine or a worker could not merge."""
    cells = (FAN_IN + 2) * count * order * order
    what = f"Merging summaries of {order} columns ({count} x {order} x {order} numbers each)"
    require_memory(cells, what)
    limits = [worker["memory_limit"] for worker in _workers().values() if worker["memory_limit"]]
    if limits and 8 * cells > min(limits):
        raise MemoryError(f"{what} needs {8 * cells:,} bytes, and a worker is limited to {min(limits):,}.")
