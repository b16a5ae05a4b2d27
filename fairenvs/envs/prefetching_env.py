"""A faster single environment for markets whose observations can be computed in advance."""

from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from fairenvs.core.arrays import Floats
from fairenvs.envs.dynamics import OBSERVED_GROUP, Dynamics, process_events, sample_visitors
from fairenvs.envs.market_env import VIEW_ATTRIBUTES, MarketEnv, StepResult
from fairenvs.envs.state import NEXT_EVENT, EpisodeState, count_bytes, map_arrays
from fairenvs.envs.statistics import EpisodeStatistics

BLOCK_SIZE = 1024


class PrefetchingEnv(MarketEnv):
    """Samples visitors and observations in compiled blocks, and runs `Dynamics.transition` as plain Python.

    For a short transition this is about three times as fast as a compiled call per step. It requires a fixed horizon,
    an action at every time, and a `transition` that indexes arrays one axis at a time (`totals[group][column]`),
    because it receives memory views and lists.

    Attributes:
        max_list_totals: Larger totals are not held in lists, which are copied at each event.
        max_list_constants: If the dynamics have at most this many bytes of arrays, `transition` reads copies in lists.
            Leave it at 0 if anything writes to those arrays.
    """

    accepts_compiled_policies = True
    max_list_totals = 1024
    max_list_constants = 0
    _VIEW_ATTRIBUTES = (*VIEW_ATTRIBUTES, "_state_view", "_transition", "_upcoming")
    _block: tuple[int, Floats, NDArray[Any]] | None = None  # its start time, visitors and observations
    _visitor: Any
    _sums_in_lists = True
    _action_count = 0  # integer actions below it need no further validation; 0 unless the environment can step
    _next_interrupt = 0  # the time of the next event, step limit or end of the block

    def select_episode(self, seed: int | None = None, episode: int | None = None) -> None:
        """Move to the start of an episode without observing it. See `ScoredEnv.select_episode`."""
        super().select_episode(seed, episode)
        self._block, self._action_count = None, 0

    def _observe_first_visitor(self) -> Any:
        self._action_count = int(self.action_space.n) if isinstance(self.action_space, gym.spaces.Discrete) else 0
        self._group_in_info = self.config.group_in_info
        self._load_totals()
        return self._advance_to_next_visitor()

    def step(self, action: Any) -> StepResult:
        """Apply `action`. The last step's `info["scores"]` holds the scores that are defined."""
        if type(action) is not int or not 0 <= action < self._action_count:
            action = self.validate_action(action)
        t, visitor = self.time, self._visitor
        reward = self._transition(self._state_view, t, visitor, action)
        info = {"group": visitor[OBSERVED_GROUP]} if self._group_in_info else {}
        if self._info_readers:
            info |= {name: read_value() for name, read_value in self._info_readers}
        self.time = t = t + 1
        if t != self._next_interrupt:
            self._visitor, observation = next(self._upcoming)
            return observation, reward, False, False, info
        if t == self._counters[NEXT_EVENT]:
            self._store_totals()
            self.call_kernel(process_events, self.state, t)
            self._load_totals()
        observation = self._advance_to_next_visitor()
        if has_ended := t == self.config.horizon:
            self._block, self._action_count = None, 0
        return self._complete_step(observation, reward, info, has_ended, t == self._steps_to_limit)

    def validate_action(self, action: Any) -> Any:
        """Return `action` as the number or array that `Dynamics.transition` takes, or raise `InputError`."""
        if not self._can_step:
            self._raise_reset_needed()
        converted = self._convert_action(action)
        if not self.dynamics.is_valid_action(converted):
            self._raise_invalid_action(action)
        return converted

    def iterate_observations(self, rows: NDArray[Any]) -> Iterable[Any]:
        """Convert precomputed `rows` to observations. Each is requested only after the preceding transition."""
        return rows[:, 0].tolist() if self._is_discrete_observation else map(np.ndarray.copy, rows)

    def _advance_to_next_visitor(self) -> Any:
        """Sample a new block if needed, schedule the next interrupt, and return the observation of `time`."""
        if self._block is None or self.time == self._block[0] + len(self._block[2]):
            count = min(BLOCK_SIZE, self.config.horizon + 1 - self.time)
            self._block = self.time, self.allocate_visitors(count), self.allocate_observations(count)
            self.call_kernel(_sample_block, self.state, *self._block)
            self._iterate_block_from(self.time)
        self._next_interrupt = min(self._counters[NEXT_EVENT], self._block[0] + len(self._block[2]))
        if self._steps_to_limit is not None and self.time < self._steps_to_limit:
            self._next_interrupt = min(self._next_interrupt, self._steps_to_limit)
        self._visitor, observation = next(self._upcoming)
        return observation

    def _iterate_block_from(self, time: int) -> None:
        assert self._block is not None
        start, visitors, observations = self._block
        rows = zip(visitors[:-1, time - start :], self.visitor_types, strict=True)
        fields = [row.astype(field_type, copy=False).tolist() for row, field_type in rows]
        self._upcoming: Iterator[tuple[Any, Any]] = zip(
            zip(*fields, strict=True), self.iterate_observations(observations[time - start :]), strict=True
        )

    def get_totals(self) -> Floats:
        """Return `statistics.totals`, during an episode without a copy."""
        if self._sums_in_lists:  # a wrapper reads the totals on each step, so a copy would cost more than it saves
            self._store_totals()
            self._sums_in_lists = False
            self._load_totals()
        return super().get_totals()

    def _load_totals(self) -> None:
        """Give `transition` the totals. Adding to an element of a list is five times as fast as to a memory view."""
        totals = self.state.totals
        view = totals.tolist() if self._sums_in_lists else _create_memory_view(totals)
        self._state_view: EpisodeState = self._state_view._replace(totals=view)

    def _store_totals(self) -> None:
        if self._sums_in_lists and self._block is not None:
            self.state.totals[:] = self._state_view.totals

    def _collect_statistics(self) -> EpisodeStatistics:
        self._store_totals()
        return super()._collect_statistics()

    def __getstate__(self) -> dict[str, Any]:
        self._store_totals()
        return super().__getstate__()

    def _create_views(self) -> None:
        super()._create_views()
        self._state_view = map_arrays(_create_memory_view, self.state._replace(history=np.empty(0)))
        self._sums_in_lists &= self.state.totals.size <= self.max_list_totals
        self._load_totals()
        if count_bytes(self.dynamics) <= self.max_list_constants:
            self._transition = map_arrays(np.ndarray.tolist, self.dynamics).transition
        else:
            self._transition = map_arrays(_create_memory_view, self.dynamics).transition
        if self._block is not None:
            self._iterate_block_from(self.time + 1)


def _create_memory_view(array: NDArray[Any]) -> Any:
    """Return `array` as nested lists of memory views, which Python indexes several times as fast."""
    return array.data if array.ndim == 1 else [_create_memory_view(row) for row in array]


def _sample_block(dynamics: Dynamics, state: EpisodeState, start: int, visitors: Floats, observations: Any) -> None:
    sample_visitors(dynamics, state, start, len(observations), visitors)
    for index in range(len(observations)):
        dynamics.write_observation(state, start + index, dynamics.load_visitor(visitors, index), observations[index])
