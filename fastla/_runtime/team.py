"""The one thread launcher.

`launch` calls a kernel on the calling thread and hands it a *team*. Inside, a function decorated with `parallel`
runs a numbered set of tasks on that team and returns when all are done. The helpers are ordinary Python threads that
wait in compiled code without the GIL, so a parallel step costs a microsecond or two and a solver can take many.

The caller claims tasks too and waits only for tasks that were claimed, so it can always finish alone. It does so when
the job is small, when another call holds the helpers, and at interpreter exit. A task must give the same result
whichever worker runs it; then the thread count changes no bit.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastla._runtime.jit import njit
from fastla._runtime.placement import current_cpu, keep_off
from fastla._runtime.threads import MAX_THREADS, get_num_threads
from fastla._runtime.views import I64, Ptr

# A team is an array of int64; words that different threads write sit on different cache lines.
_SIZE, _ONE, _OPEN = 0, 1, 2  # workers allowed; the constant 1, which `solo` points at; whether a launch is running
_BODY, _ARGS, _TOTAL = 3, 4, 5  # the current step
_TICKET = 16  # unclaimed tasks times _RADIX plus the team's size, so that one compare-and-swap checks both
_DONE = 32
_WORDS = 48
_RADIX = 2 * MAX_THREADS
_LINGER = 600  # yields before an idle helper sleeps: a few hundred microseconds, to catch the next launch
_CYCLES_PER_THREAD = 60_000  # less work than this does not repay waking a helper
_BODY_TYPE = ir.FunctionType(ir.VoidType(), [I64] * 3)


@intrinsic
def atomic_read(typing: Any, word: Any) -> Any:
    """Read an int64 that other threads write."""
    return types.int64(word), lambda context, builder, _, args: builder.load_atomic(args[0], "acquire", 8)


@intrinsic
def atomic_add(typing: Any, word: Any, amount: Any) -> Any:
    """Add to an int64 that other threads use, and return its old value."""
    return types.int64(word, types.int64), lambda context, builder, _, args: builder.atomic_rmw("add", *args, "acq_rel")


@intrinsic
def _swap_if(typing: Any, word: Any, old: Any, new: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "acq_rel", "acquire"), 1)

    return types.boolean(word, types.int64, types.int64), generate


@intrinsic
def _call(typing: Any, body: Any, args: Any, task: Any, worker: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.call(builder.inttoptr(values[0], _BODY_TYPE.as_pointer()), values[1:])

    return types.none(*[types.int64] * 4), generate


_yield = types.ExternalFunction("SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32())


@njit
def _work(team: Ptr, worker: int) -> bool:
    """Run tasks of the current step until none is left; say whether this worker got any."""
    worked = False
    while True:
        ticket = atomic_read(team + _TICKET)
        if ticket < _RADIX or worker >= ticket % _RADIX:
            return worked
        if _swap_if(team + _TICKET, ticket, ticket - _RADIX):
            _call(team[_BODY], team[_ARGS], team[_TOTAL] - ticket // _RADIX, worker)
            atomic_add(team + _DONE, 1)
            worked = True


@njit
def _lead(team: Ptr, tasks: int, body: int, args: int) -> None:
    if team[_SIZE] == 1 or tasks <= 1:
        for task in range(tasks):
            _call(body, args, task, 0)
        return
    team[_BODY], team[_ARGS], team[_TOTAL], team[_DONE] = body, args, tasks, 0
    atomic_add(team + _TICKET, tasks * _RADIX + team[_SIZE] - team[_TICKET])
    _work(team, 0)
    while atomic_read(team + _DONE) < tasks:
        _yield()


@njit
def _serve(team: Ptr, worker: int, linger: int) -> None:
    idle = 0
    while idle < linger:
        wanted = _work(team, worker) or (atomic_read(team + _OPEN) != 0 and worker < atomic_read(team + _SIZE))
        idle = 0 if wanted else idle + 1
        _yield()


@njit(inline=True)
def team_size(team: Ptr) -> int:
    """The most workers that may run tasks; a task's `worker` is below it."""
    return team[_SIZE]


@njit(inline=True)
def solo(team: Ptr) -> Ptr:
    """A team of one, for parallel code that is called from inside a task. Its worker is number 0."""
    return team + _ONE


