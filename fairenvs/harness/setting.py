"""A setting: one market of a suite, with one value for each option of its environment."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import gymnasium as gym
import msgspec

from fairenvs.agents.goal import Goal
from fairenvs.agents.spec import AgentSpec, is_trusted_agent, parse_option_value
from fairenvs.core.errors import InputError
from fairenvs.core.references import Reference, load_reference, resolve_reference
from fairenvs.core.validation import validate_choice
from fairenvs.envs.external_env import EXTERNAL_MARKET, ExternalEnv
from fairenvs.envs.registry import find_market, get_market, is_built_in_market
from fairenvs.envs.scored_env import ScoredEnv
from fairenvs.envs.spec import Leaderboard, MarketConfig, MarketSpec
from fairenvs.harness.suite_schema import Table, convert_table, get_config_class
from fairenvs.harness.training_config import TrainingConfig
from fairenvs.harness.user_code import WrapperReference, describe_value
lazy from fairenvs.wrappers.base import SingleEnvWrapper

_MAX_LISTED_VALUES = 20


@dataclass(frozen=True, eq=False, kw_only=True)
class Setting:
    """A setting. Its attributes are stored in the manifest, so they need neither user code nor the market's package.

    Attributes:
        kind: The name of the market's `MarketSpec`.
        labels: The values that distinguish this setting from the suite's others.
        table_index: The index of its `[[markets]]` table.
        swept: The values that it takes from that table's `sweep`.
        options: The table's keys that belong to the market's schema, with the swept values.
        agents: The labels of the suite's own agents for it.
        groups: The group names.
        protected: The protected group, or None if it is the one with the fewest visits in each run.
        items: The item names, in a market where the agent selects items. They are not stored.
        horizon: The maximum number of visitors in a run, or None if a plain environment states none.
        score_last: The final fraction of a run that the scores cover.
        has_posterior_uncertainty: Whether each seed's market is a posterior sample, so that more seeds do not narrow
            an interval.
        notes: Caveats about the market, which every output repeats.
        leaderboard: The market's `MarketSpec.leaderboard` when the suite was run.
        fingerprint: The hash of the user code that the setting runs, or "" if there is none.
        training: The step budget, the objective and the constraint, if the suite has `train_steps`.
        metrics: The user's metrics that are its objective or its constrained score. They are not stored.
        references: The parsed values of the options that refer to code. They are not stored.
        wrappers: The wrappers of the environment, innermost first. They are not stored.
    """

    kind: str
    labels: Table = field(default_factory=dict)
    table_index: int
    swept: Table
    options: Table = field(repr=False)
    agents: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    protected: str | None = None
    items: tuple[str, ...] = field(default=(), repr=False)
    horizon: int | None = None
    score_last: float = 1.0
    has_posterior_uncertainty: bool = False
    notes: tuple[str, ...] = ()
    leaderboard: Leaderboard = field(default_factory=Leaderboard)
    fingerprint: str = ""
    training: TrainingConfig | None = None
    metrics: Mapping[str, Reference] = field(default_factory=dict, repr=False)
    references: Table = field(default_factory=dict, repr=False)
    wrappers: tuple[WrapperReference, ...] = ()

    @cached_property
    def name(self) -> str:
        """The setting's id: the value of the column `setting`, and of `Row.setting_id`."""
        return ", ".join(f"{key}={f'{v:.4g}' if isinstance(v, float) else v}" for key, v in self.labels.items())

    @property
    def task_name(self) -> str:
        """The `name` of a training task's table, if that identifies the setting, and otherwise `name`."""
        return str(self.labels["task"]) if list(self.labels) == ["task"] else self.name

    @property
    def headline_scores(self) -> tuple[str, ...]:
        """The scores that a table shows by default."""
        if not self.training:
            return self.spec.headline_scores
        return ("objective", "constraint_score", "constraint_violation", "normalized_reward", "benchmark_score")

    @property
    def spec(self) -> MarketSpec:
        """The market's declaration, or one with default values if the market is not installed."""
        return find_market(self.kind) or MarketSpec(name=self.kind, leaderboard=self.leaderboard)

    @property
    def env_name(self) -> str:
        """The name of the environment in error messages."""
        return str(describe_value(self.options.get("env", self.kind)))

    @cached_property
    def has_user_code(self) -> bool:
        """Whether a run executes any code other than its agent's and the compiled code of this package."""
        is_trusted = (isinstance(value, AgentSpec) and is_trusted_agent(value) for value in self.references.values())
        return bool(self.wrappers or self.metrics) or not (is_built_in_market(self.kind) and all(is_trusted))

    @cached_property
    def config(self) -> MarketConfig:
        """The validated options. It requires the market to be installed."""
        schema = get_config_class(get_market(self.kind))
        config = convert_table(self.options, schema, f"a market of kind {self.kind}")
        return msgspec.structs.replace(config, **self.references) if self.references else config

    @cached_property
    def market(self) -> Any:
        """The market object, or None if there is none or the market is not installed."""
        return self.config.create_market() if find_market(self.kind) else None

    @cached_property
    def varies_by_seed(self) -> bool:
        """Whether each seed has a market of its own."""
        return self.sample_market(0) is not self.market

    def sample_market(self, seed: int) -> Any:
        """Return the market object of the runs with this `seed`."""
        return None if self.market is None else self.config.sample_market(self.market, seed)

    def load_goal(self) -> Goal:
        """Return the objective and the constraint of a training task, with the user's metrics loaded."""
        assert self.training is not None
        metrics = {name: load_reference(ref, f"the metric {name!r}") for name, ref in self.metrics.items()}
        return Goal(self.training.objective, self.training.constraint, metrics)

    def create_env(
        self, market: Any, access: str | None = None, actions: str | None = None, interface: str | None = None
    ) -> gym.Env[Any, Any]:
        """Create an agent's environment for a result of `sample_market`, in the setting's wrappers.

        Its `unwrapped` is a `ScoredEnv`. An argument that is None, or `actions` that the market does not offer, selects
        the default. `interface` names the market whose observations and actions the agent needs.
        """
        spec = get_market(self.kind)
        factory = resolve_reference(spec.environment)
        arguments = self.config.get_env_arguments() | ({} if market is None else {"market": market})
        arguments |= {name: ref.load() for name, ref in self.references.items() if not isinstance(ref, AgentSpec)}
        offered = {"access": access, "actions": actions if actions in spec.action_kinds else None}
        offered["interface"] = interface or self.kind
        parameters = inspect.signature(factory).parameters
        env = factory(**arguments | {name: value for name, value in offered.items() if value and name in parameters})
        wrappers = [wrapper.load() for wrapper in self.wrappers]
        if not isinstance(getattr(env, "unwrapped", None), ScoredEnv):
            # A wrapper may supply the groups, the utilities or the time limit, so it is part of what is scored.
            while wrappers and not _requires_scored_env(wrappers[0].func):
                env = wrappers.pop(0)(env)
            horizon = arguments.get("horizon") if self.kind == EXTERNAL_MARKET else None
            env = ExternalEnv(env, access or "full", horizon, self.kind)
        elif interface and interface != env.unwrapped.task.market:
            env = env.unwrapped.create_interface_env((interface,), actions)
            if env is None:
                raise InputError(f"The {self.kind} market declares the interface {interface!r}, but does not offer it.")
        for wrap in wrappers:
            env = wrap(env)
        if not isinstance(getattr(env, "unwrapped", None), ScoredEnv):
            raise InputError(f"Each of wrappers must return a gymnasium.Wrapper; got {type(env).__name__}.")
        return env


