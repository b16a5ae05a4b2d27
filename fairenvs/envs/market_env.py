"""The single Gymnasium environment of a market with compiled dynamics."""

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, NoReturn

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from fairenvs.core.arrays import Floats
from fairenvs.core.errors import InputError
from fairenvs.envs.batch import EPISODE_ENDED, INVALID_ACTION, EnvBatch
from fairenvs.envs.config import MAX_HORIZON
from fairenvs.envs.dynamics import sample_visitors, start_episode
from fairenvs.envs.scored_env import FinalInfo, Info, ScoredEnv, find_step_limit
from fairenvs.envs.state import COUNTER_COUNT, END, TIME, EpisodeState, collect_final_rewards, get_env_state, map_arrays
from fairenvs.envs.statistics import EpisodeStatistics, collect_statistics
from fairenvs.envs.task import Task
from fairenvs.fairness.metrics import UTILITY
from fairenvs.numerics.jit import compile_for_arguments, specialize_kernel

StepResult = tuple[Any, float, bool, bool, Info]
VIEW_ATTRIBUTES = ("state", "_counters", "_info_readers", "_kernels")
_FORESIGHT_BLOCK_SIZE = 1000


class MarketEnv(ScoredEnv):
    """Runs a `Dynamics` object behind Gymnasium's API, with one compiled call per step.

    A subclass sets `visitor_types`, validates its arguments and calls `__init__`. It overrides `compute_scores` for
    scores of its own, and `create_market_state` for state of its own.

    Attributes:
        terminates: Whether the episode terminates at the horizon. Otherwise it is truncated there.
        visitor_types: The type, `int` or `float`, of each field of a visitor.
        column_count: The number of columns of `EpisodeState.totals`.
        info_fields: For each further key of `info`, its index or slice in `EpisodeState.step_info` and its type.
        accepts_compiled_policies: Whether the compiled agent loop gives the same result as stepping.
        has_native_vector_env: Whether a `MarketVectorEnv` of this environment does so too.
        max_steps_per_call: Limits a call of the compiled loop, during which Python cannot handle Ctrl-C.
    """

    terminates: ClassVar[bool] = False
    visitor_types: tuple[type, ...]
    column_count: int = UTILITY + 1
    info_fields: Mapping[str, tuple[int | slice, type]] = frozendict()
    accepts_compiled_policies = True
    has_native_vector_env = True
    max_steps_per_call = MAX_HORIZON
    _VIEW_ATTRIBUTES: ClassVar[tuple[str, ...]] = VIEW_ATTRIBUTES

    def __init_subclass__(cls) -> None:
        """Turn off the compiled paths, which would skip an overridden `step` or `reset`, unless `cls` opts in."""
        super().__init_subclass__()
        if {"step", "reset"} & vars(cls).keys() and "accepts_compiled_policies" not in vars(cls):
            cls.accepts_compiled_policies = cls.has_native_vector_env = False

    def __init__(self, dynamics: Any, task: Task, render_mode: str | None = None) -> None:
        self.dynamics, self.config = dynamics, dynamics.config
        super().__init__(task, self.config.checkpoints.tolist(), render_mode)
        # A trained model stores its action space, and so this record of what it was trained on.
        origin = {"market": task.market, "access": task.access, "observation_space": task.observation_space}
        self.action_space.fairenvs_origin = origin  # type: ignore[attr-defined]
        self.requires_outcome_queue = self.config.delay > 0
        self.outcome_fields = tuple(self.info_fields)
        self._is_discrete_observation = isinstance(self.observation_space, gym.spaces.Discrete)
        self._observation_size = (self.observation_space.shape or (1,))[0]
        self._observation_dtype = self.observation_space.dtype
        self._action_layout = self.action_space.shape, self.action_space.dtype
        self._batch = self.allocate_batch(1)
        self._reward, self._group = np.zeros(1), np.zeros(1, np.int64)
        self._can_step = False
        self._steps_to_limit: int | None = None  # until a `TimeLimit` wrapper truncates the episode
        self._create_views()

    def create_market_state(self) -> Any:
        """Return the initial `EpisodeState.market` of one environment."""
        return None

    def get_event_info(self, market_state: Any, time: Any) -> dict[str, NDArray[np.bool_]]:
        """Return masks for `info` after a market event, for one state or a batch. An all-false mask is omitted."""
        return {}

    def describe_valid_actions(self) -> str:
        """Return the end of the sentence "The action must be ...", for error messages."""
        space = self.action_space
        return f"an integer from 0 to {space.n - 1}" if isinstance(space, gym.spaces.Discrete) else f"in {space}"

    def allocate_batch(self, num_envs: int) -> EnvBatch:
        """Allocate the states of `num_envs` environments."""
        totals_shape = len(self.task.groups), self.column_count
        info_size = max((i.stop if isinstance(i, slice) else i + 1 for i, _ in self.info_fields.values()), default=0)
        states = EpisodeState(
            counters=np.zeros((num_envs, COUNTER_COUNT), np.int64),
            totals=np.zeros((num_envs, *totals_shape)),
            history=np.zeros((num_envs, len(self.checkpoints), *totals_shape)),
            item_counts=np.zeros((num_envs, len(self.task.items))),
            pending_rewards=np.zeros((num_envs, self.config.delay)),
            step_info=np.zeros((num_envs, info_size)),
            market=map_arrays(lambda array: array[None].repeat(num_envs, axis=0), self.create_market_state()),
        )
        # With a power-of-two length, all rows would map to the same sets of the L1 cache.
        visitors = self.allocate_visitors(num_envs + 24)
        return EnvBatch(self.dynamics, states, visitors, self.action_space)

    def allocate_visitors(self, count: int) -> Floats:
        """Allocate a buffer with a column for each of `count` visitors, a row per field and a last row of scratch."""
        return np.zeros((len(self.visitor_types) + 1, count))

    def allocate_observations(self, count: int) -> NDArray[Any]:
        """Allocate `count` zero-filled rows for `Dynamics.write_observation`."""
        return np.zeros((count, self._observation_size), self._observation_dtype)

    def select_episode(self, seed: int | None = None, episode: int | None = None) -> None:
        """Move to the start of an episode without observing it. See `ScoredEnv.select_episode`."""
        super().select_episode(seed, episode)
        self._can_step = False
        self.call_kernel(start_episode, self.state, *self.require_episode())

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Start episode 0 of `seed`, or without a seed the next episode. `options={"episode": n}` selects one."""
        super().reset(seed=seed)
        self.select_episode(seed, (options or {}).get("episode"))
        self._can_step, self._steps_to_limit = True, find_step_limit(self)
        return self._observe_first_visitor(), {}

    def _observe_first_visitor(self) -> Any:
        observations = self.allocate_observations(1)
        self._batch.reset(np.ones(1, np.bool_), observations)
        return observations.item() if self._is_discrete_observation else observations[0]

    def step(self, action: Any) -> StepResult:
        """Apply `action`. The last step's `info["scores"]` holds the scores that are defined."""
        if not self._can_step:
            self._raise_reset_needed()
        observations, batch = np.zeros((1, self._observation_size), self._observation_dtype), self._batch
        try:
            is_well_formed = type(action) is np.ndarray and (action.shape, action.dtype) == self._action_layout
            batch.actions[...] = action if is_well_formed else self._convert_action(action)
        except OverflowError:
            self._raise_invalid_action(action)
        status = batch.step(observations, self._reward, self._group)
        if status == INVALID_ACTION:
            self._raise_invalid_action(action)
        self.time = self._counters[TIME]
        info: Info = {"group": self._group.item()} if self.config.group_in_info else {}
        for name, read_value in self._info_readers:
            info[name] = read_value()
        observation = observations.item() if self._is_discrete_observation else observations[0]
        if self._steps_to_limit is not None:
            self._steps_to_limit -= 1
        elif not status:
            return observation, self._reward.item(), False, False, info
        has_ended = bool(status & EPISODE_ENDED)
        return self._complete_step(observation, self._reward.item(), info, has_ended, self._steps_to_limit == 0)

    def _complete_step(
        self, observation: Any, reward: float, info: Info, has_ended: bool, at_limit: bool
    ) -> StepResult:
        """Add the events of this time to `info` and, on the last step, the delayed rewards and the scores."""
        info |= {name: mask for name, mask in self.get_event_info(self.state.market, self.time).items() if mask.any()}
        if not (has_ended or at_limit):
            return observation, reward, False, False, info
        if self.config.delay:
            info["delayed_rewards"] = collect_final_rewards(self.state.pending_rewards, self.time, reward)
            reward, self.state.pending_rewards[:] = float(info["delayed_rewards"].sum()), 0
        self.finish_episode()
        # `TimeLimit` counts fewer steps than this environment if a wrapper between them repeats actions.
        self._can_step = not has_ended
        terminated = has_ended and (self.terminates or self.time < self.config.horizon)
        return observation, reward, terminated, has_ended and not terminated, FinalInfo(info, self.scores())

    def validate_action(self, action: Any) -> Any:
        """Return `action` as the dynamics receive it, or raise the error that `step` would, without a step."""
        if not self._can_step:
            self._raise_reset_needed()
        if not self.dynamics.is_valid_action(converted := self._convert_action(action)):
            self._raise_invalid_action(action)
        return converted

    def _convert_action(self, action: Any) -> Any:
        """Check the type and the shape of `action`, and convert it to a row of `EnvBatch.actions`."""
        buffer = self._batch.actions
        if buffer.ndim == 1 and buffer.dtype.kind == "i":
            try:
                return int(action) if isinstance(action, np.bool_) else operator.index(action)
            except TypeError:
                self._raise_invalid_action(action)
        if buffer.ndim == 1 and type(action) is float:
            return action
        try:
            array = np.asarray(action)
        except ValueError:
            self._raise_invalid_action(action)
        if array.size != buffer.size or array.dtype.kind not in ("biu" if buffer.dtype.kind == "i" else "biuf"):
            self._raise_invalid_action(action)
        return float(array.item()) if buffer.ndim == 1 else array.reshape(buffer.shape[1:])

    def _raise_invalid_action(self, action: Any) -> NoReturn:
        raise InputError(f"The action must be {self.describe_valid_actions()}; got {action!r}.") from None

    def run_compiled_loop(self, loop: Callable[..., None], stop: int, *arguments: Any) -> bool:
        """Call `loop(dynamics, state, stop, *arguments)` on the selected episode, and return whether it has ended."""
        loop(self.dynamics, self.state, min(stop, self.time + self.max_steps_per_call), *arguments)
        self.time = self._counters[TIME]
        if self.time == self._counters[END]:
            self.finish_episode()
        return self._has_ended

    def call_kernel(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function(dynamics, *arguments)` compiled. Every call must pass arguments of the same types."""
        if function not in self._kernels:
            kernel = specialize_kernel(function, self.dynamics, *arguments)
            self._kernels[function] = compile_for_arguments(kernel, self.dynamics, *arguments)
        return self._kernels[function](self.dynamics, *arguments)

    def iterate_visitor_blocks(self) -> Iterator[tuple[slice, Floats]]:
        """Sample the current episode's visitors in advance, for `get_audience`. Yield their times and their fields."""
        state, visitors = get_env_state(self.allocate_batch(1).states, 0), self.allocate_visitors(_FORESIGHT_BLOCK_SIZE)
        self.call_kernel(start_episode, state, *self.require_episode())
        for start in range(0, self.config.horizon, _FORESIGHT_BLOCK_SIZE):
            count = min(_FORESIGHT_BLOCK_SIZE, self.config.horizon - start)
            self.call_kernel(sample_visitors, state, start, count, visitors)
            yield slice(start, start + count), visitors[:-1, :count]

    def get_totals(self) -> Floats:
        """Return `statistics.totals`, during an episode without a copy."""
        return self.state.totals if self.time else super().get_totals()

    def _collect_statistics(self) -> EpisodeStatistics:
        return self.read_statistics(self.state, self.time, self._has_ended)

    def read_statistics(self, state: EpisodeState, time: int, has_ended: bool) -> EpisodeStatistics:
        """Copy the statistics of `state`, which is this environment's or that of a sub-environment."""
        return collect_statistics(state, self.config, time, has_ended)

    def _create_views(self) -> None:
        """Set `_VIEW_ATTRIBUTES`, which a copy of the environment must derive from its own arrays."""
        self.state: EpisodeState = get_env_state(self._batch.states, 0)
        self._counters: Any = self.state.counters.data
        fields, step_info = self.info_fields.items(), self.state.step_info
        self._info_readers = [(name, _create_reader(step_info, *field)) for name, field in fields]
        self._kernels: dict[Any, Callable[..., Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._VIEW_ATTRIBUTES}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._create_views()


def _create_reader(values: Floats, index: int | slice, cast: type) -> Callable[[], Any]:
    """Return a function that returns a copy of the current `values[index]`, of the type `cast`."""
    if isinstance(index, slice):
        return values[index].copy if cast is float else partial(values[index].astype, np.dtype(cast))
    view = values.data
    return partial(view.__getitem__, index) if cast is float else lambda: cast(view[index])
