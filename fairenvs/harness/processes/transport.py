"""Serialize user code for a worker process.

Code from a script or a notebook is pickled by value. Code from a module is imported by the worker, which then receives
the module's globals and class attributes if the program has changed them. The markets that the program has registered
are sent too.
"""

import importlib
import inspect
import pickle
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib.machinery import PathFinder
from typing import Any, NamedTuple

lazy import cloudpickle

from fairenvs.core.errors import InputError
from fairenvs.core.fingerprint import Hasher, compute_fingerprint
from fairenvs.envs.registry import find_market, is_built_in_market, list_markets, register_market
lazy from fairenvs.harness.processes.pickling import pickle_value

type _Variable = tuple[str, str | None, str]  # the names of a module, of a class in it, and of an attribute

_IMPORT_STRING = re.compile(r"'([\w.]+):[\w.]+'")
_registry_lock = threading.Lock()  # cloudpickle's registry of modules is global


class UnpicklableError(InputError):
    """User code holds an object, such as a lock or an open file, that cannot be sent to another process."""


class Payload(NamedTuple):
    """A pickled value, with the variables of the user modules that it reaches."""

    content: bytes
    fingerprints: dict[_Variable, str]
    variables: bytes
    markets: tuple[_SerializedMarket, ...] = ()

    def deserialize(self) -> Any:
        """Return the value, after adding the missing markets and updating the variables that differ."""
        for market in self.markets:
            market.register_if_missing()
        variables = None
        for key, fingerprint in self.fingerprints.items():
            module_name, class_name, name = key
            module = importlib.import_module(module_name)
            owner = getattr(module, class_name, None) if class_name else module
            if owner is not None and compute_fingerprint(vars(owner).get(name, ...)) != fingerprint:
                variables = variables or pickle.loads(self.variables)
                setattr(owner, name, variables[key])
        return pickle.loads(self.content)


class _SerializedMarket(NamedTuple):
    name: str
    payload: Payload
    module_names: list[str]  # those of its import strings

    def register_if_missing(self) -> None:
        """Register the market, unless it is known already or importing its modules registers it."""
        if find_market(self.name) is None:
            for module_name in self.module_names:
                importlib.import_module(module_name)
            spec = self.payload.deserialize()
            if find_market(self.name) is None:
                register_market(spec)


def serialize(value: Any, description: str) -> Payload:
    """Serialize `value`, which may hold user code.

    Args:
        value: Any object.
        description: Names it in an error message, such as `"The agent 'greedy'"`.

    Returns:
        A payload that holds only bytes and strings, so a process can forward it without running user code.
    """
    markets = []
    for market in [market for market in list_markets() if not is_built_in_market(market.name)]:
        with suppress(UnpicklableError):  # a run that needs this market fails to serialize it again
            names = set(_IMPORT_STRING.findall(repr(market))) & sys.modules.keys()
            names = {name for name in names if not name.startswith("fairenvs.") and _is_importable(sys.modules[name])}
            markets.append(_SerializedMarket(market.name, _serialize_value(market, market.name), sorted(names)))
    return _serialize_value(value, description)._replace(markets=tuple(markets))


def _serialize_value(value: Any, description: str) -> Payload:
    hasher = Hasher()
    hasher.hash_value(value)
    modules = [sys.modules[name] for name in sorted(hasher.module_names) if name in sys.modules]
    with _registry_lock, ExitStack() as stack:
        variables: dict[_Variable, Any] = {}
        for module in modules:
            if _is_importable(module):
                variables |= _iterate_variables(module)
            elif module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        variables = {key: variable for key, variable in variables.items() if _is_picklable(variable)}
        try:
            content = pickle_value(value)
        except Exception as error:
            raise UnpicklableError(
                f"{description} cannot be sent to a worker: {error}. Create that object in a method such as start "
                "or reset. With jobs=1 and no timeout, run accepts it without isolation."
            ) from None
        fingerprints = {key: compute_fingerprint(variable) for key, variable in variables.items()}
        return Payload(content, fingerprints, pickle_value(variables))


def _is_importable(module: Any) -> bool:
    """Return whether a new process would find `module` by its name, and could import it without calling `run`."""
    spec = getattr(module, "__spec__", None)
    if spec is None or module.__name__ == "__main__" or getattr(spec, "_initializing", False):
        return False
    package, *submodules = module.__name__.split(".")
    candidate = next(filter(None, (finder.find_spec(package, None) for finder in sys.meta_path)), None)
    for name in submodules:
        candidate = candidate and PathFinder.find_spec(name, list(candidate.submodule_search_locations or ()))
    return candidate is not None and candidate.origin == spec.origin


def _iterate_variables(module: Any) -> Iterator[tuple[_Variable, Any]]:
    owners = {None: module} | {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and value.__module__ == module.__name__
    }
    for class_name, owner in owners.items():
        for name, value in list(vars(owner).items()):
            is_code = inspect.ismodule(value) or isinstance(value, type) or hasattr(type(value), "__get__")
            if not is_code and not (name.startswith("_") and name.endswith("_")) and type(value) is not owner:
                yield (module.__name__, class_name, name), value


def _is_picklable(value: Any) -> bool:
    with suppress(Exception):
        return bool(pickle_value(value))
    return False
