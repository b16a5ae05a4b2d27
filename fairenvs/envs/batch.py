"""A batch of environment states that one compiled call resets or steps."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from fairenvs.core.arrays import Floats, Ints
from fairenvs.envs.dynamics import OBSERVED_GROUP, Dynamics, process_events, start_episode
from fairenvs.envs.state import END, EPISODE, KEY, NEXT_EVENT, SEED, TIME, EpisodeState, get_env_state
from fairenvs.numerics.jit import compile_for_arguments, jit, jit_inline, specialize_kernel, to_index
from fairenvs.numerics.numba_internals import CachedArgument

# The status of `EnvBatch.step`: INVALID_ACTION, or a combination of the two flags.
INVALID_ACTION, EPISODE_ENDED, EVENT_PROCESSED = -1, 1, 2


class BatchActor(Protocol):
    """A named tuple, decorated with `jit_methods`, that acts for all environments of a batch in compiled code."""

    def write_actions(self, step: int, observations: Any, actions: Any) -> None:
        """Fill `actions` for the step with this index in the current call. Both arrays have a row per environment."""


class EnvBatch:
    """The states of `num_envs` environments, and the buffers of their kernels.

    Attributes:
        states: An `EpisodeState` whose arrays have a leading axis of length `num_envs`.
        visitors: The current visitor of each environment, by column.
        has_ended: Which episodes have ended. The next `step` restarts them.
        actions: The buffer from which `step` reads. A `Discrete` space or a `Box` of size 1 has one number per row.
    """

    def __init__(
        self, dynamics: Dynamics, states: EpisodeState, visitors: Floats, action_space: gym.Space[Any]
    ) -> None:
        self.dynamics, self.states, self.visitors = dynamics, states, visitors
        num_envs = len(states.counters)
        self.has_ended = np.zeros(num_envs, np.bool_)
        is_box = isinstance(action_space, gym.spaces.Box)
        shape = () if is_box and action_space.shape == (1,) else action_space.shape or ()
        self.actions: NDArray[Any] = np.zeros((num_envs, *shape), np.float64 if is_box else np.int64)
        self._reset_kernel: Callable[..., None] | None = None
        self._step_kernel: Callable[..., int] | None = None

    def reset(self, mask: NDArray[np.bool_], observations: NDArray[Any]) -> None:
        """Start the episodes that the counters name where `mask` is true, and write all observations."""
        if self._reset_kernel is None:
            variant = observations.dtype.char
            self._reset_kernel = specialize_kernel(_reset_batch, self.dynamics, self.states, variant=variant)
        self._reset_kernel(self.dynamics, self.states, self.visitors, mask, observations)
        self.has_ended[mask] = False

    def step(self, observations: NDArray[Any], rewards: Floats, groups: Ints) -> int:
        """Apply `actions`, fill the three output arrays and return the status. An invalid action changes nothing."""
        if self._step_kernel is None:
            batch, variant = self._pack_arguments(), self._get_variant(observations)
            kernel = specialize_kernel(_step_batch, self.dynamics, self.states, variant=variant)
            self._step_kernel = partial(compile_for_arguments(kernel, batch, observations, rewards, groups), batch)
        return self._step_kernel(observations, rewards, groups)

    def run_actor(self, actor: BatchActor, observations: NDArray[Any], max_steps: int) -> tuple[int, int]:
        """Step with the actions of `actor` until an episode ends, and update `observations` in place.

        Return the number of steps taken, which is at most `max_steps`, and the status of the last attempted one.
        """
        count, variant = len(observations), self._get_variant(observations)
        buffers = self.actions.reshape(count, -1), np.empty(count), np.empty(count, np.int64)
        kernel = specialize_kernel(_run_actor, self.dynamics, self.states, actor, variant=variant)
        return kernel(self._pack_arguments(), actor, max_steps, observations, *buffers)

    def _pack_arguments(self) -> CachedArgument:
        return CachedArgument((self.dynamics, self.states, self.visitors, self.has_ended, self.actions))

    def _get_variant(self, observations: NDArray[Any]) -> str:
        return f"{observations.dtype.char}{self.actions.dtype.char}{self.actions.ndim}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reset_kernel": None, "_step_kernel": None}


def _reset_batch(dynamics: Dynamics, states: EpisodeState, visitors: Floats, mask: Any, observations: Any) -> None:
    for index in range(len(mask)):
        if mask[index]:
            state = get_env_state(states, index)
            start_episode(dynamics, state, state.counters[SEED], state.counters[EPISODE])
            _sample_next_visitors(dynamics, states, visitors, index, index + 1)
    _write_observations(dynamics, states, visitors, observations)


def _run_actor(
    batch: Any, actor: BatchActor, max_steps: int, observations: Any, actions: Any, rewards: Floats, groups: Ints
) -> tuple[int, int]:
    for step in range(max_steps):
        actor.write_actions(step, observations, actions)
        observations[:] = 0
        status = _step_batch(batch, observations, rewards, groups)
        if status == INVALID_ACTION:
            return step, status
        if status & EPISODE_ENDED:
            return step + 1, status
    return max_steps, 0


@jit
def _step_batch(batch: Any, observations: Any, rewards: Floats, groups: Ints) -> int:
    """Step every environment, and return the status.

    Each stage has its own loop, and rare events stay out of the hot loops, which then fit the registers.
    """
    dynamics, states, visitors, has_ended, actions = batch.value
    all_valid = True
    for index in range(len(actions)):
        all_valid &= dynamics.is_valid_action(actions[index])
    if not all_valid:
        return INVALID_ACTION
    any_event = False
    for index in range(len(actions)):
        if has_ended[index]:
            rewards[index], groups[index], any_event = 0.0, 0, True
        else:
            state, visitor = get_env_state(states, index), dynamics.load_visitor(visitors, index)
            t = state.counters[TIME]
            rewards[index] = dynamics.apply_env_action(state, t, visitor, actions[index])
            groups[index], state.counters[TIME] = visitor[OBSERVED_GROUP], t + 1
            any_event |= t + 1 == state.counters[NEXT_EVENT]
    status = _process_batch_events(dynamics, states, has_ended, 0, len(actions)) if any_event else 0
    _sample_next_visitors(dynamics, states, visitors, 0, len(actions))
    # The compiler removes this loop for a market that requires an action at every time.
    for index in range(len(actions)):
        state, visitor = get_env_state(states, index), dynamics.load_visitor(visitors, index)
        t = state.counters[TIME]
        while not dynamics.requires_action(state, t, visitor) and not has_ended[index]:
            rewards[index] += dynamics.transition_without_action(state, t, visitor)
            state.counters[TIME] = t = state.counters[TIME] + 1
            if t == state.counters[NEXT_EVENT]:
                status |= _process_batch_events(dynamics, states, has_ended, index, index + 1)
            _sample_next_visitors(dynamics, states, visitors, index, index + 1)
            visitor = dynamics.load_visitor(visitors, index)
    _write_observations(dynamics, states, visitors, observations)
    return status


@jit
def _process_batch_events(dynamics: Dynamics, states: EpisodeState, has_ended: Any, start: int, stop: int) -> int:
    status = 0
    for index in range(start, stop):
        state = get_env_state(states, index)
        counters = state.counters
        if has_ended[index]:
            start_episode(dynamics, state, counters[SEED], counters[EPISODE] + 1)
            has_ended[index] = False
        elif counters[TIME] == counters[NEXT_EVENT]:
            process_events(dynamics, state, counters[TIME])
            has_ended[index] = counters[TIME] == counters[END]
            status |= EPISODE_ENDED if has_ended[index] else EVENT_PROCESSED
    return status


@jit_inline
def _sample_next_visitors(dynamics: Dynamics, states: EpisodeState, visitors: Floats, start: int, stop: int) -> None:
    for index in range(start, stop):
        state = get_env_state(states, to_index(index))
        dynamics.sample_visitor(state, state.counters[KEY], state.counters[TIME], visitors, to_index(index))
    dynamics.complete_visitors(visitors, start, stop)


@jit_inline
def _write_observations(dynamics: Dynamics, states: EpisodeState, visitors: Floats, observations: Any) -> None:
    for index in range(len(observations)):
        state, visitor = get_env_state(states, index), dynamics.load_visitor(visitors, index)
        dynamics.write_observation(state, state.counters[TIME], visitor, observations[index])
