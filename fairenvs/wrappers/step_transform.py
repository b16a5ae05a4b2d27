"""Wrappers whose observation or reward is the output of a compiled `StepProcessor`.

A `StepTransform` holds what one wrapper computes, for any number of environments. `TransformWrapper` and
`VectorTransformWrapper` feed it the steps of a single or of a vector environment.
"""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from fairenvs.core.arrays import Floats
from fairenvs.core.errors import InputError
from fairenvs.envs.scored_env import Info
from fairenvs.envs.state import count_bytes
from fairenvs.envs.task import Task
from fairenvs.envs.vector_env import MAX_BYTES
from fairenvs.numerics.jit import compile_for_arguments, specialize_kernel
from fairenvs.wrappers.base import (
    SingleEnvWrapper,
    VectorEnvWrapper,
    get_single_observation_space,
    has_vector_reward,
)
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


class StepTransform:
    """Computes a wrapper's observations or rewards.

    A subclass defines `create_processor`, and calls `allocate_processor`. Its `convert_*` methods take the values of
    one environment or of a batch.

    Attributes:
        name: The wrapper's name, for error messages.
        changes_reward: Whether the outputs replace the reward. Otherwise they replace the observation.
        observation_space: The space of one converted observation, or None if it does not change.
    """

    name: str
    changes_reward = False
    observation_space: gym.Space[Any] | None = None

    def __init__(self, env: Any, task: Task) -> None:
        self.env, self.task = env, task
        self.num_envs = env.num_envs if isinstance(env, VectorEnv) else 1
        self.score_index = task.totals_spec.predicted_score_index
        is_discrete = isinstance(task.action_space, gym.spaces.Discrete)
        self.first_action = int(task.action_space.start) if is_discrete else None  # type: ignore[attr-defined]
        self._kernels: dict[Any, Callable[..., None]] = {}
        self._validate_env()

    def _validate_env(self) -> None:
        env, task, name = self.env, self.task, self.name
        if task.access == "none":
            raise InputError(
                f"{name} needs each visitor's group, which access='none' hides. "
                "With access='feedback' the group is reported after the action, so the agent still acts without it."
            )
        if has_vector_reward(env):
            raise InputError(f"{name} needs a scalar reward. Put it inside GroupRewards.")
        space = get_single_observation_space(env)
        has_own_observations = space == task.observation_space or hasattr(space, "running_totals")
        has_own_actions = getattr(env, "single_action_space", env.action_space) == task.action_space
        if not has_own_actions or not (has_own_observations or self.score_index is None):
            raise InputError(f"{name} reads the market's own observations and actions. Put it inside {env}'s wrappers.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kernels": {}}

    def create_processor(self, num_envs: int) -> Any:
        """Return the `StepProcessor` of `num_envs` environments."""
        raise NotImplementedError

    def allocate_processor(self, output_size: int) -> None:
        """Set `processor`, unless the wrapper would exceed `MAX_BYTES`."""
        processor, num_envs = self.create_processor(1), self.num_envs
        state_bytes = count_bytes(processor) - count_bytes(self.create_processor(0))
        entry_bytes = _BYTES_PER_REWARD_ENTRY if self.changes_reward else _BYTES_PER_OBSERVATION_ENTRY
        env_bytes = state_bytes + 8 * STEP_FIELD_COUNT + entry_bytes * output_size
        # The last step has an output per delayed reward, and a copy. Those of observations are freed one by one.
        flush_bytes = 2 * 8 * self.task.delay * output_size
        if self.changes_reward:
            env_bytes += flush_bytes
        max_num_envs = max(MAX_BYTES - flush_bytes, 0) // env_bytes
        if num_envs > max_num_envs:
            raise InputError(
                f"{self.name} needs {env_bytes:,} bytes per environment, and its limit is "
                f"{MAX_BYTES / 2**30:g} GiB, so num_envs must be at most {max_num_envs:,}; got {num_envs:,}."
            )
        self.processor = processor if num_envs == 1 else self.create_processor(num_envs)
        self.output_size, self._kernels = output_size, {}

    def call_kernel(self, function: Callable[..., None], *arrays: Floats) -> None:
        """Call `function(processor, *arrays)` compiled."""
        if function not in self._kernels:
            kernel = specialize_kernel(function, self.processor)
            self._kernels[function] = compile_for_arguments(kernel, self.processor, *arrays)
        self._kernels[function](self.processor, *arrays)

    def process_steps(self, steps: Floats, totals: Floats) -> Floats:
        """Return a row of outputs for each column of `steps`. `totals` holds every environment's totals."""
        outputs = np.zeros((steps.shape[1], self.output_size))
        self.call_kernel(process_steps, steps, totals, outputs)
        return outputs

    def flush_rewards(self, index: int, output: Floats, rewards: Floats, totals: Floats) -> tuple[Floats, Any]:
        """Process the pending `rewards[1:]` of a last step, whose `output` covers `rewards[0]`.

        Returns the last output, and the new value of `info["delayed_rewards"]`.
        """
        steps = np.zeros((STEP_FIELD_COUNT, len(rewards) - 1))
        steps[ENV_INDEX], steps[STEP_REWARD] = index, rewards[1:]
        outputs = np.vstack([output, self.process_steps(steps, totals)])
        return outputs.sum(axis=0) if self.changes_reward else outputs[-1], self.convert_reward(rewards, outputs)

    def start_episodes(self, indices: Any) -> None:
        """Start a new episode in the environments `indices`."""
        clear_recorder(self.processor.recorder, indices)
        self.processor.clear_episode(indices)

    def prepare_reset(self, is_seeded: Any) -> None:
        """Run before each explicit `reset`. `is_seeded` is a mask of the environments that get a seed."""

    def convert_observation(self, observation: Any, output: Floats) -> Any:
        """Return the wrapper's observation."""
        return observation

    def convert_reward(self, reward: Any, output: Floats) -> Any:
        """Return the wrapper's reward."""
        return reward


