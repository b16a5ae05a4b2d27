"""Numba decorators.

State is held in named tuples of arrays that Python allocates. Compiled code allocates nothing, so it runs without
numba's reference counting, whose atomic operation per array and call costs more than most steps.
"""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, cast

import numba
import numpy as np
from numba.extending import is_jitted, overload_method, register_jitable

from fairenvs.core.errors import InputError
from fairenvs.numerics import numba_internals
from fairenvs.numerics.cache_keys import UserCode, hash_reachable_sources
from fairenvs.numerics.kernel_cache import enable_disk_cache
from fairenvs.numerics.numba_internals import JIT_OPTIONS, CachedArgument, NoInlineCompiler

_SOURCE_LOCATION = re.compile(r'(?:File "|During: .* at )(?P<path>.+?)(?:", line | \()(?P<line>\d+)')

_kernels: dict[tuple[Any, ...], Any] = {}
_entry_points: dict[tuple[Any, Any], Callable[..., Any]] = {}
_user_digests: dict[Any, str] = {}  # the hash that each user definition had when a kernel last reached it


def compile_kernel[F: Callable[..., Any]](function: F, variant: str = "", classes: tuple[type, ...] = ()) -> F:
    """Compile a function that Python calls, and cache its machine code on disk.

    The cache key covers every file of fairenvs that the kernel can reach, and other code with the values it reads.

    Args:
        function: The function to compile.
        variant: Distinguishes signatures that `classes` does not.
        classes: The named tuple classes among the arguments.

    Returns:
        A numba dispatcher, which compiles on the first call.
    """
    if numba.config.DISABLE_JIT:
        raise InputError(
            "fairenvs cannot run with NUMBA_DISABLE_JIT=1: its kernels use SIMD and 64-bit overflow, which need the "
            "compiler. Unset the variable. To debug a compiled market, use print or NUMBA_BOUNDSCHECK=1."
        )
    definitions: list[Any] = [function, *classes]
    identity = [variant, *(f"{definition.__module__}.{definition.__qualname__}" for definition in definitions)]
    user_code = UserCode(definitions)
    _refresh_callees(user_code.digests)
    digest = hash_reachable_sources(user_code.source_modules, [*identity, *user_code.digests.values()])
    renamed = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    functools.update_wrapper(renamed, function)
    renamed.__qualname__ = f"{function.__name__}_{digest}"  # numba derives the symbol name from it
    dispatcher = numba.njit(renamed, nogil=True, **JIT_OPTIONS)
    if digest is not None and function.__closure__ is None:  # no hash covers a closure inside fairenvs
        enable_disk_cache(dispatcher, user_code.source_modules, " ".join(identity), digest)
    if user_code.digests:
        dispatcher.compile = functools.partial(_compile_user_code, dispatcher.compile)
    return cast(F, dispatcher)


def _compile_user_code(compile_signature: Callable[[Any], Any], signature: Any) -> Any:
    """Call `compile_signature`, and raise a compilation error as an `InputError` that names its cause and line."""
    try:
        return compile_signature(signature)
    except numba.NumbaError as error:
        raise InputError(_describe_compilation_error(str(error))) from error


def _describe_compilation_error(message: str) -> str:
    """Return the innermost cause in numba's `message`, which nests the error of each caller with its signature."""
    message = re.sub(r"\x1b\[[\d;]*m", "", message)  # terminal colors
    library_directories = Path(numba.__file__).parent, Path(__file__).parents[1]
    location = "a method that fairenvs calls"
    for match in _SOURCE_LOCATION.finditer(message):
        path = Path(match["path"]).resolve()
        if not any(path.is_relative_to(directory.resolve()) for directory in library_directories):
            location = f"{path}, line {match['line']}"
            break
    if "NRT required" in message or "Only accept returning of array" in message:
        cause = (
            "it allocates memory, as a new array or list, an array expression and `a[:] = b` do. Use a loop over "
            "arrays that Python created."
        )
    else:
        innermost = _SOURCE_LOCATION.split(message)[0].rpartition("Failed in nopython mode pipeline")[2]
        cause = " ".join(re.split(r"During: |There are \d+ candidate", innermost.partition("\n")[2])[0].split())
    if "Untyped global name" in cause:
        cause += ". A helper function needs the decorator compiled.jit."
    return f"Numba cannot compile {location}: {cause:.600}"


