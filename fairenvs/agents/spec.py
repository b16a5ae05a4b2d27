"""Parse agent specs, such as `egalitarian,solver=nelder-mead`, and create agents from them."""

import hashlib
import inspect
import itertools
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
lazy import difflib

from fairenvs.agents.base import (
    ANY_MARKET,
    Agent,
    can_act_in_batches,
    get_agent_markets,
    has_default_markets,
    overrides_method,
)
from fairenvs.agents.registry import POLICY_LOADERS, REGISTERED_AGENTS, AgentFactory, PerMarketAgent, resolve_agent
from fairenvs.agents.sources import Model, RegisteredAgent, Source, UserAgent
from fairenvs.core.errors import InputError
from fairenvs.core.references import FileReference, ObjectReference, load_reference, parse_reference, resolve_reference
from fairenvs.core.storage import read_json_kind
from fairenvs.core.validation import validate_choice
from fairenvs.envs.config import ACCESS_LEVELS
from fairenvs.envs.external_env import EXTERNAL_MARKET
from fairenvs.envs.registry import list_markets


@dataclass(frozen=True)
class Declaration:
    """The validated attributes with which an agent declares its requirements; see `Agent`."""

    markets: tuple[str, ...]
    access: str
    foresight: bool
    actions: str
    pretrained: bool
    has_default_markets: bool = False
    description: str = ""
    by_market: dict[str, Declaration] = field(default_factory=dict)  # of a `PerMarketAgent`
    acts_in_batches: bool = False  # whether `act_batch` can play all of a setting's seeds as one vector environment
    needs_training: bool = False  # whether it has no policy without `train`

    def get_for_market(self, market: str) -> Declaration:
        """Return the declaration of the agent that plays with the observations and actions of `market`."""
        return self.by_market.get(market) or self.by_market.get(ANY_MARKET, self)


@dataclass(frozen=True)
class PolicyFiles:
    """The source of a spec whose file name has `{task}` or `{seed}`: a saved policy for each run of a training suite.

    Attributes:
        pattern: The spec.
        directory: The directory to which its file names are relative.
        specs: The parsed spec of each run, by task name and seed, once `read_files` has been called.
        digest: The hash of those runs' files.
    """

    pattern: str
    directory: Path
    specs: dict[tuple[str, int], AgentSpec] = field(default_factory=dict, repr=False)
    digest: str = ""

    def read_files(self, label: str, task_names: Iterable[str], seeds: Iterable[int]) -> PolicyFiles:
        """Return a copy with the files of each combination of `task_names` and `seeds`."""
        runs = itertools.product(task_names, seeds)
        texts = {(task, seed): self.pattern.replace("{task}", task).replace("{seed}", str(seed)) for task, seed in runs}
        parsed = {text: parse_agent_spec(text, label, self.directory) for text in dict.fromkeys(texts.values())}
        digest = hashlib.sha256()
        for spec in parsed.values():
            if (path := self.directory / spec.name).is_file():
                digest.update(path.read_bytes())
        return replace(self, specs={run: parsed[text] for run, text in texts.items()}, digest=digest.hexdigest())

    def load(self) -> AgentFactory:
        """Raise `InputError`, since only a run selects a file."""
        raise InputError(f"{self.pattern} names a file for each task or seed, so it needs a suite with train_steps.")

    def compute_fingerprint(self) -> str:
        """Return `digest`."""
        return self.digest


