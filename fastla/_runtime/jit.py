"""The one decorator that compiles a kernel.

A kernel called from Python is compiled once per dtype (see `views`), releases the GIL and is cached on disk. Called
from compiled code it is only linked into its caller, so LLVM optimises and emits a chain of calls once, not once a
level. Kernels run without Numba's memory runtime: they cannot allocate, and take their workspace as arguments.
"""

import gc
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from llvmlite.binding import ffi
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic

from fastla._runtime.cache import KernelCache
from fastla._runtime.pipeline import KernelCompiler, callees
from fastla._runtime.views import as_view, define_operator, view_type

# Every option is set, since a callee inherits from its caller those left open. No fast-math: the vector code
# states its own order of operations, which keeps NaN, infinity and compensated sums meaningful.
_OPTIONS = {
    "nopython": True,
    "error_model": "numpy",
    "fastmath": False,
    "boundscheck": False,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


class _Callee(CPUDispatcher):
    """A kernel as compiled code calls it."""

    def get_call_template(self, args: Any, kws: Any) -> Any:
        # Numba would compile once more for each constant argument.
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)

    def add_overload(self, cres: Any) -> None:
        key = object()
        self.targetctx.insert_user_function(key, cres.fndesc, [cres.library, *callees(cres.library)])
        self.overloads[tuple(cres.signature.args)] = cres._replace(entry_point=key)


class Kernel(CPUDispatcher):
    """A kernel as Python calls it."""

    def __init__(self, func: Callable[..., Any], inline: bool) -> None:
        options = {**_OPTIONS, "no_cpython_wrapper": True, "forceinline": inline}
        self.callee = _Callee(func, targetoptions=options, pipeline_class=KernelCompiler)
        super().__init__(func, targetoptions={**_OPTIONS, "nogil": True}, pipeline_class=KernelCompiler)
        self._cache = KernelCache(f"{func.__module__}.{func.__name__}")
        self._seen: set[tuple[types.Type, ...]] = set()

    @property
    def _numba_type_(self) -> types.Type:
        return self.callee._numba_type_

    def _compile_for_args(self, *args: Any) -> Any:
        given = tuple(map(self.typeof_pyval, args))
        return _sheltered(lambda: self._compile_for_types(given))

    def _compile_for_types(self, given: tuple[types.Type, ...]) -> Any:
        wanted = tuple(map(view_type, given))
        with global_compiler_lock:
            collecting = gc.isenabled()
            gc.disable()  # compiling makes many objects, and each full collection would walk all of the host's
            try:
                entry_point = self.compile(wanted)
            finally:
                if collecting:
                    gc.enable()
            if given != wanted and given not in self._seen:
                self._insert([kind._code for kind in given], entry_point, False)
                self._seen.add(given)
        return entry_point


# CPython frees a 16 KiB chunk of its stack whenever a call returns across its edge, which the compiler's deep recursion
# does all the time. A frame this large starts a chunk with room for all that it calls.
_code = Kernel._compile_for_types.__code__
Kernel._compile_for_types.__code__ = _code.replace(co_stacksize=_code.co_stacksize + (1 << 16))


def _sheltered(job: Callable[[], Any]) -> Any:
    """Return ``job()``, run outside the main thread so that Ctrl-C stops the wait and not the compiler.

    An interrupt would be lost in one of LLVM's callbacks, or leave Numba's tables half filled.
    """
    if threading.current_thread() is not threading.main_thread():
        return job()
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)

    if global_compiler_lock.is_locked() or sys.is_finalizing():  # another thread would wait for ever
        return job()
    thread = threading.Thread(target=run, name="fastla-compiler")
    try:
        thread.start()
    except RuntimeError:  # the system has no thread to spare, or the interpreter is exiting
        return job()
    outcome.exception()  # not `join`: if that is interrupted, Python takes the thread for ended
    thread.join()
    return outcome.result()


def _hold_compiler() -> None:
    """Make a fork wait for a compile in another thread, whose locks would stay taken in the child."""
    global_compiler_lock.acquire()
    ffi.lib._lock.__enter__()


def _free_compiler() -> None:
    ffi.lib._lock.__exit__(None, None, None)
    global_compiler_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_compiler, after_in_parent=_free_compiler, after_in_child=_free_compiler)


def njit(func: Callable[..., Any] | None = None, *, inline: bool = False) -> Any:
    """Compile `func` on its first call. With `inline`, LLVM always inlines it into a compiled caller."""
    return Kernel(func, inline) if func else lambda func: Kernel(func, inline)


def by_class(kernels: dict[type, Kernel]) -> Any:
    """One name for several kernels: the named tuple class of the first argument picks one while compiling."""

    def choose(typing: Any, *args: Any) -> Any:
        callee = kernels[args[0].instance_class]._numba_type_
        chosen = callee.get_call_type(typing, args, {})

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return context.get_function(callee, chosen)(builder, cgutils.unpack_tuple(builder, values[0]))

        return chosen.return_type(types.StarArgTuple.from_types(chosen.args)), generate

    return intrinsic(choose)


def announce() -> None:
    """Show new definitions to a compile that is under way, which is what imported them."""
    if global_compiler_lock.is_locked():
        CPUDispatcher.targetdescr.typing_context.refresh()


def call_kernel(kernel: Kernel, args: tuple[Any, ...]) -> Any:
    """``kernel(*args)`` on NumPy arrays, from Python and from ordinary Numba code alike."""
    return kernel(*args)


def _type_call(kernel: Any, args: Any) -> Any:
    return _signature_for(kernel, args).return_type(kernel, args)


def _signature_for(kernel: Any, args: Any) -> Any:
    return kernel.get_call_type(kernel.dispatcher.typingctx, tuple(map(view_type, args)), {})


@define_operator([call_kernel], _type_call, (types.Dispatcher, types.BaseTuple))
def _lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kernel, args = signature.args
    views = cgutils.unpack_tuple(builder, as_view(context, builder, args, values[1]), len(args))
    return context.get_function(kernel, _signature_for(kernel, args))(builder, views)
