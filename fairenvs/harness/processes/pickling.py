"""Pickle user code with cloudpickle, so that its copies join the modules of the process that loads them."""

import annotationlib
import functools
import importlib
import io
import operator
import pickle
import threading
import typing
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from types import FunctionType, LazyImportType, ModuleType
from typing import Any

import cloudpickle
import msgspec

MIN_OUT_OF_BAND_BYTES = 2**16

# The name of a module, and the path of attributes from it to an object.
type Location = tuple[str, tuple[str, ...]]

_CACHED_FUNCTION_TYPE = type(functools.cache(len))
_registry_lock = threading.RLock()  # cloudpickle's registry of modules is global


class CodePickler(cloudpickle.Pickler):
    """A pickler that copies the definitions of `modules`. A copied function's globals are those of its module.

    Args:
        modules: The user modules whose functions and classes are pickled by value.
        locations: By `id`, the objects that the loading process has already, and that are not copied.

    Attributes:
        buffers: The data of large arrays, which is kept out of the pickle.
        definitions: The copied functions and classes, by the names of their module and of their variable.
        module_names: The modules that the pickle refers to.
    """

    def __init__(self, modules: Iterable[ModuleType], locations: Mapping[int, Location]) -> None:
        self.stream = io.BytesIO()
        self.buffers: list[bytearray] = []
        super().__init__(self.stream, buffer_callback=functools.partial(_extract_buffer, self.buffers))
        self.definitions: dict[tuple[str, str], Any] = {}
        self.module_names: set[str] = set()
        self._modules, self._locations = {module.__name__: module for module in modules}, dict(locations)
        for name, module in self._modules.items():
            self.globals_ref[id(vars(module))] = vars(module)
            self._locations[id(vars(module))] = name, ("__dict__",)

    def dump(self, value: Any) -> None:
        """Append the pickle of `value` to `stream`. It can refer to the objects of earlier calls."""
        with _registry_lock, ExitStack() as stack:
            for name in self._modules.keys() - cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(self._modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, self._modules[name])
            super().dump(value)

    def persistent_id(self, value: Any) -> Location | None:
        """Return the location of `value` if it is not copied."""
        location = self._locations.get(id(value))
        if location is not None:
            self.module_names.add(location[0])
        return location

    def reducer_override(self, value: Any) -> Any:
        """Reduce the definitions that cloudpickle would pickle by name, or that it rejects."""
        if type(value) is LazyImportType:  # a global of a copied library function
            return operator.getitem, ([value.resolve()], 0)
        if isinstance(value, ModuleType) and self._modules.get(value.__name__) is value:
            self.module_names.add(value.__name__)
            omitted = ("__builtins__", "__loader__", "__spec__")
            variables = {name: member for name, member in vars(value).items() if name not in omitted}
            return importlib.import_module, (value.__name__,), variables
        if not isinstance(value, type | FunctionType | _CACHED_FUNCTION_TYPE | typing.TypeAliasType | typing.NewType):
            return super().reducer_override(value)
        module_name, name = str(value.__module__), getattr(value, "__name__", "")
        is_global = module_name in self._modules and vars(self._modules[module_name]).get(name) is value
        if is_global:
            self.definitions[module_name, name] = value
            self.module_names.add(module_name)
        if isinstance(value, FunctionType) and module_name in self._modules:
            return super().reducer_override(_quote_undefined_annotations(value))
        if isinstance(value, type | FunctionType):
            reduced = super().reducer_override(value)
            is_copied_struct = reduced is not NotImplemented and isinstance(value, msgspec.StructMeta)
            return _reduce_struct_class(value) if is_copied_struct else reduced
        if module_name not in self._modules:
            return NotImplemented
        if isinstance(value, typing.TypeAliasType):
            return typing.TypeAliasType, (name, value.__value__)
        if isinstance(value, typing.NewType):
            return typing.NewType, (name, value.__supertype__)
        return _create_cached_function, (value.__wrapped__, value.cache_parameters())


class CodeUnpickler(pickle.Unpickler):
    """An unpickler for the output of `CodePickler`."""

    def persistent_load(self, location: Location) -> Any:
        """Return the object at `location`."""
        module_name, attribute_names = location
        return functools.reduce(getattr, attribute_names, importlib.import_module(module_name))


def _extract_buffer(buffers: list[bytearray], buffer: pickle.PickleBuffer) -> bool:
    """Copy a large buffer to `buffers`. Return whether it stays in the pickle instead."""
    if buffer.raw().nbytes < MIN_OUT_OF_BAND_BYTES:
        return True
    buffers.append(bytearray(buffer.raw()))
    return False


def _quote_undefined_annotations(function: FunctionType) -> FunctionType:
    """Return `function`, or a copy with string annotations if one names an import under `TYPE_CHECKING`."""
    try:
        annotationlib.get_annotations(function)
    except NameError:
        copy = FunctionType(
            function.__code__,
            function.__globals__,
            argdefs=function.__defaults__,
            closure=function.__closure__,
            kwdefaults=function.__kwdefaults__,
        )
        vars(copy).update(vars(function))
        copy.__annotations__ = annotationlib.get_annotations(function, format=annotationlib.Format.STRING)
        return copy
    return function


def _create_cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_struct_class(cls: Any) -> tuple[Any, ...]:
    """Reduce a msgspec struct class. cloudpickle creates a class empty, but a struct's fields are fixed at creation."""
    fields = [(field.name, field.type, field.default, field.default_factory) for field in msgspec.structs.fields(cls)]
    attributes = {
        name: value
        for name, value in vars(cls).items()
        if name == "__post_init__" or not (name in cls.__struct_fields__ or name.startswith("__"))
    }
    # `__post_init__` is looked up when the class is created. The rest may refer to the class, so it is set later.
    arguments = cls.__name__, cls.__module__, cls.__bases__, fields, "__post_init__" in attributes
    return _create_struct_class, arguments, attributes, None, None, _set_attributes


def _create_struct_class(name: str, module: str, bases: tuple[type, ...], fields: list[Any], has_hook: bool) -> type:
    declared = [
        (key, kind, msgspec.field(default=value, default_factory=factory))  # type: ignore[call-overload]
        for key, kind, value, factory in fields
    ]
    is_required = [value is factory is msgspec.NODEFAULT for _, _, value, factory in fields]
    is_kw_only = is_required != sorted(is_required, reverse=True)
    namespace = {"__post_init__": lambda self: self.__post_init__()} if has_hook else {}
    return msgspec.defstruct(name, declared, bases=bases, module=module, namespace=namespace, kw_only=is_kw_only)


def _set_attributes(cls: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(cls, name, value)