class TransformWrapper(SingleEnvWrapper):
    """Applies a `StepTransform` to a single environment."""

    def __init__(self, env: Any, transform_class: type[StepTransform], **arguments: Any) -> None:
        super().__init__(env, **arguments)
        self.transform = transform_class(self.env, self.task, **arguments)
        if self.transform.observation_space is not None:
            self.observation_space = self.transform.observation_space
        self._steps = np.zeros((STEP_FIELD_COUNT, 1))
        self._has_started = False

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset the environment and the transform's episode."""
        transform = self.transform
        transform.prepare_reset(np.array([seed is not None]))
        observation, info = self.env.reset(seed=seed, options=options)
        transform.start_episodes(0)
        self._has_started = True
        if transform.score_index is not None:
            self._steps[PREDICTED_SCORE, 0] = observation[transform.score_index]
        return transform.convert_observation(observation, np.zeros(transform.output_size)), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        """Step the environment, and convert its observation or reward."""
        if not self._has_started:
            raise gym.error.ResetNeeded("Call reset() before step().")
        observation, reward, terminated, truncated, info = self.env.step(action)
        transform, steps, totals = self.transform, self._steps, self._base_env.get_totals()[None]
        delayed = info.get("delayed_rewards")
        steps[LABEL, 0], steps[STEP_REWARD, 0] = info.get("group", 0), reward if delayed is None else delayed[0]
        if transform.first_action is not None:
            steps[ACTION, 0] = action - transform.first_action
        output = transform.process_steps(steps, totals)[0]
        if delayed is not None:
            output, info["delayed_rewards"] = transform.flush_rewards(0, output, delayed, totals)
        if transform.changes_reward:
            info.setdefault("revenue", reward)
        if transform.score_index is not None:
            steps[PREDICTED_SCORE, 0] = observation[transform.score_index]
        if "replaced" in info:
            reset_action_estimates(transform.processor.recorder, 0, np.flatnonzero(info["replaced"]))
        observation = transform.convert_observation(observation, output)
        return observation, transform.convert_reward(reward, output), terminated, truncated, info


