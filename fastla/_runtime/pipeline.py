"""Numba's compiler, cut down to what kernels need so that a first call is quick. It changes nothing for other code."""

from types import BuiltinFunctionType
from typing import Any, ClassVar

from numba import types
from numba.core import codegen, compiler, typed_passes, untyped_passes
from numba.core.compiler_machinery import PassManager

# Left out are the passes for closures, `with`, array expressions, inlining and literal unrolling, which kernels do
# not use, and the one that ends each variable's life, which matters only with reference counts.
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.DeadBranchPrune,
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    untyped_passes.DeadBranchPrune,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _Typing:
    """Numba's typing context with a memory for operators and built-ins, each use of which tries dozens of rules."""

    _signatures: ClassVar[dict[Any, Any]] = {}

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, func: Any, args: Any, kws: Any) -> Any:
        # A function's type changes when rules are added to it, so old answers are not found again.
        kind = self._context.resolve_value_type(func) if isinstance(func, BuiltinFunctionType) else func
        if kws or not isinstance(kind, types.Function):
            return self._context.resolve_function_type(func, args, kws)
        key = kind, *args
        if self._signatures.get(key) is None:
            self._signatures[key] = self._context.resolve_function_type(func, args, kws)
        return self._signatures[key]


def callees(library: Any) -> list[Any]:
    """Every library that `library` needs, once, and ahead of its own callees: LLVM links only what is in use."""
    seen, order = set(), []

    def visit(caller: Any) -> None:
        for callee in caller._linking_libraries:
            if callee not in seen:
                seen.add(callee)
                visit(callee)
                order.append(callee)

    visit(library)
    return order[::-1]


class _Library(codegen.JITCodeLibrary):
    """Linked and optimised once, as a whole. Numba's earlier rounds prune reference counts, which kernels lack."""

    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        manager, builder = self._codegen._module_pass_manager()
        manager.run(self._final_module, builder)

    def finalize(self) -> None:
        self._linking_libraries = callees(self)
        super().finalize()


class _LinkOnlyLibrary(_Library):
    def finalize(self) -> None:
        """Left to the library that links this one."""
        self._finalized = True


class KernelCompiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        state = self.state
        linked = state.flags.no_compile = state.flags.no_cpython_wrapper
        state.library = (_LinkOnlyLibrary if linked else _Library)(
            state.targetctx.codegen(), state.func_id.func_qualname
        )
        state.library.enable_object_caching()
        state.typingctx = _Typing(state.typingctx)
        pipeline = PassManager("nopython")
        for step in _PASSES:
            pipeline.add_pass(step, step.name())
        pipeline.finalize()
        return [pipeline]