def parallel(func: Callable[..., Any]) -> Any:
    """Turn ``func(task, worker, *args)`` into ``func(team, n_tasks, *args)``, to call from a kernel."""
    body = njit(func)

    def step(typing: Any, team: Any, n_tasks: Any, *args: Any) -> Any:
        shared = types.StarArgTuple.from_types([types.unliteral(kind) for kind in args])
        body_signature = body._numba_type_.get_call_type(typing, (types.intp, types.intp, *shared), {})
        lead_signature = _lead._numba_type_.get_call_type(typing, (team, *[types.intp] * 3), {})

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            entry = ir.Function(builder.module, _BODY_TYPE, builder.module.get_unique_name("task"))
            entry.linkage = "internal"
            inner = ir.IRBuilder(entry.append_basic_block())
            packed = inner.load(inner.inttoptr(entry.args[0], values[2].type.as_pointer()))
            callee = body.callee.overloads[body_signature.args]
            context.add_linking_libs([callee.library])
            arguments = [*entry.args[1:], *cgutils.unpack_tuple(inner, packed, len(shared))]
            context.call_internal_no_propagate(inner, callee.fndesc, body_signature, arguments)
            inner.ret_void()
            addresses = [builder.ptrtoint(p, I64) for p in (entry, cgutils.alloca_once_value(builder, values[2]))]
            context.get_function(_lead._numba_type_, lead_signature)(builder, [*values[:2], *addresses])

        return types.none(team, types.intp, shared), generate

    step.__name__, step.__doc__ = func.__name__, func.__doc__
    return intrinsic(step)


def compile_helpers() -> None:
    """Compile the loop in which helper threads wait."""
    _serve(SOLO, 0, 0)


def _new_team() -> np.ndarray:
    team = np.zeros(_WORDS, np.int64)
    team[[_SIZE, _ONE]] = 1
    return team


class _Pool:
    """The helper threads of this process."""

    def __init__(self) -> None:
        self.team = _new_team()
        self.in_use = threading.RLock()
        self.helpers: list[tuple[threading.Thread, threading.Lock]] = []
        self.closed = False
        self.placed = -1, 0  # the CPU that helpers keep off, and how many of them do

    def _help(self, worker: int, bell: threading.Lock) -> None:
        while bell.acquire() and not self.closed:
            _serve(self.team, worker, _LINGER)

    def wake(self, count: int) -> None:
        """Set `count` helpers looking for tasks, or as many as the system will start."""
        while len(self.helpers) < count:
            compile_helpers()  # here, not in the helper
            bell, worker = threading.Lock(), len(self.helpers) + 1
            bell.acquire()  # so that a helper whose start is interrupted, and which is not listed, never works
            thread = threading.Thread(target=self._help, args=(worker, bell), name=f"fastla-{worker}", daemon=True)
            try:
                thread.start()
            except RuntimeError:
                break
            self.helpers.append((thread, bell))
        if (placed := (current_cpu(), len(self.helpers))) != self.placed:
            self.placed = placed
            keep_off(placed[0], [thread.native_id or 0 for thread, _ in self.helpers])
        for _, bell in self.helpers[:count]:
            if bell.locked():
                bell.release()

    def close(self) -> None:
        """End the helpers, so that none is in compiled code while the interpreter is torn down."""
        self.closed = True
        if self.in_use.acquire(blocking=False):
            self.wake(len(self.helpers))
            for thread, _ in self.helpers:
                thread.join()
            self.in_use.release()


SOLO = _new_team()  # the team of the calling thread alone
_pool = _Pool()


def _forget_pool() -> None:
    global _pool
    _pool = _Pool()


atexit.register(lambda: _pool.close())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)


def threads_for(cycles: float) -> int:
    """The threads worth using for work that takes one core about this many clock cycles."""
    return 1 if cycles < 2 * _CYCLES_PER_THREAD else int(min(get_num_threads(), cycles // _CYCLES_PER_THREAD))


def launch(kernel: Callable[..., Any], threads: int, *args: Any) -> Any:
    """Return ``kernel(team, *args)`` for a team of at most `threads` workers, the caller among them."""
    pool = _pool
    if threads == 1 or pool.closed or not pool.in_use.acquire(blocking=False):
        return kernel(SOLO, *args)
    team = pool.team
    nested = team[_OPEN]  # a signal handler or finaliser may call in while this thread is launching
    try:
        if nested:
            return kernel(SOLO, *args)
        team[_SIZE], team[_OPEN] = threads, 1
        pool.wake(threads - 1)
        return kernel(team, *args)
    finally:
        team[_OPEN] = nested
        pool.in_use.release()