def specialize_kernel[F: Callable[..., Any]](function: F, *arguments: Any, variant: str = "") -> F:
    """Return the kernel of a generic function for the current values of the constants that it reads.

    Args:
        function: The function to compile.
        *arguments: Its arguments that are named tuples. Each combination of classes, nested ones too, has a kernel.
        variant: Distinguishes signatures that those classes do not.

    Returns:
        A numba dispatcher, which compiles on the first call.
    """
    classes: list[type] = []
    _collect_tuple_classes(arguments, classes)
    key: tuple[Any, ...] = (function, variant, tuple(classes))
    if key not in _kernels:  # a kernel without user code has this key, and needs no hashing
        digests = UserCode([function, *classes]).digests
        _refresh_callees(digests)
        key += tuple(digests.values())
    if key not in _kernels:
        # Unlike an assignment, setdefault gives concurrent threads the same dispatcher.
        _kernels.setdefault(key, compile_kernel(function, variant, tuple(classes)))
    return cast(F, _kernels[key])


def _refresh_callees(digests: dict[Any, str]) -> None:
    """Discard what numba compiled from the user definitions whose hash has changed, and register those that are new."""
    with numba_internals.global_compiler_lock:
        if any(_user_digests.get(definition, digest) != digest for definition, digest in digests.items()):
            numba_internals.discard_compiled_callees()
        for definition, digest in digests.items():
            if is_jitted(definition):
                if _user_digests.get(definition) != digest:
                    definition.recompile()
            elif hasattr(definition, "jit_options"):  # a worker's copy of a script's function is not yet registered
                _register_callee(definition)
        _user_digests.update(digests)


def _collect_tuple_classes(values: tuple[Any, ...], classes: list[type]) -> None:
    for value in values:
        if isinstance(value, tuple):
            classes.append(type(value))
            _collect_tuple_classes(value, classes)


def compile_for_arguments(kernel: Any, *arguments: Any) -> Callable[..., Any]:
    """Return the entry point of `kernel` for the types of `arguments`. It does not check the types of later calls.

    Numba needs microseconds to infer the type of a named tuple, which is too long for each step.
    """
    key = kernel, _compute_type_key(arguments)
    if key not in _entry_points:
        _entry_points[key] = kernel.compile(tuple(map(numba.typeof, arguments)))
    return _entry_points[key]


def _compute_type_key(value: Any) -> Any:
    """Return a key that determines `numba.typeof(value)`, which takes milliseconds for a market's dynamics."""
    if isinstance(value, tuple | CachedArgument):
        return type(value), *map(_compute_type_key, value)
    if type(value) is np.ndarray:
        return value.dtype, value.ndim, value.flags.num
    return numba.typeof(value)


def jit[F: Callable[..., Any]](function: F, **options: Any) -> F:
    """Make `function` callable from compiled code. Python callers still get the plain function."""
    vars(function)["jit_options"] = options
    _register_callee(function)
    return function


@functools.cache
def _register_callee(function: Any) -> None:
    register_jitable(**JIT_OPTIONS | function.jit_options)(function)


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
    """Make the public methods of a named tuple class and of its subclasses callable from compiled code, inlined."""
    if not (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        raise InputError(f"{cls.__name__} must be a typing.NamedTuple to be compiled.")
    cls._has_jit_methods = True  # type: ignore[attr-defined]
    return cls


def _find_method_alias(cls: type, name: str) -> str | None:
    """Return the attribute name under which numba knows the method `name` of `cls`, or None if it is no such method."""
    method = getattr(cls, name, None)
    if hasattr(cls, "_has_jit_methods") and inspect.isfunction(method) and not name.startswith("_"):
        return _register_method(method)
    return None


@functools.cache
def _register_method(method: FunctionType) -> str:
    """Register `method` under a unique name, which is returned. Numba has one namespace for all named tuples."""
    alias = f"{method.__name__}#{id(method)}"

    @overload_method(numba.types.BaseNamedTuple, alias, jit_options=JIT_OPTIONS | {"forceinline": True}, strict=False)
    @functools.wraps(method)
    def get_implementation(*_: Any, **__: Any) -> Any:
        return method

    return alias


numba_internals.redirect_tuple_attributes(_find_method_alias)
