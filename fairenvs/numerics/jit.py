"""Numba decorators.

State is held in named tuples of arrays that Python allocates. Compiled code allocates nothing, so it runs without
numba's reference counting, whose atomic operation per array and call costs more than most steps.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, cast

import numba
from numba.extending import overload_method, register_jitable

from fairenvs.numerics.kernel_cache import enable_disk_cache
from fairenvs.numerics.numba_internals import KernelOnlyCompiler, NoInlineCompiler
from fairenvs.numerics.source_hash import hash_reachable_sources

JIT_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True, "pipeline_class": KernelOnlyCompiler}


def compile_kernel[F: Callable[..., Any]](function: F, variant: str = "", classes: tuple[type, ...] = ()) -> F:
    """Compile a function that Python calls, and cache its machine code on disk.

    The cache key includes a hash of every source file that the kernel can reach, so editing a callee invalidates it.

    Args:
        function: The function to compile.
        variant: Distinguishes signatures that `classes` does not.
        classes: The named tuple classes among the arguments.

    Returns:
        A numba dispatcher, which compiles on the first call.
    """
    definitions: list[Any] = [function, *classes]
    identity = [variant, *(f"{definition.__module__}.{definition.__qualname__}" for definition in definitions)]
    module_names = {definition.__module__ for definition in definitions}
    digest = hash_reachable_sources(module_names, identity)
    renamed = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    functools.update_wrapper(renamed, function)
    renamed.__qualname__ = f"{function.__name__}_{digest}"  # numba derives the symbol name from it
    dispatcher = numba.njit(renamed, nogil=True, **JIT_OPTIONS)
    if digest is not None and function.__closure__ is None:  # no source file holds a closure's values
        enable_disk_cache(dispatcher, module_names, " ".join(identity), digest)
    return cast(F, dispatcher)


_kernels: dict[tuple[Any, ...], Any] = {}


def specialize_kernel[F: Callable[..., Any]](function: F, *arguments: Any, variant: str = "") -> F:
    """Return the kernel of a generic `function` for the classes of the named tuples in `arguments`, nested ones too."""
    classes: list[type] = []
    _collect_tuple_classes(arguments, classes)
    key = function, variant, tuple(classes)
    # Unlike functools.cache, setdefault gives concurrent threads the same dispatcher.
    return cast(F, _kernels[key] if key in _kernels else _kernels.setdefault(key, compile_kernel(*key)))


def _collect_tuple_classes(values: tuple[Any, ...], classes: list[type]) -> None:
    for value in values:
        if isinstance(value, tuple):
            classes.append(type(value))
            _collect_tuple_classes(value, classes)


def compile_for_arguments(kernel: Any, *arguments: Any) -> Callable[..., Any]:
    """Return the entry point of `kernel` for the types of `arguments`. It does not check the types of later calls.

    Numba needs microseconds to infer the type of a named tuple, which is too long for each step.
    """
    return cast(Callable[..., Any], kernel.compile(tuple(map(numba.typeof, arguments))))


def jit[F: Callable[..., Any]](function: F, **options: Any) -> F:
    """Make `function` callable from compiled code. Python callers still get the plain function."""
    return cast(F, register_jitable(**JIT_OPTIONS | options)(function))


def jit_inline[F: Callable[..., Any]](function: F) -> F:
    """Apply `jit` and always inline: for short functions, and those that take a large tuple."""
    return jit(function, forceinline=True)


def jit_noinline[F: Callable[..., Any]](function: F) -> F:
    """Apply `jit` and never inline: for long functions, each copy of which would add to the compile time."""
    return jit(function, forceinline=False, pipeline_class=NoInlineCompiler)


@jit_inline
def to_index(number: Any) -> Any:
    """Cast `number` to an unsigned integer, so compiled code skips the check for a negative index."""
    return numba.uint32(number)


def jit_methods[C: type](cls: C) -> C:
    """Make the public methods of a named tuple class callable from compiled code, where they are inlined.

    Methods with the same name must have the same parameter names in all decorated classes.
    """
    for name, method in vars(cls).items():
        if inspect.isfunction(method) and not name.startswith("_") and name not in _REGISTERED_METHODS:
            _REGISTERED_METHODS.add(name)
            _register_method(name, method)
    return cls


_REGISTERED_METHODS: set[str] = set()


def _register_method(name: str, prototype: Callable[..., Any]) -> None:
    @overload_method(numba.types.BaseNamedTuple, name, jit_options=JIT_OPTIONS | {"forceinline": True}, strict=False)
    @functools.wraps(prototype)
    def select_implementation(self: Any, *_: Any) -> Any:
        return getattr(self.instance_class, name, None)
