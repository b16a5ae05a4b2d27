"""cloudpickle, extended to the msgspec structs that a script or a notebook defines, such as a `MarketConfig`."""

import io
from typing import Any

import cloudpickle
import msgspec


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Cloudpickle creates a class empty and then sets its attributes, but a struct's fields are fixed at first."""
        if not (isinstance(value, type) and issubclass(value, msgspec.Struct)):
            return super().reducer_override(value)
        if super().reducer_override(value) is NotImplemented:  # it is importable
            return NotImplemented
        fields = [(f.name, f.type, f.default, f.default_factory) for f in msgspec.structs.fields(value)]
        omitted = value.__struct_fields__
        attributes = {
            k: v for k, v in vars(value).items() if k == "__post_init__" or not (k in omitted or k[:2] == "__")
        }
        # `__post_init__` is looked up when the class is created. The rest may refer to the class, so it is set later.
        arguments = value.__name__, value.__module__, value.__bases__, fields, "__post_init__" in attributes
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


def pickle_value(value: Any) -> bytes:
    """Return the pickle of `value`. Code that another process cannot import is included by value."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()