class VectorTransformWrapper(VectorEnvWrapper):
    """Applies a `StepTransform` to a vector environment."""

    def __init__(self, env: Any, transform_class: type[StepTransform], **arguments: Any) -> None:
        super().__init__(env)
        self.transform = transform_class(env, self.task, **arguments)
        if (space := self.transform.observation_space) is not None:
            self.single_observation_space, self.observation_space = space, batch_space(space, self.num_envs)
        self._steps = np.zeros((STEP_FIELD_COUNT, self.num_envs))
        self._steps[ENV_INDEX] = range(self.num_envs)
        self._outputs: Floats | None = None  # those of the last step

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset the sub-environments and their episodes in the transform."""
        mask = self._read_reset_mask(options)
        observations, infos = self.env.reset(seed=seed, options=options)
        self.transform.prepare_reset(mask & np.not_equal(np.array(seed, object), None))  # type: ignore[call-overload]
        self.transform.start_episodes(mask)
        self._is_resetting &= ~mask
        outputs = np.zeros((self.num_envs, self.transform.output_size))
        if self._outputs is not None:
            outputs[~mask] = self._outputs[~mask]
        return self._finish_observations(observations, outputs), infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        """Step the sub-environments, and convert their observations or rewards."""
        if self._outputs is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        final_infos = infos.get("final_info") if self._autoreset_mode is AutoresetMode.SAME_STEP else None
        transform, steps, last_infos = self.transform, self._steps, final_infos or infos
        steps[LABEL], steps[STEP_REWARD] = 0, rewards  # a step of many visitors reports no group
        if final_infos:
            self._read_infos(final_infos, infos["_final_obs"].copy(), rewards)
        self._read_infos(infos, ~infos["_final_obs"] if final_infos else ~self._is_resetting, rewards)
        if np.count_nonzero(self._is_resetting):
            steps[LABEL, self._is_resetting] = NONE
            transform.start_episodes(self._is_resetting)
        if self._autoreset_mode is AutoresetMode.NEXT_STEP:
            self._is_resetting = terminated | truncated
        if transform.first_action is not None:
            np.subtract(np.ravel(actions), transform.first_action, out=steps[ACTION])
        if "delayed_rewards" in last_infos:
            outputs = self._process_last_steps(last_infos)
        else:
            outputs = transform.process_steps(steps, self._get_totals())
        rewards = transform.convert_reward(rewards, outputs)
        if "replaced" in infos:
            for index in np.flatnonzero(infos["_replaced"]).tolist():
                reset_action_estimates(transform.processor.recorder, index, np.flatnonzero(infos["replaced"][index]))
        if final_infos:
            ended, final = infos["_final_obs"], infos["final_obs"]
            for index in np.flatnonzero(ended).tolist():
                final[index] = transform.convert_observation(final[index], outputs[index].copy())
            transform.start_episodes(ended)
            outputs = outputs * ~ended[:, None]
        return self._finish_observations(observations, outputs), rewards, terminated, truncated, infos

    def _read_infos(self, infos: Info, has_stepped: Any, rewards: Floats) -> None:
        """Record the groups that `infos` reports for the sub-environments in `has_stepped`, and add their revenue."""
        if "group" in infos:
            np.copyto(self._steps[LABEL], infos["group"], where=has_stepped)
        if self.transform.changes_reward and "revenue" not in infos and np.count_nonzero(has_stepped):
            infos["revenue"], infos["_revenue"] = rewards * has_stepped, has_stepped

    def _process_last_steps(self, infos: Info) -> Floats:
        """Process a step that delivers pending rewards, and rewrite `infos["delayed_rewards"]`."""
        delayed, ended, totals = infos["delayed_rewards"], infos["_delayed_rewards"], self._get_totals()
        self._steps[STEP_REWARD, ended] = delayed[ended, 0]
        outputs, converted = self.transform.process_steps(self._steps, totals), []
        for index in np.flatnonzero(ended).tolist():
            outputs[index], rewards = self.transform.flush_rewards(index, outputs[index], delayed[index], totals)
            converted.append(rewards)
        infos["delayed_rewards"] = np.zeros((self.num_envs, *converted[0].shape))
        infos["delayed_rewards"][ended] = converted
        return outputs

    def _finish_observations(self, observations: Any, outputs: Floats) -> Any:
        if self.transform.score_index is not None:
            self._steps[PREDICTED_SCORE] = observations[:, self.transform.score_index]
        self._outputs = outputs
        return self.transform.convert_observation(observations, outputs)