@dataclass(frozen=True)
class AgentSpec:
    """An agent's label in the results, its source, and the options for its constructor."""

    label: str
    source: Source | PolicyFiles
    options: dict[str, Any] = field(default_factory=dict)
    name: str = ""  # the spec without its options

    def select_run(self, task_name: str, seed: int) -> AgentSpec:
        """Return the spec of one run: this one, unless it names a file for each task or seed."""
        if not (isinstance(self.source, PolicyFiles) and self.source.specs):
            return self
        return replace(self.source.specs[task_name, seed], options=self.options)

    def create_agent(self, factory: AgentFactory | None = None) -> Agent:
        """Return a new agent. `factory` is the result of `source.load()`, if that has been called."""
        factory = factory or self.source.load()
        agent: Any = factory(**self.options)
        if model := Model.from_object(agent):
            agent = model.load()()
        if not isinstance(agent, Agent):
            name = getattr(factory, "__name__", self.label)
            raise InputError(f"The factory {name} returned {type(agent).__name__}; expected fairenvs.Agent.")
        if has_default_markets(agent) and _needs_training(agent):  # it reads the spaces from `training`
            agent.markets = (ANY_MARKET,)
        return agent

    def read_declaration(self, instantiate: bool = True) -> Declaration:
        """Validate the spec and return its declaration, so that an invalid one is rejected before any run starts.

        The declaration is that of a new agent or, without `instantiate` or if the constructor raises, of its class.
        """
        factory = load_reference(self.source, f"the agent {self.label!r}")
        if not callable(factory):
            raise InputError(f"{self.label!r} must be a subclass of fairenvs.Agent, or a function that returns one.")
        _validate_options(factory, self.options, self.label)
        agent: Any = _hide_properties(factory) if isinstance(factory, type) and issubclass(factory, Agent) else Agent
        try:
            agent = self.create_agent(factory) if instantiate else agent
        except InputError as error:
            raise InputError(f"Agent {self.label!r}: {error}") from None
        except Exception, SystemExit:
            pass  # each of its runs reports the error, with a traceback
        _reject_misspelled_attributes(agent if isinstance(agent, type) else type(agent))
        return self._build_declaration(agent)

    def _build_declaration(self, agent: Any) -> Declaration:
        markets = get_agent_markets(agent)
        delegates = (
            {market: agent.get_delegate(market) for market in markets} if isinstance(agent, PerMarketAgent) else {}
        )
        for market in markets:
            validate_choice(market, _list_market_names(), f"market of {self.label}:")
        acts_in_batches = agent.pretrained and can_act_in_batches(agent) and not overrides_method(agent, "estimates")
        return Declaration(
            markets=markets,
            access=validate_choice(agent.access, ACCESS_LEVELS, f"access of {self.label}:"),
            foresight=bool(agent.foresight),
            actions=validate_choice(agent.actions, _list_action_kinds(), f"actions of {self.label}:"),
            pretrained=bool(agent.pretrained),
            has_default_markets=has_default_markets(agent),
            description=str(agent.description),
            acts_in_batches=bool(acts_in_batches),
            needs_training=_needs_training(agent),
            by_market={market: self._build_declaration(delegate) for market, delegate in delegates.items()},
        )


def parse_agent_spec(agent: Any, label: str | None = None, directory: Path = Path()) -> AgentSpec:
    """Create an `AgentSpec` without running any user code.

    `agent` is a spec string, a path, a class, an agent, a Stable-Baselines3 model, or a function that returns one.
    `label` defaults to the spec string or the object's name, and file names are relative to `directory`.
    """
    if isinstance(agent, AgentSpec):
        return agent
    if not isinstance(agent, str | Path):
        named = getattr(agent, "func", agent)
        source = Model.from_object(agent) or UserAgent(ObjectReference(agent))
        name = getattr(named, "__name__", type(named).__name__)
        return AgentSpec(label or name, source, name=name)
    target, options = parse_spec_options(str(agent))
    if "{task}" in target or "{seed}" in target:
        options.pop("vec_normalize", None)  # it is read with each model's file
        return AgentSpec(label or str(agent), PolicyFiles(str(agent), directory), options, target)
    if target.lower().endswith(".zip"):
        normalizer = options.pop("vec_normalize", None)
        model = Model.read(directory / target, directory / normalizer if isinstance(normalizer, str) else normalizer)
        return AgentSpec(label or str(agent), model, options, target)
    return AgentSpec(label or str(agent), _parse_source(target, directory), options, target)


def parse_spec_options(spec: str) -> tuple[str, dict[str, Any]]:
    """Split a spec such as `floor,minimum=0.7` into its name and its options."""
    target, *options = (part.strip() for part in spec.split(","))
    return target, _parse_options(options, spec)


def parse_agent_specs(agents: Any) -> list[AgentSpec]:
    """Parse one agent, a list of agents, or a mapping from labels to agents."""
    if isinstance(agents, Mapping):
        return [parse_agent_spec(agent, str(label)) for label, agent in agents.items()]
    is_collection = isinstance(agents, Iterable) and not isinstance(agents, str)
    return [parse_agent_spec(agent) for agent in (agents if is_collection else [agents])]


def make_agent(spec: Any, **options: Any) -> Agent:
    """Create an agent.

    Args:
        spec: A spec such as `"statistical-parity,tolerance=0.01"`, a class, a factory, an agent or a model.
        **options: Further options for the constructor. They override those in `spec`.

    Returns:
        A new agent.
    """
    if "vec_normalize" in options and isinstance(spec, str | Path):  # it is read with the model's file
        spec = f"{spec},vec_normalize={options.pop('vec_normalize')}"
    parsed = parse_agent_spec(spec)
    parsed = replace(parsed, options=parsed.options | options)
    parsed.read_declaration()
    return parsed.create_agent()


