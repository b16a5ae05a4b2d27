"""Every use of numba's private API: a compiler pipeline, and the hooks of the kernel cache."""

import pickle
from typing import Any

from llvmlite import binding
from numba.core import entrypoints
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock as global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps


class _CalleeLibrary(JITCodeLibrary):
    """The code of a function that only compiled code calls. It remains LLVM IR."""

    _final_module: Any

    def _optimize_final_module(self) -> None:
        # Numba compiles `x ** 2` to a loop in a function of its own, which `_KernelLibrary` would not unroll.
        if any(library.name == "int_power" for library in self._linking_libraries):
            super()._optimize_final_module()

    def _finalize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # caches the IR that callers link
        # Numba writes to the global variable of the function's environment, so the execution engine needs that symbol.
        names = [variable.name for variable in self._final_module.global_variables if "NumbaEnv" in variable.name]
        definitions = "".join(f'\n@"{name}" = common global ptr null' for name in names)
        self._final_module = binding.parse_assembly(f"{self._codegen._create_empty_module(self.name)}{definitions}")
        super()._finalize_final_module()


class _KernelLibrary(JITCodeLibrary):
    """The code of a function that Python calls, with all of its callees. It is optimized once, after linking."""

    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        options = binding.create_pipeline_tuning_options(speed_level=3)
        options.loop_vectorization, options.slp_vectorization = True, False
        # Most loops are over a few groups or SIMD vectors. Unrolling them doubles the compile time.
        options.loop_unrolling = options.loop_interleaving = False
        builder = binding.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class KernelOnlyCompiler(Compiler):
    """The `pipeline_class` that optimizes and generates machine code only for functions with a Python entry point.

    By default, numba does both for each function, including all inlined callees, and repeats them in each caller. Code
    that is five calls deep is thus compiled five times.
    """

    def compile_extra(self, func: Any) -> Any:
        """Compile the Python function `func`."""
        is_callee = self.state.flags.no_cpython_wrapper
        library = (_CalleeLibrary if is_callee else _KernelLibrary)(self.state.targetctx.codegen(), func.__qualname__)
        if not is_callee:
            library.enable_object_caching()
        self.state.library = library
        return super().compile_extra(func)


class NoInlineCompiler(KernelOnlyCompiler):
    """The `pipeline_class` of a function that LLVM must not inline."""

    def compile_extra(self, func: Any) -> Any:
        """Compile the Python function `func`."""
        result = super().compile_extra(func)
        module = result.library._get_module_for_linking()
        module.get_function(result.fndesc.llvm_func_name).add_function_attribute("noinline")
        return result


def find_cache_directory(function: Any) -> str:
    """Return the directory in which numba would cache `function`. Raises `RuntimeError` if none is writable."""
    return str(FunctionCache(function).cache_path)


def install_cache(dispatcher: Any, cache: Any) -> None:
    """Make `dispatcher` call `cache.load_overload` before it compiles, and `cache.save_overload` afterwards."""
    dispatcher._cache = cache


def load_extensions() -> None:
    """Search the installed packages for numba extensions, as the first call of any kernel would."""
    entrypoints.init_all()


def describe_target() -> str:
    """Return the architecture, CPU and instruction sets for which numba generates code."""
    return str(cpu_target.target_context.codegen().magic_tuple())


def serialize_compile_result(result: Any) -> bytes | None:
    """Return the machine code of a compiled function, or None if it contains addresses of this process."""
    return None if result.library.has_dynamic_globals else bytes(dumps(result._reduce()))


def deserialize_compile_result(content: bytes) -> Any:
    """Load machine code without initializing the compiler and SciPy's BLAS, as numba's own cache would."""
    rtsys.initialize(cpu_target.target_context)
    return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(content))
