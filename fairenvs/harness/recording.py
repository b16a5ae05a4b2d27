"""Play one episode, and record each step with the true statistics that score its fairness."""

from array import array
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from fairenvs.agents.base import Agent, get_base_env, initialize_agent
from fairenvs.agents.registry import resolve_agent
from fairenvs.agents.spec import defines_train
from fairenvs.core.arrays import Floats, Ints
from fairenvs.core.errors import InputError
from fairenvs.envs.scored_env import Info
from fairenvs.harness.execution.runs import get_environment
from fairenvs.harness.processes.transport import Payload
from fairenvs.harness.user_code import seed_global_rngs

MAX_EPISODE_STEPS = 5_000_000  # an episode is held in memory

_VALUES_PER_BLOCK = 2**16  # in the buffer of totals
_DECIMALS = 9  # a difference of running totals has a rounding error beyond these


class RecordedEpisode(NamedTuple):
    """An episode of `step_count` steps.

    Attributes:
        observations: The `step_count + 1` observations, stacked.
        actions: The actions, stacked.
        rewards: The rewards that the agent received.
        terminated: Whether the last step terminated the episode. Otherwise it truncated it.
        infos: By step: `statistics`, `utility`, and, if each step has one visitor, `group`. Otherwise the first two
            have an axis over the groups. `propensity` is present if the agent states it.
        scores: The episode's scores.
    """

    observations: Any
    actions: Any
    rewards: Floats
    terminated: bool
    infos: dict[str, np.ndarray]
    scores: dict[str, float | None]
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]


class EpisodeRecorder(gym.Wrapper[Any, Any, Any, Any]):
    """Records the first episode that ends. The agent receives nothing that it would not without this wrapper."""

    def __init__(self, env: gym.Env[Any, Any], agent: Agent) -> None:
        super().__init__(env)
        self._agent, self._base_env = agent, get_base_env(env)
        self._terminated: bool | None = None

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset the environment and, until an episode has ended, the record."""
        observation, info = self.env.reset(seed=seed, options=options)
        if self._terminated is None:
            self._observations, self._actions = _SampleBuffer(self.observation_space), _SampleBuffer(self.action_space)
            self._observations.append(observation)
            self._rewards, self._propensities = array("d"), array("d")
            self._columns = slice(self._base_env.task.totals_spec.group_column_count)
            shape = self._base_env.get_totals()[:, self._columns].shape
            # Row 0 holds the totals before the block's first step.
            self._block = np.zeros((max(_VALUES_PER_BLOCK // (shape[0] * shape[1]), 1) + 1, *shape))
            self._block_size, self._changes = 0, list[tuple[Ints, Ints, Floats, Floats]]()
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        """Step the environment, and record the step."""
        if self._terminated is not None:
            return self.env.step(action)
        if len(self._rewards) == MAX_EPISODE_STEPS:
            raise InputError(f"The episode is past a dataset's limit of {MAX_EPISODE_STEPS:,} steps. Set horizon.")
        if (propensity := self._agent.get_propensity(action)) is not None:
            self._propensities.append(propensity)
        if isinstance(space := self.action_space, gym.spaces.Box) and np.size(action) == space.low.size:
            action = np.asarray(action, space.dtype).reshape(space.shape)  # as stored, so that a replay is exact
        result = observation, reward, terminated, truncated, _ = self.env.step(_copy_value(action))
        self._actions.append(action)
        self._observations.append(observation)
        self._rewards.append(float(reward))
        self._block_size += 1
        self._block[self._block_size] = self._base_env.get_totals()[:, self._columns]
        if terminated or truncated:
            self._terminated, self._scores = bool(terminated), self._base_env.scores()
        if terminated or truncated or self._block_size == len(self._block) - 1:
            self._flush_block()
        return result

    def _flush_block(self) -> None:
        """Keep the rows of the totals that each step changed, so memory does not grow with the number of groups."""
        changes = np.diff(self._block[: self._block_size + 1], axis=0)
        steps, groups = np.nonzero(changes.any(axis=2))
        utility = self._base_env.compute_scores(changes).by_group["utility"][steps, groups]
        first_step = len(self._rewards) - self._block_size
        self._changes.append((first_step + steps, groups, changes[steps, groups], utility.round(_DECIMALS)))
        self._block[0], self._block_size = self._block[self._block_size], 0

    def build_episode(self) -> RecordedEpisode:
        """Return the recorded episode. It can be called once."""
        if self._terminated is None:
            raise InputError("The agent's play(env) must play one episode to its end.")
        steps, groups, statistics, utility = map(np.concatenate, zip(*self._changes, strict=True))
        self._changes.clear()
        step_count, shape = len(self._rewards), self._block.shape[1:]
        if np.array_equal(steps, np.arange(step_count)):
            infos = {"group": groups, "utility": utility, "statistics": statistics}
        else:
            infos = {"utility": np.full((step_count, shape[0]), np.nan), "statistics": np.zeros((step_count, *shape))}
            infos["utility"][steps, groups], infos["statistics"][steps, groups] = utility, statistics
        if len(self._propensities) == step_count:
            infos["propensity"] = propensities = np.array(self._propensities, float)
            if not (is_valid := (propensities > 0) & (propensities <= 1)).all():
                raise InputError(f"get_propensity must be above 0 and at most 1; got {propensities[~is_valid][0]}.")
        return RecordedEpisode(
            self._observations.stack_samples(),
            self._actions.stack_samples(),
            np.array(self._rewards),
            self._terminated,
            infos,
            self._scores,
            self.observation_space,
            self.action_space,
        )


def _copy_value(value: Any) -> Any:
    """Copy the arrays and containers in `value`, which an environment or an agent may reuse."""
    if isinstance(value, dict):
        return {key: _copy_value(entry) for key, entry in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_copy_value, value))
    return value.copy() if isinstance(value, np.ndarray | list) else value


class _SampleBuffer:
    """Copies of samples of a space. Arrays are held as bytes, without the 100 bytes that an object would add."""

    def __init__(self, space: gym.Space[Any]) -> None:
        self._space, self._is_array = space, isinstance(space, gym.spaces.Box | gym.spaces.Discrete)
        self._bytes, self._objects = bytearray(), list[Any]()

    def append(self, sample: Any) -> None:
        if self._is_array:
            self._bytes += np.asarray(sample, self._space.dtype).reshape(self._space.shape).tobytes()
        else:
            self._objects.append(_copy_value(sample))

    def stack_samples(self) -> Any:
        if self._is_array:
            return np.frombuffer(self._bytes, self._space.dtype).reshape(-1, *self._space.shape or ())
        stacked: Any = create_empty_array(self._space, len(self._objects))
        return concatenate(self._space, self._objects, stacked)


def record_episode(payload: Payload, seed: int) -> RecordedEpisode:
    """Record episode 0 of `seed` for a serialized `Job`. Scored runs use another episode, so they never repeat it."""
    with seed_global_rngs(seed):
        job = payload.deserialize()
        spec = job.spec.select_run(job.setting.task_name, seed)
        factory = spec.source.load()
    with seed_global_rngs(seed):
        env, is_training = get_environment(job, seed), bool(job.setting.training)
        agent = resolve_agent(spec.create_agent(factory), get_base_env(env).task.market, is_training)
        if is_training and defines_train(agent):
            raise InputError("A dataset records an agent without training it. Pass the policy file that a run saved.")
        recorder = EpisodeRecorder(env, agent)
        initialize_agent(agent, recorder, seed)
        agent.play(recorder)
        return recorder.build_episode()