def select_settings(settings: Iterable[Setting], where: Mapping[str, Any]) -> list[Setting]:
    """Return the settings whose labels, `kind` or `task` (the `name` of their table) have the values in `where`.

    A list allows several values, and None selects the settings without the label. Raises `InputError` if none match.
    """
    labels = {}
    for setting in settings:
        name = {"task": setting.labels["market"]} if "market" in setting.labels else {}
        labels[setting] = {"kind": setting.kind} | name | setting.labels
    for key, expected in where.items():
        validate_choice(key, {name: None for own in labels.values() for name in own}, "label in `where`:")
        allowed = expected if isinstance(expected, list | tuple | range) else [expected]
        known = list(dict.fromkeys(str(own[key]) for own in labels.values() if key in own))
        labels = {setting: own for setting, own in labels.items() if _is_allowed(own.get(key), allowed)}
        if not labels:
            choices = ", ".join(known[:_MAX_LISTED_VALUES])
            raise InputError(f"No setting has {key} = {expected!r}. Choose from: {choices}.")
    return list(labels)


def _is_allowed(value: Any, allowed: Sequence[Any]) -> bool:
    """Return whether `value` is in `allowed`, whose text may spell it as on the command line: `0.50` or `true`."""
    if value is None:
        return None in allowed
    parsed = [parse_option_value("where", text) for text in allowed if isinstance(text, str)]
    return value in allowed or value in parsed or str(value) in allowed


def _requires_scored_env(wrapper: Callable[..., Any]) -> bool:
    return isinstance(wrapper, type) and issubclass(wrapper, SingleEnvWrapper)
