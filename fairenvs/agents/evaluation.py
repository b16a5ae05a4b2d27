"""Play the episodes on which an agent is scored: all at once through `act_batch`, or one by one through `act`."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from fairenvs.agents.base import (
    Agent,
    create_agent_rng,
    get_base_env,
    initialize_agent,
    overrides_method,
    select_scored_episode,
)
from fairenvs.core.errors import InputError
from fairenvs.envs.market_env import MarketEnv
from fairenvs.envs.scored_env import Info
from fairenvs.envs.statistics import EpisodeStatistics
from fairenvs.envs.vector_env import MarketVectorEnv
lazy from fairenvs.agents.compiled_agent import CompiledAgent
lazy from fairenvs.wrappers.constraint_cost import COST_KEYS

SCORED_EPISODE = 2**40  # training episodes count up from 0, and never reach it
_GROUP_METHODS = ("get_totals", "scores")  # those of an environment whose results count each group's visits
_EPISODE_RULE = (
    "An agent must play each evaluation episode once and to its end. Its wrappers must pass on each reset unchanged, "
    "add no reset of their own, and not truncate the episode."
)

type EnvFactory = Callable[[], gym.Env[Any, Any]]


def has_native_vector_env(env: gym.Env[Any, Any]) -> bool:
    """Return whether `MarketVectorEnv(env)` would skip no wrapper and no overridden `step` or `reset`."""
    return isinstance(env, MarketEnv) and env.has_native_vector_env


def play_episode(agent: Agent, env: gym.Env[Any, Any], seed: int) -> EpisodeStatistics:
    """Call `agent.play` on the scored episode of `seed`, which `initialize_agent` has selected."""
    agent.play(env)
    statistics = get_base_env(env).finished_statistics
    if statistics is None or not _is_scored_episode(statistics, seed):
        raise RuntimeError("play(env) must play exactly one episode, to its end, from a reset() without a seed.")
    return statistics


def _is_scored_episode(statistics: EpisodeStatistics, seed: int) -> bool:
    return (statistics.seed, statistics.episode) == (seed, SCORED_EPISODE)


def play_adaptive_episode(agent: Agent, env: gym.Env[Any, Any], seed: int) -> EpisodeStatistics:
    """Play the scored episode of `seed` through `agent.play`, which passes each outcome to `agent.learn`."""
    if _uses_compiled_play(agent):  # a wrapper would turn off the compiled loop
        initialize_agent(agent, env, seed, SCORED_EPISODE)
        return play_episode(agent, env, seed)
    monitor = _EpisodeMonitor(env, seed)
    initialize_agent(agent, monitor, seed, SCORED_EPISODE)
    agent.play(monitor)
    return monitor.record.require_statistics()


def _uses_compiled_play(agent: Agent) -> bool:
    return type(agent).play is CompiledAgent.play and not overrides_method(agent, "wrap_env")


def play_frozen_episodes(agent: Agent, create_env: EnvFactory, seeds: Sequence[int]) -> list[EpisodeStatistics]:
    """Play the scored episode of each seed without passing any outcome to `agent`."""
    if overrides_method(agent, "act_batch") and not agent.foresight:  # a task holds the audience of one episode
        episodes = _play_batch(agent, create_env, seeds)
        if episodes is not None:
            return episodes
    with closing(create_env()) as env:
        return [_step_episode(agent, env, seed) for seed in seeds]


def _play_batch(agent: Agent, create_env: EnvFactory, seeds: Sequence[int]) -> list[EpisodeStatistics] | None:
    """Play the scored episodes of `seeds` as one vector environment. Return None if `act` must read action masks."""
    env = create_env()
    is_native = has_native_vector_env(env)
    rngs = [create_agent_rng(seed, SCORED_EPISODE) for seed in seeds]
    agent.start_batch(select_scored_episode(agent, env, seeds[0], SCORED_EPISODE), rngs)
    envs: Any
    arguments: dict[str, Any]
    if is_native:
        envs = _MonitoredVectorEnv(env, seeds)
        records, arguments = envs.records, {"seed": list(seeds), "options": {"episode": SCORED_EPISODE}}
    else:
        env.close()
        envs = SyncVectorEnv([partial(_create_monitor, create_env, seed) for seed in seeds])
        for monitor, seed in zip(envs.envs, seeds, strict=True):
            select_scored_episode(agent, monitor, seed, SCORED_EPISODE)
        records, arguments = [monitor.record for monitor in envs.envs], {}
    wrapped: VectorEnv[Any, Any, Any] = agent.wrap_env(envs)
    observations, infos = wrapped.reset(**arguments)
    episodes: dict[int, EpisodeStatistics] = {}
    needs_masks = "action_mask" in infos and overrides_method(agent, "act")
    while len(episodes) < len(seeds) and not needs_masks:
        actions = agent.act_batch(observations)
        if not is_native:  # a native environment checks its actions itself
            _validate_actions(actions, wrapped.action_space, "act_batch")
        observations, _, terminated, truncated, _ = wrapped.step(actions)
        for index in np.flatnonzero(terminated | truncated).tolist():
            episodes[index] = records[index].require_statistics()
    wrapped.close()
    return None if needs_masks else [episodes[index] for index in range(len(seeds))]


def _create_monitor(create_env: EnvFactory, seed: int) -> _EpisodeMonitor:
    return _EpisodeMonitor(create_env(), seed)


def _step_episode(agent: Agent, env: gym.Env[Any, Any], seed: int) -> EpisodeStatistics:
    base_env, monitor = get_base_env(env), _EpisodeMonitor(env, seed)
    initialize_agent(agent, monitor, seed, SCORED_EPISODE)
    wrapped, checks_actions = agent.wrap_env(monitor), isinstance(base_env, MarketEnv)
    outcome_keys = {*base_env.outcome_fields, *COST_KEYS}
    observation, info = wrapped.reset()
    terminated = truncated = False
    while not (terminated or truncated):
        action = agent.act(observation, {key: value for key, value in info.items() if key not in outcome_keys})
        if not checks_actions:
            _validate_actions(action, wrapped.action_space, "act")
        observation, _, terminated, truncated, info = wrapped.step(action)
    return monitor.record.require_statistics()


def _validate_actions(actions: Any, space: gym.Space[Any], method: str) -> None:
    if space.shape is None:  # a composite space
        return
    array = np.asarray(actions)
    if array.shape != space.shape:
        raise InputError(f"{method} must return an array of shape {space.shape}; got shape {array.shape}.")
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise InputError(f"{method} returned NaN; expected a member of {space}.")


@dataclass
class _EpisodeRecord:
    """The first episode that a monitored environment finished. A later one, after an automatic reset, is not scored."""

    seed: int
    statistics: EpisodeStatistics | None = None

    def require_statistics(self) -> EpisodeStatistics:
        """Return `statistics`, or raise an error unless they are those of the whole scored episode of `seed`."""
        if self.statistics is None or not _is_scored_episode(self.statistics, self.seed):
            raise RuntimeError(_EPISODE_RULE)
        return self.statistics


class _EpisodeMonitor(gym.Wrapper[Any, Any, Any, Any]):
    """Wraps a scored environment inside the agent's wrappers, which then cannot shorten or repeat its episode."""

    def __init__(self, env: gym.Env[Any, Any], seed: int) -> None:
        super().__init__(env)
        self.record, self._base_env = _EpisodeRecord(seed), get_base_env(env)
        self._is_running = False  # whether the scored episode is between two of its steps
        if self._base_env.task.access == "none":
            for name in _GROUP_METHODS:
                setattr(self._base_env, name, partial(_EpisodeMonitor._call_group_method, self, name))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        if self._is_running:
            raise RuntimeError(_EPISODE_RULE)
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        self._is_running = False
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self.record.statistics is None:
            if terminated or truncated:
                self._base_env.finish_episode()  # a wrapper of the suite can end the episode without it being told
                self.record.statistics = self._base_env.finished_statistics
            else:
                self._is_running = True
        return observation, reward, terminated, truncated, info

    def _call_group_method(self, name: str) -> Any:
        if self._is_running:
            _raise_hidden_groups(name)
        return getattr(type(self._base_env), name)(self._base_env)


class _MonitoredVectorEnv(MarketVectorEnv):
    """A native vector environment with the checks of `_EpisodeMonitor`."""

    def __init__(self, env: Any, seeds: Sequence[int]) -> None:
        super().__init__(env, len(seeds))
        self.records, self._has_stepped = [_EpisodeRecord(seed) for seed in seeds], False
        if self.task.access == "none":
            for name in _GROUP_METHODS:
                setattr(self, name, partial(_raise_hidden_groups, name))

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        if self._has_stepped:
            raise RuntimeError(_EPISODE_RULE)
        return super().reset(seed=seed, options=options)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        result, self._has_stepped = super().step(actions), True
        if self._any_ended:
            for index in np.flatnonzero(self.batch.has_ended).tolist():
                if self.records[index].statistics is None:
                    self.records[index].statistics = self.get_statistics(index)
        return result


def _raise_hidden_groups(method: str) -> NoReturn:
    raise InputError(f"{method}() reveals each visitor's group, which access='none' hides during the evaluation.")
