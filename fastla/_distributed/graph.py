"""Tasks, trees of merges, and what the scheduler in use can hold."""

import contextlib
import uuid
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import dask
from dask._task_spec import convert_legacy_graph
from dask.base import get_scheduler
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.system import CPU_COUNT
from dask.task_spec import GraphNode
from dask.utils import funcname

from fastla._checks import require_memory
from fastla._runtime.blas import single_blas_thread
from fastla._runtime.threads import num_threads

FAN_IN = 4
_FUSED = 32  # the most tasks that are made one


def tasks(funcs: Iterable[Callable[..., Any] | None], *inputs: Iterable[Delayed]) -> list[Delayed]:
    """``func(*own)`` for each of `funcs` but None, with its own `inputs`. Bind constants to a func with `partial`.

    A task takes one thread, since Dask runs one for each core. It must not change its inputs, as it is run again if
    its worker is lost.
    """
    return layer([(func, own) for func, *own in zip(funcs, *inputs, strict=False) if func])


def task(func: Callable[..., Any], *inputs: Delayed) -> Delayed:
    return layer([(func, inputs)])[0]


def layer(calls: Sequence[tuple[Callable[..., Any], Sequence[Delayed]]]) -> list[Delayed]:
    """The calls as one layer of the graph; Dask's work on a graph grows as the square of its layers."""
    if not calls:
        return []
    name = f"{funcname(calls[0][0]).strip('_<>')}-{uuid.uuid4().hex}"  # the scheduler learns durations by name
    made: Any = {
        (name, i): (partial(_alone, func), *(value.key for value in own)) for i, (func, own) in enumerate(calls)
    }
    sources: Any = {id(value.dask): value for _, own in calls for value in own}
    graph = HighLevelGraph.from_collections(name, made, list(sources.values()))
    return [Delayed(key, graph, layer=name) for key in made]


def _alone(func: Callable[..., Any], *inputs: Any) -> Any:
    with num_threads(1), single_blas_thread():
        return func(*inputs)


def fused(values: list[Delayed]) -> list[Delayed]:
    """The results of one call of `tasks`. If they share nothing, each becomes a single task with all that it needs.

    A block of X is then made where its block of y is, and does not wait in memory or move to another worker.
    """
    graph: Any = values[0].dask
    if any(part.annotations for part in graph.layers.values()):
        return values
    nodes, taken, made = convert_legacy_graph(dict(graph)), set[Any](), {}
    for value in values:
        keys = [value.key]
        for key in keys:
            # A future is no node, and the scheduler must see the barrier of a shuffle.
            if key in taken or key not in nodes or nodes[key].block_fusion or len(keys) > _FUSED:
                return values
            keys.extend(nodes[key].dependencies.difference(keys))
        taken.update(keys)
        made[value.key] = GraphNode.fuse(*map(nodes.__getitem__, keys), key=value.key)
    name = values[0].key[0]
    graph = HighLevelGraph.from_collections(name, made, [])
    return [Delayed(key, graph, layer=name) for key in made]


def shuffles(values: Sequence[Delayed]) -> set[Any]:
    """The shuffles behind the blocks of a collection that leave rows in no fixed order. Each has a barrier."""
    names = {key if isinstance(key, str) else str(key[0]) for key in values[0].dask} if values else set()
    return {name for name in names if name.startswith(("barrier-", "shuffle-barrier-"))}


def tree(merge: Callable[[list[Any]], Any], parts: Sequence[Delayed]) -> Delayed:
    """The parts merged a few at a time, in a fixed order. Those that are None are left out."""
    while len(parts) > 1:
        parts = layer([(partial(_merge, merge), parts[at : at + FAN_IN]) for at in range(0, len(parts), FAN_IN)])
    return parts[0]


def _merge(merge: Callable[[list[Any]], Any], *parts: Any) -> Any:
    present = [part for part in parts if part is not None]
    return merge(present) if len(present) > 1 else present[0] if present else None


def gather(func: Callable[[Any], Any], parts: Sequence[Delayed]) -> list[Any]:
    """`func` of each part, computed."""
    return list(compute(*tasks(repeat(func), parts)))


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
    """Like `tasks`, of which each runs on its worker for as long as that lives."""
    made = []
    for worker, func, *own in zip(workers, funcs, *inputs, strict=False):
        with dask.annotate(workers=[worker], allow_other_workers=True) if worker else contextlib.nullcontext():
            made.append(task(func, *own))
    return made


def require_room(order: int, count: int = 1) -> None:
    """Refuse a summary of `count` square matrices that this machine or a worker could not merge."""
    cells = (FAN_IN + 2) * count * order * order
    what = f"Merging summaries of {order} columns ({count} x {order} x {order} numbers each)"
    require_memory(cells, what)
    limits = [worker["memory_limit"] for worker in _workers().values() if worker["memory_limit"]]
    if limits and 8 * cells > min(limits):
        raise MemoryError(f"{what} needs {8 * cells:,} bytes, and a worker is limited to {min(limits):,}.")
