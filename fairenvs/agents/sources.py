"""The sources of agents. Each can be sent to a worker, and has the methods `load` and `compute_fingerprint`."""

import copy
import inspect
import re
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from fairenvs.agents.base import Agent
from fairenvs.agents.registry import REGISTERED_AGENTS, AgentFactory
from fairenvs.core.errors import InputError
from fairenvs.core.fingerprint import compute_fingerprint
from fairenvs.core.references import FileReference, Reference, get_definitions
lazy from fairenvs.agents.sb3.pretrained import Pretrained, serialize_model


@dataclass(frozen=True)
class RegisteredAgent:
    """An agent that the registry knows by name."""

    name: str

    def load(self) -> AgentFactory:
        """Return the agent's class or factory."""
        return REGISTERED_AGENTS[self.name]

    def compute_fingerprint(self) -> str:
        """Hash the name and the factory."""
        return compute_fingerprint((self.name, self.load()))


@dataclass(frozen=True)
class UserAgent:
    """A user's agent class, a function that returns an agent, or an agent, of which each run gets a copy."""

    reference: Reference

    def load(self) -> AgentFactory:
        """Return a factory whose agents share no class-level container with those of an earlier factory."""
        value = self.reference.load()
        if isinstance(value, ModuleType):
            return _find_only_agent_class(value)
        if isinstance(value, Agent):
            return lambda: copy.deepcopy(value)
        is_shared = isinstance(value, type) and not isinstance(self.reference, FileReference)
        return _copy_class_state(value) if is_shared else value

    def compute_fingerprint(self) -> str:
        """Hash the agent's code, and the data and user modules that it reads."""
        return self.reference.compute_fingerprint()


@dataclass(frozen=True)
class Model:
    """A trained Stable-Baselines3 model, as its saved bytes."""

    archive: bytes = field(repr=False)
    normalizer: bytes | None = field(default=None, repr=False)

    @classmethod
    def read(cls, path: Path, normalizer: Path | bool | None = None) -> Model:
        """Read the files that the `save` methods of a model and its `VecNormalize` wrote. False means it had none."""
        if normalizer is None:
            normalizer = _find_normalizer(path)
        try:
            statistics = normalizer.read_bytes() if isinstance(normalizer, Path) else None
            return cls(path.read_bytes(), b"" if normalizer is False else statistics)
        except OSError as error:
            kind = "model" if error.filename == str(path) else "vec_normalize file"
            raise InputError(f"Cannot read the {kind} {error.filename}: {error.strerror}.") from None

    @classmethod
    def from_object(cls, value: Any) -> Model | None:
        """Return None unless `value` is a model. Stable-Baselines3 is not imported to find out."""
        algorithms = sys.modules.get("stable_baselines3.common.base_class")
        return cls(*serialize_model(value)) if algorithms and isinstance(value, algorithms.BaseAlgorithm) else None

    def load(self) -> AgentFactory:
        """Return a factory of agents that act with the model's policy."""
        return partial(Pretrained, self.archive, self.normalizer)

    def compute_fingerprint(self) -> str:
        """Hash the policy's weights and settings."""
        return compute_fingerprint(Pretrained(self.archive, self.normalizer).compute_digest())


type Source = RegisteredAgent | UserAgent | Model


def _find_normalizer(model: Path) -> Path | None:
    """Return the `VecNormalize` file of a `CheckpointCallback` model, or the only one beside `best_model.zip`."""
    checkpoint = model.with_name(re.sub(r"(\d+_steps)\.zip$", r"vecnormalize_\1.pkl", model.name))
    if checkpoint != model:
        return checkpoint if checkpoint.is_file() else None
    files = model.parent.glob("*vec*norm*.pkl", case_sensitive=False) if model.name == "best_model.zip" else ()
    candidates = [file for file in files if not file.name.endswith("_steps.pkl")]
    return candidates[0] if len(candidates) == 1 else None


def _find_only_agent_class(module: ModuleType) -> AgentFactory:
    definitions = get_definitions(module)
    names = [name for name, value in definitions.items() if isinstance(value, type) and issubclass(value, Agent)]
    if len(names) != 1:
        raise InputError(f"{module.__file__} defines {len(names)} agents {names}. Name one, as in file.py:Class.")
    return definitions[names[0]]


def copy_class_attributes(cls: type, value_types: tuple[type, ...]) -> dict[str, Any]:
    """Return a deep copy of each attribute that `cls` defines or inherits and that has one of `value_types`."""
    members = inspect.getmembers_static(cls, lambda value: isinstance(value, value_types))
    return {name: copy.deepcopy(value) for name, value in members if not name.startswith("__")}


def _copy_class_state(cls: type) -> type:
    """Return `cls`, or a subclass with copies of its class-level containers, for agents that share a process."""
    copies = copy_class_attributes(cls, (list, dict, set, np.ndarray))
    return type(cls)(cls.__name__, (cls,), copies | {"__module__": cls.__module__}) if copies else cls
