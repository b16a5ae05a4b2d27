"""The base class of the wrappers. Its constructor adds the mixin for a single or for a vector environment."""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from fairenvs.core.arrays import Floats
from fairenvs.core.errors import InputError
from fairenvs.envs.external_env import ExternalEnv
from fairenvs.envs.scored_env import Info, ScoredEnv
from fairenvs.envs.state import count_bytes
from fairenvs.envs.task import Task
from fairenvs.envs.vector_env import MAX_BYTES, MarketVectorEnv
from fairenvs.numerics.jit import compile_for_arguments, specialize_kernel
from fairenvs.wrappers.step_recorder import (
    ACTION,
    ENV_INDEX,
    LABEL,
    NONE,
    PREDICTED_SCORE,
    STEP_FIELD_COUNT,
    STEP_REWARD,
    clear_recorder,
    process_steps,
    reset_action_estimates,
)

# The outputs of this step and the last, and a temporary copy. An observation adds the bounds of its batched space.
_BYTES_PER_REWARD_ENTRY, _BYTES_PER_OBSERVATION_ENTRY = 3 * 8, 3 * 8 + 18


class StatisticsWrapper(gym.Wrapper[Any, Any, Any, Any] if TYPE_CHECKING else object):  # type: ignore[misc]
    """A wrapper whose observation or reward is the output of a `StepProcessor`.

    A subclass defines `_create_processor`, and calls `_allocate_processor`. Its `_convert_*` methods take the values of
    one environment or of a batch.
    """

    changes_reward = False
    _num_envs: int
    _kernels: dict[Any, Callable[..., None]]

    def __new__(cls, env: Any = None, *_: Any, **__: Any) -> Any:
        """Create an instance of the subclass that has the mixin for `env`."""
        return _create_instance(cls, _VectorEnvMixin if isinstance(env, VectorEnv) else _SingleEnvMixin)

    def __reduce__(self) -> tuple[Any, ...]:
        return _create_instance, type(self).__bases__, vars(self) | {"_kernels": {}}

    def __init__(self, env: Any, **arguments: Any) -> None:
        if isinstance(env, gym.Env) and not isinstance(env.unwrapped, ScoredEnv) and env.has_wrapper_attr("groups"):
            env = ExternalEnv(env)
        self.task = _get_task(env, type(self).__name__)
        self._score_index = self.task.totals_spec.predicted_score_index
        action_space = self.task.action_space
        self._first_action = int(action_space.start) if isinstance(action_space, gym.spaces.Discrete) else None
        super().__init__(env, **arguments)

    def _create_processor(self, num_envs: int) -> Any:
        raise NotImplementedError

    def _allocate_processor(self, output_size: int) -> None:
        """Create the processor, unless the wrapper would exceed `MAX_BYTES`."""
        processor, num_envs = self._create_processor(1), self._num_envs
        state_bytes = count_bytes(processor) - count_bytes(self._create_processor(0))
        entry_bytes = _BYTES_PER_REWARD_ENTRY if self.changes_reward else _BYTES_PER_OBSERVATION_ENTRY
        env_bytes = state_bytes + 8 * STEP_FIELD_COUNT + entry_bytes * output_size
        # The last step has an output per delayed reward, and a copy. Those of observations are freed one by one.
        flush_bytes = 2 * 8 * self.task.delay * output_size
        env_bytes += flush_bytes * self.changes_reward
        if num_envs > (max_num_envs := max(MAX_BYTES - flush_bytes, 0) // env_bytes):
            raise InputError(
                f"{type(self).__name__} needs {env_bytes:,} bytes per environment, and its limit is "
                f"{MAX_BYTES / 2**30:g} GiB, so num_envs must be at most {max_num_envs:,}; got {num_envs:,}."
            )
        self._processor = processor if num_envs == 1 else self._create_processor(num_envs)
        self._output_size, self._kernels = output_size, {}

    def _compile_kernel(self, function: Callable[..., None], *arrays: Floats) -> Callable[..., None]:
        """Compile `function(processor, *arrays)`, and store it in `_kernels`."""
        kernel = specialize_kernel(function, self._processor)
        return self._kernels.setdefault(function, compile_for_arguments(kernel, self._processor, *arrays))

    def _process_steps(self, steps: Floats, totals: Floats) -> Floats:
        outputs = np.zeros((steps.shape[1], self._output_size))
        kernel = self._kernels.get(process_steps) or self._compile_kernel(process_steps, steps, totals, outputs)
        kernel(self._processor, steps, totals, outputs)
        return outputs

    def _flush_rewards(self, index: int, output: Floats, rewards: Floats, totals: Floats) -> tuple[Floats, Any]:
        """Process the pending `rewards[1:]` of a last step, whose `output` covers `rewards[0]`.

        Returns the last output, and the new value of `info["delayed_rewards"]`.
        """
        steps = np.zeros((STEP_FIELD_COUNT, len(rewards) - 1))
        steps[ENV_INDEX], steps[STEP_REWARD] = index, rewards[1:]
        outputs = np.vstack([output, self._process_steps(steps, totals)])
        return outputs.sum(axis=0) if self.changes_reward else outputs[-1], self._convert_reward(rewards, outputs)

    def _start_episodes(self, indices: Any) -> None:
        clear_recorder(self._processor.recorder, indices)
        self._processor.clear_episode(indices)

    def _prepare_reset(self, is_seeded: Any) -> None:
        """Run before each explicit `reset`. `is_seeded` is a mask of the environments that get a seed."""

    def _convert_observation(self, observation: Any, output: Floats) -> Any:
        return observation

    def _convert_reward(self, reward: Any, output: Floats) -> Any:
        return reward


def iterate_layers(env: Any) -> Iterator[Any]:
    """Yield `env` and everything that it wraps, outermost first."""
    yield env
    if isinstance(env, gym.Wrapper | VectorWrapper):
        yield from iterate_layers(env.env)


def get_single_observation_space(env: Any) -> Any:
    """Return the observation space of `env`, or of one of its sub-environments."""
    return env.single_observation_space if isinstance(env, VectorEnv) else env.observation_space


def has_vector_reward(env: Any) -> bool:
    """Return whether one of the wrappers of `env` is `GroupRewards`."""
    return any("reward_dim" in vars(layer) for layer in iterate_layers(env) if layer is not env.unwrapped)


def get_base_attributes(env: Any, name: str) -> list[Any]:
    """Return the attribute `name` of each separate `ScoredEnv` inside `env`. The list is empty for any other `env`."""
    base_env: Any = getattr(env, "unwrapped", None)
    if isinstance(base_env, SyncVectorEnv | AsyncVectorEnv):
        # A missing attribute would terminate an asynchronous worker.
        return list(base_env.get_attr(name)) if all(base_env.call("has_wrapper_attr", "get_totals")) else []
    base_env = base_env.single_env if isinstance(base_env, MarketVectorEnv) else base_env
    return [getattr(base_env, name)] if isinstance(base_env, ScoredEnv) else []


def _get_task(env: Any, name: str) -> Task:
    if not (tasks := get_base_attributes(env, "task")):
        raise InputError(
            f"{name} wraps a fairenvs environment from gym.make or gym.make_vec, or a single environment that has the "
            f"attribute groups; got {env}."
        )
    task: Task = tasks[0]
    if any(other != task for other in tasks):
        raise InputError(f"The sub-environments differ in their markets or options. Put {name} around each one.")
    if task.access == "none":
        raise InputError(
            f"{name} needs each visitor's group, which access='none' hides. "
            "With access='feedback' the group is reported after the action, so the agent still acts without it."
        )
    if has_vector_reward(env):
        raise InputError(f"{name} needs a scalar reward. Put it inside GroupRewards.")
    observation_space = get_single_observation_space(env)
    has_own_observations = observation_space == task.observation_space or hasattr(observation_space, "running_totals")
    has_own_actions = getattr(env, "single_action_space", env.action_space) == task.action_space
    if not has_own_actions or not (has_own_observations or task.totals_spec.predicted_score_index is None):
        raise InputError(f"{name} reads the market's own observations and actions. Put it inside {env}'s wrappers.")
    return task


class _SingleEnvMixin(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    _num_envs = 1

    def __init__(self, env: gym.Env[Any, Any], **arguments: Any) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **arguments)
        gym.Wrapper.__init__(self, env)
        self._base_env = env.unwrapped
        self._steps = np.zeros((STEP_FIELD_COUNT, 1))
        self._has_started = False

    def _set_observation_space(self, space: gym.Space[Any]) -> None:
        self.observation_space = space

    def reset(self: Any, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        self._prepare_reset(np.array([seed is not None]))
        observation, info = self.env.reset(seed=seed, options=options)
        self._start_episodes(0)
        self._has_started = True
        if self._score_index is not None:
            self._steps[PREDICTED_SCORE, 0] = observation[self._score_index]
        return self._convert_observation(observation, np.zeros(self._output_size)), info

    def step(self: Any, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        if not self._has_started:
            raise gym.error.ResetNeeded("Call reset() before step().")
        observation, reward, terminated, truncated, info = self.env.step(action)
        steps, totals, delayed = self._steps, self._base_env.get_totals()[None], info.get("delayed_rewards")
        steps[LABEL, 0], steps[STEP_REWARD, 0] = info.get("group", 0), reward if delayed is None else delayed[0]
        if self._first_action is not None:
            steps[ACTION, 0] = action - self._first_action
        output = self._process_steps(steps, totals)[0]
        if delayed is not None:
            output, info["delayed_rewards"] = self._flush_rewards(0, output, delayed, totals)
        if self.changes_reward:
            info.setdefault("revenue", reward)
        if self._score_index is not None:
            steps[PREDICTED_SCORE, 0] = observation[self._score_index]
        if "replaced" in info:
            reset_action_estimates(self._processor.recorder, 0, np.flatnonzero(info["replaced"]))
        observation = self._convert_observation(observation, output)
        return observation, self._convert_reward(reward, output), terminated, truncated, info


class _VectorEnvMixin(VectorWrapper):
    def __init__(self, env: VectorEnv[Any, Any, Any], **_: Any) -> None:
        super().__init__(env)
        self._num_envs, self._base_env = env.num_envs, env.unwrapped
        self._autoreset_mode = env.metadata["autoreset_mode"]
        self._is_resetting = np.zeros(env.num_envs, np.bool_)  # the sub-environments that use the next step to reset
        self._steps = np.zeros((STEP_FIELD_COUNT, env.num_envs))
        self._steps[ENV_INDEX] = range(env.num_envs)
        self._outputs: Floats | None = None  # those of the last step

    def _set_observation_space(self, space: gym.Space[Any]) -> None:
        self.single_observation_space, self.observation_space = space, batch_space(space, self.num_envs)

    def reset(self: Any, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        mask = (options or {}).get("reset_mask", True)  # read before the environment removes it
        observations, infos = self.env.reset(seed=seed, options=options)
        mask = np.ones(self.num_envs, np.bool_) & (True if mask is None else mask)
        self._prepare_reset(mask & np.not_equal(np.array(seed, object), None))  # type: ignore[call-overload]
        self._start_episodes(mask)
        self._is_resetting &= ~mask
        outputs = np.zeros((self.num_envs, self._output_size))
        if self._outputs is not None:
            outputs[~mask] = self._outputs[~mask]
        return self._finish_observations(observations, outputs), infos

    def step(self: Any, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        if self._outputs is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        final_infos = infos.get("final_info") if self._autoreset_mode is AutoresetMode.SAME_STEP else None
        steps, last_infos = self._steps, final_infos or infos
        steps[LABEL], steps[STEP_REWARD] = 0, rewards  # a step of many visitors reports no group
        if final_infos:
            self._read_infos(final_infos, infos["_final_obs"].copy(), rewards)
        self._read_infos(infos, ~infos["_final_obs"] if final_infos else ~self._is_resetting, rewards)
        if np.count_nonzero(self._is_resetting):
            steps[LABEL, self._is_resetting] = NONE
            self._start_episodes(self._is_resetting)
        if self._autoreset_mode is AutoresetMode.NEXT_STEP:
            self._is_resetting = terminated | truncated
        if self._first_action is not None:
            np.subtract(np.ravel(actions), self._first_action, out=steps[ACTION])
        if "delayed_rewards" in last_infos:
            outputs = self._process_last_steps(last_infos)
        else:
            outputs = self._process_steps(steps, self._get_totals())
        rewards = self._convert_reward(rewards, outputs)
        if "replaced" in infos:
            for index in np.flatnonzero(infos["_replaced"]).tolist():
                reset_action_estimates(self._processor.recorder, index, np.flatnonzero(infos["replaced"][index]))
        if final_infos:
            ended, final_observations = infos["_final_obs"], infos["final_obs"]
            for index in np.flatnonzero(ended).tolist():
                final_observations[index] = self._convert_observation(final_observations[index], outputs[index].copy())
            self._start_episodes(ended)
            outputs = outputs * ~ended[:, None]
        return self._finish_observations(observations, outputs), rewards, terminated, truncated, infos

    def _read_infos(self: Any, infos: Info, has_stepped: Any, rewards: Floats) -> None:
        """Record the groups that `infos` reports for the sub-environments in `has_stepped`, and add their revenue."""
        if "group" in infos:
            np.copyto(self._steps[LABEL], infos["group"], where=has_stepped)
        if self.changes_reward and "revenue" not in infos and np.count_nonzero(has_stepped):
            infos["revenue"], infos["_revenue"] = rewards * has_stepped, has_stepped

    def _get_totals(self: Any) -> Any:
        if isinstance(self._base_env, MarketVectorEnv):
            return self._base_env.get_totals()
        return np.array(self._base_env.call("get_totals"))

    def _process_last_steps(self: Any, infos: Info) -> Any:
        """Process a step that delivers pending rewards, and rewrite `infos["delayed_rewards"]`."""
        delayed, ended, totals = infos["delayed_rewards"], infos["_delayed_rewards"], self._get_totals()
        self._steps[STEP_REWARD, ended] = delayed[ended, 0]
        outputs, converted = self._process_steps(self._steps, totals), []
        for index in np.flatnonzero(ended).tolist():
            outputs[index], rewards = self._flush_rewards(index, outputs[index], delayed[index], totals)
            converted.append(rewards)
        infos["delayed_rewards"] = np.zeros((self.num_envs, *converted[0].shape))
        infos["delayed_rewards"][ended] = converted
        return outputs

    def _finish_observations(self: Any, observations: Any, outputs: Floats) -> Any:
        if self._score_index is not None:
            self._steps[PREDICTED_SCORE] = observations[:, self._score_index]
        self._outputs = outputs
        return self._convert_observation(observations, outputs)


def _create_instance(wrapper: type, mixin: type) -> Any:
    return object.__new__(_add_mixin(wrapper, mixin))


@functools.cache
def _add_mixin(wrapper: type, mixin: type) -> type:
    if issubclass(wrapper, mixin):
        return wrapper
    return type(wrapper.__name__, (wrapper, mixin), {"__module__": wrapper.__module__, "__doc__": wrapper.__doc__})
