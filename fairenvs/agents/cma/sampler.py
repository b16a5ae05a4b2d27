"""The actions of a batch of `cma` policies: for one step, or inside the compiled loop of a native environment."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from fairenvs.agents.cma.actions import create_decoder, get_bounds, write_bounded_actions
from fairenvs.agents.cma.features import Feature, LinearModel, create_flattener, create_linear_model
from fairenvs.core.arrays import Floats, Ints
from fairenvs.envs.task import Task
from fairenvs.numerics.jit import compile_kernel, jit_methods

_NOISE_BLOCK_SIZE = 2**16  # the number of values that are sampled at once, unless one step needs more


class Steps(NamedTuple):
    """Consecutive steps of a vector environment."""

    step_count: int
    history: Floats  # if they were recorded, the flattened observations before each step
    observations: Any  # after the last step
    has_ended: Any  # the mask of the episodes that the last step ended


class BatchSampler:
    """Samples the actions of one policy per episode. The policies share their features.

    `weights` and `noise_scales` stack those of each `Policy`. `streams` holds each policy's index in `rngs`, and
    policies with the same index have common noise.
    """

    def __init__(
        self,
        task: Task,
        features: Sequence[Feature],
        weights: Floats,
        noise_scales: Floats,
        rngs: Sequence[np.random.Generator],
        streams: Ints,
    ) -> None:
        self.flatten_observations = create_flattener(task.observation_space, len(weights))
        output_count, self._decode_outputs = create_decoder(task)
        self._task, self._rngs = task, rngs
        self._model = create_linear_model(features, weights, noise_scales, streams)
        step_count = max(_NOISE_BLOCK_SIZE // (output_count * len(rngs)), 1)
        self._block_shape = min(step_count, task.horizon or step_count), output_count
        self._noise = np.empty((0, output_count, len(rngs)))  # the rows of the steps to come

    def sample_actions(self, observations: Floats, masks: Any = None) -> Any:
        """Return an action for each flattened observation, among the discrete actions that `masks` allows."""
        self._refill_noise()
        _write_outputs(self._model, observations, self._noise[0])
        self._noise, outputs = self._noise[1:], self._model.outputs
        if masks is not None and isinstance(self._task.action_space, gym.spaces.Discrete):
            outputs = np.where(np.transpose(masks), outputs, -np.inf)
        return self._decode_outputs(outputs)

    def run_compiled_steps(self, envs: Any, observations: Any, max_steps: int, is_recorded: bool) -> Steps:
        """Act in `envs.run_actor`, until an episode ends or for at most `max_steps`. `has_compiled_actor` must hold."""
        self._refill_noise()
        observation_space, action_space = self._task.observation_space, self._task.action_space
        max_steps = min(max_steps, len(self._noise))
        actor = _Actor(
            self._model,
            self._noise,
            np.empty((max_steps if is_recorded else 1, len(observations), gym.spaces.flatdim(observation_space))),
            get_bounds(action_space) if isinstance(action_space, gym.spaces.Box) else np.empty((2, 0)),
            isinstance(observation_space, gym.spaces.Discrete),
            isinstance(action_space, gym.spaces.Discrete),
        )
        observations, step_count, has_ended = envs.run_actor(actor, observations, max_steps)
        self._noise = self._noise[step_count:]
        return Steps(step_count, actor.flattened[:step_count], observations, has_ended)

    def _refill_noise(self) -> None:
        """Sample a block of standard Gumbel variables, if none are left."""
        if not len(self._noise):
            self._noise = -np.log(np.stack([rng.standard_exponential(self._block_shape) for rng in self._rngs], -1))


def has_compiled_actor(task: Task) -> bool:
    """Return whether both spaces of `task` are a `Discrete` that starts at 0, or a floating-point `Box`."""
    return all(
        (isinstance(space, gym.spaces.Discrete) and space.start == 0)
        or (isinstance(space, gym.spaces.Box) and space.dtype.kind == "f")
        for space in (task.observation_space, task.action_space)
    )


@compile_kernel
def _write_outputs(model: LinearModel, observations: Floats, noise: Floats) -> None:
    model.write_outputs(observations, noise)


@jit_methods
class _Actor(NamedTuple):
    """The `BatchActor` of a `BatchSampler`."""

    model: LinearModel
    noise: Floats  # (step_count, output_count, stream_count)
    flattened: Floats  # a ring buffer for the observations: (step_count or 1, batch_size, observation_size)
    bounds: Floats  # of a `Box` action
    has_discrete_observations: bool
    has_discrete_actions: bool

    def write_actions(self, step: int, observations: Any, actions: Any) -> None:
        flattened, outputs = self.flattened[step % len(self.flattened)], self.model.outputs
        for row in range(len(flattened)):
            for index in range(flattened.shape[1]):
                if self.has_discrete_observations:
                    flattened[row, index] = observations[row, 0] == index
                else:
                    flattened[row, index] = observations[row, index]
        self.model.write_outputs(flattened, self.noise[step])
        if not self.has_discrete_actions:
            write_bounded_actions(outputs, self.bounds, actions)
            return
        maxima = self.model.buffer[0]
        maxima[:] = -np.inf
        for output in range(len(outputs)):
            for row in range(len(actions)):
                is_higher = outputs[output, row] > maxima[row]
                actions[row, 0] = output if is_higher else actions[row, 0]
                maxima[row] = outputs[output, row] if is_higher else maxima[row]