def is_trusted_agent(spec: AgentSpec, market: str | None = None) -> bool:
    """Return whether `spec` names an agent of fairenvs that is compiled for `market` or, by default, for any market."""
    if not (isinstance(spec.source, RegisteredAgent) and REGISTERED_AGENTS.is_built_in(spec.source.name)):
        return False
    if not any(getattr(factory, "compiled", False) for factory in REGISTERED_AGENTS.list_factories(spec.source.name)):
        return False
    return market is None or getattr(resolve_agent(spec.create_agent(), market), "compiled", False)


def defines_train(agent: Agent | type[Agent]) -> bool:
    """Return whether `agent` overrides `Agent.train` with anything but PyTorch's `Module.train(mode)`."""
    return overrides_method(agent, "train") and "mode" not in inspect.signature(agent.train).parameters


def _needs_training(agent: Agent | type[Agent]) -> bool:
    """Return whether `agent` learns only in `Agent.train`. A method without the parameter `training` may be another."""
    if agent.pretrained or overrides_method(agent, "learn") or not defines_train(agent):
        return False
    return "training" in inspect.signature(agent.train).parameters


def _parse_source(target: str, directory: Path) -> Source:
    if target.lower().endswith(".py"):
        return UserAgent(FileReference.read(directory / target, None, "agent"))
    if target.lower().endswith(".json"):
        if loader := POLICY_LOADERS.get(read_json_kind(directory / target)):
            return UserAgent(ObjectReference(resolve_reference(loader)(directory / target)))
        if not (directory / target).is_file():
            raise InputError(f"Cannot read the policy {directory / target}: there is no such file.")
        raise InputError(
            f"{target} is not an agent. Score a saved mixture with fairenvs evaluate, and apply a saved rule with "
            "fairenvs.ThresholdRule.load."
        )
    if ":" in target:
        return UserAgent(parse_reference(target, directory, "agent"))
    if target not in REGISTERED_AGENTS:
        for file_name in (f"{target}.py", f"{target}.zip"):
            if os.path.isfile(directory / file_name):  # noqa: PTH113 (it accepts a name that is too long)
                raise InputError(f"Unknown agent {target!r}. Did you mean the file {file_name}?")
    return RegisteredAgent(validate_choice(target, REGISTERED_AGENTS, "agent"))


def _parse_options(options: list[str], spec: str) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for option in options:
        name, equals, text = (part.strip() for part in option.partition("="))
        if not (name and equals and text) or name.replace("-", "_") in parsed:
            raise InputError(f"Cannot parse {option!r} in {spec!r}. Write each option once, as name=value.")
        parsed[name.replace("-", "_")] = parse_option_value(name, text)
    return parsed


def parse_option_value(name: str, text: str) -> Any:
    """Convert the text of the option `name` to a number, a Boolean or None where it spells one."""
    if name == "access":  # "none" is an access level
        return text
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def _hide_properties(cls: type[Agent]) -> type[Agent]:
    """Return `cls`, or a subclass with `Agent`'s default for each attribute that only an instance can compute."""
    names = [name for name in Agent.__annotations__ if hasattr(type(getattr(cls, name)), "__get__")]
    metaclass: Any = type(cls)
    return metaclass(cls.__name__, (cls,), {name: getattr(Agent, name) for name in names}) if names else cls


def _reject_misspelled_attributes(cls: type) -> None:
    """Raise `InputError` for an attribute such as `acess = "none"`, under which the agent would observe the group."""
    attributes = {name: value for base in cls.__mro__ if base is not Agent for name, value in vars(base).items()}
    for expected, values in (
        ("access", ACCESS_LEVELS),
        ("markets", _list_market_names()),
        ("actions", _list_action_kinds()),
    ):
        if expected in attributes:
            continue
        for name in difflib.get_close_matches(expected, attributes, cutoff=0.8):
            value = attributes[name]
            first = value[0] if isinstance(value, tuple | list) and value else value
            if isinstance(first, str) and first in values:
                raise InputError(f"{cls.__name__} sets {name} = {value!r}. Did you mean {expected}?")


def _validate_options(factory: AgentFactory, options: dict[str, Any], label: str) -> None:
    try:
        parameters = inspect.signature(factory).parameters.values()
    except ValueError:  # an extension type has no signature, so only calling it can validate the options
        return
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        for option in options:
            validate_choice(option, named, f"option of {label.split(',')[0]}:")
    if missing := [name for name, p in named.items() if p.default is p.empty and name not in options]:
        raise InputError(f"The agent {label!r} requires the option {missing[0]}, as in {label},{missing[0]}=...")


def _list_market_names() -> list[str]:
    return [*(market.name for market in list_markets()), EXTERNAL_MARKET, ANY_MARKET]


def _list_action_kinds() -> list[str]:
    return list(dict.fromkeys([Agent.actions, *(kind for market in list_markets() for kind in market.action_kinds)]))
