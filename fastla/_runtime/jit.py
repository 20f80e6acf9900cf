"""The one decorator that compiles a kernel.

A kernel called from Python is compiled once per dtype (see `views`), releases the GIL and is cached on disk. Called
from compiled code it is only linked into its caller, so LLVM optimises and emits a chain of calls once, not once a
level. Kernels run without Numba's memory runtime: they cannot allocate, and take their workspace as arguments.
"""

import gc
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils, codegen, compiler, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic

from fastla._runtime.cache import KernelCache
from fastla._runtime.views import view_type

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


# Passes for closures, array expressions and inlined overloads: kernels have none, and each walks all the code.
_UNUSED_PASSES = (untyped_passes.InlineClosureLikes, typed_passes.NopythonRewrites, typed_passes.InlineOverloads)


class _Library(codegen.JITCodeLibrary):
    """Optimised once, as a whole. Numba's earlier rounds serve to prune reference counts, which kernels lack."""

    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        manager, builder = self._codegen._module_pass_manager()
        manager.run(self._final_module, builder)


class _LinkOnlyLibrary(_Library):
    def _optimize_final_module(self) -> None:
        """Left to the library that links this one."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Compiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        state = self.state
        linked = state.flags.no_compile = state.flags.no_cpython_wrapper
        state.library = (_LinkOnlyLibrary if linked else _Library)(
            state.targetctx.codegen(), state.func_id.func_qualname
        )
        state.library.enable_object_caching()
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(state)
        pipeline.passes = [step for step in pipeline.passes if step[0] not in _UNUSED_PASSES]
        pipeline.finalize()
        return [pipeline]


class _Callee(CPUDispatcher):
    """A kernel as compiled code calls it."""

    def get_call_template(self, args: Any, kws: Any) -> Any:
        # Numba would compile once more for each constant argument.
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)

    def add_overload(self, cres: Any) -> None:
        key = object()
        self.targetctx.insert_user_function(key, cres.fndesc, [cres.library])
        self.overloads[tuple(cres.signature.args)] = cres._replace(entry_point=key)


class Kernel(CPUDispatcher):
    """A kernel as Python calls it."""

    def __init__(self, func: Callable[..., Any], inline: bool) -> None:
        options = {**_OPTIONS, "no_cpython_wrapper": True, "forceinline": inline}
        self.callee = _Callee(func, targetoptions=options, pipeline_class=_Compiler)
        super().__init__(func, targetoptions={**_OPTIONS, "nogil": True}, pipeline_class=_Compiler)
        self._cache = KernelCache(f"{func.__module__}.{func.__name__}")
        self._seen: set[tuple[types.Type, ...]] = set()

    @property
    def _numba_type_(self) -> types.Type:
        return self.callee._numba_type_

    def _compile_for_args(self, *args: Any) -> Any:
        given = tuple(map(self.typeof_pyval, args))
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
